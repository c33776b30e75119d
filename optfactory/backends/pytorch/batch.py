"""Many tensors as one operand, which records a formula for `foreach.write` to run.

Uses private interfaces: `torch._foreach_*`, on which torch.optim is built too.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from optfactory.errors import EngineError
from optfactory.rules import Namespace

_LARGEST = torch.finfo(torch.float32).max


def _foreach(name: str) -> Callable[..., "Batch"]:
    return lambda *operands: Batch((), name, operands)


def fitted(x: Any, dtype: torch.dtype) -> Any:
    """PyTorch refuses a number that overflows float32, where the other engines round it."""
    overflows = isinstance(x, float) and abs(x) > _LARGEST and dtype != torch.float64
    return math.copysign(math.inf, x) if overflows else x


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
        if complex in map(type, operands):
            raise FloatingPointError("A negative number was raised to a fractional power.")
        self.tensors, self.op, self.operands = tensors, op, operands

    __add__ = __radd__ = _foreach("add")
    __mul__ = __rmul__ = _foreach("mul")
    __abs__ = _foreach("abs")
    __lt__, __le__, __eq__ = _each(operator.lt), _each(operator.le), _each(operator.eq)
    __gt__, __ge__, __ne__ = _each(operator.gt), _each(operator.ge), _each(operator.ne)
    __and__ = __rand__ = _each(operator.and_)
    __or__ = __ror__ = _each(operator.or_)
    __rpow__ = _each(lambda exponent, base: fitted(base, exponent.dtype) ** exponent)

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

        def one(*operands: Any) -> dict[str, Any]:
            increment, changed = function(*operands)
            results = {"": increment, **changed}
            numbers.update({k: x for k, x in results.items() if not torch.is_tensor(x)})
            return {k: x for k, x in results.items() if k not in numbers}

        grads, params, *slots = (
            torch.stack(list(x.tensors)) for x in (grad, param, *state.values())
        )
        stacks = torch.vmap(one)(grads, params, dict(zip(state, slots, strict=True)))
        results = {name: Batch(stack.unbind()) for name, stack in stacks.items()} | numbers
        return results.pop(""), results

    return run


def _unary(name: str) -> Callable[[Any], Any]:
    one, many = getattr(torch, name), _foreach(name)
    return lambda x: many(x) if isinstance(x, Batch) else one(x)


def _extremum(clamp: str) -> Callable[[Any, Any], Any]:
    """`torch.maximum` takes no Python number, and `clamp_min` does."""
    one, many = getattr(torch, clamp), _foreach(clamp)

    def extremum(a: Any, b: Any) -> Any:
        a, b = (b, a) if isinstance(a, int | float) else (a, b)
        return many(a, b) if isinstance(a, Batch) else one(a, fitted(b, a.dtype))

    return extremum


def _where(condition: torch.Tensor, a: Any, b: Any) -> torch.Tensor:
    if condition.dtype != torch.bool:  # A product of comparisons.
        condition = condition != 0
    if torch.is_tensor(a) != torch.is_tensor(b):
        dtype = (a if torch.is_tensor(a) else b).dtype
        a, b = fitted(a, dtype), fitted(b, dtype)
    elif not torch.is_tensor(a) and (a, b) == (1, 0):
        return condition.float()
    elif not torch.is_tensor(a):
        # PyTorch would round two numbers to float32.
        wide = torch.float32 if condition.device.type == "mps" else torch.float64
        a = torch.full_like(condition, a, dtype=wide)
    return torch.where(condition, a, b)


_plain_sign, _maximum, _minimum = _unary("sign"), _extremum("clamp_min"), _extremum("clamp_max")
_GENERIC = Namespace(torch, maximum=_maximum)


def _sign(x: Any) -> Any:
    """PyTorch's sign of NaN is 0, which would hide a spoilt gradient."""
    sign = _plain_sign(x)
    return _minimum(_maximum(x, sign), sign)


def _are_alike(a: Any, b: Any) -> bool:
    """Whether PyTorch's combined operations take these two, and the first can hold the result."""
    tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return tensors and a.dtype == b.dtype and a.is_floating_point() and a.shape == b.shape


def _is_modest(factor: Any) -> bool:
    return isinstance(factor, int | float) and abs(factor) < _LARGEST


def _lerp(start: Any, end: Any, share: Any) -> Any:
    direct = _are_alike(start, end) and _is_modest(share)
    return (torch.lerp if direct else _GENERIC.lerp)(start, end, share)


def _add_scaled(spent: Any, x: Any, factor: Any) -> Any:
    direct = _are_alike(spent, x) and _is_modest(factor)
    return spent.add_(x, alpha=factor) if direct else _GENERIC.add_scaled(spent, x, factor)


def _divide_floored(x: Any, spent: Any, floor: Any) -> Any:
    if _are_alike(spent, x) and _is_modest(floor):
        spent.clamp_min_(floor)
        # A new tensor costs a CPU more than a second pass does, and a GPU nothing.
        return spent.reciprocal_().mul_(x) if x.is_cpu else x / spent
    return _GENERIC.divide_floored(x, spent, floor)


