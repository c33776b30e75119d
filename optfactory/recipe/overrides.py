"""Change a recipe's plain data by dotted paths, such as `optimizer.lr=1e-4`."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from optfactory import lookup
from optfactory.errors import ArgumentError, OptFactoryError, at, shown
from optfactory.options import spelled
from optfactory.recipe.files import MAX_DEPTH, plain, read_value

Overrides: TypeAlias = Mapping[str, Any] | Iterable[str] | None


def apply_overrides(data: Any, overrides: Overrides) -> Any:
    """Return the data with each `path=value` applied. A list's entries go by position."""
    for path, value in override_pairs(overrides):
        keys = str(path).strip().split(".")
        if len(keys) > MAX_DEPTH or not all(keys):
            raise ArgumentError(f"{shown(path)} is not a dotted path, such as optimizer.lr.")
        data = _set(data, keys, value)
    return data


def override_pairs(overrides: Overrides) -> list[tuple[str, Any]]:
    """Return each override's path and value."""
    if isinstance(overrides, Mapping):
        return list(plain(overrides).items())
    if overrides is None:  # As argparse gives for an option that was left out.
        return []
    several = isinstance(overrides, Iterable) and not isinstance(overrides, str)
    return list(map(_split, overrides if several else [overrides]))


def _split(override: Any) -> tuple[str, Any]:
    if not isinstance(override, str) or "=" not in override:
        raise ArgumentError(f"An override looks like optimizer.lr=1e-4, not {shown(override)}.")
    path, _, text = override.partition("=")
    with at(path):
        return path, read_value(text)


def _set(node: Any, keys: list[str], value: Any) -> Any:
    if not keys:
        return value
    key, *deeper = keys
    with at(key):
        if isinstance(node, list):
            if key not in map(str, range(len(node) + 1)):
                raise ArgumentError(f"Expected a position from 0 to {len(node)} in this list.")
            before, (old, *after) = node[: int(key)], node[int(key) :] or [None]
            return [*before, _set(old, deeper, value), *after]
        section = _as_section(node)
        same = _same_option(section, key)
        old = next((section.pop(written) for written in list(section) if same(written)), None)
        return section | {key: _set(old, deeper, value)}


def _as_section(node: Any) -> dict[Any, Any]:
    """A mapping, with the short forms `optimizer: adam` and `clip: 1.0` written out."""
    if isinstance(node, dict):
        return dict(node)
    return {} if node is None else {"name" if isinstance(node, str) else "norm": node}


def _same_option(section: dict[Any, Any], key: str) -> Any:
    """Test for another spelling of `key`, so that `lr` replaces the file's `learning_rate`."""
    name = next((value for written, value in section.items() if spelled(written) == "name"), "")
    try:
        rule = lookup.find_rule(name) if isinstance(name, str) and ":" not in name else None
    except OptFactoryError:  # A schedule's name, or a wrong one that parsing will report.
        rule = None
    canonical = rule.spellings if rule else {}
    target = canonical.get(spelled(key), spelled(key))
    if rule and target in rule.betas:
        for written in [written for written in section if spelled(written) == "betas"]:
            section.update(rule.normalise({"betas": section.pop(written)}))
    if rule and target == "betas":
        for written in [w for w in section if canonical.get(spelled(w)) in rule.betas]:
            del section[written]
    return lambda written: canonical.get(spelled(written), spelled(written)) == target
