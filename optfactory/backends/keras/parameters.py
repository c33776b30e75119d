"""Names, kinds and layouts of a Keras model's variables.

Keras numbers unnamed layers across the whole process, so the second copy of a model has
`dense_2` where the first has `dense`. Here such layers are numbered within their parent.

Uses private interfaces: `Layer._flatten_layers`, as only a model lists its sublayers in public.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras

from optfactory.errors import TargetError, shown
from optfactory.recipe.parameters import (
    ParameterInfo,
    as_bias,
    as_kernel,
    attention_inputs,
    is_norm_name,
    merge_tied,
    norm_trait,
    restacked,
)

_KINDS = {
    "norm": r"Normalization$",
    "embedding": r"Embedding$",
    "recurrent": r"(RNN|LSTM|GRU)(Cell)?$",
    "conv": r"Conv\dD(Transpose)?$",
    "linear": r"Dense$",
}
_EQUATION = re.compile(r"(.+),(\w+)->(.+)")


def describe(target: Any) -> list[ParameterInfo]:
    """List the trainable variables of a model, a layer, or a list of variables."""
    return find_variables(target)[1]


def find_variables(target: Any) -> tuple[list[Any], list[ParameterInfo]]:
    """Return the trainable variables, in Keras's order, and what is known of each."""
    if isinstance(target, keras.layers.Layer):
        found, infos = merge_tied(_walk(target, "", ""))
        by_identity = dict(zip(map(id, found), infos, strict=True))
        variables = target.trainable_variables
        return variables, [by_identity[id(variable)] for variable in variables]
    if isinstance(target, Mapping):
        named = [(variable, str(name)) for name, variable in target.items()]
    else:
        is_list = isinstance(target, Iterable) and not hasattr(target, "shape")
        named = [(variable, "") for variable in (target if is_list else [target])]
    for variable, _ in named:
        if not isinstance(variable, keras.Variable):
            raise TargetError(f"Expected a Keras model or its variables, got {shown(variable)}.")
    named = [(variable, name) for variable, name in named if variable.trainable]
    paths = _from_paths([variable.path for variable, _ in named])
    return merge_tied(
        (variable, _info(variable, name or path))
        for (variable, name), path in zip(named, paths, strict=True)
    )


def _info(variable: Any, name: str, layer: Any = None) -> ParameterInfo:
    shape = tuple(variable.shape)
    guess = "embedding" if variable.name == "embeddings" else None
    info = ParameterInfo(name, shape, guess if layer is None else _kind(layer), ordered=True)
    if not variable.name.endswith("kernel"):
        return as_bias(info) if variable.name == "bias" else info
    depthwise = isinstance(layer, keras.layers.DepthwiseConv1D | keras.layers.DepthwiseConv2D)
    if depthwise or variable.name == "depthwise_kernel":
        # `[*kernel, in, copies]`, where PyTorch has a group of one input for each output.
        return replace(as_kernel(info), merged=(*shape[:-2], 1, shape[-2] * shape[-1]))
    if layer is None:
        return as_kernel(info, attention_inputs(name) if "attention" in variable.path else None)
    return as_kernel(info, _einsum_inputs(getattr(layer, "equation", "")))


def _einsum_inputs(equation: str) -> int | None:
    """How many of a kernel's axes are summed over, if they come first and the rest are new."""
    if not (parts := _EQUATION.fullmatch(equation)):
        return None
    given, kernel, result = parts.groups()
    summed = "".join(axis for axis in kernel if axis not in result)
    new = "".join(axis for axis in kernel if axis not in given)
    return len(summed) if kernel == summed + new else None


def _with_experts(info: ParameterInfo, layer: Any) -> ParameterInfo:
    """An `EinsumDense` kernel's first axes count experts, if the input and the result have them."""
    parts = _EQUATION.fullmatch(getattr(layer, "equation", ""))
    if not parts or not info.name.endswith("kernel"):
        return info
    given, kernel, result = parts.groups()
    shared = "".join(axis for axis in kernel if axis in given and axis in result)
    is_stack = len(kernel) == len(shared) + 2 and kernel.startswith(shared)
    return restacked([info], {0: ["experts"] * len(shared)})[0] if is_stack else info


