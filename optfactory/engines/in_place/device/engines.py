"""Choose each parameter's engine on a device: by a fixed table, since ranks must choose alike."""

import os
from dataclasses import dataclass
from importlib import import_module

import torch

from optfactory.core.bound_rule import BoundRule
from optfactory.core.contract import outline
from optfactory.core.hyperparameters import Settings
from optfactory.core.program import trace
from optfactory.engines.in_place.device.array import DeviceArrayPart, JoinedPart
from optfactory.engines.in_place.device.check import first_use_fault
from optfactory.engines.in_place.device.native import NativePart, native_kernel
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.notices import no_kernel
from optfactory.engines.in_place.part import Part
from optfactory.engines.in_place.planning import Choice, Engines
from optfactory.errors import EngineError


@dataclass(frozen=True)
class DeviceEngines(Engines):
    """PyTorch's fused kernel where it matches, else the Triton kernel, else the array engine.

    If the step `scales` its gradients, Triton comes first, since PyTorch's kernel needs a copy.
    `resident` is as in `DeviceExecutor`. The step's scalars are on a device of this `kind`.
    """

    kind: str
    scales: bool = False
    resident: bool = False

    def array_kind(self, bound: BoundRule, dtype: str) -> type[Part]:
        if not self.resident:
            return super().array_kind(bound, dtype)
        return JoinedPart if outline(bound).pointwise or bound.coded(dtype) else DeviceArrayPart

    def kernel(
        self,
        library: Library,
        bound: BoundRule,
        settings: Settings,
        param: torch.Tensor,
        grad_dtype: str,
    ) -> Choice:
        if param.is_cpu and self.kind != "cpu":
            if self.resident:
                return None, "it is on the CPU, and the step's scalars are on another device"
            return super().kernel(library, bound, settings, param, grad_dtype)
        matches = param.dtype == torch.float32 and param.is_contiguous() and native_kernel(bound)

        def native() -> Choice:
            if matches and not first_use_fault(
                NativePart, library, bound, settings, param, grad_dtype
            ):
                return NativePart, "PyTorch's fused kernel computes this rule"
            return None, ""

        if self.name == "auto" and not self.scales and (choice := native())[0]:
            return choice
        if has_triton := param.is_cuda or os.environ.get("TRITON_INTERPRET") == "1":
            kind, reason = _triton(library, bound, settings, param, grad_dtype)
        else:
            kind, reason = None, f"there is no Triton kernel for {param.device.type}"
        if kind is None and (choice := native())[0]:
            return choice
        if kind is None and (self.name == "fused" or has_triton):
            no_kernel(self.name, reason)
        return kind, reason


def _triton(
    library: Library, bound: BoundRule, settings: Settings, param: torch.Tensor, grad_dtype: str
) -> Choice:
    try:
        trace(bound, library.dtype(param))
        kind = import_module("optfactory.engines.in_place.cuda").CudaPart
    except EngineError as error:
        return None, str(error)
    except Exception as error:
        return None, f"Triton cannot be imported ({error}); pip install 'optfactory[triton]'"
    if obstacle := kind.obstacle():
        return None, obstacle
    if fault := first_use_fault(kind, library, bound, settings, param, grad_dtype):
        return None, f"the Triton kernel failed its first-use check: {fault}"
    return kind, "one Triton kernel updates all such parameters"
