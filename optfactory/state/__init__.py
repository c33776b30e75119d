"""Save an optimizer's state to one portable file, and load it on any backend."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from optfactory.backends.deferred import deferring
from optfactory.backends.evaluation import SAVED_KEYS, TRAINING
from optfactory.control import run_of
from optfactory.errors import StateError, at
from optfactory.recipe.entries import Texts
from optfactory.recipe.former import warn_of_former_reading
from optfactory.state import file
from optfactory.state.fitting import check_gates, fitted
from optfactory.state.matching import Rename, pair
from optfactory.state.positions import by_place_in_groups
from optfactory.state.recipes import check_same_optimizer, check_same_recipe

__all__ = ["load_state", "save_state"]


def save_state(opt: Any, path: str | os.PathLike[str], *, state: Any = None) -> None:
    """Write the recipe, the counters and each parameter's state, but not the weights.

    Inside `eval_weights`, the file also holds the training weights, which the model then lacks.

    Args:
        opt: An optimizer that `build` returned, or a trainer's wrapper around one.
        path: The file to write. An older one stays whole until the new one is complete.
        state: On JAX, the optimizer's state.

    Raises:
        StateError: The file cannot be written.

    Example:
        >>> of.save_state(of.build("adamw", model), "adamw.safetensors")
    """
    run, path = run_of(opt), file.checked_path(path)
    with at(source=path), deferring():
        snapshot = replace(run.snapshot(state), framework=run.framework)
        for name, arrays in run.kept_on_host().items():
            snapshot.slots[name] |= arrays
        file.write(path, run.recipe.to_dict(), snapshot)


def load_state(
    opt: Any,
    path: str | os.PathLike[str],
    *,
    state: Any = None,
    params: Any = None,
    rename: Rename | None = None,
    skip: str | Sequence[str] = (),
    new_recipe: bool = False,
) -> Any:
    """Go on from a file that `save_state` wrote, on any backend. On an error, nothing is changed.

    Args:
        opt: An optimizer that `build` returned, or a trainer's wrapper around one.
        path: The file to read.
        state: On JAX, the optimizer's state.
        params: On JAX, the parameters. A file that was saved inside `eval_weights` calls for them.
        rename: Turns the file's parameter names into this model's: a mapping, or a function.
        skip: A glob, or several, on either side's names. Those parameters start afresh.
        new_recipe: The optimizer's recipe may differ from the file's, even in what it freezes, and
            its hyperparameters win.

    Returns:
        On JAX, the new state or, with `params`, `(params, state)`.

    Raises:
        StateError: The file is missing or damaged, or does not fit the optimizer.

    Example:
        >>> of.save_state(of.build("adamw", model, lr=0.1), "first.safetensors")
        >>> of.load_state(of.build("adamw", model, lr=0.01), "first.safetensors", new_recipe=True)
    """
    run, path = run_of(opt), file.checked_path(path)
    with at(source=path), deferring(), ExitStack() as files:
        run.check_loadable()
        with at("skip"):
            globs = () if skip in (None, (), []) else Texts(None, "").check(skip)
        recipe, saved, intact = file.read(path, files)
        (check_same_optimizer if new_recipe else check_same_recipe)(recipe, run.recipe)
        run.check_params(params, any(TRAINING in own for own in saved.slots.values()))
        if saved.framework != run.framework:
            saved.extras, saved.shared_extras, saved.groups = {}, None, []
        before = running = run.snapshot(state)
        if rename is None and not globs:
            rename = by_place_in_groups(saved, running)
        if new_recipe:
            saved.options, saved.switches, saved.groups = {}, {}, []
        try:
            if (former := saved.former and not new_recipe) != running.former:
                running = run.snapshot(state := run.regroup(former, state))
                for name, options in running.options.items():
                    if options.keys() != before.options.get(name, options).keys():
                        running.slots[name] = {}  # What it holds is another rule's.
            running.framework = run.framework
            pairs = pair(saved, running, rename, globs, refreeze=new_recipe)
            if saved.framework not in (None, run.framework):
                check_gates(saved, running, pairs)
            rewrapped = recipe.get("wrap", []) != run.recipe.to_dict().get("wrap", [])
            snapshot = fitted(saved, running, run.recipe, pairs, rewrapped)
            if not intact:  # Last, since any other finding says more.
                raise StateError("The file is damaged: its contents do not fit its checksum.")
            if running.former:
                warn_of_former_reading()
            weights = {
                name: {key: np.asarray(own.pop(key)) for key in SAVED_KEYS if key in own}
                for name, own in snapshot.slots.items()
            }
            if not run.takes_deferred:
                for own in snapshot.slots.values():
                    own.update({key: np.asarray(x) for key, x in own.items()})
            return run.load_training_weights(weights, run.restore(snapshot, state), params)
        except BaseException:
            if running.former != before.former:
                run.regroup(before.former, state)
            raise
