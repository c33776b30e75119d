"""Names, kinds and layouts of a pytree's leaves, read from the names that Flax and Haiku give."""

import math
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from optfactory.backends.jax.stacks import find_stacks
from optfactory.errors import TargetError, shown
from optfactory.recipe.parameters import (
    ParameterInfo,
    as_bias,
    as_kernel,
    attention_inputs,
    restacked,
    revised,
)

_CELL = re.compile(r"(lstm|gru|rnn|mgu)_?cell|\.dense_[ih]\.\w+$", re.I)
_GATE = re.compile(r"\.[ih][ifgorzn]\.\w+$", re.I)
_STATE_GATE = re.compile(r"\.h[ng]\.\w+$")
_TRANSPOSED = re.compile(r"(conv_?transpose|deconv)\w*\.kernel$", re.I)
_HAIKU_WEIGHT = re.compile(r"(linear|conv\d_d)\w*\.w$")


def parameter_tree(target: Any) -> Any:
    """The target itself, or the parameters of a Flax NNX module."""
    nnx = sys.modules.get("flax.nnx")
    return nnx.state(target, nnx.Param) if nnx and isinstance(target, nnx.Module) else target


def with_parameters(target: Any, tree: Any) -> Any:
    """The reverse of `parameter_tree`. A module is changed in place."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(target, nnx.Module):
        nnx.update(target, tree)
        return target
    return tree


def own_copy(target: Any) -> Any:
    """What `with_parameters` may change, with the target left as it is."""
    nnx = sys.modules.get("flax.nnx")
    return nnx.clone(target) if nnx and isinstance(target, nnx.Module) else target


def with_paths(tree: Any) -> list[tuple[str, Any]]:
    """A tree's leaves, with paths that Flax's boxes and a checkpoint's containers do not change."""
    found = []
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
        text = "." + jax.tree_util.keystr(path, simple=True, separator=".")
        while text.endswith(".value"):
            text = text.removesuffix(".value")
        found.append((text, leaf))
    return found


def describe(target: Any) -> list[ParameterInfo]:
    """List a pytree's leaves, in the order of `jax.tree.leaves`."""
    found = jax.tree_util.tree_leaves_with_path(parameter_tree(target))
    full_names = _dotted([path for path, _ in found])
    for full, (_, leaf) in zip(full_names, found, strict=True):
        if not (isinstance(leaf, float) or hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            raise TargetError(
                f"Expected a pytree of arrays, but {repr(full) if full else 'the target'} is "
                f"{shown(leaf)}. Pass the parameters, such as the result of model.init."
            )
    for name, count in Counter(full_names).items():
        if count > 1:
            raise TargetError(f"{count} leaves have the dotted name {name!r}. Rename them.")
    # Linen wraps the parameters in a collection, which is no part of the model's own names.
    wrapped = all(name.startswith("params.") for name in full_names)
    named = any(not isinstance(key, jax.tree_util.SequenceKey) for p, _ in found for key in p)
    stored = {
        name: getattr(leaf, "shape", ()) for name, (_, leaf) in zip(full_names, found, strict=True)
    }
    infos = _with_kinds([_laid_out(name, stored) for name in stored])
    if wrapped:
        infos = [
            replace(x, name=x.name.removeprefix("params."), other_names=(x.name,)) for x in infos
        ]
    else:
        infos = [replace(x, name=x.name or "0", named=named) for x in infos]
    return _with_unusual_kernels(restacked(infos, find_stacks(infos)))


def _dotted(paths: Sequence[tuple[Any, ...]]) -> list[str]:
    """Flax boxes an array as the only child `value` of its variable, which is left out."""
    box = jax.tree_util.GetAttrKey("value")
    children = Counter(path[:depth] for path in paths for depth in range(len(path)))
    bare = [
        path[:-1] if path[-1:] == (box,) and children[path[:-1]] == 1 else path for path in paths
    ]
    return [jax.tree_util.keystr(x, simple=True, separator=".").replace("/", ".") for x in bare]


def _laid_out(name: str, shapes: Mapping[str, tuple[int, ...]]) -> ParameterInfo:
    info = ParameterInfo(name, shapes[name])
    if name.endswith("kernel") or _HAIKU_WEIGHT.search(name):
        # A convolution may be called `out` too, but has no `query` beside it.
        attends = re.sub(r"\w+\.kernel$", "query.kernel", name) in shapes
        return as_kernel(info, attention_inputs(name) if attends else None)
    layer, dot, leaf = name.rpartition(".")
    return as_bias(info) if leaf == "bias" and f"{layer}{dot}kernel" in shapes else info


def _with_unusual_kernels(infos: Sequence[ParameterInfo]) -> list[ParameterInfo]:
    """Find, among what looks like convolutions, transposed ones and `DenseGeneral` layers."""
    by_name = {info.name: info for info in infos}
    for info in infos:
        if info.kind != "conv" or not info.name.endswith("kernel"):
            continue
        bias = by_name.get(info.name.removesuffix("kernel") + "bias")
        shape, stack = info.shape or (), tuple(range(info.stack))
        outputs = (bias.shape or ())[info.stack :] if bias else shape[-1:]
        if shape[len(shape) - len(outputs) :] != outputs:
            continue
        if bias and len(outputs) > 1:
            inputs = math.prod(shape[info.stack : -len(outputs)])
            merged = (*shape[: info.stack], inputs, math.prod(outputs))
            axes = (*stack, info.stack + 1, info.stack)
            by_name[info.name] = revised(info, kind="linear", merged=merged, axes=axes)
            by_name[bias.name] = revised(bias, kind="linear")
        elif _TRANSPOSED.search(info.name):
            # PyTorch puts `in` first in a transposed convolution.
            last = len(shape) - 1
            axes = (*stack, last - 1, last, *range(info.stack, last - 1))
            by_name[info.name] = revised(info, axes=axes)
    return list(by_name.values())


def _with_kinds(infos: Sequence[ParameterInfo]) -> list[ParameterInfo]:
    """A layer shows its kind in its weight's name. Its other leaves, such as a bias, share it."""
    layers = {}
    gated = {info.name.rsplit(".", 2)[0] for info in infos if _STATE_GATE.search(info.name)}
    for info in infos:
        layer, _, leaf = info.name.rpartition(".")
        if info.axes:
            kind = "linear" if len(info.axes) == 2 else "conv"
            # A plain layer may be called `in` or `ho` too, but has no `hn` or `hg` beside it.
            is_gate = _GATE.search(info.name) and layer.rpartition(".")[0] in gated
            layers[layer] = "recurrent" if is_gate or _CELL.search(info.name) else kind
        elif leaf in ("embedding", "embeddings"):
            layers[layer] = "embedding"
        elif leaf == "scale":
            layers.setdefault(layer, "norm")
    otherwise = "other" if layers else None
    return [replace(x, kind=layers.get(x.name.rpartition(".")[0], otherwise)) for x in infos]
