"""Give each sparse gradient to a part that updates its rows alone, or else make it dense."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

from optfactory.core.bound_rule import BoundRule
from optfactory.core.hyperparameters import Settings
from optfactory.core.slots import BLOCK, working_dtype
from optfactory.core.units import axes_in_unit
from optfactory.engines.in_place.inert import is_inert
from optfactory.engines.in_place.library import Library, Rows, SparseGradient
from optfactory.engines.in_place.notices import no_kernel, say_once
from optfactory.engines.in_place.part import GroupTensors, Member, Part
from optfactory.engines.in_place.plan import Bucket, Placed, fitted_member
from optfactory.engines.in_place.planning import Engines
from optfactory.engines.in_place.rows import GatheredPart
from optfactory.errors import EngineError, TargetError


class DenseBinder(Protocol):
    """What the router needs of a `Dispatcher`."""

    busy: list[Placed]

    def bind_grads(self, groups: Sequence[GroupTensors]) -> None: ...

    def release(self) -> None: ...


class SparseRouter:
    """Keeps a dispatcher's parts for sparse gradients. The arguments are that dispatcher's."""

    def __init__(
        self, library: Library, engines: Engines, bound: BoundRule | None, wide_grads: bool
    ) -> None:
        self._library, self._engines = library, engines
        self._bound, self._wide_grads = bound, wide_grads
        self._parts: dict[int, tuple[Placed, tuple[Any, ...]]] = {}
        self._inert: dict[int, tuple[Settings, bool]] = {}
        self.expects_sparse = self._in_graphs = False

    def bind_grads(
        self, dispatcher: DenseBinder, groups: Sequence[GroupTensors], in_graphs: bool
    ) -> Sequence[GroupTensors]:
        """Bind the gradients, and add a part to `busy` for each one that goes by rows.

        Return the groups, with the other sparse gradients made dense. A dense run pays for no
        search, since the first sparse gradient makes its part raise.
        """
        if not self.expects_sparse:
            try:
                dispatcher.bind_grads(groups)
                return groups
            except SparseGradient:
                dispatcher.release()
        self.expects_sparse, self._in_graphs = False, in_graphs
        library, seen, dense, listed, start = self._library, [*groups], [*groups], [], 0
        for index, group in enumerate(groups):
            for row, grad in enumerate(group.grads):
                if grad is None or (rows := library.as_rows(grad)) is None:
                    continue
                self.expects_sparse = True
                if dense[index] is group:
                    dense[index] = group._replace(grads=(dense_grads := list(group.grads)))
                if entry := self._entry(group, index, row, start + row, rows):
                    listed.append((entry, rows))
                    dense_grads[row] = None
                    continue
                if seen[index] is group:
                    seen[index] = group._replace(grads=(seen_grads := list(group.grads)))
                dense_grads[row] = seen_grads[row] = library.densified(rows.whole)
            start += len(group.params)
        dispatcher.bind_grads(dense)
        for entry, rows in listed:
            dispatcher.busy.append(entry)
            entry[0].bind_grads([rows])
        return seen

    def _entry(
        self, group: GroupTensors, index: int, row: int, position: int, rows: Rows
    ) -> Placed | None:
        """The part for a sparse gradient, or None if the update needs all rows."""
        library, bound, param = self._library, group.settings.bound, group.params[row]
        if not (bound.lazy_rows or self._is_inert(index, group)):
            return None
        if rows.shape != param.shape or not library.is_real(rows.values):
            return None  # It is complex, or the dense gradient's check tells what is wrong.
        key = bound, index, len(rows.indices), id(param), id(group.states[row]), id(group.layouts)
        entry, known = self._parts.get(position, (None, None))
        if entry and key == known and entry[0].is_current():
            return entry
        self._parts.pop(position, None)
        if not library.is_real(param):
            return None
        if obstacle := self._obstacle(group, row, rows):
            if bound.lazy_rows:
                raise TargetError(f"lazy_rows cannot apply to {group.names[row]!r}: {obstacle}.")
            return None
        library.check_writeable(group.names[row], param)
        own = self._bound or _without_units(bound)
        part = self._part(own, group.settings, fitted_member(library, own, group, index, row))
        entry = part, [position], Bucket(type(part), own, part.dtype, library.device(param))
        self._parts[position] = entry, key
        return entry

    def _is_inert(self, index: int, group: GroupTensors) -> bool:
        known = self._inert.get(index)
        if known is None or known[0] is not group.settings or group.live:
            known = self._inert[index] = group.settings, is_inert(group.settings, group.live)
        return known[1]

    def _obstacle(self, group: GroupTensors, row: int, rows: Rows) -> str | None:
        """Why these rows cannot be updated apart from the others."""
        library, bound, param = self._library, group.settings.bound, group.params[row]
        axes, info = len(rows.indices), group.layouts.get(group.names[row])
        width = math.prod(rows.shape[axes:])
        if self._in_graphs:
            return "with capturable=True every step must have one size, and the rows differ"
        is_plain = library.can_slice(param) and library.pack_one([param]) is param
        if not is_plain or library.device(param) != library.device(rows.values):
            return "it is not a plain array on its gradient's device"
        if not axes or 0 in rows.shape:
            return "its gradient has no rows"
        if width % BLOCK and any(x.scope == "block" for x in bound.slots("float32").values()):
            return (
                f"int8 state is rounded in blocks of {BLOCK} values, which its rows of {width} "
                "would share. Use state_dtype='bfloat16'"
            )
        if bound.clips_units and (
            axes > 1 or (info and info.merged) or 0 in axes_in_unit(info, len(rows.shape))
        ):
            return "adaptive clipping needs whole units, and its gradient lists parts of them"
        return None

    def _part(self, bound: BoundRule, settings: Settings, member: Member) -> Part:
        library, engines = self._library, self._engines
        dtype = library.dtype(member.param)
        grad_dtype = working_dtype(dtype) if self._wide_grads else dtype
        arguments = library, bound, [member], dtype, grad_dtype
        kind, _ = engines.choose(library, bound, settings, member.param, grad_dtype)
        if kind and kind.engine == "cpu":
            from optfactory.engines.in_place.cpu.rows import rows_part

            try:
                return rows_part(*arguments)
            except EngineError as error:
                no_kernel(engines.name, str(error))
                kind = None
        return GatheredPart(kind or engines.array_kind(bound, dtype), *arguments)


@cache
def _without_units(bound: BoundRule) -> BoundRule:
    """A part for rows clips a copy of them, so its kernel does not."""
    return replace(bound, clips_units=False) if bound.clips_units else bound


def warn_if_all_dense(library: Library, groups: Sequence[GroupTensors]) -> None:
    grads = [grad for group in groups if group.settings.bound.lazy_rows for grad in group.grads]
    if grads and all(x is not None and library.as_rows(x) is None for x in grads):
        say_once(
            "lazy_rows changes nothing here: each gradient is dense, and so lists every row. "
            "On PyTorch, make the embedding with sparse=True."
        )
