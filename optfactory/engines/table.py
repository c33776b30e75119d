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
        addresses = np.reshape(self._watch(self.arrays()), (-1, len(self.members)))
        self._addresses = addresses.tobytes()
        sizes = np.array([math.prod(param.shape) for param in self.params], np.int64)
        # An empty tensor still gets a chunk, so that its counters advance.
        counts = np.maximum(-(-sizes // self.chunk_size), 1)
        works = [member.work for member in self.members]
        self.rows = np.ascontiguousarray(np.vstack([addresses[0], works, counts, addresses[1:]]).T)
        self.first_chunks = np.cumsum(counts) - counts
        row = np.repeat(np.arange(len(sizes)), counts)
        start = (np.arange(len(row)) - self.first_chunks[row]) * self.chunk_size
        self.chunks = np.column_stack([row, start, np.minimum(start + self.chunk_size, sizes[row])])
        self.grads = np.full(len(sizes), ABSENT, np.int64)
        self._watch_grads: Watch = lambda grads: None
        self._held: Sequence[Array] = ()
        self._present: list[bool] = []
        self._updated = self.params

    def is_current(self) -> bool:
        addresses = self._watch(self.arrays())
        return addresses is not None and addresses.tobytes() == self._addresses

    def take(self, grads: Sequence[Array | None]) -> None:
        # Gradients laid out like those that passed the full check need no more checking.
        if self._updated is self.params and (addresses := self._watch_grads(grads)) is not None:
            self._held, self.grads[:] = grads, addresses
            return
        present = list(map(is_not, grads, repeat(None)))
        held = list(compress(grads, present))
        addresses = self._watch_grads(held) if present == self._present else None
        if addresses is None:
            held = [
                self.library.gradient(member.name, grad, member.param, self.grad_dtype, True)
                for member, grad in zip(compress(self.members, present), held, strict=True)
            ]
            self._present, self._watch_grads = present, self.library.watch(held)
            self._updated = self.params if all(present) else list(compress(self.params, present))
            addresses = self._watch_grads(held)
        self._held, self.grads[:] = held, ABSENT
        self.grads[present] = addresses

    def release(self) -> None:
        self._held = ()

    def mark_written(self) -> None:
        """Tell the framework which parameters the kernel changed."""
        self.library.written(self._updated)
