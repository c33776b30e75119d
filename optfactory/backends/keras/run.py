"""The traced engine over Keras variables.

Uses private interfaces: how an optimizer tracks variables, and a variable's `_value`.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from keras.src.backend.common.stateless_scope import in_stateless_scope

from optfactory.backends import traced
from optfactory.backends.declaration import Snapshot
from optfactory.backends.evaluation import Weights
from optfactory.backends.keras import float8, windows
from optfactory.backends.keras.arguments import DecayExclusions
from optfactory.backends.keras.layout import Layout, sharding
from optfactory.backends.keras.models import find_model
from optfactory.backends.keras.parameters import find_variables
from optfactory.backends.keras.platform import PLATFORM, calling_model
from optfactory.backends.keras.weights import KerasSlots, opened_weights
from optfactory.backends.traced import StateSpec, TracedRun, TracedUpdate, adjustable
from optfactory.core.slots import working_dtype
from optfactory.errors import ArgumentError, OptFactoryWarning
from optfactory.observing import Observer
from optfactory.recipe.model import Recipe
from optfactory.recipe.wrappers import wrapped

LACKS = {
    **{feature: why for feature, why in traced.LACKS.items() if feature != "state_dtype"},
    "observers on TensorFlow": "Keras on TensorFlow cannot call observers from a compiled step.",
    "tf.distribute": "The update does not sum gradients over a strategy's replicas.",
    "engine: fused": "Only Keras on PyTorch has it. JAX and TensorFlow fuse the update themselves.",
}


class KerasRun(TracedRun):
    """Holds what Keras must not track or save: the target, the engine and the observers.

    Until the state is allocated, `layout` is empty or a saved optimizer's. `variables` has None
    for each that the layout calls absent. `model` is the one whose `fit` runs the steps.
    `arguments` are those of Keras's that the recipe was made from.
    """

    framework = "keras"
    always_counts_skips = True

    def __init__(self, optimizer: Any, recipe: Recipe, target: Any) -> None:
        self.optimizer, self.recipe, self.target = optimizer, recipe, target
        self.numbers = {name: x for name, x in adjustable(recipe).items() if name != "lr"}
        self.observers = []
        self.layout, self.model = Layout([]), target
        self.variables: list[Any] = []
        self.state: dict[str, Any] = {}
        self.engine = "auto"
        self.arguments: dict[str, Any] = {}
        self.exclusions: DecayExclusions | None = None
        self._binds_later = target is None
        self.after_loading: Callable[[int], None] | None = None
        self._frozen_weights: list[Any] = []
        self._in_place: Any = None
        self._before_regroup: tuple[Layout, TracedUpdate, dict[str, Any]] | None = None

    @property
    def ends_on_average(self) -> bool:
        """Keras's `use_ema`: `fit` validates the training weights, and then overwrites them."""
        inside = (wrapped(spec.rule, self.recipe.wrap[:-1]) for spec in self.recipe.optimizers())
        return bool(self.arguments.get("use_ema")) and not any(x.eval_weights for x in inside)

    def bind(self, variables: Sequence[Any] = ()) -> None:
        """Until there is state: find the model, and name the variables that are not to decay."""
        if self.state:
            return
        if self._binds_later and not self.layout.infos:
            self.target = self.model = find_model(self.optimizer, variables)
        if self.exclusions and (variables or self.target is not None):
            variables = variables or find_variables(self.target)[0]
            names = [info.name for info in Layout.of(variables, self.target).infos]
            self.recipe = self.exclusions.in_recipe(variables, names)

    def check_loadable(self) -> None:
        super().check_loadable()
        self.bind()  # The saved recipe is compared with this one.

    def layout_of(self, variables: Sequence[Any]) -> Layout:
        """A saved optimizer's layout if it fits these variables, or else their own."""
        own, saved = Layout.of(variables, self.target), self.layout
        if not saved.trains_as(own):
            return own
        if saved.absent:
            return saved
        infos = saved.infos if self.target is None else own.infos
        return replace(own, infos=infos, former=saved.former)

    def layout_to_save(self) -> Layout:
        """The layout for a copy of the model: layers may have been frozen or unfrozen since."""
        if self.state and not self.unfrozen():
            frozen = [i for i, v in enumerate(self.variables) if v is None or not v.trainable]
            return replace(self.layout, absent=frozen)
        if self.target is None:
            return self.layout
        return Layout.of(find_variables(self.target)[0], self.target)

    def unfrozen(self) -> list[Any]:
        """The model's weights that were not trainable when the state was allocated, and now are."""
        return [weight for weight in self._frozen_weights if weight.trainable]

    def allocate(self, variables: Sequence[Any]) -> None:
        self.bind(variables)
        self.model = calling_model() or self.model
        if self.target is None and self.model is not None:
            # A loaded optimizer's target is its model, unless it went by other names.
            names = [info.name for info in self.layout.present(self.layout.infos)]
            if names == [info.name for info in find_variables(self.model)[1]]:
                self.target = self.model
        self._install(*self.layout_of(variables).plan(self.recipe), variables)
        self._frozen_weights = list(getattr(self.target, "non_trainable_weights", ()))

    def change_layout(self, layout: Layout) -> None:
        """Have state in this layout. If the arrays then differ, they start afresh."""
        self._before_regroup = None
        if not self.state:
            self.layout = layout
            self.optimizer.build_on_target()
        self.fetch()
        layout, update = layout.plan(self.recipe)
        if layout != self.layout:
            self._install(layout, update, self.layout.present(self.variables))

    def regroup(self, former: bool, state: Any) -> None:
        self.read(state)
        layout, update = replace(self.layout, former=former).plan(self.recipe)
        if layout != self.layout:
            before = self.layout, self.update, self.state
            layout, update, arrays = self._before_regroup or (layout, update, None)
            self._install(layout, update, layout.present(self.variables), arrays)
            self._before_regroup = before if arrays is None else None

    def _install(
        self,
        layout: Layout,
        update: TracedUpdate,
        present: Sequence[Any],
        state: dict[str, Any] | None = None,
    ) -> None:
        """Give the optimizer this state, or a new one, in place of any that it has."""
        self.recompile()
        placed = dict(zip(layout.present(range(len(layout.infos))), present, strict=True))
        self.layout, self.update = layout, update
        self.variables = [placed.get(position) for position in range(len(layout.infos))]
        for variable in self.state.values():
            self.optimizer._untrack_variable(variable)
        self.state = state or {key: self._variable(key, x) for key, x in update.specs.items()}
        for variable in state.values() if state else ():
            self.optimizer._track_variable(variable)
        self._in_place = None
        has_layer_scales = any(bucket.group.layer_scales for bucket in update.buckets)
        if PLATFORM.in_place and not (has_layer_scales or update.complex_dtypes):
            from optfactory.backends.keras.in_place import InPlaceRun

            self._in_place = InPlaceRun(update, self.engine)
            self._in_place.observers = self.observers

    def _variable(self, key: str, spec: StateSpec) -> Any:
        initializer = _initializer(spec)
        if key == "updates":  # Before there is state, a user may set Keras's own `iterations`.
            initializer = lambda shape, dtype: self.optimizer._iterations.numpy().astype(dtype)  # noqa: E731
        like = None if spec.position is None else self.variables[spec.position]
        name = key.replace(":", "_").replace(".", "_")
        return self.optimizer.add_variable(
            spec.shape, initializer, spec.dtype, name=name, **sharding(like)
        )

    def step(self, grads: Sequence[Any], flush: bool = False) -> None:
        """Take one micro-batch, with a gradient or None for each variable."""
        self.check_training("step")
        with PLATFORM.updating():
            grads = [None if grad is None else PLATFORM.dense(grad) for grad in grads]
            for position in self.update.complex_dtypes:
                if grads[position] is not None:
                    grads[position] = PLATFORM.ascent(grads[position])
            scales = {
                position: grads[position]
                for position, variable in enumerate(self.variables)
                if getattr(variable, "overwrite_with_gradient", False)
            }
            if factor := self.optimizer.loss_scale_factor:
                grads = [None if grad is None else _unscaled(grad, factor) for grad in grads]
            if scales:
                others = [None if i in scales else grad for i, grad in enumerate(grads)]
                update_others = partial(self._update, others, flush)
                float8.step(self.update, self.state, self.variables, scales, update_others)
            else:
                self._update(grads, flush)
            for variable, grad, group in zip(
                self.variables, grads, self.update.groups, strict=True
            ):
                if group and (flush or grad is not None) and getattr(variable, "constraint", None):
                    variable.assign(variable.constraint(variable))

    def _update(self, grads: Sequence[Any], flush: bool) -> None:
        arrays, params = self._arrays(), self._params()
        numbers = {**self.numbers, "lr": _value(self.optimizer.learning_rate)}
        accumulates = self.recipe.accumulate > 1
        if (
            self._in_place
            and not in_stateless_scope()
            and all(p is None or p.is_contiguous() for p in params)
        ):
            if self._in_place.apply(grads, params, arrays, numbers, flush):
                self._assign(windows.without_discarded(self.update, arrays))
            if "lr" in self.recipe.schedules:  # Assigning a number would wait for a device.
                self.optimizer._learning_rate.value.fill_(self._in_place.scheduled()["lr"])
            return
        if self.update.guarded and not (
            PLATFORM.is_traced(arrays["updates"]) or in_stateless_scope()
        ):
            self.check_ranges(None)
        step = self.update(grads, params, arrays, numbers, measure=self.measures, flush=flush)
        astype = PLATFORM.functions.astype
        for variable, param, change in zip(self.variables, params, step.increments, strict=True):
            if change is not None and variable is not None:
                exact = astype(param, working_dtype(variable.dtype)) + change
                variable.assign(astype(exact, variable.dtype))
        changed = {key: x for key, x in step.state.items() if x is not arrays[key]}
        if accumulates:
            changed |= windows.without_discarded(self.update, step.state)
        self.write(None, changed, {})
        if self.observers and PLATFORM.call_host:
            PLATFORM.call_host(self._notify, *step.seen)
        if PLATFORM.is_traced(step.state["updates"]):
            model = calling_model()
            self.model = model or self.model
            self.forget_compiled = partial(PLATFORM.forget_compiled, model)
        elif self.update.may_skip:
            self.check_skips(int(step.state["skips"]), not int(step.state["micro_batches"]))

    def overflow(self) -> None:
        """Count a micro-batch that a loss scaler held back, and discard its window."""
        arrays = self._arrays()
        self._assign(windows.discarded(self.update, arrays, arrays["micro_batches"] + 1))

    def sync(self) -> None:
        """On JAX, `fit` holds the state during an epoch, until the model is asked for it."""
        held = self.optimizer._iterations._value is None and not in_stateless_scope()
        if held and not PLATFORM.is_traced(keras.ops.add(0, 0)):  # A step must not take it back.
            for name in ("state_sync", "jax_state_sync"):
                getattr(self.model, name, lambda: None)()

    def fetch(self) -> None:
        """Make sure that the variables hold the state."""
        self.sync()
        if self.state and self.state["updates"]._value is None:
            raise ArgumentError("fit holds the state. In a callback, use self.model.optimizer.")

    def _notify(self, *seen: Any) -> None:
        self.notify(*map(self.to_numpy, seen))

    def _arrays(self) -> dict[str, Any]:
        return {key: _value(variable) for key, variable in self.state.items()}

    def _params(self) -> list[Any]:
        return [None if variable is None else _value(variable) for variable in self.variables]

    def weights(self) -> AbstractContextManager[Weights]:
        return opened_weights(self)

    def slots(self, state: Any) -> KerasSlots:
        return KerasSlots(self)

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
        if self._in_place:
            self._in_place.bind(self._params(), self._arrays())
        report = self._in_place.engine_report() if self._in_place else super().engine_report()
        absent = {self.layout.infos[position].name for position in self.layout.absent}
        return {name: engine for name, engine in report.items() if name not in absent}

    def snapshot(self, state: Any) -> Snapshot:
        snapshot = super().snapshot(state)
        windows.make_portable(snapshot, self.recipe.accumulate)
        return replace(snapshot, ordered=True, former=self.layout.former)

    def restore(self, snapshot: Snapshot, state: Any) -> None:
        super().restore(snapshot, state)
        self._before_regroup = None
        # A schedule that was assigned to `learning_rate` reads Keras's own count of batches.
        batches = snapshot.progress["updates"] * self.recipe.accumulate
        self.optimizer._iterations.assign(int(batches + snapshot.progress["micro_batches"]))
        if snapshot.overflowed and self.recipe.accumulate > 1:
            taken = int(snapshot.progress["micro_batches"])
            self._assign(windows.discarded(self.update, self._arrays(), taken))

    def flush(self, state: Any, params: Any) -> None:
        if self.state and self.recipe.accumulate > 1:
            self.fetch()
            self._assign({"micro_batches": keras.ops.maximum(self.state["micro_batches"], 0)})
            self.step([None] * len(self.variables), flush=True)

    def read(self, state: Any) -> tuple[TracedUpdate, dict[str, Any], dict[str, Any]]:
        self.optimizer.build_on_target()
        self.fetch()
        numbers = {**self.numbers, "lr": _value(self.optimizer.learning_rate)}
        return self.update, self._arrays(), numbers

    def write(self, state: Any, arrays: Mapping[str, Any], hyperparams: Mapping[str, Any]) -> None:
        self.set_numbers({name: x for name, x in hyperparams.items() if name != "lr"})
        arrays = {key: PLATFORM.dense(array) for key, array in arrays.items()}
        arrays |= self._recoded(arrays)
        scheduled = self.recipe.schedules and self.update.scheduled(self._arrays() | arrays)
        self._assign(arrays)
        self._show({**hyperparams, **scheduled}.get("lr"))

    def _recoded(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """A variable cannot change its dtype, so a loaded `compensation` is converted at once."""
        update = self.update
        if all(update.dtype_to_load(k, x) == update.specs[k].dtype for k, x in arrays.items()):
            return {}
        new = update.recoded(self._params(), self._arrays() | dict(arrays))
        given, kept = (sum(int(keras.ops.count_nonzero(x[k])) for k in new) for x in (arrays, new))
        if kept < 0.9 * given and any("float" in traced.dtype_name(arrays[k]) for k in new):
            warnings.warn(
                "The saved compensation does not fit these weights, and much of it is dropped. "
                "To resume exactly, load the weights before the optimizer's state.",
                OptFactoryWarning,
                stacklevel=2,
            )
        return new

    def set_numbers(self, numbers: Mapping[str, float]) -> None:
        """Replace numbers of the main optimizer, other than its rate."""
        if any(self.numbers.get(name) != number for name, number in numbers.items()):
            self.recompile()
            self.numbers |= numbers

    def _assign(self, arrays: Mapping[str, Any]) -> None:
        for key, array in arrays.items():
            self.state[key].assign(array)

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


def _unscaled(grad: Any, factor: float) -> Any:
    """In float16 the division would flush the very gradients that the scale is there to keep."""
    is_half = traced.dtype_name(grad) == "float16"
    return (PLATFORM.functions.astype(grad, "float32") if is_half else grad) / factor
