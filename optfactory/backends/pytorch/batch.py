"""Many tensors as one operand, which records a formula for `foreach.write` to run."""

import operator
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NoReturn

import torch

from optfactory.errors import EngineError
from optfactory.rules import Namespace


def _foreach(name: str) -> Callable[..., "Batch"]:
    return lambda *operands: Batch((), name, operands)


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what has no `_foreach` form. Without a `Batch` among the operands, it is just called."""

    def one_by_one(*operands: Any) -> list[Any]:
        columns = [x if isinstance(x, list | tuple) else repeat(x) for x in operands]
        return list(map(function, *columns))

    def record(*operands: Any) -> Any:
        batched = any(isinstance(operand, Batch) for operand in operands)
        return Batch((), one_by_one, operands) if batched else function(*operands)

    return record


def cast(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    """Copies in another dtype. On a GPU, `Tensor.to` would launch a kernel for each."""
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


class Batch:
    """Tensors of one dtype and device, or an operation that is yet to give some."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], op: Any = None, operands: tuple[Any, ...] = ()
    ) -> None:
        self.tensors, self.op, self.operands = tensors, op, operands

    __add__ = __radd__ = _foreach("add")
    __mul__ = __rmul__ = _foreach("mul")
    __abs__ = _foreach("abs")
    __lt__, __le__, __eq__ = _each(operator.lt), _each(operator.le), _each(operator.eq)
    __gt__, __ge__, __ne__ = _each(operator.gt), _each(operator.ge), _each(operator.ne)
    __and__ = __rand__ = _each(operator.and_)
    __or__ = __ror__ = _each(operator.or_)
    __rpow__ = _each(lambda exponent, base: base**exponent)

    def __neg__(self) -> Any:
        return self * -1.0

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, number: float) -> Any:
        return -self + number

    def __truediv__(self, other: Any) -> Any:
        is_number = not isinstance(other, Batch) and abs(other) > 1e-30
        return self * (1 / other) if is_number else Batch((), "div", (self, other))

    def __rtruediv__(self, number: float) -> Any:
        return Batch((), "reciprocal", (self,)) * number

    def __pow__(self, power: Any) -> Any:
        is_square = not isinstance(power, Batch) and power == 2
        return self * self if is_square else Batch((), "pow", (self, power))

    def __bool__(self) -> NoReturn:
        raise EngineError("The rule branches on an array's values. It should use xp.where.")


def on_stacks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a formula for one whole tensor take batches of tensors of one shape."""

    def run(grad: Batch, param: Batch, state: dict[str, Batch]) -> tuple[Batch, dict[str, Any]]:
        numbers = {}

        def one(*operands: Any) -> tuple[Any, dict[str, Any]]:
            increment, changed = function(*operands)
            numbers.update({k: x for k, x in changed.items() if not torch.is_tensor(x)})
            return increment, {k: x for k, x in changed.items() if k not in numbers}

        grads, params, *slots = (
            torch.stack(list(x.tensors)) for x in (grad, param, *state.values())
        )
        increment, changed = torch.vmap(one)(grads, params, dict(zip(state, slots, strict=True)))
        batches = {name: Batch(stack.unbind()) for name, stack in changed.items()}
        return Batch(increment.unbind()), batches | numbers

    return run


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


def _astype(x: Any, name: str) -> Any:
    dtype = getattr(torch, name)
    return Batch((), cast, (x, dtype)) if isinstance(x, Batch) else x.to(dtype)


XP = Namespace(
    torch,
    **{name: _unary(name) for name in "abs cos exp expm1 floor log sign sqrt tanh".split()},
    maximum=_extremum("clamp_min"),
    minimum=_extremum("clamp_max"),
    isfinite=_each(torch.isfinite),
    where=_each(_where),
    astype=_astype,
    norm=torch.linalg.vector_norm,
    permute_dims=torch.permute,
    add_scaled=lambda spent, x, factor: spent.add_(x, alpha=factor),
    divide_floored=lambda x, spent, floor: spent.clamp_min_(floor).reciprocal_().mul_(x),
)
