"""Choose each parameter's engine on a device: by a fixed table, since ranks must choose alike."""

import os
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch

from optfactory.core.bound_rule import BoundRule
from optfactory.core.contract import outline
from optfactory.core.hyperparameters import Settings
from optfactory.core.program import trace
from optfactory.engines.in_place.device.array import DeviceArrayPart, JoinedPart
from optfactory.engines.in_place.device.check import first_use_fault
from optfactory.engines.in_place.device.native import NativePart, native_kernel
from optfactory.engines.in_place.device.part import DevicePart
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.notices import no_kernel
from optfactory.engines.in_place.part import Part
from optfactory.engines.in_place.planning import Choice, Engines
from optfactory.errors import EngineError

_Found = tuple[type[DevicePart] | None, str]


@dataclass(frozen=True)
class DeviceEngines(Engines):
    """PyTorch's fused kernel where it matches, else the Triton kernel, else the array engine.

    If the step `scales` its gradients, Triton comes first, since PyTorch's kernel needs a copy.
    `resident` is as in `DeviceExecutor`. The step's scalars are on a device of this `kind`.
    """

    kind: str
    scales: bool = False
    resident: bool = False
    has_live_numbers: bool = False
    """Whether the device computes a number beside the rate, which PyTorch's kernels cannot take."""

    def array_kind(self, bound: BoundRule, dtype: str) -> type[Part]:
        if not self.resident:
            return super().array_kind(bound, dtype)
        joins = outline(bound).pointwise or (outline(bound).local and bound.works_in_blocks(dtype))
        return JoinedPart if joins else DeviceArrayPart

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
        check = partial(first_use_fault, library, bound, settings, param, grad_dtype, self.resident)
        has_triton = param.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
        native, triton = partial(self._native, bound, settings, param), partial(_triton, bound)
        reasons = []
        native_first = self.name == "auto" and not self.scales
        for find in (native, triton) if native_first else (triton, native):
            if find is triton and not has_triton:
                kind, reason = None, f"there is no Triton kernel for {param.device.type}"
            else:
                kind, reason = find(library.dtype(param))
            if kind and (fault := check(kind)):
                whose = "the Triton" if find is triton else "PyTorch's fused"
                kind, reason = None, f"{whose} kernel failed its first-use check: {fault}"
            if kind:
                return kind, reason
            reasons += [reason] if reason else []
        if self.name == "fused" or has_triton:
            no_kernel(self.name, "; ".join(reasons))
        return None, "; ".join(reasons)

    def _native(
        self, bound: BoundRule, settings: Settings, param: torch.Tensor, dtype: str
    ) -> _Found:
        takes_numbers = not (self.has_live_numbers or settings.options.get("dampening"))
        if takes_numbers and dtype == "float32" and param.is_contiguous() and native_kernel(bound):
            return NativePart, "PyTorch's fused kernel computes this rule"
        return None, ""


def _triton(bound: BoundRule, dtype: str) -> _Found:
    try:
        trace(bound, dtype)
        kind = import_module("optfactory.engines.in_place.cuda").CudaPart
    except EngineError as error:
        return None, str(error)
    except Exception as error:
        return None, f"Triton cannot be imported ({error}); pip install 'optfactory[triton]'"
    if obstacle := kind.obstacle():
        return None, obstacle
    return kind, "one Triton kernel updates all such parameters"
