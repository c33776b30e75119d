"""What the fused engines share: a table of raw addresses, checked again on every step."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.core.symbols import Symbol
from optfactory.engines.codes.coder import kernel_program
from optfactory.engines.in_place.part import Part
from optfactory.rules import Array

ABSENT = -1
"""In place of the address of a gradient that is None."""

PARAM, GROUP, CHUNKS, FIRST_SLOT = range(4)
"""The columns of `FusedPart.rows`."""

_NUMPY_NAMES = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "pow": "power",
    "neg": "negative",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "and": "logical_and",
    "or": "logical_or",
    "narrow": "asarray",
}


def host_function(op: str) -> Any:
    """NumPy's function for one of a trace's operations."""
    return getattr(np, _NUMPY_NAMES.get(op, op))


def on_host(symbols: Iterable[Symbol], source: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Evaluate symbols with NumPy, in double. `source(op, index)` gives the values that enter."""
    values: dict[str, Any] = {}
    with np.errstate(all="ignore"):
        for symbol in symbols:
            if symbol.operands:
                function = host_function(symbol.op)
                values[symbol.name] = function(*(values[x.name] for x in symbol.operands))
            elif symbol.op == "constant":
                values[symbol.name] = np.float64(symbol.args[0])
            else:
                values[symbol.name] = source(symbol.op, symbol.args[0])
    return values


class FusedPart(Part):
    """Holds `rows`, one per parameter; `chunks`, of (row, start, stop); and `grads`, addresses."""

    chunk_size: int

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.program = kernel_program(self.bound, self.dtype)
        self._watch = self.library.watch(self.arrays())
        # Few and plain NumPy calls, since a part may be made for each parameter that joins late.
        count = len(self.members)
        sizes = np.array(self.sizes, np.int64)
        # An empty tensor still gets a chunk, so that its counters advance.
        counts = np.maximum((sizes - 1) // self.chunk_size + 1, 1)
        slots = len(self._watch.addresses) // count - 1
        self.rows = np.empty((count, FIRST_SLOT + slots), np.int64)
        self.rows[:, GROUP], self.rows[:, CHUNKS] = (
            [member.group for member in self.members],
            counts,
        )
        self.set_addresses(self._watch.addresses)
        self.first_chunks = counts.cumsum() - counts
        row = np.arange(count).repeat(counts)
        start = (np.arange(len(row)) - self.first_chunks[row]) * self.chunk_size
        stop = np.minimum(start + self.chunk_size, sizes[row])
        self.chunks = np.array([row, start, stop]).T.copy()
        self._watch_grads = self.library.watch(self.params)
        self._watch_grads.forget()
        self.grads = self._watch_grads.addresses
        self.grads.fill(ABSENT)
        self._all_present = False

    def set_addresses(self, addresses: NDArray[np.int64]) -> None:
        """Write the addresses of `arrays()` into the rows."""
        self._addresses = addresses.tobytes()
        columns = addresses.reshape(-1, len(self.members))
        self.rows[:, PARAM], self.rows[:, FIRST_SLOT:] = columns[0], columns[1:].T

    def is_current(self) -> bool:
        addresses = self._watch.with_items(self.params, self._holders, self._keys)
        return addresses is not None and addresses.tobytes() == self._addresses

    def bind_grads(self, grads: Sequence[Array | None]) -> None:
        # A gradient laid out like the last that passed the full check needs no more checking.
        watch = self._watch_grads
        self.held, self._all_present = grads, watch(grads) is not None
        if self._all_present:
            return
        held = self.held = list(grads)
        row = -1
        while (row := watch.next_changed(held, row + 1)) < len(held):
            name, param = self.members[row].name, self.params[row]
            held[row] = self.library.gradient(name, held[row], param, self.grad_dtype, True)
            watch.remember(held, row)

    def by_row(self, partials: NDArray[np.float64], p: float | None = None) -> NDArray[np.float64]:
        """Each row's sums, or for an infinite `p` its largest values, from those of its chunks."""
        if len(partials) == len(self.rows):
            return partials
        return (np.maximum if p == math.inf else np.add).reduceat(partials, self.first_chunks)

    def mark_written(self) -> None:
        """Tell the framework which parameters the kernel changed."""
        if self._watch_grads.counts_writes:
            self._watch_grads.count_writes(self.params)
        elif self._all_present:
            self.library.written(self.params)
        else:
            self.library.written([*compress(self.params, (self.grads != ABSENT).tolist())])
