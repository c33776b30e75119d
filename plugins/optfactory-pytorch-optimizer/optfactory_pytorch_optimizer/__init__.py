"""The optimizers of pytorch-optimizer, as the catalog `pytorch_optimizer.*`."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from optfactory.catalogs import Catalog, keyword_defaults
from optfactory.catalogs.torch import native_params
from optfactory.errors import TargetError

_OPTIONAL_KEY = re.compile(
    r"""(?:group|kwargs)\.(?:get|pop)\(\s*['"](\w+)|['"](\w+)['"] in group"""
)
_BOOKKEEPING = {"step", "params", "use_muon", "clip_global_grad_norm"}


def _load() -> dict[str, Callable[..., Any]]:
    from pytorch_optimizer.optimizer import OPTIMIZERS

    return {make.__name__: make for make in OPTIMIZERS.values()}


def _source(make: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(make) if make.__module__.startswith("pytorch_optimizer") else ""
    except OSError:
        return ""


def _arguments(make: Callable[..., Any]) -> dict[str, Any]:
    """The named arguments, and the options such as `cautious` that the class reads by key.

    The classes accept any keyword at all, so only their source tells an option from a typo.
    """
    keys = {a or b for a, b in _OPTIONAL_KEY.findall(_source(make))} - _BOOKKEEPING
    arguments = dict.fromkeys(sorted(keys)) | keyword_defaults(make)
    arguments.pop("model", None)
    return arguments


def _with_muon_flags(params: list[Any]) -> list[dict[str, Any]]:
    """The Muon family needs each group marked. Unmarked, matrices get Muon and the rest AdamW."""
    marked = []
    for group in params if isinstance(params[0], Mapping) else [{"params": params}]:
        if "use_muon" in group:
            marked.append(group)
            continue
        tensors = [item[1] if isinstance(item, tuple) else item for item in group["params"]]
        for flag in (True, False):
            if chosen := [tensor for tensor in tensors if (tensor.ndim > 1) == flag]:
                marked.append({**group, "params": chosen, "use_muon": flag})
    return marked


def _construct(make: Callable[..., Any], target: Any, keywords: dict[str, Any]) -> Any:
    if "model" in keyword_defaults(make):
        if not hasattr(target, "named_parameters"):
            raise TargetError(f"{make.__name__} needs the module itself, not its parameters.")
        return make(target, **keywords)
    params = native_params(target)
    if params and "use_muon" in _source(make):
        params = _with_muon_flags(params)
    return make(params, **keywords)


_IN_BACKWARD = "It has no step(): it updates in its own fused_backward(). Construct it yourself."

catalog = Catalog(
    backend="pytorch",
    load=_load,
    construct=_construct,
    arguments=_arguments,
    synonyms={"amsgrad": "ams_bound", "decoupled_weight_decay": "weight_decouple"},
    refused={
        "AdaLOMO": _IN_BACKWARD,
        "LOMO": _IN_BACKWARD,
        "Magma": "It wraps another optimizer: build that, and pass it to Magma.",
    },
    interface=1,
)
