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
from numba import int64

from optfactory.engines.in_place.cpu.compiling import compiled
from optfactory.engines.in_place.cpu.source import HEADER
from optfactory.engines.in_place.library import Watch
from optfactory.engines.in_place.table import ABSENT
from optfactory.errors import EngineError

_CHECK, _SKIP_NONE, _RECORD, _COUNT_WRITES = range(4)

_SOURCE = f"""\
{HEADER}
@njit(no_cfunc_wrapper=True)
def kernel(frame, objects, first, stop, mode, holders, keys):
    words = int64s(frame)
    count, none, record = words[0], words[1], mode == {_RECORD}
    addresses, itemsizes = int64s(frame + 16), int64s(frame + 16 + 8 * count)
    starts, given = int64s(frame + 16 + 16 * count), int64s(frame + 16 + 24 * count)
    listed = count - list_size(holders) if holders else count
    for k in range(first, stop):
        if k < listed:
            item = list_item(objects, k)
        else:
            item = dict_item(list_item(holders, k - listed), list_item(keys, k - listed))
            if not item:
                return k
        used = starts[k]
        if item == none and mode == {_SKIP_NONE}:
            addresses[k] = {ABSENT}
            continue
        fields = item + {object.__basicsize__}
        if mode == {_COUNT_WRITES}:
            if addresses[k] != {ABSENT}:
{{writer}}
            continue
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
def _kernel(reader: str, writer: str) -> Any:
    lines = ["same int64s(fields)[-1]", *reader.splitlines()]  # The object's class comes first.
    body = indent("\n".join(map(_checked, lines)), " " * 8)
    source = _SOURCE.format(body=body, writer=indent(writer or "pass", " " * 16))
    return compiled(source, (int64,) * 7).entry_point


class CompiledWatch(Watch):
    """The `reader` is statements that set `addresses[k]` for one array, or else `return k`.

    They find its object's fields at the address `fields`, numbers in `given`, and `itemsizes[k]`.
    A line `same X` gives up unless X is as it was. There may be two of those for each axis, and six
    more. The `writer` is statements that tell the framework of a change to the array's values.
    """

    def __init__(
        self, reader: str, arrays: Sequence[Any], given: Sequence[int] = (), writer: str = ""
    ) -> None:
        count = self._count = len(arrays)
        self._kernel, self.counts_writes = _kernel(reader, writer), bool(writer)
        # The kernel's words: the count and None; addresses, item sizes and where layouts start;
        # `given`; and the layouts.
        head = 2 + 3 * count + len(given)
        *starts, end = accumulate([7 + 2 * array.ndim for array in arrays], initial=head)
        words = np.zeros(end, np.int64)
        words[:2] = count, id(None)
        words[2 + count : head] = [*[x.itemsize for x in arrays], *starts, *given]
        self.addresses, self._itemsizes = words[2 : 2 + count], words[2 + count : 2 + 2 * count]
        self._layouts, self._frame = words[head:], words.ctypes.data
        self._record(list(arrays), 0, self._count)

    def __call__(self, now: Sequence[Any]) -> Any:
        now, count = now if type(now) is list else list(now), self._count
        if len(now) == count == self._kernel(self._frame, id(now), 0, count, _CHECK, 0, 0):
            return self.addresses
        return None

    def with_items(self, now: list[Any], holders: list[dict[str, Any]], keys: list[str]) -> Any:
        count = self._count
        read = self._kernel(self._frame, id(now), 0, count, _CHECK, id(holders), id(keys))
        return self.addresses if read == count else None

    def next_changed(self, now: list[Any], first: int) -> int:
        return int(self._kernel(self._frame, id(now), first, self._count, _SKIP_NONE, 0, 0))

    def remember(self, now: list[Any], index: int) -> None:
        self._itemsizes[index] = now[index].itemsize
        self._record(now, index, index + 1)

    def count_writes(self, now: list[Any]) -> None:
        self._kernel(self._frame, id(now), 0, self._count, _COUNT_WRITES, 0, 0)

    def forget(self) -> None:
        self._layouts.fill(0)

    def _record(self, now: list[Any], first: int, stop: int) -> None:
        if self._kernel(self._frame, id(now), first, stop, _RECORD, 0, 0) != stop:
            self.forget()
            raise EngineError("an array's address cannot be read")
