"""`optfactory check`."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from optfactory import registry
from optfactory.cli.arguments import AsJson
from optfactory.cli.compare import choose_keras_backend
from optfactory.cli.output import note, print_json, say
from optfactory.errors import ArgumentError, unknown

if TYPE_CHECKING:
    from optfactory.testing.conformance import Check


def check(
    name: Annotated[
        str,
        typer.Argument(metavar="NAME", help="A plugin's name, or module:rule."),
    ],
    options: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="Options of the optimizer, wrapper or schedule."),
    ] = None,
    backend: Annotated[
        list[str] | None, typer.Option(help="Check on this backend only. Repeatable.")
    ] = None,
    optimizer: Annotated[
        list[str] | None, typer.Option(help="Check the backend with this rule only. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run the conformance suite on an optimizer, wrapper, schedule or backend."""
    from optfactory.recipe.overrides import override_pairs
    from optfactory.testing.conformance import ConformanceError

    choose_keras_backend()
    if ":" in name:
        sys.path.insert(0, os.getcwd())
    results = []
    for each in _checks(name, dict(override_pairs(options)), backend or None, optimizer or None):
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


def _checks(
    name: str, options: dict[str, Any], backends: list[str] | None, rules: list[str] | None
) -> list["Check"]:
    from optfactory.testing import conformance

    is_optimizer = ":" in name or "." in name.partition("@")[0]
    is_optimizer = is_optimizer or bool(registry.claims(("optimizers", "builders"), name))
    if registry.claims("backends", name) and not (is_optimizer and backends):
        if backends or options:
            raise ArgumentError(f"{name!r} is a backend. Narrow its checks with --optimizer.")
        return conformance.backend_checks(name, rules)
    if not is_optimizer and not registry.claims(("wrappers", "schedules"), name):
        kinds = ("optimizers", "builders", "wrappers", "schedules", "backends")
        raise unknown("optimizer, schedule or backend", name, registry.names(kinds))
    if rules:
        raise ArgumentError(f"{name!r} is no backend. Narrow its checks with --backend.")
    checks = conformance.rule_checks if is_optimizer else conformance.schedule_checks
    if not is_optimizer and registry.claims("wrappers", name):
        checks = conformance.wrapper_checks
    # A wrong name or option should fail before the frameworks are imported.
    checks(name, (), options)
    if backends is None:
        backends, unusable = conformance.usable_backends()
        for skipped, reason in unusable.items():
            note(f"Not checked on {skipped}. {reason}")
    return checks(name, backends, options)
