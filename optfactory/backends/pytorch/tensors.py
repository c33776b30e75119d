"""PyTorch's tensors, as the engines need them."""

import math
import os
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optfactory.backends.pytorch import foreach, native
from optfactory.backends.pytorch.batch import XP, Batch, on_stacks
from optfactory.engines.library import FREED, Library, Watch, dense_order
from optfactory.errors import TargetError
from optfactory.rules import Array

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))

_PLAIN = {Tensor, torch.nn.Parameter}
_DESCRIPTION = attrgetter("shape", "dtype", "device")


class TorchTensors(Library):
    xp = XP
    bfloat16 = "bfloat16"

    def dtype(self, array: Tensor) -> str:
        return str(array.dtype).removeprefix("torch.")

    def device(self, array: Tensor) -> str:
        return str(array.device)

    def describe(self, arrays: Sequence[Tensor]) -> object:
        return list(map(_DESCRIPTION, arrays))

    def full(self, like: Tensor, shape: tuple[int, ...], dtype: str, value: float) -> Tensor:
        if shape == like.shape:
            return torch.full_like(like, value, dtype=getattr(torch, dtype), requires_grad=False)
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=like.device)

    def counter(self, value: Any) -> Tensor:
        ready = type(value) is Tensor and value.is_cpu and value.dtype == torch.float64
        if ready and value.shape == () and self.obstacle(value) is None:
            return value  # type: ignore[no-any-return]
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")

    def conform(self, array: Tensor, like: Tensor, dtype: str, layout: bool) -> Tensor:
        if array.layout != torch.strided:
            array = array.to_dense()
        wanted = getattr(torch, dtype)
        obstacle = self.obstacle(array) if layout else None
        if obstacle == FREED:
            raise TargetError(
                f"A gradient or state tensor of shape {tuple(array.shape)} is unusable: {FREED}."
            )
        if not layout or (obstacle is None and _order(array) == _order(like)):
            return array.to(like.device, wanted)
        return torch.empty_like(like, dtype=wanted, requires_grad=False).copy_(array.detach())

    def to_numpy(self, array: Tensor) -> Any:
        return array.detach().cpu().numpy()

    def from_numpy(self, values: Any, like: Tensor) -> Tensor:
        return torch.from_numpy(np.require(values, requirements=["C", "A", "W"]))

    def batch_size(self, device: str) -> int:
        # On a CPU, temporaries that stay in the cache matter more than the number of calls.
        return 2**20 if device == "cpu" else 2**26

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

    def add_to(self, arrays: Sequence[Tensor], operand: Array) -> None:
        for array in arrays:
            array.add_(operand)

    def assign(self, arrays: Sequence[Tensor], operand: Array) -> None:
        for array in arrays:
            (array.copy_ if isinstance(operand, Tensor) else array.fill_)(operand)

    def powers(self, arrays: Sequence[Tensor], p: float) -> list[float]:
        wide = torch.float32 if arrays[0].device.type == "mps" else torch.float64
        norms = torch.stack(
            torch._foreach_norm(list(arrays), p, dtype=wide)
            if VERSION >= (2, 5)
            else [torch.linalg.vector_norm(array, p, dtype=wide) for array in arrays]
        )
        return (norms if math.isinf(p) else norms.cpu().double() ** p).tolist()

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
            needs_some = (array.is_cpu or array.is_cuda) and not array._is_zerotensor()
            return FREED if needs_some else "it has no memory of its own"
        return "it is not aligned" if array.data_ptr() % array.element_size() else None

    def span(self, array: Tensor) -> tuple[int, int]:
        if type(array) not in _PLAIN or array.layout != torch.strided or not array.numel():
            return 0, 0
        last = sum((n - 1) * stride for n, stride in zip(array.shape, array.stride(), strict=True))
        return array.data_ptr(), array.data_ptr() + (last + 1) * array.element_size()

    def watch(self, arrays: Sequence[Tensor]) -> Watch:
        return (native.compiled_watch() or _plain_watch)(arrays)

    def parallel_for(self) -> Callable[..., Any] | None:
        return native.parallel_for(os.getpid())

    def threads(self) -> int:
        return torch.get_num_threads()

    def written(self, arrays: Sequence[Tensor]) -> None:
        for some in (arrays,) if VERSION >= (2, 5) else arrays:
            torch.autograd.graph.increment_version(some)


def _plain_watch(tensors: Sequence[Tensor]) -> Watch:
    def layouts(now: Sequence[Any]) -> list[Any]:
        return [
            type(x) in _PLAIN
            and x.layout == torch.strided
            and (*_DESCRIPTION(x), x.stride(), x.is_neg(), _lacks_memory(x))
            for x in now
        ]

    known = layouts(tensors)
    return lambda now: (
        np.fromiter(map(Tensor.data_ptr, now), np.int64) if layouts(now) == known else None
    )


def _lacks_memory(dense: Tensor) -> bool:
    size = dense.numel()
    needed = (dense.storage_offset() + size) * dense.element_size()
    return size > 0 and (not dense.data_ptr() or needed > dense.untyped_storage().nbytes())


def _order(tensor: Tensor) -> list[int] | None:
    return dense_order(tensor.shape, tensor.stride(), 1)
