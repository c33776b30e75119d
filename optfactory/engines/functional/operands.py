"""The operands that rules see when traced, which keep scalar work out of the tensor work.

Each parameter has its own step count, so its own bias corrections. Traced one by one, those
would cost more to compile than the update does. So a bucket of parameters keeps its counts in one
vector, arithmetic on such numbers is traced once, and a parameter's element is picked out only
where a number meets a tensor.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from optfactory.engines.functional.functions import ArrayFunctions, bare_name, dtype_name
from optfactory.rules import Array, Namespace
from optfactory.rules.ieee import plain

Pick: TypeAlias = Callable[[Array], Array]
Axes: TypeAlias = tuple[int, ...] | None

_CONDITIONS = {"where": 1, operator.and_: 2, operator.or_: 2, operator.invert: 1}
"""How many of a function's first operands are conditions. Any other is a number."""


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Operand", *other: Array) -> "Operand":
        return self.trace.call(function, *((*other, self) if reflected else (self, *other)))

    return method


class Operand:
    """A tensor, with the function that picks its numbers from a vector; or, without, a number.

    With `axes`, it stands for its array transposed. Compilers do not cancel the transposes around
    a formula, so they are put off until a reshape or a matrix product needs them.
    A tensor that is elementwise in others, or a sum, is `made_by` a method and its arguments.
    """

    __slots__ = ("array", "axes", "dtype", "made_by", "pick", "trace")

    def __init__(
        self,
        trace: "Trace",
        array: Array,
        pick: Pick | None = None,
        axes: Axes = None,
        made_by: tuple[Any, ...] = (),
    ) -> None:
        self.trace, self.array, self.pick, self.axes = trace, array, pick, axes
        self.dtype = bare_name(array.dtype)
        self.made_by = made_by if trace.records else ()

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.array.shape)
        return tuple(shape[axis] for axis in self.axes) if self.axes else shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __bool__(self) -> bool:
        raise TypeError("A rule or schedule cannot branch on a traced value. Use xp.where.")

    def __matmul__(self, other: "Operand") -> "Operand":
        return self.trace.matmul(self, other)

    @property
    def T(self) -> "Operand":
        return self.trace.permute_dims(self, tuple(reversed(range(self.ndim))))

    def __getitem__(self, index: Any) -> "Operand":
        return Operand(self.trace, self.trace.array(self, self.dtype)[index], self.pick)

    def __pow__(self, power: Array) -> "Operand":
        # Not every compiler turns a square into a product, or a half into a root.
        if isinstance(power, int | float) and power in (2, 0.5):
            return self.trace.call(*((operator.mul, self, self) if power == 2 else ("sqrt", self)))
        return self.trace.call(operator.pow, self, power)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __rpow__ = _operator(operator.pow, True)
    __and__, __rand__ = _operator(operator.and_), _operator(operator.and_, True)
    __or__, __ror__ = _operator(operator.or_), _operator(operator.or_, True)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __neg__, __pos__ = _operator(operator.neg), _operator(operator.pos)
    __abs__, __invert__ = _operator(operator.abs), _operator(operator.invert)


def _is_number(x: Array) -> bool:
    return type(x) is float or (type(x) is Operand and x.dtype != "bool")


