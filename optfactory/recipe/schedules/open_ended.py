"""Schedules that need no total length."""

from optfactory.options import REQUIRED, Count, Number
from optfactory.recipe.schedules.declaration import (
    FLOOR,
    RAMP,
    WARMUP,
    Length,
    Lengths,
    Schedule,
    whole_periods,
    with_warmup,
)
from optfactory.rules.namespace import Array, Namespace, Values


def _gamma(default: float) -> Number:
    return Number(default, "The factor.", high=1, above=True, aliases=("decay_rate",))


@with_warmup
def _constant(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    return base


constant = Schedule(summary="The base value, after any warm-up.", value=_constant, options=WARMUP)


@with_warmup
def _exponential(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    periods = xp.maximum(t - o.warmup_steps, 0.0) / o.decay_steps
    return xp.maximum(base * xp.exp(periods * xp.log(o.gamma)), o.min_lr)


exponential = Schedule(
    summary="Falls smoothly, by gamma every decay_steps after the warm-up.",
    value=_exponential,
    options={
        **WARMUP,
        "gamma": _gamma(REQUIRED),
        "decay_steps": Length(1, "Updates per factor of gamma.", low=1),
        "min_lr": FLOOR,
    },
)


@with_warmup
def _step(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    drops = whole_periods(xp, xp.maximum(t - o.warmup_steps, 0.0), o.step_size)
    return xp.maximum(base * xp.exp(drops * xp.log(o.gamma)), o.min_lr)


step = Schedule(
    summary="Drops by gamma every step_size updates after the warm-up.",
    value=_step,
    options={
        **WARMUP,
        "step_size": Length(REQUIRED, "Updates between drops.", low=1),
        "gamma": _gamma(0.1),
        "min_lr": FLOOR,
    },
)


@with_warmup
def _multi_step(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    for milestone in o.milestones:
        base = base * xp.where(t >= milestone, o.gamma, 1.0)
    return base


multi_step = Schedule(
    summary="Drops by gamma at each milestone, counted from update 0.",
    value=_multi_step,
    options={
        **WARMUP,
        "milestones": Lengths(REQUIRED, "The updates at which the value drops."),
        "gamma": _gamma(0.1),
    },
)


@with_warmup
def _inverse_sqrt(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    timescale = o.timescale or o.warmup_steps
    return base / xp.sqrt(1 + xp.maximum(t + 1 - o.warmup_steps, 0.0) / timescale)


inverse_sqrt = Schedule(
    summary="Peaks at the base value, then falls as sqrt(warmup_steps / (t + 1)).",
    value=_inverse_sqrt,
    options={
        "warmup_steps": Length(REQUIRED, "Updates of linear warm-up.", low=1, aliases=("warmup",)),
        **RAMP,
        "timescale": Length(None, "Updates to fall by sqrt(2), if not warmup_steps.", low=1),
    },
)


@with_warmup
def _inverse_time(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    return base / (1 + o.rate * xp.maximum(t - o.warmup_steps, 0.0) / o.decay_steps)


inverse_time = Schedule(
    summary="Falls as 1 / (1 + rate * t / decay_steps) after the warm-up.",
    value=_inverse_time,
    options={
        **WARMUP,
        "rate": Number(1.0, "Added to the divisor every decay_steps."),
        "decay_steps": Length(1, "Updates per addition of rate.", low=1),
    },
)


def _noam(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    return base * o.model_size**-0.5 * xp.minimum((t + 1) ** -0.5, (t + 1) * o.warmup_steps**-1.5)


noam = Schedule(
    summary="The Transformer's schedule. The base value is a factor, not the peak.",
    value=_noam,
    options={
        "warmup_steps": inverse_sqrt.options["warmup_steps"],
        "model_size": Count(REQUIRED, "The model's width.", low=1, aliases=("d_model",)),
    },
)
