"""`optfactory list`."""

from typing import Annotated

import typer

from optfactory import registry
from optfactory.cli.arguments import AsJson
from optfactory.cli.output import print_json, say_wrapped

_KINDS = ("wrappers", "backends", "schedules", "observers", "dialects", "catalogs")


def list_plugins(
    backend: Annotated[
        str | None, typer.Option(help="Also list the optimizers that only this backend has.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the optimizers, backends and schedules."""
    names = {"optimizers": registry.list_optimizers(backend)}
    names |= {kind: registry.names(kind) for kind in _KINDS}
    if as_json:
        return print_json(names)
    for kind, listed in names.items():
        if listed:
            say_wrapped(", ".join(listed), f"{kind:<12}")
