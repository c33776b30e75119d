"""The codes on a framework's arrays, which are first copied into rows of one block each."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

from optfactory.core.slots import BLOCK
from optfactory.engines.codes.arrays import array_bits
from optfactory.engines.codes.codes import Bits
from optfactory.engines.in_place.library import Library
from optfactory.rules import Array


class Blocks:
    """Arrays of these parameters' shapes, joined as one matrix. Each starts on a new row.

    With `as_one`, they are consecutive views of one parameter, and follow each other without gaps.
    Everything is made on the device, in a number of calls that does not grow with theirs.
    """

    def __init__(
        self, library: Library, params: Sequence[Array], dtype: str, as_one: bool = False
    ) -> None:
        self._library, self._like, self._dtype, self._as_one = library, params[0], dtype, as_one
        sizes = [math.prod(param.shape) for param in params]
        self._sizes = [sum(sizes)] if as_one else sizes
        *self._firsts, self._rows = accumulate((-(-n // BLOCK) for n in self._sizes), initial=0)

    @property
    def bits(self) -> Bits:
        """The codes' operations. Their `lane` is a single row."""
        library = self._library
        return array_bits(
            library.xp,
            self._dtype,
            self._lane.reshape(1, BLOCK),
            library.reinterpret,
            library.copysign,
            self._row_max,
        )

    @cached_property
    def _lane(self) -> Array:
        return self._library.arange(self._like, BLOCK, self._dtype)

    @cached_property
    def _inside(self) -> Array:
        """Where the matrix holds a value, and no padding."""
        full_rows = self._library.full(self._like, (self._rows,), self._dtype, BLOCK)
        lengths = []
        for size in self._sizes:
            rows, rest = divmod(size, BLOCK)
            lengths.append(full_rows[:rows])
            if rest:
                lengths.append(self._lane[rest : rest + 1])
        return self._lane < self._library.concatenate(lengths).reshape(self._rows, 1)

    def _row_max(self, matrix: Array) -> Array:
        if sum(self._sizes) < self._rows * BLOCK:
            matrix = self._library.xp.where(self._inside, matrix, -math.inf)
        return self._library.row_max(matrix)

    def sums(self, joined: Array) -> Array:
        """The sum of each array's share of a matrix."""
        flat = joined.reshape(-1)
        spans = zip(self._firsts, self._sizes, strict=True)
        return self._library.sums(self._library.pack([flat[i * BLOCK :][:n] for i, n in spans]))

    def positions(self, first_block: int = 0) -> Array:
        """Each value's index in its parameter, as int32."""
        library, counts = self._library, [-(-size // BLOCK) for size in self._sizes]
        index = library.xp.astype(library.arange(self._like, max(*counts, BLOCK), "int32"), "int32")
        rows = library.concatenate([index[:count] for count in counts]) + first_block
        return rows.reshape(self._rows, 1) * BLOCK + index[:BLOCK]

    def join(self, arrays: Sequence[Array], width: int = BLOCK, integers: bool = False) -> Array:
        """A copy in the working dtype. `width` is 1 for arrays with one value a block.

        int16 holds the bits of bfloat16. Arrays of `integers` keep their dtype.
        """
        library, dtype = self._library, self._library.dtype(arrays[0])
        gaps = [-size % width for size in self._sizes]
        if any(gaps):
            zeros = library.full(self._like, (width,), dtype, 0)
            runs = [arrays] if self._as_one else [[array] for array in arrays]
            arrays = [x for run, gap in zip(runs, gaps, strict=True) for x in (*run, zeros[:gap])]
        flat = library.concatenate(arrays)
        if dtype == "int16" and not integers:
            flat = library.reinterpret(library.xp.astype(flat, "int32") << 16, "float32")
        if library.dtype(flat) != self._dtype and not integers:
            flat = library.xp.astype(flat, self._dtype)
        return flat.reshape(self._rows, width)

    def split(self, joined: Array, arrays: Sequence[Array]) -> list[Array]:
        """Views of a matrix, one with the shape of each array."""
        if joined.shape[0] != self._rows:  # It was made from lanes and numbers alone.
            joined = joined + self._library.full(self._like, (self._rows, 1), self._dtype, -0.0)
        flat, width = joined.reshape(-1), joined.shape[1]
        sizes = [math.prod(array.shape) for array in arrays]
        starts = [0, *accumulate(sizes[:-1])] if self._as_one else [i * width for i in self._firsts]
        return [
            flat[start : start + size].reshape(array.shape)
            for start, size, array in zip(starts, sizes, arrays, strict=True)
        ]

    def store(self, joined: Array, arrays: Sequence[Array], integers: bool = False) -> None:
        """Copy a matrix into the arrays, whose dtype can hold its values exactly."""
        library = self._library
        values = self.split(joined, arrays)
        if library.dtype(arrays[0]) == "int16" and not integers:
            wide = (library.xp.astype(x.reshape(-1), "float32") for x in values)
            halves = (library.reinterpret(x, "int32") >> 16 for x in wide)
            values = [x.reshape(array.shape) for x, array in zip(halves, arrays, strict=True)]
        library.assign_each(arrays, values)
