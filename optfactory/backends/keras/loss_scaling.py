"""Makes Keras's `LossScaleOptimizer` tell a recipe of its overflows, and load together with it.

Uses private interfaces: Keras has no hook for either, and `compile` creates a scaler unasked, so
three of its methods are wrapped. Around any other optimizer they do what Keras wrote. If the two
private ones have moved, a recipe that accumulates is refused, since no other needs them.
"""

from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from optfactory.errors import ArgumentError

_stateful: Any = getattr(LossScaleOptimizer, "_stateful_handle_non_finite_grads", None)
_stateless: Any = getattr(LossScaleOptimizer, "_stateless_handle_non_finite_grads", None)
_build, _load = LossScaleOptimizer.build, LossScaleOptimizer.load_own_variables


def install() -> None:
    LossScaleOptimizer.load_own_variables = _load_with_inner
    if _stateful and _stateless:
        LossScaleOptimizer._stateful_handle_non_finite_grads = _on_overflow
        LossScaleOptimizer._stateless_handle_non_finite_grads = _on_stateless_overflow
    else:
        LossScaleOptimizer.build = _build_unless_accumulating


def _build_unless_accumulating(scaler: Any, var_list: Any) -> None:
    if _accumulating_runs(scaler):
        raise ArgumentError(
            f"Keras {keras.__version__} does not report a LossScaleOptimizer's overflows, which "
            "`accumulate` needs. Remove one of the two, or install an earlier Keras."
        )
    _build(scaler, var_list)


def _accumulating_runs(scaler: Any) -> list[Any]:
    """Those of the inner optimizer, or of the ones that a `MultiOptimizer` holds."""
    inner = getattr(scaler.inner_optimizer, "optimizers", [scaler.inner_optimizer])
    runs = [getattr(optimizer, "optfactory_run", None) for optimizer in inner]
    return [run for run in runs if run and run.recipe.accumulate > 1]


def _on_overflow(scaler: Any) -> None:
    _stateful(scaler)
    for run in _accumulating_runs(scaler):
        if run.state:
            run.overflow()


def _on_stateless_overflow(scaler: Any, state: Any, weights: Any) -> tuple[Any, Any]:
    weights, state = _stateless(scaler, state, weights)
    if runs := [run for run in _accumulating_runs(scaler) if run.state]:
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
