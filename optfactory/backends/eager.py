"""A `Run` over the in-place executor, for frameworks whose arrays change in place."""

import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

from optfactory.backends.declaration import Run, Snapshot
from optfactory.backends.eager_snapshots import add_states, saved_extras, saved_slots
from optfactory.backends.eager_weights import EagerWeights
from optfactory.backends.evaluation import Weights
from optfactory.core.bound_rule import ACCUMULATION
from optfactory.core.hyperparameters import Settings
from optfactory.core.progress import after_metric, schedule_state, scheduled
from optfactory.core.report import StepReport, needs_grad_norm, notify, report_skips
from optfactory.core.slots import COMPENSATION, is_range, slot_names
from optfactory.engines.in_place.dispatch import Dispatcher
from optfactory.engines.in_place.executor import InPlaceExecutor, non_finite
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import GroupTensors
from optfactory.engines.in_place.planning import Engines, fitted_state
from optfactory.engines.in_place.two_reals import RealView, as_complex, check_settings, is_complex
from optfactory.errors import ArgumentError, shown
from optfactory.observing import Observer, Update
from optfactory.recipe.former import warn_of_former_reading
from optfactory.recipe.groups import Group
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.schedules.ahead import values_ahead
from optfactory.rules import Array
from optfactory.rules.namespace import NUMBERS

UPDATES_AHEAD = 256
"""For how many updates at once the built-in schedules are computed, at most."""

_ScheduledValues: TypeAlias = tuple[dict[str, Any] | None, dict[int, dict[str, float]]]
"""The entries of the progress that the schedules' values depend on, and those values by update."""


