"""Pair a state file's parameters with a model's."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from optfactory.backends.declaration import Snapshot
from optfactory.errors import ArgumentError, StateError, at, shown, unknown
from optfactory.recipe.parameters import ParameterInfo
from optfactory.state.positions import check_positions

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]
Pair: TypeAlias = tuple[ParameterInfo, ParameterInfo]


def pair(saved: Snapshot, running: Snapshot, rename: Rename | None) -> list[Pair]:
    """Return each saved parameter with the running one that it stands for."""
    named = [side for side in (saved, running) if any(info.named for info in side.infos)]
    if rename is not None or len(named) != 1:
        return _by_name(saved.infos, running.infos, rename)
    if len(saved.infos) != len(running.infos):
        raise StateError(
            f"The file holds {len(saved.infos)} parameters, and this optimizer "
            f"{len(running.infos)}."
        )
    check_positions(named[0], running if named[0] is saved else saved)
    return list(zip(saved.infos, running.infos, strict=True))


def _by_name(
    saved: Sequence[ParameterInfo], running: Sequence[ParameterInfo], rename: Rename | None
) -> list[Pair]:
    renamed = _renamer(saved, rename)
    by_name = {name: info for info in running for name in _names(info)}
    pairs: dict[str, Pair] = {}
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


def _names(info: ParameterInfo) -> tuple[str, ...]:
    return (info.name, *info.other_names)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(repr, names[:4])) + more
