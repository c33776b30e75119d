"""`optfactory describe`."""

from typing import Annotated, Any

import typer

from optfactory import registry
from optfactory.cli.arguments import AsJson
from optfactory.cli.output import print_json, print_records, say
from optfactory.errors import ArgumentError, unknown


def describe(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An optimizer, wrapper or schedule.")],
    convention: Annotated[
        str | None, typer.Option(help="Show the arguments as this framework has them.")
    ] = None,
    backend: Annotated[str, typer.Option(help="The backend of a native optimizer.")] = "",
    as_json: AsJson = False,
) -> None:
    """Show an optimizer's formula, arguments and conventions."""
    facts = _facts(name, convention, backend and registry.backend_name(backend))
    if as_json:
        print_json(facts)
    else:
        _show(facts)


def _facts(name: str, convention: str | None, backend: str) -> dict[str, Any]:
    from optfactory import lookup
    from optfactory.cli import facts

    kinds = ("optimizers", "builders", "wrappers", "schedules")
    known = [entry for entry in registry.entries() if entry.kind.startswith(kinds)]
    claimed = {e.kind for e in known if e in registry.claims(e.kind, name)}
    if not claimed and not set(name) & set(".:"):
        raise unknown("optimizer or schedule", name, {entry.name for entry in known})
    is_optimizer = claimed not in ({"schedules"}, {"wrappers"})
    if is_optimizer and lookup.find_rule(name):
        return facts.rule_facts(name, convention)
    if convention:
        raise ArgumentError(f"{name!r} has no conventions: only portable optimizers do.")
    if not is_optimizer:
        return (facts.wrapper_facts if "wrappers" in claimed else facts.schedule_facts)(name)
    prefix = name.partition(".")[0].lower()
    homes = sorted(kind.removeprefix("builders.") for kind in claimed - {"wrappers", "schedules"})
    homes += {registry.BACKEND_ALIASES.get(prefix, prefix)} & set(registry.list_backends())
    return facts.native_facts(name, backend or next(iter(homes), "pytorch"))


def _show(facts: dict[str, Any]) -> None:
    from textwrap import indent

    from optfactory.cli.facts import (
        ARGUMENT_HEADERS,
        CONVENTION_HEADERS,
        argument_rows,
        convention_rows,
        remarks,
    )

    convention = facts.get("convention")
    under = f", under the {convention} convention" if convention else ""
    say(f"{facts['name']} ({facts['kind']}{under}). {facts['summary']}".strip())
    if facts.get("formula"):
        say(f"\n{indent(facts['formula'], '    ')}")
    if convention and (departure := facts["conventions"][convention]["note"]):
        say(f"\nUnder {convention}: {departure}")
    if facts["arguments"]:
        say()
        print_records(ARGUMENT_HEADERS, argument_rows(facts))
    if sentences := remarks(facts):
        say("\n" + "\n".join(sentences))
    if facts.get("conventions"):
        say("\nWhere each framework departs from the default. Choose one with convention=.\n")
        print_records(CONVENTION_HEADERS, convention_rows(facts))
