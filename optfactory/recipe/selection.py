"""Find the parameters that a group entry selects, and their depth for layer-wise decay."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any, TypeAlias

from optfactory.errors import ArgumentError, at
from optfactory.recipe.depth import depths
from optfactory.recipe.entries import GroupEntry
from optfactory.recipe.names import NameIndex
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.roles import likely_kinds

Scale: TypeAlias = float | tuple[float, ...]
"""A factor on a parameter's rate or, for a stack of layers, one for each layer."""

DECLARED_LAYERS = ("group_matcher",)
_NO_NAMES = "These parameters have no names. Pass the model, or its named parameters."
_NO_LAYERS = "The layers that own these parameters are unknown. Pass the model, or select by name."


class Selector:
    """Applies entries to one model's parameters."""

    def __init__(self, infos: Sequence[ParameterInfo]) -> None:
        self._infos, self._names = infos, NameIndex(infos)
        self._named = all(info.named for info in infos)
        self._found: dict[tuple[str, str], set[int]] = {}
        self.shows_layers = all(info.kind is not None for info in infos)

    def select(self, entry: GroupEntry) -> list[int]:
        """Return the positions of the parameters that pass all of the entry's selectors."""
        passing = {}
        for key, items in _listed(entry):
            with at(key):
                if key != "kind" and not self._named:
                    raise ArgumentError(_NO_NAMES)
                if key == "kind" and not (self.shows_layers or entry.effects.get("optional")):
                    raise ArgumentError(_NO_LAYERS)
                passing[key] = [self._find(key, item) for item in items]
        excluded = passing.pop("exclude", [])
        # Start from the fewest, so that an entry for one parameter does not visit them all.
        others = sorted(passing.values(), key=lambda found: sum(map(len, found)))
        chosen = sorted(set().union(*others.pop(0))) if others else range(len(self._infos))
        return [
            position
            for position in chosen
            if all(any(position in found for found in own) for own in others)
            and not any(position in found for found in excluded)
            and _has_ndim(entry, self._infos[position])
        ]

    def unused(self, entry: GroupEntry) -> list[tuple[str, str]]:
        """The selectors' items that fit no parameter, each after its selector's name."""
        return [(key, x) for key, items in _listed(entry) for x in items if not self._find(key, x)]

    def _find(self, key: str, item: str) -> set[int]:
        if (key, item) not in self._found:
            finders = {"kind": self._of_kind, "regex": self._names.regex}
            self._found[key, item] = finders.get(key, self._names.glob)(item)
        return self._found[key, item]

    def _of_kind(self, kind: str) -> set[int]:
        found = {position for position, info in enumerate(self._infos) if kind in info.kinds}
        for position, (sure, possible) in self._likely_kinds.items():
            if kind in possible:
                name = self._infos[position].name
                raise ArgumentError(f"Cannot tell if {name!r} is of kind {kind}. {_NO_LAYERS}")
            if kind in sure:
                found.add(position)
        return found

    @cached_property
    def _likely_kinds(self) -> dict[int, tuple[set[str], set[str]]]:
        likely = [] if self.shows_layers else likely_kinds(self._infos)
        return {i: kinds for i, kinds in enumerate(likely) if self._infos[i].kind is None}


def _listed(entry: GroupEntry) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in entry.selectors.items() if isinstance(value, tuple)]


def _has_ndim(entry: GroupEntry, info: ParameterInfo) -> bool:
    if not entry.selects_by_shape:
        return True
    if (shape := info.layer_shape) is None:
        return False
    low, high = entry.selectors.get("min_ndim", 0), entry.selectors.get("max_ndim", len(shape))
    return bool(low <= len(shape) <= high)


def select(entry: GroupEntry, infos: Sequence[ParameterInfo]) -> list[int]:
    """Return the positions of the parameters that one entry selects."""
    return Selector(infos).select(entry)


def nothing_selected(entry: GroupEntry, infos: Sequence[ParameterInfo]) -> ArgumentError:
    """Return the error for an entry that selects no parameter."""
    names = [info.name for info in infos]
    pattern = (entry.selectors.get("match") or entry.selectors.get("regex") or [""])[0]
    close = get_close_matches(pattern, names, n=3, cutoff=0.3) or names[:3]
    selectors = {key: list(v) if isinstance(v, tuple) else v for key, v in entry.selectors.items()}
    return ArgumentError(
        f"{selectors} matches no parameter. The nearest names are {', '.join(map(repr, close))}. "
        "If this is expected, add `optional: true`."
    )


def by_globs(globs: Iterable[str]) -> Callable[[ParameterInfo], bool]:
    """Return the test of whether one of a parameter's names matches one of the globs."""
    fits = re.compile("|".join(map(fnmatch.translate, globs))).match
    return lambda info: any(map(fits, (info.name, *info.other_names)))


