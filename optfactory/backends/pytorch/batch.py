"""Many tensors as one operand, so that a formula runs through PyTorch's `_foreach` operations."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from optfactory.errors import EngineError
from optfactory.rules import Namespace


def each(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a function tensor by tensor. Without a `Batch` among the operands, just call it."""
    size = next((len(x.tensors) for x in operands if isinstance(x, Batch)), None)
    if size is None:
        return function(*operands)
    columns = [x.tensors if isinstance(x, Batch) else [x] * size for x in operands]
    return Batch(list(map(function, *columns)))


def _foreach(name: str) -> Callable[..., Any]:
    function = getattr(torch, f"_foreach_{name}")
    return lambda *operands: Batch(function(*(getattr(x, "tensors", x) for x in operands)))


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: each(function, *operands)


class Batch:
    """Tensors of one dtype and device."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = tensors

    __add__ = __radd__ = _foreach("add")
    __mul__ = __rmul__ = _foreach("mul")
    __sub__, __truediv__, __neg__ = _foreach("sub"), _foreach("div"), _foreach("neg")
    __pow__, __abs__ = _foreach("pow"), _foreach("abs")
    __lt__, __le__, __eq__ = _each(operator.lt), _each(operator.le), _each(operator.eq)
    __gt__, __ge__, __ne__ = _each(operator.gt), _each(operator.ge), _each(operator.ne)
    __and__ = __rand__ = _each(operator.and_)
    __or__ = __ror__ = _each(operator.or_)

    def __rsub__(self, number: float) -> Any:
        return -self + number

    def __rtruediv__(self, number: float) -> Any:
        return Batch(torch._foreach_reciprocal(list(self.tensors))) * number

    def __rpow__(self, number: float) -> Any:
        return each(operator.pow, number, self)

    def __bool__(self) -> NoReturn:
        raise EngineError("The rule branches on an array's values. It should use xp.where.")


def _unary(name: str) -> Callable[[Any], Any]:
    one, many = getattr(torch, name), _foreach(name)
    return lambda x: many(x) if isinstance(x, Batch) else one(x)


def _extremum(clamp: str) -> Callable[[Any, Any], Any]:
    """`torch.maximum` takes no Python number, and `clamp_min` does."""
    one, many = getattr(torch, clamp), _foreach(clamp)

    def extremum(a: Any, b: Any) -> Any:
        a, b = (b, a) if isinstance(a, int | float) else (a, b)
        return many(a, b) if isinstance(a, Batch) else one(a, b)

    return extremum


def _where(condition: torch.Tensor, a: Any, b: Any) -> torch.Tensor:
    if isinstance(a, int | float) and isinstance(b, int | float):
        # PyTorch would round two numbers to float32.
        wide = torch.float32 if condition.device.type == "mps" else torch.float64
        a = torch.full_like(condition, a, dtype=wide)
    return torch.where(condition, a, b)


XP = Namespace(
    torch,
    **{name: _unary(name) for name in "abs cos exp expm1 floor log sign sqrt tanh".split()},
    maximum=_extremum("clamp_min"),
    minimum=_extremum("clamp_max"),
    isfinite=_each(torch.isfinite),
    where=_each(_where),
    astype=_each(lambda x, dtype: x.to(getattr(torch, dtype))),
    norm=torch.linalg.vector_norm,
    permute_dims=torch.permute,
)
