"""Tell an unknown tool's file from a recipe with a mistake, and show how to write its settings."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from optfactory import registry
from optfactory.errors import ArgumentError, OptFactoryError, shown
from optfactory.options import spelled
from optfactory.recipe.dialects.config import keys_of, mappings
from optfactory.recipe.dialects.lookalikes import relative_of
from optfactory.recipe.dialects.settings import setting_of
from optfactory.recipe.parse import CLASS_KEYS, FILE_KEYS, parse_recipe
from optfactory.recipe.schedules.spec import RunLength

_NAME_KEYS = ("name", "_name", "class", *CLASS_KEYS)
_HYPERPARAMETERS = ("rate", "decay", "momentum", "betas", "epsilon", "amsgrad")
_SECTIONS = ("optimizer", "arguments", "scheduler", "scheduler arguments", "clipping")
_WARMUP_LENGTH = re.compile(r"((lr|num|t)_)?warm_?up(_(steps?|iters?|updates|ratio))?")
_MOST_SHOWN = 24


def is_meant_as_recipe(data: Mapping[Any, Any]) -> bool:
    """Whether the keys are a recipe's, but for typos, misplaced arguments or one more."""
    keys = keys_of(data)
    others = keys - FILE_KEYS - _typos(keys).keys()
    optimizer = _optimizer(data)
    if "name" not in keys_of(optimizer) and keys_of(optimizer) & CLASS_KEYS:
        return False
    if others == keys:
        return False
    if all(key == "convention" or setting_of(key) in _HYPERPARAMETERS for key in others):
        return True
    return len(others) == 1 and _loads({"optimizer": optimizer})


def _optimizer(data: Mapping[Any, Any]) -> Any:
    return next((value for key, value in data.items() if spelled(key) == "optimizer"), None)


def _typos(keys: set[str]) -> dict[str, str]:
    close = {key: get_close_matches(key[:100], FILE_KEYS, 1, 0.7) for key in keys - FILE_KEYS}
    return {key: found[0] for key, found in sorted(close.items()) if found}


def states_rate(data: Mapping[Any, Any]) -> bool:
    """Whether a learning rate is seen anywhere in a file."""
    return any(setting == "rate" for _, setting, _ in _settings(data))


def unknown_tool(
    data: Mapping[Any, Any], near: str | None = None, fault: str = ""
) -> ArgumentError:
    """Return the error for a file that is no recipe, and at best `near` a dialect."""
    keys = [shown(key) for key in data if spelled(key) not in FILE_KEYS]
    sentences = ["This is not a recipe, and looks like the config of an unknown tool."]
    if named := relative_of(data, near):
        sentences = [f"This is not a recipe, but the config of a tool that is not read. {named}"]
    if near:
        sentences += [fault, f"To train as {near} would, pass dialect={near!r} (--dialect)."]
    else:
        sentences.append(
            f"A recipe has no {', '.join(keys[:3]) or 'class in its optimizer'}, and the keys fit "
            f"no other tool's: {', '.join(registry.names('dialects'))}. dialect= picks one."
        )
    if _loads({"optimizer": _optimizer(data)}):
        typos = list(_typos(keys_of(data)).items())[:3]
        sentences += [
            f"If it is a recipe: Unknown key {k!r}. Did you mean {v!r}?" for k, v in typos
        ]
    return ArgumentError(" ".join(filter(None, sentences)) + advice(data))


def advice(data: Mapping[Any, Any]) -> str:
    """Return the lines that list a file's optimizer settings, and a recipe to start from."""
    seen = sorted(_settings(data), key=lambda one: one[1].startswith("other"))
    listed = [f"{'.'.join(keys)[-100:]} = {shown(value)}" for keys, _, value in seen[:_MOST_SHOWN]]
    if len(seen) > _MOST_SHOWN:
        listed.append(f"and {len(seen) - _MOST_SHOWN} more")
    found = (
        "The optimizer settings seen in it:" if seen else "No optimizer settings are seen in it."
    )
    write = "Write a recipe such as this guess. Check it, and add the tool's defaults:"
    lines = [f"{key}: {_flow(value)}" for key, value in _draft(seen).items()]
    return "\n  ".join([f"\n{found}", *listed]) + "\n  ".join([f"\n{write}", *lines])


def _settings(data: Mapping[Any, Any]) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """Each value whose key sounds like a setting, or that lies in such a section."""
    for keys, mapping in mappings(data):
        around = [one for one in map(setting_of, keys) if one and one != "length"]
        for key, value in mapping.items():
            own = setting_of(str(key))
            if isinstance(value, Mapping) or value in (None, "", []):
                continue
            if isinstance(value, list) and isinstance(value[0], Mapping):
                continue
            if around and spelled(key) in (*_NAME_KEYS, "clipping_threshold"):
                own = around[-1]
            if own == "epsilon" and keys and not around:  # A norm's or a loss's.
                continue
            if own or (around and around[-1].removeprefix("other ") in _SECTIONS):
                yield (*keys, str(key)), own or "argument", value


def _draft(seen: list[tuple[tuple[str, ...], str, Any]]) -> dict[str, Any]:
    """A recipe with those of the settings that fit one. It is a guess, and is only shown."""

    def named(setting: str, kind: str) -> str | None:
        text = " ".join(re.sub(r"[\W_]", "", str(v)).lower() for _, s, v in seen if s == setting)
        fitting = [name for name in registry.names(kind) if name.replace("_", "") in text]
        return max(fitting, key=len, default=None)

    name = named("optimizer", "optimizers") or named("other optimizer", "optimizers")
    recipe: dict[str, Any] = {"optimizer": {"name": name or "adamw"}}
    schedule = {"schedule": {"name": named("scheduler", "schedules")}}
    recipe |= schedule if _loads(recipe | schedule) else {}
    for keys, setting, value in seen[:200]:
        key = spelled(keys[-1])
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if setting in ("clipping", "accumulation"):
            section, change = "clip" if setting == "clipping" else "accumulate", value
        elif setting == "warm-up" and _WARMUP_LENGTH.fullmatch(key):
            length = f"{value * 100:g}%" if isinstance(value, float) and value < 1 else value
            section, change = "schedule", {"name": "constant", "warmup_steps": length}
        elif setting in _HYPERPARAMETERS:
            usual = {"rate": "lr", "decay": "weight_decay", "epsilon": "eps"}
            name = usual.get(setting) or re.sub("^(adamw?|opt)_", "", key)
            section, change = "optimizer", {name: value}
        else:
            continue
        old = recipe.get(section)
        if isinstance(old, dict):
            change = old | {name: one for name, one in change.items() if name not in old}
        if (old is None or isinstance(old, dict)) and _loads(recipe | {section: change}):
            recipe[section] = change
    recipe["optimizer"].setdefault("lr", 0.001)
    return recipe


def _loads(recipe: Mapping[str, Any]) -> bool:
    with suppress(OptFactoryError):
        return bool(parse_recipe(recipe, RunLength(2**40, 1), allow_imports=False))
    return False


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_flow(one)}' for key, one in value.items())}}}"
    return str(value).lower()
