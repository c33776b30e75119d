"""Decide whether a kernel may treat denormals as zero.

Moments whose gradient stays zero decay into denormals and stay there, and on x86 each then costs a
hundred cycles. Flushing them is harmless unless the rule divides by something nearly as small, as
Adam does when `eps` is tiny. A rule's divisors are smallest where every array holds zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from operator import itemgetter

import numpy as np

from optfactory.core.bound_rule import BoundRule
from optfactory.core.program import first_sum, trace
from optfactory.core.slots import working_dtype
from optfactory.engines.in_place.table import on_host

_SAFE_DIVISOR = {"float32": 1e-12, "float64": 1e-147}
"""Flushing takes less than a hundred-thousandth of this from the root of a second moment."""

_DIVISOR_AT = {"div": 1, "log": 0, "pow": 0, "sign": 0}
"""The operations that magnify a small operand, with its position. A sign is `x / |x|`."""


@cache
def flush_test(bound: BoundRule, dtype: str) -> tuple[Callable[[Sequence[float]], bool], bool]:
    """A function of the numbers that says if denormals may be flushed, and if it reads `lr`."""
    if not bound.present:  # Nothing decays.
        return lambda numbers: False, False
    dtype = working_dtype(dtype)
    program = trace(replace(bound, state_dtype="float32"), dtype)
    dividing = [s for s in program.symbols if s.op in _DIVISOR_AT and not s.scalar]
    divisors = [symbol.args[_DIVISOR_AT[symbol.op]] for symbol in dividing]
    symbols = program.needed_for(divisors)
    used = [symbol.args[0] for symbol in symbols if symbol.op == "number"]

    @lru_cache(64)  # A schedule seldom drives a number that a divisor depends on.
    def is_safe(numbers: tuple[float, ...]) -> bool:
        def at_first(op: str, index: int) -> np.float64:
            """All state holds zero, and a scale or a reduction counts as 1."""
            is_one = op == "scale" or (op == "sum" and not 0 < index < first_sum(bound))
            return np.float64(numbers[used.index(index)] if op == "number" else is_one)

        values = on_host(symbols, at_first)
        return all(abs(values[divisor.name]) >= _SAFE_DIVISOR[dtype] for divisor in divisors)

    # Each twice, since a getter of one item gives no tuple.
    pick = itemgetter(*used, *used) if used else lambda numbers: ()
    return lambda numbers: is_safe(pick(numbers)), bound.numbers.index("lr") in used
