"""`optfactory convert`: write the recipe that another tool's config stands for."""

from pathlib import Path
from typing import Annotated, Any

import typer

from optfactory.cli.arguments import AsJson, DialectName, Overrides, StepsPerEpoch, TotalSteps
from optfactory.cli.output import cell, json_text, note, print_json, say, yaml_text
from optfactory.errors import ArgumentError, at

_STATUSES = ("used", "defaulted", "no effect", "caution")
_WRITERS = {".yaml": yaml_text, ".yml": yaml_text, ".json": json_text}


def convert(
    file: Annotated[Path, typer.Argument(help="Another tool's YAML, TOML or JSON config.")],
    overrides: Overrides = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A new .yaml or .json file. Default: standard output."),
    ] = None,
    dialect: DialectName = None,
    total_steps: TotalSteps = None,
    steps_per_epoch: StepsPerEpoch = None,
    as_json: AsJson = False,
) -> None:
    """Write the recipe that another tool's config stands for, and report what each key did."""
    from optfactory.recipe.loading import read_source, run_length

    run = run_length(total_steps, steps_per_epoch)
    recipes, imported = read_source(file, dialect, run, overrides, allow_imports=False)
    written = {name: recipe.to_dict() for name, recipe in recipes.items()}
    data = written["default"] if list(written) == ["default"] else {"optimizers": written}
    notes = sorted(imported.notes, key=lambda one: _STATUSES.index(one.status))
    if output:
        _write(output, data)
    if as_json:
        keys = [one._asdict() for one in notes]
        print_json({"dialect": imported.dialect, "recipe": data, "keys": keys})
        return
    if not output:
        say(yaml_text(data).rstrip())
    note(f"Read as {imported.dialect}.")
    for one in notes:
        value = "" if one.status == "caution" else f" = {cell(one.value) or '(empty)'}"
        note(f"  {one.status:<9}  {one.key}{value}{f'  ({one.reason})' if one.reason else ''}")


def _write(path: Path, data: Any) -> None:
    with at(source=str(path)):
        if path.suffix.lower() not in _WRITERS:
            raise ArgumentError("The output's name must end in .yaml, .yml or .json.")
        text = _WRITERS[path.suffix.lower()](data)
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise ArgumentError(f"Cannot create the file: {error.strerror}.") from None
