"""Adaptive clipping in the CPU kernels, for parameters whose units each fill one run of memory.

One reading pass measures every unit. Each later pass scales a chunk of the gradient into a buffer
that stays in the cache, so no copy of the gradient goes to memory.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.core.program import Program
from optfactory.core.units import UnitClip, axes_in_unit
from optfactory.engines.in_place.cpu.launch import KernelTables, Launch, native
from optfactory.engines.in_place.cpu.source import Printer
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import Member
from optfactory.engines.in_place.table import PARAM
from optfactory.rules import Namespace

_NUMPY = Namespace(np)


class _SquaresPrinter(Printer):
    """Its chunks hold whole units. It leaves two sums for each in `by_unit`."""

    def body(self) -> list[str]:
        return [
            f"param, length, offset = own[{PARAM}], units[2 * row], units[2 * row + 1]",
            "for unit in range(start // length, stop // length):",
            "    of_grad, of_param, first = 0.0, 0.0, unit * length",
            "    for i in range(first, first + length):",
            "        g, w = float64(load_grad(grad, i)), float64(load_param(param, i))",
            "        of_grad += g * g",
            "        of_param += w * w",
            "    by_unit[2 * (offset + unit)] = of_grad",
            "    by_unit[2 * (offset + unit) + 1] = of_param",
        ]

    @property
    def reads(self) -> bool:
        return True


@cache
def _squares_kernel(dtype: str, grad_dtype: str) -> Any:
    return native(_SquaresPrinter(Program([], []), [], dtype, grad_dtype).source())


def _unit_length(library: Library, member: Member) -> int | None:
    """How many values a unit has, or None unless each is a run of this process's memory."""
    param, info = member.param, member.layout
    if member.whole_size is not None or 0 in param.shape:
        return None
    shape = (info and info.merged) or tuple(param.shape)
    axes = axes_in_unit(info, len(shape))
    outer, length = len(shape) - len(axes), math.prod(shape[axis] for axis in axes)
    if axes != tuple(range(outer, len(shape))):
        return None
    if library.is_row_major(param) or not outer:
        return length
    if info and info.merged:
        return None
    # As with channels last, a unit's values may lie in any order.
    (start, stop), (_, end) = library.span(param[(slice(1),) * outer]), library.span(param)
    return length if (stop - start) * math.prod(shape[:outer]) == end - start else None


class Units:
    """A part's units. A row that is `apart` counts as one, and its gradient must come clipped."""

    def __init__(self, part: KernelTables) -> None:
        found = [_unit_length(part.library, member) for member in part.members]
        self.apart = [row for row, length in enumerate(found) if length is None]
        sizes = np.maximum(part.sizes, 1)
        lengths = np.array([length or size for length, size in zip(found, sizes, strict=True)])
        counts = sizes // lengths
        self._firsts = counts.cumsum() - counts
        part.units = np.column_stack([lengths, self._firsts]).astype(np.int64, order="C")
        part.by_unit = self._values = np.zeros((counts.sum(), 2))
        steps = (np.maximum(part.chunk_size // lengths, 1) * lengths).tolist()
        chunks = [
            (row, start, min(start + step, size))
            for row, (size, step) in enumerate(zip(part.sizes, steps, strict=True))
            for start in range(0, max(size, 1), step)
        ]
        kernel = _squares_kernel(part.dtype, part.grad_dtype)
        self._measure = Launch(kernel, part, p=2.0, chunks=np.array(chunks, np.int64))
        self.measured = False

    def grad_powers(self) -> NDArray[np.float64]:
        """Measure the units, and return each gradient's sum of squares."""
        self._values.fill(0.0)
        self._measure()
        self.measured = True
        return np.add.reduceat(self._values[:, 0], self._firsts)

    def clip(self, clip: UnitClip) -> None:
        """Put each unit's factor in place of its first sum, where the other passes read it."""
        if not self.measured:
            self.grad_powers()
        self._values[:, 0] = clip.factors(_NUMPY, *self._values.T)
        self._values[self._firsts[self.apart], 0] = 1.0
        self.measured = False