class EagerRun(Run):
    """A subclass says where its framework keeps parameters, options and counters."""

    library: Library
    dispatcher = Dispatcher
    progress: dict[str, Any]
    transient: tuple[str, ...] = ("executor", "_last_scheduled", "lock", "places")
    """What `_start_engines` makes. It holds raw addresses, which a copy must not inherit."""
    window_overflowed = False
    former = True
    """Whether the model is read as `recipe.former` describes. A pickle of 0.1.0 does not say."""

    def __init__(self, recipe: Recipe, engine: str) -> None:
        self.recipe, self.engine = recipe, engine
        self.observers: list[Observer] = []
        self._norm: float | None = None
        self._seconds = 0.0
        self._loss_scaled = self.former = False
        self._start_engines()

    def _start_engines(self) -> None:
        self.executor = self.host_executor()
        self._last_scheduled: _ScheduledValues = None, {}
        self.lock = threading.RLock()
        self.places: dict[Any, Any] = {}
        """Where `Slots` last found each parameter."""

    def host_executor(self, wide_grads: bool = False) -> InPlaceExecutor:
        engines, accumulates = Engines(self.engine), self.recipe.accumulate > 1
        return InPlaceExecutor(self.library, engines, accumulates, self.dispatcher, wide_grads)

    def __getstate__(self) -> dict[str, Any]:
        self.catch_up()
        own = {key: value for key, value in vars(self).items() if key not in self.transient}
        return own | self.copied_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_engines()

    @abstractmethod
    def group_tensors(self) -> Sequence[GroupTensors]:
        """The parameters that are not frozen, with their settings and gradients as they stand."""

    @abstractmethod
    def infos(self) -> list[ParameterInfo]:
        """The same parameters' descriptions."""

    def given_infos(self) -> Sequence[ParameterInfo]:
        """The descriptions of the target's parameters, frozen ones included."""
        return self.infos()

    @abstractmethod
    def write_scheduled(self, scheduled: Mapping[str, float]) -> None:
        """Write the schedules' values where the framework's users read them."""

    def staged_options(
        self, snapshot: Snapshot, scheduled: Mapping[str, float]
    ) -> Callable[[], None]:
        """Check that the saved hyperparameters can be held, and return what takes them over.

        `scheduled` holds the schedules' values at the moment of saving.
        """
        return lambda: None

    def allocate(
        self,
        settings: Settings,
        name: str,
        param: Array,
        state: dict[str, Array],
        layout: ParameterInfo | None,
    ) -> None:
        """Create a parameter's state now, so that a checkpoint finds it."""
        if not is_complex(self.library, param):
            self._allocate(settings, name, param, state, layout)
            return
        check_settings(settings, name)
        view = RealView(self.library).show(param, state, slot_names(settings.rule))
        self._allocate(settings, name, view.param, view.state, layout)
        view.store()

    def _allocate(
        self,
        settings: Settings,
        name: str,
        param: Array,
        state: dict[str, Array],
        layout: ParameterInfo | None,
    ) -> None:
        fitted = partial(
            fitted_state, self.library, options=settings.options, name=name, param=param
        )
        state.update(fitted(settings.bound, state=state, layout=layout, keeps_remainder=True))
        if settings.bound.compensation == "stochastic":
            state.pop(COMPENSATION, None)
        if self.recipe.accumulate > 1:
            state.update(fitted(ACCUMULATION, state=state))
        if settings.bound.state_dtype != "int8":  # Loaded codes have just been converted.
            for key in [key for key in state if is_range(key)]:
                del state[key]

    def check_engine(self) -> None:
        """Raise now, and not at the first step, if the engine asked for cannot run."""
        if self.engine == "fused":
            self.engine_report()

    def scheduled(self) -> dict[str, float]:
        """The schedules' values for the next update."""
        progress, (basis, known) = self.progress, self._last_scheduled
        if basis and not basis.items() <= progress.items():
            known = {}
        if (values := known.get(progress["updates"])) is None:
            count = min(2 * len(known), UPDATES_AHEAD) or 1  # A metric may soon outdate them.
            self._last_scheduled = _, known = _coming_values(self.recipe, progress, count)
            return known[int(progress["updates"])]
        return values

    def check_owner(self, name: str, found: float, expected: float) -> None:
        """Refuse a scheduled hyperparameter that something else has written to."""
        if found != expected and not math.isclose(found, expected, rel_tol=1e-12):
            own = self.recipe.all_schedules[name]
            raise ArgumentError(
                f"{own.name} has two owners. The recipe's schedule "
                f"{own.spec.name!r} set it to {expected:g}, and then a "
                f"trainer's scheduler, or your own code, set it to {found:g}. Remove one of them."
            )

    def step(
        self,
        groups: Sequence[GroupTensors],
        scale: float = 1.0,
        found_inf: bool | None = None,
        flush: bool = False,
    ) -> None:
        """Take one micro-batch, with its gradients times `scale`.

        A loss scaler passes `found_inf`. Its overflow discards the whole window, quietly.
        """
        if self.evaluating:
            self.check_training("step")
        with self.lock:  # The kernels' tables serve one step at a time.
            started, executor, progress = perf_counter(), self.executor, self.progress
            if not flush:
                self._loss_scaled = found_inf is not None
            if found_inf:  # The window's norm is then NaN, which other ranks see too.
                scale, self.window_overflowed = math.nan, True
            loss_scaled, measure = self._loss_scaled or self.window_overflowed, False
            if observers := self.observers:
                self.catch_up(groups)
                lr, measure = self.current_lr(None), needs_grad_norm(observers)
            executor.groups, index = groups, progress["updates"]
            try:
                report = executor.step(self.recipe, progress, scale, flush, measure, loss_scaled)
                if executor.progress:
                    report = self._late_report(groups, report, index, loss_scaled)
                elif report.grad_norm is not None:
                    self._norm = float(report.grad_norm)
                    if not (report.applied or loss_scaled):
                        self._report_skips(groups, progress["skips"], executor.culprit(), index)
            finally:
                executor.release()
                if self.window_overflowed and not progress["micro_batches"]:
                    self.window_overflowed = False
                if self.recipe.all_schedules and progress["updates"] != index:
                    self.write_scheduled(self.scheduled())
            if not report.closed:
                self._seconds += perf_counter() - started
            elif report.applied:
                seconds, self._seconds = self._seconds, 0.0
                if observers:
                    seconds += perf_counter() - started
                    notify(observers, Update(int(index), lr, self._norm, seconds))

    def _report_skips(
        self, groups: Sequence[GroupTensors], skips: int, culprit: int, index: int
    ) -> None:
        report_skips(
            self.recipe, skips, f"{non_finite(groups, culprit)} at update {int(index)}", True
        )

    @property
    def waits_each_step(self) -> bool:
        return bool(self.observers) or self.recipe.nonfinite == "raise"

    def _late_report(
        self, groups: Sequence[GroupTensors], assumed: StepReport, index: int, loss_scaled: bool
    ) -> StepReport:
        """The host learns of a device's step a little later, unless something must know now."""
        if not (self.waits_each_step or (loss_scaled and self.recipe.capturable)):
            self.catch_up(groups, wait=False)
            return assumed
        self.catch_up(groups)
        applied = self.progress["updates"] != index
        return StepReport(assumed.closed or applied, applied, None)

    def catch_up(self, groups: Sequence[GroupTensors] | None = None, wait: bool = True) -> None:
        """Learn what the device has done: all of it, or without a `wait` what has come back."""
        if not (there := self.executor.progress):
            return
        updates = self.progress["updates"]
        if news := (there.wait if wait else there.poll)(self.progress):
            self._norm = self._norm if news.norm is None else news.norm
            if self.progress["updates"] != updates:
                self.write_scheduled(self.scheduled())
            if news.culprit is not None:
                named = self.group_tensors() if groups is None else groups
                self._report_skips(named, news.skips, news.culprit, news.update)

    @contextmanager
    def weights(self) -> Iterator[Weights]:
        self.catch_up()
        yield EagerWeights(self.library, self.group_tensors(), self.progress)

    def grad_norm(self, state: Any) -> float | None:
        self.catch_up()
        return self._norm

    def report_metric(self, metric: Any, state: Any) -> None:
        try:
            value = float(metric.item() if hasattr(metric, "item") else metric)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise ArgumentError(f"A metric is one number, not {shown(metric)}.") from None
        self.group_tensors()  # Checks that nothing else has written to a scheduled value.
        self.catch_up()
        self.progress.update(after_metric(NUMBERS, self.recipe, self.progress, value))
        if self.executor.progress:  # A CUDA graph may take the next step.
            self.executor.progress.push(self.progress)
        self.write_scheduled(self.scheduled())

    def flush(self, state: Any, params: Any) -> None:
        if self.recipe.capturable:
            self.catch_up()
        if self.progress["micro_batches"]:
            self.step(self.group_tensors(), flush=True)

    def engine_report(self) -> dict[str, tuple[str, str]]:
        groups = [
            group._replace(grads=[None] * len(group.params)) for group in self.group_tensors()
        ]
        planner = self.dispatcher(
            self.library, self.executor.engines, None, self.recipe.accumulate > 1
        )
        planner.bind_grads(groups)
        waiting = ("none", "it has had no gradient")
        return {info.name: planner.report.get(info.name, waiting) for info in self.infos()}

    def snapshot(self, state: Any) -> Snapshot:
        self.catch_up()
        groups = self.group_tensors()
        snapshot = Snapshot(dict(self.progress), self.infos(), {}, {}, ordered=None)
        snapshot.former, snapshot.overflowed = self.former, self.window_overflowed
        add_states(snapshot, self.library, groups)
        given = enumerate(self.given_infos())
        snapshot.frozen = {i: info for i, info in given if info.name not in snapshot.slots}
        return snapshot

    takes_deferred = True

    def restore(self, snapshot: Snapshot, state: Any) -> None:
        library = self.library
        self.write_scheduled(self.scheduled())
        progress = {key: type(old)(snapshot.progress[key]) for key, old in self.progress.items()}
        set_options = self.staged_options(snapshot, scheduled(NUMBERS, self.recipe, progress))
        restored = []
        lazy = {info.name for info in self.infos() if info.shape is None}
        for group in self.group_tensors():
            for name, param, held in zip(group.names, group.params, group.states, strict=True):
                new = saved_slots(snapshot, library, group, name, param)
                new = {key: as_complex(library, x, param) for key, x in new.items()}
                if (new or held) and name not in lazy:
                    settings = group.settings.with_options(snapshot.options.get(name, {}))
                    self.allocate(settings, name, param, new, group.layouts.get(name))
                extras = saved_extras(snapshot, library, name, None if name in lazy else param)
                restored.append((held, extras | new))
        for held, new in restored:
            held.clear()
            held.update(new)
        set_options()
        self.resume_at(progress, snapshot.overflowed)

    @contextmanager
    def reading(self, former: bool) -> Iterator[None]:
        """Regroup for a framework's own checkpoint, and undo that if it does not load."""
        self.check_loadable()
        self.catch_up()
        was_former = self.former
        try:
            self.regroup(former, None)
            yield
            if self.former:
                warn_of_former_reading()
        except BaseException:
            self.regroup(was_former, None)
            raise

    def resume_at(self, progress: Mapping[str, Any], overflowed: bool) -> None:
        """Take over the counters of a run whose state has just been loaded."""
        self.progress.update(progress)
        self.executor.forget_window()
        if self.executor.progress:
            self.executor.progress.push(self.progress, True)
        self.window_overflowed = overflowed and progress["micro_batches"] > 0
        self._loss_scaled, self._norm = False, None
        self.write_scheduled(self.scheduled())


def _coming_values(recipe: Recipe, progress: Mapping[str, Any], count: int) -> _ScheduledValues:
    """Any schedule but a built-in one may read more than its arguments, and so is not run ahead."""
    schedules, first = recipe.all_schedules, int(progress["updates"])
    if not all(own.spec.is_built_in for own in schedules.values()):
        values = scheduled(NUMBERS, recipe, progress)
        return dict(progress), {first: {name: float(x) for name, x in values.items()}}
    basis: dict[str, Any] = {}
    table: list[dict[str, float]] = [{} for _ in range(count)]
    for name, own in schedules.items():
        state = schedule_state(recipe, name, progress)
        basis |= {f"{name}_{key}": x for key, x in state.items()}
        for row, x in zip(
            table, values_ahead(own.spec, first, count, own.base, state), strict=True
        ):
            row[name] = x
    return basis, dict(enumerate(table, first))


def check_one_rate_each(groups: Iterable[Group | None]) -> None:
    """Refuse a rate for each layer of a stack, which a kernel over one run of memory lacks."""
    if any(group and group.layer_scales for group in groups):
        raise ArgumentError(
            "On this backend a parameter has one rate, so layer_decay cannot tell the layers of a "
            "stack apart. Give each layer its own parameter."
        )
