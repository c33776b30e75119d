"""How deep in a model each parameter lies, read from the names, for the default `layer_decay`.

The names form a tree. Numbered siblings in it are a `_Series`, and the likeliest series are the
model's layers. Every other parameter is placed before or after those, by its name or its position.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from optfactory.errors import ArgumentError
from optfactory.recipe.names import names_a_norm, names_layers, owner, words
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.roles import EMBEDDING_WORDS, TOKEN_WORDS

_INPUT_WORDS = EMBEDDING_WORDS | {"stem", "patch", "in", "input", "inputs", "frontend", "extractor"}
_OUTPUT_WORDS = frozenset(
    "head heads classifier pooler logit logits final out output outputs score predictions "
    "unembed unembedding relationship".split()
)
_STAGES = (
    {"encoder", "encoders", "enc", "down", "downs"},
    {"mid", "middle", "bottleneck"},
    {"decoder", "decoders", "dec", "up", "ups"},
)
_ADVICE = "List the layers under 'layers'. With \"*#*\", each name's first number is its layer."


@dataclass
class _Node:
    path: tuple[str, ...]
    positions: list[int] = field(default_factory=list)
    children: dict[str, "_Node"] = field(default_factory=dict)


@dataclass
class _Series:
    """Numbered siblings: `blocks.0` and `blocks.1`, which are `indexed`, or `fc1` and `fc2`.

    `path` ends in `blocks` or `fc`. `strength` counts the signs that these are the model's layers.
    """

    path: tuple[str, ...]
    members: dict[int, list[int]]
    indexed: bool
    strength: int
    scanned: bool = False

    def starts(self) -> list[int]:
        return [min(positions) for positions in self.members.values()]

    def absorb(self, other: "_Series") -> None:
        for number, positions in other.members.items():
            self.members[number] = self.members[number] + positions


def depths(infos: Sequence[ParameterInfo]) -> list[range]:
    """Each parameter's level, or for a stack of layers, its levels. The inputs' level is 0."""
    root = _Node(())
    for position, info in enumerate(infos):
        node = root
        for part in info.name.split("."):
            node.positions.append(position)
            node = node.children.setdefault(part, _Node((*node.path, part)))
        node.positions.append(position)
    chain = _in_order(_likeliest(_find(root, infos), root), root, infos)
    if not chain:
        raise ArgumentError(
            f"No layer found in names such as {infos[0].name!r}. List them under 'layers'."
        )
    levels: dict[int, range] = {}
    level = 1
    for series in chain:
        for _, positions in sorted(series.members.items()):
            length = _stack_length(positions, infos) or 1
            levels |= dict.fromkeys(positions, range(level, level + length))
            level += length
    placer = _Placer(root, chain, infos, levels)
    return [levels.get(position) or placer.place(position) for position in range(len(infos))]


def _stack_length(positions: list[int], infos: Sequence[ParameterInfo]) -> int:
    """The number of layers, if all these parameters are stacks of that many. Otherwise 0."""
    lengths = {(infos[i].shape or (0,))[0] if infos[i].scanned else 0 for i in positions}
    return lengths.pop() if len(lengths) == 1 else 0


def _find(node: _Node, infos: Sequence[ParameterInfo]) -> list[_Series]:
    """The outermost series under a node."""
    numbered: dict[str, dict[int, list[_Node]]] = {}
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
        elif _stack_length(child.positions, infos):
            found.append(_Series(child.path, {0: child.positions}, True, 2, scanned=True))
        elif "experts" not in words(key):
            found += _find(child, infos)
    for stem, members in numbered.items():
        found += _series(node, stem, members, infos)
    return found


def _series(
    parent: _Node, stem: str, nodes: dict[int, list[_Node]], infos: Sequence[ParameterInfo]
) -> list[_Series]:
    """These siblings as a series or, if they only wrap the layers, the series inside."""
    path = (*parent.path, stem) if stem else parent.path
    members = {n: [i for node in own for i in node.positions] for n, own in nodes.items()}
    if words(stem) & {"expert", "experts"}:
        return []
    if all(_stack_length(positions, infos) for positions in members.values()):
        return [_Series(path, members, not stem, 2, scanned=True)]
    named = bool(path) and names_layers(path[-1])
    if not named:
        inner = [[s for node in own for s in _find(node, infos)] for own in nodes.values()]
        holders = [own for own in inner if any(map(_is_plainly_layers, own))]
        if len(holders) == 1 or (len(inner) == 1 and inner[0]):
            return (holders or inner)[0]
    nested = any(x.children for own in nodes.values() for n in own for x in n.children.values())
    strength = named + nested if named or len(members) > 1 else -1
    return [_Series(path, members, not stem, strength)]


def _is_plainly_layers(series: _Series) -> bool:
    return series.scanned or (series.strength == 2 and len(series.members) > 1)


def _likeliest(found: list[_Series], root: _Node) -> list[_Series]:
    """The series that are the model's layers, and not a list inside its stem or its head."""
    while len(root.children) == 1:
        [root] = root.children.values()

    def rank(series: _Series) -> tuple[bool, bool, int]:
        inner = not _end(series.path[len(root.path) :])
        return series.strength > 0, inner, series.strength

    norms = [series for series in found if series.path and names_a_norm(series.path[-1])]
    others = [series for series in found if not (series.path and names_a_norm(series.path[-1]))]
    best = max(map(rank, others or norms), default=None)
    chosen = [series for series in others or norms if rank(series) == best]
    hosts = {series.path[:-1]: series for series in reversed(chosen)}
    for norm in norms if others else ():
        # As `bn1` and `bn2` go with `conv1` and `conv2`.
        host = hosts.get(norm.path[:-1])
        if host and host.indexed == norm.indexed and (host.indexed or host.strength < 2):
            numbers = host.members.keys()
            if norm.members.keys() <= numbers and len(norm.members) >= len(numbers) - 1:
                host.absorb(norm)
    return chosen


