"""The codes on a framework's arrays, which are first copied into rows of one block each."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from optfactory.core.slots import BLOCK
from optfactory.engines.codes.arrays import array_bits, row_lengths
from optfactory.engines.codes.codes import Bits
from optfactory.engines.in_place.library import Library
from optfactory.rules import Array


class Blocks:
    """Arrays of these parameters' shapes, joined as one matrix. Each starts on a new row."""

    def __init__(self, library: Library, params: Sequence[Array], dtype: str) -> None:
        self._library, self._like, self._dtype = library, params[0], dtype
        self._sizes = [math.prod(param.shape) for param in params]
        *self._firsts, self._rows = accumulate((-(-n // BLOCK) for n in self._sizes), initial=0)
        self.bits = self._bits()

    def _bits(self) -> Bits:
        library, dtype = self._library, self._dtype

        def on_device(values: Array) -> Array:
            return library.conform(library.from_numpy(values, self._like), self._like, dtype, False)

        lane = on_device(np.arange(BLOCK, dtype="float32"))
        inside = lane < on_device(row_lengths(self._sizes))
        return array_bits(
            library.xp,
            dtype,
            lane + library.full(self._like, (self._rows, 1), dtype, 0.0),
            library.reinterpret,
            library.copysign,
            lambda x: library.row_max(library.xp.where(inside, x, -math.inf)),
        )

    def sums(self, joined: Array) -> Array:
        """The sum of each array's share of a matrix."""
        flat = joined.reshape(-1)
        spans = zip(self._firsts, self._sizes, strict=True)
        return self._library.sums(self._library.pack([flat[i * BLOCK :][:n] for i, n in spans]))

    def join(self, arrays: Sequence[Array], width: int = BLOCK) -> Array:
        """The values in the working dtype. `width` is 1 for arrays with one value a block."""
        library = self._library
        flat = library.full(self._like, (self._rows * width,), self._dtype, 0.0)
        for first, array in zip(self._firsts, arrays, strict=True):
            array = array.reshape(-1)  # First, since NumPy 1 would shift a scalar in int64.
            if library.dtype(array) == "int16":
                array = library.reinterpret(library.xp.astype(array, "int32") << 16, "float32")
            flat[first * width : first * width + len(array)] = array
        return flat.reshape(self._rows, width)

    def split(self, joined: Array, arrays: Sequence[Array]) -> list[Array]:
        """Views of a matrix, one with the shape of each array."""
        flat, width = joined.reshape(-1), joined.shape[1]
        return [
            flat[first * width : first * width + math.prod(array.shape)].reshape(array.shape)
            for first, array in zip(self._firsts, arrays, strict=True)
        ]

    def store(self, joined: Array, arrays: Sequence[Array]) -> None:
        """Copy a matrix into the arrays, whose dtype can hold its values exactly."""
        library = self._library
        if library.dtype(arrays[0]) == "int16":
            joined = library.reinterpret(library.xp.astype(joined, "float32"), "int32") >> 16
        for array, values in zip(arrays, self.split(joined, arrays), strict=True):
            library.assign([array], values)
