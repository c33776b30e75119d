"""Read many NumPy arrays' addresses and layouts in one compiled call.

Asking each array from Python costs more than updating a small one. The fields read here are
those of NumPy's C interface, which every compiled extension relies on in the same way.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import int64

from optfactory.engines.cpu.compiling import compiled
from optfactory.engines.library import Watch

_SOURCE = f"""\
from numba import njit
from optfactory.engines.cpu.primitives import accessors

load, _, _ = accessors("int64")
HEAD = {object.__basicsize__}

@njit(cache=True, no_cfunc_wrapper=True)
def kernel(objects, ndarray, addresses, layouts):
    used = 0
    for k in range(objects.shape[0]):
        if load(objects[k] + HEAD, -1) != ndarray:
            return -1
        fields = objects[k] + HEAD  # data, nd, dimensions, strides, base, descr, flags
        addresses[k] = load(fields, 0)
        ndim = load(fields, 1) & 0xFF
        if used + 2 + 2 * ndim > layouts.shape[0]:
            return -1
        layouts[used] = load(load(fields, 5) + HEAD, 1) & 0xFFFFFF  # kind, type, byte order
        layouts[used + 1] = (load(fields, 6) & 0x500) | ndim  # writeable, aligned
        for axis in range(ndim):
            layouts[used + 2 + 2 * axis] = load(load(fields, 2), axis)
            layouts[used + 3 + 2 * axis] = load(load(fields, 3), axis)
        used += 2 + 2 * ndim
    return used
"""


@cache
def _kernel() -> Any:
    return compiled(_SOURCE, (int64[::1], int64, int64[::1], int64[::1]))


def watch(arrays: Sequence[Any]) -> Watch:
    """As `Library.watch`."""
    kernel, count = _kernel(), len(arrays)
    addresses = np.empty(count, np.int64)
    layouts = np.empty(sum(2 + 2 * array.ndim for array in arrays), np.int64)

    def read(now: Sequence[Any]) -> bytes | None:
        objects = np.fromiter(map(id, now), np.int64, count)
        filled = kernel(objects, id(np.ndarray), addresses, layouts) == len(layouts)
        return layouts.tobytes() if filled else None

    remembered = read(arrays)
    return lambda now: addresses.tolist() if read(now) == remembered else None
