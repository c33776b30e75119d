"""The array engine: a rule's own code, run on the framework's arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from optfactory.core.bound_rule import BoundRule, ContractError, Named
from optfactory.core.hyperparameters import Settings
from optfactory.core.passes import Pass
from optfactory.core.program import Reduction
from optfactory.core.slots import BLOCK, SIXTEEN_BIT, working_dtype
from optfactory.engines.in_place.matrix_codes import MatrixCodes
from optfactory.engines.in_place.part import Part, Scale
from optfactory.engines.in_place.pieces import Piece, cut
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array, Namespace, Update
from optfactory.rules.ieee import NEEDS_IEEE, ieee
from optfactory.rules.namespace import is_number

TEMPORARY_BYTES = 256 * 10**6
"""What the temporaries of an elementwise rule may take."""

_AS_STORED = ParameterInfo("", None)


class Portion(NamedTuple):
    """What one call of the rule works on: whole members, or a piece of a single one."""

    rows: list[int]
    piece: Piece | None = None


class Job(NamedTuple):
    """`run(xp)` applies the bound rule to some parameters, and `write` stores what it returns.

    `sums(x)` gives each parameter's sum of one of the rule's operands.
    """

    run: Callable[[Namespace], Update]
    write: Callable[[Array, Named], None]
    sums: Callable[[Array], Array]


class ArrayPart(Part):
    """Works on any device and layout, and for matrix rules."""

    engine = "array"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.xp = self.library.xp.working_in(working_dtype(self.dtype))
        self._described = self.library.describe(self.arrays())
        self._counters = [name for name, spec in self.slots.items() if spec.scalar]
        self._batch_size = self.library.batch_size(self.library.device(self.params[0]))
        self._piece_size = TEMPORARY_BYTES // (
            self._temporaries() * np.dtype(working_dtype(self.dtype)).itemsize
        )
        if self.outline.local and self._batch_size:
            self._batch_size = self._piece_size = min(self._batch_size, self._piece_size)
        self._layouts = [seen_layout(self.bound, member.layout) for member in self.members]
        self._kinds = list(map(self._kind, range(len(self.members))))
        # A slot with a shape of its own, such as a Gram matrix, can dwarf its parameter. A batch
        # holds it about four times over: stacked, replaced, and in the rule's temporaries.
        shaped = [name for name, spec in self.slots.items() if spec.scope == "own"]
        self._footprints = [
            max(size, 4 * sum(math.prod(x.state[k].shape) for k in shaped if k in x.state))
            for size, x in zip(self.sizes, self.members, strict=True)
        ]

    def _temporaries(self) -> int:
        """How many arrays of an operand's size a rule is allowed to hold at once."""
        slots = sum(spec.scope == "element" for spec in self.slots.values())
        return 4 + 2 * slots + 3 * (self.dtype in SIXTEEN_BIT)

    def _kind(self, row: int) -> object:
        """Parameters of one kind can be one operand: for a rule on whole tensors, a stack."""
        param, layout = self.params[row], self._layouts[row]
        if self.outline.pointwise:
            return None
        alone = self.outline.branches or self.bound.coded(self.dtype)
        if alone or self.is_piece(row) or self.library.obstacle(param):
            return row
        return tuple(param.shape), layout.axes, layout.stack

    def is_piece(self, row: int) -> bool:
        """Whether a sum over this member's operands would not be the sum over its tensor."""
        return self.members[row].whole_size is not None

    def _deferred(self, row: int) -> Sequence[Reduction]:
        return self.outline.reductions if self.is_piece(row) else self.outline.totals

    def is_current(self) -> bool:
        try:
            return bool(self.library.describe(self.arrays()) == self._described)
        except AttributeError:  # A slot was removed, or holds something else.
            return False

    def bind_grads(self, grads: Sequence[Array | None]) -> None:
        checked, dtype = self.library.gradient, self.grad_dtype
        self.held = [
            None if grad is None else checked(member.name, grad, member.param, dtype, False)
            for member, grad in zip(self.members, grads, strict=True)
        ]

    def reduce(self, level: int, settings: Sequence[Settings], scale: Scale) -> None:
        if not (self.outline.totals or any(map(self.is_piece, range(len(self.members))))):
            return  # The update takes its own sums.
        limit = self._batch_size if self.outline.pointwise else 0
        measured: dict[tuple[int, int], tuple[list[int], Array]] = {}

        def read(portion: Portion, xp: Namespace, *arguments: Any) -> None:
            rows, job = portion.rows, self.prepared(portion, xp, *arguments)
            this = Pass(xp, self._deferred(rows[0]), self._numbers(rows[0], xp), level)
            for column, x in this.read(job.run).items():
                if not _is_single(x):  # One number counts once, however many pieces there are.
                    x = job.sums(x)
                    if earlier := measured.get((rows[0], column)):
                        x = earlier[1] + x
                measured[rows[0], column] = rows, x

        with np.errstate(all="ignore"), self.library.without_autocast():
            for rows, *arguments in self._alike(settings, scale):
                if any(reduction.level == level for reduction in self._deferred(rows[0])):
                    for portion in self._portions(rows, limit):
                        self._in_floats_or_ieee(read, portion, *arguments)
        for reduction in self.outline.reductions:
            if reduction.level == level:
                self.sums[:, reduction.column] = 0.0
        for (_, column), (rows, sums) in measured.items():  # Last, since each waits for its device.
            self.set_sums(rows, column, sums)

    def set_sums(self, rows: list[int], column: int, values: Array) -> None:
        """Write one number, or one for each row, into `sums`."""
        self.sums[rows, column] = values if is_number(values) else self.library.to_numpy(values)

    def gated(self, update: Update, state: Named) -> Update:
        """What is written of a rule's results, given the state that it was called with."""
        return update

    def update(self, settings: Sequence[Settings], scale: Scale) -> None:
        with np.errstate(all="ignore"), self.library.without_autocast():
            for rows, *arguments in self._alike(settings, scale):
                for portion in self._portions(rows, self._batch_size):
                    self._in_floats_or_ieee(self._update, portion, *arguments)

    def _alike(self, settings: Sequence[Settings], scale: Scale) -> Iterator[tuple[Any, ...]]:
        """Rows that have a gradient, each lot with its numbers, scalar slots and scale."""
        scales = [scale] * len(self.members) if isinstance(scale, float) else scale.tolist()
        alike: dict[tuple[Any, ...], list[int]] = {}
        for row, member in enumerate(self.members):
            if self.held[row] is not None:
                counts = [float(member.state[name]) for name in self._counters]
                key = self._kinds[row], member.group, scales[row], *counts
                alike.setdefault(key, []).append(row)
        shared = dict(zip(self.bound.shared, self.sums[0, 1:].tolist(), strict=False))
        for (_, group, factor, *counts), rows in alike.items():
            scalars = dict(zip(self._counters, counts, strict=True)) | shared
            yield rows, settings[group].named_numbers(), scalars, factor

    def _in_floats_or_ieee(
        self,
        job: Callable[..., None],
        portion: Portion,
        numbers: Named,
        scalars: Named,
        scale: float,
    ) -> None:
        try:
            job(portion, self.xp, numbers, scalars, scale)
        except NEEDS_IEEE:  # The rule raised, so nothing is written yet.
            xp = self.xp.working_in(working_dtype(self.dtype), ieee_floats=True)
            numbers, scalars = ({k: ieee(x) for k, x in y.items()} for y in (numbers, scalars))
            job(portion, xp, numbers, scalars, scale)

    def _numbers(self, row: int, xp: Namespace) -> list[float]:
        """A row of `sums`, as the kind of number that `xp` gives."""
        return [xp.where(True, x, x) for x in self.sums[row].tolist()]

    def _portions(self, rows: list[int], limit: int) -> Iterator[Portion]:
        """Split the rows, and any that is too large, so that the rule's temporaries stay small."""
        batch: list[int] = []
        size = 0
        for row in rows:
            # A joined tensor is padded to whole blocks.
            own = self._footprints[row] + (BLOCK if self.outline.local else 1)
            if batch and size + own > limit:
                yield Portion(batch)
                batch, size = [], 0
            if self.sizes[row] > self._piece_size and (pieces := self._pieces(row)):
                yield from (Portion([row], piece) for piece in pieces)
            else:
                batch.append(row)
                size += own
        if batch:
            yield Portion(batch)

    def _pieces(self, row: int) -> list[Piece]:
        """The member's pieces, or none if the rule or the arrays allow no cutting."""
        member, library = self.members[row], self.library
        if self._layouts[row].axes or not (self.outline.pointwise or self.is_piece(row)):
            return []
        slots = [member.state[name] for name, x in self.slots.items() if x.scope == "element"]
        arrays = [member.param, self.held[row], *slots]
        if not all(map(library.can_slice, arrays)):
            return []
        pieces = cut(member.param.shape, all(map(library.is_row_major, arrays)), self._piece_size)
        return [fitted for piece in pieces for fitted in self._fitted(piece)]

    def _fitted(self, piece: Piece) -> Iterator[Piece]:
        """The piece in a form that `prepared` takes."""
        return piece.one_box_each()

    def _operands(self, portion: Portion) -> tuple[list[Any], list[Any], dict[str, list[Any]]]:
        """The portion's gradients, its parameters, and its arrays of each slot."""
        rows, piece = portion
        members = [self.members[row] for row in rows]
        grads, params = [self.held[row] for row in rows], [member.param for member in members]
        stored = {
            name: [member.state[name] for member in members]
            for name in self.slots
            if name in members[0].state
        }
        if piece is None:
            return grads, params, stored
        for name, (array,) in stored.items():
            if self.slots[name].scope == "element":
                stored[name] = piece.views(self.library, array)
            elif self.slots[name].scope == "block":
                stored[name] = [array[piece.blocks]]
        return piece.views(self.library, grads[0]), piece.views(self.library, params[0]), stored

    def _update(
        self, portion: Portion, xp: Namespace, numbers: Named, scalars: Named, scale: float
    ) -> None:
        rows, piece = portion
        run, write, _ = self.prepared(portion, xp, numbers, scalars, scale)
        if deferred := self._deferred(rows[0]):
            xp = Pass(xp, deferred, self._numbers(rows[0], xp)).xp
        increment, changed = run(xp)
        if piece and not piece.is_last:  # The other pieces still need the old scalars.
            write(increment, {name: new for name, new in changed.items() if name not in scalars})
            return
        for column, name in enumerate(self.bound.shared, 1 + len(self.bound.shared)):
            self.set_sums(rows, column, changed.pop(name, -np.inf))
        for name in self._counters[1:]:  # The first counts updates. Another may seldom change.
            new, old = changed.get(name), scalars[name]
            if is_number(new) and is_number(old) and new == old:
                del changed[name]
        write(increment, changed)

    def prepared(
        self, portion: Portion, xp: Namespace, numbers: Named, scalars: Named, scale: float
    ) -> Job:
        """Make the portion one operand."""
        library, rows = self.library, portion.rows
        whole = not self.outline.pointwise
        pack = library.pack_one if whole and len(rows) == 1 else library.pack
        grads, params, stored = self._operands(portion)
        state = {name: pack(arrays) for name, arrays in stored.items() if name not in scalars}
        grad, param = pack(grads), pack(params)
        layout = self._layouts[rows[0]]
        numbers = {**numbers, "stack": layout.stack} if layout.stack else numbers

        turned = [name for name in state if layout.axes and self.slots[name].scope == "element"]

        def on_one(xp: Namespace, grad: Array, param: Array, state: dict[str, Array]) -> Update:
            if self.grad_dtype != working_dtype(self.dtype):
                grad = xp.astype(grad, working_dtype(self.dtype))
            held, codes = state, None
            if self.bound.coded(self.dtype):
                codes = MatrixCodes(library, xp, self.bound, param, state)
                state = state | codes.decoded()
            if layout.axes:
                grad, param = layout.to_canonical(xp, grad), layout.to_canonical(xp, param)
                state = state | {name: layout.to_canonical(xp, state[name]) for name in turned}
            increment, changed = self.bound.apply(
                xp, self.dtype, grad, param, {**state, **scalars}, numbers, scale
            )
            if _is_complex(increment) or any(map(_is_complex, changed.values())):
                raise FloatingPointError("A negative number was raised to a fractional power.")
            for name in scalars:
                if not _is_single(changed.get(name, 0.0)):
                    raise ContractError(f"The scalar slot {name!r} was given an array.")
            for name in [name for name, old in state.items() if changed.get(name) is old]:
                del changed[name]
            if layout.axes:
                increment = _to_stored(xp, layout, increment)
                changed |= {k: _to_stored(xp, layout, changed[k]) for k in turned if k in changed}
            if codes:
                changed |= codes.encoded(changed, changed[self.bound.counter])
            return self.gated((increment, changed), {**held, **scalars})

        def run(xp: Namespace) -> Update:
            function = partial(on_one, xp)
            stacked = whole and len(rows) > 1
            increment, changed = (library.for_packs(function) if stacked else function)(
                grad, param, state
            )
            # A rule may return one of its inputs, which the writes are about to change.
            inputs = {id(operand) for operand in (param, *state.values())}
            return increment, {
                k: new * 1 if id(new) in inputs else new for k, new in changed.items()
            }

        def write(increment: Array, changed: Named) -> None:
            library.write(params, increment, [(stored[name], new) for name, new in changed.items()])

        return Job(run, write, library.sums)


def seen_layout(bound: BoundRule, layout: ParameterInfo | None) -> ParameterInfo:
    """How a rule sees a parameter that is laid out like this."""
    if layout is None or bound.rule.elementwise:
        return _AS_STORED
    turns = not (bound.rule.norms_only or bound.rule.keeps_layout)
    return replace(_AS_STORED, axes=layout.axes if turns else None, stack=layout.stack)


def _to_stored(xp: Namespace, layout: ParameterInfo, x: Array) -> Array:
    return layout.to_stored(xp, x) if getattr(x, "ndim", 0) else x


def _is_single(x: Array) -> bool:
    return is_number(x) or getattr(x, "shape", None) == ()


def _is_complex(x: Array) -> bool:
    dtype = getattr(x, "dtype", None)
    if dtype is None:
        return isinstance(x, complex)
    return bool(dtype.kind == "c" if isinstance(dtype, np.dtype) else dtype.is_complex)
