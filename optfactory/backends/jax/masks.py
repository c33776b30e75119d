"""Optax's mask of the weight decay, as one more entry of a recipe's groups."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from optfactory.backends.jax.parameters import with_paths
from optfactory.errors import ArgumentError, OptFactoryWarning, at, shown
from optfactory.recipe.entries import parse_entries
from optfactory.recipe.groups import Group, assign_groups
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo


def masked_groups(
    recipe: Recipe, infos: Sequence[ParameterInfo], mask: Any, tree: Any
) -> list[Group | None]:
    """Each leaf's group. Those that the mask marks False end with `{weight_decay: 0}`."""
    with at("mask"):
        decays = _marks(mask, tree)
    last = parse_entries([{"weight_decay": 0}], recipe.optimizer, allow_imports=False)
    usual = assign_groups(recipe, infos)
    with warnings.catch_warnings(action="ignore", category=OptFactoryWarning):  # Given above.
        exempt = assign_groups(replace(recipe, groups=recipe.groups + last), infos)
    distinct: dict[Group | None, Group | None] = {}
    chosen = (a if own else b for a, b, own in zip(usual, exempt, decays, strict=True))
    return [distinct.setdefault(group, group) for group in chosen]


def _marks(mask: Any, tree: Any) -> list[bool]:
    """A mask may mark a whole subtree. An Equinox module of marks is callable, but no function."""
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        with jax.ensure_compile_time_eval():
            mask = mask(tree)
    marks = {path.rstrip("."): mark for path, mark in with_paths(mask)}

    def mark_of(path: str) -> bool:
        # Linen's outer collection is optional.
        for above in (path, path.removeprefix(".params"), ".params" + path):
            while above and above not in marks:
                above = above.rpartition(".")[0]
            if above in marks:
                break
        else:
            raise ArgumentError(f"It has no True or False for {path[1:]!r}.")
        mark = marks[above]
        if isinstance(mark, jax.core.Tracer | str) or np.ndim(mark) or mark not in (False, True):
            raise ArgumentError(f"Expected True or False for {path[1:]!r}, got {shown(mark)}.")
        return bool(mark)

    return [mark_of(path) for path, _ in with_paths(tree)]