def _mean_squares(x: torch.Tensor, *axes: int) -> list[torch.Tensor]:
    if x.is_cpu:  # Its norm along an axis is slower than storing the squares.
        return _GENERIC.mean_squares(x, *axes)
    return [torch.linalg.vector_norm(x, dim=i, keepdim=True) ** 2 / x.shape[i] for i in axes]


def _symmetric_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """On a CPU, compute a few strips from the diagonal on, and mirror them."""
    size = a.shape[-2]
    # Mirroring costs the same however short the sums are, and in 16 bits they are fast.
    if size < 256 or a.shape[-1] < (256 if a.element_size() > 2 else 1024) or not a.is_cpu:
        return a @ b
    height = -(-size // min(size // 128, 12))
    product = a.new_empty(*a.shape[:-2], size, size)
    for start in range(0, size, height):
        stop = start + height
        strip = a[..., start:stop, :] @ b[..., start:]
        product[..., start:stop, start:] = strip
        product[..., stop:, start:stop] = strip[..., height:].mT
    return product


def _eigh(x: torch.Tensor) -> list[torch.Tensor]:
    """In float32 it fails to converge where many rows are zero, as they are for an embedding."""
    return [part.to(x.dtype) for part in torch.linalg.eigh(x if x.is_mps else x.double())]


def _take_along_axis(x: torch.Tensor, indices: torch.Tensor, axis: int) -> torch.Tensor:
    """`take_along_dim` would make an index for each value, to allow for negative ones."""
    shape = list(x.shape)
    shape[axis] = indices.shape[axis]
    return x.gather(axis, indices.expand(shape))


class _AddProduct(torch.autograd.Function):
    """One `baddbmm`, even on a stack. `vmap` would take it apart, and round each part."""

    @staticmethod
    def forward(x: Any, a: Any, b: Any, keep: float, factor: float) -> Any:
        if not factor:  # In bfloat16 on a CPU, `baddbmm` would then leave out `keep`.
            return keep * x
        stacks = (y.reshape(-1, *y.shape[-2:]) for y in (x, a, b))
        return torch.baddbmm(*stacks, beta=keep, alpha=factor).reshape(x.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is differentiated."""

    @staticmethod
    def vmap(info: Any, axes: Any, *operands: Any) -> Any:
        x, a, b = (
            y.expand(info.batch_size, *y.shape) if axis is None else y.movedim(axis, 0)
            for y, axis in zip(operands[:3], axes, strict=False)
        )
        return _AddProduct.forward(x, a, b, *operands[3:]), 0


def _on_bits(function: Callable[..., Any], *operands: Any) -> Any:
    """Few operations on integers have a `_foreach` form, so many tensors are joined."""
    if not isinstance(operands[0], Batch):
        return function(_RAW, *operands)

    def run(*columns: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        likes, sizes = columns[0], [x.numel() for x in columns[0]]
        if len(likes) == 1 or (likes[0].is_cpu and sum(sizes) > 2**15 * len(sizes)):
            return list(map(partial(function, _RAW), *columns))
        joined = function(_RAW, *(torch.cat([x.reshape(-1) for x in own]) for own in columns))
        return [x.view(like.shape) for x, like in zip(joined.split(sizes), likes, strict=True)]

    return Batch((), run, operands)


def _astype(x: Any, name: str) -> Any:
    dtype = getattr(torch, name)
    return Batch((), cast, (x, dtype)) if isinstance(x, Batch) else x.to(dtype)


_RAW = SimpleNamespace(
    view=lambda x, dtype: x.view(getattr(torch, dtype)),
    astype=_astype,
    clip=torch.clamp,
    right_shift=operator.rshift,
)

XP = Namespace(
    torch,
    **{name: _unary(name) for name in "abs cos exp expm1 floor log sqrt tanh".split()},
    sign=_sign,
    maximum=_maximum,
    minimum=_minimum,
    isfinite=_each(torch.isfinite),
    finite=_each(partial(torch.nan_to_num, nan=0.0, posinf=0.0, neginf=0.0)),
    where=_each(_where),
    astype=_astype,
    norm=torch.linalg.vector_norm,
    permute_dims=torch.permute,
    argsort=lambda x, axis: x.argsort(dim=axis, stable=True),
    take=lambda x, at, axis: x.index_select(axis, torch.as_tensor(at, device=x.device).long()),
    eigh=_eigh,
    take_along_axis=_take_along_axis,
    is_accelerated=lambda x: not x.is_cpu,
    narrowed=torch.Tensor.bfloat16,
    eye_like=lambda x: torch.eye(x.shape[-2], dtype=x.dtype, device=x.device),
    symmetric_product=_symmetric_product,
    add_product=_AddProduct.apply,
    lerp=_lerp,
    mean_squares=_mean_squares,
    on_bits=_on_bits,
    positions=lambda x: torch.arange(x.numel(), device=x.device).int().reshape(x.shape),
    add_scaled=_add_scaled,
    divide_floored=_divide_floored,
)
