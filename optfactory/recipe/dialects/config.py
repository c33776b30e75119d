"""Read another tool's config key by key, keeping account of what each key did."""

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any, Literal, NamedTuple, TypeAlias

from optfactory.errors import ArgumentError, at, shown, unknown
from optfactory.options import REQUIRED, Count, Number, Option, Switch, as_mapping, spelled
from optfactory.recipe.files import MAX_DEPTH, Unreadable

Keys: TypeAlias = tuple[str, ...]
Status: TypeAlias = Literal["used", "defaulted", "no effect", "caution"]

_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w-]+(?:\.[\w-]+)*)\s*\}")
_OFF = ("", "none", "null", "false", "no", "off")
# Hydra's own settings, and LightningCLI's for the commands that do not train.
_NOT_TRAINING = ("hydra", "validate", "test", "predict")
_NESTED = Mapping, list
LEFT_OUT = "This is left out of the recipe."


class Note(NamedTuple):
    """What became of one key. A `caution` tells of something that the recipe leaves out."""

    key: str
    status: Status
    value: Any = None
    reason: str = ""


class Config:
    """One mapping of a config. Keys match in any letter case, with `-` or `_`.

    A `${dotted.path}` is followed only when its key is read, so the model's keys may hold anything.
    """

    def __init__(self, data: Mapping[Any, Any], path: Keys = (), root: "Config | None" = None):
        self.data, self.path = data, path
        self.root: Config = root or self
        self.notes: dict[str, Note] = root.notes if root else {}
        self.lost: dict[str, str] = root.lost if root else {}
        self._opened: set[str] = root._opened if root else set()

    @property
    def data(self) -> Mapping[Any, Any]:
        """The mapping as the file has it. To change it, assign another."""
        return self._data

    @data.setter
    def data(self, data: Mapping[Any, Any]) -> None:
        self._data = data
        self._sections: dict[str, Config] = {}
        self._spellings: dict[str, list[Any]] = {}
        for written in data:
            self._spellings.setdefault(spelled(written), []).append(written)

    def __contains__(self, key: str) -> bool:
        return self.data.get(self._written(key)) is not None

    def get(self, key: str, option: Option) -> Any:
        """Return a checked value. A key that is absent or null gives the option's default."""
        value = self._follow(key)[0]
        with self.at(key):
            if value is None:
                if option.default is REQUIRED:
                    raise ArgumentError("This key is missing, and has no default.")
                self._note(key, "used" if self.states(key) else "defaulted", option.default)
                return option.default
            if isinstance(value, list):
                value = [self._resolved(item, self.path, 0)[0] for item in value]
            if value == "auto" or (isinstance(value, list) and "auto" in value):
                raise ArgumentError(
                    "'auto' is filled in by another program, so this file does not say what it is. "
                    f"Write the value, or pass an override such as {self.name(key)}=VALUE."
                )
            self._note(key, "used", value)
            return option.check(value)

    def number(self, key: str, default: float | None = REQUIRED, **limits: Any) -> Any:
        """Return a number, which is at least 0 unless `limits` say otherwise."""
        return self.get(key, Number(default, **limits))

    def count(self, key: str, default: int | None = REQUIRED, **limits: Any) -> Any:
        """Return a whole number."""
        return self.get(key, Count(default, **limits))

    def flag(self, key: str, default: bool = False) -> bool:
        """Return true or false."""
        return bool(self.get(key, Switch(default)))

    def value(self, key: str, default: Any = REQUIRED) -> Any:
        """Return a value unchecked."""
        return self.get(key, Option(default))

    def values(self, key: str, item: Option, default: Any = REQUIRED) -> list[Any]:
        """Return a list of checked values. A lone value counts as a list of one."""
        value = self.value(key, default)
        with self.at(key):
            return [item.check(one) for one in (value if isinstance(value, list) else [value])]

    def pick(self, key: str, table: Mapping[str, Any], default: Any = REQUIRED) -> Any:
        """Return the entry of `table`, whose keys are in lower case, that the value names."""
        name = self.value(key, default)
        if spelled(name) not in table:
            with self.at(key):
                raise unknown("or unsupported value", name, table)
        return table[spelled(name)]

    def section(self, key: str) -> "Config":
        """Return the mapping under a key. One that is absent or null is empty."""
        if key not in self._sections:
            value, path = self._follow(key)
            self._opened.add(self.name(key))
            if isinstance(value, list) and (
                not value or any(isinstance(x, _NESTED) for x in value)
            ):
                value = dict(enumerate(value))
            with self.at(key):
                data = {} if value is None else as_mapping(value)
            self._sections[key] = Config(data, path, self.root)
        return self._sections[key]

    def peek(self, key: str) -> Any:
        """Return a value to see its form, with a reference followed if it can be."""
        try:
            return self._follow(key)[0]
        except ArgumentError:
            return self.data.get(self._written(key))

    def states(self, key: str) -> bool:
        """Whether the key is there, even as null."""
        return self._written(key) in self.data

    def is_on(self, key: str) -> bool:
        """Whether the key is there, and is not null, false, 0, empty or a word such as `none`."""
        value = self._follow(key)[0]
        return bool(value) and not (isinstance(value, str) and spelled(value) in _OFF)

    def unread(self) -> Iterator[str]:
        """Yield the keys that nothing has read or accounted for."""
        for key in map(str, self.data):
            if self.name(key) not in self.notes and self.name(key) not in self._opened:
                yield key

    def ignore(self, *keys: str, why: str = "") -> None:
        """Record that those of these keys which are there, and unread, have no effect."""
        for key in filter(self.states, keys):
            if self.name(key) not in self._opened:
                note = Note(self.name(key), "no effect", self.data[self._written(key)], why)
                self.notes.setdefault(note.key, note)

    def defaulted(self, key: str, value: Any) -> None:
        """Record the value that the tool gives to a key that is absent."""
        self._note(key, "defaulted", value)

    def remark(self, key: str, why: str) -> None:
        """Add to the report on a key that was read. Loading does not warn."""
        self.notes[self.name(key)] = self.notes[self.name(key)]._replace(reason=why)

    def caution(self, key: str, why: str) -> None:
        """Record a difference from the tool that only the user can make up for. Loading warns."""
        self._opened.add(self.name(key))
        self.notes[f"{self.name(key)}!"] = Note(self.name(key), "caution", None, why)

    def leave_out(self, key: str, why: str = "") -> None:
        """Record a setting that the recipe loses. Loading raises, unless `dialect=` was given."""
        self.lost[self.name(key)] = why
        self.caution(key, f"{LEFT_OUT} {why}".strip())

    def refusal(self, key: str, why: str) -> ArgumentError:
        """Return the error for a key that cannot be honoured."""
        error = ArgumentError(why)
        error.path = (*self.path, str(self._written(key)))
        return error

    def refuse_if_on(self, *keys: str, why: str) -> None:
        """Raise if any of these features is switched on."""
        if key := next(filter(self.is_on, keys), None):
            raise self.refusal(key, why)
        self.ignore(*keys, why="switched off")

    def require(self, key: str, only: Any) -> None:
        """Raise unless the key is absent or has the one value that can be honoured."""
        if key in self and (value := self.value(key)) != only:
            raise self.refusal(key, f"Only {only!r} can be honoured, not {shown(value)}.")
        self.ignore(key)

    def refuse_unread(self) -> None:
        """Raise for a key that is left, in a mapping whose every key bears on training."""
        if (key := next(self.unread(), None)) is not None:
            raise self.refusal(key, "This key is unknown, or cannot be honoured.")

    def at(self, key: str) -> AbstractContextManager[None]:
        """Name this key in any error raised inside the block."""
        return at(*self.path, str(self._written(key)))

    def name(self, key: str) -> str:
        """The key's dotted path, as the file spells it."""
        return ".".join((*self.path, str(self._written(key))))

    def _note(self, key: str, status: Status, value: Any) -> None:
        self.notes[self.name(key)] = Note(self.name(key), status, value)

    def _written(self, key: str) -> Any:
        found = self._spellings.get(spelled(key), [key])
        if len(found) > 1:
            with at(*self.path):
                raise ArgumentError(f"{found[0]!r} and {found[1]!r} are the same key. Keep one.")
        return found[0]

    def _follow(self, key: str) -> tuple[Any, Keys]:
        written = self._written(key)
        with self.at(key):
            value, path = self._resolved(self.data.get(written), self.path, 0)
        return value, path or (*self.path, str(written))

    def _resolved(self, value: Any, parent: Keys, depth: int) -> tuple[Any, Keys]:
        """The value, and the path that it came from if it was a reference."""
        if isinstance(value, Unreadable):
            raise ArgumentError(f"Cannot read this value: {value.cause}")
        if not isinstance(value, str) or not ("${" in value or value == "???"):
            return value, ()
        unresolved = ArgumentError(f"Cannot resolve {shown(value)}. Write the value itself.")
        found = _REFERENCE.fullmatch(value.strip())
        if not found or depth > MAX_DEPTH or len(found[1]) > len(parent) + 1:
            raise unresolved
        start = parent[: len(parent) + 1 - len(found[1])] if found[1] else ()
        path, node = (*start, *found[2].split(".")), self.root.data
        for part in path:
            if not isinstance(node, Mapping) or part not in node:
                raise unresolved
            node = node[part]
        target, further = self._resolved(node, path[:-1], depth + 1)
        if not isinstance(target, Mapping):
            self.notes[".".join(path)] = Note(".".join(path), "used", target)
        return target, further or path


def keys_of(data: Any) -> set[str]:
    """A mapping's keys in lower case with underscores. Anything else has none."""
    return {spelled(key) for key in data} if isinstance(data, Mapping) else set()


def mappings(data: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Mapping[Any, Any]]]:
    """Yield each mapping that bears on training, outermost first, with the keys that lead to it."""
    if isinstance(data, Mapping):
        yield keys, data
    elif isinstance(data, list):
        data = dict(enumerate(data))
    else:
        return
    for key, child in data.items():
        if keys or key not in _NOT_TRAINING:
            yield from mappings(child, (*keys, str(key)))


def open_at(config: Config, keys: Keys) -> Config:
    """The section that these keys lead to."""
    return reduce(Config.section, keys, config)
