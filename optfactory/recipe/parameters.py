"""What a backend tells the recipe about each parameter."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

Parameter = TypeVar("Parameter")
NORM_KINDS = ("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm")


@dataclass(frozen=True)
class ParameterInfo:
    """A parameter's dotted name, shape and place in the model.

    `shape` is None until a lazy parameter is created. `kind` is the owning layer's: one of
    `LAYER_KINDS`, "other", or None when the target shows no layers. `axes` transposes the stored
    array to PyTorch's layout, `[out, in, *kernel]`; None means that it is stored so. A parameter
    that is not `named` goes by its position. A tied one has `other_names`. `traits` are those
    of `FINER_KINDS` that hold for it, or None where the backend cannot tell. `merged` is the shape
    to take before `axes`, where PyTorch has one axis for several, such as attention's heads.

    The first `stack` axes, in either layout, count layers or experts. If it is `scanned`, the first
    counts layers. `role` is "embedding", "head" or "gain" for a tensor of several axes that is no
    hidden matrix. `ordered` says that the backend lists parameters as the model defines them.
    `declared_layer` is its depth by a timm model's `group_matcher`.
    `former` is how the first release described the parameter, where that differs: its checkpoints
    are laid out so.
    """

    name: str
    shape: tuple[int, ...] | None
    kind: str | None = None
    axes: tuple[int, ...] | None = None
    named: bool = True
    other_names: tuple[str, ...] = ()
    traits: tuple[str, ...] | None = field(default=None, compare=False)
    merged: tuple[int, ...] | None = None
    stack: int = 0
    scanned: bool = False
    role: str | None = None
    ordered: bool = field(default=False, compare=False)
    declared_layer: int | None = field(default=None, compare=False)
    former: "ParameterInfo | None" = field(default=None, compare=False, repr=False)

    @property
    def kinds(self) -> tuple[str | None, ...]:
        """Every value of the selector `kind` that this parameter answers to."""
        if self.traits is None and self.kind == "norm":
            return self.kind, norm_trait(self.name)
        return self.kind, *(self.traits or ())

    @property
    def canonical_shape(self) -> tuple[int, ...] | None:
        """The shape in PyTorch's layout."""
        shape = self.merged or self.shape
        return shape if shape is None or not self.axes else tuple(shape[i] for i in self.axes)

    @property
    def layer_shape(self) -> tuple[int, ...] | None:
        """The shape of one layer or expert of a stack, in PyTorch's layout."""
        shape = self.canonical_shape
        return shape and shape[self.stack :]

    def to_canonical(self, xp: Any, array: Any) -> Any:
        """An array that is stored like this parameter, in PyTorch's layout."""
        array = xp.reshape(array, self.merged) if self.merged else array
        return xp.permute_dims(array, self.axes) if self.axes else array

    def to_stored(self, xp: Any, array: Any) -> Any:
        """The reverse of `to_canonical`."""
        if self.axes:
            array = xp.permute_dims(array, tuple(map(self.axes.index, range(len(self.axes)))))
        return xp.reshape(array, self.shape) if self.merged else array


def revised(info: ParameterInfo, **changes: Any) -> ParameterInfo:
    """A description with these changes, which keeps the first release's as its `former`."""
    if all(getattr(info, name) == value for name, value in changes.items()):
        return info
    return replace(info, **changes, former=info.former or info)


def kernel_axes(ndim: int) -> tuple[int, ...] | None:
    """The `axes` of a weight stored as Flax and Keras do: `[*kernel, in, out]`."""
    return (ndim - 1, ndim - 2, *range(ndim - 2)) if ndim > 1 else None


def as_kernel(info: ParameterInfo, inputs: int | None = None) -> ParameterInfo:
    """Mark a weight as `[*kernel, in, out]`, or as dense with its first `inputs` axes for input."""
    shape = info.shape or ()
    if inputs is None or len(shape) < 3:
        return replace(info, axes=kernel_axes(len(shape)))
    return replace(info, axes=(1, 0), merged=(math.prod(shape[:inputs]), math.prod(shape[inputs:])))


