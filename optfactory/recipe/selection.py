"""Find the parameters that a group entry selects, and their depth for layer-wise decay."""

import fnmatch
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from optfactory.errors import ArgumentError, OptFactoryWarning, at
from optfactory.recipe.entries import GroupEntry
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.patterns import check_finishes


def select(entry: GroupEntry, infos: Sequence[ParameterInfo]) -> list[int]:
    """Return the positions of the parameters that pass all of the entry's selectors."""
    chosen = list(range(len(infos)))
    for selector, value in entry.selectors.items():
        if selector == "kind" and entry.effects.get("optional") and _layers_unknown(infos):
            warnings.warn(
                f"This target shows no layers, so the optional group of kind {', '.join(value)} "
                "selects nothing. Pass the model, or select those parameters by name.",
                OptFactoryWarning,
                stacklevel=2,
            )
            return []
        with at(selector):
            _check_answerable(selector, infos)
            if selector == "regex":
                names = [name for info in infos for name in (info.name, *info.other_names)]
                for pattern in value:
                    check_finishes(pattern, names)
        passes = _test(selector, value)
        chosen = [position for position in chosen if passes(infos[position])]
    return chosen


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


def _layers_unknown(infos: Sequence[ParameterInfo]) -> bool:
    return any(info.kind is None for info in infos)


def _check_answerable(selector: str, infos: Sequence[ParameterInfo]) -> None:
    if selector in ("match", "regex", "exclude", "layers") and not all(i.named for i in infos):
        raise ArgumentError(
            "These parameters have no names. Pass the model, or its named parameters."
        )
    if selector == "kind" and _layers_unknown(infos):
        raise ArgumentError(
            "The layers that own these parameters are unknown. Pass the model, or select by name."
        )


def _test(selector: str, value: Any) -> Callable[[ParameterInfo], bool]:
    if selector == "kind":
        return lambda info: any(kind in value for kind in info.kinds)
    if selector == "min_ndim":
        return lambda info: info.shape is not None and len(info.canonical_shape or ()) >= value
    if selector == "max_ndim":
        return lambda info: info.shape is not None and len(info.canonical_shape or ()) <= value
    if selector == "regex":
        return _by_name([re.compile(pattern).search for pattern in value])
    matches = by_globs(value)
    return matches if selector == "match" else lambda info: not matches(info)


def by_globs(globs: Iterable[str]) -> Callable[[ParameterInfo], bool]:
    """Return the test of whether one of a parameter's names matches one of the globs."""
    return _by_name([re.compile("|".join(map(fnmatch.translate, globs))).match])


def _by_name(tests: Iterable[Callable[[str], Any]]) -> Callable[[ParameterInfo], bool]:
    def passes(info: ParameterInfo) -> bool:
        for test in tests:
            if test(info.name) or (info.other_names and any(map(test, info.other_names))):
                return True
        return False

    return passes


def layer_scales(entry: GroupEntry, infos: Sequence[ParameterInfo]) -> list[float | None]:
    """Return each parameter's factor on the rate, or None if it is in none of the layers."""
    with at("layer_decay"):
        _check_answerable("layers", infos)
        layers = [_layer(info.name, entry.effects.get("layers", ["*#*"])) for info in infos]
        order = sorted({layer for layer in layers if layer is not None}, reverse=True)
        if infos and not order:
            raise ArgumentError(
                f"No layer found in names such as {infos[0].name!r}. List them under 'layers'."
            )
    scales = {layer: entry.effects["layer_decay"] ** depth for depth, layer in enumerate(order)}
    return [None if layer is None else scales[layer] for layer in layers]


def _layer(name: str, globs: Sequence[str]) -> tuple[int, ...] | None:
    """A key that sorts layers: the first matching glob's position, then the numbers at its #s."""
    for position, glob in enumerate(globs):
        if fnmatch.fnmatchcase(name, glob.replace("#", "[0-9]*")):
            # Digits that the glob spells out, as in `stage2.#`, are no layer's number.
            fixed = len(re.match(r"[^*?#[]*", glob)[0])  # type: ignore[index]
            return position, *map(int, re.findall(r"[0-9]+", name[fixed:])[: glob.count("#")])
    return None
