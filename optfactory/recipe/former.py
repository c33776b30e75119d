"""How release 0.1.0 read a model's structure, so that a run which it saved goes on unchanged.

It knew no stacks, output layers or transposed PyTorch weights, and gave layers without a number the
full rate. A checkpoint of such a run is laid out by that reading, and resumes under it.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from optfactory.errors import OptFactoryError, OptFactoryWarning
from optfactory.options import Frozen
from optfactory.recipe.groups import Group, assign_groups
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo

Reading = tuple[Sequence[ParameterInfo], Sequence[Group | None]]
"""A model's descriptions, and the group of each."""


def former_reading(
    recipe: Recipe, infos: Sequence[ParameterInfo], groups: Sequence[Group | None]
) -> tuple[list[ParameterInfo], list[Group | None]] | None:
    """The descriptions and groups of 0.1.0, or None if `infos` and `groups` give the same run."""
    old_recipe = former_recipe(recipe, infos)
    if old_recipe.groups == recipe.groups and not any(info.former for info in infos):
        return None
    old_infos = [info.former or info for info in infos]
    try:
        with warnings.catch_warnings(action="ignore", category=OptFactoryWarning):
            old_groups = assign_groups(old_recipe, old_infos)
    except OptFactoryError:  # That release could not have built this run.
        return None
    old = old_infos, old_groups
    return old if differ(recipe, old, (infos, groups)) else None


def differ(recipe: Recipe, former: Reading, current: Reading) -> bool:
    """Whether two readings give other groups, or other layouts to a rule that can tell."""
    return list(former[1]) != list(current[1]) or any(
        group and not recipe.rule_of(group.optimizer).elementwise and _layout(old) != _layout(info)
        for old, info, group in zip(former[0], *current, strict=True)
    )


def former_recipe(recipe: Recipe, infos: Sequence[ParameterInfo]) -> Recipe:
    """The recipe that means, for the `former` descriptions, what this one meant to 0.1.0."""
    shows_layers = all(info.kind is not None for info in infos)
    entries = [
        replace(entry, effects=Frozen({"layers": ("*#*",), **entry.effects}))
        if "layer_decay" in entry.effects
        else entry
        for entry in recipe.groups
        # Without layers, an optional kind selected nothing.
        if shows_layers or not ("kind" in entry.selectors and entry.effects.get("optional"))
    ]
    return replace(recipe, groups=tuple(entries))


def _layout(info: ParameterInfo) -> tuple[object, ...]:
    return info.axes, info.merged, info.stack


def warn_of_former_reading() -> None:
    warnings.warn(
        "This run began with optfactory 0.1.0, which gave some of this model's layers other rates "
        "or rules than a new run gets. It goes on as it began. To change over, use save_state, and "
        "load_state with new_recipe=True.",
        OptFactoryWarning,
        stacklevel=3,
    )
