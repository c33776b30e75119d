"""All that a backend needs when its framework traces or compiles the update.

A backend wraps its array functions in `ArrayFunctions`, makes a `TracedUpdate`, allocates the
arrays that its `specs` list, and calls it on every micro-batch. `TracedRun` does the rest.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optfactory.backends.declaration import DENSE_ONLY, Run, Snapshot, refuse_lazy_rows
from optfactory.backends.traced_snapshots import to_arrays, to_snapshot
from optfactory.core.hyperparameters import refuse_departures, restored
from optfactory.core.report import OUT_OF_RANGE, needs_grad_norm, notify, report_skips
from optfactory.engines.functional.functions import ArrayFunctions, dtype_name
from optfactory.engines.functional.layout import StateSpec
from optfactory.engines.functional.update import Step, TracedUpdate
from optfactory.errors import ArgumentError, EngineError, at, shown
from optfactory.observing import Observer, Time, Update
from optfactory.recipe.groups import members
from optfactory.recipe.model import Recipe
from optfactory.recipe.schedules.ranges import check_range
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
    "lazy_rows": DENSE_ONLY,
}


def check_traceable(recipe: Recipe, engine: str, lacks: Mapping[str, str] = LACKS) -> None:
    """Refuse what a traced update cannot do. A backend with `state_dtype` passes its `lacks`."""
    if engine == "fused":
        raise EngineError(LACKS["engine: fused"])
    if recipe.has_compact_state and "state_dtype" in lacks:
        with at("state_dtype", source=recipe.source):
            raise ArgumentError(lacks["state_dtype"])
    refuse_lazy_rows(recipe)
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

    always_counts_skips = False
    """Whether the backend keeps `skips` for every recipe. If not, readings check schedules."""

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
        return needs_grad_norm(self.observers)

    def add_observer(self, observer: Observer) -> None:
        if isinstance(observer, Time):
            raise ArgumentError(LACKS["observer: time"])
        super().add_observer(observer)
        self.recompile()  # What was compiled without the observer would never serve it.

    def recompile(self) -> None:
        """Make a compiled step see a change to what it holds as constants, or refuse the change."""
        if self.forget_compiled:
            self.forget_compiled()
            self.forget_compiled = None

    def notify(self, applied: Array, updates: Array, lr: Array, grad_norm: Array) -> None:
        """Tell the observers of a call, given its results on the host."""
        if self.observers and applied:
            norm = None if grad_norm < 0 else float(grad_norm)
            notify(self.observers, Update(int(updates) - 1, as_float(lr), norm, math.nan))

    def check_skips(self, skips: int, warn: bool = False, state: Any = None) -> None:
        """Raise after too many skips in a row, or one for a hyperparameter that is out of range.

        Call it when the count is on the host. Such a count outlasts later good updates, so that it
        cannot go unseen. Raising lowers it, except in a functional framework, which passes `state`.
        """
        if skips == OUT_OF_RANGE:
            if state is None:
                self.write(None, {"skips": np.array(0, "int32")}, {})
            self.check_ranges(state)
            raise ArgumentError(
                "An update was skipped, because a hyperparameter was out of its range, or a weight "
                "decay was set and the update was given no parameters."
            )
        if skips > self.recipe.max_skips and state is None:
            self.write(None, {"skips": np.array(self.recipe.max_skips, "int32")}, {})
        report_skips(self.recipe, skips, "The gradients held NaN or infinity", warn)

    def check_ranges(self, state: Any) -> None:
        """Raise if a hyperparameter of the next update is out of its range."""
        update, arrays, hyperparams = self.read(state)
        for name, value in self._floats({**hyperparams, **update.scheduled(arrays, True)}).items():
            base = self.recipe.bases[name] if name in self.recipe.all_schedules else 0.0
            with at(name):
                check_range(self.recipe.option(name), value, base, ", so no update is applied")

    def check_state(self, arrays: Mapping[str, Array], state: Any) -> None:
        """Raise what a compiled update could not."""
        self.check_skips(int(self.to_numpy(arrays["skips"])), state=state)
        if self.update.guarded and not self.always_counts_skips:
            self.check_ranges(state)

    def current_lr(self, state: Any) -> float:
        update, arrays, hyperparams = self.read(state)
        self.check_state(arrays, state)
        return as_float(self.to_numpy({**hyperparams, **update.scheduled(arrays)}["lr"]))

    def grad_norm(self, state: Any) -> float | None:
        arrays = self.read(state)[1]
        self.check_state(arrays, state)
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
            self.update.infos[position].name: ("array", reasons[pack.packed])
            for bucket in self.update.buckets
            for pack in bucket.packs
            for position in pack.positions
        }

    def snapshot(self, state: Any) -> Snapshot:
        update, arrays, hyperparams = self.read(state)
        main = self._floats({**hyperparams, **update.scheduled(arrays, True)})
        return to_snapshot(update, arrays, main, self.to_numpy)

    takes_deferred = True

    def restore(self, snapshot: Snapshot, state: Any) -> Any:
        update, _, hyperparams = self.read(state)
        arrays = to_arrays(update, snapshot)
        progress = {
            name: update.functions.asarray(arrays[name], update.specs[name].dtype)
            for name in update.progress
        }
        scheduled = self._floats(update.scheduled(progress))
        names = [info.name for info in update.infos]
        groups = {group: [names[i] for i in own] for group, own in members(update.groups).items()}
        current = self._floats(hyperparams)
        fitted, departures = restored(self.recipe, groups, snapshot.options, current, scheduled)
        refuse_departures(departures)
        return self.write(state, arrays, fitted)

    def _floats(self, numbers: Mapping[str, Array]) -> dict[str, float]:
        return {name: as_float(self.to_numpy(number)) for name, number in numbers.items()}
