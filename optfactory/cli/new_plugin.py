"""`optfactory new-plugin`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from optfactory.cli.output import say


def new_plugin(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The optimizer's or backend's name.")],
    backend: Annotated[
        bool, typer.Option("--backend", help="Write a backend, not a rule.")
    ] = False,
    directory: Annotated[Path, typer.Option(help="Where to create the package's folder.")] = Path(),
) -> None:
    """Write a package with a working plugin and its tests."""
    from optfactory.scaffold import write_plugin

    folder = write_plugin(name, "backend" if backend else "rule", directory)
    say(f"Wrote {folder}. Install and test it:\n")
    say(f"  cd {shlex.quote(str(folder))}")
    say('  pip install -e ".[test]"')
    say("  pytest")
