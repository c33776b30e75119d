"""The array engine for compact state, and for weights that are rounded at random."""

from collections.abc import Iterator

from optfactory.core.bound_rule import Named
from optfactory.core.slots import BLOCK, COMPENSATION, working_dtype
from optfactory.engines.codes.coder import Coder
from optfactory.engines.in_place.array import ArrayPart, Job, Portion
from optfactory.engines.in_place.blocks import Blocks
from optfactory.engines.in_place.pieces import Piece
from optfactory.rules import Array, Namespace, Update


class CompactArrayPart(ArrayPart):
    """Each batch is joined into one matrix, so the codes cost the same few calls for all of it."""

    def is_piece(self, row: int) -> bool:
        return True

    def _temporaries(self) -> int:
        """Each operand is copied, and int8 takes several more arrays to encode."""
        dtypes = [spec.dtype for spec in self.slots.values() if spec.scope == "element"]
        for_int8 = 6 + dtypes.count("int8") if "int8" in dtypes else 0
        return super()._temporaries() + 3 + len(dtypes) + for_int8

    def _fitted(self, piece: Piece) -> Iterator[Piece]:
        yield piece

    def prepared(
        self, portion: Portion, xp: Namespace, numbers: Named, scalars: Named, scale: float
    ) -> Job:
        library = self.library
        grads, params, stored = self._operands(portion)
        blocks = Blocks(library, params, working_dtype(self.dtype), portion.piece is not None)
        state = {
            name: blocks.join(
                stored[name], 1 if spec.scope == "block" else BLOCK, name == COMPENSATION
            )
            for name, spec in self.slots.items()
            if not spec.scalar
        }
        grad, param = blocks.join(grads), blocks.join(params)
        state |= scalars

        def run(xp: Namespace) -> Update:
            first = portion.piece.blocks.start if portion.piece else 0
            xp = xp.with_functions(positions=lambda _: blocks.positions(first))
            apply = self.bound.apply
            if self.bound.coded(self.dtype):
                apply = Coder(xp, blocks.bits, self.bound, self.dtype).apply  # type: ignore[assignment]
            return self.gated(apply(xp, self.dtype, grad, param, state, numbers, scale), state)

        def write(increment: Array, changed: Named) -> None:
            if getattr(increment, "ndim", 0):
                library.add_each(params, blocks.split(increment, params))
            elif increment is not None:
                for param in params:
                    library.add_to([param], increment)
            for name, new in changed.items():
                if getattr(new, "ndim", 0):
                    blocks.store(new, stored[name], name == COMPENSATION)
                else:
                    library.assign(stored[name], new)

        return Job(run, write, blocks.sums)
