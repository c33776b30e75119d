"""Names, kinds and layouts of a pytree's leaves, read from the names that Flax and Haiku give."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax

from optfactory.errors import TargetError, shown
from optfactory.recipe.parameters import ParameterInfo, kernel_axes

_RECURRENT = re.compile(r"(lstm|gru|rnn|mgu)_?cell|\.([ih][ifgorzn]|dense_[ih])\.\w+$", re.I)
_HAIKU_WEIGHT = re.compile(r"(linear|conv\d_d)\w*\.w$")


def parameter_tree(target: Any) -> Any:
    """The target itself, or the parameters of a Flax NNX module."""
    nnx = sys.modules.get("flax.nnx")
    return nnx.state(target, nnx.Param) if nnx and isinstance(target, nnx.Module) else target


def describe(target: Any) -> list[ParameterInfo]:
    """List a pytree's leaves, in the order of `jax.tree.leaves`."""
    found = jax.tree_util.tree_leaves_with_path(parameter_tree(target))
    full_names = _dotted([path for path, _ in found])
    for full, (_, leaf) in zip(full_names, found, strict=True):
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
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
    shapes = [tuple(leaf.shape) for _, leaf in found]
    return [
        ParameterInfo(
            name.removeprefix("params.") if wrapped else name or "0",
            shape,
            kind,
            kernel_axes(len(shape)) if _is_kernel(name) else None,
            named,
            (name,) * wrapped,
        )
        for name, shape, kind in zip(full_names, shapes, _kinds(full_names, shapes), strict=True)
    ]


def _dotted(paths: Sequence[tuple[Any, ...]]) -> list[str]:
    """Flax boxes an array as the only child `value` of its variable, which is left out."""
    box = jax.tree_util.GetAttrKey("value")
    children = Counter(path[:depth] for path in paths for depth in range(len(path)))
    bare = [
        path[:-1] if path[-1:] == (box,) and children[path[:-1]] == 1 else path for path in paths
    ]
    return [".".join(map(_key_text, path)).replace("/", ".") for path in bare]


def _key_text(key: Any) -> str:
    return str(next((getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)), key))


def _is_kernel(name: str) -> bool:
    return name.endswith("kernel") or bool(_HAIKU_WEIGHT.search(name))


def _kinds(names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> list[str | None]:
    """A layer shows its kind in its weight's name. Its other leaves, such as a bias, share it."""
    layers = {}
    for name, shape in zip(names, shapes, strict=True):
        layer, _, leaf = name.rpartition(".")
        if _is_kernel(name) and len(shape) > 1:
            dense = len(shape) == 2 or layer.endswith(("query", "key", "value", ".out"))
            layers[layer] = (
                "recurrent" if _RECURRENT.search(name) else "linear" if dense else "conv"
            )
        elif leaf in ("embedding", "embeddings"):
            layers[layer] = "embedding"
        elif leaf == "scale":
            layers.setdefault(layer, "norm")
    return [layers.get(name.rpartition(".")[0], "other" if layers else None) for name in names]
