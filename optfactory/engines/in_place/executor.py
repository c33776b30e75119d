"""The executor for arrays that change in place. Its scalars are Python numbers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import ACCUMULATION
from optfactory.core.program import first_sum
from optfactory.core.progress import Progress
from optfactory.core.report import StepReport
from optfactory.core.slots import GRAD_SUM, MICRO_BATCHES, working_dtype
from optfactory.core.step import Scale, norm_from_powers, step
from optfactory.core.units import UnitClip
from optfactory.engines.in_place.dispatch import Dispatcher
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.notices import no_kernel
from optfactory.engines.in_place.part import GroupTensors, Part
from optfactory.engines.in_place.planning import Engines
from optfactory.engines.in_place.roster import FlatGroups, settings_of, states_of
from optfactory.engines.in_place.rows import sum_over
from optfactory.engines.in_place.sparse import warn_if_all_dense
from optfactory.engines.in_place.sparse_window import WindowRows
from optfactory.errors import EngineError, NonFiniteError
from optfactory.recipe.model import Recipe
from optfactory.rules import Array
from optfactory.rules.namespace import NUMBERS


class InPlaceExecutor:
    """A `core.step.Executor`. Set `groups` before a step, and `release` them after it.

    `idle_states` are those of parameters that have left the groups, and may come back. With
    `wide_grads`, the gradients of 16-bit parameters are float32. Everything that can fail does so
    before `update`.
    """

    xp = NUMBERS
    reading_passes = 0
    in_graphs = False
    """Whether a CUDA graph may replay the step."""
    _is_new = True
    _window_rows: WindowRows | None = None
    """Made when it is first needed, so that a dense run pays nothing for it."""
    _bound_progress: Progress = {}
    progress: Any = None
    """A device's own copy of the run's progress, if it keeps one."""
    groups: Sequence[GroupTensors] = ()
    _bound_groups: Sequence[GroupTensors] = ()
    idle_states: Iterable[dict[str, Array]] = ()

    def __init__(
        self,
        library: Library,
        engines: Engines,
        accumulates: bool = False,
        dispatcher: type[Dispatcher] = Dispatcher,
        wide_grads: bool = False,
        window_engines: Engines | None = None,
    ) -> None:
        self._library, self.engines, self._accumulates = library, engines, accumulates
        self._new_dispatchers: Callable[[], tuple[Dispatcher, Dispatcher]] = lambda: (
            dispatcher(library, engines, None, wide_grads or accumulates),
            dispatcher(library, window_engines or engines, ACCUMULATION, wide_grads),
        )
        self.updates, self._window = self._new_dispatchers()
        self._sharing: list[Part] = []

    def step(
        self,
        recipe: Recipe,
        progress: dict[str, Any],
        scale: float,
        flush: bool,
        measure: bool,
        loss_scaled: bool,
    ) -> StepReport:
        """Run `core.step.step` on the `groups`."""
        return step(recipe, self, progress, scale, flush, measure, loss_scaled)

    def step_early(
        self,
        recipe: Recipe,
        progress: Progress,
        groups: Sequence[GroupTensors],
        dispatchers: list[Dispatcher],
    ) -> None:
        """Do these parameters' share of the next step, which then gets no gradients for them.

        `dispatchers` starts empty, and keeps their plan for the next time.
        """
        usual, self._is_new = (self.updates, self._window), False
        dispatchers += () if dispatchers else self._new_dispatchers()
        self.groups, (self.updates, self._window) = groups, dispatchers
        try:
            if self._accumulates:
                self.accumulate(1.0, False)
            else:
                own = self.progress.for_step(progress) if self.progress else dict(progress)
                step(recipe, self, own)
        finally:
            self.release()
            self.updates, self._window = usual

    def release(self) -> None:
        self.groups = self._bound_groups = ()
        self.updates.release()

    def _begin(self) -> None:
        """Look for `lazy_rows` in the first step's groups."""
        self._is_new = False
        if any(group.settings.bound.lazy_rows for group in self.groups):
            warn_if_all_dense(self._library, self.groups)
            self._window_rows = self._window_rows or WindowRows(self._library)

    def accumulate(self, scale: float, must_be_finite: bool) -> None:
        if self._is_new:
            self._begin()
        try:
            self._window.bind(self.groups, self.in_graphs)
            if must_be_finite and not math.isfinite(self._grad_powers(self._window, 2.0).sum()):
                raise NonFiniteError(
                    f"{non_finite(self.groups, self.culprit())}. Nothing was changed."
                )
            if self._window.sparse.expects_sparse and not self._window_rows:
                self._window_rows = WindowRows(self._library)
            if self._window_rows:
                self._window_rows.add(self.groups, self._window.busy)
            settings = settings_of(self.groups)
            for part, _, _ in self._window.busy:
                part.update(settings, scale)
        finally:
            self._window.release()

    def close_window(self, when: bool) -> None:
        states = chain(self.idle_states, states_of(self.groups))
        self._library.assign([x[MICRO_BATCHES] for x in states if MICRO_BATCHES in x], 0.0)

    def bind(self, progress: Progress) -> bool:
        """`Settings` has already checked the hyperparameters."""
        if self._is_new:
            self._begin()
        groups = self.groups
        self._settings = settings_of(groups)
        if self._accumulates:
            groups = self._with_window_sums(groups)
        self._bind(groups, progress)
        return True

    def _with_window_sums(self, groups: Sequence[GroupTensors]) -> Sequence[GroupTensors]:
        if type(groups) is FlatGroups and not self._window_rows:
            return FlatGroups(groups.roster, groups.settings, self.window_sums(states_of(groups)))
        summed = [group._replace(grads=self.window_sums(group.states)) for group in groups]
        return [*map(self._window_rows.narrowed, summed)] if self._window_rows else summed

    def _bind(self, groups: Sequence[GroupTensors], progress: Progress) -> None:
        self._bound_groups = self.updates.bind(groups, self.in_graphs)
        self._bound_progress = progress
        self.reading_passes, self._sharing = 0, []
        for part, _, _ in self.updates.busy:
            if part.outline.passes > self.reading_passes:
                self.reading_passes = part.outline.passes
            if shared := part.bound.shared:
                for column, name in enumerate(shared, 1):
                    part.sums[:, column] = progress[part.bound.shared_key(name)]
                part.sums[:, 1 + len(shared) : first_sum(part.bound)] = -math.inf
                self._sharing.append(part)

    def gradient_norms(self, p: float, each: bool) -> tuple[float, Sequence[float]]:
        powers = self._grad_powers(self.updates, p)
        total = powers.max(initial=0.0) if math.isinf(p) else _sum_in_any_order(powers)
        norms = norm_from_powers(powers, p).tolist() if each else ()
        return float(norm_from_powers(total, p)), norms

    def _grad_powers(self, dispatcher: Dispatcher, p: float) -> Array:
        count, powers = len(dispatcher.params), None
        for part, positions, _ in dispatcher.busy:
            try:
                own = part.grad_powers(p)
            except EngineError as error:  # A norm's kernel is compiled when it is first needed.
                no_kernel(self.engines.name, str(error))
                own = part.plain_powers(p)
            if len(own) == count:
                powers = self.vector(own)
            else:
                powers = self.zeros(count) if powers is None else powers
                powers[self.at(positions)] = self.vector(own)
        powers = self.zeros(count) if powers is None else powers
        self._powers = dispatcher.over_ranks(powers, math.isinf(p))
        return self._powers

    def culprit(self) -> int:
        """The position of the gradient that has spoilt the last norm."""
        return int(np.argmax(np.nan_to_num(self._powers.tolist(), nan=np.inf)))

    def clip_units(self, clip: UnitClip) -> None:
        """A part that cannot clip a gradient as it reads it is given a clipped copy."""
        apart = {at[row] for part, at, _ in self.updates.busy for row in part.rows_to_clip()}
        with np.errstate(all="ignore"):
            if apart:
                self._bind([*self._with_copies(apart, clip)], self._bound_progress)
            for part, _, _ in self.updates.busy:
                part.clip_units(clip)

    def _with_copies(self, positions: set[int], clip: UnitClip) -> Iterator[GroupTensors]:
        library, position = self._library, count()
        for group in self.updates.as_real(self._bound_groups):
            grads = list(group.grads)
            for row, (name, param) in enumerate(zip(group.names, group.params, strict=True)):
                if next(position) in positions and grads[row] is not None:
                    dtype, xp = working_dtype(library.dtype(param)), library.xp
                    grad = library.gradient(name, grads[row], param, dtype, False)
                    weights = param if library.dtype(param) == dtype else xp.astype(param, dtype)
                    info = group.layouts.get(name)
                    grads[row] = clip.clipped(xp, info, grad, weights, sum_over)
            yield group._replace(grads=grads)

    def reduce(self, level: int, scale: Scale) -> None:
        totals: dict[tuple[str, int], list[tuple[Array, list[int]]]] = {}
        for part, positions, _ in self.updates.busy:
            if level < part.outline.passes:
                part.reduce(level, self._settings, self.share(scale, positions))
            for index, total in enumerate(part.outline.totals):
                if total.level == level:
                    column = part.sums[:, total.column]
                    totals.setdefault((part.bound.family, index), []).append((column, positions))
        if self.updates.is_sharded:
            self._sum_over_ranks(level)
        for columns in totals.values():
            value = self.joined_sum(columns)
            for column, _ in columns:
                column[:] = value

    def _sum_over_ranks(self, level: int) -> None:
        """Ranks may have other parts, so the shares go by position."""
        width = max(len(part.outline.reductions) for part, _, _ in self.updates.busy)
        shares, places = self.zeros(len(self.updates.params), width), []
        for part, positions, _ in self.updates.busy:
            for index, reduction in enumerate(part.outline.reductions if part.shards else ()):
                # A number that is summed is the whole tensor's already.
                if reduction.level == level and not reduction.operand.scalar:
                    column, rows = part.sums[:, reduction.column], self.at(part.shards)
                    own = self.at([positions[row] for row in part.shards]), index
                    places.append((column, rows, own))
                    shares[own] = column[rows]
        shares = self.updates.over_ranks(shares)
        for column, rows, own in places:
            column[rows] = shares[own]

    def update(self, scale: Scale, when: bool = True, in_range: bool = True) -> None:
        for part, positions, _ in self.updates.busy:
            own = scale if isinstance(scale, float) else self.share(scale, positions)
            part.update(self._settings, own)
        if self.updates.is_sharded:
            self.updates.mark_written()

    def shared_slots(self) -> Progress:
        """Where groups make one differ, the largest value counts."""
        new: dict[str, float] = {}
        for part in self._sharing:
            shared = part.bound.shared
            values = part.sums[:, 1 + len(shared) : first_sum(part.bound)].max(0).tolist()
            for key, value in zip(map(part.bound.shared_key, shared), values, strict=True):
                if value != -math.inf:
                    new[key] = NUMBERS.maximum(value, new.get(key, value))
        return new

    def forget_window(self) -> None:
        """A state has been loaded, so other parameters may hold a sum."""

    def window_sums(self, states: Sequence[dict[str, Array]]) -> list[Array | None]:
        return [x[GRAD_SUM] if float(x.get(MICRO_BATCHES, 0)) else None for x in states]

    # Vectors with a value for each parameter.

    def zeros(self, *shape: int) -> Array:
        return np.zeros(shape)

    def at(self, positions: Sequence[int]) -> Any:
        return positions

    def vector(self, values: Array) -> Array:
        return values

    def joined_sum(self, columns: list[tuple[Array, list[int]]]) -> Array:
        """The sum of these parts' values, each of which comes with its positions."""
        with np.errstate(all="ignore"):
            return _sum_in_any_order(np.concatenate([column for column, _ in columns]))

    def share(self, scale: Scale, positions: list[int]) -> Array:
        """A part's share of the step's scale."""
        return np.array(scale)[positions] if isinstance(scale, list) else scale


def non_finite(groups: Sequence[GroupTensors], position: int) -> str:
    """Name a gradient that is not finite. The groups may have changed since that was found."""
    names = [name for group in groups for name in group.names]
    whose = repr(names[position]) if position < len(names) else "a parameter"
    return f"The gradient of {whose} is not finite"


def _sum_in_any_order(values: NDArray[np.float64]) -> Array:
    """Sorted, so that the sum does not depend on a framework's order of parameters."""
    values = values.copy()
    values.sort()
    return np.add.reduce(values)
