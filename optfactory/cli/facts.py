"""What is known of an optimizer or schedule, as plain data for `describe` and the docs."""

import inspect
from argparse import ArgumentParser
from collections.abc import Mapping
from typing import Any

from optfactory import registry
from optfactory.cli.output import cell
from optfactory.factory import find_native_builder
from optfactory.options import REQUIRED, Choice, Count, Number, Option, Switch
from optfactory.recipe.optimizer import parse_optimizer
from optfactory.recipe.schedules.declaration import Length, Schedule
from optfactory.rules import Rule, Wrapper

ARGUMENT_HEADERS = ("Argument", "Default", "Values", "Also spelled", "Meaning")
CONVENTION_HEADERS = ("Convention", "Defaults", "Adds", "Lacks", "Formula")


def rule_facts(name: str, convention: str | None = None) -> dict[str, Any]:
    """A portable optimizer's formula and arguments, and where each convention departs from it."""
    spec, _ = parse_optimizer({"name": name, "convention": convention}, allow_imports=True)
    rule, declared = spec.rule, spec.declared or spec.rule
    return {
        "name": spec.name,
        "kind": "optimizer",
        "convention": spec.convention,
        "summary": rule.summary,
        "formula": inspect.getdoc(rule.update) or "",
        "arguments": _arguments(rule.options),
        "betas": list(rule.betas),
        "state": {name: slot.when for name, slot in rule.state.items() if not slot.shared},
        "shared": [name for name, slot in rule.state.items() if slot.shared],
        "elementwise": rule.elementwise,
        "fallback": rule.fallback and rule.fallback.optimizer,
        "conventions": {other: _departures(declared, other) for other in declared.conventions},
    }


def native_facts(name: str, backend: str) -> dict[str, Any]:
    """The arguments that a single backend's builder declares."""
    builder = find_native_builder(name, backend)
    parser = ArgumentParser(add_help=False)
    builder.add_arguments(parser)
    return {
        "name": name,
        "kind": f"native optimizer for {backend}",
        "summary": inspect.cleandoc(builder.__doc__ or "").partition("\n")[0],
        "arguments": _arguments({a.dest: Option(a.default, a.help or "") for a in parser._actions}),
    }


def schedule_facts(name: str) -> dict[str, Any]:
    """A schedule's summary and arguments."""
    schedule = registry.find("schedules", name, Schedule)
    return {
        "name": name.strip().lower(),
        "kind": "schedule",
        "summary": schedule.summary,
        "arguments": _arguments(schedule.options),
    }


def wrapper_facts(name: str) -> dict[str, Any]:
    """A wrapper's summary, formula and arguments."""
    wrapper = registry.find("wrappers", name, Wrapper)
    return {
        "name": name.strip().lower(),
        "kind": "wrapper",
        "summary": wrapper.summary,
        "formula": inspect.getdoc(wrapper.wrap) or "",
        "arguments": _arguments(wrapper.options),
    }


def argument_rows(facts: Mapping[str, Any]) -> list[list[str]]:
    """The rows under `ARGUMENT_HEADERS`."""
    return [
        [name, "required" if about["required"] else cell(about["default"])]
        + [cell(about[key]) for key in ("values", "aliases", "doc")]
        for name, about in facts["arguments"].items()
    ]


def convention_rows(facts: Mapping[str, Any]) -> list[list[str]]:
    """The rows under `CONVENTION_HEADERS`."""
    return [
        [
            name,
            cell(departs["defaults"]) or "same",
            cell(departs["adds"]),
            cell(departs["lacks"]),
            departs["note"] or cell(departs["fixes"]) or "same",
        ]
        for name, departs in facts["conventions"].items()
    ]


def remarks(facts: Mapping[str, Any]) -> list[str]:
    """Sentences on what the tables do not show."""
    slots = [f"{k} (with {when})" if when else k for k, when in facts.get("state", {}).items()]
    sentences = {
        "betas": f"betas=({cell(facts.get('betas'))}) sets those together.",
        "state": f"State per parameter: {cell(slots)}.",
        "shared": f"Shared by all parameters: {cell(facts.get('shared'))}.",
        "fallback": f"Parameters that it does not suit are updated by {facts.get('fallback')}.",
    }
    return [sentence for key, sentence in sentences.items() if facts.get(key)]


def _arguments(options: Mapping[str, Option]) -> dict[str, Any]:
    return {
        name: {
            "default": None if option.default is REQUIRED else option.default,
            "required": option.default is REQUIRED,
            "values": _values(option),
            "aliases": list(option.aliases),
            "doc": option.doc,
        }
        for name, option in options.items()
    }


def _values(option: Option) -> str:
    if isinstance(option, Number):
        return option.expected().removeprefix("a ").removeprefix("number ")
    if isinstance(option, Count):
        bound = f" >= {option.low}" if option.low >= 0 else ""
        return "length" if isinstance(option, Length) else f"integer{bound}"
    if isinstance(option, Choice):
        return ", ".join(option.choices)
    return "true, false" if isinstance(option, Switch) else ""


def _departures(rule: Rule, convention: str) -> dict[str, Any]:
    other = rule.under(convention)
    usual = {**rule.constants, **{name: option.default for name, option in rule.options.items()}}
    defaults = {name: option.default for name, option in other.options.items()}
    return {
        "defaults": {k: v for k, v in defaults.items() if k in rule.options and v != usual[k]},
        "adds": {k: v for k, v in defaults.items() if k not in rule.options},
        "lacks": [name for name in rule.options if name not in other.options],
        "fixes": {k: v for k, v in other.constants.items() if v != usual.get(k)},
        "note": rule.conventions[convention].note,
    }
