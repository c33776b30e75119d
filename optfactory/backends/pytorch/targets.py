"""Find the parameters in whatever PyTorch users give an optimizer.

Uses private interfaces: the base classes of convolutions and norms, and a layer's `_parameters`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from optfactory.backends.pytorch.group_matcher import declared_layers
from optfactory.errors import TargetError, shown
from optfactory.recipe.parameters import ParameterInfo, layer_kind, merge_tied, norm_trait, revised

_KINDS = {
    "embedding": (nn.Embedding, nn.EmbeddingBag),
    "linear": (nn.Linear, nn.Bilinear, nn.MultiheadAttention),
    "conv": nn.modules.conv._ConvNd,
    "recurrent": (nn.RNNBase, nn.RNNCellBase),
}
_NORMS: dict[str, Any] = {
    "batch_norm": nn.modules.batchnorm._BatchNorm,
    "group_norm": nn.GroupNorm,
    "instance_norm": nn.modules.instancenorm._InstanceNorm,
    "layer_norm": nn.LayerNorm,
    "rms_norm": getattr(nn, "RMSNorm", ()),  # From PyTorch 2.4.
}
# Wrappers put these in parameters' names, and a model's names should not depend on them.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class GivenGroup(NamedTuple):
    """A group as the user gave it: its parameters, and its other keys."""

    params: list[torch.Tensor]
    infos: list[ParameterInfo]
    keys: dict[Any, Any]


def describe(target: Any) -> list[ParameterInfo]:
    """List a target's parameters."""
    return [info for group in read_target(target) for info in group.infos]


def read_target(target: Any) -> list[GivenGroup]:
    """Read a module, parameters, named parameters or group dicts. Only a dict may be empty."""
    if isinstance(target, nn.Module):
        whole = GivenGroup(*merge_tied(_from_module(target)), {})
        return [whole] if whole.params else []
    if isinstance(target, Mapping):
        is_state_dict = hasattr(target, "_metadata")
        if is_state_dict and not any(getattr(x, "requires_grad", 0) for x in target.values()):
            raise TargetError("A state_dict's tensors get no gradients. Pass the model itself.")
        target = [target] if "params" in target else target.items()
    items = _ordered(target)
    given = items if not items or isinstance(items[0], Mapping) else [{"params": items}]
    names: set[str] = set()
    groups = []
    for group in given:
        if not isinstance(group, Mapping) or "params" not in group:
            raise TargetError(f"A parameter group is a dict with 'params', not {shown(group)}.")
        params: list[Any] = (
            [group["params"]] if torch.is_tensor(group["params"]) else _ordered(group["params"])
        )
        if len(group.get("param_names", ())) == len(params):
            params = list(zip(group.get("param_names", ()), params, strict=True))
        params, infos = merge_tied(map(_from_item, params))
        for position, info in enumerate(infos):
            # Two models' named parameters can be chained, and then their names can repeat.
            if not info.named or info.name in names:
                stem = f"{info.name}#" if info.named else ""
                infos[position] = replace(info, name=f"{stem}{len(names)}")
            names.add(infos[position].name)
        keys = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        groups.append(GivenGroup(params, infos, keys))
    return groups


def _ordered(target: Any) -> list[Any]:
    if isinstance(target, set | frozenset):
        raise TargetError("A set's order changes between runs. Pass the parameters in a list.")
    if not isinstance(target, Iterable) or isinstance(target, str | torch.Tensor):
        advice = " Did you mean to call it?" if callable(target) else ""
        raise TargetError(
            "The pytorch backend needs a module, or a list of parameters, named parameters or "
            f"group dicts, not a {type(target).__name__}.{advice}"
        )
    return list(target)


def _from_module(model: nn.Module) -> Iterator[tuple[torch.Tensor, ParameterInfo]]:
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    listed = getattr(model, "no_weight_decay", None)
    undecayed = list(listed()) if callable(listed) else []
    layers = declared_layers(model, (_unwrapped(name) for name, _ in model.named_parameters()))
    modules = dict(model.named_modules(remove_duplicate=False))
    for prefix, module in modules.items():
        # A parametrization, such as weight_norm, moves a layer's weight into a module of its own.
        layer = modules.get(re.sub(r"(^|\.)parametrizations\.\w+$", "", prefix), module)
        kind = layer_kind(module, _KINDS)
        for name, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            info = ParameterInfo(_unwrapped(name), _shape(param), kind, ordered=True)
            traits = _traits(info.name, param, module, undecayed)
            info = replace(info, traits=traits, declared_layer=layers.get(info.name))
            yield param, _in_layer(info, layer)


def _in_layer(info: ParameterInfo, layer: nn.Module) -> ParameterInfo:
    """Add what is known of the layers that libraries define for themselves, by their classes."""
    kind, ndim = layer_kind(layer, _KINDS), len(info.shape or ())
    classes, own_name = type(layer).__mro__, type(layer).__name__
    if kind == "norm" and not _NORMS.keys() & set(info.traits or ()):
        # T5 calls its RMSNorm a LayerNorm.
        trait = "rms_norm" if own_name.endswith("T5LayerNorm") else norm_trait(own_name)
        is_known = trait != "layer_norm" or "LayerNorm" in own_name
        return revised(info, kind=kind, traits=(trait, *(info.traits or ()))) if is_known else info
    if kind != "other":
        return revised(info, kind=kind)
    if any(cls.__name__ == "Conv1D" for cls in classes) and hasattr(layer, "nf"):
        return revised(info, kind="linear", axes=(1, 0) if ndim == 2 else None)
    if ndim == 3 and getattr(layer, "is_transposed", None) is True:  # Experts, `[n, in, out]`.
        return revised(info, kind="linear", axes=(0, 2, 1), stack=1)
    weight = layer._parameters.get("weight")
    weight_ndim = len(_shape(weight) or ()) if weight is not None else 0
    if weight_ndim == 2 and re.search(r"(Router|Linear)$", own_name):
        return revised(info, kind="linear")
    if weight_ndim == ndim == 3 and re.search(r"Expert|Mo[Ee]", own_name):
        return revised(info, kind="linear", stack=1)
    if weight_ndim > 2 and re.search(r"Conv(olution)?(?![a-z])", own_name):
        return revised(info, kind="conv")
    return info


def _traits(name: str, param: Any, module: Any, undecayed: list[str]) -> tuple[str, ...]:
    holds = {trait: isinstance(module, cls) for trait, cls in _NORMS.items()}
    own = getattr(param, "_optim", None)
    own_zero = isinstance(own, Mapping) and own.get("weight_decay") == 0
    holds["no_decay_attribute"] = own_zero or bool(getattr(param, "_no_weight_decay", False))
    holds["no_decay_method"] = any(fnmatchcase(name, pattern) for pattern in undecayed)
    return tuple(trait for trait in holds if holds[trait])


def _from_item(item: Any) -> tuple[torch.Tensor, ParameterInfo]:
    name, param = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
    if not isinstance(param, torch.Tensor):
        raise TargetError(
            f"The pytorch backend optimizes tensors, and was given a {type(param).__name__}. "
            "Is the backend right for this model?"
        )
    if not (param.is_leaf or param.retains_grad):
        raise TargetError("A tensor computed from others gets no gradient. Pass leaf tensors.")
    named = name is not None
    name, traits = _unwrapped(str(name)) if named else "", _traits("", param, None, [])
    return param, ParameterInfo(name, _shape(param), named=named, traits=traits, ordered=True)


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _shape(param: torch.Tensor) -> tuple[int, ...] | None:
    return None if nn.parameter.is_lazy(param) else tuple(param.shape)
