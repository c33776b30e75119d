"""A recipe's optimizer section: a name, a convention, and a value for every option."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from optfactory import lookup
from optfactory.errors import ArgumentError, at, shown
from optfactory.options import Frozen, Switch, spelled, split_keys, with_defaults
from optfactory.rules import Fallback, Rule

CONVENTION_ALIASES = {"pytorch": "torch", "jax": "optax"}


@dataclass(frozen=True)
class OptimizerSpec:
    """An optimizer by name. A native one has no `rule`, and checks its own options when built."""

    name: str
    options: Frozen[Any]
    convention: str | None = None

    def __post_init__(self) -> None:
        if self.name == "muon" and "ns_dtype" not in self.options:  # A pickle of release 0.1.0.
            options = Frozen(with_defaults(self.rule.options, self.options))
            object.__setattr__(self, "options", options)

    @cached_property
    def declared(self) -> Rule | None:
        """The rule before any convention, or None for a native optimizer."""
        return lookup.find_rule(self.name)

    @cached_property
    def rule(self) -> Rule:
        if self.declared is None:
            raise ArgumentError(
                f"{self.name!r} is native to one backend, so it has no portable formula."
            )
        return self.declared.under(self.convention)

    def __reduce__(self) -> tuple[Any, ...]:
        return OptimizerSpec, (self.name, self.options, self.convention)

    def normalise(self, given: Any) -> dict[str, Any]:
        """Check arguments meant for this optimizer, and return them under canonical names."""
        return (self.declared or self.rule).normalise(given, self.convention)

    def with_options(self, values: Mapping[str, Any]) -> "OptimizerSpec":
        """Return a copy with these values, which are already checked."""
        changed = replace(self, options=Frozen({**self.options, **values}))
        changed.__dict__["declared"] = self.declared
        return changed

    def to_dict(self) -> dict[str, Any]:
        convention = {"convention": self.convention} if self.convention else {}
        return {"name": self.name, **convention, **copy.deepcopy(dict(self.options))}


def parse_optimizer(section: Any, allow_imports: bool) -> tuple[OptimizerSpec, set[str]]:
    """Check an optimizer section. Also return the options that it states itself."""
    named = {"name": section} if isinstance(section, str) else section
    head, given = split_keys(named, "name", "convention")
    with at("name"):
        name = checked_name(head.get("name"), allow_imports, "an optimizer's name, such as 'adamw'")
        declared = lookup.find_rule(name)
    with at("convention"):
        convention = _convention_name(head.get("convention"))
        if declared is None and convention:
            raise ArgumentError(f"{name!r} is native, so it follows its own framework's formula.")
        rule = declared and declared.under(convention)
    if declared is None or rule is None:
        return OptimizerSpec(name, Frozen({str(k): v for k, v in given.items()})), set(given)
    values = declared.normalise(given, convention)
    return OptimizerSpec(name, Frozen(with_defaults(rule.options, values)), convention), set(values)


def fallback_spec(fallback: Fallback) -> OptimizerSpec:
    """A fallback's optimizer, at its defaults. The rule names it, so it may be an import."""
    return parse_optimizer(fallback.section, allow_imports=True)[0]


def parse_main_optimizer(section: Any, allow_imports: bool) -> tuple[OptimizerSpec, bool]:
    """Check a recipe's own optimizer section. Also return whether it is `capturable`."""
    if not isinstance(section, Mapping):
        return parse_optimizer(section, allow_imports)[0], False
    rest, capturable = without_capturable(section)
    spec = parse_optimizer(rest, allow_imports)[0]
    if spec.declared is None:  # A native optimizer reads that itself.
        return parse_optimizer(section, allow_imports)[0], False
    return spec, bool(capturable)


def without_capturable(given: Mapping[Any, Any]) -> tuple[dict[Any, Any], bool | None]:
    """The other arguments, and `capturable` if it is given. It concerns all groups alike."""
    own, rest = split_keys(given, "capturable")
    with at("capturable"):
        value = own.get("capturable")
        return rest, None if value is None else Switch(False).check(value)


def checked_name(name: Any, allow_imports: bool, expected: str) -> str:
    """A plugin's name, or `module:attribute`, as recipes store it."""
    if not isinstance(name, str):
        raise ArgumentError(f"Expected {expected}, got {shown(name)}.")
    if ":" in name and not allow_imports:
        raise ArgumentError(
            f"{shown(name)} would import a module, and so run its code. If you trust the recipe, "
            "load it with allow_imports=True."
        )
    return name.strip() if re.search("[:.]", name) else name.strip().lower()


def _convention_name(name: Any) -> str | None:
    if name is None:
        return None
    word = spelled(name) if isinstance(name, str) else shown(name)
    return CONVENTION_ALIASES.get(word, word)
