"""Save an optimizer's state to one portable file, and load it on any backend."""

import os
from typing import Any

from optfactory.control import run_of
from optfactory.errors import at
from optfactory.state import file
from optfactory.state.fitting import fitted
from optfactory.state.matching import Rename
from optfactory.state.recipes import check_same_optimizer, check_same_recipe

__all__ = ["load_state", "save_state"]


def save_state(opt: Any, path: str | os.PathLike[str], *, state: Any = None) -> None:
    """Write the recipe, the counters and each parameter's state, but not the weights.

    A file already at `path` stays whole until the new one is complete. JAX passes `state`.
    """
    run, path = run_of(opt), file.checked_path(path)
    with at(source=path):
        file.write(path, run.recipe.to_dict(), run.snapshot(state))


def load_state(
    opt: Any,
    path: str | os.PathLike[str],
    *,
    state: Any = None,
    rename: Rename | None = None,
    new_recipe: bool = False,
) -> Any:
    """Go on from a file that `save_state` wrote. On an error, nothing is changed.

    `rename` turns the file's parameter names into this model's: a mapping, or a function.
    With `new_recipe`, the optimizer's recipe may differ from the file's, and its hyperparameters
    win. JAX passes `state`, and gets the new one back.
    """
    run, path = run_of(opt), file.checked_path(path)
    with at(source=path):
        recipe, saved = file.read(path)
        (check_same_optimizer if new_recipe else check_same_recipe)(recipe, run.recipe)
        if new_recipe:
            saved.options, saved.switches = {}, {}
        return run.restore(fitted(saved, run.snapshot(state), run.recipe, rename), state)
