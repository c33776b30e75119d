"""All that a backend needs when its framework traces or compiles the update.

A backend wraps its array functions in `ArrayFunctions`, makes a `TracedUpdate`, allocates the
arrays that its `specs` list, and calls it on every micro-batch. `TracedRun` does the rest.
"""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from optfactory.backends.declaration import Run, Snapshot
from optfactory.engines.compact.traced import Coder
from optfactory.engines.formula import is_range
from optfactory.engines.traced.layout import Batch, StateSpec
from optfactory.engines.traced.operands import ArrayFunctions, Trace, dtype_name
from optfactory.engines.traced.update import Step, TracedUpdate
from optfactory.errors import (
    ArgumentError,
    EngineError,
    NonFiniteError,
    OptFactoryWarning,
    at,
    shown,
)
from optfactory.observing import Observer, Time, Update
from optfactory.recipe.model import Recipe
from optfactory.rules import Array

__all__ = [
    "LACKS",
    "ArrayFunctions",
    "StateSpec",
    "Step",
    "TracedRun",
    "TracedUpdate",
    "adjustable",
    "as_float",
    "check_traceable",
    "dtype_name",
]

LACKS = {
    "nonfinite: raise": "A compiled update cannot raise. Use nonfinite: skip.",
    "observer: time": "A compiled update has no time of its own on the host. Use a profiler.",
    "engine: fused": "The framework's own compiler fuses the update. Use engine='auto'.",
    "state_dtype": "This backend stores no state as bfloat16 or int8. Remove state_dtype.",
}
_NUMPY = ArrayFunctions(
    np,
    permute_dims=np.transpose,
    astype=lambda x, dtype: x.astype(dtype),
    view=lambda x, dtype: x.view(dtype),
)


def check_traceable(recipe: Recipe, engine: str, lacks: Mapping[str, str] = LACKS) -> None:
    """Refuse what a traced update cannot do. A backend with `state_dtype` passes its `lacks`."""
    if engine == "fused":
        raise EngineError(LACKS["engine: fused"])
    if recipe.state_dtype != "float32" and "state_dtype" in lacks:
        with at("state_dtype", source=recipe.source):
            raise ArgumentError(lacks["state_dtype"])
    if recipe.nonfinite == "raise":
        with at("nonfinite", source=recipe.source):
            raise ArgumentError(LACKS["nonfinite: raise"])


def adjustable(recipe: Recipe) -> dict[str, float]:
    """The main optimizer's numbers, less those whose zero left it without the state they need."""
    rule, options = recipe.optimizer.rule, recipe.optimizer.options
    off = {slot.when for slot in rule.state.values() if not options.get(slot.when or "")}
    return {n: options[n] for n in rule.numbers if n not in off or n in recipe.schedules}


def as_float(scalar: Array) -> float:
    """A scalar as the shortest decimal that rounds to it: float32's 0.001 gives 0.001."""
    return float(str(np.asarray(scalar)[()]))


