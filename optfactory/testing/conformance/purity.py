"""Call a rule once on read-only arrays, and examine what it returns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from optfactory.backends.numpy.arrays import ARRAYS
from optfactory.core.bound_rule import bind_rule
from optfactory.core.contract import outline
from optfactory.errors import at, shown
from optfactory.options import REQUIRED, spelled
from optfactory.recipe.loading import load_recipe
from optfactory.rules import Rule, Update
from optfactory.testing.conformance.trials import ConformanceError, Spec

_SHAPE = (4, 3)


def expect_sound_options(rule: Rule) -> None:
    """A recipe is saved with its defaults written out, so those must load."""
    for name, option in rule.options.items():
        with at(name):
            if isinstance(option.aliases, str):
                raise ConformanceError("aliases is a tuple of names, not one name.")
            for word in (*option.aliases, *getattr(option, "choices", ())):
                if word != spelled(word):
                    raise ConformanceError(f"Declare {word!r} as {spelled(word)!r}.")
            if option.default is not REQUIRED:
                option.check(option.default)


def expect_purity(spec: Spec) -> None:
    """The formula must leave its inputs alone, and return arrays of the declared shapes."""
    recipe = load_recipe(spec, allow_imports=True)
    bound, options = bind_rule(recipe, recipe.optimizer), recipe.optimizer.options
    rule = bound.rule
    expect_sound_options(rule)

    def update(*arguments: Any) -> Update:
        result: Any = rule.update(*arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise ConformanceError(f"Return (increment, {{slot: value}}), not {shown(result)}.")
        return result

    bound = replace(bound, rule=replace(rule, update=update))
    outline(bound)
    state: dict[str, Any] = {}
    for name, slot in (bound.slots("float64") | bound.shared).items():
        first = bound.initial_value(slot, options)
        if (shape := slot.shape(_SHAPE)) is not None:
            state[name] = first if slot.scalar else np.broadcast_to(float(first), shape)
    grad, param = np.broadcast_to(np.random.default_rng(0).normal(size=_SHAPE), (2, *_SHAPE))
    numbers = {name: options[name] for name in bound.numbers}
    xp = ARRAYS.xp.with_functions(total=np.sum)
    increment, changed = bound.apply(xp, "float64", grad, param, state, numbers)
    if np.shape(increment) != _SHAPE:
        raise ConformanceError(f"A {_SHAPE} weight got an increment of {np.shape(increment)}.")
    for name, value in changed.items():
        declared = np.shape(state.get(name, 0.0))
        if np.shape(value) not in ((), declared):
            raise ConformanceError(
                f"The slot {name!r} has shape {declared} for a {_SHAPE} weight, "
                f"and was given a value of shape {np.shape(value)}."
            )
