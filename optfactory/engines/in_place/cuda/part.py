"""Parameters that one Triton kernel updates."""

import math
import os
import shutil
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optfactory.core.bound_rule import BoundRule
from optfactory.core.hyperparameters import Settings
from optfactory.core.program import Program, gradient_norm_program
from optfactory.core.slots import working_dtype
from optfactory.engines.codes.coder import kernel_program
from optfactory.engines.in_place.cache import load_module
from optfactory.engines.in_place.cuda.by_row import by_row
from optfactory.engines.in_place.cuda.scalars import LANES, scalars_source
from optfactory.engines.in_place.cuda.source import TILE, given_scalars, kernel_source
from optfactory.engines.in_place.device.part import DevicePart
from optfactory.engines.in_place.device.vectors import Upload, index_tensor, scalar
from optfactory.engines.in_place.table import FusedPart
from optfactory.rules import Array


def options(warps: int) -> dict[str, int]:
    """Each operation rounds on its own, as in the other engines."""
    return {"enable_fp_fusion": False, "num_warps": warps}


def _warps(*dtypes: str) -> int:
    """As many as leave each thread 16 bytes of a tile's widest array: one whole load."""
    return 8 if any(getattr(torch, dtype).itemsize >= 4 for dtype in dtypes) else 4


class Pass(NamedTuple):
    """One pass of a program: the kernel on the values, and the one that gives it its scalars."""

    program: Program
    values: Any
    warps: int
    scalars: Any = None


@cache
def pass_kernels(bound: BoundRule, dtype: str, grad_dtype: str, level: int | None = None) -> Pass:
    """One reading pass or, without a level, the update."""
    whole, slots = kernel_program(bound, dtype), [*bound.slots(dtype).values()]
    program = whole.writing() if level is None else whole.reading(level)
    values = load_module(kernel_source(program, slots, dtype, grad_dtype)).kernel
    scalars = load_module(scalars_source(program, slots, len(bound.numbers))).kernel
    dtypes = [slot.dtype for slot in slots if not slot.scalar and slot.scope != "block"]
    return Pass(program, values, _warps(dtype, grad_dtype, *dtypes), scalars)


@cache
def norm_kernels(p: float, grad_dtype: str) -> Pass:
    program = gradient_norm_program(p)
    values = load_module(kernel_source(program, [], grad_dtype, grad_dtype)).kernel
    return Pass(program, values, _warps(grad_dtype))


class CudaPart(DevicePart, FusedPart):
    """The tables are uploaded once, and gradients' addresses and numbers when they change."""

    engine = "cuda"
    chunk_size = 16 * TILE

    @staticmethod
    def obstacle() -> str | None:
        """Why this machine cannot run the kernel, or None."""
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            return "Triton needs a C compiler; install gcc or clang, or name one in CC"
        return None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        bounds = np.append(self.first_chunks, len(self.chunks))
        tables = (torch.tensor(table).to(self.device) for table in (self.rows, self.chunks, bounds))
        self._rows, self._chunks, self._bounds = tables
        self._upload_grads, self._upload_numbers = Upload(self.device), Upload(self.device)
        self._upload_clipped = Upload(self.device)
        self._one, self._always = scalar(1.0, self.device), scalar(True, self.device, torch.bool)
        self._passes = {
            level: pass_kernels(self.bound, self.dtype, self.grad_dtype, level)
            for level in (None, *range(self.outline.passes))
        }
        # Each pass uses the same room in turn.
        width = max(len(given_scalars(each.program)) for each in self._passes.values())
        dtype = getattr(torch, working_dtype(self.dtype))
        self._floats = self._one.new_zeros(len(self.members) * max(width, 1), dtype=dtype)
        self._partials = self._one.new_zeros(
            len(self.chunks) * max(len(self.outline.reductions), 1)
        )

    def bind_grads(self, grads: Sequence[Array | None]) -> None:
        # Adaptive clipping binds a second time in a step, and a CUDA graph holds both tables.
        upload = self._upload_clipped if self.held else self._upload_grads
        super().bind_grads(grads)
        self._addresses_there = upload(self.grads)

    def grad_powers(self, p: float) -> Any:
        powers = self._one.new_empty((len(self.members), 1))
        self._run(norm_kernels(p, self.grad_dtype), self._always, powers)
        return powers[:, 0]

    def reduce(self, level: int, settings: Sequence[Settings], scale: Array) -> None:
        self._run(self._passes[level], self._always, self.sums, settings, scale)

    def update(self, settings: Sequence[Settings], scale: Array) -> None:
        when = self._always if self.when is True else self.here(self.when)
        self._run(self._passes[None], when, self.sums, settings, scale)
        if self.program.param is not None:
            self.mark_written()

    def _run(
        self,
        this: Pass,
        when: Tensor,
        sums: Tensor,
        settings: Sequence[Settings] = (),
        scale: Array = 1.0,
    ) -> None:
        count, grads, reductions = len(self.members), self._addresses_there, this.program.reductions
        arrays: tuple[Tensor, ...]
        with torch.cuda.device(self.params[0].get_device()):
            if this.scalars:
                plain = isinstance(scale, float) and scale == 1
                scales = self._one if plain else scalar(scale, self.device).contiguous()
                numbers = self._numbers(settings)
                arrays = self._rows, grads, numbers, sums, scales, when, self._floats
                this.scalars[(-(-count // LANES),)](
                    *arrays, count, sums.shape[1], scales.ndim, **options(1)
                )
            arrays = self._rows, self._chunks, grads, when, self._floats, self._partials
            this.values[(len(self.chunks),)](*arrays, **options(this.warps))
            if reductions:
                columns = index_tensor(tuple(x.column for x in reductions), self.device)
                arrays = self._partials, self._bounds, grads, sums, columns
                by_row[count, len(reductions)](*arrays, sums.shape[1], reductions[0].p == math.inf)

    def _numbers(self, settings: Sequence[Settings]) -> Tensor:
        """Each group's numbers, in rows. Those that are tensors are put in on the device."""
        width, flat = len(self.bound.numbers), [0.0]
        for group in range(self.members[-1].group + 1):
            own = settings[group].numbers if settings[group].bound is self.bound else [0.0] * width
            flat[-1:] = [*own, 0.0]
        live = tuple(index for index, x in enumerate(flat) if isinstance(x, Tensor))
        tensors = [scalar(flat[index], self.device) for index in live]
        numbers = self._upload_numbers(
            np.array([0.0 if isinstance(x, Tensor) else x for x in flat])
        )
        if not live:
            return numbers
        return numbers.index_copy(0, index_tensor(live, self.device), torch.stack(tensors))
