"""PyTorch's tensors, as the engines need them.

Uses private interfaces: `_DisableAutocast`,
`_foreach_norm`, `_is_zerotensor` for a tensor without memory, and the
`_indices` and `_values` of a sparse tensor that is not coalesced.
"""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optfactory.backends.pytorch import foreach, native
from optfactory.backends.pytorch.batch import XP, Batch, on_stacks
from optfactory.engines.in_place.device.vectors import wide_dtype
from optfactory.engines.in_place.library import FREED, Library, Rows, Watch, dense_order
from optfactory.engines.in_place.watch import PlainWatch
from optfactory.errors import EngineError, TargetError
from optfactory.rules import Array

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))

_PLAIN = {Tensor, torch.nn.Parameter}
_DESCRIPTION = attrgetter("shape", "dtype", "device")
_QUICK = Tensor.data_ptr, type, attrgetter("shape", "dtype"), Tensor.stride, Tensor.is_neg


class TorchTensors(Library):
    xp = XP
    bfloat16 = "bfloat16"

    def dtype(self, array: Tensor) -> str:
        return str(array.dtype).removeprefix("torch.")

    def device(self, array: Tensor) -> str:
        return str(array.device)

    def describe(self, arrays: Sequence[Tensor]) -> object:
        described = list(map(_DESCRIPTION, arrays))
        try:
            return described, [array.untyped_storage().nbytes() for array in arrays]
        except RuntimeError:  # Some tensor has no storage, as a sparse one has none.
            return described, list(map(self.is_freed, arrays))

    def without_autocast(self) -> Any:
        return torch._C._DisableAutocast()

    def is_freed(self, array: Any) -> bool:
        # A subclass with its own dispatch keeps its values elsewhere.
        plain = getattr(type(array), "__torch_dispatch__", None) is Tensor.__torch_dispatch__
        if not plain or torch.nn.parameter.is_lazy(array) or array.layout != torch.strided:
            return False
        has_memory = array.is_cpu or array.is_cuda or array.is_mps or array.is_xpu
        return has_memory and _lacks_memory(array) and not array._is_zerotensor()

    def gradient(self, name: str, grad: Array, param: Array, dtype: str, layout: bool) -> Array:
        ready = (
            type(grad) is Tensor
            and type(param) in _PLAIN
            and _DESCRIPTION(grad) == (param.shape, getattr(torch, dtype), param.device)
            and not layout
            and grad.layout == torch.strided
            and not _lacks_memory(grad)
        )
        return grad if ready else super().gradient(name, grad, param, dtype, layout)

    def as_rows(self, grad: Any) -> Rows | None:
        if type(grad) is Rows:
            return grad._replace(indices=grad.indices.contiguous(), values=grad.values.contiguous())
        if not getattr(grad, "is_sparse", False):  # A dense tensor takes no other sparse layout.
            return None
        indices, values = grad._indices().contiguous(), grad._values().contiguous().resolve_neg()
        return Rows(indices, values, grad.shape, grad, grad.is_coalesced())

    def densified(self, grad: Tensor) -> Tensor:
        return grad.to_dense()

    def coalesced(self, rows: Rows) -> Rows:
        if rows.distinct:
            return rows
        # A sum by index would use atomics on a GPU, and its replicas would drift apart.
        coo = torch.sparse_coo_tensor(*rows[:3], check_invariants=False).coalesce()
        return rows._replace(indices=coo._indices(), values=coo._values(), distinct=True)

    def address(self, array: Tensor) -> int:
        return array.data_ptr()

    def full(self, like: Tensor, shape: tuple[int, ...], dtype: str, value: float) -> Tensor:
        if shape == like.shape:
            return torch.full_like(like, value, dtype=getattr(torch, dtype), requires_grad=False)
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=like.device)

    def counter(self, value: Any) -> Tensor:
        ready = type(value) is Tensor and value.dtype == wide_dtype(value.device)
        if ready and value.shape == () and self.obstacle(value) is None:
            return value  # type: ignore[no-any-return]
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")

    def place_counters(
        self, state: dict[str, Array], names: Sequence[str], param: Tensor, on_device: bool
    ) -> None:
        for name in names:
            if on_device or not state[name].is_cpu:
                device = param.device if on_device else torch.device("cpu")
                with torch.inference_mode(False):
                    state[name] = state[name].to(device, wide_dtype(device))

    def conform(self, array: Tensor, like: Tensor, dtype: str, layout: bool) -> Tensor:
        if array.layout != torch.strided:
            array = array.to_dense()
        wanted = getattr(torch, dtype)
        self._check_memory(array)
        if not layout or (self.obstacle(array) is None and _order(array) == _order(like)):
            return array.to(like.device, wanted)
        return torch.empty_like(like, dtype=wanted, requires_grad=False).copy_(array.detach())

    def _check_memory(self, array: Tensor) -> None:
        if self.is_freed(array):
            raise TargetError(f"A tensor of shape {tuple(array.shape)} cannot be read: {FREED}.")

    def to_numpy(self, array: Tensor) -> Any:
        self._check_memory(array)
        return array.detach().cpu().numpy()

    def from_numpy(self, values: Any, like: Tensor) -> Tensor:
        return torch.from_numpy(np.require(values, requirements=["C", "A", "W"]))

    def as_real(self, array: Tensor) -> Tensor:
        self._check_memory(array)
        if array.is_conj():
            raise TargetError(
                f"A tensor of shape {tuple(array.shape)} is lazily conjugated, so it cannot be "
                "updated in place. Call resolve_conj() on it first."
            )
        return torch.view_as_real(array.detach())

    def as_complex(self, array: Tensor) -> Tensor:
        if array.stride(-1) != 1 or any(step % 2 for step in array.stride()[:-1]):
            array = array.clone(memory_format=torch.contiguous_format)  # A file's may be so.
        return torch.view_as_complex(array)

    def placement(self, array: Tensor) -> object:
        return array.data_ptr(), array.stride(), array.is_conj(), _DESCRIPTION(array)

    def resolved(self, array: Tensor) -> Tensor:
        return array.resolve_conj()

    def batch_size(self, device: str) -> int:
        # On a CPU, temporaries that stay in the cache matter more than the number of calls.
        return 2**20 if device == "cpu" else 2**26

    def can_slice(self, array: Tensor) -> bool:
        return type(array) in _PLAIN and array.layout == torch.strided

    def pack(self, arrays: Sequence[Tensor]) -> Batch:
        return Batch(arrays)

    def for_packs(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return on_stacks(function)

    def write(
        self, params: Sequence[Tensor], increment: Array, slots: Sequence[tuple[Any, Array]]
    ) -> None:
        batches = [(stored, new) for stored, new in slots if isinstance(new, Batch)]
        if isinstance(increment, Batch):
            foreach.write(params, increment, batches)
            increment = None
        elif batches:
            foreach.write(params, None, batches)
        super().write(params, increment, [slot for slot in slots if not isinstance(slot[1], Batch)])

    def sums(self, operand: Array) -> Tensor:
        tensors = foreach.evaluated(operand) if isinstance(operand, Batch) else [operand]
        return torch.stack([tensor.sum() for tensor in tensors])

    def add_to(self, arrays: Sequence[Tensor], operand: Array) -> None:
        for array in arrays:
            array.add_(operand)

    def assign(self, arrays: Sequence[Tensor], operand: Array) -> None:
        if isinstance(operand, Tensor) and len(arrays) > 1:
            self.assign_each(arrays, [operand] * len(arrays))
            return
        if len(arrays) > 1 and type(operand) is float and not operand:
            torch._foreach_zero_(list(arrays))
            return
        for array in arrays:
            (array.copy_ if isinstance(operand, Tensor) else array.fill_)(operand)

    def arange(self, like: Tensor, count: int, dtype: str) -> Tensor:
        return torch.arange(count, dtype=getattr(torch, dtype), device=like.device)

    def concatenate(self, arrays: Sequence[Tensor]) -> Tensor:
        return torch.cat([array.reshape(-1) for array in arrays])

    def add_each(self, arrays: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        foreach.write(arrays, Batch(values), [])

    def assign_each(self, arrays: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        torch._foreach_copy_(list(arrays), list(values))

    def powers(self, arrays: Sequence[Tensor], p: float) -> list[float]:
        norms = self.norms(arrays, p)
        return (norms if math.isinf(p) else norms.cpu().double() ** p).tolist()

    def norms(self, arrays: Sequence[Tensor], p: float) -> Tensor:
        """Each tensor's norm, in one vector on their device."""
        wide = wide_dtype(arrays[0].device)
        return torch.stack(
            torch._foreach_norm(list(arrays), p, dtype=wide)
            if VERSION >= (2, 5)
            else [torch.linalg.vector_norm(array, p, dtype=wide) for array in arrays]
        )

    def reinterpret(self, array: Tensor, dtype: str) -> Tensor:
        return array.view(getattr(torch, dtype))

    def copysign(self, sizes: Tensor, signs: Tensor) -> Tensor:
        return sizes.copysign(signs)

    def row_max(self, matrix: Tensor) -> Tensor:
        return matrix.amax(1, keepdim=True)

    def is_row_major(self, array: Tensor) -> bool:
        return array.is_contiguous()

    def obstacle(self, array: Tensor) -> str | None:
        if type(array) not in _PLAIN:
            return f"it is a {type(array).__name__}, not a plain tensor"
        if array.layout != torch.strided or array.is_neg() or _order(array) is None:
            return "its values are not one run of memory"
        if _lacks_memory(array):
            return FREED if self.is_freed(array) else "it has no memory of its own"
        return "it is not aligned" if array.data_ptr() % array.element_size() else None

    def span(self, array: Tensor) -> tuple[int, int]:
        if type(array) not in _PLAIN or array.layout != torch.strided or not array.numel():
            return 0, 0
        return array.data_ptr(), array.data_ptr() + _reach(array) * array.element_size()

    def watch(self, arrays: Sequence[Tensor]) -> Watch:
        if compiled := native.compiled_watch():
            with suppress(EngineError):  # A meta tensor has no address.
                return compiled(arrays)
        return _Watch(_layout, Tensor.data_ptr, arrays)

    def parallel_for(self) -> Callable[..., Any] | None:
        return native.parallel_for(os.getpid())

    def threads(self) -> int:
        return torch.get_num_threads()

    def written(self, arrays: Sequence[Tensor]) -> None:
        if VERSION >= (2, 5):
            torch.autograd.graph.increment_version(arrays)
        else:
            for array in arrays:
                torch.autograd.graph.increment_version(array)


class _Watch(PlainWatch):
    """Tensors that are where the last ones were need only the checks that run without Python."""

    _last: list[list[Any]] = []

    def __call__(self, now: Sequence[Any]) -> Any:
        try:
            found: list[list[Any]] = [[*map(read, now)] for read in _QUICK]
        except (TypeError, RuntimeError):  # One is None, or sparse.
            found = []
        if found and found == self._last:
            self.addresses[:] = found[0]
            return self.addresses
        addresses = super().__call__(now)
        self._last = [] if addresses is None else found
        return addresses

    def remember(self, now: list[Any], index: int) -> None:
        super().remember(now, index)
        self._last = []


def _layout(x: Any) -> object:
    dense = type(x) in _PLAIN and x.layout == torch.strided
    return dense and (*_DESCRIPTION(x), x.stride(), x.is_neg(), _lacks_memory(x))


def _reach(strided: Tensor) -> int:
    """How many elements lie from a tensor's first to its last."""
    if strided.is_contiguous():
        return strided.numel()
    return 1 + sum((n - 1) * step for n, step in zip(strided.shape, strided.stride(), strict=True))


def _lacks_memory(strided: Tensor) -> bool:
    size = _reach(strided)
    needed = (strided.storage_offset() + size) * strided.element_size()
    return size > 0 and (not strided.data_ptr() or needed > strided.untyped_storage().nbytes())


def _order(tensor: Tensor) -> list[int] | None:
    return dense_order(tensor.shape, tensor.stride(), 1)
