"""Makes Keras's `LossScaleOptimizer` tell a recipe of its overflows, and load together with it.

It has no hook for either, and `compile` creates one unasked, so this file wraps three of its
methods, two of them private. Around any other optimizer they do what Keras wrote.
"""

from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

_stateful = LossScaleOptimizer._stateful_handle_non_finite_grads
_stateless = LossScaleOptimizer._stateless_handle_non_finite_grads
_load = LossScaleOptimizer.load_own_variables


def install() -> None:
    LossScaleOptimizer._stateful_handle_non_finite_grads = _on_overflow
    LossScaleOptimizer._stateless_handle_non_finite_grads = _on_stateless_overflow
    LossScaleOptimizer.load_own_variables = _load_with_inner


def _accumulating_runs(scaler: Any) -> list[Any]:
    """Those of the inner optimizer, or of the ones that a `MultiOptimizer` holds."""
    inner = getattr(scaler.inner_optimizer, "optimizers", [scaler.inner_optimizer])
    runs = [getattr(optimizer, "optfactory_run", None) for optimizer in inner]
    return [run for run in runs if run and run.state and run.recipe.accumulate > 1]


def _on_overflow(scaler: Any) -> None:
    _stateful(scaler)
    for run in _accumulating_runs(scaler):
        run.overflow()


def _on_stateless_overflow(scaler: Any, state: Any, weights: Any) -> tuple[Any, Any]:
    weights, state = _stateless(scaler, state, weights)
    if runs := _accumulating_runs(scaler):
        with keras.StatelessScope(list(zip(scaler.variables, state, strict=True))) as scope:
            for run in runs:
                run.overflow()
        state = [scope.get_current_value(variable) for variable in scaler.variables]
    return weights, state


def _load_with_inner(scaler: Any, store: Any) -> None:
    """Keras would skip the loss scale unless both optimizers already had their variables.

    The store holds the scaler's variables and then a copy of the inner optimizer's, which Keras
    loads next. Only then is it known whether this is the same run, and where the copy begins.
    """
    run = getattr(scaler.inner_optimizer, "optfactory_run", None)
    if run is None:
        _load(scaler, store)
        return
    count = len(store.keys())
    first = [store[key] for key in "0123" if key in store]

    def finish(inner_count: int) -> None:
        own = first[: count - inner_count]
        if own[2:] and not scaler.built:
            scaler.build(run.layout.present(run.variables))
        if scaler.built:
            steps, scale = own[2:] or (0, scaler.initial_scale)
            scaler.step_counter.assign(steps)
            scaler.dynamic_scale.assign(scale)

    run.after_loading = finish
