"""Weights whose leading axes are a stack of layers or experts."""

from collections.abc import Sequence

from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo


def with_stacks(recipe: Recipe, infos: Sequence[ParameterInfo]) -> list[ParameterInfo]:
    """The descriptions that a recipe's groups and rules go by."""
    return list(infos)
