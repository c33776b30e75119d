"""`xp`: the array functions that rules and schedules may call, on any framework."""

import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

from optfactory.errors import PluginError
from optfactory.rules.ieee import ieee, plain

Array: TypeAlias = Any
"""A framework's array, a symbolic operand, or a Python number."""

Values: TypeAlias = SimpleNamespace
"""Named values read as attributes: a rule's `h` and `state`."""

UNREHEARSED = (
    "The rule calls xp.total where it did not when it was built. Call it only in update, whatever "
    "the shape, and ahead of any function that is not xp's."
)

_NUMBER_TYPES = float, int, complex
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


def is_number(x: Array) -> bool:
    """Whether this is a Python number, and no array."""
    return isinstance(x, _NUMBER_TYPES)


class Namespace:
    """Array API names that also take Python numbers, and keep the dtype of their arrays.

    A call on numbers alone gives a number, in double precision. Any other call goes to the
    function of that name in `overrides`, else in `module`. Arrays also support `+ - * / **`,
    comparisons, `&` and `|`; in a matrix rule also `@`, `.shape` and `.ndim`.
    """

    _dtype: str | None = None
    _ieee = False
    _keeps_shapes = False
    _check: Callable[[str, bool], None] | None = None

    def __init__(self, module: Any = None, **overrides: Callable[..., Any]) -> None:
        self._module = module
        self._overrides = overrides

    def working_in(self, dtype: str | None = None, *, ieee_floats: bool = False) -> "Namespace":
        """A copy for an engine. Arrays that it makes from numbers alone have this dtype.

        With `ieee_floats`, the numbers that it returns are `ieee.Float`s.
        """
        return self._with(_dtype=dtype, _ieee=ieee_floats)

    def with_functions(self, **overrides: Callable[..., Any]) -> "Namespace":
        """A copy for an engine, with these functions in place of its own."""
        return self._with(_overrides=self._overrides | overrides)

    def checked_by(self, check: Callable[[str, bool], None] | None, sums: bool) -> "Namespace":
        """A copy for one rule, which may take `sums`.

        `check(what, is_sum)` hears of each call that needs a whole tensor, and may raise.
        """
        return self._with(_check=check, _keeps_shapes=sums)

    def _with(self, **attributes: Any) -> "Namespace":
        other = Namespace()
        other.__dict__ = self.__dict__ | attributes
        return other

    def _uses(self, name: str, is_sum: bool = False) -> None:
        if self._check:
            self._check(f"xp.{name}", is_sum)

    def _function(self, name: str) -> Callable[..., Any]:
        return self._overrides.get(name) or getattr(self._module, name)

    def _apply(self, name: str, *operands: Array) -> Array:
        for operand in operands:
            if not isinstance(operand, _NUMBER_TYPES):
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
            chosen, other = (a, b) if condition else (b, a)
            if self._keeps_shapes and is_number(chosen) and not is_number(other):
                return self.where(other == other, chosen, chosen)  # A sum counts it per value.
            return ieee(chosen) if self._ieee else chosen
        chosen = self._function("where")(condition, plain(a), plain(b))
        if self._dtype and isinstance(a, int | float) and isinstance(b, int | float):
            return self.astype(chosen, self._dtype)
        return chosen

    def astype(self, x: Array, dtype: str) -> Array:
        """Cast to the dtype of this name. Engines use it; rules get arrays already widened."""
        return self._function("astype")(x, dtype)

    def on_bits(self, function: Callable[..., Array], *operands: Array) -> Array:
        """For engines: `function(raw, *operands)`, value by value, on the framework's own arrays.

        `raw` has `view`, `astype`, `clip` and `right_shift`, and int32 arrays also support `^`.
        """
        return self._function("on_bits")(function, *operands)

    def positions(self, x: Array) -> Array:
        """For engines: each value's index in its flattened tensor, as int32."""
        return self._function("positions")(x)

    def computed_once(self, x: Array) -> Array:
        """For engines: the same array, which a compiler should not compute anew for each use."""
        return self._overrides["computed_once"](x) if "computed_once" in self._overrides else x

    def lerp(self, start: Array, end: Array, share: Array) -> Array:
        """`start + share * (end - start)`, in one pass where the framework has it."""
        if "lerp" in self._overrides:
            return self._function("lerp")(start, end, share)
        return (1 - share) * start + share * end

    def finite(self, x: Array) -> Array:
        """`x`, with 0 where it is not finite, so that a mask's infinite weight stays infinite."""
        if "finite" in self._overrides and not is_number(x):
            return self._function("finite")(x)
        return self.where(self.isfinite(x), x, 0.0)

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

    # Reductions, for a rule that is not `elementwise`. A number counts as a tensor of one value.

    def sum(self, x: Array) -> Array:
        """The sum of all of a tensor's values."""
        self._uses("sum", True)
        return x if is_number(x) else self._function("sum")(self._counted(x))

    def norm(self, x: Array) -> Array:
        """The L2 norm of all of a tensor's values."""
        self._uses("norm", True)
        return self.abs(x) if is_number(x) else self._function("norm")(self._counted(x))

    def mean(self, x: Array, axis: int | None = None) -> Array:
        """The mean of all of a tensor's values, which is 0 if it has none.

        In a matrix rule, it may be along one `axis`, which is kept with length 1.
        """
        self._uses("mean", axis is None)
        if axis is not None:
            return self._function("mean")(x, axis=axis, keepdims=True)
        return x if is_number(x) else self.sum(x) / self._overrides.get("size", _size)(x)

    def mean_squares(self, x: Array, *axes: int) -> list[Array]:
        """`mean(x * x, axis)` for each of these axes, in a matrix rule."""
        self._uses("mean_squares")
        if "mean_squares" in self._overrides:
            return list(self._function("mean_squares")(x, *axes))
        square = x * x
        return [self.mean(square, axis) for axis in axes]

    def total(self, x: Array) -> Array:
        """The sum over every parameter of this rule that has a gradient, on every rank."""
        self._uses("total", True)
        if "total" not in self._overrides:
            raise PluginError(UNREHEARSED)
        return self._function("total")(self._counted(x))

    def _counted(self, x: Array) -> Array:
        """Frameworks sum a comparison in integers."""
        return self.where(x, 1.0, 0.0) if "bool" in str(getattr(x, "dtype", "")) else x

    # The rest are for matrix rules.

    def reshape(self, x: Array, shape: tuple[int, ...]) -> Array:
        self._uses("reshape")
        return self._function("reshape")(x, shape)

    def permute_dims(self, x: Array, axes: tuple[int, ...]) -> Array:
        self._uses("permute_dims")
        return self._function("permute_dims")(x, axes)

    def matrix_transpose(self, x: Array) -> Array:
        """Swap the last two axes."""
        return self.permute_dims(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))

    def is_accelerated(self, x: Array) -> bool:
        """Whether the tensor is known to be on a GPU, where `narrowed` ones multiply faster."""
        self._uses("is_accelerated")
        return "is_accelerated" in self._overrides and bool(self._function("is_accelerated")(x))

    def narrowed(self, x: Array) -> Array:
        """The tensor in bfloat16, for `@` and `add_product`. Return only what is `widened` again.

        A framework without bfloat16 rounds the values, and keeps their dtype.
        """
        self._uses("narrowed")
        if "narrowed" in self._overrides:
            return self._function("narrowed")(x)
        # Veltkamp's splitting, which keeps the first 8 bits.
        unit = self.resolution(x) * 2**7
        small = x * unit
        spread = x + small
        return (spread - (spread - small)) / unit

    def widened(self, x: Array) -> Array:
        """A `narrowed` tensor in the gradient's dtype. Any other stays as it is."""
        self._uses("widened")
        if "widened" in self._overrides:
            return self._function("widened")(x)
        return self.astype(x, self._dtype) if self._dtype and _is_narrow(x) else x

    def eye_like(self, x: Array) -> Array:
        """The identity matrix with as many rows as `x`, or as each matrix in it, in its dtype."""
        self._uses("eye_like")
        return self._function("eye_like")(x)

    def symmetric_product(self, a: Array, b: Array) -> Array:
        """`a @ b` for stacks of one length, where that is known to be symmetric.

        A framework may compute one triangle, and mirror it.
        """
        self._uses("symmetric_product")
        if "symmetric_product" in self._overrides:
            return self._function("symmetric_product")(a, b)
        return a @ b

    def add_product(
        self, x: Array, a: Array, b: Array, keep: float, factor: float = 1, symmetric: bool = False
    ) -> Array:
        """`keep * x + factor * (a @ b)`, with `keep` and `factor` never rounded to bfloat16.

        For `narrowed` operands, the result may be either narrow or wide.
        """
        self._uses("add_product")
        if "add_product" in self._overrides and _is_narrow(x):
            return self._function("add_product")(x, a, b, keep, factor)
        product = self.widened(self.symmetric_product(a, b) if symmetric else a @ b)
        if factor != 1:
            product *= factor
        return self.add_scaled(product, self.widened(x), keep)

    def argsort(self, x: Array, axis: int = -1, descending: bool = False) -> Array:
        """The indices that sort the values along an axis. Equal values keep their order."""
        self._uses("argsort")
        return self._function("argsort")(-x if descending else x, axis=axis)

    def take(self, x: Array, indices: Array, axis: int = 0) -> Array:
        """The slices at these indices: a vector from `argsort`, or a list or range."""
        if isinstance(indices, list | tuple | range):
            indices = [range(x.shape[axis])[index] for index in indices]
        self._uses("take")
        return self._function("take")(x, indices, axis=axis)

    def take_along_axis(self, x: Array, indices: Array, axis: int = -1) -> Array:
        """`take` for a stack: `indices` has as many axes as `x`, and broadcasts against it."""
        self._uses("take_along_axis")
        return self._function("take_along_axis")(x, indices, axis=axis)

    def cond(
        self, condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        """Call one of two functions, which return an array or a tuple of arrays of equal shapes."""
        self._uses("cond")
        if "cond" in self._overrides and not is_number(condition):
            return self._function("cond")(condition, if_true, if_false)
        return if_true() if condition else if_false()

    def eigh(self, x: Array) -> tuple[Array, Array]:
        """A symmetric matrix's eigenvalues, ascending, and its eigenvectors as columns."""
        vectors, _, values = self._decomposed("eigh", x, lambda w, v: (v, None, w))
        return values, vectors

    def qr(self, x: Array) -> tuple[Array, Array]:
        """`q` with orthonormal columns, and the upper triangular `r`, whose product is `x`."""
        q, r, _ = self._decomposed("qr", x, lambda q, r: (q, r, None))
        return q, r

    def svd(self, x: Array) -> tuple[Array, Array, Array]:
        """`u`, the descending singular values and `vh`, each with `min(rows, columns)` of them."""
        u, vh, s = self._decomposed("svd", x, lambda u, s, vh: (u, vh, s), full_matrices=False)
        return u, s, vh

    def _decomposed(
        self, name: str, x: Array, ordered: Callable[..., Any], **keywords: Any
    ) -> tuple[Array, Array, Array]:
        """A basis in columns, the factor that goes with it in rows, and the spectrum.

        Frameworks differ in the basis's signs, and in whether NaN raises. Here the cubes of each
        column have a positive sum, and NaN gives NaN.
        """
        self._uses(name)
        decompose = self._overrides.get(name) or getattr(self._module.linalg, name)
        spoilt = self.sum(x) * 0.0
        finite = x if name == "qr" else self.where(self.isfinite(x), x, 0.0)  # It never raises.
        columns, rows, values = ordered(*decompose(finite, **keywords))
        cubes = columns * columns
        cubes *= columns
        signs = self.where(self.mean(cubes, -2) < 0, -1.0, 1.0) + spoilt
        columns *= signs
        if rows is not None:
            rows *= self.reshape(signs, (*signs.shape[:-2], signs.shape[-1], 1))
        return columns, rows, None if values is None else values + spoilt


def _is_narrow(x: Array) -> bool:
    return "bfloat16" in str(getattr(x, "dtype", ""))


def _size(x: Array) -> int:
    return max(math.prod(x.shape), 1)


NUMBERS = Namespace()
"""The namespace for Python numbers alone."""
