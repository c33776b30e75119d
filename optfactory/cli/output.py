"""How commands write: results to stdout, remarks and progress to stderr, and never as markup."""

import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import StringIO
from shutil import get_terminal_size
from textwrap import fill
from typing import Any, TypeVar

import typer

Item = TypeVar("Item")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _printable(text: object) -> str:
    """Spell out control characters, so that a name in a file cannot steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def say(text: object = "") -> None:
    """Write a line of the result."""
    typer.echo(_printable(text))


def say_wrapped(text: str, lead: str) -> None:
    """Write a paragraph that hangs from `lead`, and fits the terminal."""
    say(
        fill(
            text,
            get_terminal_size().columns,
            initial_indent=lead,
            subsequent_indent=" " * len(lead),
        )
    )


def note(text: object) -> None:
    """Write a line that is no part of the result."""
    typer.echo(_printable(text), err=True)


def print_json(data: Any) -> None:
    """Write the result as JSON."""
    typer.echo(json_text(data), nl=False)


def json_text(data: Any) -> str:
    """Return strict JSON. It has no NaN or infinity, so those become text."""
    return json.dumps(_strict(data), indent=2, default=str) + "\n"


def yaml_text(data: Any) -> str:
    """Return YAML with the keys in order, and no aliases."""
    from ruamel.yaml import YAML

    yaml, text = YAML(), StringIO()
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump(data, text)
    return text.getvalue()


def _strict(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: _strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_strict(value) for value in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def cell(value: object) -> str:
    """Write a value briefly, and as a recipe would."""
    if isinstance(value, bool) or value is None:
        return json.dumps(value)
    if isinstance(value, list | tuple):
        return ", ".join(map(cell, value))
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={cell(entry)}" for key, entry in value.items())
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table. It wraps to fit a terminal; in a pipe each row is one line."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(Text(_printable(header)), overflow="fold") for header in headers]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_printable(cell(value))) for value in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_records(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Write a table, or a paragraph for each row if the terminal is too narrow for one."""
    texts = [[cell(value) for value in row] for row in rows]
    needed = sum(max(map(len, column)) + 3 for column in zip(headers, *texts, strict=True))
    if not sys.stdout.isatty() or needed <= get_terminal_size().columns:
        return print_table(headers, texts)
    for title, *rest in texts:
        say(title)
        parts = zip(headers[1:], rest, strict=True)
        say_wrapped(
            "; ".join(f"{header.lower()}: {text}" for header, text in parts if text), "    "
        )


def progress(items: Sequence[Item], label: str) -> Iterator[Item]:
    """Iterate with a bar on a terminal, or else after one line that says what is going on."""
    if not sys.stderr.isatty():
        note(f"{label}...")
        yield from items
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    yield from track(items, escape(_printable(label)), console=Console(stderr=True), transient=True)


def spread(last: int, count: int) -> list[int]:
    """Return up to `count` whole numbers, evenly spaced from 0 to `last`."""
    return sorted({last * index // (count - 1) for index in range(count)})
