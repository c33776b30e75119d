"""The array engine for compact state."""

from optfactory.core.bound_rule import BLOCK, working_dtype
from optfactory.engines.codes import codes
from optfactory.engines.in_place.array import ArrayPart
from optfactory.engines.in_place.blocks import Blocks
from optfactory.engines.in_place.part import Settings


class CompactArrayPart(ArrayPart):
    """Each batch is joined into one matrix, so the codes cost the same few calls for all of it."""

    def _update(
        self, rows: list[int], settings: Settings, scale: float, counters: dict[str, float]
    ) -> None:
        library, members = self.library, [self.members[row] for row in rows]
        params = [member.param for member in members]
        blocks = Blocks(library, params, working_dtype(self.dtype))
        stored = {name: [member.state[name] for member in members] for name in self.slots}
        state = {
            name: blocks.join(stored[name], 1 if slot.shape else BLOCK)
            for name, slot in self.slots.items()
            if not slot.scalar
        }
        increment, changed = codes.apply(
            self.bound,
            self.xp,
            blocks.bits,
            self.dtype,
            blocks.join([self._grads[row] for row in rows]),
            blocks.join(params),
            state | counters,
            settings.named_numbers(),
            scale,
        )
        uniform = isinstance(increment, int | float)
        pieces = [increment] * len(rows) if uniform else blocks.split(increment, params)
        for param, piece in zip(params, pieces, strict=True):
            library.add_to([param], piece)
        for name, new in changed.items():
            if name in counters:
                library.assign(stored[name], new)
            else:
                blocks.store(new, stored[name])
