"""Put the arguments of Keras's own optimizers into a recipe. The Keras dialect says how."""

import glob
import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import keras
from keras.optimizers import schedules

from optfactory.backends.keras.platform import PLATFORM
from optfactory.errors import ArgumentError, at, shown
from optfactory.options import Frozen, spelled
from optfactory.recipe.entries import parse_entries
from optfactory.recipe.loading import read_source
from optfactory.recipe.model import Recipe
from optfactory.recipe.schedules.function import with_function
from optfactory.recipe.schedules.spec import RunLength

CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")
IN_RECIPE = (*CLIPS, "gradient_accumulation_steps", "use_ema")
WITH_EMA = ("ema_momentum", "ema_overwrite_frequency")
ARGUMENTS = (*IN_RECIPE, *WITH_EMA, "loss_scale_factor", "name")


def translates(name: str, value: Any) -> bool:
    """Whether this is an argument of Keras's, a schedule, or a schedule as Keras serializes it."""
    return name in ARGUMENTS or callable(value) or _is_serialized(value)


def _is_serialized(value: Any) -> bool:
    return isinstance(value, Mapping) and "class_name" in value


def with_arguments(recipe: Recipe, arguments: Mapping[str, Any]) -> Recipe:
    """The recipe, clipping, accumulating and averaging as these arguments of Keras's say."""
    own = _read(arguments)
    for names, key, clashes in (
        (CLIPS, "clip", own.clip and recipe.clip),
        (["gradient_accumulation_steps"], "accumulate", min(own.accumulate, recipe.accumulate) > 1),
        (["use_ema"], "wrap", own.wrap and any(x.name == "ema" for x in recipe.wrap)),
    ):
        if clashes:
            with at(next(filter(arguments.get, names))):
                raise ArgumentError(f"The recipe's {key!r} does this too. Keep one of the two.")
    accumulate = max(own.accumulate, recipe.accumulate)
    if own.wrap and accumulate > own.accumulate:
        own = _read({**arguments, "gradient_accumulation_steps": accumulate})
    wrap = recipe.wrap + own.wrap
    return replace(recipe, clip=own.clip or recipe.clip, accumulate=accumulate, wrap=wrap)


def _read(arguments: Mapping[str, Any]) -> Recipe:
    """What the dialect makes of an SGD with these arguments."""
    config = {"name": "sgd", **arguments}
    try:
        return read_source(config, "keras", RunLength(), (), False)[0]["default"]
    except ArgumentError as error:
        error.path = tuple(key for key in error.path if key in arguments)
        raise


@dataclass(frozen=True)
class ByBatch:
    """Keras's schedules count micro-batches, and an update is the last of its window."""

    schedule: Callable[[Any], Any]
    accumulate: int

    def __call__(self, update: Any) -> Any:
        batch = (keras.ops.convert_to_tensor(update, "int32") + 1) * self.accumulate - 1
        return self.schedule(PLATFORM.as_step(batch))


def _with_schedule(recipe: Recipe, key: str, schedule: Any) -> Recipe:
    """The recipe with a function of the batch count as the schedule of the number `key`."""
    is_rate = recipe.optimizer.rule.spellings.get(spelled(key)) == "lr"
    if is_rate and "lr" not in recipe.schedules and _is_in_dialect(schedule):
        with suppress(ArgumentError):  # What the dialect cannot say runs as a function.
            steps = {"gradient_accumulation_steps": recipe.accumulate}
            own = _read({"learning_rate": schedules.serialize(schedule), **steps})
            optimizer = recipe.optimizer.with_options({"lr": own.optimizer.options["lr"]})
            both = Frozen({**recipe.schedules, **own.schedules})
            return replace(recipe, optimizer=optimizer, schedules=both)
    recipe = with_function_of_batch(recipe, key, schedule)
    return _from_first_rate(recipe) if is_rate else recipe


def _from_first_rate(recipe: Recipe) -> Recipe:
    """A group's own rate moves in proportion to the function, from the function's first value."""
    if 0 < (first := recipe.lr_at(0)) < math.inf:
        return replace(recipe, optimizer=recipe.optimizer.with_options({"lr": first}))
    for index, entry in enumerate(recipe.groups):
        if "lr" in {*entry.options, *entry.stated} - {own.name for own in entry.schedules}:
            with at("groups", index, "lr"):
                raise ArgumentError(
                    f"This rate cannot follow a function that starts at {first:g}. Use lr_scale."
                )
    return recipe


def with_function_of_batch(recipe: Recipe, key: str, schedule: Any) -> Recipe:
    # Like Keras, ask a user's code only for the steps that the run reaches.
    return with_function(recipe, key, ByBatch(schedule, recipe.accumulate), sampled=False)


def _is_in_dialect(schedule: Any) -> bool:
    is_built_in = getattr(schedules, type(schedule).__name__, None) is type(schedule)
    # Where a cycle ends between two steps, `cosine_restarts` rounds, and Keras does not.
    return is_built_in and schedule.get_config().get("t_mul", 1) % 1 == 0


def with_schedules(recipe: Recipe, given: Mapping[str, Any]) -> tuple[Recipe, Any]:
    """The recipe with these schedules. Also a function of no arguments that gives the rate."""
    rate = None
    for key, value in given.items():
        schedule = schedules.deserialize(dict(value)) if _is_serialized(value) else value
        if isinstance(schedule, type):
            with at(key):
                raise ArgumentError(f"Pass an instance of {schedule.__name__}, not the class.")
        if _takes_step(schedule):
            recipe = _with_schedule(recipe, key, schedule)
        elif recipe.optimizer.rule.spellings.get(spelled(key)) == "lr":
            rate = schedule
        else:
            with at(key):
                raise ArgumentError("Only the learning rate can be a function of no arguments.")
    return recipe, rate


def _takes_step(function: Any) -> bool:
    """Keras passes the step to a `LearningRateSchedule`, and nothing to any other callable."""
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return isinstance(function, schedules.LearningRateSchedule)


class DecayExclusions:
    """The arguments of `exclude_from_weight_decay`, which wait for the variables' names."""

    def __init__(self, recipe: Recipe, var_list: Iterable[Any], var_names: Sequence[str]) -> None:
        self._recipe, self._variables = recipe, list(var_list)
        for variable in self._variables:
            if not isinstance(variable, keras.Variable):
                raise ArgumentError(f"var_list takes Keras variables, not {shown(variable)}.")
        try:
            names = [var_names] if isinstance(var_names, str) else var_names
            self._patterns = [re.compile(name) for name in names]
        except (re.error, TypeError) as error:
            raise ArgumentError(f"var_names takes regular expressions: {error}.") from None

    def in_recipe(self, variables: Sequence[Any], names: Sequence[str]) -> Recipe:
        """The recipe, with a last group for those of these variables that are excluded."""
        recipe, listed = self._recipe, set(map(id, self._variables))
        globs = [
            glob.escape(name)
            for variable, name in zip(variables, names, strict=True)
            if id(variable) in listed or any(x.search(variable.name) for x in self._patterns)
        ]
        if not globs or "weight_decay" not in recipe.optimizer.options:
            return recipe
        entry = {"match": globs, "weight_decay": 0.0, "optional": True}
        return replace(
            recipe, groups=recipe.groups + parse_entries([entry], recipe.optimizer, False)
        )
