"""What a backend tells the recipe about each parameter."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

Parameter = TypeVar("Parameter")


@dataclass(frozen=True)
class ParameterInfo:
    """A parameter's dotted name, shape and place in the model.

    `shape` is None until a lazy parameter is created. `kind` is the owning layer's: one of
    `LAYER_KINDS`, "other", or None when the target shows no layers. `axes` transposes the stored
    array to PyTorch's layout, `[out, in, *kernel]`; None means that it is stored so. A parameter
    that is not `named` goes by its position. A tied one has `other_names`. `traits` are those
    of `FINER_KINDS` that hold for it, or None where the backend cannot tell.
    """

    name: str
    shape: tuple[int, ...] | None
    kind: str | None = None
    axes: tuple[int, ...] | None = None
    named: bool = True
    other_names: tuple[str, ...] = ()
    traits: tuple[str, ...] | None = field(default=None, compare=False)

    @property
    def kinds(self) -> tuple[str | None, ...]:
        """Every value of the selector `kind` that this parameter answers to."""
        if self.traits is None and self.kind == "norm":
            return self.kind, norm_trait(self.name)
        return self.kind, *(self.traits or ())

    @property
    def canonical_shape(self) -> tuple[int, ...] | None:
        """The shape in PyTorch's layout."""
        if self.shape is None or self.axes is None:
            return self.shape
        return tuple(self.shape[axis] for axis in self.axes)


def kernel_axes(ndim: int) -> tuple[int, ...] | None:
    """The `axes` of a weight stored as Flax and Keras do: `[*kernel, in, out]`."""
    return (ndim - 1, ndim - 2, *range(ndim - 2)) if ndim > 1 else None


def merge_tied(
    found: Iterable[tuple[Parameter, ParameterInfo]],
) -> tuple[list[Parameter], list[ParameterInfo]]:
    """List each parameter once, under its first name. An embedding stays one when it is tied."""
    merged: dict[int, tuple[Parameter, ParameterInfo]] = {}
    for parameter, info in found:
        if id(parameter) in merged:
            first = merged[id(parameter)][1]
            kind = "embedding" if info.kind == "embedding" else first.kind
            info = replace(first, kind=kind, other_names=(*first.other_names, info.name))
        merged[id(parameter)] = parameter, info
    return [parameter for parameter, _ in merged.values()], [info for _, info in merged.values()]


def norm_trait(name: str) -> str:
    """The sort of normalisation that a layer's name suggests, or else the commonest."""
    found = re.search(r"(batch|group|instance|rms)_?(re)?norm|(?<![a-z])bn(?![a-z])", name.lower())
    return f"{found[1] or 'batch'}_norm" if found else "layer_norm"


def is_norm_name(class_name: str) -> bool:
    """Whether a layer class is named as a norm, like `LlamaRMSNorm` or `BatchNorm2d`."""
    return re.search(r"(Norm|[nN]ormalization)(Act)?(\d[dD]|\d+)?$", class_name) is not None
