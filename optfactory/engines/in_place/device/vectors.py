"""Small arrays on a device, made so that the host never waits and a CUDA graph can hold them."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from optfactory.errors import EngineError
from optfactory.rules import Array


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@cache
def wide_dtype(device: torch.device) -> torch.dtype:
    """The dtype of counters and other scalars. MPS and some Intel GPUs have no float64."""
    lacks = device.type == "xpu" and not getattr(
        torch.xpu.get_device_properties(device), "has_fp64", False
    )
    return torch.float32 if lacks or device.type == "mps" else torch.float64


def scalar(x: Array, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A number or a tensor, as a tensor there. Filling one is a kernel, and no upload."""
    dtype = dtype or wide_dtype(device)
    if isinstance(x, Tensor):
        return x.to(device, dtype)
    return torch.full((), x, dtype=dtype, device=device)


def indices(positions: Sequence[int], device: torch.device) -> Tensor | slice:
    """An index for these ascending positions. PyTorch would upload a list on every use."""
    if positions[-1] - positions[0] + 1 == len(positions):
        return slice(positions[0], positions[-1] + 1)
    return index_tensor(tuple(positions), device)


@lru_cache(4096)
def index_tensor(positions: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(positions).to(device, non_blocking=device.type == "cuda")


class Upload:
    """Keeps a device's copy of a host array, which is sent only when it has changed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._sent = device, b""
        self._spare: Tensor | None = None
        self._in_graphs: list[Tensor] = []

    def __call__(self, values: NDArray[Any]) -> Tensor:
        if is_capturing():
            return self._captured(values)
        on_cuda = self._device.type == "cuda"
        if values.tobytes() != self._sent or not self._sent:
            # PyTorch keeps a pinned buffer from reuse until the copy out of it has run.
            host = torch.from_numpy(np.array(values))
            self._copy = (host.pin_memory() if on_cuda else host).to(
                self._device, non_blocking=True
            )
            self._sent = values.tobytes()
        if on_cuda and self._spare is None:
            self._spare = torch.from_numpy(np.array(values)).pin_memory()
        return self._copy

    def _captured(self, values: NDArray[Any]) -> Tensor:
        """Each replay copies from one buffer, which must predate the capture and outlive it."""
        if not self._in_graphs or self._spare is not None:
            if self._spare is None:
                raise EngineError(WARM_UP)
            self._spare.copy_(torch.from_numpy(values))
            self._in_graphs.append(self._spare)
            self._spare = None
        elif not np.array_equal(self._in_graphs[-1].numpy(), values, equal_nan=True):
            raise EngineError(WARM_UP)
        return self._in_graphs[-1].to(self._device, non_blocking=True)


WARM_UP = "Take one step outside the CUDA graph before each capture, with the same parameters."
