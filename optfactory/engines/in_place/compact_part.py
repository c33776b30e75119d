"""The array engine for compact state."""

from optfactory.core.bound_rule import Named
from optfactory.core.slots import BLOCK, working_dtype
from optfactory.engines.codes.coder import Coder
from optfactory.engines.in_place.array import ArrayPart, Job
from optfactory.engines.in_place.blocks import Blocks
from optfactory.rules import Array, Namespace, Update


class CompactArrayPart(ArrayPart):
    """Each batch is joined into one matrix, so the codes cost the same few calls for all of it."""

    def is_piece(self, row: int) -> bool:
        return True

    def prepared(
        self, rows: list[int], xp: Namespace, numbers: Named, scalars: Named, scale: float
    ) -> Job:
        members = [self.members[row] for row in rows]
        params = [member.param for member in members]
        blocks = Blocks(self.library, params, working_dtype(self.dtype))
        state = {
            name: blocks.join(
                [m.state[name] for m in members], 1 if spec.scope == "block" else BLOCK
            )
            for name, spec in self.slots.items()
            if not spec.scalar
        }
        grad, param = blocks.join([self.held[row] for row in rows]), blocks.join(params)
        state |= scalars

        def run(xp: Namespace) -> Update:
            coder = Coder(xp, blocks.bits, self.bound, self.dtype)
            return self.gated(
                coder.apply(xp, self.dtype, grad, param, state, numbers, scale), state
            )

        def write(increment: Array, changed: Named) -> None:
            uniform = not getattr(increment, "ndim", 0)
            pieces = [increment] * len(params) if uniform else blocks.split(increment, params)
            for param, piece in zip(params, pieces, strict=True) if increment is not None else ():
                self.library.add_to([param], piece)
            for name, new in changed.items():
                stored = [member.state[name] for member in members]
                if getattr(new, "ndim", 0):
                    blocks.store(new, stored)
                else:
                    self.library.assign(stored, new)

        return Job(run, write, blocks.sums)