class Trace:
    """One traced update: makes operands, and remembers the arithmetic done on numbers.

    `working` is the dtype of a tensor that is made from comparisons and numbers alone.
    `least_square` stands in for zeros in a tensor whose root is taken.
    """

    least_square: Array = 0.0
    records = False
    """Whether operands note what they are `made_by`, which keeps every temporary alive."""
    pick: Pick | None = None
    """That of the tensor which a rule is working on."""
    transposed_shape: tuple[int, ...] | None = None
    """Its shape, if it is a matrix that is stored transposed. So is a product of that shape."""

    def __init__(self, functions: ArrayFunctions, wide: str) -> None:
        self.functions, self.wide, self.working = functions, wide, wide
        # The operands are kept beside each result, so that their ids stay theirs.
        self._known: dict[tuple[Any, ...], tuple[Operand, Any]] = {}
        decompositions = {name: partial(self._decomposed, name) for name in ("eigh", "qr", "svd")}
        self.xp = Namespace(
            self,
            size=self.size,
            cond=self.cond,
            on_bits=lambda function, *x: self.call(partial(function, functions), *x),
            computed_once=partial(self.call, "computed_once"),
            is_accelerated=lambda x: functions.is_accelerated(),
            narrowed=lambda x: self._converted(x, "bfloat16"),
            widened=lambda x: self._converted(x, self.working) if x.dtype == "bfloat16" else x,
            **decompositions,
        )

    def __getattr__(self, name: str) -> Callable[..., Operand]:
        getattr(self.functions, name)
        return partial(self.call, name)

    def sqrt(self, x: Operand) -> Operand:
        least = self.least_square
        if x.pick and x.ndim and (isinstance(least, Operand) or least):
            x = self.call("where", x == 0.0, least, x)
        return self.call("sqrt", x)

    def sum(self, x: Operand) -> Operand:
        if not x.pick:
            return x
        return Operand(self, self.functions.sum(x.array), x.pick, made_by=(self.sum, x))

    def norm(self, x: Operand) -> Array:
        return self.xp.sqrt(self.sum(x * x))

    def size(self, x: Operand) -> int:
        return max(math.prod(x.shape), 1) if x.pick else 1

    def _converted(self, x: Operand, dtype: str) -> Operand:
        return Operand(self, self._cast(x.array, dtype), x.pick, x.axes)

    def eye_like(self, x: Operand) -> Operand:
        functions, size = self.functions, x.shape[-2]
        index = functions.asarray(list(range(size)), "int32")
        is_diagonal = functions.reshape(index, (size, 1)) == index
        return Operand(self, functions.astype(is_diagonal, x.dtype), x.pick)

    def positions(self, x: Operand) -> Operand:
        """With no reshaping, which would gather shards."""
        total, stride = self.functions.asarray(0, "int32"), 1
        for depth, n in enumerate(reversed(x.shape)):
            along = (np.arange(n) * stride).astype("int32").reshape(n, *[1] * depth)
            total, stride = total + self.functions.asarray(along, "int32"), stride * n
        return Operand(self, total, x.pick)

    def argsort(self, x: Operand, axis: int) -> Operand:
        return Operand(self, self.functions.argsort(self._laid_out(x, None), axis=axis), x.pick)

    def take(self, x: Operand, indices: Any, axis: int) -> Operand:
        chosen = self.array(indices, "int32")
        return Operand(
            self, self.functions.take(self._laid_out(x, None), chosen, axis=axis), x.pick
        )

    def take_along_axis(self, x: Operand, indices: Operand, axis: int) -> Operand:
        arrays = self._laid_out(x, None), self._laid_out(indices, None)
        return Operand(self, self.functions.take_along_axis(*arrays, axis=axis), x.pick)

    def _decomposed(self, name: str, x: Operand, **keywords: Any) -> list[Operand]:
        factors = getattr(self.functions.linalg, name)(self._laid_out(x, None), **keywords)
        return [Operand(self, factor, x.pick) for factor in factors]

    def cond(self, condition: Operand, *sides: Callable[[], Any]) -> Any:
        is_single: list[bool] = []

        def arrays(side: Callable[[], Any]) -> list[Array]:
            result = side()
            is_single.append(not isinstance(result, tuple | list))
            return [self.own(x) for x in ([result] if is_single[-1] else result)]

        test = self.own(self._typed(condition, True))
        chosen = self.functions.cond(
            test, *(partial(self.apart, partial(arrays, x)) for x in sides)
        )
        results = tuple(Operand(self, array, self.pick) for array in chosen)
        return results[0] if is_single[0] else results

    def apart(self, side: Callable[[], Any]) -> Any:
        """Call one side of a `cond`. What it traces is not there outside it."""
        known = dict(self._known)
        result = side()
        self._known = known
        return result

    def own(self, x: Array) -> Array:
        """The framework's array for a value of the current tensor, which may be a number."""
        if isinstance(x, Operand) and x.pick:
            return self._laid_out(x, None)
        array = self.array(x, "bool" if getattr(x, "dtype", "") == "bool" else self.working)
        return self.pick(array) if self.pick and len(array.shape) else array

    def mean(self, x: Operand, axis: int, keepdims: bool) -> Operand:
        mean = self.functions.mean(x.array, axis=x.axes[axis] if x.axes else axis, keepdims=True)
        return Operand(self, mean, x.pick, x.axes)

    def reshape(self, x: Operand, shape: tuple[int, ...]) -> Operand:
        if tuple(shape) == x.shape:
            return x
        return Operand(self, self.functions.reshape(self._laid_out(x, None), shape), x.pick)

    def matmul(self, a: Operand, b: Operand) -> Operand:
        like_param = a.ndim == b.ndim == 2 and (a.shape[0], b.shape[1]) == self.transposed_shape
        if like_param or a.axes == b.axes == (1, 0):
            product = self.functions.matmul(self._laid_out(b, (1, 0)), self._laid_out(a, (1, 0)))
            return Operand(self, product, a.pick, (1, 0))
        product = self.functions.matmul(self._laid_out(a, None), self._laid_out(b, None))
        return Operand(self, product, a.pick)

    def permute_dims(self, x: Operand, axes: tuple[int, ...]) -> Operand:
        order = tuple((x.axes or range(x.ndim))[axis] for axis in axes)
        return Operand(self, x.array, x.pick, None if list(order) == sorted(order) else order)

    def number(self, value: Array, dtype: str | None = None) -> Array:
        """A scalar, or a vector with one element per parameter. A Python number stays as it is."""
        if isinstance(value, int | float):
            return value
        return Operand(self, self._cast(value, dtype) if dtype else value)

    def array(self, value: Array, dtype: str) -> Array:
        """The framework's array for an operand or a Python number."""
        if isinstance(value, Operand):
            return self._cast(self._laid_out(value, None), dtype)
        return self.functions.asarray(plain(value), dtype)

    def call(self, function: Any, *operands: Array) -> Operand:
        """Apply an operator, or the framework's elementwise function of this name."""
        if (conditions := _CONDITIONS.get(function, 0)) or not all(map(_is_number, operands)):
            operands = tuple(self._typed(x, index < conditions) for index, x in enumerate(operands))
        tensors = [x for x in operands if isinstance(x, Operand) and x.pick]
        if tensors:
            pick, axes = tensors[0].pick, None
            if any(x.axes for x in tensors):
                largest = max(tensors, key=lambda x: math.prod(x.shape))
                axes = largest.axes if all(x.ndim in (0, largest.ndim) for x in tensors) else None
            array = self._evaluate(function, operands, pick, axes)
            return Operand(self, array, pick, axes, (self.call, function, *operands))
        if any(isinstance(x, float) for x in operands):  # Not every framework promotes a counter.
            operands = tuple(
                self.number(x.array, self.wide)
                if isinstance(x, Operand) and "int" in x.dtype
                else x
                for x in operands
            )
        key = function, *(id(x) if isinstance(x, Operand) else repr(x) for x in operands)
        if key not in self._known:
            self._known[key] = Operand(self, self._evaluate(function, operands)), operands
        return self._known[key][0]

    def _typed(self, x: Array, as_condition: bool) -> Array:
        """Frameworks differ in what they make of a truth value in arithmetic, and the reverse."""
        if isinstance(x, bool):
            return Operand(self, self.functions.asarray(x, "bool")) if as_condition else float(x)
        if not isinstance(x, Operand):
            return plain(x)
        dtype = x.dtype
        if as_condition and "float" in dtype:
            return x != 0.0
        return self.call("where", x, 1.0, 0.0) if dtype == "bool" and not as_condition else x

    def _evaluate(
        self, function: Any, operands: Any, pick: Pick | None = None, axes: Axes = None
    ) -> Array:
        takes_numbers = function not in ("where", "maximum", "minimum")

        def array(x: Array) -> Array:
            if not isinstance(x, Operand):
                return (
                    x if takes_numbers else self.functions.asarray(x, self._dtype_among(operands))
                )
            if x.pick or not pick:
                return self._laid_out(x, axes)
            own = pick(x.array) if x.ndim else x.array
            return own if x.dtype == "bool" else self._cast(own, self._dtype_among(operands))

        named = isinstance(function, str)
        return (getattr(self.functions, function) if named else function)(*map(array, operands))

    def _laid_out(self, x: Operand, axes: Axes) -> Array:
        """The array which, transposed by `axes`, is the operand."""
        if x.axes == axes or not x.ndim:
            return x.array
        own, wanted = x.axes or range(x.ndim), axes or range(x.ndim)
        order = tuple(own[wanted.index(axis)] for axis in range(x.ndim))
        return self.functions.permute_dims(x.array, order)

    def _dtype_among(self, operands: Any) -> str:
        """The dtype of the first tensor among these or, with none, of the first number."""
        arrays = [x for x in operands if isinstance(x, Operand)]
        tensors = [x for x in arrays if x.pick]
        names = (x.dtype for x in tensors or arrays)
        return next((x for x in names if x != "bool"), self.working if tensors else self.wide)

    def _cast(self, array: Array, dtype: str) -> Array:
        return array if dtype_name(array) == dtype else self.functions.astype(array, dtype)
