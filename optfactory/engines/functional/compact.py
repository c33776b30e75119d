"""The codes for the traced engine, on the state of one parameter or of one pack of them."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from optfactory.core.bound_rule import BLOCK, BoundRule, range_names, working_dtype
from optfactory.core.variance import MEAN, SQUARE, to_mean_square, to_variance
from optfactory.engines.codes import codes
from optfactory.engines.codes.arrays import array_bits, row_lengths
from optfactory.engines.functional.operands import (
    NUMPY,
    ArrayFunctions,
    Operand,
    Pick,
    Trace,
    dtype_name,
)
from optfactory.rules import Array

_PERIOD = 4181
"""float32 blurs the dither at large counts. After a Fibonacci number of steps it nearly repeats."""


def stored_as(code: str, name: str, value: float) -> dict[str, tuple[str, float]]:
    """The dtype and filling of each array that holds a slot whose values all equal this one."""
    if code == "bfloat16":
        return {name: (code, value)}
    level, (top, bottom) = float(np.float32(abs(value)).view("int32")), range_names(name)
    return {
        name: (code, 0 if not value else -1 if value < 0 else -127),
        top: ("float32", math.copysign(level, value)),
        bottom: ("float32", level),
    }


class Coder:
    """Converts slots, by name, between the arrays that are stored and operands of floats.

    `shapes` are those of the parameters in the arrays. Several lie in rows of one block each.
    Beside the usual functions, this needs `amax`, and `view` for the same bits as another dtype.
    """

    def __init__(
        self,
        functions: ArrayFunctions,
        trace: Trace,
        bound: BoundRule,
        dtype: str,
        shapes: Sequence[tuple[int, ...]],
        pick: Pick = lambda number: number,
    ) -> None:
        self._functions, self._trace, self._xp, self._pick = functions, trace, trace.xp, pick
        self._codes, self._work = bound.compact_slots(dtype), working_dtype(dtype)
        self._centered = bound.stores_variance
        self._sizes = [math.prod(shape) for shape in shapes]
        self._rows = sum(-(-size // BLOCK) for size in self._sizes)
        self._shape = shapes[0] if len(shapes) == 1 else (self._rows, BLOCK)
        xp = trace.xp
        self._bits = array_bits(
            xp,
            self._work,
            self._constant(np.arange(BLOCK)),
            partial(trace.call, "view"),
            lambda sizes, signs: xp.where(signs < 0, -xp.abs(sizes), xp.abs(sizes)),
            partial(trace.call, partial(functions.amax, axis=1, keepdims=True)),
        )

    def decoded(self, stored: Mapping[str, Array]) -> dict[str, Operand]:
        """The compact slots' values."""
        values = {name: self._tensor(stored[name]) for name in self._codes}
        for name in (name for name, code in self._codes.items() if code == "int8"):
            top, bottom = [
                self._xp.reshape(self._tensor(stored[key]), (self._rows, 1))
                for key in range_names(name)
            ]
            rows = self._in_rows(values[name])
            rows = codes.from_int8(
                self._xp, self._bits, rows, top, bottom, self._codes[name].variance
            )
            values[name] = self._shaped(rows)
        if self._centered:
            # Only float64 keeps every bit of a small variance, as a snapshot of int8 codes must.
            exact = self._functions is NUMPY and self._codes[SQUARE] == "int8"
            pair = [
                self._tensor(values[k].array, "float64" if exact else None) for k in (SQUARE, MEAN)
            ]
            values[SQUARE] = to_mean_square(self._xp, *pair)
        return values

    def encoded(
        self, values: Mapping[str, Array], stored: Mapping[str, Array], t: Array = None
    ) -> dict[str, Operand]:
        """What replaces `stored` at update `t`. With no `t`, decoded values are kept exactly."""
        xp = self._xp
        new: dict[str, Array] = {}

        def chance(lane: Array) -> Array:
            return 0.5 if t is None else codes.dither(xp, lane, t - xp.floor(t / _PERIOD) * _PERIOD)

        if self._centered:
            dtype = "float64" if t is None else self._work
            pair = [
                self._tensor(self._trace.array(values[k], dtype), dtype) for k in (SQUARE, MEAN)
            ]
            values = {**values, SQUARE: to_variance(xp, *pair)}
        for name in (name for name in self._codes if name in values):
            x = self._tensor(self._trace.array(values[name], self._work))
            if x.shape != self._shape:
                x = x + 0.0 * self._lanes()
            encode = partial(codes.encode, xp, self._bits, self._codes[name], name)
            if self._codes[name] == "bfloat16":
                new |= encode(x, chance(self._lanes()), None)
                continue
            top, bottom = range_names(name)
            last = xp.reshape(self._tensor(stored[top]), (self._rows, 1)) * (t is not None)
            rows, *ranges = encode(self._in_rows(x), chance(self._bits.lane), last, True).values()
            # This always holds. It gives the new codes the sharding of the old ones.
            new[name] = xp.where(self._tensor(stored[name]) < 128, self._shaped(rows), 0.0)
            for key, levels in zip((top, bottom), ranges, strict=True):
                new[key] = xp.reshape(levels, tuple(stored[key].shape))
        return {key: xp.astype(x, dtype_name(stored[key])) for key, x in new.items()}

    def _tensor(self, array: Array, dtype: str | None = None) -> Operand:
        number = self._trace.number(array, dtype or self._work)
        return Operand(self._trace, number.array, self._pick)

    def _constant(self, values: Array) -> Operand:
        return self._tensor(self._functions.asarray(values, self._work))

    def _lanes(self) -> Array:
        """Each value's position in its block, with no reshaping, which would gather shards."""
        total, stride = self._constant(np.zeros(())), 1
        for depth, n in enumerate(reversed(self._shape)):
            total += self._constant((np.arange(n) * stride % BLOCK).reshape(n, *[1] * depth))
            stride = stride * n % BLOCK
        return total - self._xp.floor(total / BLOCK) * BLOCK

    def _in_rows(self, x: Operand) -> Array:
        """One block a row. Zeros fill the rest, and so take no part in any range."""
        if len(self._sizes) > 1:
            return self._xp.where(
                self._bits.lane < self._constant(row_lengths(self._sizes)), x, 0.0
            )
        flat = self._xp.reshape(x, (self._sizes[0],))
        if gap := -self._sizes[0] % BLOCK:
            zeros = self._constant(np.zeros(gap)).array
            flat = self._tensor(self._functions.concatenate([flat.array, zeros]))
        return self._xp.reshape(flat, (self._rows, BLOCK))

    def _shaped(self, rows: Operand) -> Array:
        rows = self._tensor(self._functions.computed_once(rows.array))
        if len(self._sizes) == 1 and self._sizes[0] % BLOCK:
            flat = self._xp.reshape(rows, (self._rows * BLOCK,))
            rows = self._tensor(flat.array[: self._sizes[0]])
        return self._xp.reshape(rows, self._shape)
