"""A run's `progress`: one flat mapping of its counters, schedules' state and shared slots."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from optfactory.core.bound_rule import bind_rule
from optfactory.errors import ArgumentError
from optfactory.recipe.model import Recipe
from optfactory.recipe.optimizer import OptimizerSpec
from optfactory.recipe.schedules.ranges import check_schedule
from optfactory.rules.namespace import Array, Namespace

Progress: TypeAlias = Mapping[str, Array]

COUNTERS = ("updates", "micro_batches", "skips")
"""The updates applied, the open window's micro-batches, and the skipped updates in a row."""


def initial_progress(recipe: Recipe, others: Iterable[OptimizerSpec] = ()) -> dict[str, float]:
    """The progress before the first step. `others` are optimizers that the recipe does not name.

    Every run starts here, so this is where a schedule that leaves its option's range is refused.
    """
    progress: dict[str, float] = dict.fromkeys(COUNTERS, 0)
    for name, own in recipe.all_schedules.items():
        check_schedule(name, own.option, own.spec, own.base)
        progress |= {f"{name}_{key}": x for key, x in own.spec.schedule.state.items()}
    for spec in (*recipe.optimizers(), *others):
        if any(slot.shared for slot in recipe.rule_of(spec).state.values()):
            # A group may turn on a slot that the recipe's own values leave off.
            bound = bind_rule(recipe, spec, scheduled={*spec.options, *spec.rule.constants})
            for name, slot in bound.shared.items():
                first = float(bound.initial_value(slot, spec.options))
                progress.setdefault(bound.shared_key(name), first)
    return progress


def scheduled(xp: Namespace, recipe: Recipe, progress: Progress) -> dict[str, Array]:
    """The values of `all_schedules` for the next update."""
    t = progress["updates"] * 1.0
    return {
        name: own.spec.at(xp, t, own.base, schedule_state(recipe, name, progress))
        for name, own in recipe.all_schedules.items()
    }


def after_metric(
    xp: Namespace, recipe: Recipe, progress: Progress, metric: Array
) -> dict[str, Array]:
    """The progress once the schedules that follow a metric have seen this value of it."""
    changed = {}
    for name, (spec, *_) in recipe.all_schedules.items():
        if spec.schedule.report:
            values = spec.values(schedule_state(recipe, name, progress))
            values.t = xp.maximum(spec.step_at(xp, progress["updates"] * 1.0), 0.0)
            state = spec.schedule.report(xp, metric, values)
            changed.update({f"{name}_{key}": value for key, value in state.items()})
    if not changed:
        raise ArgumentError("No schedule in this recipe follows a metric, as 'plateau' does.")
    return {**progress, **changed}


def schedule_state(recipe: Recipe, name: str, progress: Progress) -> dict[str, Array]:
    return {
        key: progress[f"{name}_{key}"] for key in recipe.all_schedules[name].spec.schedule.state
    }
