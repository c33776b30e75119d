"""A rule with its switches fixed, and everything that happens to one parameter in an update."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from optfactory.core import compensation
from optfactory.core.slots import (
    COMPENSATION,
    GRAD_SUM,
    MICRO_BATCHES,
    SIXTEEN_BIT,
    STEP,
    SlotSpec,
    range_names,
    started_name,
    starts_late,
    working_dtype,
)
from optfactory.core.variance import MEAN, SQUARE
from optfactory.errors import PluginError
from optfactory.recipe.model import Recipe
from optfactory.recipe.optimizer import OptimizerSpec
from optfactory.rules import Array, Namespace, Number, Rule, Update, Values
from optfactory.rules.declaration import MeanSquare

STATE_ERRORS = {"float32": 0.0, "bfloat16": 2.0**-7, "int8": 2.0**-4}
"""`h.state_error`: about how far, as a share of itself, storing may move a slot's value."""

SLOW_DECAY = 0.99
"""An average that decays by a factor above this outlasts the int8 code's usual rounding errors."""

CLIP_VALUE = "clip:value"
"""The number that holds a recipe's limit on each gradient value. No rule can use this name."""

Named = Mapping[str, Array]


class ContractError(PluginError):
    """A rule does what its declaration does not allow."""


def check_use(rule: Rule, what: str, is_sum: bool = False) -> None:
    """Refuse a use of a whole tensor, if engines may pack, shard or transpose this rule's."""
    if rule.elementwise or (rule.norms_only and not is_sum):
        cure = "set elementwise=False" if rule.elementwise else "not set norms_only"
        cure += ", and to be fused norms_only=True" if is_sum else ""
        raise ContractError(f"The rule uses {what}, which needs a whole tensor, so it must {cure}.")


