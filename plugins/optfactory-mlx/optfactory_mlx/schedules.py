"""MLX's schedules, which are functions of the step, as a recipe's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import mlx.core as mx

from optfactory.errors import ArgumentError, at
from optfactory.recipe.model import Recipe
from optfactory.recipe.schedules.function import with_function
from optfactory_mlx.state import evaluate


def translates(name: str, value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def with_schedules(recipe: Recipe, schedules: Mapping[str, Callable[[Any], Any]]) -> Recipe:
    for name, schedule in schedules.items():
        recipe = with_function(recipe, name, partial(_scheduled, name, schedule))
    return recipe


def _scheduled(name: str, schedule: Callable[[Any], Any], count: Any) -> Any:
    step = mx.array(count)
    try:
        return schedule(step)
    except ValueError as error:
        if evaluate(step):
            raise
        with at(name):
            raise ArgumentError(
                "The update is compiled, so this function gets a traced step. Choose with mx.where."
            ) from error
