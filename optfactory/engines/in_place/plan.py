"""Which part updates each parameter, revised only where the model has changed."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import repeat
from operator import is_not
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import ACCUMULATION, BoundRule
from optfactory.core.contract import check_totals
from optfactory.core.slots import COMPENSATION, working_dtype
from optfactory.engines.in_place.array import ArrayPart
from optfactory.engines.in_place.library import FREED, Library
from optfactory.engines.in_place.notices import no_kernel
from optfactory.engines.in_place.part import GroupTensors, Member, Part
from optfactory.engines.in_place.planning import Engines, fitted_state, overlapping
from optfactory.engines.in_place.table import FusedPart
from optfactory.errors import EngineError, StateError, TargetError
from optfactory.rules import Array

QUIET_STEPS = 32
"""After this many steps without a new member, the parts of one bucket become one."""


class Bucket(NamedTuple):
    """What the members of a part have in common."""

    kind: type[Part]
    bound: BoundRule
    dtype: str
    device: str


Placed: TypeAlias = tuple[Part, list[int], Bucket]
"""A part, with its members' positions."""


def any_given(grads: Sequence[Array | None]) -> bool:
    return any(map(is_not, grads, repeat(None)))


def fitted_member(
    library: Library, bound: BoundRule, group: GroupTensors, index: int, row: int
) -> Member:
    """Give its state to parameter `row` of the group at `index`."""
    name, param, state = group.names[row], group.params[row], group.states[row]
    if library.is_freed(param):
        raise TargetError(f"The parameter {name!r} cannot be updated: {FREED}.")
    options, layout = group.settings.options, group.layouts.get(name)
    try:
        state.update(fitted_state(library, bound, options, name, param, state, layout))
    except StateError:
        if float(state.get(bound.counter, 1)):
            raise
        # The parameter was resized while its state held nothing, as an embedding may be.
        state.update(fitted_state(library, bound, options, name, param, {}, layout))
    if bound is not ACCUMULATION and COMPENSATION not in bound.slots(
        library.dtype(param)
    ):  # It was cast.
        state.pop(COMPENSATION, None)
    return Member(name, index, param, state, layout, group.whole_sizes.get(name))


