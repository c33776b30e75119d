"""Check many arrays' layouts, and read their addresses, in one compiled call.

Asking each array from Python costs more than updating a small one.
"""

from collections.abc import Sequence
from functools import cache
from textwrap import indent
from typing import Any

import numpy as np
from numba import boolean, int64

from optfactory.engines.cpu.compiling import compiled
from optfactory.engines.cpu.source import HEADER
from optfactory.engines.library import Watch

_SOURCE = f"""\
{HEADER}
@njit(cache=True, no_cfunc_wrapper=True)
def kernel(objects, count, given_at, addresses_at, layouts_at, record):
    given, addresses, layouts = int64s(given_at), int64s(addresses_at), int64s(layouts_at)
    used = 0
    for k in range(count):
        fields = list_item(objects, k) + {object.__basicsize__}
{{body}}
    return True
"""


def _checked(line: str) -> str:
    margin, keyword, value = line.partition("same ")
    if not keyword:
        return line
    check = f"""\
value = {value}
if record:
    layouts[used] = value
elif layouts[used] != value:
    return False
used += 1"""
    return indent(check, margin)


@cache
def _kernel(reader: str) -> Any:
    lines = ["same int64s(fields)[-1]", *reader.splitlines()]  # The object's class comes first.
    source = _SOURCE.format(body=indent("\n".join(map(_checked, lines)), " " * 8))
    return compiled(source, (*[int64] * 5, boolean)).entry_point


def watch(reader: str, arrays: Sequence[Any], given: Sequence[int] = ()) -> Watch:
    """As `Library.watch`. The `reader` is statements that set `addresses[k]` for one array.

    They find its object's fields at the address `fields`, and numbers in `given`. A line `same X`
    gives up unless X is as it was. There may be two of those for each axis, and six more.
    """
    kernel, count = _kernel(reader), len(arrays)
    room = sum(7 + 2 * array.ndim for array in arrays)
    memory = np.array(given, np.int64), np.zeros(count, np.int64), np.zeros(room, np.int64)
    given_at, addresses_at, layouts_at = (array.ctypes.data for array in memory)

    def read(now: Sequence[Any], record: bool = False) -> Any:
        now = now if type(now) is list else list(now)
        if len(now) == count and kernel(id(now), count, given_at, addresses_at, layouts_at, record):
            return memory[1]
        return None

    return read if read(arrays, True) is not None else lambda now: None
