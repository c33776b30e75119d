"""The rule declaration: the contract between an optimizer's author and every backend."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

from optfactory.errors import ArgumentError, PluginError, at, shown
from optfactory.options import Number, Option, Switch, as_mapping, check_given, spelled, spellings
from optfactory.rules.namespace import Array, Namespace, Values
from optfactory.rules.unsupported import BY_FRAMEWORK, Unsupported

Update: TypeAlias = tuple[Array, dict[str, Array]]
"""The increment to add to the parameter, and the new value of each state slot that changed."""

Formula: TypeAlias = Callable[[Namespace, Array, Array, Values, Values], Update]
Shape: TypeAlias = tuple[int, ...]

EXECUTION_HINTS = ("foreach", "fused", "capturable", "differentiable")
RESERVED_SLOTS = ("step", "compensation", "grad_sum", "micro_batches")
# What `build`, a recipe or a parameter group reads for itself.
_RESERVED_OPTIONS = (
    *EXECUTION_HINTS,
    *("name", "convention", "backend", "engine", "state_dtype", "params", "lr_scale", "frozen"),
    *("compensation", "lazy_rows"),
)
_MAXIMIZE = Switch(False, "Ascend the objective instead of descending it.")


@dataclass(frozen=True)
class Slot:
    """One piece of state. By default it holds one value for each weight, and starts at 0.

    Attributes:
        initial: The starting value, the name of the option that holds it, or a function of the
            options.
        when: The slot exists only while this option is on or not zero, and is None otherwise.
        scalar: One number for the parameter. It may depend on `h` and on reductions.
        shared: With `scalar`, one number for all of the rule's parameters. It may depend on `h`,
            on other shared slots and on `xp.total`.
        weights: The slot starts as the parameter, and is never made compact.
        shape: In a matrix rule, maps the parameter's shape to the slot's, or to None for no slot.
        options: The static options that `shape` also gets, as keywords.
        per_layer: In a stack of layers or experts, `shape` maps one layer's shape, and the slot
            starts with the stack's axes.
        decay: For an average of signed values, the option that it is multiplied by, so that int8
            state can keep a slow one from drifting.
        pauses: If `when` is scheduled and one of these options is on, `h.pausing` tells the rule
            to leave the slot alone while `when` is zero.
        optional: A saved state may lack the slot, which then starts afresh.
        exact: The slot is never made compact, because its rounding errors would add up.
    """

    initial: float | str | Callable[[Mapping[str, Any]], float] = 0.0
    when: str | None = None
    scalar: bool = False
    shape: Callable[..., Shape | None] | None = None
    decay: str | None = None
    pauses: tuple[str, ...] = ()
    shared: bool = False
    weights: bool = False
    options: tuple[str, ...] = ()
    optional: bool = False
    per_layer: bool = False
    exact: bool = False


class MeanSquare(Slot):
    """RMSprop's average of squares. Compact state stores it as the variance around `mean`."""

    name, mean = "square_avg", "grad_avg"


@dataclass(frozen=True)
class Convention:
    """How one framework's optimizer differs from the rule: data alone.

    `defaults` replaces defaults. `constants` fixes formula switches, or options that the
    framework lacks. `options` adds what only that framework has. `unsupported` lists the
    framework's arguments that the rule cannot honour. `fallback` replaces the rule's.
    """

    defaults: Mapping[str, Any] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Option] = field(default_factory=dict)
    note: str = ""
    unsupported: Mapping[str, Unsupported] = field(default_factory=dict)
    fallback: "Fallback | None" = None


