"""Optax's own kinds of argument, in a recipe's terms: schedule functions, injected numbers, masks.

Uses private interfaces: the name of the module that holds `optax.inject_hyperparams`.
"""

import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from optfactory.errors import ArgumentError, at
from optfactory.recipe.model import Recipe
from optfactory.recipe.schedules.function import with_function

MASKS = ("mask", "weight_decay_mask")


def translates(name: str, value: Any) -> bool:
    """Whether an argument is one that `translated` takes. A dtype is callable too."""
    is_function = callable(value) and not isinstance(value, type)
    return name in MASKS or is_function or _is_injected(value)


def _is_injected(value: Any) -> bool:
    """Whether a number comes anew with each `build`, so that the state's copy must give way."""
    if not isinstance(value, jax.Array):
        return False
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return isinstance(value, jax.core.Tracer) or "optax.schedules._inject" in modules


def translated(recipe: Recipe, arguments: Mapping[str, Any]) -> tuple[Recipe, Any]:
    """The recipe with these arguments' schedules, and the mask of its weight decay or None."""
    masks = {name: arguments[name] for name in MASKS if arguments.get(name) is not None}
    if len(masks) > 1:
        raise ArgumentError("'mask' and 'weight_decay_mask' are the same. Keep one.")
    if masks and "weight_decay" not in recipe.optimizer.options:
        with at(*masks):
            raise ArgumentError(f"{recipe.optimizer.name!r} has no weight decay to mask.")
    for name, value in arguments.items():
        if name not in MASKS:
            function = partial(_scheduled, name, value)
            recipe = with_function(recipe, name, function, sampled=callable(value))
            if not (callable(value) or isinstance(value, jax.core.Tracer)):
                recipe.optimizer.normalise({name: value})  # bfloat16 rounds a beta up to 1.
    return recipe, next(iter(masks.values()), None)


def _scheduled(name: str, schedule: Callable[[Any], Any] | jax.Array, count: Any) -> Any:
    try:
        return schedule(jnp.asarray(count, jnp.int32)) if callable(schedule) else schedule
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        with at(name):
            raise ArgumentError(
                "The update is compiled, so this function gets a traced count. Choose with "
                "jnp.where, and compute with jax.numpy."
            ) from error
