"""Before a kernel first touches a model, it must match the array engine on scratch tensors."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from optfactory.core.bound_rule import BoundRule
from optfactory.core.hyperparameters import Settings
from optfactory.core.program import first_sum
from optfactory.core.slots import COMPENSATION
from optfactory.engines.in_place.compact_state import expanded
from optfactory.engines.in_place.device.array import JoinedPart
from optfactory.engines.in_place.device.part import DevicePart
from optfactory.engines.in_place.device.vectors import WARM_UP, is_capturing, scalar
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import Member
from optfactory.engines.in_place.planning import fitted_state
from optfactory.errors import EngineError
from optfactory.rules import Array

_SIZES = 3, 2**14 + 1024 + 300
"""One tensor is all tail. The other has two chunks, whole tiles and a tail."""
_GUARD, _MARK = 64, 77
"""Every array lies between this many values, which hold this mark."""

_faults: dict[tuple[object, ...], str | None] = {}


def first_use_fault(
    library: Library,
    bound: BoundRule,
    settings: Settings,
    like: Tensor,
    grad_dtype: str,
    skips: bool,
    kind: type[DevicePart],
) -> str | None:
    """Why this kind of part must not update parameters like this one, or None.

    Only a run that `skips` needs a kernel that can: on MPS, some releases of PyTorch's cannot.
    """
    key = kind, bound, like.dtype, like.device, grad_dtype, skips
    if key not in _faults:
        if is_capturing():
            raise EngineError(WARM_UP)
        try:
            with torch.inference_mode(False), torch.no_grad():
                found, expected = (
                    _trial(x, library, bound, settings, like, grad_dtype, skips)
                    for x in (kind, JoinedPart)
                )
                _faults[key] = _difference(
                    found, expected, bound.works_in_blocks(library.dtype(like))
                )
        except Exception as error:  # A compiler or a driver can fail in any way.
            cause = str(error).strip().partition("\n")[0]
            _faults[key] = f"it cannot run ({type(error).__name__}: {cause})"
    return _faults[key]


def _difference(found: dict[str, Tensor], expected: dict[str, Tensor], compact: bool) -> str | None:
    for name, wanted in expected.items():
        # A code rounds at random, so the last bit of a value can move it by one step.
        tolerance = 0.0 if name == "guards" else 0.05 if compact else 1e-3
        same = (found[name] == wanted) | (found[name].isnan() & wanted.isnan())
        gap = torch.where(same, 0.0, found[name] - wanted).norm()
        if not gap <= tolerance * wanted.nan_to_num(0.0, 0.0, 0.0).norm():
            return f"it gave other {name} than the array engine on scratch tensors"
    return None


def _trial(
    kind: type[DevicePart],
    library: Library,
    bound: BoundRule,
    settings: Settings,
    like: Tensor,
    grad_dtype: str,
    skips: bool,
) -> dict[str, Tensor]:
    """Three updates, the second skipped if the run `skips`. Return what they leave, flattened."""
    device, dtype, buffers = like.device, library.dtype(like), []

    def guarded(x: Tensor) -> Tensor:
        buffers.append(x.new_full((x.numel() + 2 * _GUARD,), _MARK))
        return buffers[-1][_GUARD:-_GUARD].copy_(x)

    def drawn(seed: int, dtype: str, scale: float) -> list[Tensor]:
        values = (torch.from_numpy(_normal(seed, size) * scale) for size in _SIZES)
        return [guarded(x.to(device, getattr(torch, dtype))) for x in values]

    # At a rate of zero, as in a warm-up, a wrong step would not show.
    settings = settings.with_options({"lr": settings.options["lr"] or 0.01})
    params, members = drawn(0, dtype, 1e-3), []
    first = torch.cat(params).float()
    for param in params:
        state = fitted_state(library, bound, settings.options, "scratch", param, {})
        state = {name: guarded(x) if x.ndim else x for name, x in state.items()}
        members.append(Member("scratch", 0, param, state, None, None))
    part, results = kind(library, bound, members, dtype, grad_dtype), {}
    for column, slot in enumerate(bound.shared.values(), 1):
        part.sums[:, column] = bound.initial_value(slot, settings.options)
    for seed in (1, 2, 3):
        part.bind_grads(drawn(seed, grad_dtype, 1.0))
        scale: Array = scalar(0.5, device) if seed > 1 else 1.0
        for level in range(part.outline.passes):
            part.reduce(level, [settings], scale)
        if seed > 1 and skips and bound.numbers:
            part.when = scalar(seed != 2, device, torch.bool)
        part.update([settings], scale)
    results["norms"] = torch.cat(
        [torch.as_tensor(part.grad_powers(p)) for p in (2.0, math.inf)]
    ).float()
    results["sums"] = part.sums[:, first_sum(bound) :].float().flatten()
    states = [expanded(library, "scratch", member.param, member.state) for member in members]
    for name in states[0]:
        results[name] = torch.cat([state[name].flatten().float() for state in states])
    weights = bound.exact_weights(library.xp, dtype, torch.cat(params), results)
    results.pop(COMPENSATION, None)
    results["weights"] = weights.float() - first
    ends = (end for buffer in buffers for end in (buffer[:_GUARD], buffer[-_GUARD:]))
    return {"guards": torch.cat([end.float() for end in ends]), **results}


@cache
def _normal(seed: int, size: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(size, np.float32)
