"""Schedules that rise and fall again in every cycle."""

import math
from functools import lru_cache

from optfactory.options import REQUIRED, Number
from optfactory.recipe.schedules.declaration import MIN_LR, Length, Schedule, whole_periods
from optfactory.rules.namespace import Array, Namespace, Values

_LONGEST_RUN = 2**31


def _cyclic(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    down = o.down_steps or o.up_steps
    cycle = whole_periods(xp, t, o.up_steps + down)
    into = t - cycle * (o.up_steps + down)
    height = xp.minimum(into / o.up_steps, 1 - (into - o.up_steps) / down)
    shrunk = xp.exp(cycle * math.log(o.cycle_decay) + t * math.log(o.gamma))
    return base + (o.peak - base) * height * shrunk


cyclic = Schedule(
    summary="Straight lines from the base value to peak and back, over and over.",
    value=_cyclic,
    options={
        "peak": Number(REQUIRED, "The value at the turn. It may be below the base value."),
        "up_steps": Length(REQUIRED, "Updates on the way to the peak.", low=1),
        "down_steps": Length(None, "Updates on the way back, if not up_steps.", low=1),
        "cycle_decay": Number(1.0, "Factor on the swing, per cycle.", high=1, above=True),
        "gamma": Number(1.0, "Factor on the swing, per update.", high=1, above=True),
    },
)


@lru_cache(maxsize=32)
def _growing_cycles(warmup: int, fall: int, growth: float) -> list[tuple[int, int]]:
    """The start and fall of each cycle that is longer than the one before it.

    Each fall is rounded down before the next grows from it, so there is no closed form.
    """
    cycles, start = [(0, fall)], 0
    while fall * growth >= fall + 1 and start + warmup + fall < _LONGEST_RUN:
        start, fall = start + warmup + fall, int(min(fall * growth, 2**53))
        cycles.append((start, fall))
    return cycles


def _cosine_warmup_restarts(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    first, *later = _growing_cycles(o.warmup_steps, o.decay_steps, o.cycle_growth)
    cycle, start, fall = 0.0, 0.0, float(first[1])
    for number, (own_start, own_fall) in enumerate(later, 1):
        reached = t >= float(own_start)
        cycle = xp.where(reached, float(number), cycle)
        start = xp.where(reached, float(own_start), start)
        fall = xp.where(reached, float(own_fall), fall)
    repeats = whole_periods(xp, t - start, o.warmup_steps + fall)
    into = t - start - repeats * (o.warmup_steps + fall)
    falling = (1 + xp.cos(math.pi * (into - o.warmup_steps) / fall)) / 2
    height = xp.where(into < o.warmup_steps, into / max(o.warmup_steps, 1), falling)
    return o.min_lr + (base * o.cycle_decay ** (cycle + repeats) - o.min_lr) * height


cosine_warmup_restarts = Schedule(
    summary="Cycles of a straight rise from min_lr and a cosine fall back to it.",
    value=_cosine_warmup_restarts,
    options={
        "warmup_steps": Length(0, "Updates of the rise in every cycle.", aliases=("warmup",)),
        "decay_steps": Length(REQUIRED, "Updates of the first fall.", low=1),
        "cycle_growth": Number(1.0, "Factor on each next fall, which is rounded down.", low=1),
        "cycle_decay": Number(1.0, "Factor on each next peak.", high=1, above=True),
        "min_lr": MIN_LR,
    },
)
