"""Find the parts of a pytree that `scan` or `vmap` has stacked, from their names and shapes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from optfactory.recipe.names import leaf, names_layers, owner, words
from optfactory.recipe.parameters import ParameterInfo, attention_inputs

_SIDE_BY_SIDE = frozenset("expert experts moe vmap ensemble heads critics members".split())


class _Leaf(NamedTuple):
    position: int
    name: str
    shape: tuple[int, ...]
    """Without the axes that are known to be a stack."""
    is_kernel: bool


def find_stacks(infos: Sequence[ParameterInfo]) -> dict[int, list[str]]:
    """What the leading axes count, "layers" or "experts", by the position of each stacked leaf."""
    found: dict[int, list[str]] = {}

    def search(leaves: list[_Leaf], depth: int) -> None:
        """The leaves share the first `depth` parts of their names."""
        children: dict[str, list[_Leaf]] = {}
        for x in leaves:
            children.setdefault(x.name.split(".")[depth], []).append(x)
        scope = leaves[0].name.split(".")[:depth]
        only_wraps = len(children) == 1 and leaves[0].name.count(".") > depth
        if not only_wraps and _is_stack(
            leaves, () if leaves[0].position in found else scope, scope
        ):
            for x in leaves:
                counted = found.setdefault(x.position, [])
                counted.append("layers" if not counted and _are_layers(x, scope) else "experts")
            search([x._replace(shape=x.shape[1:]) for x in leaves], depth)
            return
        for own in children.values():
            if deeper := [x for x in own if x.name.count(".") > depth]:
                search(deeper, depth + 1)

    if any(len(info.shape or ()) > 1 for info in infos):
        search([_Leaf(i, x.name, x.shape or (), bool(x.axes)) for i, x in enumerate(infos)], 0)
    return found


def _is_stack(leaves: list[_Leaf], unexplained: Sequence[str], scope: Sequence[str]) -> bool:
    """Whether the leaves share a first axis, and one of them shows that it is none of its own."""
    if len({x.shape[:1] for x in leaves}) > 1:
        return False
    if any(len(x.shape) < (3 if x.is_kernel else 1 + _is_vector(x)) for x in leaves):
        return False
    kernels = {owner(x.name): x for x in leaves if x.is_kernel}
    for x in leaves:
        kernel = kernels.get(owner(x.name))
        if leaf(x.name) == "scale" and kernel is None:
            return True
        if kernel and _is_vector(x):
            # A query's bias has a row for each head, and so has its kernel's last two axes.
            has_heads = attention_inputs(kernel.name) == 1 and x.shape == kernel.shape[1:]
            return not has_heads and x.shape[-1] == kernel.shape[-1]
    layers = [leaf(name) for name in kernels]
    if any(re.fullmatch(r"Dense_\d+|linear(_\d+)?", layer) for layer in layers):
        return True
    if any("conv" in layer.lower() for layer in layers) or not kernels:
        return any("scan" in words(part) for part in unexplained)
    if scope and scope[-1].lower().endswith("experts") and len(leaves[0].shape) == 3:
        return True
    return any(_names_a_stack(part) for part in unexplained[-2:]) and not any(
        re.search(r"\d", part) and "scan" not in words(part) for part in unexplained[-1:]
    )


def _is_vector(x: _Leaf) -> bool:
    return leaf(x.name) in ("bias", "b", "scale", "offset")


def _names_a_stack(part: str) -> bool:
    return bool(words(part) & {"scan", "vmap"}) or part in ("layers", "blocks")


def _are_layers(x: _Leaf, scope: Sequence[str]) -> bool:
    """A whole model that is stacked is an ensemble, unless its names speak of layers."""
    if not scope:
        return any(map(names_layers, x.name.split(".")))
    return not words(".".join(scope)) & _SIDE_BY_SIDE
