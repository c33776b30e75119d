"""A Python function of the update count, as the schedule of a recipe that is made in code.

As plain data, such a schedule is a few of the function's values. They tell whether a run resumes
under the same function, and no recipe loads from them. A pickle holds the function itself.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar

from optfactory.errors import ArgumentError, at, shown, unknown
from optfactory.options import Frozen, spelled, with_defaults
from optfactory.recipe.optimizer import OptimizerSpec
from optfactory.recipe.schedules.declaration import CLOCK, Schedule
from optfactory.recipe.schedules.spec import FUNCTION, ScheduleSpec
from optfactory.rules.namespace import NUMBERS, Array, Namespace

SAMPLED_UPDATES = (0, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000, 1_000_000)


class _HasSchedules(Protocol):
    """A `Recipe`, whose module imports this folder."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def optimizer(self) -> OptimizerSpec: ...
    @property
    def schedules(self) -> Frozen[ScheduleSpec]: ...


Recipe = TypeVar("Recipe", bound=_HasSchedules)


@dataclass(frozen=True)
class FunctionSpec(ScheduleSpec):
    """`function(count)` is the value itself, whatever the recipe's base value.

    The count is an `int` on the host, and the framework's int32 scalar in a traced update.
    """

    function: Callable[[Any], Any]
    sampled: bool = True

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(value=lambda xp, t, base, o: self.at(xp, t, base), options={})

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionSpec, (self.name, self.options, self.function, self.sampled)

    def at(
        self, xp: Namespace, t: Array, base: Array, state: Mapping[str, Array] | None = None
    ) -> Array:
        if isinstance(t, int | float):
            return float(_one_number(self.function(int(t))))
        if not hasattr(t, "pick"):  # A device's own scalar.
            return t * 0 + _one_number(self.function(t))
        trace = t.trace
        value = _one_number(self.function(trace.array(t, "int32")))
        return trace.number(trace.functions.asarray(value, trace.wide))

    @cached_property
    def _samples(self) -> list[float | None]:
        """None where the function has no value, as past the end of a table."""

        def sample(t: int) -> float | None:
            try:
                value = self.at(NUMBERS, t, 0.0)
            except (ArithmeticError, LookupError, ValueError):
                return None
            return value if math.isfinite(value) else None

        return [sample(t) for t in SAMPLED_UPDATES]

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name} | ({"samples": list(self._samples)} if self.sampled else {})


def _one_number(value: Any) -> Any:
    if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
        raise ArgumentError(f"A schedule function must return one number, not {shown(value)}.")
    return value


def with_function(
    recipe: Recipe, key: str, function: Callable[[Any], Any], sampled: bool = True
) -> Recipe:
    """The recipe with `function` as the schedule of the number that `key` spells.

    A function that is not `sampled` depends on more than the count, so saved runs hold none of
    its values.
    """
    rule = recipe.optimizer.rule
    with at(key):
        name = rule.spellings.get(spelled(key))
        if name is None:
            raise unknown("numeric hyperparameter", key, rule.numbers)
        if name not in rule.numbers:
            raise ArgumentError("This is fixed when the optimizer is built, so give a plain value.")
        if name in recipe.schedules:
            raise ArgumentError(f"{name} has two schedules: this function and another. Keep one.")
    spec = FunctionSpec(FUNCTION, Frozen(with_defaults(CLOCK, {})), function, sampled)
    return replace(recipe, schedules=Frozen({**recipe.schedules, name: spec}))


def split_functions(recipe: Recipe) -> tuple[Recipe, dict[str, Callable[[Any], Any]]]:
    """The recipe without its functions, whose `to_dict` loads back, and those by option."""
    functions = {k: x.function for k, x in recipe.schedules.items() if isinstance(x, FunctionSpec)}
    others = {k: x for k, x in recipe.schedules.items() if k not in functions}
    return replace(recipe, schedules=Frozen(others)), functions
