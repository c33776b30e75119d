"""`load_recipe`: from a file or mapping to a checked `Recipe`."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

from optfactory.errors import ArgumentError, OptFactoryWarning, at, shown, unknown
from optfactory.options import Count, as_mapping, split_keys
from optfactory.recipe.files import plain, read_file
from optfactory.recipe.importing import NATIVE, Imported, import_config
from optfactory.recipe.model import Recipe
from optfactory.recipe.overrides import Overrides
from optfactory.recipe.parse import parse_recipe
from optfactory.recipe.schedules.spec import RunLength

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


def load_recipes(
    source: Source,
    *,
    dialect: str | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    overrides: Overrides = (),
    allow_imports: bool = False,
) -> dict[str, Recipe]:
    """Load every recipe under `optimizers:`, by name. A lone recipe has the name `default`.

    Args:
        source, dialect, total_steps, steps_per_epoch, overrides, allow_imports: As in
            `load_recipe`.

    Raises:
        ArgumentError: The file cannot be read, or a recipe is wrong.

    Example:
        >>> both = {"generator": {"optimizer": "adam"}, "critic": {"optimizer": "rmsprop"}}
        >>> list(of.load_recipes({"optimizers": both}))
        ['generator', 'critic']
    """
    run = run_length(total_steps, steps_per_epoch)
    return _cautioned(*read_source(source, dialect, run, overrides, allow_imports))


def _cautioned(recipes: dict[str, Recipe], imported: Imported) -> dict[str, Recipe]:
    for note in imported.notes:
        if note.status == "caution":
            warnings.warn(f"{note.key}: {note.reason}", OptFactoryWarning, stacklevel=3)
    return recipes


def read_source(
    source: Source, dialect: str | None, run: RunLength, overrides: Overrides, allow_imports: bool
) -> tuple[dict[str, Recipe], Imported]:
    """Return a source's recipes, and the account of how its keys were read."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise ArgumentError(f"Expected a recipe's path or a mapping, got {shown(source)}.")
    label = "" if isinstance(source, Mapping) else os.fspath(source)
    with at(source=label):
        data = plain(source) if isinstance(source, Mapping) else read_file(source)
        if data is None:
            raise ArgumentError("The file is empty.")
        imported = import_config(as_mapping(data), dialect, run, overrides)
        with at() if imported.dialect == NATIVE else at(f"(read as {imported.dialect})"):
            return _parse_recipes(imported.data, run, allow_imports, label), imported


def _parse_recipes(data: Any, run: RunLength, allow_imports: bool, label: str) -> dict[str, Recipe]:
    named, rest = split_keys(data, "optimizers", "$schema")
    if "optimizers" not in named:
        return {"default": parse_recipe(data, run, allow_imports, label)}
    if rest or not named["optimizers"]:
        raise ArgumentError(
            "'optimizers' maps names to whole recipes, and stands alone in its file."
        )
    recipes = {}
    with at("optimizers"):
        for name, section in as_mapping(named["optimizers"]).items():
            with at(str(name)):
                recipes[str(name)] = parse_recipe(section, run, allow_imports, label)
    return recipes


def load_recipe(
    source: Source,
    *,
    dialect: str | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    name: str | None = None,
    overrides: Overrides = (),
    allow_imports: bool = False,
) -> Recipe:
    """Load and check a recipe.

    Args:
        source: The path of a YAML, TOML or JSON file, or a mapping.
        dialect: The tool whose config this is. By default it is recognised from the keys.
        total_steps: The run's number of updates, which resolves a length such as `10%`.
        steps_per_epoch: The updates in an epoch, which resolves a length such as `2 epochs`.
        name: Picks one of several recipes.
        overrides: Changes such as `optimizer.lr=1e-4`.
        allow_imports: Lets the recipe name `module:Class`, which runs that module's code.

    Raises:
        ArgumentError: The file cannot be read, or the recipe is wrong.

    Example:
        >>> spec = {"optimizer": "adamw", "schedule": "cosine"}
        >>> recipe = of.load_recipe(spec, total_steps=100, overrides=["optimizer.lr=0.1"])
        >>> opt = of.build(recipe, model)
    """
    run = run_length(total_steps, steps_per_epoch)
    recipes = _cautioned(*read_source(source, dialect, run, overrides, allow_imports))
    first = next(iter(recipes.values()))
    with at(source=first.source):
        if name is None and len(recipes) > 1:
            raise ArgumentError(
                f"There are several recipes: {', '.join(recipes)}. Pick one with name=, or get "
                "them all from load_recipes."
            )
        if name is not None and name not in recipes:
            raise unknown("recipe", name, recipes)
    return first if name is None else recipes[name]


def run_length(total_steps: int | None, steps_per_epoch: int | None) -> RunLength:
    """Check what the caller says about the length of the run."""
    with at("total_steps"):
        total_steps = Count(None, low=1).check(total_steps)
    with at("steps_per_epoch"):
        return RunLength(total_steps, Count(None, low=1).check(steps_per_epoch))
