"""Read arrays' layouts in compiled code.

Uses private interfaces: the offsets in NumPy's C structs, which are checked on first use.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from optfactory.engines.in_place.library import Watch
from optfactory.engines.in_place.watch import works

# NumPy's C interface lays an array out as: data, nd, dimensions, strides, base, descr, flags.
_READER = f"""\
array = int64s(fields)
addresses[k], ndim = array[0], array[1] & 0xFF
same ndim | (array[6] & 0x500)  # writeable, aligned
same int64s(array[5] + {object.__basicsize__})[1] & 0xFFFFFF  # kind, type, byte order
for axis in range(ndim):
    same int64s(array[2])[axis]
    same int64s(array[3])[axis]
"""


@cache
def compiled_watch() -> Callable[[Sequence[Any]], Watch] | None:
    """A `Library.watch`. None if Numba cannot run, or NumPy is laid out otherwise."""
    first, second, locked = np.zeros((3, 2, 2), np.float32)
    locked.flags.writeable = False
    # The reader follows pointers, so it must not run unless they are where it looks.
    words = (ctypes.c_uint64 * 6).from_address(id(first) + object.__basicsize__)
    if (words[0], words[1] & 0xFF, words[5]) != (first.ctypes.data, 2, id(first.dtype)):
        return None
    changed = [second[:1], second.T, second.view("i4"), second.view(">f4"), locked]
    try:
        from optfactory.engines.in_place.cpu.watching import CompiledWatch

        make = partial(CompiledWatch, _READER)
        return make if works(make([first]), second, second.ctypes.data, changed) else None
    except Exception:  # Numba can fail in many ways.
        return None
