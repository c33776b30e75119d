"""Cut a large tensor into pieces, so that a rule's temporaries stay small."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from optfactory.core.slots import BLOCK
from optfactory.engines.in_place.library import Library
from optfactory.rules import Array

Box: TypeAlias = tuple[slice, ...]


class Piece(NamedTuple):
    """Some of a tensor's values, which are consecutive in row-major order.

    `boxes` index them in the tensor or, if the piece is `flat`, in its values as a vector.
    `blocks` indexes their int8 ranges.
    """

    boxes: Sequence[Box]
    flat: bool
    blocks: slice
    is_last: bool

    def views(self, library: Library, array: Array) -> list[Array]:
        """The piece's share of an array that has the tensor's shape."""
        array = library.pack_one([array])
        return [(array.reshape(-1) if self.flat else array)[box] for box in self.boxes]

    def one_box_each(self) -> Iterator["Piece"]:
        """The same values, as pieces that keep to no blocks."""
        for count, box in enumerate(self.boxes, 1):
            yield self._replace(boxes=[box], is_last=self.is_last and count == len(self.boxes))


def cut(shape: Sequence[int], flat: bool, limit: int) -> Iterator[Piece]:
    """Pieces of whole blocks, each with at most `limit` values, or else with one block."""
    size, step = math.prod(shape), max(limit // BLOCK, 1) * BLOCK
    for start in range(0, size, step):
        stop = min(start + step, size)
        boxes = list(_boxes([size] if flat else shape, start, stop))
        yield Piece(boxes, flat, slice(start // BLOCK, -(-stop // BLOCK)), stop == size)


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """A range of positions as slices: the end of a row, whole rows, and the start of a row."""
    width = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, width)
        if offset or stop - start < width:
            count = min(width - offset, stop - start)
            for box in _boxes(shape[1:], offset, offset + count):
                yield slice(row, row + 1), *box
        else:
            count = (stop - start) // width * width
            yield (slice(row, row + count // width),)
        start += count
