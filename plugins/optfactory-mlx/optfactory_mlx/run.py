"""The traced engine over MLX arrays."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from optfactory.backends.traced import LACKS as TRACED_LACKS
from optfactory.backends.traced import (
    ArrayFunctions,
    TracedRun,
    TracedUpdate,
    adjustable,
    dtype_name,
)
from optfactory.errors import ArgumentError, StateError, TargetError
from optfactory.recipe.model import Recipe
from optfactory_mlx.parameters import describe, leaves, trainable

LACKS = {
    **TRACED_LACKS,
    "observers under mx.compile": "A step under mx.compile cannot call observers. Remove them.",
}


def _dtype(name: str) -> mx.Dtype:
    dtype: mx.Dtype = getattr(mx, "bool_" if name == "bool" else name)
    return dtype


_FUNCTIONS = ArrayFunctions(
    mx,
    asarray=lambda values, dtype: mx.array(values, _dtype(dtype)),
    astype=lambda x, dtype: x.astype(_dtype(dtype)),
)


class MlxRun(TracedRun):
    """Keeps all that changes in `state`, a flat dict of arrays that `mx.compile` can capture.

    A number such as `beta1` is a constant of the compiled kernels until it is changed. Then it
    joins `state`, and the new entry makes MLX trace each compiled step again.
    """

    def __init__(self, recipe: Recipe, target: Any, engine: str) -> None:
        params = leaves(target)
        if not params:
            raise TargetError("The target holds no trainable parameters.")
        self.target, self.engine = target, engine
        self._dtypes = {name: param.dtype for name, param in params.items()}
        dtypes = [dtype_name(param) for param in params.values()]
        # MLX fuses each tensor's update into one kernel, which packing would only add to.
        apart = range(len(params))
        update = TracedUpdate(recipe, describe(target), dtypes, _FUNCTIONS, apart=apart)
        super().__init__(recipe, update)
        specs, self._numbers = self.update.specs, adjustable(recipe)
        # `step` and `learning_rate` are MLX's names. A dot would nest under `tree_unflatten`.
        self._array_keys = {key: key.replace(".", "_") for key in specs} | {"updates": "step"}
        self.number_keys = {name: f"option:{name}" for name in self._numbers}
        self.number_keys["lr"] = "learning_rate"
        self.state: dict[str, mx.array] = {}
        arrays = {key: mx.full(s.shape, s.initial, _dtype(s.dtype)) for key, s in specs.items()}
        self.write(None, arrays, self._numbers)
        self._step = self._pure_step if engine == "array" else mx.compile(self._pure_step)

    def step(self, gradients: Any, parameters: Any, flush: bool = False) -> Any:
        """Take one micro-batch, and return the new parameters, in a tree like `gradients`."""
        try:
            params = tree_map(lambda _, param: param, gradients, parameters)
        except (KeyError, IndexError, TypeError) as error:
            raise TargetError(f"A gradient has no parameter: {error!r}") from None
        params, state, seen = self._step(gradients, params, self.state, self.measures, flush)
        checked = self.recipe.nonfinite == "skip"
        on_host = (checked or bool(self.observers)) and _evaluate(state["skips"])
        if self.observers and not on_host:
            raise ArgumentError(LACKS["observers under mx.compile"])
        self.state.update(state)
        if on_host:
            self.check_skips(int(state["skips"]), not state["micro_batches"])
        if self.observers:
            self.notify(*map(self.to_numpy, seen))
        return params

    def _pure_step(
        self, gradients: Any, params: Any, state: Any, measure: bool, flush: bool
    ) -> tuple[Any, dict[str, mx.array], tuple[mx.array, ...]]:
        grads, old = dict(tree_flatten(gradients)), dict(tree_flatten(params))
        for name, param in old.items():
            if name not in self._dtypes or self._dtypes[name] != param.dtype:
                raise TargetError(
                    f"{name!r} was added, unfrozen or cast after the optimizer was built. "
                    "Build it again."
                )
        step = self.update(
            [grads.get(name) for name in self._dtypes],
            [old.get(name) for name in self._dtypes],
            *self._split(state),
            measure=measure,
            flush=flush,
        )
        increments = dict(zip(self._dtypes, step.increments, strict=True))

        def moved(name: str, param: mx.array) -> mx.array:
            increment = increments[name]
            return param if increment is None else (param + increment).astype(param.dtype)

        seen = step.applied, step.state["updates"], step.lr, step.state["grad_norm"]
        return tree_map_with_path(moved, params), self._joined(step.state, {}), seen

    def _split(self, state: Any) -> tuple[dict[str, mx.array], dict[str, Any]]:
        return (
            {key: state[stored] for key, stored in self._array_keys.items()},
            {name: state.get(key, self._numbers[name]) for name, key in self.number_keys.items()},
        )

    def _joined(self, arrays: Mapping[str, Any], numbers: Mapping[str, Any]) -> dict[str, mx.array]:
        """Entries of `state`, in which each scheduled number has its value for the next update."""
        numbers = {**numbers, **self.update.scheduled(arrays)}
        wide = _dtype(self.update.wide)
        return {self._array_keys[key]: array for key, array in arrays.items()} | {
            self.number_keys[name]: mx.array(value, wide) for name, value in numbers.items()
        }

    def read(self, state: Any) -> tuple[TracedUpdate, dict[str, Any], dict[str, Any]]:
        arrays, numbers = self._split(self.state)
        for key in self.update.counts:
            arrays[key] = mx.broadcast_to(arrays[key], self.update.specs[key].shape)
        return self.update, arrays, numbers

    def write(self, state: Any, arrays: Mapping[str, Any], hyperparams: Mapping[str, Any]) -> None:
        old = self._split(self.state)[0] if self.state else {}
        new = {key: mx.array(x, _dtype(self.update.specs[key].dtype)) for key, x in arrays.items()}
        for key in new.keys() & self.update.counts:
            # Picking a tensor's own count out of a vector costs MLX as much as a small update.
            if mx.all(new[key] == new[key][0]):
                new[key] = new[key][0]
        changed = {
            name: value
            for name, value in hyperparams.items()
            if name == "lr"
            or self.number_keys[name] in self.state
            or isinstance(value, mx.array)
            or value != self._numbers[name]
        }
        self.state.update(self._joined(old | new, changed))

    def replace_state(self, state: Mapping[str, mx.array]) -> None:
        """Take over the `state` of an equal optimizer, or raise with nothing changed."""
        shapes = {
            stored: [self.update.specs[key].shape] for key, stored in self._array_keys.items()
        }
        for key in (*self.update.counts, *self.number_keys.values()):
            shapes.setdefault(key, []).append(())
        for key in {*self._array_keys.values(), *state}:
            if getattr(state.get(key), "shape", None) not in shapes.get(key, ()):
                raise StateError(f"The state does not fit this optimizer: {key!r} differs.")
        self.write(None, {}, self._numbers)
        self.state.update(state)

    def flush(self, state: Any, params: Any) -> None:
        """Update the module, or the dict `params`, in place."""
        if params is None and not isinstance(self.target, nn.Module):
            raise ArgumentError("Pass params= with the current dict, which flush updates in place.")
        target = self.target if params is None else params
        if self.recipe.accumulate > 1:
            no_gradients = tree_map(lambda _: None, trainable(target))
            target.update(self.step(no_gradients, target, flush=True))


def _evaluate(array: mx.array) -> bool:
    """Evaluate an array, and say whether that could be done: under `mx.compile` it cannot."""
    try:
        mx.eval(array)
    except ValueError:
        return False
    return True
