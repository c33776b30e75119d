"""One update of a whole recipe, for frameworks whose arrays change in place."""

import math
import threading
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.backends.declaration import Run, Snapshot, is_saved_value
from optfactory.backends.eager_snapshots import add_states, saved_extras, saved_slots
from optfactory.core.bound_rule import ACCUMULATION, is_range
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import GroupTensors, Scale, Settings
from optfactory.engines.in_place.planning import fitted_state
from optfactory.engines.in_place.runner import Runner
from optfactory.errors import ArgumentError, NonFiniteError, OptFactoryWarning, shown
from optfactory.observing import Observer, Update
from optfactory.recipe import pipeline
from optfactory.recipe.former import warn_of_former_reading
from optfactory.recipe.groups import Group
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array
from optfactory.rules.namespace import NUMBERS


class EagerRun(Run):
    """A subclass says where its framework keeps parameters, options and counters."""

    library: Library
    runner: type[Runner] = Runner
    progress: dict[str, Any]
    transient: tuple[str, ...] = ("_updater", "_accumulator", "_last_scheduled", "_lock")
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
        wide_grads = self.recipe.accumulate > 1
        self._updater = self.runner(self.library, self.engine, wide_grads=wide_grads)
        self._accumulator = self.runner(self.library, self.engine, ACCUMULATION)
        self._last_scheduled: tuple[object, dict[str, float]] = None, {}
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in self.transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_engines()

    @abstractmethod
    def works(self) -> list[GroupTensors]:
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

    def idle_states(self) -> list[dict[str, Array]]:
        """The states of parameters that have left the groups, and may come back."""
        return []

    def whole_powers(
        self, powers: NDArray[np.float64], works: Sequence[GroupTensors], p: float
    ) -> Any:
        """Each whole gradient's powers, from this process's share. Sharding overrides this."""
        return powers

    def allocate(
        self, settings: Settings, name: str, param: Array, state: dict[str, Array]
    ) -> None:
        """Create a parameter's state now, so that a checkpoint finds it."""
        for bound in [settings.bound, *[ACCUMULATION] * (self.recipe.accumulate > 1)]:
            state.update(fitted_state(self.library, bound, settings.options, name, param, state))
        if self.recipe.state_dtype != "int8":  # Loaded codes have just been converted.
            for key in [key for key in state if is_range(str(key))]:
                del state[key]

    def check_engine(self) -> None:
        """Raise now, and not at the first step, if the engine asked for cannot run."""
        if self.engine == "fused":
            self.engine_report()

    def scheduled(self) -> dict[str, float]:
        """The schedules' values for the next update."""
        if self.recipe.schedules and self._last_scheduled[0] != self.progress:
            values = pipeline.scheduled(NUMBERS, self.recipe, self.progress)
            self._last_scheduled = dict(self.progress), {k: float(v) for k, v in values.items()}
        return self._last_scheduled[1]

    def check_owner(self, name: str, found: float, expected: float) -> None:
        """Refuse a scheduled hyperparameter that something else has written to."""
        if found != expected and not math.isclose(found, expected, rel_tol=1e-12):
            raise ArgumentError(
                f"{name} has two owners. The recipe's schedule "
                f"{self.recipe.schedules[name].name!r} set it to {expected:g}, and then a "
                f"trainer's scheduler, or your own code, set it to {found:g}. Remove one of them."
            )

    def is_same(self, name: str, saved: float, own: float) -> bool:
        """Whether a saved value of this option is this one."""
        base = self.recipe.optimizer.options[name] if name in self.recipe.schedules else 0.0
        return is_saved_value(saved, own, base)

    def step(
        self, works: Sequence[GroupTensors], scale: float = 1.0, found_inf: bool | None = None
    ) -> None:
        """Take one micro-batch, with its gradients times `scale`.

        A loss scaler passes `found_inf`. Its overflow discards the whole window, quietly.
        """
        with self._lock:  # The kernels' tables serve one step at a time.
            self._step(works, scale, found_inf)

    def _step(self, works: Sequence[GroupTensors], scale: float, found_inf: bool | None) -> None:
        started = perf_counter()
        self._loss_scaled = found_inf is not None
        # The window's norm is then NaN, which other ranks see too.
        scale = math.nan if found_inf else scale
        if self.recipe.accumulate == 1:
            self._update(works, scale, started)
            return
        try:
            self._accumulator.take(works)
            if self.recipe.nonfinite == "raise" and not self._loss_scaled:
                powers = self.whole_powers(self._accumulator.powers(2.0), works, 2.0)
                if not np.isfinite(powers).all():
                    raise NonFiniteError(f"{_non_finite(works, powers)}. Nothing was changed.")
            self._accumulator.apply(works, scale)
        finally:
            self._accumulator.release()
        self.progress["micro_batches"] += 1
        self.window_overflowed |= bool(found_inf)
        if pipeline.window_is_full(self.recipe, self.progress["micro_batches"]):
            self._apply_window(works, started)
        else:
            self._seconds += perf_counter() - started

    def _apply_window(self, works: Sequence[GroupTensors], started: float) -> None:
        def summed(state: dict[str, Array]) -> Array | None:
            return state["grad_sum"] if float(state.get(ACCUMULATION.counter, 0)) else None

        sums = [work._replace(grads=list(map(summed, work.states))) for work in works]
        self._loss_scaled |= self.window_overflowed
        try:
            self._update(sums, 1 / self.progress["micro_batches"], started)
        finally:
            if not self.progress["micro_batches"]:
                self.window_overflowed = False
                states = chain(self.idle_states(), *(work.states for work in works))
                counters = [state.get(ACCUMULATION.counter) for state in states]
                self.library.assign([counter for counter in counters if counter is not None], 0.0)

    def _update(self, works: Sequence[GroupTensors], scale: float, started: float) -> None:
        lr = self.current_lr(None) if self.observers else 0.0
        measure = pipeline.checks_gradients(self.recipe) or self._loss_scaled
        factors: Scale = scale
        try:
            self._updater.take(works)
            if measure or (self.observers and any(o.needs_grad_norm for o in self.observers)):
                p = pipeline.norm_order(self.recipe)
                powers = self.whole_powers(self._updater.powers(p), works, p)
                # Sorted, so that the sum does not depend on a framework's order of parameters.
                total = powers.max(initial=0.0) if math.isinf(p) else np.sort(powers).sum()
                self._norm = float(pipeline.norm_from_powers(total, p)) * scale
                refuses = self.recipe.nonfinite != "allow" or self._loss_scaled
                if refuses and not math.isfinite(self._norm):
                    self._skip(works, powers)
                    return
                factors = self._clipped(scale, self._norm, powers)
            try:
                self._updater.apply(works, factors)
            except KeyboardInterrupt:  # Python raises it once the kernel has done its work.
                self._count_update()
                raise
        finally:
            self._updater.release()
        self._count_update()
        seconds, self._seconds = self._seconds, 0.0
        if self.observers:
            seconds += perf_counter() - started
            update = Update(int(self.progress["updates"]) - 1, lr, self._norm, seconds)
            for observer in tuple(self.observers):
                observer.on_update(update)

    def _count_update(self) -> None:
        self.progress.update(pipeline.after_window(NUMBERS, self.progress, True))
        if self.recipe.schedules:
            self.write_scheduled(self.scheduled())

    def _clipped(self, scale: float, norm: float, powers: NDArray[np.float64]) -> Scale:
        clip = self.recipe.clip
        if clip is None or clip.kind == "value":
            return scale
        if clip.kind == "norm":
            return float(scale * pipeline.clip_scale(NUMBERS, clip, norm))
        norms = pipeline.norm_from_powers(powers, clip.p) * scale
        return np.array([scale * pipeline.clip_scale(NUMBERS, clip, n) for n in norms.tolist()])

    def _skip(self, works: Sequence[GroupTensors], powers: NDArray[np.float64]) -> None:
        if self._loss_scaled:
            self.progress["micro_batches"] = 0
            return
        cause = f"{_non_finite(works, powers)} at update {int(self.progress['updates'])}"
        if self.recipe.nonfinite == "raise":
            self.progress["micro_batches"] = 0
            raise NonFiniteError(f"{cause}. Nothing was changed.")
        self.progress.update(pipeline.after_window(NUMBERS, self.progress, False))
        skips = int(self.progress["skips"])
        if skips > self.recipe.max_skips:
            raise NonFiniteError(
                f"{cause}, for the {skips}th time in a row, which is past max_skips. "
                "Training has diverged."
            )
        warnings.warn(f"{cause}, so the update was skipped.", OptFactoryWarning, stacklevel=5)

    def grad_norm(self, state: Any) -> float | None:
        return self._norm

    def report_metric(self, metric: Any, state: Any) -> None:
        try:
            value = float(metric.item() if hasattr(metric, "item") else metric)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise ArgumentError(f"A metric is one number, not {shown(metric)}.") from None
        self.works()  # Checks that nothing else has written to a scheduled value.
        self.progress.update(pipeline.after_metric(NUMBERS, self.recipe, self.progress, value))
        self.write_scheduled(self.scheduled())

    def flush(self, state: Any, params: Any) -> None:
        with self._lock:
            if self.progress["micro_batches"]:
                self._apply_window(self.works(), perf_counter())

    def engine_report(self) -> dict[str, tuple[str, str]]:
        planner = self.runner(self.library, self.engine)
        planner.take([work._replace(grads=[None] * len(work.params)) for work in self.works()])
        waiting = ("none", "it has had no gradient")
        return {info.name: planner.report.get(info.name, waiting) for info in self.infos()}

    def snapshot(self, state: Any) -> Snapshot:
        works = self.works()
        snapshot = Snapshot(dict(self.progress), self.infos(), {}, {}, ordered=None)
        snapshot.former, snapshot.overflowed = self.former, self.window_overflowed
        add_states(snapshot, self.library, works)
        given = enumerate(self.given_infos())
        snapshot.frozen = {i: info for i, info in given if info.name not in snapshot.slots}
        return snapshot

    def restore(self, snapshot: Snapshot, state: Any) -> None:
        library = self.library
        self.write_scheduled(self.scheduled())
        progress = {key: type(old)(snapshot.progress[key]) for key, old in self.progress.items()}
        set_options = self.staged_options(
            snapshot, pipeline.scheduled(NUMBERS, self.recipe, progress)
        )
        restored = []
        lazy = {info.name for info in self.infos() if info.shape is None}
        for work in self.works():
            for name, param, held in zip(work.names, work.params, work.states, strict=True):
                new = saved_slots(snapshot, library, work, name, param)
                if (new or held) and name not in lazy:
                    options = work.settings.options | snapshot.options.get(name, {})
                    settings = work.settings.revised([options[k] for k in work.settings.options])
                    self.allocate(settings, name, param, new)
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
        self.window_overflowed = overflowed and progress["micro_batches"] > 0
        self._loss_scaled, self._norm = False, None
        self.write_scheduled(self.scheduled())


def check_one_rate_each(groups: Iterable[Group | None]) -> None:
    """Refuse a rate for each layer of a stack, which a kernel over one run of memory lacks."""
    if any(group and group.layer_scales for group in groups):
        raise ArgumentError(
            "On this backend a parameter has one rate, so layer_decay cannot tell the layers of a "
            "stack apart. Give each layer its own parameter."
        )


def _non_finite(works: Sequence[GroupTensors], powers: NDArray[np.float64]) -> str:
    names = [name for work in works for name in work.names]
    culprit = names[int(np.argmax(np.nan_to_num(powers, nan=np.inf)))]
    return f"The gradient of {culprit!r} is not finite"
