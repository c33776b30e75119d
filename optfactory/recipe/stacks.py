"""Weights whose leading axes are a stack of layers or experts."""

import re
from collections.abc import Sequence

from optfactory.errors import ArgumentError, at
from optfactory.recipe.model import Recipe
from optfactory.recipe.names import WEIGHTS, leaf, owner, words
from optfactory.recipe.parameters import ParameterInfo, restacked, revised
from optfactory.recipe.roles import with_roles
from optfactory.recipe.selection import Selector

# A convolution with this many inputs and taps has more outputs than taps.
_WIDE = 16
_CONV1D = re.compile(r"\b(c_attn|c_fc|c_proj|q_attn)(\.base_layer)?\.weight$")


def with_structure(recipe: Recipe, infos: Sequence[ParameterInfo]) -> list[ParameterInfo]:
    """The descriptions that a recipe's groups and rules go by.

    They are the backend's, with what names and shapes tell and what the recipe's `stack` says.
    """
    infos = _with_expert_biases(infos)
    by_name = {info.name: info for info in infos}
    infos = with_roles(_with_conv1d(infos, by_name))
    infos = [_as_experts(info, by_name) for info in infos]
    stated = _stated(recipe, infos)
    return with_roles(restacked(infos, stated)) if stated else infos


def _stated(recipe: Recipe, infos: Sequence[ParameterInfo]) -> dict[int, tuple[str, ...]]:
    """What each leading axis counts, for the parameters of which the recipe says it."""
    selector, stated = Selector(infos), {}
    for index, entry in enumerate(recipe.groups):
        if "stack" in entry.effects:
            axes = tuple(axis for axis in entry.effects["stack"] if axis != "none")
            with at("groups", index, source=recipe.source):
                for position in selector.select(entry):
                    name, shape = infos[position].name, infos[position].shape
                    if shape is not None and len(shape) < len(axes):
                        raise ArgumentError(f"{name!r} has shape {shape}: too few axes to stack.")
                    stated[position] = axes
    return stated


def _with_conv1d(
    infos: Sequence[ParameterInfo], by_name: dict[str, ParameterInfo]
) -> list[ParameterInfo]:
    """GPT-2's linear layers are stored `[in, out]`. Without the layers, their biases tell."""

    def may_be(info: ParameterInfo) -> bool:
        return info.kind is None and len(info.shape or ()) == 2 and bool(_CONV1D.search(info.name))

    def has_bias_for_columns(info: ParameterInfo) -> bool:
        bias, shape = by_name.get(f"{owner(info.name)}.bias"), info.shape or ()
        return bias is not None and bias.shape == shape[1:] != shape[:1]

    if not any(map(has_bias_for_columns, filter(may_be, infos))):
        return list(infos)
    return [revised(info, axes=(1, 0)) if may_be(info) else info for info in infos]


def _is_in_experts(info: ParameterInfo) -> bool:
    """Whether a parameter may hold all the experts, unlike `experts.3.up.weight`."""
    found = re.search(r"(?i)experts(.*)", info.name)
    return found is not None and not re.match(r"[._]\d|.*(conv|router|gate\.)", found[1])


def _with_expert_biases(infos: Sequence[ParameterInfo]) -> list[ParameterInfo]:
    """A bias with a row for each matrix of its weight is a stack of vectors."""
    weights = {x.name: x.shape for x in infos if x.shape and len(x.shape) == 3 and x.kind != "conv"}

    def has_rows(info: ParameterInfo) -> bool:
        shape, stem = info.shape or (), info.name.removesuffix("bias")
        if info.stack or len(shape) != 2 or stem == info.name:
            return False
        weight = weights.get(stem[:-1]) or weights.get(f"{stem}weight") or ()
        return _is_in_experts(info) or (weight[:1] == shape[:1] and shape[1] in {*weight[1:]} - {1})

    return [_stacked(info, 1, None) if has_rows(info) else info for info in infos]


def _as_experts(info: ParameterInfo, by_name: dict[str, ParameterInfo]) -> ParameterInfo:
    """A weight of three axes that is no convolution's is a stack of matrices."""
    shape = info.shape or ()
    if len(shape) < 3 or info.stack or info.role or info.axes or info.kind not in (None, "other"):
        return info
    prefix = info.name.removesuffix(leaf(info.name))
    up, down, bias = (by_name.get(prefix + name) for name in ("gate_up_proj", "down_proj", "bias"))
    if not (_is_in_experts(info) or (len(shape) == 3 and _is_no_convolution(info, bias))):
        return info
    stack = len(shape) - 2
    if up and up.shape and down and down.shape:
        # The gate doubles the first matrix's outputs, which shows which way round both are stored.
        turned = up.shape[-1:] == tuple(2 * size for size in down.shape[-2:-1])
    else:
        turned = bias is not None and bias.shape == (*shape[:stack], shape[-1]) != shape[:-1]
    return _stacked(info, stack, (*range(stack), stack + 1, stack) if turned else None)


def _is_no_convolution(info: ParameterInfo, bias: ParameterInfo | None) -> bool:
    if bias and bias.shape and bias.shape[:1] == (info.shape or ())[:1]:
        return bool(bias.stack)
    (first, rows, columns), own = info.shape or (), words(leaf(info.name))
    if "conv" in info.name.lower() or own & {"filter", "filters"}:
        return False
    if first == rows * columns:  # One matrix, whose other side is split into attention heads.
        return False
    if columns >= max(first, _WIDE) and rows >= _WIDE:
        return True
    if leaf(info.name) in WEIGHTS or re.match(r"weight_(v|orig)$|original", leaf(info.name)):
        # A convolution has few taps, where a stack has few matrices.
        return "moe" in words(info.name) or (info.kind == "other" and columns >= first and rows > 1)
    # Convolution layers give their weights no other names. A lone array could be anything.
    return info.kind == "other" or "proj" in own or ("." in info.name and "kernel" not in own)


def _stacked(info: ParameterInfo, stack: int, axes: tuple[int, ...] | None) -> ParameterInfo:
    kind = "linear" if info.kind == "other" and _is_in_experts(info) else info.kind
    return revised(info, kind=kind, stack=stack, axes=axes, merged=None)
