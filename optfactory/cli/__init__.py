"""The `optfactory` command. Each subcommand has a file, and imports what is heavy when it runs."""

import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from optfactory.cli import (
    check,
    compare,
    convert,
    describe,
    explain,
    listing,
    new_plugin,
    plugins,
    schema,
)
from optfactory.cli.output import note
from optfactory.errors import OptFactoryError

# The loader's advice names Python arguments.
_FLAGS = {
    "total_steps= when loading": "--total-steps",
    "steps_per_epoch= when loading": "--steps-per-epoch",
    "allow_imports=True": "--allow-imports",
}


class _CleanErrors(TyperGroup):
    """Exits with 2 on bad input, which leaves 1 for a check that ran and failed."""

    def invoke(self, ctx: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
                return super().invoke(ctx)
        except OptFactoryError as error:
            message = str(error)
            for advice, flag in _FLAGS.items():
                message = message.replace(advice, flag)
            note(f"Error: {message}")
            raise typer.Exit(2) from None


app = typer.Typer(
    cls=_CleanErrors,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("list")(listing.list_plugins)
app.command()(describe.describe)
app.command()(explain.explain)
app.command()(compare.compare)
app.command()(convert.convert)
app.command()(schema.schema)
app.command()(plugins.plugins)
app.command()(check.check)
app.command()(new_plugin.new_plugin)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib_metadata import version

        typer.echo(f"optfactory {version('optfactory')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """One optimizer spec, the same update on every framework."""


def main() -> None:
    """Run the command line."""
    app(prog_name="optfactory")
