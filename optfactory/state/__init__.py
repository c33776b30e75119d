"""Save an optimizer's state to one portable file, and load it on any backend."""

import os
from collections.abc import Sequence
from typing import Any

from optfactory.control import run_of
from optfactory.errors import at
from optfactory.recipe.entries import Texts
from optfactory.state import file
from optfactory.state.fitting import check_gates, fitted
from optfactory.state.matching import Rename, pair
from optfactory.state.recipes import check_same_optimizer, check_same_recipe

__all__ = ["load_state", "save_state"]


def save_state(opt: Any, path: str | os.PathLike[str], *, state: Any = None) -> None:
    """Write the recipe, the counters and each parameter's state, but not the weights.

    A file already at `path` stays whole until the new one is complete. JAX passes `state`.
    """
    run, path = run_of(opt), file.checked_path(path)
    with at(source=path):
        file.write(path, run.recipe.to_dict(), run.snapshot(state), run.framework)


def load_state(
    opt: Any,
    path: str | os.PathLike[str],
    *,
    state: Any = None,
    rename: Rename | None = None,
    skip: str | Sequence[str] = (),
    new_recipe: bool = False,
) -> Any:
    """Go on from a file that `save_state` wrote. On an error, nothing is changed.

    `rename` turns the file's parameter names into this model's: a mapping, or a function.
    `skip` is a glob, or several, on either side's names: those parameters start afresh.
    With `new_recipe`, the optimizer's recipe may differ from the file's, even in what it freezes,
    and its hyperparameters win. JAX passes `state`, and gets the new one back.
    """
    run, path = run_of(opt), file.checked_path(path)
    with at(source=path):
        with at("skip"):
            globs = () if skip in (None, (), []) else Texts(None, "").check(skip)
        recipe, saved, origin = file.read(path)
        (check_same_optimizer if new_recipe else check_same_recipe)(recipe, run.recipe)
        if new_recipe:
            saved.options, saved.switches = {}, {}
        running = run.snapshot(state)
        pairs = pair(saved, running, rename, globs, refreeze=new_recipe)
        if origin not in (None, run.framework):
            check_gates(saved, running, pairs)
        return run.restore(fitted(saved, running, run.recipe, pairs), state)
