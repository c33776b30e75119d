"""How deep in a model each parameter lies, for the default `layer_decay`.

Levels count up to 0, the last layer's. Series of layers follow each other if their names, order or
shapes say so. Otherwise they are towers, and each ends at 0. Every other parameter is placed before
or after the layers that are nearest to it in the tree of names.
"""

import re
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, pairwise, permutations

from optfactory.errors import ArgumentError
from optfactory.recipe.names import TOKEN_WORDS, leaf, names_a_norm, owner, words
from optfactory.recipe.parameters import ParameterInfo, norm_trait
from optfactory.recipe.series import (
    Node,
    Series,
    end_named_by,
    find_layers,
    name_tree,
    stack_length,
)

_STAGES = (
    {"encoder", "encoders", "enc", "down", "downs"},
    {"mid", "middle", "bottleneck"},
    {"decoder", "decoders", "dec", "up", "ups"},
)
_EARLY_WORDS = TOKEN_WORDS | set("init shared first pre latents queries prompt".split())
# So few channels are an image's, which tells nothing of what a flattened image could feed.
_IMAGE_CHANNELS = 3
_ADVICE = "List the layers under 'layers'. With \"*#*\", each name's first number is its layer."


def depths(infos: Sequence[ParameterInfo]) -> list[range]:
    """Each parameter's level, or for a stack of layers, its levels. Empty without layers."""
    root = name_tree(infos)
    if not (found := find_layers(root, infos)):
        return [range(0)] * len(infos)
    model = _Model(infos, root, found)
    return [model.levels.get(position) or model.place(position) for position in range(len(infos))]


class _Model:
    def __init__(self, infos: Sequence[ParameterInfo], root: Node, found: list[Series]) -> None:
        self._infos, self._root = infos, root
        self._series = self._merged(found)
        self._heads = {owner(info.name) for info in infos if info.role == "head"} - {""}
        self._weights = {owner(info.name): info for info in infos if _has_known_layout(info)}
        self._has_embedding = any("embedding" in (info.kind, info.role) for info in infos)
        self.levels: dict[int, range] = {}
        self._inputs: dict[Series, int] = {}
        self._count_levels()

    def _merged(self, found: list[Series]) -> list[Series]:
        """Make one series of siblings that alternate, or that count on, as `conv2` and `fc3`."""
        if len(found) < 2 or any(x.indexed or x.path[:-1] != found[0].path[:-1] for x in found):
            return found
        first, *rest = found = sorted(found, key=lambda series: min(series.starts()))
        numbers = [number for series in found for number in series.members]
        if len(set(numbers)) < len(numbers):
            listed = self._root.descend(first.path[:-1]).listed
            if not listed or all(max(a.starts()) < min(b.starts()) for a, b in pairwise(found)):
                return found
            if any(series.members.keys() - first.members.keys() for series in rest):
                layers = {min(own): own for series in found for own in series.layers()}
                return [Series(first.path, layers, False, first.strength)]
        for series in rest:
            first.absorb(series)
        return [first]

    def _count_levels(self) -> None:
        later: dict[Series, list[Series]] = {series: [] for series in self._series}
        for pair in combinations(self._series, 2):
            if order := self._in_order(*pair):
                later[order[0]].append(order[1])
        try:
            from_last = list(TopologicalSorter(later).static_order())
        except CycleError as error:
            raise self._unknown_order(*error.args[1][:2]) from None
        for series in from_last:
            level = min((self._inputs[other] for other in later[series]), default=0)
            for positions in reversed(series.layers()):
                length = stack_length(positions, self._infos) or 1
                self.levels |= dict.fromkeys(positions, range(level - length + 1, level + 1))
                level -= length
            self._inputs[series] = level
        # A decoder's embedding is as much an input as its encoder's.
        for series in reversed(from_last):
            for other in later[series]:
                self._inputs[other] = min(self._inputs[other], self._inputs[series])

    def _in_order(self, a: Series, b: Series) -> Sequence[Series]:
        """The two series from the first to the last, or nothing if they lie side by side."""
        shared = _shared(a.path[:-1], b.path)
        stages = {series: _stage(series.path[shared:]) for series in (a, b)}
        if stages[a] != stages[b] and (None not in stages.values() or 2 in stages.values()):
            return sorted(stages, key=lambda series: stages[series] or 0)
        # As `conv1` and `fc1`, which are no towers.
        flat = a.path[:-1] == b.path[:-1] and not any(x.indexed or x.scanned for x in (a, b))
        if flat and self._root.descend(a.path[:-1]).listed:
            return sorted((a, b), key=lambda series: min(series.starts()))
        fed = []
        for x, y in permutations((a, b)):
            last, first = self._shapes(x.layers()[-1]), self._shapes(y.layers()[0])
            if len(last) == len(first) == 1 and _feeds(last, first):
                fed.append((x, y))
        if len(fed) == 1:
            return fed[0]
        if not flat or (a.nested and b.nested):
            return ()
        for x, y in permutations((a, b)):  # Lazy layers have no shapes yet.
            if words(x.path[-1]) == {"conv"} and words(y.path[-1]) & {"fc", "dense", "linear"}:
                return x, y
        raise self._unknown_order(a, b)

    def _unknown_order(self, *pair: Series) -> ArgumentError:
        a, b = (self._infos[series.starts()[0]].name for series in pair)
        return ArgumentError(f"Cannot tell in which order {a!r} and {b!r} run. {_ADVICE}")

    def _shapes(self, positions: list[int]) -> list[tuple[int, ...]]:
        weights = filter(_has_known_layout, (self._infos[position] for position in positions))
        return [_outputs_first(info) for info in weights]

    def place(self, position: int) -> range:
        """The level of a parameter in no numbered layer: that of the layer before it."""
        level = self._level(self._infos[position], position)
        if level is None:
            raise ArgumentError(
                f"Cannot tell whether {self._infos[position].name!r} comes before or after the "
                f"numbered layers. {_ADVICE}"
            )
        return range(level, level + 1)

    def _level(self, info: ParameterInfo, position: int) -> int | None:
        parts = tuple(info.name.split("."))
        shared = max(_shared(parts[:-1], series.path) for series in self._series)
        near = [series for series in self._series if _shared(parts[:-1], series.path) == shared]
        own, starts = parts[shared:], [start for series in near for start in series.starts()]
        inputs = min(self._inputs[series] for series in near)
        before = min(self.levels[start][0] for start in starts) - 1
        after = max(self.levels[start][-1] for start in starts)
        end = end_named_by(own)
        if "embedding" in (info.kind, info.role) and end != "output":
            return inputs
        if end == "output" or info.role == "head" or owner(info.name) in self._heads:
            return after
        if end == "input":
            return inputs

        def following(passed: list[int]) -> int:
            return max((self.levels[start][-1] for start in passed), default=before)

        keys = [self._infos[start].name.split(".")[shared] for start in starts]
        if own[0].isdigit() and all(key.isdigit() for key in keys):
            return following([s for s, k in zip(starts, keys, strict=True) if int(k) < int(own[0])])
        stage, stages = _stage(own[:1]), [_stage([key]) for key in keys]
        if stage is not None and None not in stages and stage not in stages:
            return following([s for s, k in zip(starts, stages, strict=True) if (k or 0) < stage])
        # A module lists its own parameters first, wherever it uses them.
        if self._root.descend(parts[:shared]).listed and not (info.ordered and len(own) == 1):
            return following([start for start in starts if start < position])
        first = min(near, key=lambda series: self.levels[series.starts()[0]][0]).layers()[0]
        last = max(near, key=lambda series: self.levels[series.starts()[-1]][-1]).layers()[-1]
        is_last = self._is_after(info, own, self._shapes(first), self._shapes(last))
        return None if is_last is None else after if is_last else before

    def _is_after(
        self,
        info: ParameterInfo,
        own: tuple[str, ...],
        first: list[tuple[int, ...]],
        last: list[tuple[int, ...]],
    ) -> bool | None:
        """Where the order of definition is unknown: by the first and last layers' shapes."""
        shape, is_norm = info.layer_shape or (), names_a_norm(own[0])
        if words(own[0]) & _EARLY_WORDS:
            return False
        if len(own) == 1 and not is_norm:  # An array of no layer, such as a temperature.
            return len(shape) < 2 or bool(words(own[0]) & {"proj", "projection"}) or None
        weight = self._weights.get(owner(info.name))
        sizes = [_outputs_first(weight)] if weight else [shape * 2] if is_norm and shape else []
        if _feeds(last, sizes) != _feeds(sizes, first):
            return _feeds(last, sizes)
        if not is_norm:
            # With an embedding to feed the layers, a dense layer is more likely to read them.
            return own[0] == "fc" or (self._has_embedding and _feeds(last, sizes)) or None
        if norm_trait(own[0]) in ("batch_norm", "group_norm"):  # It follows the stem's convolution.
            return False
        # Of several numbered norms, any may be the last.
        siblings = self._root.descend(info.name.split(".")[: -len(own)]).children
        return not any(re.search(r"[1-9]", key) for key in siblings if names_a_norm(key)) or None


