"""Parameters that one Numba kernel updates."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import BoundRule
from optfactory.engines.in_place.cpu import compact, compiling
from optfactory.engines.in_place.cpu.denormals import flush_test
from optfactory.engines.in_place.cpu.launch import Launch, native
from optfactory.engines.in_place.cpu.primitives import FLUSH_DENORMALS
from optfactory.engines.in_place.cpu.source import norm_source, update_source
from optfactory.engines.in_place.part import Scale, Settings
from optfactory.engines.in_place.table import FusedPart
from optfactory.engines.in_place.trace import trace


@cache
def _update_kernel(bound: BoundRule, dtype: str, grad_dtype: str) -> Any:
    if bound.compact_slots(dtype):
        return native(compact.update_source(bound, dtype, grad_dtype))
    counters = [slot.scalar for slot in bound.slots(dtype).values()]
    return native(update_source(trace(bound, dtype), counters, dtype, grad_dtype))


@cache
def _norm_kernel(p: float, grad_dtype: str) -> Any:
    return native(norm_source(p, grad_dtype))


class CpuPart(FusedPart):
    """The chunk size is fixed, so that results do not depend on the number of threads."""

    engine = "cpu"
    chunk_size = 2**16

    obstacle = staticmethod(compiling.obstacle)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._writes_params = trace(self.bound, self.dtype).param is not None
        self._works = sorted({member.work for member in self.members})
        self._numbers = np.zeros((self._works[-1] + 1, len(self.bound.numbers)))
        self._settings: list[Settings | None] = [None] * len(self._numbers)
        self._may_flush = flush_test(self.bound, self.dtype)
        # A formula without numbers is never asked again.
        flushes = not self.bound.numbers and self._may_flush(())
        self._flushes = [flushes] * len(self._numbers)
        self._member_works = np.array([member.work for member in self.members])
        self.modes = np.full(len(self.members), flushes * FLUSH_DENORMALS, np.int64)
        self._update = self._launch(_update_kernel(self.bound, self.dtype, self.grad_dtype))
        self._norms: dict[float, Launch] = {}

    def _launch(self, kernel: Any) -> Launch:
        return Launch(kernel, self, self._numbers, np.ones(len(self.members)))

    def follow(self) -> list[int] | None:
        arrays, count = self.arrays(), len(self.members)
        if (addresses := self._watch(arrays)) is None:
            return None
        moved = np.flatnonzero(addresses != np.frombuffer(self._addresses, np.int64)).tolist()
        if any(self.library.obstacle(arrays[index]) for index in moved):
            return None
        self.set_addresses(addresses)
        return [index for index in moved if index < count]

    def powers(self, p: float) -> NDArray[np.float64]:
        if p not in self._norms:
            kernel = _norm_kernel(p, self.grad_dtype)
            floats = np.zeros(len(self.chunks))
            self._norms[p] = Launch(kernel, self, np.array([[p]]), floats, exact=True)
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
        changed_mode = False
        for work in self._works if self._numbers.size else ():
            if self._settings[work] is not settings[work]:
                self._numbers[work] = numbers = settings[work].numbers
                self._settings[work] = settings[work]
                if self._may_flush(numbers) != self._flushes[work]:
                    self._flushes[work], changed_mode = not self._flushes[work], True
        if changed_mode:
            self.modes[:] = np.take(self._flushes, self._member_works) * FLUSH_DENORMALS
        return self._numbers
