"""Parameters that one Numba kernel updates."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import BoundRule
from optfactory.core.hyperparameters import Settings
from optfactory.core.program import gradient_norm_program
from optfactory.core.units import UnitClip
from optfactory.engines.codes.coder import kernel_program
from optfactory.engines.in_place.cpu import compact, compiling, source
from optfactory.engines.in_place.cpu.denormals import flush_test
from optfactory.engines.in_place.cpu.launch import KernelTables, Launch, native
from optfactory.engines.in_place.cpu.primitives import FLUSH_DENORMALS
from optfactory.engines.in_place.cpu.units import Units
from optfactory.engines.in_place.part import Scale
from optfactory.engines.in_place.table import GROUP


@cache
def _kernel(bound: BoundRule, dtype: str, grad_dtype: str, level: int | None) -> Any:
    """One reading pass or, without a level, the update."""
    program = kernel_program(bound, dtype)
    printer = compact.CompactPrinter if bound.coded(dtype) else source.Printer
    own = program.writing() if level is None else program.reading(level)
    slots = [*bound.slots(dtype).values()]
    return native(printer(own, slots, dtype, grad_dtype, bound.clips_units).source())


@cache
def _norm_kernel(p: float, grad_dtype: str) -> Any:
    return native(source.Printer(gradient_norm_program(p), [], grad_dtype, grad_dtype).source())


class CpuPart(KernelTables):
    """The chunk size is fixed, so that results do not depend on the number of threads."""

    engine = "cpu"
    obstacle = staticmethod(compiling.obstacle)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._units = Units(self) if self.bound.clips_units else None
        self._groups = sorted({member.group for member in self.members})
        self._settings: Sequence[Settings | None] = [None] * len(self.numbers)
        self._may_flush, self._rate_decides = flush_test(self.bound, self.dtype)
        self._flushes = [False] * len(self.numbers)
        names = self.bound.numbers
        self._rates = self.numbers[:, names.index("lr")].data if "lr" in names else None
        kernel = _kernel(self.bound, self.dtype, self.grad_dtype, None)
        self._update = Launch(kernel, self, chunks=self._across_tensors())
        self._scale: Scale | None = None
        self._norms: dict[float, Launch] = {}
        self._readings = [self._reading(level) for level in range(self.outline.passes)]

    @property
    def chunk_size(self) -> int:  # type: ignore[override]
        return compact.UNIT_CHUNK if self.bound.clips_units else 2**16

    def _across_tensors(self) -> NDArray[np.int64]:
        """The chunks, in an order that gives each thread the same part of every large tensor.

        The framework's own operations split tensors so, and leave each part in its thread's cache.
        """
        row, start, stop = self.chunks.T
        sizes = np.take(self.sizes, row)
        place = np.where(
            stop - start < sizes, (start + stop) / 2 / sizes.clip(1), row / len(self.rows)
        )
        order: NDArray[np.intp] = place.argsort(kind="stable")
        return self.chunks[order]

    def _reading(self, level: int) -> tuple[Launch, slice | list[int]]:
        """A reading pass, with the columns of its sums. A slice is the faster to assign to."""
        columns = [x.column for x in self.program.reductions if x.level == level]
        launch = Launch(_kernel(self.bound, self.dtype, self.grad_dtype, level), self, len(columns))
        first, end = columns[0], columns[-1] + 1
        return launch, slice(first, end) if end - first == len(columns) else columns

    def follow(self) -> list[int] | None:
        arrays, count = self.arrays(), len(self.members)
        if (addresses := self._watch(arrays)) is None:
            return None
        moved = np.flatnonzero(addresses != np.frombuffer(self._addresses, np.int64)).tolist()
        if any(self.library.obstacle(arrays[index]) for index in moved):
            return None
        self.set_addresses(addresses)
        return [index for index in moved if index < count]

    def grad_powers(self, p: float) -> NDArray[np.float64]:
        if self._units:
            return self._units.grad_powers()
        if p not in self._norms:
            self._norms[p] = Launch(_norm_kernel(p, self.grad_dtype), self, 1, p)
        (launch := self._norms[p])()
        return self.by_row(launch.partials, p).ravel()

    def rows_to_clip(self) -> Sequence[int]:
        return self._units.apart if self._units else ()

    def clip_units(self, clip: UnitClip) -> None:
        assert self._units is not None
        self._units.clip(clip)

    def reduce(self, level: int, settings: Sequence[Settings], scale: Scale) -> None:
        self._set_scalars(settings, scale)
        launch, columns = self._readings[level]
        launch()
        self.sums[:, columns] = self.by_row(launch.partials)

    def update(self, settings: Sequence[Settings], scale: Scale) -> None:
        self._set_scalars(settings, scale)
        self._update()
        if self.program.param is not None:
            self.mark_written()

    def _set_scalars(self, settings: Sequence[Settings], scale: Scale) -> None:
        if scale is not self._scale:  # Most steps have the same 1.0.
            self.scales[:] = self._scale = scale
        if (rates := self._rates) is None:
            return
        if settings != self._settings or self._rate_decides:
            self._set_numbers(settings)
        for group in self._groups:
            rates[group] = settings[group].rate

    def _set_numbers(self, settings: Sequence[Settings]) -> None:
        changed_mode = False
        for group in self._groups:
            if self._settings[group] is not settings[group] or self._rate_decides:
                self.numbers[group] = numbers = settings[group].numbers
                if self._may_flush(numbers) != self._flushes[group]:
                    self._flushes[group], changed_mode = not self._flushes[group], True
        self._settings = list(settings)
        if changed_mode:
            self.modes[:] = np.take(self._flushes, self.rows[:, GROUP]) * FLUSH_DENORMALS