def layer_scales(entry: GroupEntry, infos: Sequence[ParameterInfo]) -> list[Scale | None]:
    """Return each parameter's factor on the rate, or None if it is in none of the layers."""
    if not infos:
        return []
    with at("layer_decay"):
        if not all(info.named for info in infos):
            raise ArgumentError(_NO_NAMES)
        levels: Sequence[Sequence[Any]]
        declared = entry.effects.get("layers") == DECLARED_LAYERS
        if declared and _declare_layers(infos):
            levels = [[info.declared_layer] for info in infos]
        elif "layers" in entry.effects and not declared:
            levels = _stated_levels(entry, infos)
        else:
            levels = depths(infos)
        order = sorted({level for own in levels for level in own}, reverse=True)
        if not order:
            raise ArgumentError(
                f"No layer found in names such as {infos[0].name!r}. List them under 'layers'."
            )
    factors = {level: entry.effects["layer_decay"] ** depth for depth, level in enumerate(order)}
    scales = [tuple(factors[level] for level in own) for own in levels]
    return [own if len(set(own)) > 1 else own[0] if own else None for own in scales]


def added_layer_scales(
    entry: GroupEntry, earlier: Sequence[ParameterInfo], added: Sequence[ParameterInfo]
) -> list[Scale | None]:
    """The `layer_scales` of parameters that join those of a running optimizer."""
    if not (earlier and added):
        return layer_scales(entry, added)
    # When a parameter was added says nothing of where the model uses it.
    scales = layer_scales(entry, [*earlier, *(replace(info, ordered=False) for info in added)])
    if scales[: len(earlier)] != layer_scales(entry, earlier):
        with at("layer_decay"):
            raise ArgumentError(
                f"Adding the group of {added[0].name!r} would change other layers' rates. Add "
                "layers from the last to the first, or build on all of them and set requires_grad."
            )
    return scales[len(earlier) :]


def unused_layers(entry: GroupEntry, infos: Sequence[ParameterInfo]) -> list[str]:
    """The globs of an entry's `layers` that fit none of these parameters."""
    if entry.effects.get("layers") == DECLARED_LAYERS:
        return []
    return [glob for _, glob, fitting in _layer_globs(entry, infos) if not fitting]


def lacks_declared_layers(entry: GroupEntry, infos: Sequence[ParameterInfo]) -> bool:
    """Whether an entry asks for layers that the model does not declare."""
    return entry.effects.get("layers") == DECLARED_LAYERS and not _declare_layers(infos)


def _declare_layers(infos: Sequence[ParameterInfo]) -> bool:
    return all(info.declared_layer is not None for info in infos)


def _layer_globs(
    entry: GroupEntry, infos: Sequence[ParameterInfo]
) -> Iterator[tuple[int, str, set[int]]]:
    """Each glob of `layers`, between its level's rank and the positions of what it may fit."""
    names = NameIndex(infos)
    for rank, level in enumerate(entry.effects.get("layers", ())):
        for glob in [level] if isinstance(level, str) else level:
            stacks = {i for i in names.glob(_digits(_unnumbered(glob))) if infos[i].scanned}
            yield rank, glob, names.glob(_digits(glob)) | stacks


def _stated_levels(
    entry: GroupEntry, infos: Sequence[ParameterInfo]
) -> list[list[tuple[int, ...]]]:
    """Keys that sort layers: the first matching glob's rank, then the numbers at its #s."""
    levels: list[list[tuple[int, ...]]] = [[] for _ in infos]
    for rank, glob, fitting in _layer_globs(entry, infos):
        for position in fitting:
            keys = [(rank, *numbers) for numbers in _layer_numbers(infos[position], glob)]
            levels[position] = levels[position] or keys
    return levels


def _layer_numbers(info: ParameterInfo, glob: str) -> list[list[int]]:
    """In a stack of layers, each index of the first axis takes the place of the last number."""
    if (numbers := _numbers(info.name, glob)) is not None:
        return [numbers]
    if info.scanned and (numbers := _numbers(info.name, _unnumbered(glob))) is not None:
        return [[*numbers, index] for index in range((info.shape or (0,))[0])]
    return []


def _unnumbered(glob: str) -> str:
    return re.sub(r"[._]#(?!.*#)", "", glob)


def _digits(glob: str) -> str:
    return glob.replace("#", "[0-9]*")


def _numbers(name: str, glob: str) -> list[int] | None:
    if not fnmatch.fnmatchcase(name, _digits(glob)):
        return None
    # Digits that the glob spells out, as in `stage2.#`, are no layer's number.
    fixed = len(re.match(r"[^*?#[]*", glob)[0])  # type: ignore[index]
    return [int(number) for number in re.findall(r"[0-9]+", name[fixed:])[: glob.count("#")]]
