"""Evaluate a program's scalar symbols on the host, where the counters live, in double."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optfactory.engines.in_place.table import on_host
from optfactory.engines.in_place.trace import Program, Symbol


def uploaded(program: Program) -> list[Symbol]:
    """The scalars that the kernel reads."""
    users = [symbol for symbol in program.symbols if not symbol.scalar]
    read = [arg for symbol in users for arg in symbol.args if isinstance(arg, Symbol)]
    read += [symbol for symbol in program.slots.values() if symbol.op == "narrow"]
    return list({symbol.name: symbol for symbol in read if symbol.scalar}.values())


def evaluate(program: Program, sources: Mapping[tuple[str, int], Any]) -> dict[str, Any]:
    """Every scalar by name. `sources` has an array of cases for each (op, position) that enters."""
    values: dict[str, Any] = {}
    with np.errstate(all="ignore"):
        for symbol in program.symbols:
            if not symbol.scalar:
                continue
            if symbol.op == "constant":
                values[symbol.name] = symbol.args[0]
            elif not isinstance(symbol.args[0], Symbol):
                values[symbol.name] = sources[symbol.op, symbol.args[0]]
            else:
                values[symbol.name] = on_host(symbol.op)(*(values[arg.name] for arg in symbol.args))
    return values
