"""Find a model's layers in the tree that its parameters' names form."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from optfactory.recipe.names import EMBEDDING_WORDS, names_a_norm, names_layers, words
from optfactory.recipe.parameters import ParameterInfo

_INPUT_WORDS = EMBEDDING_WORDS | set("stem patch in inp input inputs frontend extractor".split())
_OUTPUT_WORDS = frozenset(
    "head heads classifier pooler logit logits final last out output outputs readout score "
    "predictions unembed unembedding relationship".split()
)


@dataclass
class Node:
    """A part of a name, with the positions of the parameters under it.

    `listed` says that its children come as the model defined them, and not sorted or regrouped.
    """

    path: tuple[str, ...]
    positions: list[int] = field(default_factory=list)
    children: dict[str, "Node"] = field(default_factory=dict)
    listed: bool = False

    def descend(self, path: Sequence[str]) -> "Node":
        return self.children[path[0]].descend(path[1:]) if path else self


@dataclass(eq=False)
class Series:
    """Numbered siblings: `blocks.0` and `blocks.1`, which are `indexed`, or `fc1` and `fc2`.

    `path` ends in `blocks` or `fc`. `strength` counts the signs that these are the model's layers.
    A `nested` member has sublayers.
    """

    path: tuple[str, ...]
    members: dict[int, list[int]]
    indexed: bool
    strength: int
    scanned: bool = False
    nested: bool = False

    def layers(self) -> list[list[int]]:
        """The positions of each member's parameters, from the first member to the last."""
        return [positions for _, positions in sorted(self.members.items())]

    def starts(self) -> list[int]:
        return [min(positions) for positions in self.layers()]

    def absorb(self, other: "Series") -> None:
        for number, positions in other.members.items():
            self.members[number] = self.members.get(number, []) + positions


def name_tree(infos: Sequence[ParameterInfo]) -> Node:
    nodes = [root := Node(())]
    for position, info in enumerate(infos):
        node = root
        for part in info.name.split("."):
            node.positions.append(position)
            if part not in node.children:
                nodes.append(node.children.setdefault(part, Node((*node.path, part))))
            node = node.children[part]
        node.positions.append(position)
    for node in nodes:
        node.listed = _is_listed_in_order(node, infos)
    return root


def find_layers(root: Node, infos: Sequence[ParameterInfo]) -> list[Series]:
    return _likeliest(_find(root, infos), root)


def stack_length(positions: list[int], infos: Sequence[ParameterInfo]) -> int:
    """The number of layers, if all these parameters are stacks of that many. Otherwise 0."""
    lengths = {(infos[i].shape or (0,))[0] if infos[i].scanned else 0 for i in positions}
    return lengths.pop() if len(lengths) == 1 else 0


def _find(node: Node, infos: Sequence[ParameterInfo]) -> list[Series]:
    """The outermost series under a node."""
    numbered: dict[str, dict[int, list[Node]]] = {}
    plain = {}
    for key, child in node.children.items():
        key = re.sub(r"(?i)(conv|norm|lstm|transpose)[123]_?d(?![a-z])", r"\1", key)
        if number := re.search(r"[0-9]+", key):
            # Weights that bear the number themselves, as `w1` and `b1`, are one series.
            stem = key[: number.start()] if child.children or key.isdigit() else "#"
            numbered.setdefault(stem, {}).setdefault(int(number[0]), []).append(child)
        else:
            plain[child.path[-1]] = key, child
    found = []
    for key, child in plain.values():
        if 1 in numbered.get(f"{key}_", ()) and 0 not in numbered[f"{key}_"]:
            numbered[f"{key}_"][0] = [child]  # Keras and Haiku count `dense`, `dense_1`.
        elif stack_length(child.positions, infos):
            found.append(
                Series(child.path, {0: child.positions}, True, 2, scanned=True, nested=True)
            )
        elif "experts" not in words(key):
            found += _find(child, infos)
    for stem, members in numbered.items():
        found += _series(node, stem, members, infos)
    return found


def _series(
    parent: Node, stem: str, nodes: dict[int, list[Node]], infos: Sequence[ParameterInfo]
) -> list[Series]:
    """These siblings as a series or, if they only wrap the layers, the series inside."""
    path = (*parent.path, stem) if stem else parent.path
    members = {n: [i for node in own for i in node.positions] for n, own in nodes.items()}
    if words(stem) & {"expert", "experts"}:
        return []
    if all(stack_length(positions, infos) for positions in members.values()):
        return [Series(path, members, not stem, 2, scanned=True, nested=True)]
    named = bool(path) and names_layers(path[-1])
    if not named:
        inner = [[s for node in own for s in _find(node, infos)] for own in nodes.values()]
        holders = [own for own in inner if any(map(_is_plainly_layers, own))]
        if len(holders) == 1 or (len(inner) == 1 and inner[0]):
            return (holders or inner)[0]
    nested = any(x.children for own in nodes.values() for n in own for x in n.children.values())
    strength = named + nested if named or len(members) > 1 else -1
    return [Series(path, members, not stem, strength, nested=nested)]


def _is_plainly_layers(series: Series) -> bool:
    return series.scanned or (series.strength == 2 and len(series.members) > 1)


def _likeliest(found: list[Series], root: Node) -> list[Series]:
    """The series that are the model's layers, and not a list inside its stem or its head."""
    while len(root.children) == 1:
        [root] = root.children.values()

    def rank(series: Series) -> tuple[bool, bool, int]:
        inner = not end_named_by(series.path[len(root.path) :])
        return series.strength > 0, inner, series.strength

    norms = [series for series in found if series.path and names_a_norm(series.path[-1])]
    others = [series for series in found if not (series.path and names_a_norm(series.path[-1]))]
    best = max(map(rank, others or norms), default=None)
    chosen = [series for series in others or norms if rank(series) == best]
    hosts = {series.path[:-1]: series for series in reversed(chosen)}
    for series in others:
        # As `fc3` follows `conv1` and `conv2`.
        host = hosts.get(series.path[:-1])
        if host and not host.indexed and series.members.keys() == {max(host.members) + 1}:
            if rank(series) < rank(host) and not series.indexed:
                host.absorb(series)
    for norm in norms if others else ():
        # As `bn1` and `bn2` go with `conv1` and `conv2`.
        host = hosts.get(norm.path[:-1])
        if host and host.indexed == norm.indexed and (host.indexed or not host.nested):
            numbers = host.members.keys()
            if norm.members.keys() <= numbers and len(norm.members) >= len(numbers) - 1:
                host.absorb(norm)
    return chosen


def end_named_by(parts: Sequence[str]) -> str | None:
    """Whether a name says "input" or "output". Its outermost part that says either decides."""
    for part in parts:
        found = words(part)
        if found & {"blocks", "layers", "stages", "attention"}:
            continue
        if found & _OUTPUT_WORDS or (names_a_norm(part) and found & {"f", "post"}):
            return "output"
        if found & _INPUT_WORDS or (names_a_norm(part) and "pre" in found):
            return "input"
    return None


def _is_listed_in_order(node: Node, infos: Sequence[ParameterInfo]) -> bool:
    spans = [(child.positions[0], child.positions[-1]) for child in node.children.values()]
    if any(a[1] > b[0] for a, b in pairwise(spans)):
        return False
    if all(infos[position].ordered for position in node.positions):
        return True
    keys = list(node.children)
    padded = [re.sub(r"[0-9]+", lambda number: number[0].zfill(12), key) for key in keys]
    is_a_dict = not any(infos[i].kind or infos[i].ordered for i in node.positions)
    return is_a_dict and keys != sorted(keys) and padded != sorted(padded)
