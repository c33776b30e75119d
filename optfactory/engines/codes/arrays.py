"""The codes' operations on a framework's matrices, which hold one block in each row."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from optfactory.core.slots import BLOCK
from optfactory.engines.codes.codes import BFLOAT16, BINADE, MAGNITUDE, Bits
from optfactory.rules import Array, Namespace


def array_bits(
    xp: Namespace,
    dtype: str,
    lane: Array,
    reinterpret: Callable[[Array, str], Array],
    copysign: Callable[[Array, Array], Array],
    row_max: Callable[[Array], Array],
) -> Bits:
    """The codes' operations on matrices of this working dtype, with one block a row."""

    def pattern(x: Array) -> Array:
        return reinterpret(xp.astype(x, "float32"), "int32")

    def value(pattern: Array) -> Array:
        return xp.astype(reinterpret(pattern, "float32"), dtype)

    return Bits(
        lane=lane,
        level=lambda x: xp.astype(xp.astype(pattern(x) & MAGNITUDE, "float32"), dtype),
        magnitude=lambda level: value(xp.astype(xp.astype(level, "float32"), "int32")),
        binade=lambda x: value(pattern(x) & BINADE),
        truncated=lambda x: value(pattern(x) & BFLOAT16),
        copysign=copysign,
        code=lambda x, zero: xp.astype(xp.astype(x, "int32"), dtype) + zero,
        larger=xp.maximum,
        smaller=xp.minimum,
        block_max=row_max,
        block_min=lambda x: -row_max(-x),
    )


def row_lengths(sizes: Sequence[int], width: int = BLOCK) -> NDArray[np.float32]:
    """A column of how many values each row holds, where each array starts on a new row."""
    rows = [np.minimum(np.arange(size, 0, -width), width) for size in sizes]
    return np.concatenate(rows).astype("float32")[:, None]
