"""`optfactory check`."""

from typing import TYPE_CHECKING, Annotated

import typer

from optfactory import registry
from optfactory.cli.arguments import AsJson
from optfactory.cli.compare import choose_keras_backend
from optfactory.cli.output import note, print_json, say
from optfactory.errors import ArgumentError, unknown

if TYPE_CHECKING:
    from optfactory.testing.conformance import Check

_KINDS = ("optimizers", "builders", "backends")


def check(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="An optimizer, a backend, or module:rule.")
    ],
    backend: Annotated[
        list[str] | None, typer.Option(help="Check the optimizer on this backend only. Repeatable.")
    ] = None,
    optimizer: Annotated[
        list[str] | None, typer.Option(help="Check the backend with this rule only. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run the conformance suite on an optimizer or a backend."""
    from optfactory.testing.conformance import ConformanceError

    choose_keras_backend()
    results = []
    for each in _checks(name, backend or None, optimizer or None):
        try:
            each()
            failure = None
        except ConformanceError as error:
            failure = str(error)
        results.append({"check": each.name, "passed": not failure, "failure": failure})
        if not as_json:
            say(f"FAILED  {each}\n        {failure}" if failure else f"ok      {each}")
    failed = sum(not result["passed"] for result in results)
    if as_json:
        print_json(results)
    else:
        say(f"\n{len(results) - failed} passed, {failed} failed.")
    raise typer.Exit(1 if failed else 0)


def _checks(name: str, backends: list[str] | None, rules: list[str] | None) -> list["Check"]:
    from optfactory.testing import conformance

    is_backend = registry.claims("backends", registry.BACKEND_ALIASES.get(name.lower(), name))
    is_rule = name.lower() in registry.list_optimizers()
    if is_backend and not (is_rule and backends):
        if backends:
            raise ArgumentError(f"{name!r} is a backend. Narrow its checks with --optimizer.")
        return conformance.backend_checks(name, rules)
    known = {e.name for e in registry.entries() if e.kind.startswith(_KINDS)}
    if name.lower().replace("-", "_") not in known and not set(name) & set(".:@"):
        raise unknown("optimizer or backend", name, known)
    if rules:
        raise ArgumentError(f"{name!r} is no backend. Narrow its checks with --backend.")
    # A wrong name should fail before the frameworks are imported.
    conformance.rule_checks(name, ())
    if backends is None:
        backends, unusable = conformance.usable_backends()
        for skipped, reason in unusable.items():
            note(f"Not checked on {skipped}. {reason}")
    return conformance.rule_checks(name, backends)
