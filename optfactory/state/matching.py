"""Pair a state file's parameters with a model's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple, TypeAlias

from optfactory.backends.declaration import Snapshot
from optfactory.errors import ArgumentError, StateError, at, shown, unknown
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.selection import by_globs
from optfactory.state.positions import check_positions

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]
Pair: TypeAlias = tuple[ParameterInfo, ParameterInfo]

SKIP_ADVICE = "To load the other parameters' state, leave these out with skip=."


class _Side(NamedTuple):
    """The file's parameters, or the optimizer's, with the names of those that need no partner."""

    infos: list[ParameterInfo]
    frozen: set[str]
    skipped: set[str]

    def without(self, names: set[str]) -> list[ParameterInfo]:
        return [info for info in self.infos if info.name not in names]


def pair(
    saved: Snapshot, running: Snapshot, rename: Rename | None, skip: Sequence[str], refreeze: bool
) -> list[Pair]:
    """Return each saved parameter with the running one that it stands for, unless one is skipped.

    With `refreeze`, one of a pair may be frozen.
    """
    sides = [_side(snapshot, skip) for snapshot in (saved, running)]
    table = _renaming(sides[0], rename)
    renamed = [_renamed(info, table) for info in sides[0].infos]
    _check_globs(skip, [*sides[0].infos, *sides[1].infos, *renamed])
    sides[0].skipped.update(
        info.name for info, new in zip(sides[0].infos, renamed, strict=True) if _hit(skip, new)
    )
    old, new = (s if refreeze else s._replace(infos=s.without(s.frozen)) for s in sides)
    named = [any(info.named for info in snapshot.infos) for snapshot in (saved, running)]
    if rename is not None or named[0] == named[1]:
        pairs = _by_name(old, new, table)
    else:
        these, those = _equally_long(old, new)
        first, second = replace(saved, infos=these), replace(running, infos=those)
        check_positions(*((first, second) if named[0] else (second, first)))
        pairs = list(zip(these, those, strict=True))
    return [
        (a, b)
        for a, b in pairs
        if not (a.name in old.skipped or b.name in new.skipped)
        and not (a.name in old.frozen and b.name in new.frozen)
    ]


def _side(snapshot: Snapshot, skip: Sequence[str]) -> _Side:
    infos = list(snapshot.infos)
    for position, info in sorted(snapshot.frozen.items()):
        infos.insert(position, info)
    frozen = {info.name for info in snapshot.frozen.values()}
    return _Side(infos, frozen, {info.name for info in infos if _hit(skip, info)})


def _hit(globs: Sequence[str], info: ParameterInfo) -> bool:
    return bool(globs) and by_globs(globs)(info)


def _check_globs(globs: Sequence[str], infos: Sequence[ParameterInfo]) -> None:
    for glob in globs:
        if not any(map(by_globs([glob]), infos)):
            names = list(dict.fromkeys(info.name for info in infos))
            close = get_close_matches(glob, names, n=3, cutoff=0.3) or names[:3]
            with at("skip"):
                raise ArgumentError(
                    f"{shown(glob)} matches no parameter, in the file or here. "
                    f"The nearest names are {listed(close)}."
                )


def _equally_long(old: _Side, new: _Side) -> list[list[ParameterInfo]]:
    """One side may lack what the other has skipped or frozen, or may hold it at the same place."""
    for left_out in [
        (old.skipped, new.skipped),
        (set[str](), set[str]()),
        (old.skipped | old.frozen, new.skipped | new.frozen),
        (old.frozen, new.frozen),
    ]:
        these, those = map(_Side.without, (old, new), left_out)
        if len(these) == len(those):
            return [these, those]
    counts = [len(side.without(side.skipped | side.frozen)) for side in (old, new)]
    raise StateError(
        f"The file holds {counts[0]} parameters, and this optimizer {counts[1]}. skip= leaves "
        "some out, and there a nameless parameter is its position: '0', '1', ..."
    )


def _by_name(old: _Side, new: _Side, table: Mapping[str, str]) -> list[Pair]:
    by_name = {name: info for info in new.infos for name in _names(info)}
    spare = old.frozen | old.skipped
    pairs: dict[str, Pair] = {}
    strays = []
    # One with state has the first claim to a name.
    for info in sorted(old.infos, key=lambda info: info.name in spare):
        names = _names(_renamed(info, table))
        found = {by_name[name].name for name in names if name in by_name}
        if info.name in spare:
            pairs |= {name: (info, by_name[name]) for name in found - pairs.keys()}
        elif not found:
            strays.append(names[0])
        elif len(found) > 1:
            raise StateError(f"{listed(sorted(found))} were one tied parameter when saved.")
        elif (name := found.pop()) in pairs:
            raise StateError(
                f"The file's {pairs[name][0].name!r} and {info.name!r} both stand for {name!r}."
            )
        else:
            pairs[name] = info, by_name[name]
    missing = [info.name for info in new.without(new.frozen | new.skipped | pairs.keys())]
    if strays or missing:
        message = "The state is another model's."
        if missing:
            message += f" The file has no state for {listed(missing)}."
        if strays:
            message += f" This optimizer has no {listed(strays)}."
        if missing and strays:
            message += " If only the names differ, pass rename=."
        raise StateError(f"{message} {SKIP_ADVICE}")
    return list(pairs.values())


def _renaming(old: _Side, rename: Rename | None) -> dict[str, str]:
    names = [name for info in old.infos for name in _names(info)]
    needed = {name for info in old.without(old.frozen | old.skipped) for name in _names(info)}
    with at("rename"):
        if callable(rename):
            rename = {
                name: rename(name) if name in needed else _try(rename, name) for name in names
            }
        if not isinstance(rename, Mapping | None):
            raise ArgumentError(f"Expected a mapping or a function, got {shown(rename)}.")
        table = dict(rename or {})
        if strays := table.keys() - set(names):
            raise unknown("saved parameter", strays.pop(), names)
        for name, new in table.items():
            if not isinstance(new, str):
                advice = " To leave it out, use skip=." if new is None else ""
                raise ArgumentError(
                    f"The new name of {name!r} must be text, not {shown(new)}.{advice}"
                )
    return table


def _try(rename: Callable[[str], str], name: str) -> str:
    """A function need not know the parameters whose state stays behind."""
    try:
        return rename(name) or name
    except LookupError:
        return name


def _renamed(info: ParameterInfo, table: Mapping[str, str]) -> ParameterInfo:
    name, *others = (table.get(name, name) for name in _names(info))
    return replace(info, name=name, other_names=tuple(others))


def _names(info: ParameterInfo) -> tuple[str, ...]:
    return (info.name, *info.other_names)


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(repr, names[:4])) + more
