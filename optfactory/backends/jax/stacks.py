"""Find the parts of a pytree that `scan` or `vmap` has stacked, from their names and shapes."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optfactory.recipe.names import leaf, names_layers, owner, words
from optfactory.recipe.parameters import ParameterInfo, attention_inputs

_SIDE_BY_SIDE = frozenset("expert experts moe vmap ensemble heads critics members".split())


class _Leaf(NamedTuple):
    """A parameter, whose `shape` lacks the axes that are already known to be a stack."""

    position: int
    name: str
    shape: tuple[int, ...]
    is_kernel: bool


def find_stacks(infos: Sequence[ParameterInfo]) -> dict[int, list[str]]:
    """What the leading axes count, "layers" or "experts", by the position of each stacked leaf."""
    found: dict[int, list[str]] = {}

    def search(leaves: list[_Leaf], depth: int, start: int) -> None:
        """The leaves share `depth` parts of their names. From `start` on, no other leaf does."""
        children: dict[str, list[_Leaf]] = {}
        for x in leaves:
            children.setdefault(x.name.split(".")[depth], []).append(x)
        scope = leaves[0].name.split(".")[:depth]
        if len(children) == 1 and all(x.name.count(".") > depth for x in leaves):
            search(leaves, depth + 1, start)
        elif _is_stack(leaves, scope[start:], children):
            for x in leaves:
                counted = found.setdefault(x.position, [])
                counted.append("layers" if not counted and _are_layers(x, scope) else "experts")
            search([x._replace(shape=x.shape[1:]) for x in leaves], depth, depth)
        else:
            for own in children.values():
                if deeper := [x for x in own if x.name.count(".") > depth]:
                    search(deeper, depth + 1, depth)

    if any(len(info.shape or ()) > 2 for info in infos):
        search([_Leaf(i, x.name, x.shape or (), bool(x.axes)) for i, x in enumerate(infos)], 0, 0)
    return found


def _is_stack(leaves: list[_Leaf], scope: list[str], children: Iterable[str]) -> bool:
    """Whether the leaves share a first axis, and something shows that it is none of their own."""
    if len({x.shape[:1] for x in leaves}) > 1:
        return False
    if any(len(x.shape) < (3 if x.is_kernel else 2 if _is_vector(x) else 1) for x in leaves):
        return False
    weights = {owner(x.name): x for x in leaves if len(x.shape) > 2 and not _is_vector(x)}
    # A stack of convolutions has at least four axes.
    if not weights or any(len(x.shape) < 4 and _is_convolution(x) for x in weights.values()):
        return False
    for x in filter(_is_vector, leaves):
        if weight := weights.get(owner(x.name)):
            # A query's bias has a row for each head, as its kernel's last two axes have.
            has_heads = attention_inputs(weight.name) == 1 and x.shape == weight.shape[1:]
            return not has_heads and x.shape[-1] > 1 and x.shape[-1] in weight.shape[1:]
    if any(leaf(x.name) == "scale" for x in leaves) or "scan" in words(".".join(scope)):
        return True
    if any(re.fullmatch(r"(Dense|linear)_?\d*", leaf(name)) for name in weights):
        return True
    # What is left could be a list of convolutions without biases.
    if any(map(_is_convolution, weights.values())) or all(map(_has_a_window, weights.values())):
        return False
    if any(part.isdigit() for part in [*scope, *children]):
        return False
    return bool({"layers", "blocks", "experts"} & set(scope)) or "vmap" in words(".".join(scope))


def _is_convolution(x: _Leaf) -> bool:
    return re.search(r"(?i)conv|^stem$", leaf(owner(x.name))) is not None


def _has_a_window(x: _Leaf) -> bool:
    """Whether a kernel is shaped as an image's convolutions are."""
    return len(x.shape) > 3 and x.shape[0] == x.shape[1] <= 11


def _is_vector(x: _Leaf) -> bool:
    return leaf(x.name) in ("bias", "b", "scale", "offset")


def _are_layers(x: _Leaf, scope: Sequence[str]) -> bool:
    """A whole model that is stacked is an ensemble, unless its names speak of layers."""
    if not scope:
        return any(map(names_layers, x.name.split(".")))
    return not words(".".join(scope)) & _SIDE_BY_SIDE
