"""Arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from optfactory import registry
from optfactory.errors import at, unknown

if TYPE_CHECKING:
    from optfactory.recipe.model import Recipe

AsJson = Annotated[bool, typer.Option("--json", help="Write JSON instead of tables.")]
RecipeSource = Annotated[
    str,
    typer.Argument(metavar="RECIPE", help="A YAML, TOML or JSON file, or an optimizer's name."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Overrides, such as optimizer.lr=1e-4."),
]
TotalSteps = Annotated[int | None, typer.Option(min=1, help="Updates in the whole run.")]
StepsPerEpoch = Annotated[int | None, typer.Option(min=1, help="Updates in one epoch.")]
RecipeName = Annotated[str | None, typer.Option(help="One of several recipes in the file.")]
DialectName = Annotated[str | None, typer.Option(help="Read another tool's configuration format.")]
AllowImports = Annotated[
    bool,
    typer.Option("--allow-imports", help="Let the recipe name module:Class, which runs its code."),
]


def read_recipes(
    source: str, overrides: list[str] | None, name: str | None, **loading: Any
) -> dict[str, "Recipe"]:
    """Load the recipes that `RECIPE` stands for, or only the one called `name`."""
    from optfactory.recipe.loading import load_recipes

    data: Any = {"optimizer": source} if _is_name(source) else source
    recipes = load_recipes(data, overrides=overrides, **loading)
    if name is None:
        return recipes
    if name not in recipes:
        with at(source=source):
            raise unknown("recipe", name, recipes)
    return {name: recipes[name]}


def _is_name(source: str) -> bool:
    """`adam`, `torch.SGD` and `package.module:Class` name optimizers. `torch.yaml` is a file."""
    from optfactory.recipe.files import PARSERS

    path = Path(source)
    if len(path.parts) != 1 or path.suffix.lower() in PARSERS:
        return False
    in_catalog = registry.claims("catalogs", source.partition(".")[0])
    return not path.suffix or ":" in source or bool(in_catalog)
