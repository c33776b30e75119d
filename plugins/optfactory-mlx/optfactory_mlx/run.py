"""The traced engine over MLX arrays."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from optfactory.backends.traced import LACKS as TRACED_LACKS
from optfactory.backends.traced import ArrayFunctions, TracedRun, TracedUpdate, dtype_name
from optfactory.errors import ArgumentError, TargetError
from optfactory.recipe.model import Recipe
from optfactory_mlx.parameters import assign, describe, leaves, trainable
from optfactory_mlx.state import State, dtype_named, evaluate

LACKS = {
    **TRACED_LACKS,
    "observers under mx.compile": "A step under mx.compile cannot call observers. Remove them.",
}

_LARGE = 2**17
_FUNCTIONS = ArrayFunctions(
    mx,
    asarray=lambda values, dtype: mx.array(values, dtype_named(dtype)),
    astype=lambda x, dtype: x.astype(dtype_named(dtype)),
)


class MlxRun(TracedRun):
    """Runs the update on trees of parameters, compiled unless the engine is `array`."""

    def __init__(self, recipe: Recipe, target: Any, engine: str) -> None:
        params = leaves(target)
        if not params:
            raise TargetError("The target holds no trainable parameters.")
        self.target, self.engine = target, engine
        self._forms = {name: (param.dtype, param.shape) for name, param in params.items()}
        dtypes = [dtype_name(param) for param in params.values()]
        # MLX fuses each tensor's update into one kernel, which packing would only add to.
        apart = range(len(params))
        update = TracedUpdate(recipe, describe(target), dtypes, _FUNCTIONS, apart=apart)
        super().__init__(recipe, update)
        self.state = State(update)
        self._step = self._pure_step if engine == "array" else mx.compile(self._pure_step)

    def step(self, gradients: Any, parameters: Any, flush: bool = False) -> Any:
        """Take one micro-batch, and return the new parameters, in a tree like `gradients`."""
        try:
            params = tree_map(lambda _, param: param, gradients, parameters)
        except (KeyError, IndexError, TypeError) as error:
            raise TargetError(f"A gradient has no parameter: {error!r}") from None
        self.state.check_schedules()
        entries = self.state.entries
        params, state, seen = self._step(gradients, params, entries, self.measures, flush)
        checked = self.recipe.nonfinite == "skip"
        on_host = (checked or bool(self.observers)) and evaluate(state["step"])
        if self.observers and not on_host:
            raise ArgumentError(LACKS["observers under mx.compile"])
        self.state.advance(state)
        if on_host and checked:
            self.check_skips(int(state["skips"]), not state.get("micro_batches"))
        if self.observers:
            self.notify(*map(self.to_numpy, seen))
        return params

    def _pure_step(
        self, gradients: Any, params: Any, state: Any, measure: bool, flush: bool
    ) -> tuple[Any, dict[str, mx.array], tuple[mx.array, ...]]:
        grads, old = dict(tree_flatten(gradients)), dict(tree_flatten(params))
        for name, param in old.items():
            if self._forms.get(name) != (param.dtype, param.shape):
                raise TargetError(
                    f"{name!r} was added, unfrozen, cast or resized after the optimizer was built. "
                    "Build it again."
                )
        step = self.update(
            [grads.get(name) for name in self._forms],
            [old.get(name) for name in self._forms],
            *self.state.split(state),
            measure=measure,
            flush=flush,
        )
        increments = dict(zip(self._forms, step.increments, strict=True))

        def moved(name: str, param: mx.array) -> mx.array:
            increment = increments[name]
            return param if increment is None else (param + increment).astype(param.dtype)

        entries = tree_map(_in_its_own_kernel, self.state.joined(step.state, state))
        return tree_map_with_path(moved, params), entries, step.seen

    def read(self, state: Any) -> tuple[TracedUpdate, dict[str, Any], dict[str, Any]]:
        arrays, numbers = self.state.split(self.state.entries)
        for key in self.update.counts:
            arrays[key] = mx.broadcast_to(arrays[key], self.update.specs[key].shape)
        return self.update, arrays, numbers

    def write(self, state: Any, arrays: Mapping[str, Any], hyperparams: Mapping[str, Any]) -> None:
        self.state.write(arrays, hyperparams)

    def flush(self, state: Any, params: Any) -> None:
        """Update the module, or the dict `params`, in place."""
        if params is None and not isinstance(self.target, nn.Module):
            raise ArgumentError("Pass params= with the current dict, which flush updates in place.")
        target = self.target if params is None else params
        if self.recipe.accumulate > 1:
            no_gradients = tree_map(lambda _: None, trainable(target))
            assign(target, self.step(no_gradients, target, flush=True))


def _in_its_own_kernel(array: mx.array) -> mx.array:
    """Keep a large array of new state from being fused with its parameter's update, on a CPU.

    Only a kernel with one output writes over its input. One with several allocates them, and the
    page faults cost more than the extra pass. `contiguous` copies nothing, but ends a fusion.
    """
    alone = array.size >= _LARGE and mx.default_device() == mx.cpu
    return mx.contiguous(array) if alone else array
