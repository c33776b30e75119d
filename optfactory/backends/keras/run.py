"""The traced engine over Keras variables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras.src.backend.common.stateless_scope import in_stateless_scope

from optfactory.backends import traced
from optfactory.backends.declaration import Snapshot
from optfactory.backends.keras.parameters import find_variables
from optfactory.backends.keras.platform import PLATFORM
from optfactory.backends.traced import StateSpec, TracedRun, TracedUpdate, adjustable
from optfactory.engines.formula import working_dtype
from optfactory.errors import ArgumentError, TargetError
from optfactory.observing import Observer
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo

LACKS = {
    **{feature: why for feature, why in traced.LACKS.items() if feature != "state_dtype"},
    "observers on TensorFlow": "Keras on TensorFlow cannot call observers from a compiled step.",
    "tf.distribute": "The update does not sum gradients over a strategy's replicas.",
    "engine: fused": "Only Keras on PyTorch has it. JAX and TensorFlow fuse the update themselves.",
}


class KerasRun(TracedRun):
    """Holds what Keras must not track or save: the target, the engine and the observers.

    `infos` names the variables when there is no target, as in a model that was loaded.
    """

    def __init__(
        self, optimizer: Any, recipe: Recipe, target: Any, infos: Sequence[ParameterInfo]
    ) -> None:
        self.optimizer, self.recipe, self.target, self.infos = optimizer, recipe, target, infos
        self.numbers = {name: x for name, x in adjustable(recipe).items() if name != "lr"}
        self.observers = []
        self.variables: list[Any] = []
        self.state: dict[str, Any] = {}
        self.engine = "auto"
        self._in_place: Any = None

    def plan(self, variables: Sequence[Any]) -> TracedUpdate:
        """Bind the recipe to variables, named by the target, by the saved list, or by path."""
        known = {}
        if self.target is not None:
            own, infos = find_variables(self.target)
            known = dict(zip(map(id, own), infos, strict=True))
        elif [info.shape for info in self.infos] == [tuple(v.shape) for v in variables]:
            known = dict(zip(map(id, variables), self.infos, strict=True))
        if not known.keys() >= set(map(id, variables)):
            own, infos = find_variables(variables)
            known = dict(zip(map(id, own), infos, strict=True))
        for variable in variables:
            if id(variable) not in known:
                raise TargetError(f"{variable.path!r} is not trainable.")
        return TracedUpdate(
            self.recipe,
            [known[id(variable)] for variable in variables],
            [variable.dtype for variable in variables],
            PLATFORM.functions,
            apart={i for i, variable in enumerate(variables) if _layout(variable)},
        )

    def trainable_infos(self) -> Sequence[ParameterInfo]:
        """Those that a copy of the model would train: layers may have been frozen since."""
        if self.target is not None:
            return find_variables(self.target)[1]
        frozen = {i for i, variable in enumerate(self.variables) if not variable.trainable}
        return [info for i, info in enumerate(self.infos) if i not in frozen]

    def allocate(self, variables: Sequence[Any]) -> None:
        self.update, self.variables = self.plan(variables), list(variables)
        self.infos = self.update.infos
        for key, spec in self.update.specs.items():
            layout = {} if spec.position is None else _layout(variables[spec.position])
            name = key.replace(":", "_").replace(".", "_")
            self.state[key] = self.optimizer.add_variable(
                spec.shape, _initializer(spec), spec.dtype, name=name, **layout
            )
        if PLATFORM.in_place and not any(batch.group.layer_scales for batch in self.update.batches):
            from optfactory.backends.keras.in_place import InPlaceRun

            self._in_place = InPlaceRun(self.update, self.engine)
            self._in_place.observers = self.observers

    def step(self, grads: Sequence[Any], lr: Any, flush: bool = False) -> None:
        """Take one micro-batch, with a gradient or None for each variable."""
        with PLATFORM.updating():
            arrays, params = self._arrays(), [_value(variable) for variable in self.variables]
            grads = [None if grad is None else PLATFORM.dense(grad) for grad in grads]
            numbers = {**self.numbers, "lr": _value(lr)}
            if (
                self._in_place
                and not in_stateless_scope()
                and all(p.is_contiguous() for p in params)
            ):
                self._in_place.take(grads, params, arrays, numbers, flush)
                self._show(self._in_place.scheduled().get("lr"))
                return
            step = self.update(grads, params, arrays, numbers, measure=self.measures, flush=flush)
            astype = PLATFORM.functions.astype
            for variable, param, change in zip(
                self.variables, params, step.increments, strict=True
            ):
                if change is not None:
                    exact = astype(param, working_dtype(variable.dtype)) + change
                    variable.assign(astype(exact, variable.dtype))
            self.write(None, {k: x for k, x in step.state.items() if x is not arrays[k]}, {})
        if self.observers and PLATFORM.call_host:
            PLATFORM.call_host(self._notify, *step.seen)
        if PLATFORM.is_traced(step.state["updates"]):
            self.forget_compiled = PLATFORM.forget_compiled
        elif self.recipe.nonfinite == "skip":
            self.check_skips(int(step.state["skips"]), not int(step.state["micro_batches"]))

    def _fetch(self) -> None:
        """On JAX, `fit` holds the state during an epoch, until the model is asked for it."""
        if self.state["updates"]._value is not None:
            return
        for name in ("state_sync", "jax_state_sync"):
            getattr(self.target, name, lambda: None)()
        if self.state["updates"]._value is None:
            raise ArgumentError("fit holds the state. In a callback, use self.model.optimizer.")

    def _notify(self, *seen: Any) -> None:
        self.notify(*map(self.to_numpy, seen))

    def _arrays(self) -> dict[str, Any]:
        return {key: _value(variable) for key, variable in self.state.items()}

    def add_observer(self, observer: Observer) -> None:
        if PLATFORM.call_host is None:
            raise ArgumentError(LACKS["observers on TensorFlow"])
        super().add_observer(observer)

    def to_numpy(self, array: Any) -> Any:
        return array if isinstance(array, float) else keras.ops.convert_to_numpy(array)

    def current_lr(self, state: Any) -> float:
        if self.state:
            return super().current_lr(state)
        return traced.as_float(self.to_numpy(_value(self.optimizer.learning_rate)))

    def engine_report(self) -> dict[str, tuple[str, str]]:
        self.optimizer.build_on_target()
        if not self._in_place:
            return super().engine_report()
        self._in_place.bind([variable.value for variable in self.variables], self._arrays())
        return dict(self._in_place.engine_report())

    def snapshot(self, state: Any) -> Snapshot:
        return replace(super().snapshot(state), ordered=True)

    def flush(self, state: Any, params: Any) -> None:
        if self.state and self.recipe.accumulate > 1:
            self._fetch()
            self.step([None] * len(self.variables), self.optimizer.learning_rate, flush=True)
            for variable in self.variables:
                if variable.constraint is not None:
                    variable.assign(variable.constraint(variable))

    def read(self, state: Any) -> tuple[TracedUpdate, dict[str, Any], dict[str, Any]]:
        self.optimizer.build_on_target()
        self._fetch()
        numbers = {**self.numbers, "lr": _value(self.optimizer.learning_rate)}
        return self.update, self._arrays(), numbers

    def write(self, state: Any, arrays: Mapping[str, Any], hyperparams: Mapping[str, Any]) -> None:
        arrays = {key: PLATFORM.dense(array) for key, array in arrays.items()}
        scheduled = self.recipe.schedules and self.update.scheduled(self._arrays() | arrays)
        for key, array in arrays.items():
            self.state[key].assign(array)
        self.numbers |= {name: value for name, value in hyperparams.items() if name != "lr"}
        self._show({**hyperparams, **scheduled}.get("lr"))

    def _show(self, lr: Any) -> None:
        variable = self.optimizer._learning_rate
        if lr is not None and isinstance(variable, keras.Variable):
            variable.assign(lr if isinstance(lr, float) else keras.ops.cast(lr, variable.dtype))


def _initializer(spec: StateSpec) -> Any:
    """JAX compiles a program to fill each shape, which takes longer than copying a few MB."""
    if math.prod(spec.shape) > 1 << 22:
        return keras.initializers.Constant(spec.initial) if spec.initial else "zeros"
    return lambda shape, dtype: np.full(shape, spec.initial, dtype)


def _value(variable: Any) -> Any:
    value = variable.value if isinstance(variable, keras.Variable) else variable
    return value if isinstance(value, int | float) else PLATFORM.dense(value)


def _layout(variable: Any) -> dict[str, Any]:
    """The keyword that shards a slot as a distribution shards this variable."""
    layout = getattr(variable, "_layout", None)
    return {} if layout is None else {"layout": layout}
