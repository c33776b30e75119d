"""Pieces of a recipe that several dialects build."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from optfactory import registry
from optfactory.errors import at
from optfactory.options import REQUIRED
from optfactory.recipe.dialects.config import Config
from optfactory.recipe.schedules.spec import RunLength
from optfactory.rules import Rule

Section: TypeAlias = dict[str, Any]


def optimizer_from(
    arguments: Config,
    name: str,
    convention: str | None = "torch",
    stated: Section | None = None,
    **defaults: Any,
) -> Section:
    """Return the optimizer section for a mapping whose unread keys all go to the constructor.

    `stated` holds values read from elsewhere, and `defaults` the tool's departures from the rule's.
    """
    rule: Rule = registry.find("optimizers", name, Rule)
    arguments.ignore("foreach", "fused", why="only chooses an implementation")
    given = {key: arguments.value(key) for key in list(arguments.unread()) if key in arguments}
    with at(*arguments.path):
        values = (stated or {}) | rule.normalise(given, convention)
    arguments.ignore(*arguments.unread())
    filled = {key: option.default for key, option in rule.under(convention).options.items()}
    for key, value in (filled | defaults).items():
        if key not in values:
            arguments.defaulted(key, value)
    return {"name": name, "convention": convention, **filled, **defaults, **values}


def optimizer_of(name: str, convention: str | None = "torch", **values: Any) -> Section:
    """Return the optimizer section for values that are already read."""
    return {"name": name, "convention": convention, **values}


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
    kept = [phase for phase in phases if phase.get("steps") != 0]
    return {"name": "sequence", "phases": kept}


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


def factor(config: Config, key: str, default: float = REQUIRED) -> float:
    """Read a factor in (0, 1]."""
    return float(config.number(key, default, above=True, high=1))


def words(data: Mapping[Any, Any], key: str) -> str:
    """The text under a key in lower case, for recognising a config. Anything else is empty."""
    value = data.get(key)
    return value.lower() if isinstance(value, str) else ""
