"""The checked, immutable form of a recipe."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from optfactory.errors import unknown
from optfactory.options import Choice, Count, Frozen, Number, Option
from optfactory.recipe.entries import GROUP_POLICIES, GroupEntry, group_key
from optfactory.recipe.optimizer import OptimizerSpec, fallback_spec
from optfactory.recipe.schedules.sections import Scheduled, scheduled_option, written
from optfactory.recipe.schedules.spec import ScheduleSpec
from optfactory.recipe.wrappers import WrapperSpec, wrapped
from optfactory.rules import Rule
from optfactory.rules.namespace import NUMBERS

CLIP_KINDS = ("norm", "tensor_norm", "value", "adaptive")
CLIP_OPTIONS: dict[str, Option] = {
    "norm": Number(None, "Limit on the norm of all gradients.", above=True, aliases=("max_norm",)),
    "tensor_norm": Number(None, "Limit on the norm of each gradient.", above=True),
    "value": Number(None, "Limit on the size of each value.", above=True),
    "adaptive": Number(
        None, "Limit on each unit's gradient norm, over its weight norm.", above=True
    ),
    "p": Number(
        2.0, "Order of the norm, or inf.", above=True, infinite=True, aliases=("norm_type",)
    ),
    "eps": Number(
        1e-6, "Added to the norm before dividing. With adaptive: the least weight norm, 1e-3."
    ),
}

POLICY_OPTIONS: dict[str, Option] = {
    "accumulate": Count(1, "Micro-batches per update. Their mean is applied.", low=1),
    "nonfinite": Choice(
        None,
        "What NaN or infinity in a gradient does. The default is skip when clipping, else allow.",
        choices=("skip", "raise", "allow"),
    ),
    "max_skips": Count(100, "Updates that may be skipped in a row before that is an error."),
    **GROUP_POLICIES,
}
_WRITTEN_IF_SET = ("compensation", "lazy_rows")
"""Release 0.1.0 lacks these keys, so a recipe that leaves them alone is written without them."""


@dataclass(frozen=True)
class Clip:
    """One kind of clipping: `norm`, `tensor_norm`, `value` or `adaptive`."""

    kind: str
    limit: float
    p: float = 2.0
    eps: float = 1e-6

    def to_dict(self) -> dict[str, Any]:
        if self.kind == "value":
            return {"value": self.limit}
        if self.kind == "adaptive":
            return {"adaptive": self.limit, "eps": self.eps}
        return {
            self.kind: self.limit,
            "p": "inf" if math.isinf(self.p) else self.p,
            "eps": self.eps,
        }


@dataclass(frozen=True)
class Recipe:
    """Everything about optimization, checked and immutable. `load_recipe` makes one.

    Example:
        >>> recipe = of.load_recipe({"optimizer": "sgd", "schedule": "linear"}, total_steps=10)
        >>> recipe.lr_at(5)
        0.5
        >>> of.load_recipe(recipe.to_dict()) == recipe
        True
    """

    optimizer: OptimizerSpec
    schedules: Frozen[ScheduleSpec] = field(default_factory=Frozen)
    groups: tuple[GroupEntry, ...] = ()
    clip: Clip | None = None
    accumulate: int = 1
    nonfinite: str = "allow"
    max_skips: int = 100
    state_dtype: str = "float32"
    source: str = field(default="", compare=False)
    wrap: tuple[WrapperSpec, ...] = ()
    capturable: bool = False
    lazy_rows: bool = False
    compensation: str = "int16"

    def with_policies(self, policies: Iterable[tuple[str, Any]]) -> "Recipe":
        """The recipe as it applies to a group that has these `GROUP_POLICIES` of its own."""
        return replace(self, **own) if (own := dict(policies)) else self

    @property
    def has_compact_state(self) -> bool:
        """Whether the recipe, or any of its groups, sets a `state_dtype` below float32."""
        own = (entry.effects.get("state_dtype", "float32") for entry in self.groups)
        return {self.state_dtype, *own} != {"float32"}

    @property
    def has_lazy_rows(self) -> bool:
        """Whether the recipe, or any of its groups, sets `lazy_rows`."""
        return self.lazy_rows or any(entry.effects.get("lazy_rows") for entry in self.groups)

    @property
    def clip_value(self) -> float | None:
        """The limit on each gradient value, if that is how the recipe clips."""
        return self.clip.limit if self.clip and self.clip.kind == "value" else None

    @cached_property
    def checks_gradients(self) -> bool:
        """Whether an update must read all gradients before it changes anything."""
        return self.nonfinite != "allow" or (self.clip is not None and self.clip.kind != "value")

    @cached_property
    def all_schedules(self) -> dict[str, Scheduled]:
        """The main optimizer's schedules by option, and the groups' by `group_key`."""
        found = {k: scheduled_option(x, k, self.optimizer) for k, x in self.schedules.items()}
        for index, entry in enumerate(self.groups):
            found |= {group_key(index, own.name): own for own in entry.schedules}
        return found

    @property
    def bases(self) -> dict[str, Any]:
        """The main optimizer's first values, and those of the groups' schedules."""
        return {**self.optimizer.options, **{k: x.base for k, x in self.all_schedules.items()}}

    def option(self, name: str) -> Number:
        """The declaration of one of the main optimizer's numbers, or of a scheduled one."""
        if name in self.all_schedules:
            return self.all_schedules[name].option
        return cast(Number, self.optimizer.rule.options[name])

    def rule_of(self, spec: OptimizerSpec) -> Rule:
        """The rule of one of this recipe's optimizers, inside the recipe's wrappers."""
        return wrapped(spec.rule, self.wrap)

    def optimizers(self) -> list[OptimizerSpec]:
        """The main optimizer, the groups' own, and the fallbacks of all those."""
        specs = [self.optimizer, *(entry.optimizer for entry in self.groups if entry.optimizer)]
        return specs + [fallback_spec(spec.rule.fallback) for spec in specs if spec.rule.fallback]

    def value_at(self, name: str, t: int) -> float:
        """A hyperparameter's value at 0-based update `t`, before any metric is reported."""
        if name not in (known := {*self.optimizer.rule.numbers, *self.all_schedules}):
            raise unknown("hyperparameter", name, known)
        base, t, own = self.bases[name], Count(0).check(t), self.all_schedules.get(name)
        return float(own.spec.at(NUMBERS, t, base) if own else base)

    def lr_at(self, t: int) -> float:
        """The base learning rate of 0-based update `t`."""
        return self.value_at("lr", t)

    def features(self) -> list[str]:
        """The sections beside `optimizer` that have an effect."""
        used = {
            "schedule": self.schedules,
            "groups": self.groups,
            "wrap": self.wrap,
            "clip": self.clip,
            "accumulate": self.accumulate > 1,
            "nonfinite": self.nonfinite != "allow",
            "state_dtype": self.state_dtype != "float32",
            "compensation": self.compensation != "int16",
            "lazy_rows": self.lazy_rows,
        }
        return [name for name, value in used.items() if value]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with every default written out, that loads back equal."""
        sections = {
            "optimizer": self.optimizer.to_dict()
            | ({"capturable": True} if self.capturable else {}),
            **written(self.schedules),
            "groups": [entry.to_dict() for entry in self.groups],
            "wrap": [spec.to_dict() for spec in self.wrap],
            "clip": self.clip and self.clip.to_dict(),
        }
        policies = {name: getattr(self, name) for name in POLICY_OPTIONS}
        for name in _WRITTEN_IF_SET:
            if policies[name] == POLICY_OPTIONS[name].default:
                del policies[name]
        return {name: section for name, section in sections.items() if section} | policies
