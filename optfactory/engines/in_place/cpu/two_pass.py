"""Rules that are elementwise but for some norms, as LAMB is: one kernel measures, one updates.

The update kernel reads the norms as further numbers, so each parameter has its own row of them.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from optfactory.core.bound_rule import BoundRule
from optfactory.engines.in_place.cpu.launch import Launch, native
from optfactory.engines.in_place.cpu.part import CpuPart
from optfactory.engines.in_place.cpu.source import (
    addresses,
    expression,
    kernel_source,
    program_streams,
    value_loop,
)
from optfactory.engines.in_place.part import Scale, Settings
from optfactory.engines.in_place.table import WORK
from optfactory.engines.in_place.trace import Program, Symbol, trace
from optfactory.errors import PluginError


def _refuse_nested_norms(program: Program, first_norm: int) -> None:
    later: set[str] = set()
    for symbol in program.symbols:
        is_norm = symbol.op == "number" and symbol.args[0] >= first_norm
        if is_norm or any(isinstance(arg, Symbol) and arg.name in later for arg in symbol.args):
            later.add(symbol.name)
    if any(x.name in later for x in program.norms):
        raise PluginError("One of the rule's norms depends on another, so it is not norms_only.")


@cache
def _measuring_kernel(bound: BoundRule, dtype: str, grad_dtype: str) -> Any:
    """It writes each chunk's sums of squares to `floats`, after the rows' factors."""
    program = trace(bound, dtype)
    _refuse_nested_norms(program, len(bound.numbers))
    norms = list(enumerate(program.norms))
    lines = [(symbol.scalar, f"{symbol.name} = {expression(symbol)}") for symbol in program.symbols]
    each_value = [line for scalar, line in lines if not scalar]
    each_value += [f"total{k} += float64({x.name}) * float64({x.name})" for k, x in norms]
    body = [
        *addresses(len(bound.slots(dtype))),
        *(line for scalar, line in lines if scalar),
        *(f"total{k} = 0.0" for k, _ in norms),
        *value_loop(each_value, program_streams(program, dtype, grad_dtype)),
        *(f"floats[row_count + chunk * {len(norms)} + {k}] = total{k}" for k, _ in norms),
    ]
    return native(kernel_source(body, dtype, grad_dtype, fastmath="{'reassoc'}"))


class TwoPassPart(CpuPart):
    """The first pass only reads. The second repeats its arithmetic, to spare memory."""

    def _launch(self, kernel: Any) -> Launch:
        rows, self._norm_count = len(self.members), len(trace(self.bound, self.dtype).norms)
        self._row_works = self.rows[:, WORK].copy()
        self.rows[:, WORK] = np.arange(rows)
        numbers = np.zeros((rows, len(self.bound.numbers) + self._norm_count))
        floats = np.zeros(rows + len(self.chunks) * self._norm_count)
        measuring = _measuring_kernel(self.bound, self.dtype, self.grad_dtype)
        self._measure = Launch(measuring, self, numbers, floats)
        return Launch(kernel, self, numbers, floats)

    def apply(self, settings: Sequence[Settings], scale: Scale) -> None:
        rows, count = len(self.members), self._norm_count
        numbers, floats = self._update.numbers, self._update.floats
        numbers[:, :-count] = self._numbers_by_work(settings)[self._row_works]
        floats[:rows], floats[rows:] = scale, 0.0
        self._measure()
        squares = np.add.reduceat(floats[rows:].reshape(-1, count), self.first_chunks)
        numbers[:, -count:] = np.sqrt(squares)
        self._update()
        self.mark_written()
