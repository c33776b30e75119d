"""The CPU kernels, on the rows that a sparse gradient lists.

A first kernel finds the distinct rows with a hash table. Its *listing* has three words for each:
the row's first position in the parameter, and its first and last place in the gradient. `links`
leads from each such place to the next. The update adds up a row's gradients in that order, and then
runs its usual loop on the row, where that lies.
"""

import math
from collections.abc import Sequence
from functools import cache
from string import ascii_letters
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import BoundRule
from optfactory.core.hyperparameters import Settings
from optfactory.core.program import gradient_norm_program
from optfactory.core.symbols import Symbol
from optfactory.engines.codes.coder import kernel_program
from optfactory.engines.in_place.cpu.compact import CompactPrinter
from optfactory.engines.in_place.cpu.launch import VALUES_PER_SHARE, Launch, native
from optfactory.engines.in_place.cpu.part import CpuPart
from optfactory.engines.in_place.cpu.source import HEADER, Printer, nested
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import Member, Part, Scale
from optfactory.engines.in_place.rows import GatheredPart, RowsPart
from optfactory.engines.in_place.table import CHUNKS
from optfactory.errors import TargetError

COUNT, VALUES, WIDTH, LISTING, LINKS, TABLE, SUMS, AXES, SHAPE = range(9)
"""The words that describe a gradient. `COUNT` is its distinct rows, or -1 if one does not exist."""

_MOST_CHUNKS = 64
_ROWS_AHEAD = 16
_VALUES_PER_ROW = 32
"""What it costs to reach a row, in values."""

_LIST = f"""\
{HEADER}
@njit(nogil=True, error_model="numpy")
def kernel(at, count, frame):
    words, indices = int64s(frame), int64s(at)
    listing, links = int64s(words[{LISTING}]), int64s(words[{LINKS}])
    table, width, axes = int64s(words[{TABLE}]), words[{WIDTH}], words[{AXES}]
    bits, used = 1, 0
    while 1 << bits < 4 * count:
        bits += 1
    mask = (1 << bits) - 1
    for place in range(mask + 1):
        table[place] = -1
    for k in range(count):
        row = 0
        for axis in range(axes):
            index = indices[axis * count + k]
            if index < 0 or index >= words[{SHAPE} + axis]:
                words[{COUNT}] = -1
                return
            row = row * words[{SHAPE} + axis] + index
        place = (row * -7046029254386353131 >> 64 - bits) & mask
        while table[place] >= 0 and listing[table[place]] != row * width:
            place = (place + 1) & mask
        entry, links[k] = table[place], -1
        if entry < 0:
            table[place] = used
            listing[used], listing[used + 1], listing[used + 2] = row * width, k, k
            used += 3
        else:
            links[listing[entry + 2]] = k
            listing[entry + 2] = k
    words[{COUNT}] = used // 3
"""

# Each chunk adds up in a row of its own, with a cache line between two.
_EACH_ROW = f"""\
given = int64s(grads[row])
count, values, width = given[{COUNT}], given[{VALUES}], given[{WIDTH}]
listing, links, length = int64s(given[{LISTING}]), int64s(given[{LINKS}]), width * {{size}}
total = given[{SUMS}] + chunk * (length + 64)
for k in range(count * chunk // own[{CHUNKS}], count * (chunk + 1) // own[{CHUNKS}]):
    ahead = listing[3 * min(k + {_ROWS_AHEAD}, count - 1)]
    first, place = listing[3 * k], listing[3 * k + 1]
    grad = values + place * length
    while links[place] >= 0:
        place = links[place]
        prefetch(values + max(links[place], 0) * length, min((length + 63) // 64, 8))
        other = values + place * length
        if grad == total:
            for i in range(width):
                store_grad(total, i, load_grad(total, i) + load_grad(other, i))
        else:
            for i in range(width):
                store_grad(total, i, load_grad(grad, i) + load_grad(other, i))
        grad = total
    grad -= first * {{size}}"""


def _size(dtype: str) -> int:
    return int(dtype.lstrip(ascii_letters)) // 8


