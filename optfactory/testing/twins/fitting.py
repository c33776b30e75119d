"""Fit a recipe that was written for another model to a twin."""

import math
from dataclasses import replace

from optfactory import registry
from optfactory.backends import Backend
from optfactory.errors import ArgumentError, at
from optfactory.recipe.entries import GroupEntry
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.selection import layer_scales, select
from optfactory.testing.twins.twin import Twin


def fit_recipe(recipe: Recipe, twin: Twin) -> tuple[Recipe, list[int]]:
    """Drop the group entries that select nothing. Also count the values that each one selects."""
    with twin.scope():
        infos = registry.find("backends", twin.backend, Backend).describe(twin.model)
    kinds = {info.kind for info in twin.architecture.parameters()}
    counts = []
    for index, entry in enumerate(recipe.groups):
        with at("groups", index):
            has_kind = kinds.intersection(entry.selectors.get("kind", kinds))
            counts.append(_values_selected(entry, infos) if has_kind else 0)
    used = tuple(entry for entry, count in zip(recipe.groups, counts, strict=True) if count)
    return replace(recipe, groups=used), counts


def remarks_on_groups(counts: dict[str, list[int]]) -> list[str]:
    """Point out the entries that select nothing, or something else on each backend."""
    remarks = []
    for index, selected in enumerate(zip(*counts.values(), strict=True)):
        if not any(selected):
            remarks.append(f"groups[{index}] selects nothing in the twins, so it is not tried.")
        elif len(set(selected)) > 1:
            each = ", ".join(f"{n} on {name}" for name, n in zip(counts, selected, strict=True))
            remarks.append(
                f"groups[{index}] selects different weights: {each}. Frameworks name parameters "
                "differently (bias or b; weight, W or kernel), so select by max_ndim or by layer."
            )
    return remarks


def _values_selected(entry: GroupEntry, infos: list[ParameterInfo]) -> int:
    chosen = [infos[position] for position in select(entry, infos)]
    if "layer_decay" in entry.effects:
        try:
            layer_scales(entry, chosen)
        except ArgumentError:  # The layers that it lists are another model's.
            return 0
    return sum(math.prod(info.shape or ()) for info in chosen)
