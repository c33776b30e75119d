"""The entries of a recipe's `groups`: which parameters each selects, and what it sets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optfactory.errors import ArgumentError, as_text, at, shown, unknown
from optfactory.options import (
    Choice,
    Count,
    Frozen,
    Number,
    Option,
    Switch,
    check_given,
    spelled,
    split_keys,
)
from optfactory.recipe.optimizer import OptimizerSpec, fallback_spec, parse_optimizer
from optfactory.recipe.parameters import NORM_KINDS
from optfactory.recipe.schedules.sections import Scheduled, parse_schedules, written
from optfactory.recipe.schedules.spec import RunLength

LAYER_KINDS = ("linear", "conv", "recurrent", "embedding", "norm")
# The last two are PyTorch models' marks: `param._no_weight_decay` or a `param._optim` whose
# weight_decay is 0, and `model.no_weight_decay()`.
FINER_KINDS = (*NORM_KINDS, "no_decay_attribute", "no_decay_method")
MAX_PATTERN_LENGTH = 500
_UNKNOWN = RunLength()


@dataclass(frozen=True, kw_only=True)
class Texts(Option):
    """One piece of text or a list of them, optionally from fixed `choices`."""

    choices: tuple[str, ...] = ()
    regex: bool = False

    def check(self, value: Any) -> Any:
        listed = value if isinstance(value, list | tuple) and value else [value]
        return tuple(self._check_one(text) for text in listed)

    def _check_one(self, text: Any) -> Any:
        if self.choices:
            return Choice("", choices=self.choices).check(text)
        if not isinstance(text, str) or not 0 < len(text) <= MAX_PATTERN_LENGTH:
            raise ArgumentError(
                f"Expected a pattern of 1 to {MAX_PATTERN_LENGTH} characters, got {shown(text)}. "
                "Put it in quotes."
            )
        try:
            return re.compile(text).pattern if self.regex else text
        except (re.error, OverflowError, RecursionError) as error:
            raise ArgumentError(f"{shown(text)} is not a regular expression: {error}.") from None

    def schema(self) -> dict[str, Any]:
        one = {"enum": list(self.choices)} if self.choices else {"type": "string"}
        return {"anyOf": [one, {"type": "array", "items": one, "minItems": 1}]}


@dataclass(frozen=True, kw_only=True)
class Levels(Texts):
    """A list of globs, in which a nested list holds several for one level."""

    def _check_one(self, text: Any) -> Any:
        if isinstance(text, list | tuple) and text:
            return Texts(None).check(text)
        return super()._check_one(text)

    def schema(self) -> dict[str, Any]:
        level = super().schema()
        return {"anyOf": [{"type": "string"}, {"type": "array", "items": level, "minItems": 1}]}


@dataclass(frozen=True, kw_only=True)
class Label(Option):
    """One piece of text."""

    def check(self, value: Any) -> Any:
        if not isinstance(value, str) or not value:
            raise ArgumentError(f"Expected some text, got {shown(value)}.")
        return value

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "minLength": 1}


@dataclass(frozen=True, kw_only=True)
class Dtype(Choice):
    """A choice that may also be given as a framework's dtype of that name."""

    def check(self, value: Any) -> Any:
        return super().check(getattr(value, "__name__", as_text(value)).removeprefix("torch."))


SELECTORS: dict[str, Option] = {
    "match": Texts(None, "Globs on the whole dotted name."),
    "regex": Texts(None, "Regular expressions, searched for in the name.", regex=True),
    "exclude": Texts(None, "Globs for names to leave out."),
    "kind": Texts(None, "Kinds of owning layer.", choices=LAYER_KINDS + FINER_KINDS),
    "min_ndim": Count(0, "Fewest dimensions."),
    "max_ndim": Count(0, "Most dimensions."),
}
GROUP_POLICIES: dict[str, Option] = {
    "state_dtype": Dtype(
        "float32",
        "How slots with one value a weight are stored. int8 is scaled block by block.",
        choices=("float32", "bfloat16", "int8"),
    ),
    "compensation": Dtype(
        "int16",
        "What keeps the small updates of 16-bit weights: two bytes, one, or rounding at random.",
        choices=("int16", "int8", "stochastic"),
    ),
    "lazy_rows": Switch(False, "Leave alone the rows that a sparse gradient does not list."),
}
"""The keys of a recipe that a group may also set for itself."""
EFFECTS: dict[str, Option] = {
    **GROUP_POLICIES,
    "lr_scale": Number(1.0, "Factor on the learning rate, after any schedule."),
    "frozen": Switch(False, "Never update these parameters, and keep no state for them."),
    "layer_decay": Number(1.0, "Factor on the rate per layer below the last.", high=1, above=True),
    "layers": Levels(
        None,
        "Globs from the first layer to the last; # is a layer's number. group_matcher asks timm.",
    ),
    "stack": Texts(None, "What each leading axis counts.", choices=("layers", "experts", "none")),
    "optional": Switch(False, "Matching nothing is no error."),
    "name": Label(None, "What logs call these parameters' group, on PyTorch."),
}


