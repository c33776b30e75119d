"""The warm-up that AdEMAMix gives `beta3`."""

import math

from optfactory.recipe.schedules import Length, Schedule, fraction_done
from optfactory.rules import REQUIRED, Array, Namespace, Number, Values


def value(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    """An average with decay `b` has a half-life proportional to `-1 / log(b)`."""
    done = fraction_done(xp, t + 1, 0, o.warmup_steps)
    first, last = math.log(o.start), xp.log(xp.clip(base, 1e-30, 1 - 2**-24))
    return xp.where(done < 1, xp.exp(1 / ((1 - done) / first + done / last)), base)


half_life = Schedule(
    summary="Moves a beta from start to its value, so that its half-life changes linearly.",
    value=value,
    options={
        "warmup_steps": Length(REQUIRED, "Updates until the beta has its value."),
        "start": Number(0.9, "The beta at the start.", high=1, above=True, below=True),
    },
    interface=1,
)