def as_bias(info: ParameterInfo) -> ParameterInfo:
    """Mark a bias as a vector, even if it has a row for each head."""
    shape = info.shape or ()
    return replace(info, merged=(math.prod(shape),)) if len(shape) > 1 else info


def restacked(
    infos: Sequence[ParameterInfo], stacks: Mapping[int, Sequence[str]]
) -> list[ParameterInfo]:
    """Read again the parameters at these positions, whose first axes are "layers" or "experts"."""
    result, kinds = list(infos), {}
    for position, counted in stacks.items():
        info = infos[position]
        if len(counted) != info.stack:
            info = _as_stack(info, len(counted))
            if info.axes and info.kind in ("linear", "conv"):
                kinds[info.name.rpartition(".")[0]] = (
                    "conv" if len(info.layer_shape or ()) > 2 else "linear"
                )
        result[position] = revised(info, scanned=tuple(counted[:1]) == ("layers",))
    # A stack of dense kernels has as many axes as a convolution's. Its bias shares its kind.
    for position in stacks:
        if kind := kinds.get(infos[position].name.rpartition(".")[0]):
            result[position] = revised(result[position], kind=kind)
    return result


def _as_stack(info: ParameterInfo, stack: int) -> ParameterInfo:
    whole, shape = info.former or info, info.shape or ()
    one = ParameterInfo(info.name, shape[stack:])
    if not stack:
        one = whole
    elif whole.axes:
        one = as_kernel(one, attention_inputs(info.name) if whole.merged else None)
    elif whole.merged:
        one = as_bias(one)
    axes = one.axes and (*range(stack), *(axis + stack for axis in one.axes))
    return revised(info, stack=stack, axes=axes, merged=one.merged and shape[:stack] + one.merged)


def attention_inputs(name: str) -> int | None:
    """For Flax's and Keras's attention kernels, the `inputs` of `as_kernel`, told by their name."""
    if re.search(r"\b(query|key|value)\.kernel$", name):
        return 1
    return -1 if re.search(r"\b(out|attention_output)\.kernel$", name) else None


def merge_tied(
    found: Iterable[tuple[Parameter, ParameterInfo]],
) -> tuple[list[Parameter], list[ParameterInfo]]:
    """List each parameter once, under its first name. An embedding stays one when it is tied."""
    merged: dict[int, tuple[Parameter, ParameterInfo]] = {}
    for parameter, info in found:
        if id(parameter) in merged:
            info = _tied(merged[id(parameter)][1], info)
        merged[id(parameter)] = parameter, info
    return [parameter for parameter, _ in merged.values()], [info for _, info in merged.values()]


def _tied(first: ParameterInfo, other: ParameterInfo) -> ParameterInfo:
    kind = "embedding" if other.kind == "embedding" else first.kind
    former = None
    if first.former or other.former:
        former = _tied(first.former or first, other.former or other)
    return replace(first, kind=kind, other_names=(*first.other_names, other.name), former=former)


def norm_trait(name: str) -> str:
    """The sort of normalisation that a layer's name suggests, or else the commonest."""
    found = re.search(r"(batch|group|instance|rms)_?(re)?norm|(?<![a-z])bn(?![a-z])", name.lower())
    return f"{found[1] or 'batch'}_norm" if found else "layer_norm"


def layer_kind(layer: object, classes: Mapping[str, Any]) -> str:
    """A layer's kind, given a framework's classes of each kind.

    A norm is told by its name, because models often define their own RMSNorm or LayerNorm.
    """
    for kind, own in classes.items():
        if isinstance(layer, own):
            return kind
    return "norm" if any(is_norm_name(cls.__name__) for cls in type(layer).__mro__) else "other"


def is_norm_name(class_name: str) -> bool:
    """Whether a layer class is named as a norm, like `LlamaRMSNorm` or `BatchNorm2d`."""
    return re.search(r"(Norm|[nN]ormalization)(Act)?(\d[dD]|\d+)?$", class_name) is not None
