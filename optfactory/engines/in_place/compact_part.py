"""The array engine for compact state."""

from functools import partial

from optfactory.core.bound_rule import Named
from optfactory.core.slots import BLOCK, working_dtype
from optfactory.engines.codes.coder import Coder
from optfactory.engines.in_place.array import ArrayPart, Job
from optfactory.engines.in_place.blocks import Blocks
from optfactory.rules import Array, Namespace
from optfactory.rules.namespace import is_number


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
        run = partial(
            Coder(xp, blocks.bits, self.bound, self.dtype).apply,
            dtype=self.dtype,
            grad=blocks.join([self.held[row] for row in rows]),
            param=blocks.join(params),
            state={**state, **scalars},
            numbers=numbers,
            scale=scale,
        )

        def write(increment: Array, changed: Named) -> None:
            uniform = is_number(increment)
            pieces = [increment] * len(params) if uniform else blocks.split(increment, params)
            for param, piece in zip(params, pieces, strict=True):
                self.library.add_to([param], piece)
            for name, new in changed.items():
                stored = [member.state[name] for member in members]
                self.library.assign(stored, new) if is_number(new) else blocks.store(new, stored)

        return Job(run, write, blocks.sums)