@dataclass(frozen=True)
class GroupEntry:
    """One entry. A parameter must pass all its selectors, and one of each selector's list.

    `stated` names the options that its `optimizer` section sets, and does not leave to defaults.
    """

    selectors: Frozen[Any]
    effects: Frozen[Any]
    options: Frozen[Any]
    optimizer: OptimizerSpec | None = None
    stated: frozenset[str] = frozenset()
    schedules: tuple[Scheduled, ...] = ()

    @property
    def selects_by_shape(self) -> bool:
        return "min_ndim" in self.selectors or "max_ndim" in self.selectors

    def to_dict(self) -> dict[str, Any]:
        own = {**self.selectors, **self.effects, **self.options}
        plain: dict[str, Any] = {key: _with_lists(value) for key, value in own.items()}
        if self.optimizer:
            unstated = self.optimizer.options.keys() - self.stated
            plain["optimizer"] = {
                key: value for key, value in self.optimizer.to_dict().items() if key not in unstated
            }
        return plain | written({own.name: own.spec for own in self.schedules})


def group_key(index: int, name: str) -> str:
    """What an option is called when the entry at `index` schedules it."""
    return f"group{index}_{name}"


def _with_lists(value: Any) -> Any:
    return [_with_lists(item) for item in value] if isinstance(value, tuple) else value


def parse_entries(
    sections: Any, main: OptimizerSpec, allow_imports: bool, run: RunLength = _UNKNOWN
) -> tuple[GroupEntry, ...]:
    """Check the `groups` section."""
    if not isinstance(sections, list | tuple):
        raise ArgumentError(f"Expected a list of entries, got {shown(sections)}.")
    in_use = {main.name: main}
    if main.rule.fallback:
        fallback = fallback_spec(main.rule.fallback)
        in_use[fallback.name] = fallback
    entries = []
    for index, section in enumerate(sections):
        with at(index):
            entries.append(_parse_entry(section, list(in_use.values()), allow_imports, run))
        if other := entries[-1].optimizer:
            in_use.setdefault(other.name, other)
    return tuple(entries)


def _parse_entry(
    section: Any, in_use: Sequence[OptimizerSpec], allow_imports: bool, run: RunLength
) -> GroupEntry:
    selectors, rest = split_keys(section, *SELECTORS)
    effects, rest = split_keys(rest, *EFFECTS)
    timing, rest = split_keys(rest, "schedule", "schedules")
    head, given = split_keys(rest, "optimizer")
    other, stated = None, set[str]()
    if head:
        with at("optimizer"):
            other, stated = parse_optimizer(head["optimizer"], allow_imports)
            if other.declared is None:
                raise ArgumentError(f"{other.name!r} is native, so it cannot run one group.")
    candidates = [other] if other else in_use
    by_owner: dict[int, dict[Any, Any]] = {}
    for key, value in given.items():
        by_owner.setdefault(_owner(key, candidates), {})[key] = value
    options = {k: v for i, own in by_owner.items() for k, v in candidates[i].normalise(own).items()}
    # As without a schedule, a rate that the entry does not state is the main optimizer's.
    bases = ({} if "lr" in stated else {"lr": in_use[0].options["lr"]}) | options
    timing = {key: section for key, section in timing.items() if section is not None}
    found = parse_schedules(timing, lambda key: candidates[_owner(key, candidates)], run)
    schedules = tuple(_starting_at(x, bases.get(name, x.base)) for name, x in sorted(found.items()))
    if "layers" in effects and "layer_decay" not in effects:
        raise ArgumentError("'layers' orders the layers for 'layer_decay', which is missing.")
    if not (options or other or schedules or effects.keys() - {"optional"}):
        raise ArgumentError("This entry sets nothing. Add a hyperparameter, lr_scale or frozen.")
    selectors, effects = check_given(SELECTORS, selectors), check_given(EFFECTS, effects)
    if "stack" in effects:
        _check_stack(effects["stack"], selectors)
    return GroupEntry(
        Frozen(selectors), Frozen(effects), Frozen(options), other, frozenset(stated), schedules
    )


def _starting_at(own: Scheduled, base: Any) -> Scheduled:
    with at(own.name):
        return own._replace(base=own.option.check(base))


def _check_stack(counted: tuple[str, ...], selectors: dict[str, Any]) -> None:
    if selectors.keys() & {"kind", "min_ndim", "max_ndim"}:
        raise ArgumentError("'stack' changes kinds and dimensions, so select by name.")
    if "layers" in counted[1:] or ("none" in counted and len(counted) > 1):
        raise ArgumentError("In 'stack', only the first axis can be layers, and none stands alone.")


def _owner(key: Any, candidates: Sequence[OptimizerSpec]) -> int:
    """The position of the first optimizer that has this hyperparameter."""
    for position, spec in enumerate(candidates):
        if spelled(key) in spec.rule.spellings or (spelled(key) == "betas" and spec.rule.betas):
            return position
    known = {name for spec in candidates for name in spec.rule.options}
    with at(str(key)):
        raise unknown(
            "key", key, {*SELECTORS, *EFFECTS, "optimizer", "schedule", "schedules", *known}
        )
