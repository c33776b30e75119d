"""Change a recipe's plain data by dotted paths, such as `optimizer.lr=1e-4`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from optfactory import lookup, registry
from optfactory.errors import ArgumentError, OptFactoryError, at, shown
from optfactory.options import spelled, spellings
from optfactory.recipe.files import MAX_DEPTH, plain, read_value
from optfactory.recipe.schedules import Schedule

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


def _set(node: Any, keys: list[str], value: Any, above: tuple[str, ...] = ()) -> Any:
    if not keys:
        return value
    key, *deeper = keys
    here = (*above, spelled(key))
    with at(key):
        if isinstance(node, list):
            if key not in map(str, range(len(node) + 1)):
                raise ArgumentError(f"Expected a position from 0 to {len(node)} in this list.")
            before, (old, *after) = node[: int(key)], node[int(key) :] or [None]
            return [*before, _set(old, deeper, value, here), *after]
        section = _as_section(node, above)
        same = _same_option(section, key, above)
        old = next((section.pop(written) for written in list(section) if same(written)), None)
        return section | {key: _set(old, deeper, value, here)}


def _as_section(node: Any, above: tuple[str, ...]) -> dict[Any, Any]:
    """A mapping, with the short forms `optimizer: adam` and `clip: 1.0` written out."""
    if isinstance(node, dict) or node is None:
        return dict(node or {})
    if above[-1:] == ("clip",):
        return {"norm": node}
    if above[-1:] == ("optimizer",) or "wrap" in above[-2:] or _is_schedule(above):
        return {"name": node}
    raise ArgumentError(f"This key cannot be set in {shown(node)}, which is a single value.")


def _is_schedule(path: tuple[str, ...]) -> bool:
    return path[-1:] == ("schedule",) or path[-2:-1] in (("schedules",), ("phases",))


def _same_option(section: dict[Any, Any], key: str, above: tuple[str, ...]) -> Any:
    """Test for another spelling of `key`, so that `lr` replaces the file's `learning_rate`."""
    name = next((value for written, value in section.items() if spelled(written) == "name"), "")
    rule, canonical = None, {}
    with suppress(OptFactoryError):  # Parsing will report a wrong name.
        if _is_schedule(above):
            canonical = spellings(registry.find("schedules", name, Schedule).options)
        elif isinstance(name, str) and ":" not in name and (rule := lookup.find_rule(name)):
            canonical = rule.spellings
    target = canonical.get(spelled(key), spelled(key))
    if rule and target in rule.betas:
        for written in [written for written in section if spelled(written) == "betas"]:
            section.update(rule.normalise({"betas": section.pop(written)}))
    if rule and target == "betas":
        for written in [w for w in section if canonical.get(spelled(w)) in rule.betas]:
            del section[written]
    return lambda written: canonical.get(spelled(written), spelled(written)) == target
