"""Bring `compensation` through a `state_dict`, whose readers cast it.

torch.optim casts it to the weights' dtype, and a distributed checkpoint to that of the optimizer
that loads. So each group notes its kind of code. Release 0.1.0 noted none, and stored remainders.
"""

from collections.abc import Mapping
from typing import Any

import torch

from optfactory.backends.pytorch.fragments import cut_by
from optfactory.backends.pytorch.run import TorchRun
from optfactory.backends.pytorch.sharding import is_dtensor
from optfactory.backends.pytorch.trainers import is_called_by
from optfactory.core.slots import COMPENSATION, is_range
from optfactory.engines.in_place.compact_state import as_floats
from optfactory.engines.in_place.compensation import as_code, holds_remainder


@torch.no_grad()
def prepare(run: TorchRun, saved: Mapping[str, Any]) -> None:
    """Leave only codes, and give them as float32 to what works on shards.

    That holds whatever a checkpoint reads into it, and neither NCCL nor Gloo can send int16.
    FSDP1 gathers only arrays of one dtype and the parameter's size, so it gets all state as floats.
    """
    states, for_shards = saved["state"], is_called_by("torch.distributed.checkpoint")
    groups = zip(run.readers(), run.param_groups, saved["param_groups"], run.names, strict=True)
    for reader, own, group, names in groups:
        for name, param, key in zip(names, own["params"], group["params"], strict=True):
            state, bound = states.get(key, {}), reader.settings.bound
            if bound.state_dtype != "float32" and state and cut_by(param):
                keys = (k for k in state if not is_range(k))
                state = {k: as_floats(run.library, name, param, state, k) for k in keys}
                states[key] = state
            if torch.is_tensor(code := state.get(COMPENSATION)):
                if holds_remainder(run.library, state):
                    code = _as_code(run, bound.compensation, param, code)
                if for_shards or is_dtensor(param) or cut_by(param):
                    code = code.float()
                if code is not state[COMPENSATION]:
                    states[key] = state | {COMPENSATION: code}


def _as_code(run: TorchRun, mode: str, param: torch.Tensor, remainder: torch.Tensor) -> Any:
    """A parameter that is lazy, or has been cast to float32, has no use for one."""
    if torch.nn.parameter.is_lazy(param) or param.element_size() != 2:
        return torch.zeros_like(remainder, dtype=getattr(torch, mode))
    return as_code(run.library, mode, param, remainder)


def as_saved(held: Any, mode: str | None) -> Any:
    """Undo any cast of what was saved under this mode."""
    if not (torch.is_tensor(held) and held.is_floating_point()):
        return held
    if mode not in ("int16", "int8"):
        return held.float()
    limits = torch.iinfo(dtype := getattr(torch, mode))
    return held.float().clamp(limits.min, limits.max).to(dtype)
