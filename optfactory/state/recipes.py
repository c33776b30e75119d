"""Check a state file's recipe, which is only ever data, against the running one."""

from contextlib import suppress
from typing import Any

from optfactory.errors import OptFactoryError, StateError
from optfactory.recipe.differences import differences, summary
from optfactory.recipe.loading import load_recipe
from optfactory.recipe.model import Recipe


def check_same_optimizer(saved: dict[str, Any], recipe: Recipe) -> None:
    """Raise unless the saved state follows the running optimizer's formula."""
    for difference in differences(saved, recipe.to_dict()):
        if difference.place == ".optimizer.convention" and _has_default_formula(saved, recipe):
            continue
        if difference.place in (".optimizer", ".optimizer.name", ".optimizer.convention"):
            raise StateError(f"The state is another optimizer's: {difference}.")


def _has_default_formula(saved: dict[str, Any], recipe: Recipe) -> bool:
    """The default formulas are PyTorch's, so a run may go between `optim`'s classes and `build`."""
    conventions = saved["optimizer"].get("convention"), recipe.optimizer.convention
    return all(convention in (None, "torch") for convention in conventions)


def check_same_recipe(saved: dict[str, Any], recipe: Recipe) -> None:
    """Raise if the recipes differ. A key that the file lacks stands for its default."""
    check_same_optimizer(saved, recipe)
    found = differences(saved, recipe.to_dict())
    if found and all(difference.saved is None for difference in found):
        # The file names nothing that the running recipe does not, so this imports nothing new.
        with suppress(OptFactoryError):
            found = differences(load_recipe(saved, allow_imports=True).to_dict(), recipe.to_dict())
    if found:
        raise StateError(
            f"The state was saved under another recipe: {summary(found)}. "
            "To go on under this one, pass new_recipe=True."
        )
