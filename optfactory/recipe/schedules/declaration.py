"""The schedule declaration, and the pieces that schedules share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ClassVar, TypeAlias

from optfactory.options import REQUIRED, Choice, Count, Number, Option
from optfactory.rules.namespace import Array, Namespace, Values

Curve: TypeAlias = Callable[[Namespace, Array, Array, Values], Array]


@dataclass(frozen=True, kw_only=True)
class Length(Count):
    """A number of updates. A recipe may also write `2 epochs` or `10%`; loading converts them."""

    def schema(self) -> dict[str, Any]:
        return {"anyOf": [super().schema(), {"type": "string", "pattern": "(%|[Ee]pochs?)$"}]}


@dataclass(frozen=True, kw_only=True)
class Lengths(Option):
    """A list of `Length`s."""

    def check(self, value: Any) -> Any:
        listed = value if isinstance(value, list | tuple) else [value]
        return tuple(Length(0).check(length) for length in listed)

    def schema(self) -> dict[str, Any]:
        return {"type": "array", "items": Length(0).schema()}


@dataclass(frozen=True, kw_only=True)
class Phases(Option):
    """A list of schedules, each with its length in `steps`."""

    def schema(self) -> dict[str, Any]:
        return {"type": "array", "minItems": 1, "items": {"type": "object", "required": ["name"]}}


@dataclass(frozen=True, eq=False, kw_only=True)
class Schedule:
    """A hyperparameter's value over time.

    `value(xp, t, base, o)` is the value at 0-based update `t`, given the recipe's value `base`
    and the options `o`. `t` may be traced, so choose with `xp.where`. An option named
    `total_steps` defaults to the length of the run. Every schedule also gets the options in
    `CLOCK`, which are applied to `t` before `value` sees it.

    A schedule that follows a metric declares the numbers that it keeps, in `state`; they appear
    in `o` too. `report(xp, metric, o)` returns their new values. There, `o.t` is the next `t`.
    """

    plugin_kind: ClassVar[str] = "schedules"

    value: Curve
    options: Mapping[str, Option]
    summary: str = ""
    state: Mapping[str, float] = field(default_factory=dict)
    report: Callable[[Namespace, Array, Values], dict[str, Array]] | None = None
    interface: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", {**self.options, **CLOCK})


CLOCK: dict[str, Option] = {
    "step_length": Length(1, "Updates per step of the schedule: its lengths count these.", low=1),
    "stride": Count(1, "Steps of the schedule per update.", low=1),
    "offset": Count(0, "The step at update 0. Below step 0 the base value holds.", low=-(2**53)),
}
RAMP: dict[str, Option] = {
    "warmup_from": Number(None, "Warm up from this value at update 0, to base at warmup_steps."),
    "warmup_shape": Choice(
        None, "Shape of a warm-up from warmup_from, or 0.", choices=("linear", "log", "cosine")
    ),
}
WARMUP_STEPS = Length(0, "Updates of linear warm-up.", aliases=("warmup",))
WARMUP: dict[str, Option] = {"warmup_steps": WARMUP_STEPS, **RAMP}
TOTAL_STEPS = Length(REQUIRED, "The update at which the schedule ends.", low=1)
MIN_LR = Number(0.0, "The value at the end.", aliases=("final_value", "final_lr", "eta_min"))
FLOOR = Number(0.0, "The value never falls below this.")


def with_warmup(value: Curve) -> Curve:
    """Multiply a curve by `(t + 1) / warmup_steps` until that reaches 1.

    Given an option of `RAMP`, run from `warmup_from` to the base value instead.
    """

    @wraps(value)
    def warmed(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
        start, shape = getattr(o, "warmup_from", None), getattr(o, "warmup_shape", None)
        if o.warmup_steps and (start is not None or shape):
            risen = _risen(xp, shape, t, o.warmup_steps)
            rising = (start or 0.0) * (1 - risen) + base * risen
            return xp.where(t < o.warmup_steps, rising, value(xp, t, base, o))
        ramp = xp.minimum((t + 1) / o.warmup_steps, 1.0) if o.warmup_steps else 1.0
        return value(xp, t, base, o) * ramp

    return warmed


def _risen(xp: Namespace, shape: str | None, t: Array, steps: int) -> Array:
    if shape == "log":
        return xp.log(t + 1) / math.log(max(steps, 2))
    return (1 - xp.cos(math.pi * t / steps)) / 2 if shape == "cosine" else t / steps


def whole_periods(xp: Namespace, t: Array, period: float) -> Array:
    """`t // period`. The half step keeps rounding away from the boundary."""
    return xp.floor((t + 0.5) / period)


def fraction_done(xp: Namespace, t: Array, start: float, end: float) -> Array:
    """0 until update `start`, then linear, and 1 from update `end` on."""
    if end <= start:
        return xp.where(t >= end, 1.0, 0.0)
    return xp.clip((t - start) / (end - start), 0.0, 1.0)
