"""Parameters that one Numba kernel updates."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.engines.cpu import compact
from optfactory.engines.cpu.launch import Launch, native
from optfactory.engines.cpu.primitives import HAS_FLOAT16
from optfactory.engines.cpu.source import norm_source, update_source
from optfactory.engines.formula import Formula
from optfactory.engines.table import FusedPart
from optfactory.engines.trace import trace
from optfactory.engines.work import Scale, Settings


@cache
def _update_kernel(formula: Formula, dtype: str, grad_dtype: str) -> Any:
    if formula.compact_slots(dtype):
        return native(compact.update_source(formula, dtype, grad_dtype))
    counters = [slot.scalar for slot in formula.slots(dtype).values()]
    return native(update_source(trace(formula, dtype), counters, dtype, grad_dtype))


@cache
def _norm_kernel(p: float, grad_dtype: str) -> Any:
    return native(norm_source(p, grad_dtype))


class CpuPart(FusedPart):
    """The chunk size is fixed, so that results do not depend on the number of threads."""

    engine = "cpu"
    chunk_size = 2**16

    @staticmethod
    def obstacle(dtype: str) -> str | None:
        """Why this machine cannot run the kernel, or None."""
        lacking = dtype == "float16" and not HAS_FLOAT16
        return "this processor cannot convert float16" if lacking else None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._writes_params = trace(self.formula, self.dtype).param is not None
        self._works = sorted({member.work for member in self.members})
        self._numbers = np.zeros((self._works[-1] + 1, len(self.formula.numbers)))
        self._settings: list[Settings | None] = [None] * len(self._numbers)
        self._update = self._launch(_update_kernel(self.formula, self.dtype, self.grad_dtype))
        self._norms: dict[float, Launch] = {}

    def _launch(self, kernel: Any) -> Launch:
        return Launch(kernel, self, self._numbers, np.ones(len(self.members)))

    def powers(self, p: float) -> NDArray[np.float64]:
        if p not in self._norms:
            kernel = _norm_kernel(p, self.grad_dtype)
            self._norms[p] = Launch(kernel, self, np.array([[p]]), np.zeros(len(self.chunks)))
        measure = self._norms[p]
        measure.floats.fill(0.0)
        measure()
        combine = np.maximum if math.isinf(p) else np.add
        return combine.reduceat(measure.floats, self.first_chunks)

    def apply(self, settings: Sequence[Settings], scale: Scale) -> None:
        self._numbers_by_work(settings)
        self._update.floats[:] = scale
        self._update()
        if self._writes_params:
            self.mark_written()

    def _numbers_by_work(self, settings: Sequence[Settings]) -> NDArray[np.float64]:
        for work in self._works if self._numbers.size else ():
            if self._settings[work] is not settings[work]:
                self._numbers[work] = settings[work].numbers
                self._settings[work] = settings[work]
        return self._numbers
