"""Rules that are elementwise but for some norms, as LAMB is: one kernel measures, one updates.

The update kernel reads the norms as further numbers, so each parameter has its own row of them.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from optfactory.engines.cpu.compiling import compiled
from optfactory.engines.cpu.part import CpuPart
from optfactory.engines.cpu.source import _expression, _kernel
from optfactory.engines.formula import Formula
from optfactory.engines.table import FIRST_SLOT, PARAM, WORK
from optfactory.engines.trace import Program, Symbol, trace
from optfactory.engines.work import Scale, Settings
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
def _measuring_kernel(formula: Formula, dtype: str, grad_dtype: str) -> Any:
    """It writes each chunk's sums of squares to `floats`, after the rows' factors."""
    program, slots = trace(formula, dtype), range(len(formula.slots(dtype)))
    _refuse_nested_norms(program, len(formula.numbers))
    norms = list(enumerate(program.norms))
    lines = [
        (symbol.scalar, f"{symbol.name} = {_expression(symbol)}") for symbol in program.symbols
    ]
    body = [
        f"param = rows[row, {PARAM}]",
        *(f"slot{index} = rows[row, {FIRST_SLOT + index}]" for index in slots),
        *(line for scalar, line in lines if scalar),
        *(f"total{k} = 0.0" for k, _ in norms),
        "for i in range(start, stop):",
        *(f"    {line}" for scalar, line in lines if not scalar),
        *(f"    total{k} += float64({x.name}) * float64({x.name})" for k, x in norms),
        *(f"floats[rows.shape[0] + chunk * {len(norms)} + {k}] = total{k}" for k, _ in norms),
    ]
    return compiled(_kernel(body, dtype, grad_dtype, fastmath="{'reassoc'}"))


class TwoPassPart(CpuPart):
    """The first pass only reads. The second repeats its arithmetic, to spare memory."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._measure = _measuring_kernel(self.formula, self.dtype, self.grad_dtype)
        self._norm_count = len(trace(self.formula, self.dtype).norms)
        self._row_works = self.rows[:, WORK].copy()
        self.rows[:, WORK] = np.arange(len(self.members))

    def apply(self, settings: Sequence[Settings], scale: Scale) -> None:
        rows, count = len(self.members), self._norm_count
        for work in self._works:
            self._numbers[work] = settings[work].numbers
        numbers = np.hstack([self._numbers[self._row_works], np.zeros((rows, count))])
        floats = np.zeros(rows + len(self.chunks) * count)
        floats[:rows] = scale
        self._launch(self._measure, numbers, floats)
        squares = np.add.reduceat(floats[rows:].reshape(-1, count), self.first_chunks)
        numbers[:, -count:] = np.sqrt(squares)
        self._launch(self._kernel, numbers, floats)
        self.mark_written()
