"""Read a YAML, TOML or JSON file, or a mapping, into plain data of bounded size."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from optfactory.errors import ArgumentError, OptFactoryError

MAX_BYTES = 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 32
_NUMBER = r"[-+]?(?:[0-9]{1,40}+\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"
_TUPLE = re.compile(rf"\s*+\((?:\s*+{_NUMBER}\s*+,)++\s*+(?:{_NUMBER}\s*+)?\)\s*+")
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_DOTTED_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_DEPTH}}}")


@dataclass(frozen=True, repr=False)
class Unreadable:
    """Stands for a value that its mapping failed to give, as OmegaConf's `???` or a `!tag` does.

    It is an error only if the value is needed: a config's other keys may hold anything.
    """

    cause: str

    def __repr__(self) -> str:
        return f"<{self.cause}>"


def read_file(path: str | os.PathLike[str]) -> Any:
    """Return a file's data. Its suffix gives the format."""
    parser = PARSERS.get(Path(path).suffix.lower())
    if Path(path).suffix.lower() == ".py":
        raise ArgumentError(
            "A Python config is never run. Load it with its own tool, and pass the mapping. For "
            "MMEngine, with optfactory-dialects: load_recipe(Config.fromfile(path).to_dict())."
        )
    if parser is None:
        raise ArgumentError("A recipe file's name must end in .yaml, .yml, .toml or .json.")
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"Cannot read the file: {getattr(error, 'strerror', error)}.") from None
    if len(content) > MAX_BYTES:
        raise ArgumentError(f"The file is larger than the limit, {MAX_BYTES // 2**20} MiB.")
    return _parse(parser, content)


def read_value(text: str) -> Any:
    """Return the value that a piece of YAML, such as `1e-4` or `[0.9, 0.95]`, stands for."""
    return _parse(_parse_yaml, text[:MAX_BYTES])


def _parse(parser: Any, content: bytes | str) -> Any:
    try:
        return plain(parser(content))
    except OptFactoryError:
        raise
    except RecursionError:
        raise _too_deep() from None
    except Exception as error:  # Parsers raise many kinds of error for bad text.
        raise ArgumentError(f"Cannot parse this: {str(error)[:600].strip()}") from None


def plain(data: Any) -> Any:
    """Copy any mappings and sequences to dicts and lists. `(0.9, 0.999)` is a list too."""
    return _copy(data, 0, count())


def _copy(data: Any, depth: int, seen: Iterator[int]) -> Any:
    _check_size(depth, seen)
    if isinstance(data, Mapping):
        return {
            key if isinstance(key, str) else _scalar(key): _copy(_child(data, key), depth + 1, seen)
            for key in data
        }
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return [_copy(_child(data, index), depth + 1, seen) for index in range(len(data))]
    return _scalar(data)


def _scalar(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > 2048:  # Python may refuse to print it.
        raise ArgumentError("A number here has more than 600 digits.")
    if isinstance(value, str) and _TUPLE.fullmatch(value):
        return [int(n) if n.isdigit() else float(n) for n in re.findall(_NUMBER, value)]
    return value


def _child(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except Exception as error:
        return Unreadable(str(error).partition("\n")[0])


def _check_size(depth: int, seen: Iterator[int]) -> None:
    if depth > MAX_DEPTH:
        raise _too_deep()
    if next(seen) > MAX_VALUES:
        raise ArgumentError(f"More than {MAX_VALUES:,} values, once aliases are expanded.")


def _too_deep() -> ArgumentError:
    return ArgumentError(f"Nested more than {MAX_DEPTH} levels deep.")


def _parse_yaml(content: bytes | str) -> Any:
    from ruamel.yaml import YAML, MappingNode, SequenceNode
    from ruamel.yaml.constructor import SafeConstructor

    def measure(node: Any, depth: int, seen: Iterator[int]) -> None:
        _check_size(depth, seen)
        if isinstance(node, SequenceNode):
            if node.tag == "tag:yaml.org,2002:python/tuple":  # PyYAML dumps a tuple so.
                node.tag = "tag:yaml.org,2002:seq"
            for child in node.value:
                measure(child, depth + 1, seen)
        elif isinstance(node, MappingNode):
            node.value = _with_tuples_joined(node.value) if node.flow_style else node.value
            _unique([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
            for pair in node.value:
                for child in pair:
                    measure(child, depth + 1, seen)

    class Constructor(SafeConstructor):
        yaml_multi_constructors = {"!": lambda _, tag, node: Unreadable(f"the tag !{tag[:80]}")}

    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = Constructor
    # Measured before anything is built, because merge keys copy what they refer to.
    root = yaml.compose(content)
    measure(root, 0, count())
    return None if root is None else yaml.constructor.construct_document(root)


def _with_tuples_joined(pairs: list[Any]) -> list[Any]:
    """In `{betas: (0.9, 0.999)}`, YAML ends the value at the comma, and `0.999)` is a key."""
    joined: list[Any] = []
    for key, value in pairs:
        text = joined[-1][1].value if joined else None
        is_open = isinstance(text, str) and text[:1] == "(" and text[-1] != ")" and len(text) < 200
        if is_open and value.value == "" and isinstance(key.value, str):
            joined[-1][1].value += f", {key.value}"
        else:
            joined.append((key, value))
    return joined


def _parse_toml(content: bytes) -> Any:
    text = content.decode("utf-8-sig")
    if _LONG_DOTTED_KEY.search(text):  # tomllib's time grows with the square of such a key.
        raise _too_deep()
    return tomllib.loads(text)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ArgumentError(f"The key {key[:80]!r} is repeated. Keep one.")
        found[key] = value
    return found


PARSERS = {
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".toml": _parse_toml,
    ".json": lambda content: json.loads(content, object_pairs_hook=_unique),
}
