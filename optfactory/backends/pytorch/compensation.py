"""Bring `compensation` through a `state_dict`, whose readers cast it.

torch.optim casts it to the weights' dtype, and a distributed checkpoint to that of the optimizer
that loads. So each group notes its kind of code. Release 0.1.0 noted none, and stored remainders.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from optfactory.backends.pytorch.groups import params_of
from optfactory.backends.pytorch.membership import is_untouched
from optfactory.backends.pytorch.run import TorchRun
from optfactory.backends.pytorch.sharding import is_dtensor
from optfactory.backends.pytorch.trainers import is_called_by
from optfactory.core.slots import COMPENSATION
from optfactory.engines.in_place.compensation import as_code, holds_remainder
from optfactory.errors import OptFactoryWarning


@torch.no_grad()
def prepare(run: TorchRun, saved: Mapping[str, Any]) -> None:
    """Leave only codes. A checkpoint that may be read into them is offered float32."""
    states = saved["state"]
    if not any(COMPENSATION in states.get(key, ()) for key in params_of(saved["param_groups"])):
        return
    for_shards = is_called_by("torch.distributed.checkpoint")
    loading = is_called_by("torch.distributed.checkpoint.state_dict_loader")
    offers = loading or all(map(is_untouched, run.parameter_states()))
    for reader, own, group in zip(
        run.readers(), run.param_groups, saved["param_groups"], strict=True
    ):
        for param, key in zip(own["params"], group["params"], strict=True):
            if torch.is_tensor(code := states.get(key, {}).get(COMPENSATION)):
                if holds_remainder(run.library, states[key]):
                    code = _as_code(run, reader.compensation, param, code)
                if offers and (for_shards or is_dtensor(param)):
                    code = code.float()
                if code is not states[key][COMPENSATION]:
                    states[key] = states[key] | {COMPENSATION: code}


def _as_code(run: TorchRun, mode: str, param: torch.Tensor, remainder: torch.Tensor) -> Any:
    """A parameter that is lazy, or has been cast to float32, has no use for one."""
    if torch.nn.parameter.is_lazy(param) or param.element_size() != 2:
        return torch.zeros_like(remainder, dtype=getattr(torch, mode))
    return as_code(run.library, mode, param, remainder)


def as_saved(held: Any, mode: str | None) -> Any:
    """Undo a cast of what was saved under this mode, or warn that it cannot be undone."""
    if not torch.is_tensor(held) or mode == "stochastic":
        return held
    if mode is None and held.is_floating_point():
        return held.float()
    if mode is None or (mode, held.dtype) == ("int16", torch.int8):
        warnings.warn(
            "The checkpoint's compensation was cast as it was read, and is dropped: each weight "
            "goes on from its 16 bits. To keep it, load into an optimizer that has taken no step.",
            OptFactoryWarning,
            stacklevel=2,
        )
        return torch.zeros_like(held)
    dtype = getattr(torch, mode)
    if held.dtype == dtype:
        return held
    return held.float().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)