class _RowsPrinter(Printer):
    """In place of a gradient's address it gets that of the words. Chunks divide the listing."""

    def _each_value(self, body: list[str], symbols: Sequence[Symbol]) -> list[str]:
        return self.in_runs(body)

    def in_runs(self, body: list[str], run: str = "", before: Sequence[str] = ()) -> list[str]:
        slots = {f"slot{i}": x.dtype for i, x in enumerate(self.slots) if x.scope == "element"}
        arrays = slots if self.program.param is None else {"param": self.dtype, **slots}
        # Rows lie anywhere, so the processor cannot foresee them. It follows a long one itself.
        fetches = [
            f"prefetch({name} + ahead * {size}, min((width * {size} + 63) // 64, 8))"
            for name, size in zip(arrays, map(_size, arrays.values()), strict=True)
        ]
        loop = [*fetches, *nested("for i in range(first, first + width):", body)]
        head = _EACH_ROW.format(size=_size(self.grad_dtype)).splitlines()
        return [*head[:-1], *nested(head[-1], loop)]

    def source(self) -> str:
        return f"{super().source()}\n_, store_grad = accessors({self.grad_dtype!r})\n"


class _CompactRowsPrinter(_RowsPrinter, CompactPrinter):
    """For bfloat16 state."""


@cache
def _update_kernel(bound: BoundRule, dtype: str, grad_dtype: str) -> Any:
    printer = _CompactRowsPrinter if bound.coded(dtype) else _RowsPrinter
    program, slots = kernel_program(bound, dtype).writing(), [*bound.slots(dtype).values()]
    return native(printer(program, slots, dtype, grad_dtype).source())


@cache
def _norm_kernel(p: float, grad_dtype: str) -> Any:
    return native(_RowsPrinter(gradient_norm_program(p), [], grad_dtype, grad_dtype).source())


class CpuRowsPart(RowsPart, CpuPart):
    """The chunks depend only on the gradient, so results do not depend on the number of threads."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.chunks = np.tile(np.array([0, 0, VALUES_PER_SHARE], np.int64), (_MOST_CHUNKS, 1))
        self._update = Launch(_update_kernel(self.bound, self.dtype, self.grad_dtype), self)
        self._list = native(_LIST)
        self._shape = tuple(self.params[0].shape)
        self._words = np.array([*[0] * SHAPE, *self._shape], np.int64)
        self._frame = self.grads[0] = self._words.ctypes.data
        self._all_present, self._room = True, -1

    def _make_room(self, count: int, axes: int) -> None:
        """The router makes another part for other `axes`."""
        self._room, self._width = 2 * count, math.prod(self._shape[axes:])
        sums = _MOST_CHUNKS * (self._width * _size(self.grad_dtype) + 64) // 8
        sizes = 3 * self._room, self._room, 8 * self._room + 2, sums
        self._buffers = [np.empty(size, np.int64) for size in sizes]
        addresses = [buffer.ctypes.data for buffer in self._buffers]
        self._words[WIDTH:SHAPE] = [self._width, *addresses, axes]

    def bind_grads(self, grads: Sequence[Any]) -> None:
        library, rows = self.library, grads[0]
        if library.dtype(rows.values) != self.grad_dtype:
            rows = library.as_rows(self.coalesced(rows))
        axes, count = rows.indices.shape
        if count > self._room:
            self._make_room(count, axes)
        self.held, self._words[VALUES] = [rows], library.address(rows.values)
        self._list(library.address(rows.indices), count, self._frame)
        if (distinct := self._words.item(COUNT)) < 0:
            raise TargetError(
                f"The gradient of {self.members[0].name!r} lists a row that it lacks."
            )
        cost = count * self._width + distinct * _VALUES_PER_ROW
        self.rows[0, CHUNKS] = chunks = max(
            min(cost // VALUES_PER_SHARE, distinct, _MOST_CHUNKS), 1
        )
        self._extent = chunks, cost

    def grad_powers(self, p: float) -> NDArray[np.float64]:
        if p not in self._norms:
            self._norms[p] = Launch(_norm_kernel(p, self.grad_dtype), self, 1, p)
        launch = self._norms[p]
        launch.limit(*self._extent)
        launch()
        return self.by_row(launch.partials, p).ravel()

    def update_rows(self, settings: Sequence[Settings], scale: Scale) -> None:
        self._update.limit(*self._extent)
        CpuPart.update(self, settings, scale)


def rows_part(
    library: Library, bound: BoundRule, members: list[Member], dtype: str, grad_dtype: str
) -> Part:
    """A part for a parameter that the CPU kernels can update, or `EngineError` if they fail."""
    arguments = library, bound, members, dtype, grad_dtype
    in_blocks = any(spec.scope == "block" for spec in bound.slots(dtype).values())
    if library.is_row_major(members[0].param) and not in_blocks:
        return CpuRowsPart(*arguments)
    CpuPart(*arguments)  # Compile before anything is changed.
    return GatheredPart(CpuPart, *arguments)