def _in_order(found: list[_Series], root: _Node, infos: Sequence[ParameterInfo]) -> list[_Series]:
    """The series from the first to the last. Those that lie side by side become one."""
    if len(found) < 2:
        return found
    shared = min(_shared(found[0].path[:-1], series.path) for series in found)
    stages = [_stage(series.path[shared:]) for series in found]
    if None not in stages and len(set(stages)) == len(found):
        return sorted(found, key=lambda series: _stage(series.path[shared:]) or 0)
    first, *rest = found = sorted(found, key=lambda series: min(series.starts()))
    siblings = all(series.path[:-1] == first.path[:-1] for series in rest)
    flat = not any(s.indexed or s.scanned or (s.strength > 0 and not siblings) for s in found)
    listed = flat and _is_listed_in_order(_descend(root, first.path[:shared]), infos)
    if listed and all(max(a.starts()) < min(b.starts()) for a, b in pairwise(found)):
        return found
    alternate = listed and all(min(series.starts()) < max(first.starts()) for series in rest)
    lengths = {_stack_length(own, infos) for series in found for own in series.members.values()}
    one_stack = len(lengths) == 1 and lengths != {0}
    if siblings and (alternate or one_stack):
        if all(series.members.keys() <= first.members.keys() for series in rest):
            for series in rest:
                first.absorb(series)
            return [first]
    a, b = (infos[min(series.starts())].name for series in found[:2])
    raise ArgumentError(f"Cannot tell in which order the layers of {a!r} and {b!r} run. {_ADVICE}")


class _Placer:
    """Places the parameters that are in no numbered layer. Each takes the level before it."""

    def __init__(
        self,
        root: _Node,
        chain: list[_Series],
        infos: Sequence[ParameterInfo],
        levels: dict[int, range],
    ) -> None:
        self._root, self._chain, self._infos, self._levels = root, chain, infos, levels
        self._heads = {owner(info.name) for info in infos if info.role == "head"} - {""}
        self._listed: dict[tuple[str, ...], bool] = {}

    def place(self, position: int) -> range:
        level = self._level(position)
        if level is None:
            raise ArgumentError(
                f"Cannot tell whether {self._infos[position].name!r} comes before or after the "
                f"numbered layers. {_ADVICE}"
            )
        return range(level, level + 1)

    def _level(self, position: int) -> int | None:
        info = self._infos[position]
        parts = tuple(info.name.split("."))
        shared = max(_shared(parts[:-1], series.path) for series in self._chain)
        near = [series for series in self._chain if _shared(parts[:-1], series.path) == shared]
        own, starts = parts[shared:], [start for series in near for start in series.starts()]
        before = min(self._levels[start][0] for start in starts) - 1
        after = max(self._levels[start][-1] for start in starts)
        end = _end(own)
        if "embedding" in (info.kind, info.role) and end != "output":
            return 0
        if end == "output" or info.role == "head" or owner(info.name) in self._heads:
            return after
        if end == "input":
            return 0

        def following(passed: list[int]) -> int:
            return max((self._levels[start][-1] for start in passed), default=before)

        keys = [self._infos[start].name.split(".")[shared] for start in starts]
        if own[0].isdigit() and all(key.isdigit() for key in keys):
            return following([s for s, k in zip(starts, keys, strict=True) if int(k) < int(own[0])])
        stage, stages = _stage(own[:1]), [_stage([key]) for key in keys]
        if stage is not None and None not in stages and stage not in stages:
            return following([s for s, k in zip(starts, stages, strict=True) if (k or 0) < stage])
        node = _descend(self._root, parts[:shared])
        if node.path not in self._listed:
            self._listed[node.path] = _is_listed_in_order(node, self._infos)
        # A module lists its own parameters first, wherever it uses them.
        if self._listed[node.path] and not (info.ordered and len(own) == 1):
            return following([start for start in starts if start < position])
        if words(own[0]) & (TOKEN_WORDS | {"init", "shared"}):
            return 0
        # Of several numbered norms, any may be the last.
        is_last_norm = names_a_norm(own[0]) and not any(
            re.search(r"[1-9]", key) for key in node.children if names_a_norm(key)
        )
        return after if is_last_norm or own[0] == "fc" else None


def _end(parts: Sequence[str]) -> str | None:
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


def _stage(parts: Sequence[str]) -> int | None:
    """Where a name puts an encoder or a decoder among its like."""
    stages = (i for part in parts for i, names in enumerate(_STAGES) if words(part) & names)
    return next(stages, None)


def _is_listed_in_order(node: _Node, infos: Sequence[ParameterInfo]) -> bool:
    """Whether a node's children come as the model defined them, and not sorted or regrouped."""
    spans = [(child.positions[0], child.positions[-1]) for child in node.children.values()]
    if any(a[1] > b[0] for a, b in pairwise(spans)):
        return False
    if all(infos[position].ordered for position in node.positions):
        return True
    keys = list(node.children)
    padded = [re.sub(r"[0-9]+", lambda number: number[0].zfill(12), key) for key in keys]
    is_a_dict = not any(infos[i].kind or infos[i].ordered for i in node.positions)
    return is_a_dict and keys != sorted(keys) and padded != sorted(padded)


def _descend(node: _Node, path: Sequence[str]) -> _Node:
    for part in path:
        node = node.children[part]
    return node


def _shared(a: Sequence[str], b: Sequence[str]) -> int:
    """The length of two paths' common start."""
    pairs = list(zip(a, b, strict=False))
    return next((depth for depth, (x, y) in enumerate(pairs) if x != y), len(pairs))
