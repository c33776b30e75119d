"""A recipe's schedule section: a schedule's name, with its options and lengths resolved."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from optfactory import registry
from optfactory.errors import ArgumentError, at, shown
from optfactory.options import (
    Frozen,
    Number,
    Option,
    check_given,
    spelled,
    spellings,
    split_keys,
    with_defaults,
)
from optfactory.recipe.schedules.declaration import (
    CLOCK,
    RAMP,
    Length,
    Lengths,
    Phases,
    Schedule,
    whole_periods,
)
from optfactory.rules.ieee import NEEDS_IEEE, ieee, plain
from optfactory.rules.namespace import Array, Namespace

MAX_PHASES = 100
FUNCTION = "function"
"""The name of a schedule that is a Python function."""
_RELATIVE_LENGTH = re.compile(r"(\d{1,12}(?:\.\d{0,17})?|\.\d{1,17}) *(%|epochs?)", re.IGNORECASE)


@dataclass(frozen=True)
class RunLength:
    """What the caller knows about the run, in updates."""

    total_steps: int | None = None
    steps_per_epoch: int | None = None

    def in_steps_of(self, length: int) -> "RunLength":
        """The same run, counted in steps that each last for this many updates."""
        total, epoch = self.total_steps, self.steps_per_epoch
        whole_epoch = epoch // length if epoch and epoch % length == 0 else None
        return RunLength(total and math.ceil(total / length), whole_epoch)

    def updates(self, length: Any) -> Any:
        """Convert `2 epochs` or `10%` to updates, rounding up. Anything else passes through."""
        found = _RELATIVE_LENGTH.fullmatch(length.strip()) if isinstance(length, str) else None
        if found is None:
            if isinstance(length, float) and 0 < length < 1:
                raise ArgumentError(f"Write a fraction of the run as '{length * 100:g}%'.")
            return length
        needed = "total_steps" if found[2] == "%" else "steps_per_epoch"
        unit = getattr(self, needed)
        if unit is None:
            raise ArgumentError(f"{length!r} needs {needed}. Pass {needed}= when loading.")
        return math.ceil(Fraction(found[1]) * unit / (100 if found[2] == "%" else 1))


@dataclass(frozen=True)
class ScheduleSpec:
    """A schedule by name, with a value for every option."""

    name: str
    options: Frozen[Any]

    @cached_property
    def schedule(self) -> Schedule:
        found: Schedule = registry.find("schedules", self.name, Schedule)
        return found

    @cached_property
    def _plain_options(self) -> dict[str, Any]:
        return dict(self.options)

    @cached_property
    def is_built_in(self) -> bool:
        """Whether it and any phases are this package's own, and so depend on `t` and `o` alone."""
        if self.name == FUNCTION or not self.schedule.value.__module__.startswith(
            f"{__package__}."
        ):
            return False
        return all(phase.schedule.is_built_in for phase in self.phases)

    @property
    def phases(self) -> tuple["Phase", ...]:
        return self.options["phases"] if self.name == "sequence" else ()

    def __reduce__(self) -> tuple[Any, ...]:
        return ScheduleSpec, (self.name, self.options)

    def values(self, state: Mapping[str, Array] | None = None) -> SimpleNamespace:
        """The `o` that the schedule's functions get."""
        return SimpleNamespace(**self._plain_options, **(state or self.schedule.state))

    def step_at(self, xp: Namespace, t: Array) -> Array:
        """What the schedule's own clock shows at update `t`."""
        o = self._plain_options
        steps = whole_periods(xp, t, o["step_length"]) if o["step_length"] > 1 else t
        return steps * o["stride"] + o["offset"]

    def at(
        self, xp: Namespace, t: Array, base: Array, state: Mapping[str, Array] | None = None
    ) -> Array:
        """The value at 0-based update `t`."""
        try:
            if not isinstance(value := self.curve(xp, t, base, state), complex):
                return value
        except NEEDS_IEEE:
            pass
        state = {key: ieee(x) for key, x in (state or self.schedule.state).items()}
        return plain(self.curve(xp.working_in(ieee_floats=True), ieee(t), ieee(base), state))

    def curve(
        self, xp: Namespace, t: Array, base: Array, state: Mapping[str, Array] | None
    ) -> Array:
        """As `at`, but Python's numbers may raise where arrays give infinity or NaN."""
        o, t = self.values(state), self.step_at(xp, t)
        if o.offset < 0:
            return xp.where(t < 0, base, self.schedule.value(xp, xp.maximum(t, 0.0), base, o))
        return self.schedule.value(xp, t, base, o)

    def to_dict(self) -> dict[str, Any]:
        def written_as(value: Any) -> Any:
            if isinstance(value, tuple):
                return [written_as(part) for part in value]
            return value.to_dict() if isinstance(value, Phase) else value

        # Nearly every schedule has these options, and few recipes use them.
        unset = [(key, option.default) for key, option in (CLOCK | RAMP).items()]
        written = {k: written_as(v) for k, v in self.options.items() if (k, v) not in unset}
        return {"name": self.name} | written


