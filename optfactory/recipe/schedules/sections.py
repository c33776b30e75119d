"""The `schedule` and `schedules` sections, of a recipe or of one of its groups."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from optfactory.errors import ArgumentError, at, unknown
from optfactory.options import Number, as_mapping, spelled
from optfactory.recipe.optimizer import OptimizerSpec
from optfactory.recipe.schedules.spec import RunLength, ScheduleSpec, parse_schedule


class Scheduled(NamedTuple):
    """A schedule, the option that it drives, and the value that it starts from."""

    spec: ScheduleSpec
    name: str
    option: Number
    base: float


def scheduled_option(spec: ScheduleSpec, name: str, optimizer: OptimizerSpec) -> Scheduled:
    return Scheduled(
        spec, name, cast(Number, optimizer.rule.options[name]), optimizer.options[name]
    )


def parse_schedules(
    sections: Mapping[str, Any], owner: Callable[[Any], OptimizerSpec], run: RunLength
) -> dict[str, Scheduled]:
    """By option, the schedules. `owner` gives the optimizer that has a hyperparameter."""
    found = {}
    if "schedule" in sections:
        with at("schedule"):
            found["lr"] = scheduled_option(
                parse_schedule(sections["schedule"], run), "lr", owner("lr")
            )
    with at("schedules"):
        for key, section in as_mapping(sections.get("schedules", {})).items():
            optimizer = owner(key)
            with at(str(key)):
                name = optimizer.rule.spellings.get(spelled(key))
                if name is None or name not in optimizer.rule.numbers:
                    raise unknown("numeric hyperparameter", key, optimizer.rule.numbers)
                if name in found:
                    raise ArgumentError(f"{name} has two schedules. Keep one.")
                found[name] = scheduled_option(parse_schedule(section, run), name, optimizer)
    return found


def written(schedules: Mapping[str, ScheduleSpec]) -> dict[str, Any]:
    """The sections that give these schedules, as plain data."""
    others = {name: spec.to_dict() for name, spec in schedules.items()}
    sections = {"schedule": others.pop("lr", None), "schedules": others}
    return {key: section for key, section in sections.items() if section}
