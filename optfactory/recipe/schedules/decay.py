"""Schedules that run from the base value to a final one over a stated length."""

import math

from optfactory.options import REQUIRED, Choice, Number, Switch
from optfactory.recipe.schedules.declaration import (
    MIN_LR,
    TOTAL_STEPS,
    WARMUP,
    Length,
    Schedule,
    fraction_done,
    whole_periods,
    with_warmup,
)
from optfactory.rules.namespace import Array, Namespace, Values

_SPAN = {**WARMUP, "total_steps": TOTAL_STEPS, "min_lr": MIN_LR}


def _between(start: Array, end: Array, remaining: Array) -> Array:
    return start * remaining + end * (1 - remaining)


def _remaining(xp: Namespace, shape: str, done: Array) -> Array:
    if shape == "cosine":
        return (1 + xp.cos(math.pi * done)) / 2
    return 1 - (xp.sqrt(done) if shape == "sqrt" else done)


@with_warmup
def _linear(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    return _between(base, o.min_lr, 1 - fraction_done(xp, t, o.warmup_steps, o.total_steps))


linear = Schedule(summary="A straight line to min_lr.", value=_linear, options=_SPAN)


@with_warmup
def _polynomial(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    done = fraction_done(xp, t, o.warmup_steps, o.total_steps)
    return _between(base, o.min_lr, (1 - done) ** o.power)


polynomial = Schedule(
    summary="Falls to min_lr as (1 - done)^power.",
    value=_polynomial,
    options={**_SPAN, "power": Number(1.0, "The exponent.", above=True)},
)


@with_warmup
def _cosine(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    done = fraction_done(xp, t, o.warmup_steps, o.total_steps)
    if o.cycles is not None:
        since = xp.maximum(t - o.warmup_steps, 0.0)
        done = 2 * o.cycles * since / max(o.total_steps - o.warmup_steps, 1)
    return _between(base, o.min_lr, _remaining(xp, "cosine", done))


cosine = Schedule(
    summary="Half a cosine wave to min_lr.",
    value=_cosine,
    options={
        **_SPAN,
        "cycles": Number(None, "Whole waves by total_steps. If set, the wave goes on after it."),
    },
)


@with_warmup
def _tanh(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    done = fraction_done(xp, t, o.warmup_steps, o.total_steps)
    remaining = (1 - xp.tanh(_between(o.lower, o.upper, 1 - done))) / 2
    return _between(base, o.min_lr, xp.where(t < o.total_steps, remaining, 0.0))


tanh = Schedule(
    summary="Falls to min_lr as (1 - tanh(x)) / 2, while x runs from lower to upper.",
    value=_tanh,
    options={
        **_SPAN,
        "lower": Number(-7.0, "Where x starts.", low=-math.inf),
        "upper": Number(3.0, "Where x ends.", low=-math.inf),
    },
)


def _cycle_position(
    xp: Namespace, t: Array, first: int, growth: float
) -> tuple[Array, Array, Array]:
    """The number, start and length of the cycle that holds `t`, as cycles grow by a factor."""
    if growth == 1:
        cycle = whole_periods(xp, t, first)
        return cycle, cycle * first, first

    def start(cycle: Array) -> Array:
        return first * (growth**cycle - 1) / (growth - 1)

    # The logarithm can round to the wrong side of a boundary, so test the nearest one directly.
    nearest = xp.floor(xp.log(t / first * (growth - 1) + 1) / math.log(growth) + 0.5)
    slack = xp.minimum(1e-5 * t, 0.5)  # For float32's error in a boundary that is a whole number.
    cycle = xp.where(t + slack >= start(nearest), nearest, nearest - 1)
    return cycle, start(cycle), first * growth**cycle


@with_warmup
def _cosine_restarts(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    since = xp.maximum(t - o.warmup_steps, 0.0)
    cycle, start, length = _cycle_position(xp, since, o.cycle_steps, o.cycle_growth)
    remaining = _remaining(xp, "cosine", (since - start) / length)
    floor = o.min_lr if o.decay_above_min else 0.0
    return _between(floor + (base - floor) * o.cycle_decay**cycle, o.min_lr, remaining)


cosine_restarts = Schedule(
    summary="Cosine cycles, each starting again from its peak.",
    value=_cosine_restarts,
    options={
        **WARMUP,
        "cycle_steps": Length(REQUIRED, "Length of the first cycle.", low=1, aliases=("t_0",)),
        "cycle_growth": Number(1.0, "Factor on each next length.", low=1, aliases=("t_mult",)),
        "cycle_decay": Number(1.0, "Factor on each next peak.", high=1, above=True),
        "decay_above_min": Switch(False, "cycle_decay shrinks only the part above min_lr."),
        "min_lr": MIN_LR,
    },
)


@with_warmup
def _warmup_stable_decay(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    done = fraction_done(xp, t, o.total_steps - o.decay_steps, o.total_steps)
    return _between(base, o.min_lr, _remaining(xp, o.shape, done))


warmup_stable_decay = Schedule(
    summary="Warms up, holds, then decays over the last decay_steps.",
    value=_warmup_stable_decay,
    options={
        **_SPAN,
        "decay_steps": Length(REQUIRED, "Length of the final decay."),
        "shape": Choice("linear", "Shape of the decay.", choices=("linear", "cosine", "sqrt")),
    },
)


def _one_cycle(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    start = base / o.div_factor
    peak_at = o.pct_start * o.total_steps - 1
    rising = _remaining(xp, o.shape, fraction_done(xp, t, 0, peak_at))
    falling = _remaining(xp, o.shape, fraction_done(xp, t, peak_at, o.total_steps - 1))
    return xp.where(
        t <= peak_at,
        _between(start, base, rising),
        _between(base, start / o.final_div_factor, falling),
    )


one_cycle = Schedule(
    summary="Rises to the base value, then falls far below where it began.",
    value=_one_cycle,
    options={
        "total_steps": TOTAL_STEPS,
        "pct_start": Number(0.3, "Share of the run spent rising.", high=1),
        "div_factor": Number(25.0, "The first value is base / div_factor.", above=True),
        "final_div_factor": Number(1e4, "The last is the first / final_div_factor.", above=True),
        "shape": Choice("cosine", "Shape of both slopes.", choices=("linear", "cosine")),
    },
)
