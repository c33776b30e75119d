"""Parameters that one Triton kernel updates."""

import math
import os
import shutil
from collections.abc import Sequence
from ctypes import c_double
from functools import cache
from typing import Any

import numpy as np
import torch
import triton  # type: ignore[import-untyped]
from numpy.typing import NDArray

from optfactory.core.bound_rule import BoundRule, working_dtype
from optfactory.engines.in_place.cache import load_module
from optfactory.engines.in_place.cuda.scalars import evaluate, uploaded
from optfactory.engines.in_place.cuda.source import TILE, norm_source, update_source
from optfactory.engines.in_place.part import Scale, Settings
from optfactory.engines.in_place.table import ABSENT, FIRST_SLOT, WORK, FusedPart
from optfactory.engines.in_place.trace import trace
from optfactory.errors import EngineError

OPTIONS = {"enable_fp_fusion": False}
"""Each operation rounds on its own, as in the other engines."""


@cache
def update_kernel(bound: BoundRule, dtype: str, grad_dtype: str) -> Any:
    return load_module(update_source(bound, dtype, grad_dtype)).kernel


@cache
def norm_kernel(p: float, grad_dtype: str) -> Any:
    return load_module(norm_source(p, grad_dtype)).kernel


class CudaPart(FusedPart):
    """`apply` never waits for the device. `powers` does, because the host decides on clipping."""

    engine = "cuda"
    chunk_size = 16 * TILE

    @staticmethod
    def obstacle(dtype: str) -> str | None:
        """Why this machine cannot run the kernel, or None."""
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            return "Triton needs a C compiler; install gcc or clang, or name one in CC"
        return None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._device = self.params[0].device
        self._program = trace(self.bound, self.dtype)
        self._scalars = uploaded(self._program)
        self._kernel = update_kernel(self.bound, self.dtype, self.grad_dtype)
        self._counters = {
            index: [c_double.from_address(at) for at in self.rows[:, FIRST_SLOT + index].tolist()]
            for index, slot in enumerate(self.slots.values())
            if slot.scalar
        }
        self._tables = self._upload(self.rows), self._upload(self.chunks)
        try:  # No row has a gradient yet, so this compiles the kernel and changes nothing.
            self._launch(self._kernel, self._upload(np.zeros(1, working_dtype(self.dtype))))
        except Exception as error:
            raise EngineError(
                f"Triton {triton.__version__} cannot build the kernel ({error}). "
                "Pass engine='array'."
            ) from error

    def powers(self, p: float) -> NDArray[np.float64]:
        by_chunk = torch.zeros(len(self.chunks), dtype=torch.float64, device=self._device)
        self._launch(norm_kernel(p, self.grad_dtype), by_chunk)
        combine = np.maximum if math.isinf(p) else np.add
        return combine.reduceat(by_chunk.cpu().numpy(), self.first_chunks)

    def apply(self, settings: Sequence[Settings], scale: Scale) -> None:
        counts = [[counter.value for counter in column] for column in self._counters.values()]
        keys = np.column_stack(np.broadcast_arrays(self.rows[:, WORK], scale, *counts))
        # A case is one distinct (settings, scale, counters). Most models have one per group.
        as_bytes = keys.view(f"V{keys[0].nbytes}")[:, 0]
        _, firsts, cases = np.unique(as_bytes, return_index=True, return_inverse=True)
        values = self._evaluate(settings, keys[firsts])
        floats = np.empty((len(firsts), len(self._scalars)), working_dtype(self.dtype))
        with np.errstate(all="ignore"):
            for position, symbol in enumerate(self._scalars):
                floats[:, position] = values[symbol.name]
        self._launch(self._kernel, self._upload(floats), cases)
        present = np.flatnonzero(self.grads != ABSENT).tolist()
        for index in self._counters.keys() & self._program.slots.keys():
            by_case = np.broadcast_to(values[self._program.slots[index].name], len(firsts))
            counters, new = self._counters[index], by_case[cases].tolist()
            for row in present:
                counters[row].value = new[row]
        if self._program.param is not None:
            self.mark_written()

    def _evaluate(self, settings: Sequence[Settings], keys: NDArray[Any]) -> dict[str, Any]:
        works, scales, *counts = keys.T
        numbers = np.array([settings[int(work)].numbers for work in works], np.float64)
        sources = {("number", index): column for index, column in enumerate(numbers.T)}
        sources |= {("slot", i): column for i, column in zip(self._counters, counts, strict=True)}
        return evaluate(self._program, sources | {("scale", 0): scales})

    def _upload(self, array: NDArray[Any]) -> torch.Tensor:
        # PyTorch keeps a pinned buffer from reuse until the copy out of it has run.
        host = torch.from_numpy(array)
        host = host.pin_memory() if self._device.type == "cuda" else host
        return host.to(self._device, non_blocking=True)

    def _launch(self, kernel: Any, floats: torch.Tensor, cases: Any = 0) -> None:
        grads = self._upload(np.column_stack(np.broadcast_arrays(self.grads, cases)))
        with torch.cuda.device(self.params[0].get_device()):
            kernel[(len(self.chunks),)](*self._tables, grads, floats, **OPTIONS)
