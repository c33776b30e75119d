"""A schedule does not know the range of the option that it drives, so these hold it to that."""

import math

from optfactory.errors import ArgumentError, at
from optfactory.options import Number
from optfactory.recipe.schedules.spec import FUNCTION, ScheduleSpec
from optfactory.rules.namespace import NUMBERS, Array

SAMPLES = 32


def in_range(option: Number, value: Array, base: float = 0.0) -> Array:
    """Whether the option takes this value. A schedule from `base` may round past a closed end."""
    slack = 1e-6 * abs(base)
    open_below = option.above or (math.isinf(option.low) and not option.infinite)
    valid = value > option.low if open_below else value >= option.low - slack
    if option.below or (math.isinf(option.high) and not option.infinite):
        return valid & (value < option.high)
    return valid & (value <= option.high + slack)


def check_range(option: Number, value: float, base: float = 0.0, when: str = "") -> None:
    """Refuse a value that is not `in_range`."""
    if not in_range(option, value, base):
        raise ArgumentError(f"Expected {option.expected()}, got {value:g}{when}.")


def may_leave_range(option: Number, spec: ScheduleSpec) -> bool:
    """Built-in schedules keep a value finite and not negative, which is all that a rate needs."""
    bounded = option.low != 0 or option.above or math.isfinite(option.high)
    return bounded or not spec.is_built_in


def check_schedule(name: str, option: Number, spec: ScheduleSpec, base: float) -> None:
    """Refuse a schedule that is seen to leave the range within its stated length."""
    # A function states no length, and may have values only inside a traced update.
    if spec.name != FUNCTION and may_leave_range(option, spec):
        last = _length(spec)  # A checkpoint of the finished run holds this update's value.
        with at("schedules", name):
            for t in sorted({last * index // SAMPLES for index in range(SAMPLES + 1)}):
                check_range(option, spec.at(NUMBERS, t, base), base, f" at update {t}")


def _length(spec: ScheduleSpec) -> int:
    """In updates. With no stated length, none is sure to be taken."""
    o = spec.options
    steps = o.get("total_steps") or sum(p.steps or _length(p.schedule) for p in spec.phases)
    return int(max((steps - o["offset"]) // o["stride"] * o["step_length"], 0)) if steps else 0