class TracedRun(Run):
    """A `Run` over a `TracedUpdate`. A backend supplies `read`, `write` and `flush`."""

    forget_compiled: Callable[[], None] | None = None
    """Once a step is traced, a backend sets this to what makes its framework trace again."""

    def __init__(self, recipe: Recipe, update: TracedUpdate) -> None:
        self.recipe, self.update = recipe, update
        self.observers = []

    @abstractmethod
    def read(self, state: Any) -> tuple[TracedUpdate, dict[str, Array], dict[str, Array]]:
        """Return the update, its state arrays, and the main optimizer's adjustable numbers."""

    @abstractmethod
    def write(self, state: Any, arrays: Mapping[str, Array], hyperparams: Mapping[str, Any]) -> Any:
        """Replace these state arrays, which may be NumPy's, and these numbers."""

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    @property
    def measures(self) -> bool:
        """Whether an observer needs the gradient norm."""
        return any(observer.needs_grad_norm for observer in self.observers)

    def add_observer(self, observer: Observer) -> None:
        if isinstance(observer, Time):
            raise ArgumentError(LACKS["observer: time"])
        super().add_observer(observer)
        if self.forget_compiled:  # What was compiled without the observer would never serve it.
            self.forget_compiled()
            self.forget_compiled = None

    def notify(self, applied: Array, updates: Array, lr: Array, grad_norm: Array) -> None:
        """Tell the observers of a call, given its results on the host."""
        for observer in list(self.observers) if applied else ():
            norm = None if grad_norm < 0 else float(grad_norm)
            observer.on_update(Update(int(updates) - 1, as_float(lr), norm, math.nan))

    def check_skips(self, skips: int, warn: bool = False) -> None:
        """Raise after too many skipped updates in a row. Call it when the count is on the host."""
        if skips > self.recipe.max_skips:
            raise NonFiniteError(
                f"{skips} updates in a row had NaN or infinite gradients, and max_skips is "
                f"{self.recipe.max_skips}. The weights are those of the last good update."
            )
        if skips and warn:
            message = "An update was skipped, because its gradients held NaN or infinity."
            warnings.warn(message, OptFactoryWarning, stacklevel=4)

    def current_lr(self, state: Any) -> float:
        update, arrays, hyperparams = self.read(state)
        self.check_skips(int(self.to_numpy(arrays["skips"])))
        return as_float(self.to_numpy({**hyperparams, **update.scheduled(arrays)}["lr"]))

    def grad_norm(self, state: Any) -> float | None:
        arrays = self.read(state)[1]
        self.check_skips(int(self.to_numpy(arrays["skips"])))
        norm = float(self.to_numpy(arrays["grad_norm"]))
        return None if norm < 0 else norm

    def report_metric(self, metric: Any, state: Any) -> Any:
        update, arrays, _ = self.read(state)
        try:
            value = update.functions.asarray(metric, update.wide)
        except (TypeError, ValueError, RuntimeError):
            value = None
        if value is None or math.prod(value.shape) != 1:
            raise ArgumentError(f"A metric is one number, not {shown(metric)}.")
        changed = update.after_metric(arrays, update.functions.reshape(value, ()))
        return self.write(state, {name: changed[name] for name in update.progress}, {})

    def engine_report(self) -> dict[str, tuple[str, str]]:
        reasons = {False: "traced by the framework", True: "traced, packed with other small ones"}
        return {
            self.update.infos[position].name: ("array", reasons[block.packed])
            for batch in self.update.batches
            for block in batch.blocks
            for position in block.positions
        }

    def snapshot(self, state: Any) -> Snapshot:
        update, arrays, hyperparams = self.read(state)
        main = {**hyperparams, **update.scheduled(arrays)}
        options = _options(update, {name: as_float(self.to_numpy(x)) for name, x in main.items()})
        host = {key: self.to_numpy(array) for key, array in arrays.items()}
        for coder, keys in _coders(update):
            stored = {name: host.pop(key) for name, key in keys.items()}
            host |= {keys[name]: x.array for name, x in coder.decoded(stored).items()}
        slots: dict[str, dict[str, Any]] = {name: {} for name in options}
        for batch in update.batches:
            for name, slot in batch.slots.items():
                for block in batch.blocks:
                    if slot.scalar:
                        parts = list(host[f"{batch.key}:{name}"][list(block.seats)].astype(float))
                    elif f"{block.key}:{name}" in host:
                        parts = block.split(_NUMPY, host[f"{block.key}:{name}"])
                    else:
                        continue
                    for position, part in zip(block.positions, parts, strict=True):
                        info = update.infos[position]
                        own_shape = slot.scalar or slot.shape
                        slots[info.name][name] = np.asarray(
                            part if own_shape else info.to_canonical(_NUMPY, part)
                        )
        infos = [info for info in update.infos if info.name in options]
        switches = {
            update.infos[position].name: dict(batch.formula.switches)
            for batch in update.batches
            for position in batch.positions
        }
        progress = {name: host[name].item() for name in update.progress}
        return Snapshot(progress, infos, slots, options, switches)

    def restore(self, snapshot: Snapshot, state: Any) -> Any:
        update, _, hyperparams = self.read(state)
        arrays: dict[str, Array] = {
            name: snapshot.progress.get(name, first) for name, first in update.progress.items()
        }

        def stored(batch: Batch, position: int, name: str, turn: bool) -> Array:
            info = update.infos[position]
            if (array := snapshot.slots[info.name].get(name)) is None:
                slot, shape = batch.slots[name], info.canonical_shape or ()
                shape = () if slot.scalar else (slot.shape(shape) or ()) if slot.shape else shape
                array = np.full(
                    shape, batch.formula.initial_value(slot, batch.group.optimizer.options)
                )
            return info.to_stored(_NUMPY, array) if turn else array

        for batch in update.batches:
            for name, slot in batch.slots.items():
                if slot.scalar:
                    arrays[f"{batch.key}:{name}"] = [
                        stored(batch, p, name, False) for p in batch.positions
                    ]
                for block in batch.blocks:
                    if f"{block.key}:{name}" in update.specs and not is_range(name):
                        parts = [stored(batch, p, name, not slot.shape) for p in block.positions]
                        arrays[f"{block.key}:{name}"] = block.join(_NUMPY, parts)
        for coder, keys in _coders(update):
            specs = {name: update.specs[key] for name, key in keys.items()}
            blank = {name: np.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}
            values = {name: arrays[key] for name, key in keys.items() if key in arrays}
            arrays |= {keys[name]: x.array for name, x in coder.encoded(values, blank).items()}
        arrays = {key: np.array(x, update.specs[key].dtype) for key, x in arrays.items()}
        now = {name: as_float(self.to_numpy(x)) for name, x in hyperparams.items()}
        return self.write(state, arrays, _main_options(update, now, snapshot.options))


