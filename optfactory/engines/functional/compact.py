"""The codes for the functional executor, on the state of one pack of parameters."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from optfactory.core.bound_rule import BoundRule, Named
from optfactory.core.slots import BLOCK, is_range, range_names, working_dtype
from optfactory.core.variance import SQUARE
from optfactory.engines.codes.arrays import array_bits, row_lengths
from optfactory.engines.codes.coder import Coder
from optfactory.engines.functional.functions import NUMPY, dtype_name
from optfactory.engines.functional.operands import Operand, Pick, Trace
from optfactory.rules import Array

_PERIOD = 4181
"""float32 blurs the dither at large counts. After a Fibonacci number of steps it nearly repeats."""


def int8_filling(name: str, value: float) -> dict[str, float]:
    """What fills each array of an int8 slot whose values all equal this one."""
    level, (top, bottom) = float(np.float32(abs(value)).view("int32")), range_names(name)
    code = 0 if not value else -1 if value < 0 else -127
    return {name: code, top: math.copysign(level, value), bottom: level}


class PackCoder(Coder):
    """Takes the framework's arrays as they are stored, and gives operands.

    `shapes` are those of the pack's parameters. Several lie in rows of one block each. Beside the
    usual functions, this needs `amax`, and `view` for the same bits as another dtype.
    """

    unsteady = True

    def __init__(
        self,
        trace: Trace,
        bound: BoundRule,
        dtype: str,
        shapes: Sequence[tuple[int, ...]],
        pick: Pick = lambda number: number,
    ) -> None:
        self._functions, self._trace, self._pick = trace.functions, trace, pick
        self._work, xp = working_dtype(dtype), trace.xp
        self._sizes = [math.prod(shape) for shape in shapes]
        self._rows = sum(-(-size // BLOCK) for size in self._sizes)
        self._shape = shapes[0] if len(shapes) == 1 else (self._rows, BLOCK)
        bits = array_bits(
            xp,
            self._work,
            self._constant(np.arange(BLOCK)),
            partial(trace.call, "view"),
            lambda sizes, signs: xp.where(signs < 0, -xp.abs(sizes), xp.abs(sizes)),
            partial(trace.call, partial(trace.functions.amax, axis=1, keepdims=True)),
        )
        super().__init__(xp, bits, bound, dtype)

    def decoded(self, stored: Named) -> dict[str, Array]:
        return super().decoded(self._operands(stored))

    def encoded(self, values: Named, stored: Named, t: Array) -> dict[str, Array]:
        xp, old = self.xp, self._operands(stored)
        if t is None:  # Only float64 keeps every bit of a small variance.
            values = {name: self._tensor(x, "float64") for name, x in values.items()}
        new = super().encoded(values, old, t if t is None else t - xp.floor(t / _PERIOD) * _PERIOD)
        for key, x in new.items():
            if is_range(key):
                new[key] = xp.reshape(x, tuple(stored[key].shape))
            elif self.specs[key].dtype == "int8":
                # This always holds. It gives the new codes the sharding of the old ones.
                new[key] = xp.where(old[key] < 128, self.shaped(x), 0.0)
        return {key: xp.astype(x, dtype_name(stored[key])) for key, x in new.items()}

    def spread(self, x: Array) -> Array:
        x = self._tensor(self._trace.array(x, self._work))
        return x if x.shape == self._shape else x + 0.0 * self.lanes()

    def exact(self, x: Array) -> Array:
        """A snapshot of int8 codes must keep every bit of a small variance."""
        on_host = self._functions is NUMPY and self.specs[SQUARE].dtype == "int8"
        return self._tensor(x.array, "float64" if on_host else None)

    def _operands(self, stored: Named) -> dict[str, Operand]:
        """The compact slots and their ranges, which become columns."""
        own = {k: self._tensor(x) for k, x in stored.items() if k in self.specs or is_range(k)}
        return {
            k: self.xp.reshape(x, (self._rows, 1)) if is_range(k) else x for k, x in own.items()
        }

    def _tensor(self, array: Array, dtype: str | None = None) -> Operand:
        number = self._trace.number(array, dtype or self._work)
        return Operand(self._trace, number.array, self._pick)

    def _constant(self, values: Array) -> Operand:
        return self._tensor(self._functions.asarray(values, self._work))

    def lanes(self) -> Array:
        """Each value's position in its block, with no reshaping, which would gather shards."""
        total, stride = self._constant(np.zeros(())), 1
        for depth, n in enumerate(reversed(self._shape)):
            total += self._constant((np.arange(n) * stride % BLOCK).reshape(n, *[1] * depth))
            stride = stride * n % BLOCK
        return total - self.xp.floor(total / BLOCK) * BLOCK

    def in_rows(self, x: Operand) -> Array:
        """One block a row. Zeros fill the rest, and so take no part in any range."""
        if len(self._sizes) > 1:
            return self.xp.where(self.bits.lane < self._constant(row_lengths(self._sizes)), x, 0.0)
        flat = self.xp.reshape(x, (self._sizes[0],))
        if gap := -self._sizes[0] % BLOCK:
            zeros = self._constant(np.zeros(gap)).array
            flat = self._tensor(self._functions.concatenate([flat.array, zeros]))
        return self.xp.reshape(flat, (self._rows, BLOCK))

    def shaped(self, rows: Operand) -> Array:
        rows = self._tensor(self._functions.computed_once(rows.array))
        if len(self._sizes) == 1 and self._sizes[0] % BLOCK:
            flat = self.xp.reshape(rows, (self._rows * BLOCK,))
            rows = self._tensor(flat.array[: self._sizes[0]])
        return self.xp.reshape(rows, self._shape)
