"""What an eager backend hands to the engines, and what an engine must do with it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import BoundRule, bind_rule
from optfactory.errors import ArgumentError, at
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array, Rule

Scale: TypeAlias = float | NDArray[np.float64]
"""The factor on every gradient, or on each."""


def checked_value(rule: Rule, name: str, value: Any) -> Any:
    """Check a value that has changed between steps."""
    # A scheduler can round to just below zero at its end.
    rounded = isinstance(value, float) and -1e-12 < value < 0
    try:
        return rule.options[name].check(0.0 if rounded else value)
    except ArgumentError:
        with at(name):  # Entering it costs more than the check.
            raise


class Settings:
    """One group's checked option values. Users can change them, so each step revises them."""

    def __init__(
        self, rule: Rule, options: Mapping[str, Any], recipe: Recipe, bound: BoundRule | None = None
    ) -> None:
        self.rule = rule
        self.options = {name: options[name] for name in rule.options}
        self._recipe = recipe
        limit = recipe.clip_value
        self.bound: BoundRule = bound or bind_rule(
            rule, self.options, recipe.schedules, limit is not None, recipe.state_dtype
        )
        self.values = list(self.options.values())
        self.numbers = [self.options[name] for name in rule.numbers]
        """The values of the formula's numbers."""
        if limit is not None:
            self.numbers.append(limit)

    def named_numbers(self) -> dict[str, Any]:
        return dict(zip(self.bound.numbers, self.numbers, strict=True))

    def revised(self, values: list[Any]) -> "Settings":
        """Return settings with these values, given in the order of the rule's options."""
        if values == self.values:
            return self
        options = dict(self.options)
        bound: BoundRule | None = self.bound
        for name, old, new in zip(self.options, self.values, values, strict=True):
            if new is not old and new != old:
                options[name] = checked_value(self.rule, name, new)
                # A number matters to the formula only where zero switches a slot off.
                bound = bound if name in self.rule.numbers and old and options[name] else None
        return Settings(self.rule, options, self._recipe, bound)


class GroupTensors(NamedTuple):
    """Parameters that share their settings. A gradient is None for one that sits this step out.

    `layouts` describes, by name, at least the parameters that are transposed or stacked.
    """

    settings: Settings
    names: Sequence[str]
    params: Sequence[Array]
    grads: Sequence[Array | None]
    states: Sequence[dict[str, Array]]
    layouts: Mapping[str, ParameterInfo] = {}


class Member(NamedTuple):
    """One parameter of a part. `work` is the position of its `GroupTensors`."""

    name: str
    work: int
    param: Array
    state: dict[str, Array]
    layout: ParameterInfo | None


class Part(ABC):
    """Parameters of one formula, dtype and device, which one engine updates together."""

    engine: str

    def __init__(
        self, library: Any, bound: BoundRule, members: list[Member], dtype: str, grad_dtype: str
    ) -> None:
        self.library, self.bound, self.members = library, bound, members
        self.dtype, self.grad_dtype = dtype, grad_dtype
        self.params = [member.param for member in members]
        self.slots = bound.slots(dtype)
        held = [(m.state, name) for name in self.slots for m in members if name in m.state]
        self._holders = [state for state, _ in held]
        self._keys = [name for _, name in held]

    def arrays(self) -> list[Array]:
        """The parameters, then each slot's arrays in turn, as the states hold them now."""
        return [*self.params, *map(dict.get, self._holders, self._keys)]

    @abstractmethod
    def is_current(self) -> bool:
        """Whether the parameters and state are still as they were when the part was made."""

    def follow(self) -> list[int] | None:
        """Become current if the arrays have only moved, and list the members whose parameter did.

        None means that more has changed, and the part must be made again.
        """
        return None

    @abstractmethod
    def take(self, grads: Sequence[Array | None]) -> None:
        """Check this step's gradients, and hold them until `release`."""

    @abstractmethod
    def powers(self, p: float) -> NDArray[np.float64]:
        """Each gradient's sum of `|g|**p`, or its largest `|g|` when `p` is infinite."""

    @abstractmethod
    def apply(self, settings: Sequence[Settings], scale: Scale) -> None:
        """Update the parameters that have a gradient. `settings` goes by `Member.work`."""

    @abstractmethod
    def release(self) -> None:
        """Let go of the gradients."""