@dataclass(frozen=True)
class Fallback:
    """The optimizer, by name, for parameters on which `when(parameter_info)` is true.

    It takes over the rule's values of `options`. `arguments` maps more of its arguments to the
    rule's options that hold them. While the switch `unless` is on, it gets no parameter.
    It follows its own `convention`.
    """

    optimizer: str
    when: Callable[[Any], bool]
    arguments: Mapping[str, str] = field(default_factory=dict)
    unless: str | None = None
    options: tuple[str, ...] = ("lr", "weight_decay", "maximize")
    convention: str | None = None

    @property
    def section(self) -> dict[str, str | None]:
        """The optimizer, as a recipe names it."""
        return {"name": self.optimizer, "convention": self.convention}

    @property
    def own_options(self) -> set[str]:
        """The rule's options that concern only the fallback. They are static."""
        renamed = {option for key, option in self.arguments.items() if option != key}
        return renamed | {self.unless} if self.unless else renamed

    def given(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The `arguments`, for these values of the rule's options."""
        return {key: options[option] for key, option in self.arguments.items()}


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """An optimizer, written once.

    `update(xp, grad, param, state, h)` is a pure function; its docstring is the formula that
    `optfactory describe` shows. `h` holds every option and constant, and `h.t`, the parameter's
    update number from 1. The function may branch on switches and constants, never on numbers.
    Every rule gains the option `maximize`, which the engines apply.

    `constants` are formula switches that only conventions set. `native_names` gives, by backend,
    the names under which the built optimizer shows its options. A rule that is not `elementwise`
    gets whole tensors, laid out as PyTorch does (`[out, in, *kernel]`), and is not fused,
    unless it is `norms_only`: elementwise but for `xp.sum`, `mean`, `norm` and `total`.
    With `keeps_layout`, PyTorch, Chainer and NumPy give it a transposed weight as that is stored,
    so that its slots are laid out as those of the framework's own optimizer.

    `eval_weights(xp, param, state, h)` returns the weights to evaluate and ship, if those are not
    the ones that training steps.

    `added_options` names the static options that earlier releases of the rule lacked. PyTorch's
    groups leave one out while it has its default, so that older checkpoints still fit them.
    """

    plugin_kind: ClassVar[str] = "optimizers"

    update: Formula
    options: Mapping[str, Option]
    summary: str = ""
    state: Mapping[str, Slot] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    conventions: Mapping[str, Convention] = field(default_factory=dict)
    native_names: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    elementwise: bool = True
    fallback: Fallback | None = None
    norms_only: bool = False
    eval_weights: Callable[[Namespace, Array, Values, Values], Array] | None = None
    added_options: tuple[str, ...] = ()
    only_at_default: Mapping[str, Unsupported] = field(default_factory=dict)
    """Arguments of the authors' package that the rule lacks."""
    where_unstated: Mapping[str, Any] = field(default_factory=dict)
    """An option's value for the group dicts that leave it out, if only other dicts state it."""
    keeps_layout: bool = False
    estimates_lr: bool = False
    """Whether `lr` is a factor on a rate that the rule finds, which other rules cannot share."""
    interface: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "elementwise", self.elementwise and not self.norms_only)
        object.__setattr__(self, "options", {**self.options, "maximize": _MAXIMIZE})
        if not isinstance(self.options.get("lr"), Number):
            raise PluginError("A rule needs an option 'lr' that is a Number.")
        for name in (*self.options, *self.state):
            if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name in ("t", *RESERVED_SLOTS):
                raise PluginError(
                    f"A rule cannot have an option or slot named {name!r}. "
                    "A name is in lower case, and none that optfactory uses."
                )
        if reserved := self.spellings.keys() & _RESERVED_OPTIONS:
            name = min(reserved)
            raise PluginError(f"A rule cannot have an option named {name!r}: optfactory reads it.")
        for name, slot in self.state.items():
            if fault := self._slot_fault(slot):
                raise PluginError(f"The slot {name!r} {fault}.")

    def _slot_fault(self, slot: Slot) -> str | None:
        for option in (slot.when, slot.initial, slot.decay, *slot.options):
            if isinstance(option, str) and option not in {**self.options, **self.constants}:
                return f"names the unknown option {option!r}"
        if moving := set(slot.options) & set(self.numbers):
            return f"takes its shape from {min(moving)!r}, which must be static, as a Count is"
        faults = {
            "has a shape, so set elementwise=False": slot.shape and self.elementwise,
            "has a shape, so the rule is not norms_only": slot.shape and self.norms_only,
            "has options, and no shape that takes them": slot.options and not slot.shape,
            "is per_layer, and has no shape": slot.per_layer and not slot.shape,
            "is shared, so set scalar=True": slot.shared and not slot.scalar,
            "starts as the weights, so it takes no initial, scalar or shape": slot.weights
            and (slot.initial or slot.scalar or slot.shape),
        }
        return next(filter(faults.get, faults), None)

    @property
    def fusable(self) -> bool:
        """Whether the rule is elementwise, but for any reductions."""
        return self.elementwise or self.norms_only

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        """The options that are kernel arguments, and so may be scheduled or traced."""
        static = self.fallback.own_options if self.fallback else ()
        return tuple(
            name
            for name, option in self.options.items()
            if isinstance(option, Number) and option.default is not None and name not in static
        )

    @cached_property
    def betas(self) -> tuple[str, ...]:
        """The options that `betas=` sets, in order."""
        names = tuple(sorted(name for name in self.numbers if re.fullmatch(r"beta\d", name)))
        return names if len(names) > 1 else ()

    @cached_property
    def spellings(self) -> dict[str, str]:
        """Every accepted spelling, mapped to its option's name."""
        return spellings(self.options)

    @cached_property
    def _by_convention(self) -> dict[str, "Rule"]:
        return {name: self._derive(changes) for name, changes in self.conventions.items()}

    def _derive(self, changes: Convention) -> "Rule":
        kept = {name: o for name, o in self.options.items() if name not in changes.constants}
        options = {**kept, **changes.options}
        for name, default in changes.defaults.items():
            options[name] = replace(options[name], default=default)
        constants = {**self.constants, **changes.constants}
        constants = {name: value for name, value in constants.items() if name not in options}
        fallback = changes.fallback or self.fallback
        return replace(
            self, options=options, constants=constants, fallback=fallback, conventions={}
        )

    def under(self, convention: str | None) -> "Rule":
        """Return the rule as the framework of that name defines it."""
        if convention is None:
            return self
        if convention not in self.conventions:
            tested = ", ".join(self.conventions) or "none"
            raise ArgumentError(
                f"This optimizer has no convention {shown(convention)}. A convention exists only "
                f"where it is tested against that framework's own optimizer. It has: {tested}."
            )
        return self._by_convention[convention]

    def normalise(self, given: Any, convention: str | None = None) -> dict[str, Any]:
        """Return the given arguments, checked, under their canonical names."""
        rule = self.under(convention)
        arguments: dict[Any, Any] = {}
        for key, value in as_mapping(given).items():
            name = spelled(key)
            with at(str(key)):
                if name in EXECUTION_HINTS:
                    _check_hint(name, value)
                elif name == "betas" and rule.betas:
                    arguments |= rule._split_betas(value, given)
                elif name in rule.spellings:
                    arguments[key] = value
                elif not self._is_unused_default(name, value, convention):
                    self._refuse_foreign(name, convention)
                    arguments[key] = value
        return check_given(rule.options, arguments, "argument")

    def _split_betas(self, betas: Any, given: Mapping[Any, Any]) -> dict[str, Any]:
        if sum(spelled(key) == "betas" for key in given) > 1:
            raise ArgumentError("'betas' is given twice. Keep one.")
        if isinstance(betas, str) and len(words := re.findall(r"[^\s,()\[\]]+", betas)) > 1:
            betas = words
        listed = hasattr(betas, "__len__") and not isinstance(betas, str | Mapping)
        if not listed or getattr(betas, "ndim", 1) != 1 or not 2 <= len(betas) <= len(self.betas):
            raise ArgumentError(f"Expected [{', '.join(self.betas)}], got {shown(betas)}.")
        values = dict(zip(self.betas, betas, strict=False))
        for key in given:
            if (name := self.spellings.get(spelled(key))) in values:
                raise ArgumentError(f"'betas' and {key!r} both set {name}. Keep one.")
        return check_given(self.options, values)

    def unsupported(self, convention: str) -> dict[str, Unsupported]:
        """That framework's arguments which are accepted only at their defaults."""
        return {**BY_FRAMEWORK.get(convention, {}), **self.conventions[convention].unsupported}

    def _is_unused_default(self, name: str, value: Any, convention: str | None) -> bool:
        argument = self.unsupported(convention).get(name) if convention else None
        argument = argument or self.only_at_default.get(name)
        return argument is not None and argument.is_default(value)

    def _refuse_foreign(self, name: str, convention: str | None) -> None:
        """Explain a name that the chosen formula lacks, if it is known elsewhere."""
        if name in self.spellings:
            raise ArgumentError(f"The {convention} convention's formula has no {name!r}.")
        owners = [key for key, rule in self._by_convention.items() if name in rule.spellings]
        if owners:
            owner = self._by_convention[owners[0]]
            raise ArgumentError(
                f"{name!r} belongs to another formula. {owner.options[owner.spellings[name]].doc} "
                f"To use it, pass {' or '.join(f'convention={key!r}' for key in owners)}."
            )
        if argument := self.only_at_default.get(name):
            raise ArgumentError(f"{name!r} is not supported. {argument.advice}")
        for key in self.conventions:
            if argument := self.unsupported(key).get(name):
                raise ArgumentError(f"{key}'s {name!r} is not supported. {argument.advice}")


def _check_hint(name: str, value: Any) -> None:
    """`foreach` and `fused` only choose an implementation. The other two promise behaviour."""
    if name in ("foreach", "fused") or not (value and Switch(False).check(value)):
        return
    if name == "capturable":
        raise ArgumentError("capturable=True concerns all groups. Give it to the main optimizer.")
    raise ArgumentError(
        f"{name}=True is not supported. For that, build the framework's own optimizer, "
        "such as 'torch.Adam'."
    )
