"""Decide whether a kernel may treat denormals as zero.

Moments whose gradient stays zero decay into denormals and stay there, and on x86 each then costs a
hundred cycles. Flushing them is harmless unless the rule divides by something nearly as small, as
Adam does when `eps` is tiny. A rule's divisors are smallest where every array holds zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from optfactory.core.bound_rule import ACCUMULATION, BoundRule, working_dtype
from optfactory.engines.in_place.table import on_host
from optfactory.engines.in_place.trace import Symbol, trace

_SAFE_DIVISOR = {"float32": 1e-12, "float64": 1e-147}
"""Flushing takes less than a hundred-thousandth of this from the root of a second moment."""

_DIVISOR_AT = {"div": 1, "log": 0, "pow": 0, "sign": 0}
"""The operations that magnify a small operand, with its position. A sign is `x / |x|`."""

_SOURCES = {"grad": 0.0, "param": 0.0, "slot": 0.0, "scale": 1.0, "number": 1.0}


@cache
def flush_test(bound: BoundRule, dtype: str) -> Callable[[Sequence[float]], bool]:
    """A function of the formula's numbers that says whether denormals may be flushed."""
    if bound is ACCUMULATION or not bound.present:  # Nothing decays.
        return lambda numbers: False
    dtype = working_dtype(dtype)
    symbols = trace(replace(bound, state_dtype="float32"), dtype).symbols
    divisors = [s.args[_DIVISOR_AT[s.op]] for s in symbols if s.op in _DIVISOR_AT and not s.scalar]
    needed = {divisor.name for divisor in divisors}
    for symbol in reversed(symbols):
        if symbol.name in needed:
            needed |= {arg.name for arg in symbol.args if isinstance(arg, Symbol)}
    symbols = [symbol for symbol in symbols if symbol.name in needed]
    used = [s.args[0] for s in symbols if s.op == "number" and s.args[0] < len(bound.numbers)]

    @lru_cache(64)  # A schedule seldom drives a number that a divisor depends on.
    def is_safe(numbers: tuple[float, ...]) -> bool:
        values = _at_zero(symbols, dict(zip(used, numbers, strict=False)))
        return all(abs(values[divisor.name]) >= _SAFE_DIVISOR[dtype] for divisor in divisors)

    # Each twice, since a getter of one item gives no tuple.
    pick = itemgetter(*used, *used) if used else lambda numbers: ()
    return lambda numbers: is_safe(pick(numbers))


def _at_zero(symbols: Sequence[Symbol], numbers: dict[int, float]) -> dict[str, Any]:
    """Each symbol's value in a first update, when every array holds zero."""
    values: dict[str, Any] = {}
    with np.errstate(all="ignore"):
        for symbol in symbols:
            op, args = symbol.op, symbol.args
            if op == "number" and args[0] in numbers:
                value = np.float64(numbers[args[0]])
            elif op == "constant" or op in _SOURCES:
                value = np.float64(_SOURCES.get(op, args[0]))
            else:
                value = on_host(op)(*(values[arg.name] for arg in args))
            values[symbol.name] = value
    return values
