"""Check many arrays' layouts, and read their addresses, in one compiled call.

Asking each array from Python costs more than updating a small one.

Uses private interfaces: CPython's object header. Each library checks its reader on first use.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from textwrap import indent
from typing import Any

import numpy as np
from numba import boolean, int64

from optfactory.engines.in_place.cpu.compiling import compiled
from optfactory.engines.in_place.cpu.source import HEADER
from optfactory.engines.in_place.library import Watch
from optfactory.engines.in_place.table import ABSENT
from optfactory.errors import EngineError

_SOURCE = f"""\
{HEADER}
@njit(no_cfunc_wrapper=True)
def kernel(objects, first, stop, frame, skipped, record):
    words = int64s(frame)
    count = words[0]
    addresses, itemsizes = int64s(frame + 8), int64s(frame + 8 + 8 * count)
    starts, given = int64s(frame + 8 + 16 * count), int64s(frame + 8 + 24 * count)
    for k in range(first, stop):
        item, used = list_item(objects, k), starts[k]
        if item == skipped:
            addresses[k] = {ABSENT}
            continue
        fields = item + {object.__basicsize__}
{{body}}
    return stop
"""


def _checked(line: str) -> str:
    margin, keyword, value = line.partition("same ")
    if not keyword:
        return line
    check = f"""\
value = {value}
if record:
    words[used] = value
elif words[used] != value:
    return k
used += 1"""
    return indent(check, margin)


@cache
def _kernel(reader: str) -> Any:
    lines = ["same int64s(fields)[-1]", *reader.splitlines()]  # The object's class comes first.
    source = _SOURCE.format(body=indent("\n".join(map(_checked, lines)), " " * 8))
    return compiled(source, (*[int64] * 5, boolean)).entry_point


class CompiledWatch(Watch):
    """The `reader` is statements that set `addresses[k]` for one array, or else `return k`.

    They find its object's fields at the address `fields`, numbers in `given`, and `itemsizes[k]`.
    A line `same X` gives up unless X is as it was. There may be two of those for each axis, and six
    more.
    """

    def __init__(self, reader: str, arrays: Sequence[Any], given: Sequence[int] = ()) -> None:
        count = self._count = len(arrays)
        self._kernel = _kernel(reader)
        # The kernel's words: the count; addresses, item sizes and where layouts start; `given`; and
        # the layouts.
        head = 1 + 3 * count + len(given)
        *starts, end = accumulate([7 + 2 * array.ndim for array in arrays], initial=head)
        words = np.zeros(end, np.int64)
        words[0], words[1 + count : head] = count, [*[x.itemsize for x in arrays], *starts, *given]
        self.addresses, self._itemsizes = words[1 : 1 + count], words[1 + count : 1 + 2 * count]
        self._layouts, self._frame = words[head:], words.ctypes.data
        self._record(list(arrays), 0, self._count)

    def __call__(self, now: Sequence[Any]) -> Any:
        now, count = now if type(now) is list else list(now), self._count
        if len(now) == count and self._kernel(id(now), 0, count, self._frame, 0, False) == count:
            return self.addresses
        return None

    def next_changed(self, now: list[Any], first: int) -> int:
        return int(self._kernel(id(now), first, self._count, self._frame, id(None), False))

    def remember(self, now: list[Any], index: int) -> None:
        self._itemsizes[index] = now[index].itemsize
        self._record(now, index, index + 1)

    def forget(self) -> None:
        self._layouts.fill(0)

    def _record(self, now: list[Any], first: int, stop: int) -> None:
        if self._kernel(id(now), first, stop, self._frame, 0, True) != stop:
            self.forget()
            raise EngineError("an array's address cannot be read")