class Plan:
    """A position counts the parameters of all groups. Each is in one of `parts`, or `dormant`.

    Parameters that join later get a part of their own, which swallows the parts of about its
    size. So there are few parts, and each parameter moves to another only a few times.
    """

    def __init__(
        self, library: Library, engines: Engines, bound: BoundRule | None, wide_grads: bool
    ) -> None:
        self._library, self._engines = library, engines
        self._bound, self._wide_grads = bound, wide_grads
        self._clear()

    def _clear(self) -> None:
        self.parts: list[Placed] = []
        self.dormant: set[int] = set()
        self.steps_to_merge = 0
        self.report: dict[str, tuple[str, str]] = {}
        self._spans: NDArray[np.int64] = np.zeros((0, 2), np.int64)
        self._shared: set[int] = set()
        self._ever_placed: set[int] = set()

    def is_due(self, grads: Sequence[Array | None]) -> bool:
        """Count a step, and say if it is time to merge, or a dormant parameter has a gradient."""
        if self.steps_to_merge:
            self.steps_to_merge -= 1
            if not self.steps_to_merge:
                return True
        for position in self.dormant:
            if grads[position] is not None:
                return True
        return False

    def replace(self, position: int, param: Array) -> None:
        """Put another array in a parameter's place, with the same state."""
        for entry in self.parts:
            part, positions, _ = entry
            row = bisect_left(positions, position)
            if positions[row : row + 1] != [position]:
                continue
            if isinstance(part, FusedPart):  # It checks the new array before it is next run.
                part.params[row], part.members[row] = param, part.members[row]._replace(param=param)
            else:
                self.parts.remove(entry)
                self._put_to_sleep(*positions)
            return

    def revise(
        self, groups: Sequence[GroupTensors], grads: Sequence[Any], starts: list[int]
    ) -> None:
        """Plan the positions that are new, have woken, or were in a part that no longer holds.

        `starts` has each group's first position.
        """
        if self._bound is None:
            check_totals({group.settings.bound for group in groups})
        pending = [position for position in self.dormant if grads[position] is not None]
        self.dormant.difference_update(pending)
        if added := range(len(self._spans), len(grads)):
            self._spans = np.vstack([self._spans, np.zeros((len(added), 2), np.int64)])
            pending += added
        pending += self._drop_parts(grads, len(set(pending) - self._ever_placed))
        awake: dict[int, tuple[BoundRule, Member]] = {}
        for position in sorted(pending):
            index = bisect_right(starts, position) - 1
            bound = self._bound or groups[index].settings.bound
            if member := self._member(bound, groups[index], index, position - starts[index]):
                awake[position] = bound, member
                self._spans[position] = self._library.span(member.param)
            else:
                self._put_to_sleep(position)
        shared = overlapping(self._spans)
        if (shared ^ self._shared).difference(pending):  # A planned one needs another engine.
            self._clear()
            self.revise(groups, grads, starts)
        else:
            self._shared = shared
            self._place(awake, groups)

    def _drop_parts(self, grads: Sequence[Array | None], newcomers: int) -> list[int]:
        """Drop the parts that no longer hold, and return their positions.

        Where layers are trained one after another, newcomers also take the place of an idle part.
        """
        kept, stale = [], []
        for part, positions, bucket in self.parts:
            idle = not any_given([grads[i] for i in positions])
            moved = [] if idle or part.is_current() else part.follow()
            if moved is None:
                stale += positions
            elif idle and len(positions) <= newcomers:
                self._put_to_sleep(*positions)
            else:
                kept.append((part, positions, bucket))
                for row in moved:
                    self._spans[positions[row]] = self._library.span(part.params[row])
        self.parts = kept
        return stale

    def _put_to_sleep(self, *positions: int) -> None:
        for position in positions:
            self.dormant.add(position)
            self._spans[position] = 0

    def _member(self, bound: BoundRule, group: GroupTensors, index: int, row: int) -> Member | None:
        """Give a parameter its state. None if it has to wait for a gradient."""
        library = self._library
        name, param, state = group.names[row], group.params[row], group.states[row]
        if group.grads[row] is None:
            # No state is made for a parameter that has never had a gradient.
            if bound.counter not in state:
                return None
            if any(map(library.is_freed, (param, *state.values()))):
                self.report[name] = "none", FREED
                return None
        return fitted_member(library, bound, group, index, row)

    def _place(
        self, awake: dict[int, tuple[BoundRule, Member]], groups: Sequence[GroupTensors]
    ) -> None:
        """Put new members into parts. Without any, merge the parts once their time is up."""
        library = self._library
        buckets: dict[Bucket, dict[int, Member]] = {}
        for position, (bound, member) in awake.items():
            dtype, settings = library.dtype(member.param), groups[member.group].settings
            given = library, bound, settings, member.param, self._grad_dtype(dtype)
            kind, reason = self._engines.choose(*given)
            if position in self._shared:
                kind, reason = None, "it shares memory with another parameter"
            kind = kind or self._engines.array_kind(bound, dtype)
            self.report[member.name] = kind.engine, reason
            key = Bucket(kind, bound, dtype, library.device(member.param))
            buckets.setdefault(key, {})[position] = member
        if not awake and not self.steps_to_merge:
            buckets = {bucket: {} for bucket in self._split_buckets()}
        for bucket, members in buckets.items():
            self._add_part(bucket, members)
        if awake and self._split_buckets():
            self.steps_to_merge = QUIET_STEPS
        self._ever_placed.update(awake)
        self.parts.sort(key=lambda entry: entry[1][0])

    def _grad_dtype(self, dtype: str) -> str:
        return working_dtype(dtype) if self._wide_grads else dtype

    def _split_buckets(self) -> list[Bucket]:
        counts = Counter(bucket for _, _, bucket in self.parts)
        return [bucket for bucket, count in counts.items() if count > 1]

    def _add_part(self, bucket: Bucket, members: dict[int, Member]) -> None:
        kind, bound, dtype, _ = bucket
        # A run and its resumed copy must agree on the order of parameters that share memory, and on
        # which matrices are multiplied in one batch.
        whole = not members or (
            kind.engine == "array" and (self._shared or not bound.rule.elementwise)
        )
        for entry in sorted(self.parts, key=lambda entry: len(entry[1])):
            part, positions, other = entry
            if other == bucket and (whole or len(positions) <= 2 * len(members)):
                self.parts.remove(entry)
                if part.is_current():
                    members.update(zip(positions, part.members, strict=True))
                else:  # It has no gradient, or it would have been dropped.
                    self._put_to_sleep(*positions)
        if not members:
            return
        positions = sorted(members)
        ordered = [members[position] for position in positions]
        try:
            part = kind(self._library, bound, ordered, dtype, self._grad_dtype(dtype))
        except EngineError as error:
            if kind.engine != "cpu":
                raise
            no_kernel(self._engines.name, str(error))
            self.report |= {member.name: (ArrayPart.engine, str(error)) for member in ordered}
            self._add_part(bucket._replace(kind=self._engines.array_kind(bound, dtype)), members)
        else:
            self.parts.append((part, positions, bucket))
