"""Hyperparameters as they change between steps, and as a saved run had them."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import mode
from typing import Any, TypeVar, cast

from optfactory.core.bound_rule import BoundRule, bind_rule
from optfactory.core.contract import outline
from optfactory.errors import ArgumentError, StateError, at
from optfactory.options import Number
from optfactory.recipe.groups import Group
from optfactory.recipe.model import Recipe
from optfactory.recipe.optimizer import OptimizerSpec
from optfactory.rules import Rule

Key = TypeVar("Key")
Numbers = Mapping[str, float]


def checked_value(rule: Rule, name: str, value: Any) -> Any:
    """Check a value that has changed between steps."""
    # A scheduler can round to just below zero at its end.
    rounded = isinstance(value, float) and -1e-12 < value < 0
    try:
        return rule.options[name].check(0.0 if rounded else value)
    except ArgumentError:
        with at(name):  # Entering it costs more than the check.
            raise


@cache
def _rates(bound: BoundRule) -> tuple[float, float, int, int]:
    """Between which positive numbers a rate is valid, and its place among options and numbers."""
    rule = bound.rule
    option = cast(Number, rule.options["lr"])
    return max(option.low, 0.0), option.high, [*rule.options].index("lr"), rule.numbers.index("lr")


class Settings:
    """One group's checked option values, by default its optimizer's, and the rule bound to them.

    Most steps have a new `rate`, which `take_rate` therefore writes in place. Any other change
    makes new settings.
    """

    def __init__(
        self,
        recipe: Recipe,
        spec: OptimizerSpec,
        options: dict[str, Any] | None = None,
        bound: BoundRule | None = None,
    ) -> None:
        self._recipe, self.spec = recipe, spec
        self.options = options or {name: spec.options[name] for name in spec.rule.options}
        if bound is None:
            outline(bound := bind_rule(recipe, spec, self.options))
        self.bound: BoundRule = bound
        self.rule = rule = bound.rule
        self.values = list(self.options.values())
        self.numbers = [*map(self.options.__getitem__, rule.numbers)]
        """The values of the bound rule's numbers."""
        if bound.clips_values:
            self.numbers.append(recipe.clip_value)
        self.rate, self._rates = self.options["lr"], _rates(bound)

    def take_rate(self, rate: Any) -> bool:
        """Change the rate, unless that needs `revised`, to convert it, refuse it or bind again."""
        least, most, as_value, as_number = self._rates
        if type(rate) is not float or not (least < rate < most and self.rate):
            return False
        self.rate = self.options["lr"] = self.values[as_value] = self.numbers[as_number] = rate
        return True

    def copy(self) -> "Settings":
        return Settings(self._recipe, self.spec, dict(self.options), self.bound)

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
                # A number matters to the bound rule only where zero switches a slot off.
                bound = bound if name in self.rule.numbers and old and options[name] else None
        return Settings(self._recipe, self.spec, options, bound)

    def with_options(self, given: Mapping[str, Any]) -> "Settings":
        """As `revised`, for some values by name."""
        return self.revised([given.get(name, old) for name, old in self.options.items()])


def restored(
    recipe: Recipe,
    groups: Mapping[Group, Sequence[Key]],
    saved: Mapping[Key, Numbers],
    current: Mapping[str, Any],
    fixed: Numbers,
) -> tuple[dict[str, float], dict[Key, dict[str, float]]]:
    """Fit the values that these groups follow to the numbers that their parameters were saved with.

    Args:
        groups: Each group's parameters.
        saved: The parameters' numbers.
        current: The values to fit, as they stand.
        fixed: Values that are known, as a schedule's are.

    Returns:
        The values that were fitted and, by parameter, the saved numbers that they do not give.
    """
    base, fitted = recipe.optimizer.options, {}
    # The last word goes to a group that follows the rate, and among those to one that is unscaled.
    for group in sorted(groups, key=lambda group: ("lr" in group.follows, group.lr_scale == 1)):
        follows = group.follows | {"lr"} if base["lr"] else group.follows
        follows -= {name for name, _, _ in group.own_schedules}
        for name in follows & current.keys() - fixed.keys():
            unit = group.options({name: 1.0}, base["lr"])[name]
            values = [saved[key][name] for key in groups[group] if name in saved.get(key, ())]
            if unit and values:
                # Dividing rounds, so a value that already fits is left alone.
                fits = (value := mode(values)) == group.options(current, base["lr"])[name]
                fitted[name] = current[name] if fits else value / unit
    departures: dict[Key, dict[str, float]] = {}
    for group, keys in groups.items():
        options = group.options({**current, **fitted, **fixed}, base["lr"])
        first = group.options({}, base["lr"])
        for name, _, _ in group.own_schedules:  # The schedule sets it, whatever was saved.
            del options[name]
        for key in keys:
            for name, value in saved.get(key, {}).items():
                # A traced backend evaluates a schedule in float32.
                slack = (
                    1e-6 * max(abs(base[name]), abs(first.get(name, 0)))
                    if name in recipe.schedules
                    else 0.0
                )
                if not math.isclose(value, options.get(name, value), rel_tol=1e-5, abs_tol=slack):
                    departures.setdefault(key, {})[name] = value
    return fitted, departures


def refuse_departures(departures: Mapping[str, Numbers]) -> None:
    """Raise if any parameter, by name, would go on with other numbers than it was saved with."""
    if departures:
        name, values = next(iter(departures.items()))
        shown = ", ".join(f"{option}={value:g}" for option, value in values.items())
        raise StateError(
            f"{name!r} was saved with {shown}, which its group here cannot hold. Build the "
            "optimizer on the same groups or, to go on with this one's values, pass "
            "new_recipe=True."
        )