def _has_known_layout(info: ParameterInfo) -> bool:
    """Whether this is a weight of which it is known which axis counts its outputs."""
    is_known = info.kind in ("linear", "conv") or info.axes or leaf(info.name) == "weight"
    return bool(is_known) and len(info.layer_shape or ()) > 1


def _outputs_first(info: ParameterInfo) -> tuple[int, ...]:
    shape = info.layer_shape or ()
    is_transposed = len(shape) > 2 and words(info.name) & {"transpose", "deconv"}
    return (shape[1], shape[0], *shape[2:]) if is_transposed else shape


def _feeds(earlier: list[tuple[int, ...]], later: list[tuple[int, ...]]) -> bool:
    """Whether a later weight can take an earlier one's outputs, perhaps flattened or reshaped."""

    def fits(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
        if (len(a) > 2) == (len(b) > 2):
            return a[0] == b[1]
        channels, features = (a[0], b[1]) if len(a) > 2 else (b[1], a[0])
        return channels == features or (channels > _IMAGE_CHANNELS and features % channels == 0)

    return any(fits(a, b) for a in earlier for b in later)


def _stage(parts: Sequence[str]) -> int | None:
    """Where a name puts an encoder or a decoder among its like."""
    stages = (i for part in parts for i, names in enumerate(_STAGES) if words(part) & names)
    return next(stages, None)


def _shared(a: Sequence[str], b: Sequence[str]) -> int:
    """The length of two paths' common start."""
    pairs = list(zip(a, b, strict=False))
    return next((depth for depth, (x, y) in enumerate(pairs) if x != y), len(pairs))
