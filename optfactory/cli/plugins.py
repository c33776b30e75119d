"""`optfactory plugins`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Annotated

import typer

from optfactory import registry
from optfactory.cli.arguments import AsJson
from optfactory.cli.compare import choose_keras_backend
from optfactory.cli.output import print_json, print_table, progress, say

_IMPORTING = "Importing the plugins (--no-load skips this)"


def plugins(
    load: Annotated[
        bool | None,
        typer.Option(
            help="Import every plugin and framework, or none. By default, plugins are imported, "
            "and frameworks are only looked for."
        ),
    ] = None,
    catalog: Annotated[str | None, typer.Option(help="List this catalog's entries.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what each distribution provides, and what is wrong."""
    choose_keras_backend()
    if catalog is not None:
        return _list_catalog(catalog, as_json)
    from optfactory.inventory import inventory

    # What a plugin prints on import is no part of the result.
    with redirect_stdout(sys.stderr):
        found = inventory(load, iter if load is False else partial(progress, label=_IMPORTING))
    if as_json:
        print_json([item._asdict() for item in found])
    else:
        provided: dict[tuple[str, str], list[str]] = {}
        for item in found:
            owner = f"{item.distribution} {item.version}".strip()
            mark = "" if item.problem is None else f" ({item.status})"
            provided.setdefault((owner, item.kind), []).append(item.name + mark)
        print_table(("Distribution", "Kind", "Names"), [(*k, v) for k, v in provided.items()])
        # A missing framework is told once, not again for its twin.
        told = [i for i in found if i.is_fault or (i.problem and i.kind != "twins")]
        for problem in dict.fromkeys(f"{i.status}: {i.problem}" for i in told):
            say(f"\n{problem}")
    if any(item.is_fault for item in found):
        raise typer.Exit(1)


def _list_catalog(prefix: str, as_json: bool) -> None:
    from optfactory.catalogs import Catalog

    catalog: Catalog = registry.find("catalogs", prefix, Catalog)
    bare, at, owner = prefix.lower().partition("@")
    refusals = {f"{bare}.{name}{at}{owner}": catalog.refused.get(name) for name in catalog.names()}
    if as_json:
        return print_json([{"name": name, "refused": why} for name, why in refusals.items()])
    say(f"Native to {catalog.backend}, and not portable.\n")
    for name, why in refusals.items():
        say(f"{name}  (refused) {why}" if why else name)
