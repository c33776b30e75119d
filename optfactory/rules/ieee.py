"""Python numbers that compute as arrays do, for the side of a `where` that is not taken.

A `float` raises on division by zero and on overflow, and a negative one to a fractional power is
complex. Kernels and traced steps give infinity or NaN, and so does a `Float`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

NEEDS_IEEE = ArithmeticError, TypeError
"""What plain floats raise where a `Float` would not. They are faster, so eager code tries them."""


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _power(a: float, b: float) -> float:
    if -math.inf < a < 0 and math.isfinite(b) and not b.is_integer():
        return math.nan
    try:
        return math.pow(a, b)
    except (OverflowError, ValueError):
        return math.copysign(math.inf, a) if b % 2 == 1 else math.inf


_ON_FLOATS: dict[Any, Callable[..., float]] = {operator.truediv: _divide, operator.pow: _power}


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: float, *others: Any) -> Any:
        operands = (*others, float(self)) if reflected else (float(self), *others)
        if all(isinstance(x, int | float) for x in others):
            on_floats: Callable[..., float] = _ON_FLOATS.get(function, function)
            return Float(on_floats(*map(float, operands)))
        return function(*operands)

    return method


class Float(float):
    """Arithmetic with numbers gives another `Float`. An array meets a plain one."""

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __neg__, __pos__, __abs__ = _operator(operator.neg), _operator(operator.pos), _operator(abs)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        """NumPy takes a subclass of `float` for a float64, and would widen the array."""
        return getattr(ufunc, method)(*map(plain, operands), **keywords)


def ieee(value: Any) -> Any:
    """A number as a `Float`. A truth value or an array stays as it is."""
    return Float(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def plain(value: Any) -> Any:
    """The reverse of `ieee`."""
    return float(value) if isinstance(value, Float) else value
