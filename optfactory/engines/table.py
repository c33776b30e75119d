"""What the fused engines share: a table of raw addresses, checked again on every step."""

import math
from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

import numpy as np

from optfactory.engines.library import Watch
from optfactory.engines.work import Part
from optfactory.rules import Array

ABSENT = -1
"""In place of the address of a gradient that is None."""

PARAM, WORK, CHUNKS, FIRST_SLOT = range(4)
"""The columns of `FusedPart.rows`."""


class FusedPart(Part):
    """Holds `rows`, one per parameter; `chunks`, of (row, start, stop); and `grads`, addresses."""

    chunk_size: int

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._watch = self.library.watch(self.arrays())
        self._addresses = self._watch(self.arrays())
        addresses = np.array(self._addresses, np.int64).reshape(-1, len(self.members))
        sizes = np.array([math.prod(param.shape) for param in self.params], np.int64)
        # An empty tensor still gets a chunk, so that its counters advance.
        counts = np.maximum(-(-sizes // self.chunk_size), 1)
        works = [member.work for member in self.members]
        self.rows = np.ascontiguousarray(np.vstack([addresses[0], works, counts, addresses[1:]]).T)
        self.first_chunks = np.cumsum(counts) - counts
        row = np.repeat(np.arange(len(sizes)), counts)
        start = (np.arange(len(row)) - self.first_chunks[row]) * self.chunk_size
        self.chunks = np.column_stack([row, start, np.minimum(start + self.chunk_size, sizes[row])])
        self.size = int(sizes.sum())
        self.grads = np.full(len(sizes), ABSENT, np.int64)
        self._watch_grads: Watch | None = None
        self._held: Sequence[Array] = ()
        self._present: list[bool] = []

    def is_current(self) -> bool:
        return bool(self._watch(self.arrays()) == self._addresses)

    def take(self, grads: Sequence[Array | None]) -> None:
        present = list(map(is_not, grads, repeat(None)))
        everyone = all(present)
        held = grads if everyone else list(compress(grads, present))
        # Gradients laid out like those that passed the full check need no more checking.
        addresses = (
            self._watch_grads(held) if self._watch_grads and present == self._present else None
        )
        if addresses is None or 0 in addresses:
            held = [
                self.library.gradient(member.name, grad, member.param, self.grad_dtype, True)
                for member, grad in zip(compress(self.members, present), held, strict=True)
            ]
            self._present, self._watch_grads = present, self.library.watch(held)
            addresses = self._watch_grads(held)
        self._held = held
        if everyone:
            self.grads[:] = addresses
        else:
            self.grads[:] = ABSENT
            self.grads[present] = addresses

    def release(self) -> None:
        self._held = ()

    def mark_written(self) -> None:
        """Tell the framework which parameters the kernel changed."""
        self.library.written(list(compress(self.params, self._present)))
