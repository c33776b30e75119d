"""The arithmetic of one update, apart from the rule: written once, and traceable.

One update is: accumulate, check finiteness, clip, evaluate schedules, apply the rule. The
functions here decide each of those from `progress`, a flat mapping of counters. Eager backends
branch on the answers; traced ones select with them.
"""

import math
from collections.abc import Mapping
from typing import TypeAlias, cast

from optfactory.errors import ArgumentError
from optfactory.options import Number
from optfactory.recipe.model import Clip, Recipe
from optfactory.recipe.schedules.ranges import check_schedule
from optfactory.rules.namespace import Array, Namespace

Progress: TypeAlias = Mapping[str, Array]


def initial_progress(recipe: Recipe) -> dict[str, float]:
    """Applied `updates`, the open window's `micro_batches`, `skips` in a row, schedule state.

    Every run starts here, so this is where a schedule that leaves its option's range is refused.
    """
    for name, spec in recipe.schedules.items():
        check_schedule(name, option_of(recipe, name), spec, recipe.optimizer.options[name])
    kept = {
        f"{name}_{key}": value
        for name, spec in recipe.schedules.items()
        for key, value in spec.schedule.state.items()
    }
    return {"updates": 0, "micro_batches": 0, "skips": 0, **kept}


def option_of(recipe: Recipe, name: str) -> Number:
    """The declaration of one of the main optimizer's numbers."""
    return cast(Number, recipe.optimizer.rule.options[name])


def checks_gradients(recipe: Recipe) -> bool:
    """Whether an update must read all gradients before it changes anything."""
    return recipe.nonfinite != "allow" or (recipe.clip is not None and recipe.clip.kind != "value")


def accumulated(xp: Namespace, total: Array, grad: Array, first: Array) -> Array:
    """The window's sum. The first gradient overwrites it, so it never needs clearing."""
    return xp.where(first, grad, total + grad)


def window_is_full(recipe: Recipe, micro_batches: Array) -> Array:
    """Whether this many micro-batches make an update."""
    return micro_batches >= recipe.accumulate


def norm_order(recipe: Recipe) -> float:
    """The `p` of the gradient norm."""
    return recipe.clip.p if recipe.clip else 2.0


def norm_from_powers(powers: Array, p: float) -> Array:
    """The norm, from the sum of `|g|**p`, or from the largest `|g|` when `p` is infinite."""
    return powers if math.isinf(p) else powers ** (1 / p)


def clip_scale(xp: Namespace, clip: Clip, norm: Array) -> Array:
    """The factor that brings a norm within the limit."""
    return clip.limit / xp.maximum(norm + clip.eps, clip.limit)


def after_window(xp: Namespace, progress: Progress, applied: Array) -> dict[str, Array]:
    """The counters once a window has been applied or skipped."""
    return {
        **progress,
        "updates": xp.where(applied, progress["updates"] + 1, progress["updates"]),
        "skips": xp.where(applied, progress["skips"] * 0, progress["skips"] + 1),
        "micro_batches": progress["micro_batches"] * 0,
    }


def scheduled(xp: Namespace, recipe: Recipe, progress: Progress) -> dict[str, Array]:
    """The main optimizer's scheduled values for the next update."""
    t, bases = progress["updates"] * 1.0, recipe.optimizer.options
    return {
        name: spec.at(xp, t, bases[name], _schedule_state(recipe, name, progress))
        for name, spec in recipe.schedules.items()
    }


def after_metric(
    xp: Namespace, recipe: Recipe, progress: Progress, metric: Array
) -> dict[str, Array]:
    """The counters once the schedules that follow a metric have seen this value of it."""
    changed = {}
    for name, spec in recipe.schedules.items():
        if spec.schedule.report:
            values = spec.values(_schedule_state(recipe, name, progress))
            values.t = xp.maximum(spec.step_at(xp, progress["updates"] * 1.0), 0.0)
            state = spec.schedule.report(xp, metric, values)
            changed.update({f"{name}_{key}": value for key, value in state.items()})
    if not changed:
        raise ArgumentError("No schedule in this recipe follows a metric, as 'plateau' does.")
    return {**progress, **changed}


def _schedule_state(recipe: Recipe, name: str, progress: Progress) -> dict[str, Array]:
    return {key: progress[f"{name}_{key}"] for key in recipe.schedules[name].schedule.state}
