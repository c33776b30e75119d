"""The executor for arrays that change in place. Its scalars are Python numbers."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import ACCUMULATION
from optfactory.core.program import first_sum
from optfactory.core.progress import Progress
from optfactory.core.slots import GRAD_SUM, MICRO_BATCHES
from optfactory.core.step import Scale, norm_from_powers
from optfactory.engines.in_place.dispatch import Dispatcher
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.notices import no_kernel
from optfactory.engines.in_place.part import GroupTensors, Part
from optfactory.errors import EngineError, NonFiniteError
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
    groups: Sequence[GroupTensors] = ()
    idle_states: Iterable[dict[str, Array]] = ()

    def __init__(
        self,
        library: Library,
        engine: str,
        accumulates: bool = False,
        dispatcher: type[Dispatcher] = Dispatcher,
        wide_grads: bool = False,
    ) -> None:
        self._library, self._engine, self._accumulates = library, engine, accumulates
        self.updates = dispatcher(library, engine, None, wide_grads or accumulates)
        self._window = dispatcher(library, engine, ACCUMULATION, wide_grads)
        self._sharing: list[Part] = []

    def release(self) -> None:
        self.groups = ()
        self.updates.release()

    def accumulate(self, scale: float, must_be_finite: bool) -> None:
        try:
            self._window.bind_grads(self.groups)
            if must_be_finite and not np.isfinite(self._grad_powers(self._window, 2.0)).all():
                raise NonFiniteError(f"{self.non_finite_gradient()}. Nothing was changed.")
            settings = [group.settings for group in self.groups]
            for part, _, _ in self._window.busy:
                part.update(settings, scale)
        finally:
            self._window.release()

    def close_window(self, when: bool) -> None:
        states = chain(self.idle_states, *(group.states for group in self.groups))
        self._library.assign([x[MICRO_BATCHES] for x in states if MICRO_BATCHES in x], 0.0)

    def bind(self, progress: Progress) -> bool:
        """`Settings` has already checked the hyperparameters."""
        groups = self.groups
        if self._accumulates:
            groups = [group._replace(grads=[*map(_window_sum, group.states)]) for group in groups]
        self.updates.bind_grads(groups)
        self._settings = [group.settings for group in groups]
        self.reading_passes, self._sharing = 0, []
        for part, _, _ in self.updates.busy:
            if part.outline.passes > self.reading_passes:
                self.reading_passes = part.outline.passes
            if shared := part.bound.shared:
                values = [progress[part.bound.shared_key(name)] for name in shared]
                part.sums[:, 1 : first_sum(part.bound)] = values + [-math.inf] * len(shared)
                self._sharing.append(part)
        return True

    def gradient_norms(self, p: float, each: bool) -> tuple[float, Sequence[float]]:
        powers = self._grad_powers(self.updates, p)
        total = powers.max(initial=0.0) if math.isinf(p) else _sum_in_any_order(powers)
        norms = norm_from_powers(powers, p).tolist() if each else ()
        return float(norm_from_powers(total, p)), norms

    def _grad_powers(self, dispatcher: Dispatcher, p: float) -> NDArray[np.float64]:
        powers = np.zeros(len(dispatcher.params))
        for part, positions, _ in dispatcher.busy:
            try:
                own = part.grad_powers(p)
            except EngineError as error:  # A norm's kernel is compiled when it is first needed.
                no_kernel(self._engine, str(error))
                own = Part.grad_powers(part, p)
            if len(own) == len(powers):
                powers = own
            else:
                powers[positions] = own
        self._powers = dispatcher.over_ranks(powers, math.isinf(p))
        return self._powers

    def non_finite_gradient(self) -> str:
        """Name the gradient that has spoilt the last norm."""
        names = [name for group in self.groups for name in group.names]
        culprit = names[int(np.argmax(np.nan_to_num(self._powers, nan=np.inf)))]
        return f"The gradient of {culprit!r} is not finite"

    def reduce(self, level: int, scale: Scale) -> None:
        totals: dict[tuple[str, int], list[NDArray[np.float64]]] = {}
        for part, positions, _ in self.updates.busy:
            if level < part.outline.passes:
                part.reduce(level, self._settings, _share(scale, positions))
            for index, total in enumerate(part.outline.totals):
                if total.level == level:
                    column = part.sums[:, total.column]
                    totals.setdefault((part.bound.family, index), []).append(column)
        if self.updates.is_sharded:
            self._sum_over_ranks(level)
        for columns in totals.values():
            with np.errstate(all="ignore"):
                value = _sum_in_any_order(np.concatenate(columns))
            for column in columns:
                column[:] = value

    def _sum_over_ranks(self, level: int) -> None:
        """Ranks may have other parts, so the shares go by position."""
        width = max(len(part.outline.reductions) for part, _, _ in self.updates.busy)
        shares, places = np.zeros((len(self.updates.params), width)), []
        for part, positions, _ in self.updates.busy:
            for index, reduction in enumerate(part.outline.reductions):
                # A number that is summed is the whole tensor's already.
                if reduction.level == level and not reduction.operand.scalar:
                    column, rows = part.sums[:, reduction.column], part.is_shard
                    places.append((column, rows, own := (np.array(positions)[rows], index)))
                    shares[own] = column[rows]
        shares = self.updates.over_ranks(shares)
        for column, rows, own in places:
            column[rows] = shares[own]

    def update(self, scale: Scale, when: bool = True, in_range: bool = True) -> None:
        for part, positions, _ in self.updates.busy:
            own = scale if isinstance(scale, float) else _share(scale, positions)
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


def _window_sum(state: dict[str, Array]) -> Array | None:
    return state[GRAD_SUM] if float(state.get(MICRO_BATCHES, 0)) else None


def _share(scale: Scale, positions: list[int]) -> Array:
    return np.array(scale)[positions] if isinstance(scale, list) else scale


def _sum_in_any_order(values: NDArray[np.float64]) -> Array:
    """Sorted, so that the sum does not depend on a framework's order of parameters."""
    values = values.copy()
    values.sort()
    return np.add.reduce(values)