@dataclass(frozen=True, eq=False)
class BoundRule:
    """All that is static about an update, so one bound rule is one kernel per dtype.

    Get one from `bind_rule`, which makes equal ones one object. `rule` is inside the recipe's
    wrappers. The parameters of one `family` have their totals and shared slots in common.
    """

    rule: Rule
    family: str
    switches: tuple[tuple[str, Any], ...]
    present: tuple[str, ...]
    clips_values: bool = False
    state_dtype: str = "float32"
    slow: tuple[str, ...] = ()
    """The slots that are slow averages, if the state is int8."""
    pausing: bool = False
    clips_units: bool = False
    """Whether the recipe clips adaptively, which a kernel may do as it reads the gradient."""
    lazy_rows: bool = False
    """Whether only the rows that a sparse gradient lists are updated, whatever the rule."""

    compensation: str = "int16"

    counter = STEP

    @cached_property
    def _statics(self) -> dict[str, Any]:
        given = {"stack": 0, "state_error": STATE_ERRORS[self.state_dtype], "pausing": self.pausing}
        return {**given, **self.rule.constants, **dict(self.switches)}

    @cached_property
    def _late(self) -> list[str]:
        return [name for name in self.present if starts_late(self.rule.state[name])]

    @cached_property
    def _check(self) -> Callable[[str, bool], None] | None:
        return partial(check_use, self.rule) if self.rule.fusable else None

    @property
    def numbers(self) -> tuple[str, ...]:
        return (*self.rule.numbers, CLIP_VALUE) if self.clips_values else self.rule.numbers

    @property
    def stores_variance(self) -> bool:
        """Whether compact state holds the rule's mean square as a variance."""
        centered = isinstance(self.rule.state.get(SQUARE), MeanSquare) and MEAN in self.present
        return centered and self.state_dtype != "float32"

    @cache  # noqa: B019 (`bind_rule` keeps every instance anyway.)
    def slots(self, dtype: str) -> dict[str, SlotSpec]:
        """The state of a parameter of this dtype, starting with its update counter."""
        specs = {self.counter: SlotSpec("tensor"), **self._declared(False, working_dtype(dtype))}
        ranges = [
            key for name, x in specs.items() if x.dtype == "int8" for key in range_names(name)
        ]
        if dtype in SIXTEEN_BIT and self.compensation != "stochastic":
            specs[COMPENSATION] = SlotSpec("element", self.compensation)
        return specs | dict.fromkeys(ranges, SlotSpec("block", "float32"))

    @cached_property
    def shared(self) -> dict[str, SlotSpec]:
        """The family's state, which a run keeps in its `progress` under `shared_key`."""
        return self._declared(True, "number")

    def shared_key(self, name: str) -> str:
        return f"{self.family}:{name}"

    def coded(self, dtype: str) -> dict[str, SlotSpec]:
        """The slots that are stored in a code."""
        return {name: spec for name, spec in self.slots(dtype).items() if spec.coded}

    def works_in_blocks(self, dtype: str) -> bool:
        """Whether an update rounds at random, and so needs each value's position."""
        return bool(self.coded(dtype)) or (dtype in SIXTEEN_BIT and self.compensation != "int16")

    def _declared(self, shared: bool, dtype: str) -> dict[str, SlotSpec]:
        specs, number = {}, SlotSpec("model" if shared else "tensor")
        for name in (name for name in self.present if self.rule.state[name].shared == shared):
            slot = self.rule.state[name]
            spec = SlotSpec("element", dtype, slot.initial, weights=slot.weights)
            if slot.scalar:
                spec = replace(number, start=slot.initial)
            elif slot.shape:
                shape = partial(slot.shape, **{key: self._statics[key] for key in slot.options})
                spec = replace(spec, scope="own", own_shape=shape, per_layer=slot.per_layer)
            elif self.state_dtype != "float32" and not (slot.weights or slot.exact):
                variance, slow = self.stores_variance and name == SQUARE, name in self.slow
                spec = replace(
                    spec, dtype=self.state_dtype, coded=True, variance=variance, slow=slow
                )
            specs[name] = spec
        return specs | {started_name(name): number for name in self._late if name in specs}

    def initial_value(self, spec: SlotSpec, options: Mapping[str, Any]) -> Any:
        """What a slot is filled with at first."""
        if isinstance(spec.start, str):
            return {**self._statics, **options}[spec.start]
        return spec.start({**self._statics, **options}) if callable(spec.start) else spec.start

    def apply(
        self,
        xp: Namespace,
        dtype: str,
        grad: Array,
        param: Array,
        state: Named,
        numbers: Named,
        scale: Array = 1.0,
    ) -> Update:
        """Return the increment, in the working dtype, and the slots that changed.

        `dtype` is the parameter's, and `grad` is in the working dtype. `state` holds the values of
        the parameter's slots and of the shared ones. `scale` unscales, averages and clips.
        """
        counted = self.counted(state)
        grad = scaled(grad, -scale if self._statics["maximize"] else scale)
        if self.clips_values:
            clipped = xp.clip(grad, -numbers[CLIP_VALUE], numbers[CLIP_VALUE])
            # NumPy's float64 scalar passes for a Python number, but a rule may read its shape.
            grad = grad.dtype.type(clipped) if isinstance(clipped, float) else clipped
        weight = param
        if dtype in SIXTEEN_BIT:
            param, weight = self._widened(xp, dtype, param, state)
        checked, own, h = self._arguments(xp, weight, state, numbers, counted[self.counter])
        increment, changed = self.rule.update(checked, grad, weight, own, h)
        if unknown := changed.keys() - self.present:
            raise ContractError(
                f"The rule returned the slot {min(unknown)!r}, which it does not have."
            )
        changed = {**changed, **counted}
        for name in self._late:
            changed = {name: getattr(own, name), **changed}
        if dtype in SIXTEEN_BIT:
            increment, code = compensation.rounded(
                xp, dtype, self.compensation, param, weight + increment, counted[self.counter]
            )
            changed |= {} if code is None else {COMPENSATION: code}
        return increment, changed

    def _widened(self, xp: Namespace, dtype: str, param: Array, state: Named) -> tuple[Array, Any]:
        return compensation.widened(xp, dtype, self.compensation, param, state.get(COMPENSATION))

    def exact_weights(self, xp: Namespace, dtype: str, param: Array, state: Named) -> Array:
        """The weights as a rule sees them: for 16 bits, with what rounding has left over."""
        return self._widened(xp, dtype, param, state)[1] if dtype in SIXTEEN_BIT else param

    def counted(self, state: Named) -> dict[str, Array]:
        """The numbers that an update changes, whatever the rule returns."""
        marks = dict.fromkeys(map(started_name, self._late), 1.0)
        return {self.counter: state[self.counter] + 1, **marks}

    def eval_weights(
        self, xp: Namespace, dtype: str, param: Array, state: Named, numbers: Named
    ) -> Array:
        """The weights to evaluate, in the working dtype, from the arguments of `apply`."""
        assert self.rule.eval_weights is not None
        weight, t = xp.astype(param, working_dtype(dtype)), state[self.counter]
        finite = xp.isfinite(weight)  # An infinite weight, as in a mask, has no average.
        if dtype in SIXTEEN_BIT:
            weight = xp.where(finite, self.exact_weights(xp, dtype, param, state), weight)
        checked, own, h = self._arguments(xp, weight, state, numbers, t)
        other = xp.where(finite, self.rule.eval_weights(checked, weight, own, h), weight)
        # A slot that was written by hand counts before the first update.
        begun = sum((state[started_name(name)] for name in self._late), t)
        return xp.where(begun > 0, other, weight)

    def _arguments(
        self, xp: Namespace, weight: Array, state: Named, numbers: Named, t: Array
    ) -> tuple[Namespace, Values, Values]:
        """The rule's `xp`, `state` and `h`."""
        own = {name: state.get(name) for name in self.rule.state}
        h = Values(**{**self._statics, **numbers}, t=t)
        for name in self._late:
            slot = self.rule.state[name]
            first = weight if slot.weights else getattr(h, str(slot.initial))
            own[name] = started(xp, state, name, first)
        return xp.checked_by(self._check, not self.rule.elementwise), Values(**own), h


