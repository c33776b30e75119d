"""`xp`: the array functions that rules and schedules may call, on any framework."""

import math
import sys
from collections.abc import Callable
from copy import copy
from types import SimpleNamespace
from typing import Any, TypeAlias

from optfactory.rules.ieee import ieee, plain

Array: TypeAlias = Any
"""A framework's array, a symbolic operand, or a Python number."""

Values: TypeAlias = SimpleNamespace
"""Named values read as attributes: a rule's `h` and `state`."""

_LARGEST_LOG = math.log(sys.float_info.max)
# Both sides of a `where` are evaluated, so these give NaN or infinity where `math` would raise.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "cos": lambda x: math.cos(x) if math.isfinite(x) else math.nan,
    "exp": lambda x: math.inf if x > _LARGEST_LOG else math.exp(x),
    "expm1": lambda x: math.inf if x > _LARGEST_LOG else math.expm1(x),
    "floor": lambda x: float(math.floor(x)) if math.isfinite(x) else x,
    "isfinite": math.isfinite,
    "log": lambda x: math.log(x) if x > 0 else -math.inf if x == 0 else math.nan,
    "maximum": lambda a, b: a if a > b or a != a else b,
    "minimum": lambda a, b: a if a < b or a != a else b,
    "sign": lambda x: 1.0 if x > 0 else -1.0 if x < 0 else x,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "tanh": math.tanh,
}


class Namespace:
    """Array API names that also take Python numbers, and keep the dtype of their arrays.

    A call on numbers alone gives a number, in double precision. Any other call goes to the
    function of that name in `overrides`, else in `module`. Arrays also support `+ - * / **`,
    comparisons, `&` and `|`; in a matrix rule also `@`, `.shape` and `.ndim`.
    """

    _dtype: str | None = None
    _ieee = False

    def __init__(self, module: Any = None, **overrides: Callable[..., Any]) -> None:
        self._module = module
        self._overrides = overrides

    def working_in(self, dtype: str | None = None, *, ieee_floats: bool = False) -> "Namespace":
        """A copy for an engine. Arrays that it makes from numbers alone have this dtype.

        With `ieee_floats`, the numbers that it returns are `ieee.Float`s.
        """
        other = copy(self)
        other._dtype, other._ieee = dtype, ieee_floats
        return other

    def _function(self, name: str) -> Callable[..., Any]:
        return self._overrides.get(name) or getattr(self._module, name)

    def _apply(self, name: str, *operands: Array) -> Array:
        for operand in operands:
            if not isinstance(operand, (float, int, complex)):
                return self._function(name)(*operands)
        number = _ON_NUMBERS[name](*operands)
        return ieee(number) if self._ieee else number

    def abs(self, x: Array) -> Array:
        return self._apply("abs", x)

    def cos(self, x: Array) -> Array:
        return self._apply("cos", x)

    def exp(self, x: Array) -> Array:
        return self._apply("exp", x)

    def expm1(self, x: Array) -> Array:
        return self._apply("expm1", x)

    def floor(self, x: Array) -> Array:
        return self._apply("floor", x)

    def isfinite(self, x: Array) -> Array:
        return self._apply("isfinite", x)

    def log(self, x: Array) -> Array:
        return self._apply("log", x)

    def sign(self, x: Array) -> Array:
        return self._apply("sign", x)

    def sqrt(self, x: Array) -> Array:
        return self._apply("sqrt", x)

    def tanh(self, x: Array) -> Array:
        return self._apply("tanh", x)

    def maximum(self, a: Array, b: Array) -> Array:
        return self._apply("maximum", a, b)

    def minimum(self, a: Array, b: Array) -> Array:
        return self._apply("minimum", a, b)

    def clip(self, x: Array, low: Array, high: Array) -> Array:
        return self.minimum(self.maximum(x, low), high)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        """Choose by value. Use it wherever a choice depends on an array, a number or `h.t`."""
        if isinstance(condition, bool):
            chosen = a if condition else b
            return ieee(chosen) if self._ieee else chosen
        chosen = self._function("where")(condition, plain(a), plain(b))
        if self._dtype and isinstance(a, int | float) and isinstance(b, int | float):
            return self.astype(chosen, self._dtype)
        return chosen

    def astype(self, x: Array, dtype: str) -> Array:
        """Cast to the dtype of this name. Engines use it; rules get arrays already widened."""
        return self._function("astype")(x, dtype)

    def add_unless(self, x: Array, addend: Array, excess: Array, slack: float) -> Array:
        """`x + addend`, or `x` where `excess` passes `slack` or is NaN. Engines use it."""
        if "add_unless" in self._overrides:
            return self._function("add_unless")(x, addend, excess, slack)
        return self.where(excess <= slack, x + addend, x)

    # The rest need a whole tensor, so only a rule with `elementwise=False` may call them.

    def norm(self, x: Array) -> Array:
        """The L2 norm of all of a tensor's values."""
        return self._function("norm")(x)

    def lerp(self, start: Array, end: Array, share: Array) -> Array:
        """`start + share * (end - start)`, in one pass where the framework has it."""
        if "lerp" in self._overrides:
            return self._function("lerp")(start, end, share)
        return (1 - share) * start + share * end

    # These two may overwrite an operand: on a CPU, a second large temporary costs page faults.

    def add_scaled(self, spent: Array, x: Array, factor: Array) -> Array:
        """`spent + factor * x`. Do not use `spent` again."""
        if "add_scaled" in self._overrides:
            return self._function("add_scaled")(spent, x, factor)
        return spent + factor * x

    def divide_floored(self, x: Array, spent: Array, floor: float) -> Array:
        """`x / maximum(spent, floor)`, for tensors of one shape. Do not use `spent` again."""
        if "divide_floored" in self._overrides:
            return self._function("divide_floored")(x, spent, floor)
        return x / self.maximum(spent, floor)

    def resolution(self, x: Array) -> float:
        """The machine epsilon of a float32 or float64 tensor."""
        return 2.0**-52 if "64" in (self._dtype or str(x.dtype)) else 2.0**-23

    def mean(self, x: Array, axis: int) -> Array:
        """The mean along one axis, which is kept with length 1."""
        return self._function("mean")(x, axis=axis, keepdims=True)

    def reshape(self, x: Array, shape: tuple[int, ...]) -> Array:
        return self._function("reshape")(x, shape)

    def permute_dims(self, x: Array, axes: tuple[int, ...]) -> Array:
        return self._function("permute_dims")(x, axes)


NUMBERS = Namespace()
"""The namespace for Python numbers alone."""