@dataclass(frozen=True)
class Phase:
    """One schedule of a sequence."""

    schedule: ScheduleSpec
    steps: int | None
    start_value: float | None

    def to_dict(self) -> dict[str, Any]:
        own = {"steps": self.steps, "start_value": self.start_value}
        return self.schedule.to_dict() | {k: v for k, v in own.items() if v is not None}


def parse_schedule(section: Any, run: RunLength, span: int | None = None) -> ScheduleSpec:
    """Check a schedule section. Its `total_steps` defaults to `span`, else to the run's."""
    head, given = split_keys({"name": section} if isinstance(section, str) else section, "name")
    with at("name"):
        if "name" not in head:
            raise ArgumentError(f"Name the schedule: {', '.join(registry.names('schedules'))}.")
        if head["name"] == FUNCTION and not registry.claims("schedules", FUNCTION):
            raise ArgumentError(
                "This schedule was a Python function, which plain data cannot hold. Remove it, "
                "and give the function to build again."
            )
        options = registry.find("schedules", head["name"], Schedule).options
    canonical = spellings(options)
    names = {key: canonical.get(spelled(key), "") for key in given}
    for key in [key for key in given if names[key] == "step_length"]:
        with at(str(key)):
            given[key] = options["step_length"].check(run.updates(given[key]))
        run, span = run.in_steps_of(given[key]), span and math.ceil(span / given[key])
    total = span or run.total_steps
    for key in [key for key in given if names[key] == "total_steps"]:
        with at(str(key)):
            total = options["total_steps"].check(run.updates(given[key]))
    # Where the caller gave no length for the run, the schedule's own stands for it.
    run = replace(run, total_steps=run.total_steps or total)
    resolved = {}
    for key, value in given.items():
        with at(str(key)):
            resolved[key] = _resolve(options.get(names[key]), value, run, total)
    values = check_given(options, resolved)
    if "total_steps" in options and "total_steps" not in values:
        if total is None:
            raise ArgumentError(
                "This schedule needs total_steps. Set it here, or pass total_steps= when loading."
            )
        values["total_steps"] = total
    values = with_defaults(options, values)
    _check_fit(values)
    return ScheduleSpec(head["name"].strip().lower(), Frozen(values))


def _resolve(option: Option | None, value: Any, run: RunLength, total: int | None) -> Any:
    if isinstance(option, Phases):
        return _parse_phases(value, run, total)
    if isinstance(option, Lengths) and isinstance(value, list | tuple):
        return [run.updates(length) for length in value]
    return run.updates(value) if isinstance(option, Length | Lengths) else value


def _check_fit(values: Mapping[str, Any]) -> None:
    parts = [name for name in ("warmup_steps", "decay_steps") if values.get(name)]
    needed = sum(values[name] for name in parts)
    if needed > (values.get("total_steps") or math.inf):
        raise ArgumentError(
            f"{' + '.join(parts)} is {needed}, more than total_steps, {values['total_steps']}."
        )


def _parse_phases(sections: Any, run: RunLength, left: int | None) -> tuple[Phase, ...]:
    if not isinstance(sections, list | tuple) or not 0 < len(sections) <= MAX_PHASES:
        raise ArgumentError(f"Expected a list of 1 to {MAX_PHASES} phases, got {shown(sections)}.")
    phases = []
    for index, section in enumerate(sections):
        with at(index):
            own, rest = split_keys(section, "steps", "start_value")
            with at("steps"):
                steps = Length(None, low=1).check(run.updates(own.get("steps")))
                if steps is None and index < len(sections) - 1:
                    raise ArgumentError("Every phase but the last needs its length, in 'steps'.")
            with at("start_value"):
                start_value = Number(None).check(own.get("start_value"))
            spec = parse_schedule(rest, run, steps or (left and max(left, 1)))
            if spec.schedule.state:
                raise ArgumentError(f"{spec.name!r} follows a metric, so it cannot be a phase.")
        phases.append(Phase(spec, steps, start_value))
        left = left and (left - (steps or 0) or 1)
    return tuple(phases)
