"""Reduce a value when a reported metric stops improving."""

import math

from optfactory.options import Choice, Count, Number, Switch
from optfactory.recipe.schedules.declaration import FLOOR, WARMUP, Length, Schedule, with_warmup
from optfactory.rules.namespace import Array, Namespace, Values


@with_warmup
def _value(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    return xp.maximum(base * o.scale, xp.minimum(o.min_lr, base))


def _report(xp: Namespace, metric: Array, o: Values) -> dict[str, Array]:
    sign = 1.0 if o.mode == "min" else -1.0
    loss = sign * metric
    to_beat = (
        o.best * (1 - sign * o.threshold) if o.threshold_mode == "rel" else o.best - o.threshold
    )
    improved = loss <= to_beat if o.ties_improve else loss < to_beat
    waited = xp.where(improved | (o.resting > 0), 0.0, o.waited + 1)
    reduce = waited > o.patience
    state = {
        "best": xp.where(improved, loss, o.best),
        "waited": xp.where(reduce, 0.0, waited),
        "resting": xp.where(reduce, float(o.cooldown), xp.maximum(o.resting - 1, 0.0)),
        "scale": xp.where(reduce & (o.t >= o.hold_steps), o.scale * o.factor, o.scale),
    }
    return {key: xp.where(o.t < o.ignore_steps, getattr(o, key), new) for key, new in state.items()}


plateau = Schedule(
    summary="Drops by factor when the metric given to report_metric stops improving.",
    value=_value,
    report=_report,
    state={"best": math.inf, "waited": 0.0, "resting": 0.0, "scale": 1.0},
    options={
        **WARMUP,
        "mode": Choice("min", "Whether the metric should fall or rise.", choices=("min", "max")),
        "factor": Number(0.1, "Factor on each drop.", high=1, above=True, below=True),
        "patience": Count(10, "Reports without improvement that pass before a drop."),
        "threshold": Number(1e-4, "The least change that counts.", high=1, below=True),
        "threshold_mode": Choice("rel", "Relative or absolute threshold.", choices=("rel", "abs")),
        "ties_improve": Switch(False, "Reaching the threshold exactly counts as improving."),
        "cooldown": Count(0, "Reports to ignore after a drop."),
        "ignore_steps": Length(0, "Reports before this many updates are ignored."),
        "hold_steps": Length(0, "Reports before this many updates count, but drop nothing."),
        "min_lr": FLOOR,
    },
)
