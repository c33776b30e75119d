"""A rule with its switches fixed, and everything that happens to one parameter in an update."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

from optfactory.core import compensation
from optfactory.core.contract import Restricted, rehearse
from optfactory.core.variance import MEAN, SQUARE
from optfactory.errors import ArgumentError, PluginError
from optfactory.recipe.pipeline import accumulated
from optfactory.rules import Array, Namespace, Rule, Slot
from optfactory.rules.declaration import MeanSquare

SIXTEEN_BIT = ("float16", "bfloat16")
DTYPES = ("float32", "float64", *SIXTEEN_BIT)

BLOCK = 128
"""How many values of int8 state share one range."""

STATE_ERRORS = {"float32": 0.0, "bfloat16": 2.0**-7, "int8": 2.0**-4}
"""`h.state_error`: about how far, as a share of itself, storing may move a slot's value."""

SLOW_DECAY = 0.99
"""An average that decays by a factor above this outlasts the int8 code's usual rounding errors."""

CLIP_VALUE = "clip:value"
"""The number that holds a recipe's limit on each gradient value. No rule can use this name."""


def working_dtype(dtype: str) -> str:
    """The dtype of the arithmetic and state for parameters of this dtype."""
    return "float32" if dtype in SIXTEEN_BIT else dtype


def range_names(name: str) -> tuple[str, str]:
    """The slots that hold the range of each block of an int8 slot. No rule can use these names."""
    return f"{name}:top", f"{name}:bottom"


def is_range(name: str) -> bool:
    """Whether this is one of the `range_names`."""
    return name.endswith(range_names(""))


def block_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the ranges for a parameter of this shape."""
    return (-(-math.prod(shape) // BLOCK),)


class Code(str):
    """The name of the dtype that stores a compact slot, and how the slot uses it."""

    variance = False
    """Whether it holds a mean square as a variance: see `compact.variance`."""
    slow = False
    """Whether it holds a slow average, for which int8 needs a grid that stays in place."""


@dataclass(frozen=True, eq=False)
class BoundRule:
    """All that is static about an update, so one formula is one kernel per dtype.

    Get one from `bind_rule`, which makes equal formulas one object.
    """

    rule: Rule
    switches: tuple[tuple[str, Any], ...]
    present: tuple[str, ...]
    clips_values: bool = False
    state_dtype: str = "float32"
    slow: tuple[str, ...] = ()
    """The slots that are slow averages, if the state is int8."""
    pausing: bool = False

    counter = "step"

    def __post_init__(self) -> None:
        def run(xp: Namespace, tensor: Array) -> None:
            state = {k: 1.0 if slot.scalar else tensor for k, slot in self.slots("float32").items()}
            self.apply(xp, "float32", tensor, tensor, state, dict.fromkeys(self.numbers, 0.5))

        if self.elementwise or self.rule.norms_only:
            rehearse(self.rule, run)

    @cached_property
    def _statics(self) -> dict[str, Any]:
        given = {"stack": 0, "state_error": STATE_ERRORS[self.state_dtype], "pausing": self.pausing}
        return {**given, **self.rule.constants, **dict(self.switches)}

    @property
    def numbers(self) -> tuple[str, ...]:
        return (*self.rule.numbers, CLIP_VALUE) if self.clips_values else self.rule.numbers

    @property
    def elementwise(self) -> bool:
        return self.rule.elementwise

    def slots(self, dtype: str) -> dict[str, Slot]:
        """The state of a parameter of this dtype, starting with its update counter."""
        own = {name: self.rule.state[name] for name in self.present}
        rounding = {"compensation": Slot()} if dtype in SIXTEEN_BIT else {}
        coded = [name for name, code in self.compact_slots(dtype).items() if code == "int8"]
        ranges = {key: Slot(shape=block_shape) for name in coded for key in range_names(name)}
        return {self.counter: Slot(scalar=True), **own, **rounding, **ranges}

    def compact_slots(self, dtype: str) -> dict[str, Code]:
        """The slots that are stored in a code, with its name. `compact.codes` runs the formula."""
        if self.state_dtype == "float32":
            return {}
        own = {k: Code(self.state_dtype) for k in self.present if not self.rule.state[k].scalar}
        for name in own.keys() & self.slow:
            own[name].slow = True
        if self.stores_variance:
            own[SQUARE].variance = True
        return own | ({"compensation": Code("bfloat16")} if dtype in SIXTEEN_BIT else {})

    @property
    def stores_variance(self) -> bool:
        """Whether compact state holds the rule's mean square as a variance."""
        centered = isinstance(self.rule.state.get(SQUARE), MeanSquare) and MEAN in self.present
        return centered and self.state_dtype != "float32"

    def initial_value(self, slot: Slot, options: Mapping[str, Any]) -> Any:
        """What a slot is filled with at first."""
        if isinstance(slot.initial, str):
            return {**self._statics, **options}[slot.initial]
        return (
            slot.initial({**self._statics, **options}) if callable(slot.initial) else slot.initial
        )

    def apply(
        self,
        xp: Namespace,
        dtype: str,
        grad: Array,
        param: Array,
        state: Mapping[str, Array],
        numbers: Mapping[str, Array],
        scale: Array = 1.0,
    ) -> tuple[Array, dict[str, Array]]:
        """Return the increment, in the working dtype, and the state slots that changed.

        `dtype` is the parameter's, and `grad` is in the working dtype. `scale` multiplies the
        gradient: it unscales, averages and clips.
        """
        t = state[self.counter] + 1
        grad = scaled(grad, -scale if self._statics["maximize"] else scale)
        if self.clips_values:
            grad = xp.clip(grad, -numbers[CLIP_VALUE], numbers[CLIP_VALUE])
        weight = param
        if dtype in SIXTEEN_BIT:
            param, weight = compensation.widened(xp, dtype, param, state["compensation"])
        own = SimpleNamespace(**{name: state.get(name) for name in self.rule.state})
        h = SimpleNamespace(**{**self._statics, **numbers}, t=t)
        if self.rule.elementwise or self.rule.norms_only:
            xp = Restricted(xp, self.rule)
        increment, changed = self.rule.update(xp, grad, weight, own, h)
        for name in changed.keys() - set(self.present):
            raise PluginError(f"The rule returned the slot {name!r}, which it does not have.")
        changed = {**changed, self.counter: t}
        if dtype in SIXTEEN_BIT:
            exact = weight + increment
            increment, changed["compensation"] = compensation.rounded(xp, dtype, param, exact)
        return increment, changed