def _walk(layer: Any, prefix: str, alias: str) -> Iterator[tuple[Any, ParameterInfo]]:
    """A sublayer goes by its attribute if it has one. A name given to it then serves as well."""
    children = layer._flatten_layers(include_self=False, recursive=False)
    attributes = dict(reversed(list(_attributes(layer))))
    names = _renumbered(
        (child.name, _is_automatic(child.name, [type(child)])) for child in children
    )
    for child, name in zip(children, names, strict=True):
        attribute = attributes.get(id(child), name)
        given = attribute if _is_automatic(child.name, [type(child)], within=True) else name
        yield from _walk(child, f"{prefix}{attribute}.", f"{alias}{given}.")
    inherited = {id(variable) for child in children for variable in child.weights}
    own = [variable for variable in layer.weights if id(variable) not in inherited]
    names = _renumbered(
        (variable.name, _is_automatic(variable.name, [keras.Variable])) for variable in own
    )
    for variable, name in zip(own, names, strict=True):
        if _is_automatic(variable.name, [keras.Variable]):
            name = attributes.get(id(variable), name)
        info = _info(variable, prefix + name, layer)
        traits = (norm_trait(type(layer).__name__),) if info.kind == "norm" else ()
        info = replace(info, other_names=(alias + name,) if alias != prefix else (), traits=traits)
        yield variable, _with_experts(info, layer)


def _attributes(layer: Any) -> Iterator[tuple[int, str]]:
    """The identity and dotted place of whatever a layer holds in its public attributes."""

    def visit(value: Any, place: str) -> Iterator[tuple[int, str]]:
        yield id(value), place
        if isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from visit(item, f"{place}.{key}")

    # On PyTorch a layer is a module, which keeps its sublayers apart from its other attributes.
    for name, value in {**vars(layer), **vars(layer).get("_modules", {})}.items():
        if not name.startswith("_"):
            yield from visit(value, name)


def _kind(layer: Any) -> str:
    classes = [cls.__name__ for cls in type(layer).__mro__ if cls.__module__.startswith("keras.")]
    kinds = (k for k, pattern in _KINDS.items() if any(re.search(pattern, c) for c in classes))
    return next(kinds, "norm" if is_norm_name(type(layer).__name__) else "other")


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _is_automatic(name: str, classes: Iterable[type], within: bool = False) -> bool:
    """Whether Keras made this name from one of the classes' or, `within`, wrapped such a name."""
    stem = _stem(name).replace("_", "")
    own = tuple(cls.__name__.lower().replace("_", "") for cls in classes)
    return stem.endswith(own) if within else stem in own


def _renumbered(names: Iterable[tuple[str, bool]]) -> list[str]:
    """Number from zero the names that are marked automatic, and any that repeats."""
    counts: Counter[str] = Counter()
    taken: dict[str, None] = {}
    for name, automatic in names:
        stem = name = _stem(name) if automatic else name
        while name in taken:
            counts[stem] += 1
            name = f"{stem}_{counts[stem]}"
        taken[name] = None
    return list(taken)


def _from_paths(paths: Sequence[str]) -> list[str]:
    """Names for variables that come without their model, from paths such as `dense_3/kernel`."""
    classes = [keras.Variable, keras.layers.Layer]
    for cls in classes:
        classes += cls.__subclasses__()
    split = [tuple(re.sub(r"^sequential(_\d+)?/", "", path).split("/")) for path in paths]
    # A dict for each parent lists its children once, in order.
    children: dict[tuple[str, ...], dict[str, str]] = {}
    for parts in split:
        for depth, part in enumerate(parts):
            children.setdefault(parts[:depth], {})[part] = part
    stems = {_stem(part) for parts in split for part in parts}
    automatic = {stem for stem in stems if _is_automatic(stem, classes)}
    for own in children.values():
        own.update(zip(own, _renumbered((x, _stem(x) in automatic) for x in own), strict=True))
    dotted = (".".join(children[p[:depth]][x] for depth, x in enumerate(p)) for p in split)
    return _renumbered((name, False) for name in dotted)
