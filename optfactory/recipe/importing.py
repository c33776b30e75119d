"""Recognise another tool's config, and have its dialect turn it into a recipe's plain data."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from optfactory import registry
from optfactory.errors import ArgumentError, OptFactoryError, OptFactoryWarning, PluginError
from optfactory.options import as_mapping, spelled
from optfactory.recipe.overrides import Overrides, apply_overrides, override_pairs
from optfactory.recipe.parse import CLASS_KEYS, FILE_KEYS
from optfactory.recipe.schedules.spec import RunLength

if TYPE_CHECKING:
    from optfactory.recipe.dialects import Dialect, Note

NATIVE = "optfactory"
_MANY_KEYS = 4  # With so many that a tool lacks, a dialect's error is likely beside the point.


class Imported(NamedTuple):
    """A recipe's plain data, the dialect that it came from, and what each key did."""

    data: Mapping[Any, Any]
    dialect: str
    notes: "tuple[Note, ...]" = ()


def import_config(
    data: Mapping[Any, Any], dialect: str | None, run: RunLength, overrides: Overrides
) -> Imported:
    """Return the recipe data that a config stands for, with the overrides applied.

    An override changes the config if the dialect reads that key, and otherwise the recipe.
    """
    name = _recognise(data) if dialect is None else dialect
    if spelled(name) == NATIVE:
        return Imported(apply_overrides(data, overrides), NATIVE)
    from optfactory.recipe.dialects import Config
    from optfactory.recipe.dialects.includes import refuse_includes
    from optfactory.recipe.dialects.lookalikes import foreign_keys, relative_of
    from optfactory.recipe.dialects.settings import setting_of
    from optfactory.recipe.dialects.verdict import check_reading
    from optfactory.recipe.strangers import advice, unknown_tool

    if dialect is None and relative_of(data, name):
        raise unknown_tool(data, name)
    pairs = override_pairs(overrides)
    stated = {spelled(key) for key in data}
    early = {path: value for path, value in pairs if _head(path) not in FILE_KEYS - stated}
    config = Config(apply_overrides(data, early))
    refuse_includes(config)
    try:
        converted = as_mapping(_load(name).convert(config, run))
    except OptFactoryError as error:
        foreign = [key for key in foreign_keys(config, name) if not setting_of(key)]
        if dialect is None and len(foreign) >= min(_MANY_KEYS, len(data) / 4):
            raise unknown_tool(data, name, f"Read as {name}: {error}") from None
        raise
    except Exception as error:
        raise PluginError(
            f"The dialect {name!r} failed on this config: {type(error).__name__}: {error}"
        ) from error
    read = [f"{spelled(note.key)}." for note in config.notes.values()]
    left = {
        path: value
        for path, value in pairs
        if path not in early or not any(_overlap(f"{spelled(path)}.", key) for key in read)
        if value or _head(path) not in stated - FILE_KEYS  # Any key of the file can be cleared.
    }
    recipe = apply_overrides(_rate_apart(converted), left)
    if any(spelled(path) == "optimizer.lr" for path in left) and _sets_every_rate(recipe):
        raise ArgumentError(
            "The override optimizer.lr would have no effect, as the schedule states every rate. "
            "Override the file's own key for the rate."
        )
    recognised = dialect is None
    with suppress(Exception):  # Naming a dialect is the way past a plugin's broken test.
        recognised = recognised or _load(name).recognises(data)
    try:
        check_reading(config, name, guessed=dialect is None, recognised=recognised)
    except ArgumentError as error:
        error.args = (error.args[0] + advice(config.data),)
        raise
    return Imported(recipe, name, tuple(config.notes.values()))


def _rate_apart(recipe: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Move `schedules.lr` to `schedule`, where `convert` shows it and an override looks for it."""
    others = dict(recipe.get("schedules") or {})
    if "lr" not in others or recipe.get("schedule"):
        return recipe
    return {**recipe, "schedule": others.pop("lr"), "schedules": others}


def _sets_every_rate(recipe: Mapping[Any, Any]) -> bool:
    schedule = recipe.get("schedule")
    phases = schedule.get("phases") if isinstance(schedule, Mapping) else None
    return isinstance(phases, list) and all("start_value" in as_mapping(one) for one in phases)


def _head(path: str) -> str:
    return spelled(path).split(".")[0]


def _overlap(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)


def _load(name: str) -> "Dialect":
    from optfactory.recipe.dialects import Dialect

    found: Dialect = registry.find("dialects", name, Dialect)
    return found


def _recognise(data: Mapping[Any, Any]) -> str:
    keys = {spelled(key) for key in data}
    if keys <= FILE_KEYS and not _has_foreign_mark(data, 3):
        return NATIVE
    from optfactory.recipe import strangers
    from optfactory.recipe.dialects import Config
    from optfactory.recipe.dialects.includes import refuse_includes

    entries = registry.entries("dialects")
    fitting = []
    for entry in entries:
        shared = sum(other.name == entry.name for other in entries) > 1
        name = f"{entry.name}@{entry.distribution}" if shared else entry.name
        try:
            if _load(name).recognises(data):
                fitting.append(name)
        except Exception as error:  # One broken plugin must not take the others with it.
            warnings.warn(f"Skipped the dialect {name!r}: {error}", OptFactoryWarning, stacklevel=2)
    outranked = {other for name in fitting for other in _load(name).outranks}
    fitting = [name for name in fitting if name not in outranked] or fitting
    if len(fitting) > 1:
        raise ArgumentError(
            f"These keys fit {' and '.join(fitting)}. Say which, with "
            f"{' or '.join(f'dialect={name!r}' for name in fitting)} (--dialect in a command)."
        )
    if fitting or not keys:
        return fitting[0] if fitting else NATIVE
    if strangers.is_meant_as_recipe(data):
        return NATIVE
    if isinstance(data.get("name"), str) and registry.claims("optimizers", data["name"]):
        raise ArgumentError("This is an optimizer's section. Put it under the key 'optimizer'.")
    if not strangers.states_rate(data):
        refuse_includes(Config(data))
    raise strangers.unknown_tool(data)


def _has_foreign_mark(node: Any, depth: int) -> bool:
    """Whether a section names a class, as other tools do, where a recipe has `name`."""
    if not isinstance(node, Mapping) or "name" in node or not depth:
        return False
    marked = not CLASS_KEYS.isdisjoint(node)
    return marked or any(_has_foreign_mark(child, depth - 1) for child in node.values())
