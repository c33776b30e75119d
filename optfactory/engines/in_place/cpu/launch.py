"""Call a kernel on a part's tables, with as many threads as the work is worth."""

import ctypes
from typing import Any

import numpy as np
from numba import int64
from numpy.typing import NDArray

from optfactory.engines.in_place.cpu import pool
from optfactory.engines.in_place.cpu.compiling import c_address, compiled
from optfactory.engines.in_place.cpu.source import FRAME
from optfactory.engines.in_place.table import FusedPart

VALUES_PER_SHARE = 2**14
"""A thread claims chunks that cost about this much at once, since a claim is slow."""

VALUES_PER_CHUNK = 2**8
"""What it costs to start a chunk, in values."""

VALUES_PER_THREAD = 2**15
"""Below this, another of the framework's threads, which is awake, costs more than it saves."""

VALUES_PER_SLEEPER = 2**17
"""The same for a thread of our own pool, which must be woken."""

_SHARE_COUNT = list(FRAME).index("share_count")
_ARGUMENTS = int64, int64, int64
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def native(source: str) -> Any:
    """Compile a kernel to a C function, which threads without an interpreter can call.

    Python calls it sooner through `direct`.
    """
    kernel: Any = _Kernel(c_address(source, _ARGUMENTS))
    kernel.direct = compiled(source, _ARGUMENTS).entry_point
    return kernel


class KernelTables(FusedPart):
    """What a CPU kernel also reads: `numbers` by group, and `scales` and float `modes` by row.

    Under adaptive clipping, `units` has by row a unit's length, and the first's row in `by_unit`.
    """

    units: NDArray[np.int64] = np.zeros((0, 2), np.int64)
    by_unit: NDArray[np.float64] = np.zeros((0, 2))

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.numbers = np.zeros((self.members[-1].group + 1, len(self.bound.numbers)))
        self.scales, self.modes = np.ones(len(self.members)), np.zeros(len(self.members), np.int64)


class Launch:
    """A kernel, tied to arrays whose contents may change between calls.

    A reading pass fills `partials`, which has a row of this `width` for each chunk. That of the
    gradients' `p`-norm never flushes denormals. Any other does where the part's `modes` say so.
    """

    def __init__(
        self,
        kernel: Any,
        part: KernelTables,
        width: int = 0,
        p: float = 0.0,
        chunks: NDArray[np.int64] | None = None,
    ) -> None:
        chunks = part.chunks if chunks is None else chunks
        self._kernel, self._reads = kernel, width > 0
        self.partials = np.zeros((len(chunks), width))
        self._library = part.library
        costs = (chunks[:, 2] - chunks[:, 1] + VALUES_PER_CHUNK).cumsum()
        self._cost = int(costs[-1])
        share_of = costs // VALUES_PER_SHARE
        borders = (share_of[1:] != share_of[:-1]).nonzero()[0] + 1
        shares = np.array([0, *borders.tolist(), len(costs)], np.int64)
        self._shares = len(shares) - 1
        self._tickets = np.zeros(len(part.rows) + self._shares, np.int64)
        self._arrays = {
            "rows": part.rows,
            "all_numbers": part.numbers,
            "all_sums": part.sums,
            "scales": part.scales,
            "partials": self.partials,
            "order": np.array([p]),
            "chunks": chunks,
            "units": part.units,
            "by_unit": part.by_unit,
            "grads": part.grads,
            "tickets": self._tickets,
            "claims": self._tickets[len(part.rows) :],
            "shares": shares,
            "modes": np.zeros_like(part.modes) if p else part.modes,
        }
        words = {name: array.ctypes.data for name, array in self._arrays.items()}
        words |= {"row_bytes": part.rows.strides[0], "sums_bytes": part.sums.strides[0]}
        words |= {"numbers_bytes": part.numbers.strides[0], "share_count": self._shares}
        self._frame = np.array([words[name] for name in FRAME], np.int64)
        self._address = self._frame.ctypes.data

    def limit(self, shares: int, cost: int) -> None:
        """Run only the first shares from here on, which together cost as much as so many values."""
        self._frame[_SHARE_COUNT], self._shares, self._cost = shares, shares, cost

    def __call__(self) -> None:
        self._tickets.fill(0)
        if self._reads:
            self.partials.fill(0.0)
        if self._cost < 2 * VALUES_PER_THREAD:
            self._kernel.direct(0, 1, self._address)
        elif parallel_for := self._library.parallel_for():
            grain = max(self._shares * VALUES_PER_THREAD // self._cost, 1)
            parallel_for(0, self._shares, grain, self._kernel, self._address)
        else:
            threads = max(min(self._library.threads(), self._cost // VALUES_PER_SLEEPER), 1)
            begins = (self._shares * thread // threads for thread in range(threads))
            pool.run(self._kernel.direct, [(begin, 0, self._address) for begin in begins])
