"""A recipe's `wrap` section: the wrappers around each of its rules, from the innermost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from optfactory import lookup, registry
from optfactory.errors import ArgumentError, PluginError, at, shown
from optfactory.options import Frozen, check_given, split_keys, with_defaults
from optfactory.recipe.optimizer import checked_name
from optfactory.rules import Rule, Values, Wrapper, with_adjusted_step

MAX_WRAPPERS = 16


@dataclass(frozen=True)
class WrapperSpec:
    """A wrapper by name, with a value for every option."""

    name: str
    options: Frozen[Any]

    @cached_property
    def wrapper(self) -> Wrapper:
        return _find(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return WrapperSpec, (self.name, self.options)

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **self.options}


def _find(name: str) -> Wrapper:
    found = lookup.imported(name) if ":" in name else registry.find("wrappers", name)
    if not isinstance(found, Wrapper):
        raise PluginError(f"{name!r} should be a Wrapper, and is {shown(found)}.")
    return found


def parse_wrappers(section: Any, allow_imports: bool) -> tuple[WrapperSpec, ...]:
    """Check the `wrap` section: a name or a mapping, or a list of those."""
    listed = section if isinstance(section, list | tuple) else [section]
    if len(listed) > MAX_WRAPPERS:
        raise ArgumentError(f"Expected at most {MAX_WRAPPERS} wrappers, got {len(listed)}.")
    specs: list[WrapperSpec] = []
    for index, item in enumerate(listed):
        with at(index):
            head, given = split_keys({"name": item} if isinstance(item, str) else item, "name")
            expected = "a wrapper's name, as in {name: ema}"
            name = checked_name(head.get("name"), allow_imports, expected)
            wrapper = _find(name)
            if any(spec.wrapper is wrapper for spec in specs):
                raise ArgumentError(f"{name!r} is listed twice. Keep one.")
            options = with_defaults(wrapper.options, check_given(wrapper.options, given))
            specs.append(WrapperSpec(name, Frozen(options)))
    return tuple(specs)


def wrapped(rule: Rule, specs: Sequence[WrapperSpec]) -> Rule:
    """The rule inside these wrappers. Equal arguments give one object."""
    return _wrapped(rule, *((spec, spec.wrapper) for spec in specs)) if specs else rule


@cache
def _wrapped(rule: Rule, *layers: tuple[WrapperSpec, Wrapper]) -> Rule:
    # Steps are adjusted at the latest here, so that every wrapper sees the weights' real movement.
    rule = replace(rule, update=with_adjusted_step(rule.update), conventions={})
    for spec, wrapper in layers:
        outer = wrapper.wrap(rule, Values(**spec.options))
        if not isinstance(outer, Rule) or outer.options != rule.options:
            raise PluginError(f"The wrapper {spec.name!r} must return a Rule with equal options.")
        if lost := [name for name, slot in rule.state.items() if outer.state.get(name) is not slot]:
            raise PluginError(f"The wrapper {spec.name!r} replaces the rule's slot {lost[0]!r}.")
        # A run may gain a wrapper when it resumes.
        added = {name: replace(slot, optional=True) for name, slot in outer.state.items()}
        rule = replace(outer, state=added | dict(rule.state))
    return rule
