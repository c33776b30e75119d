"""Apply each group's scale on the rate exactly once, whoever writes the rates.

A recipe's `lr_scale` is part of a group's `lr`, which a scheduler of absolute rates would undo. A
group dict's `lr_scale` stays a key beside `lr`: timm's schedulers multiply by it, and torch.optim's
do not.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from optfactory.backends.pytorch.groups import METADATA
from optfactory.errors import ArgumentError, at
from optfactory.recipe.entries import EFFECTS

Groups = Sequence[Mapping[str, Any]]


def lost_scales(
    groups: Groups, rates: Sequence[float], base: float, floor: float, stepped: int
) -> list[float]:
    """The recipe's scales if every group was given one rate, and else ones.

    `base` is the recipe's rate. Rates that come down to one value at or below `floor` have met a
    scheduler's least rate. All but the first `stepped` groups may have joined after the writing.
    """
    scales = _column(groups, "scale")
    own = base * groups[0][METADATA]["lr_factor"]
    all_alike = len(set(scales)) == 1 and scales[0] != 1
    if all_alike and not math.isclose(groups[0].get("max_lr", own), own):
        raise ArgumentError(
            "The recipe scales every group alike, and the scheduler's max_lr undoes its lr_scale. "
            "Remove the scale, or pass max_lr=[g['lr'] for g in opt.param_groups]."
        )
    if min(rates) == max(rates) and len(set(scales)) > 1 and len(set(_column(groups))) > 1:
        starts = {float(group.get("initial_lr", math.nan)) for group in groups}
        if rates[0] > floor or (len(starts) == 1 and "initial_lr" in groups[0]):
            return scales
    if 1 < stepped < len(groups) and len(set(scales[:stepped])) > 1:
        earlier = lost_scales(groups[:stepped], rates[:stepped], base, floor, stepped)
        return earlier + [1.0] * (len(groups) - stepped)
    return [1.0] * len(groups)


def next_floor(groups: Groups, rates: Sequence[float]) -> float:
    """The `floor` after a step at these rates. There is one only once they drift together."""
    if _proportional(rates, _column(groups)) or _proportional(rates, _column(groups, "scale")):
        return -1.0
    # Under a scheduler, a rate that began below its least one climbs to that.
    return max(rates) if "initial_lr" in groups[0] else min(rates)


def pending_keys(groups: Groups, rates: Sequence[float], base: float, blind: bool) -> list[float]:
    """Each group's `lr_scale` key, or 1 where its rate already holds that.

    `base` is the recipe's rate. `blind` says that the rates' owner knows nothing of the key.
    """
    with at("param_groups", "lr_scale"):
        given = (group.get("lr_scale") for group in groups)
        keys = [1.0 if key is None else EFFECTS["lr_scale"].check(key) for key in given]
    ones, factors = [1.0] * len(groups), _column(groups)
    if keys == ones:
        return ones
    differ = len(set(keys)) > 1
    if differ and min(rates) == max(rates):
        return keys
    if not blind and all("initial_lr" in group for group in groups):
        starts = [float(group["initial_lr"]) for group in groups]
        if not (differ and _proportional(rates, starts)):
            return ones  # timm's scheduler has applied the keys.
    stated = all(
        key == 1 or "lr" not in group[METADATA].get("from_defaults", ())
        for group, key in zip(groups, keys, strict=True)
    )
    if stated and (_proportional(factors, keys) if differ else math.isclose(factors[0], keys[0])):
        return ones  # The dicts came with their rates multiplied.
    if not differ:
        untouched = all(math.isclose(r, base * f) for r, f in zip(rates, factors, strict=True))
        if not (blind or untouched):
            raise ArgumentError(
                "Every group has the same lr_scale, so nothing shows whether the code that set "
                "their rates has applied it. Multiply lr by it, and remove the key."
            )
        return keys
    if _proportional(rates, factors):
        return keys
    # A loop has applied a key if the rate stands to the largest key's rate as the two keys do.
    top = keys.index(max(keys))
    applied = [
        key != keys[top]
        and any(
            math.isclose(rate * keys[top] * theirs, rates[top] * key * own, rel_tol=1e-6)
            for own, theirs in [(1, 1), (factor or 1, factors[top] or 1)]
        )
        for rate, key, factor in zip(rates, keys, factors, strict=True)
    ]
    return [
        1.0 if done or (key == keys[top] and any(applied)) else key
        for key, done in zip(keys, applied, strict=True)
    ]


def _column(groups: Groups, key: str = "lr_factor") -> list[float]:
    return [group[METADATA].get(key, 1.0) for group in groups]


def _proportional(rates: Sequence[float], weights: Sequence[float]) -> bool:
    most, its_rate = max(zip(weights, rates, strict=True))
    for rate, weight in zip(rates, weights, strict=True):
        if not math.isclose(rate * most, its_rate * weight, rel_tol=1e-6):
            return False
    return most > 0
