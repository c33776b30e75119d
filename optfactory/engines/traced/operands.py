"""The operands that formulas see when traced, which keep scalar work out of the tensor work.

Each parameter has its own step count, so its own bias corrections. Traced one by one, those
would cost more to compile than the update does. So a batch of parameters keeps its counts in one
vector, arithmetic on such numbers is traced once, and a parameter's element is picked out only
where a number meets a tensor.
"""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from optfactory.rules import Array, Namespace

Pick: TypeAlias = Callable[[Array], Array]


class ArrayFunctions:
    """A framework's functions under NumPy's names: those in `overrides`, else in `module`.

    Needed are those of `Namespace` but `norm` and `lerp`, and `asarray(values, dtype)`, `sum`,
    `max`, `zeros_like`, `concatenate`, `split` and `take`. Dtypes are given by name. The operands
    of one call are always arrays of one dtype, apart from conditions and indices.
    """

    def __init__(self, module: Any, **overrides: Callable[..., Any]) -> None:
        self._module = module
        self.__dict__.update(overrides)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._module, name)


def dtype_name(array: Array) -> str:
    """The name of an array's dtype, which every framework prints with its own decoration."""
    found = re.search(r"bool|(b?float|u?int|complex)\d+\w*", str(array.dtype))
    return found[0] if found else str(array.dtype)


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Operand", *other: Array) -> "Operand":
        return self.trace.call(function, *((*other, self) if reflected else (self, *other)))

    return method


class Operand:
    """A tensor, with the function that picks its numbers from a vector; or, without, a number."""

    __slots__ = ("array", "pick", "trace")

    def __init__(self, trace: "Trace", array: Array, pick: Pick | None = None) -> None:
        self.trace, self.array, self.pick = trace, array, pick

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> str:
        return dtype_name(self.array)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __bool__(self) -> bool:
        raise TypeError("A rule or schedule cannot branch on a traced value. Use xp.where.")

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __and__, __rand__ = _operator(operator.and_), _operator(operator.and_, True)
    __or__, __ror__ = _operator(operator.or_), _operator(operator.or_, True)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __neg__, __matmul__ = _operator(operator.neg), _operator(operator.matmul)
    __abs__, __invert__ = _operator(operator.abs), _operator(operator.invert)


class Trace:
    """One traced update: makes operands, and remembers the arithmetic done on numbers."""

    def __init__(self, functions: ArrayFunctions, wide: str) -> None:
        self._functions, self._wide = functions, wide
        # The operands are kept beside each result, so that their ids stay theirs.
        self._known: dict[tuple[Any, ...], tuple[Operand, Any]] = {}
        self.xp = Namespace(self)

    def __getattr__(self, name: str) -> Callable[..., Operand]:
        getattr(self._functions, name)
        return partial(self.call, name)

    def norm(self, x: Operand) -> Array:
        return self.xp.sqrt(self.call("sum", x * x))

    def number(self, value: Array, dtype: str | None = None) -> Array:
        """A scalar, or a vector with one element per parameter. A Python number stays as it is."""
        if isinstance(value, int | float):
            return value
        return Operand(self, self._cast(value, dtype) if dtype else value)

    def array(self, value: Array, dtype: str) -> Array:
        """The framework's array for an operand or a Python number."""
        if isinstance(value, Operand):
            return self._cast(value.array, dtype)
        return self._functions.asarray(value, dtype)

    def call(self, function: Any, *operands: Array, **options: Any) -> Operand:
        """Apply an operator, or the framework's function of this name."""
        pick = next((x.pick for x in operands if isinstance(x, Operand) and x.pick), None)
        if pick:
            return Operand(self, self._evaluate(function, operands, options, pick), pick)
        key = function, *((id(x),) if isinstance(x, Operand) else x for x in operands)
        if key not in self._known:
            result = Operand(self, self._evaluate(function, operands, options, None))
            self._known[key] = result, operands
        return self._known[key][0]

    def _evaluate(self, function: Any, operands: Any, options: Any, pick: Pick | None) -> Array:
        arrays = [x.array if isinstance(x, Operand) else x for x in operands]
        strict = isinstance(function, str) and function in ("where", "maximum", "minimum")
        for index, x in enumerate(operands):
            if isinstance(x, Operand) and pick and not x.pick:
                arrays[index] = pick(x.array) if x.ndim else x.array
                if dtype_name(x.array) != "bool":
                    arrays[index] = self._cast(arrays[index], self._dtype_among(operands))
            elif strict and not isinstance(x, Operand):
                arrays[index] = self._functions.asarray(x, self._dtype_among(operands))
        if isinstance(function, str):
            function = getattr(self._functions, function)
        return function(*arrays, **options)

    def _dtype_among(self, operands: Any) -> str:
        """The dtype of the first tensor among these, else of the first number."""
        arrays = sorted((x for x in operands if isinstance(x, Operand)), key=lambda x: not x.pick)
        names = (dtype_name(x.array) for x in arrays)
        return next((name for name in names if name != "bool"), self._wide)

    def _cast(self, array: Array, dtype: str) -> Array:
        return array if dtype_name(array) == dtype else self._functions.astype(array, dtype)
