"""Parameters that one Numba kernel updates."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.engines.cpu import compact, pool
from optfactory.engines.cpu.compiling import compiled
from optfactory.engines.cpu.primitives import HAS_FLOAT16
from optfactory.engines.cpu.source import norm_source, update_source
from optfactory.engines.formula import Formula
from optfactory.engines.table import FusedPart
from optfactory.engines.trace import trace
from optfactory.engines.work import Scale, Settings

VALUES_PER_THREAD = 2**18
"""Below this, waking a thread costs more than it saves."""


@cache
def _update_kernel(formula: Formula, dtype: str, grad_dtype: str) -> Any:
    if formula.compact_slots(dtype):
        return compiled(compact.update_source(formula, dtype, grad_dtype))
    counters = [slot.scalar for slot in formula.slots(dtype).values()]
    return compiled(update_source(trace(formula, dtype), counters, dtype, grad_dtype))


@cache
def _norm_kernel(p: float, grad_dtype: str) -> Any:
    return compiled(norm_source(p, grad_dtype))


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
        self._kernel = _update_kernel(self.formula, self.dtype, self.grad_dtype)
        self._writes_params = trace(self.formula, self.dtype).param is not None
        self._works = sorted({member.work for member in self.members})
        self._numbers = np.zeros((self._works[-1] + 1, len(self.formula.numbers)))
        self._settings: list[Settings | None] = [None] * len(self._numbers)
        self._scales = np.ones(len(self.members))

    def powers(self, p: float) -> NDArray[np.float64]:
        by_chunk = np.zeros(len(self.chunks))
        self._launch(_norm_kernel(p, self.grad_dtype), np.array([[p]]), by_chunk)
        combine = np.maximum if math.isinf(p) else np.add
        return combine.reduceat(by_chunk, self.first_chunks)

    def apply(self, settings: Sequence[Settings], scale: Scale) -> None:
        for work in self._works if self.formula.numbers else ():
            if self._settings[work] is not settings[work]:
                self._settings[work] = settings[work]
                self._numbers[work] = settings[work].numbers
        self._scales[:] = scale
        self._launch(self._kernel, self._numbers, self._scales)
        if self._writes_params:
            self.mark_written()

    def _launch(self, kernel: Any, numbers: Any, floats: Any) -> None:
        tickets = np.zeros(len(self.members) + 1, np.int64)
        arguments = self.rows, self.chunks, self.grads, tickets, numbers, floats
        if self.size < 2 * VALUES_PER_THREAD:
            kernel(*arguments)
        else:
            pool.run(kernel, arguments, min(self.library.threads(), self.size // VALUES_PER_THREAD))