class _Accumulation(BoundRule):
    """Adds gradients to the window's sum, and leaves the parameter alone."""

    counter = MICRO_BATCHES
    numbers = ()

    def slots(self, dtype: str) -> dict[str, SlotSpec]:  # type: ignore[override]
        return {
            self.counter: SlotSpec("tensor"),
            GRAD_SUM: SlotSpec("element", working_dtype(dtype)),
        }

    def apply(
        self,
        xp: Namespace,
        dtype: str,
        grad: Array,
        param: Array,
        state: Named,
        numbers: Named,
        scale: Array = 1.0,
    ) -> Update:
        seen, grad = state[self.counter], scaled(grad, scale)
        # The first gradient overwrites the sum, so that never needs clearing.
        total = xp.where(seen < 1, grad, state[GRAD_SUM] + grad)
        return None, {GRAD_SUM: total, self.counter: seen + 1}


_NO_RULE = Rule(update=lambda *_: (None, {}), options={"lr": Number(0.0)})
ACCUMULATION: BoundRule = _Accumulation(_NO_RULE, "", (), ())


def started(xp: Namespace, state: Named, name: str, first: Array) -> Array:
    """The value of a slot that starts late."""
    return xp.where(state[started_name(name)] == 0, first, state[name])


def scaled(array: Array, factor: Array) -> Array:
    """`array * factor`, without the work when the factor is known to be 1."""
    return array if isinstance(factor, (int, float)) and factor == 1 else array * factor


def bind_rule(
    recipe: Recipe,
    spec: OptimizerSpec,
    options: Mapping[str, Any] | None = None,
    scheduled: Collection[str] | None = None,
    fixed: bool = False,
) -> BoundRule:
    """Bind one of a recipe's optimizers to its own option values, or to these.

    An option that is `scheduled`, by default in the recipe, counts as not zero. A `fixed` bound
    rule is kept, as in a trace, even if a number is written that needs another.
    """
    rule, options = recipe.rule_of(spec), spec.options if options is None else options
    if scheduled is None:
        scheduled = {own.name for own in recipe.all_schedules.values()}
    values = {**rule.constants, **options}
    switches = tuple((name, options[name]) for name in rule.options if name not in rule.numbers)
    present = tuple(
        name
        for name, slot in rule.state.items()
        if slot.when is None or slot.when in scheduled or values[slot.when]
    )
    # A scheduled value goes by its default, so that a run has one kernel wherever it is resumed.
    usual = values | {name: rule.options[name].default for name in rule.options.keys() & scheduled}
    slow = tuple(
        name
        for name, slot in rule.state.items()
        if recipe.state_dtype == "int8" and slot.decay and usual[slot.decay] > SLOW_DECAY
    )
    # Pausing costs a pass over memory, so a write alone calls for it only where a number asks.
    pausing = any(
        (str(slot.when) in scheduled or (fixed and option in rule.numbers))
        and (values.get(option) or option in scheduled)
        for slot in map(rule.state.__getitem__, present)
        for option in slot.pauses
    )
    clips = recipe.clip_value is not None
    by_unit = recipe.clip is not None and recipe.clip.kind == "adaptive"
    statics = switches, present, clips, recipe.state_dtype, slow, pausing, by_unit
    return _interned(rule, family(spec), *statics, recipe.lazy_rows, recipe.compensation)


def family(spec: OptimizerSpec) -> str:
    """An optimizer's name and convention, as one word that any checkpoint can hold in a key."""
    return re.sub(r"\W", "_", f"{spec.name} {spec.convention or ''}".strip())


_interned = cache(BoundRule)