class _Accumulation(BoundRule):
    """Adds gradients to the window's sum, and leaves the parameter alone."""

    counter = "micro_batches"
    numbers = ()
    elementwise = True

    def __init__(self) -> None:
        pass

    def __repr__(self) -> str:
        return "ACCUMULATION"

    def slots(self, dtype: str) -> dict[str, Slot]:
        return {self.counter: Slot(scalar=True), "grad_sum": Slot()}

    def apply(
        self,
        xp: Namespace,
        dtype: str,
        grad: Array,
        param: Array,
        state: Mapping[str, Array],
        numbers: Mapping[str, Array],
        scale: Array = 1.0,
    ) -> tuple[Array, dict[str, Array]]:
        seen = state[self.counter]
        total = accumulated(xp, state["grad_sum"], scaled(grad, scale), seen < 1)
        return None, {"grad_sum": total, self.counter: seen + 1}


ACCUMULATION: BoundRule = _Accumulation()


def scaled(array: Array, factor: Array) -> Array:
    """`array * factor`, without the work when the factor is known to be 1."""
    return array if isinstance(factor, int | float) and factor == 1 else array * factor


def bind_rule(
    rule: Rule,
    options: Mapping[str, Any],
    scheduled: Iterable[str] = (),
    clips_values: bool = False,
    state_dtype: str = "float32",
    fixed: bool = False,
) -> BoundRule:
    """Return the formula for these option values. A scheduled option counts as not zero.

    A `fixed` formula is kept, as in a trace, even if a number is written that needs another.
    """
    if state_dtype != "float32" and not rule.elementwise:
        raise ArgumentError(
            f"state_dtype={state_dtype!r} is for elementwise rules, such as adamw, and this "
            f"recipe has one that works on whole tensors. {rule.summary}".strip()
        )
    values = {**rule.constants, **options}
    switches = tuple((name, options[name]) for name in rule.options if name not in rule.numbers)
    present = tuple(
        name
        for name, slot in rule.state.items()
        if slot.when is None or slot.when in scheduled or values[slot.when]
    )
    # A scheduled value goes by its default, so that a run has one formula wherever it is resumed.
    usual = values | {name: rule.options[name].default for name in rule.options.keys() & scheduled}
    slow = tuple(
        name
        for name, slot in rule.state.items()
        if state_dtype == "int8" and slot.decay and usual[slot.decay] > SLOW_DECAY
    )
    # Pausing costs a pass over memory, so a write alone calls for it only where a number asks.
    pausing = any(
        (str(slot.when) in scheduled or (fixed and option in rule.numbers))
        and (values.get(option) or option in scheduled)
        for slot in map(rule.state.__getitem__, present)
        for option in slot.pauses
    )
    return _interned(rule, switches, present, clips_values, state_dtype, slow, pausing)


_interned = cache(BoundRule)
