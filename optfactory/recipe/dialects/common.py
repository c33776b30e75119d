"""Pieces of a recipe that several dialects build."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from optfactory.options import REQUIRED, Count, Number, Option
from optfactory.recipe.dialects import Config, RunLength

Section: TypeAlias = dict[str, Any]
SHAPES = {"linear": "linear", "cosine": "cosine", "1_sqrt": "sqrt"}
STEPS = Count(REQUIRED, low=1)


def recipe_of(optimizer: Section, accumulate: int, skips: bool, **sections: Any) -> Section:
    """Return a recipe, which `skips` an update that is not finite or else allows it."""
    storage = {"state_dtype": optimizer.pop("state_dtype", None)}
    policies = {"accumulate": accumulate, "nonfinite": "skip" if skips else "allow"}
    return {"optimizer": optimizer, **storage, **policies, **sections}


def section_from(arguments: Config, name: str, **options: Any) -> Section:
    """Return a schedule. An option is a value, an `Option` to read, or the tool's key and that."""
    section = {"name": name}
    for own, source in options.items():
        key, option = source if isinstance(source, tuple) else (own, source)
        section[own] = arguments.get(key, option) if isinstance(option, Option) else option
    return section


def without_decay(optimizer: Section, selectors: Iterable[Section]) -> list[Section]:
    """Return the group entries that spare these parameters, if there is any decay."""
    if not optimizer.get("weight_decay"):
        return []
    return [{**selector, "weight_decay": 0.0, "optional": True} for selector in selectors]


def clip_by_norm(limit: float | None, **options: Any) -> Section | None:
    """Return the clip section, where no limit, an infinite one or one below zero is off."""
    return {"norm": limit, **options} if limit and 0 < limit < math.inf else None


def sequence(*phases: Section) -> Section:
    """Return phases in turn, leaving out those of no length."""
    return {"name": "sequence", "phases": [phase for phase in phases if phase.get("steps") != 0]}


def held(value: float, steps: int | None = None) -> Section:
    """Return a phase that keeps one value."""
    return {"name": "constant", "start_value": value, "steps": steps}


def epoch_length(config: Config, key: str, run: RunLength) -> int:
    """Return the updates in an epoch, which the setting under `key` needs."""
    if run.steps_per_epoch is None:
        raise config.refusal(
            key,
            "This counts epochs, and the file does not say how long one is. Pass steps_per_epoch= "
            "(--steps-per-epoch), the number of updates in an epoch.",
        )
    return run.steps_per_epoch


def run_total(config: Config, key: str, run: RunLength, epochs: float | None = None) -> int:
    """Return the updates in the whole run, which the setting under `key` needs."""
    if run.total_steps is not None:
        return run.total_steps
    if epochs and run.steps_per_epoch:
        return math.ceil(epochs * run.steps_per_epoch)
    raise config.refusal(
        key,
        "This needs the length of the run, which the file does not give. Pass total_steps= "
        f"(--total-steps){' or steps_per_epoch=' if epochs else ''}, counted in updates.",
    )


def factor(default: float = REQUIRED) -> Number:
    """The option for a factor in (0, 1]."""
    return Number(default, above=True, high=1)


def words(data: Mapping[Any, Any], key: str) -> str:
    """The text under a key in lower case, for recognising a config. Anything else is empty."""
    value = data.get(key)
    return value.lower() if isinstance(value, str) else ""
