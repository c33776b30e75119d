"""One call's flat state, read and replaced as operands."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from optfactory.core.step import both
from optfactory.engines.functional.functions import Offset
from optfactory.engines.functional.layout import Pack, StateLayout
from optfactory.engines.functional.operands import Operand, Pick, Trace
from optfactory.rules import Array


class StateArrays:
    """`state` starts as the old state, and ends as the new."""

    def __init__(self, layout: StateLayout, state: Mapping[str, Array]) -> None:
        self.layout, self.functions, self.state = layout, layout.functions, dict(state)
        self.trace = Trace(layout.functions, layout.wide)
        self.xp = self.trace.xp
        self.progress = {name: self.trace.number(state[name]) for name in layout.progress}

    @cached_property
    def offset(self) -> Offset:
        packs = [pack for bucket in self.layout.buckets for pack in bucket.packs]
        shapes = [shape for pack in packs for shape in pack.shapes]
        if len(shapes) - len(set(shapes)) < 2:  # Only tensors of one shape can share a kernel.
            return int
        starts = sorted({start for pack in packs for start in pack.starts})
        offset = self.functions.offsets(starts, self.progress["updates"].array)
        # All are traced now, since one that a side of a `cond` traced could not be used outside.
        return {start: offset(start) for start in starts}.__getitem__

    @cached_property
    def variables(self) -> dict[float, Array]:
        """What stands for each of the layout's `varied` numbers."""
        values, counter = self.layout.varied, self.progress["updates"].array
        found = self.functions.variables(values, self.trace.wide, counter) if values else ()
        return dict(zip(values, map(self.trace.number, found), strict=True))

    def pick(self, pack: Pack) -> Pick:
        return partial(pack.pick, self.functions, self.offset)

    def operand(self, pack: Pack | None, array: Array) -> Operand:
        return Operand(self.trace, array, self.pick(pack) if pack else None)

    def tensor(self, pack: Pack, arrays: Sequence[Array | None], dtype: str) -> Operand:
        """A pack's share of these arrays as one operand, with zeros for those that are missing."""
        parts = [
            self.functions.asarray(np.zeros(shape), dtype)
            if arrays[position] is None
            else self.trace.number(arrays[position], dtype).array
            for position, shape in zip(pack.positions, pack.shapes, strict=True)
        ]
        return self.operand(pack, pack.join(self.functions, parts))

    def spread(self, pack: Pack, value: Array, like: Operand) -> Array:
        """A result as a tensor like this one. A rule may return a number for all its values."""
        if is_tensor(value) and value.shape == like.shape:
            return value
        zeros = self.functions.zeros_like(self.trace.array(like, self.trace.working))
        return value - self.operand(pack, zeros)

    def summed(self, pack: Pack, x: Array, counts: Array) -> Array:
        """Sum a tensor, or one number for each parameter, over those for which `counts` holds."""
        xp, trace = self.xp, self.trace

        def constant(values: Array, dtype: str = trace.working) -> Operand:
            return self.operand(pack, self.functions.asarray(values, dtype))

        if not pack.packed:
            total = xp.where(counts, self.operand(pack, trace.own(xp.sum(x))), 0.0)
        else:
            inside = constant(np.arange(pack.shape[1])) < constant(pack.row_lengths())
            inside = inside if is_tensor(x) else constant(pack.first_rows(), "bool")
            total = xp.sum(xp.where(both(inside, counts), x, 0.0))
        return trace.number(total.array, trace.wide)

    def read(self, pack: Pack | None, key: str) -> Operand:
        return self.operand(pack, self.state[key])

    def store(self, new: Mapping[str, Array], when: Array = True, pack: Pack | None = None) -> None:
        """Replace arrays of the state, where the condition holds."""
        for key, value in new.items():
            spec = self.layout.specs[key]
            array = self.trace.array(self.xp.where(when, value, self.read(pack, key)), spec.dtype)
            if tuple(array.shape) != spec.shape:
                array = array + self.functions.zeros_like(self.state[key])
            self.state[key] = array


def is_tensor(x: Array) -> bool:
    return isinstance(x, Operand) and x.pick is not None
