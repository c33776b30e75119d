"""Parameters that one Triton kernel updates."""

import os
import shutil
from collections.abc import Sequence
from ctypes import c_double
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton  # type: ignore[import-untyped]
from numpy.typing import NDArray

from optfactory.core.bound_rule import BoundRule
from optfactory.core.hyperparameters import Settings
from optfactory.core.program import Program, gradient_norm_program
from optfactory.core.slots import working_dtype
from optfactory.core.symbols import Symbol
from optfactory.engines.codes.coder import kernel_program
from optfactory.engines.in_place.cache import load_module
from optfactory.engines.in_place.cuda.source import TILE, kernel_source, uploaded
from optfactory.engines.in_place.part import Scale
from optfactory.engines.in_place.table import ABSENT, FIRST_SLOT, GROUP, FusedPart, on_host
from optfactory.errors import EngineError

OPTIONS = {"enable_fp_fusion": False}
"""Each operation rounds on its own, as in the other engines."""


class Kernel(NamedTuple):
    """One pass of a program, with the scalars that the host gives it."""

    function: Any
    program: Program
    scalars: list[Symbol]


@cache
def pass_kernel(bound: BoundRule, dtype: str, grad_dtype: str, level: int | None = None) -> Kernel:
    """One reading pass or, without a level, the update."""
    whole = kernel_program(bound, dtype)
    program = whole.writing() if level is None else whole.reading(level)
    source = kernel_source(program, [*bound.slots(dtype).values()], dtype, grad_dtype)
    return Kernel(load_module(source).kernel, program, uploaded(program))


@cache
def norm_kernel(p: float, grad_dtype: str) -> Kernel:
    program = gradient_norm_program(p)
    return Kernel(
        load_module(kernel_source(program, [], grad_dtype, grad_dtype)).kernel, program, []
    )


class CudaPart(FusedPart):
    """`update` never waits for the device. A reading pass does, because the host adds its sums."""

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
        self._kernels = {
            level: pass_kernel(self.bound, self.dtype, self.grad_dtype, level)
            for level in (None, *range(self.outline.passes))
        }
        self._counters = {
            index: [c_double.from_address(at) for at in self.rows[:, FIRST_SLOT + index].tolist()]
            for index, spec in enumerate(self.slots.values())
            if spec.scalar
        }
        self._tables = self._upload(self.rows), self._upload(self.chunks)
        self._no_scalars = np.zeros(1, working_dtype(self.dtype))
        self._no_partials = self._upload(np.zeros(1))
        try:  # No row has a gradient yet, so this compiles the kernels and changes nothing.
            for kernel in self._kernels.values():
                self._launch(kernel, self._no_scalars, 0, self._no_partials)
        except Exception as error:
            raise EngineError(
                f"Triton {triton.__version__} cannot build the kernel ({error}). "
                "Pass engine='array'."
            ) from error

    def grad_powers(self, p: float) -> NDArray[np.float64]:
        return self._read(norm_kernel(p, self.grad_dtype), self._no_scalars, 0)[:, 0]

    def reduce(self, level: int, settings: Sequence[Settings], scale: Scale) -> None:
        kernel = self._kernels[level]
        floats, cases, _ = self._scalars(kernel, settings, scale)
        columns = [reduction.column for reduction in kernel.program.reductions]
        self.sums[:, columns] = self._read(kernel, floats, cases)

    def _read(self, kernel: Kernel, floats: NDArray[Any], cases: Any) -> NDArray[np.float64]:
        shape = len(self.chunks), len(kernel.program.reductions)
        partials = torch.zeros(shape, dtype=torch.float64, device=self._device)
        self._launch(kernel, floats, cases, partials)
        return self.by_row(partials.cpu().numpy(), kernel.program.reductions[0].p)

    def update(self, settings: Sequence[Settings], scale: Scale) -> None:
        kernel = self._kernels[None]
        floats, cases, values = self._scalars(kernel, settings, scale)
        self._launch(kernel, floats, cases, self._no_partials)
        present = np.flatnonzero(self.grads != ABSENT)

        def by_row(symbol: Symbol) -> Any:
            return np.broadcast_to(values[symbol.name], len(floats))[cases[present]].tolist()

        for index in self._counters.keys() & self.program.slots.keys():
            for row, new in zip(present.tolist(), by_row(self.program.slots[index]), strict=True):
                self._counters[index][row].value = new
        for column, symbol in self.program.shared.items():
            self.sums[present, column] = by_row(symbol)
        if self.program.param is not None:
            self.mark_written()

    def _scalars(
        self, kernel: Kernel, settings: Sequence[Settings], scale: Scale
    ) -> tuple[NDArray[Any], NDArray[np.intp], dict[str, Any]]:
        """The kernel's scalars for each case, each row's case, and all scalars by name.

        A case is one distinct set of the scalars that enter. Most models have one for each group.
        """
        symbols = [symbol for symbol in kernel.program.symbols if symbol.scalar]
        entering: dict[tuple[str, int], Any] = {
            ("group", 0): self.rows[:, GROUP],
            ("scale", 0): scale,
        }
        entering |= {("slot", i): [x.value for x in own] for i, own in self._counters.items()}
        entering |= {("sum", x.args[0]): self.sums[:, x.args[0]] for x in symbols if x.op == "sum"}
        keys = np.column_stack(np.broadcast_arrays(*entering.values()))
        as_bytes = keys.view(f"V{keys[0].nbytes}")[:, 0]
        _, firsts, cases = np.unique(as_bytes, return_index=True, return_inverse=True)
        entering = dict(zip(entering, keys[firsts].T, strict=True))
        numbers = np.array([settings[int(group)].numbers for group in entering["group", 0]], float)
        values = on_host(
            symbols, lambda op, i: numbers[:, i] if op == "number" else entering[op, i]
        )
        floats = np.zeros((len(firsts), len(kernel.scalars)), working_dtype(self.dtype))
        with np.errstate(all="ignore"):
            for position, symbol in enumerate(kernel.scalars):
                floats[:, position] = values[symbol.name]
        return floats, cases, values

    def _upload(self, array: NDArray[Any]) -> torch.Tensor:
        # PyTorch keeps a pinned buffer from reuse until the copy out of it has run.
        host = torch.from_numpy(array)
        host = host.pin_memory() if self._device.type == "cuda" else host
        return host.to(self._device, non_blocking=True)

    def _launch(self, kernel: Kernel, floats: NDArray[Any], cases: Any, partials: Any) -> None:
        grads = self._upload(np.column_stack(np.broadcast_arrays(self.grads, cases)))
        arguments = *self._tables, grads, self._upload(floats), partials
        with torch.cuda.device(self.params[0].get_device()):
            kernel.function[(len(self.chunks),)](*arguments, **OPTIONS)
