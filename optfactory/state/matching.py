"""Pair a state file's parameters with a model's."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

from optfactory.errors import ArgumentError, StateError, at, shown, unknown
from optfactory.recipe.parameters import ParameterInfo

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]


def pair(
    saved: Sequence[ParameterInfo], running: Sequence[ParameterInfo], rename: Rename | None
) -> list[tuple[ParameterInfo, ParameterInfo]]:
    """Return each saved parameter with the running one that it stands for."""
    if rename is None and _has_names(saved) != _has_names(running):
        if len(saved) != len(running):
            raise StateError(
                f"The file holds {len(saved)} parameters, and this optimizer {len(running)}."
            )
        _check_order(saved if _has_names(saved) else running)
        return list(zip(saved, running, strict=True))
    renamed = _renamer(saved, rename)
    by_name = {name: info for info in running for name in _names(info)}
    pairs: dict[str, tuple[ParameterInfo, ParameterInfo]] = {}
    strays = []
    for info in saved:
        found = {by_name[n].name for n in map(renamed, _names(info)) if n in by_name}
        if not found:
            strays.append(renamed(info.name))
        elif len(found) > 1:
            raise StateError(f"{_listed(sorted(found))} were one tied parameter when saved.")
        elif (name := found.pop()) in pairs:
            raise StateError(
                f"The file's {pairs[name][0].name!r} and {info.name!r} both stand for {name!r}."
            )
        else:
            pairs[name] = info, by_name[name]
    missing = [info.name for info in running if info.name not in pairs]
    if strays or missing:
        faults = [f"The file has no state for {_listed(missing)}."] * bool(missing)
        faults += [f"This optimizer has no {_listed(strays)}."] * bool(strays)
        advice = ["If only the names differ, pass rename=."] * bool(strays and missing)
        raise StateError(" ".join(["The state is another model's.", *faults, *advice]))
    return list(pairs.values())


def _check_order(named: Sequence[ParameterInfo]) -> None:
    """Chainer and JAX sort by name, so `l10` comes before `l2`, which no shape would give away."""
    layers = [info.name.rpartition(".")[0] or info.name for info in named]
    for first, second in pairwise(layers if layers == sorted(layers) else ()):
        if _padded(first) > _padded(second):
            raise StateError(
                f"One side has no names, and the other lists {first!r} before {second!r}, so "
                "positions would not correspond. Build on named parameters, or pass rename=."
            )


def _padded(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _renamer(saved: Sequence[ParameterInfo], rename: Rename | None) -> Callable[[str], str]:
    names = [name for info in saved for name in _names(info)]
    with at("rename"):
        if callable(rename):
            rename = {name: rename(name) for name in names}
        if not isinstance(rename, Mapping | None):
            raise ArgumentError(f"Expected a mapping or a function, got {shown(rename)}.")
        table = dict(rename or {})
        for old in table.keys() - set(names):
            raise unknown("saved parameter", old, names)
        for old, new in table.items():
            if not isinstance(new, str):
                raise ArgumentError(f"The new name of {old!r} must be text, not {shown(new)}.")
    return lambda name: table.get(name, name)


def _has_names(infos: Sequence[ParameterInfo]) -> bool:
    return any(info.named for info in infos)


def _names(info: ParameterInfo) -> tuple[str, ...]:
    return (info.name, *info.other_names)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(repr, names[:4])) + more