def _coders(update: TracedUpdate) -> Iterator[tuple[Coder, dict[str, str]]]:
    """For each block with compact state: its coder on the host, and its arrays' keys by slot."""
    for batch in update.batches:
        compact = batch.formula.compact_slots(batch.dtype)
        names = [name for name in batch.slots if name in compact or is_range(name)]
        for block in batch.blocks if compact else ():
            trace = Trace(_NUMPY, update.wide)
            coder = Coder(_NUMPY, trace, batch.formula, batch.dtype, block.shapes)
            yield coder, {name: f"{block.key}:{name}" for name in names}


def _options(update: TracedUpdate, main: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Each parameter's numbers, given the main optimizer's."""
    found = {}
    for info, group in zip(update.infos, update.groups, strict=True):
        if group:
            values = group.options(main, update.recipe.optimizer.options["lr"])
            found[info.name] = {name: values[name] for name in group.optimizer.rule.numbers}
    return found


def _main_options(
    update: TracedUpdate, now: Mapping[str, float], saved: Mapping[str, Mapping[str, float]]
) -> dict[str, float]:
    """The main optimizer's numbers that give each parameter its saved ones, schedules aside."""
    scheduled = update.recipe.schedules
    main = {name: value for name, value in now.items() if name not in scheduled}
    per_unit = _options(update, dict.fromkeys(main, 1.0))
    at_zero = _options(update, dict.fromkeys(main, 0.0))
    for option in main:
        for name, values in saved.items():
            unit = per_unit.get(name, {}).get(option)
            if unit and option in values and not at_zero[name][option]:
                main[option] = values[option] / unit
                break
    for name, values in _options(update, main).items():
        for option, value in values.items():
            wanted = saved.get(name, {}).get(option, value)
            if option not in scheduled and not math.isclose(wanted, value, rel_tol=1e-6):
                warnings.warn(
                    f"{name!r} was saved with {option}={wanted}, and continues with {value}: on "
                    "this backend the recipe fixes how groups differ.",
                    OptFactoryWarning,
                    stacklevel=2,
                )
                return main
    return main
