"""Keys that sound like optimization settings, but that a dialect did not read."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from optfactory.options import spelled
from optfactory.recipe.dialects.config import LEFT_OUT, Config, keys_of, mappings, open_at
from optfactory.recipe.dialects.settings import LOOP_SECTION, setting_of

# These hold settings too, but the sections inside them may be a model's.
_RUN_SECTION = re.compile(r"exp(eriment)?|run(ner)?|algo(rithms?)?|engine")
_ELSEWHERE = re.compile(r"data|callback|logger|transform|^\d+$")
_PART_OF_BATCH = re.compile(r"(micro|device|per_(device|gpu))_\w*batch_size")


def loop_sections(config: Config) -> list[Config]:
    """Return the top of the file, and each section that sounds like the training loop's."""
    found = [config]
    for keys, _ in mappings(config.data):
        is_loop = any(LOOP_SECTION.fullmatch(spelled(key)) for key in keys)
        is_run = len(keys) == 1 and _RUN_SECTION.fullmatch(spelled(keys[0]))
        if (is_loop or is_run) and not any(map(_ELSEWHERE.search, keys)):
            found.append(open_at(config, keys))
    return found


def noted_settings(config: Config, status: str) -> dict[str | None, list[Any]]:
    """Return the values that were `used` or `defaulted`, under each setting in their keys."""
    values: dict[str | None, list[Any]] = {}
    for note in config.notes.values():
        if note.status == status:
            for setting in set(map(setting_of, note.key.split("."))):
                values.setdefault(setting, []).append(_as_number(note.value))
    return values


def account_for_strays(config: Config, sections: Iterable[Config]) -> None:
    """Record each stray key as adding nothing, as overruled by a key that was read, or as lost."""
    used, defaulted = noted_settings(config, "used"), noted_settings(config, "defaulted")
    for section in sections:
        for key in list(section.unread()):
            if (setting := setting_of(key)) is None or not _is_setting(section, key, setting):
                continue
            if setting == "length" and setting not in defaulted:
                continue
            value = _as_number(section.peek(key))
            # A composed config repeats its scheduler's `eta_min` in a key such as `min_lr`.
            repeated = setting == "other rate" and value in used.get("scheduler", [])
            stated = [] if setting.startswith("other") else used.get(setting, [])
            read = [one for one in stated if not _is_off(one, setting)]
            if value in (None, "", [], {}) or value in stated:
                section.ignore(key, why="adds nothing")
            elif all(_is_off(one, setting) for one in [value, *read, *defaulted.get(setting, [])]):
                section.ignore(key, why="switched off")
            elif read or repeated:
                section.caution(key, f"{LEFT_OUT} Another key gives this setting.")
            else:
                section.leave_out(key)


def _is_setting(section: Config, key: str, setting: str) -> bool:
    value = _as_number(section.peek(key))
    if key == "clip":  # The image model has this name too.
        return not isinstance(value, str | Mapping)
    if spelled(key) in ("eps", "epsilon"):  # A loss's or a policy's is much larger.
        return value is None or (isinstance(value, float) and value <= 1e-3)
    if setting == "whole batch":  # It sets the accumulation if a smaller batch is beside it.
        parts = filter(_PART_OF_BATCH.fullmatch, keys_of(section.data))
        return any(section.peek(part) != value for part in parts)
    return not (setting == "other optimizer" and isinstance(value, bool))


def _as_number(value: Any) -> Any:
    """Some YAML parsers leave `1e-6` as text."""
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _is_off(value: Any, setting: str) -> bool:
    return value in (None, 0, "none", "None") or (setting == "accumulation" and value == 1)
