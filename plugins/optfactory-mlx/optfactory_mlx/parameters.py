"""Names, kinds and layouts of the parameters in an MLX module or tree."""

from collections import Counter
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from optfactory.errors import TargetError, shown
from optfactory.recipe.parameters import ParameterInfo, layer_kind, norm_trait

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_KINDS = {
    "embedding": nn.Embedding,
    "linear": (nn.Linear, nn.Bilinear),
    "conv": (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED),
    "recurrent": (nn.RNN, nn.GRU, nn.LSTM),
}


def trainable(target: Any) -> Any:
    """The tree of a target's parameters, less those that MLX has frozen."""
    return target.trainable_parameters() if isinstance(target, nn.Module) else target


def assign(target: Any, new: Any) -> None:
    """Put new parameters into a module or tree, and keep those that `new` leaves out."""
    if isinstance(target, nn.Module):
        target.update(new)
        return
    for key, value in new.items() if isinstance(new, dict) else enumerate(new):
        if isinstance(value, dict | list):
            assign(target[key], value)
        else:
            target[key] = value


def leaves(target: Any) -> dict[str, mx.array]:
    """A target's parameters by dotted name."""
    found = tree_flatten(trainable(target))
    for name, leaf in found:
        if not (name and isinstance(leaf, mx.array)):
            raise TargetError(
                "The mlx backend needs a module or a dict of MLX arrays, but "
                f"{repr(name) if name else 'the target'} is {shown(leaf)}."
            )
    for name, count in Counter(name for name, _ in found).items():
        if count > 1:
            raise TargetError(f"{count} parameters have the dotted name {name!r}. Rename them.")
    return dict(found)


def describe(target: Any) -> list[ParameterInfo]:
    """List a target's parameters."""
    layers = dict(target.named_modules()) if isinstance(target, nn.Module) else {}
    infos = []
    for name, leaf in leaves(target).items():
        owner = name
        while owner and owner not in layers:
            owner = owner.rpartition(".")[0]
        layer = layers.get(owner)
        kind = None if layer is None else layer_kind(layer, _KINDS)
        axes = _conv_axes(layer, leaf.ndim) if kind == "conv" and leaf.ndim > 2 else None
        traits = (norm_trait(type(layer).__name__),) if kind == "norm" else None
        shape, ordered = tuple(leaf.shape), bool(layers)
        infos.append(ParameterInfo(name, shape, kind, axes, traits=traits, ordered=ordered))
    return infos


def _conv_axes(layer: Any, ndim: int) -> tuple[int, ...]:
    """MLX stores `[out, *kernel, in]`. PyTorch puts `in` first in a transposed convolution."""
    channels = (ndim - 1, 0) if isinstance(layer, _TRANSPOSED) else (0, ndim - 1)
    return (*channels, *range(1, ndim - 1))
