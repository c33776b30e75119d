"""Learn from a rule's trace whether a zero gradient leaves a weight and its state as they are.

The trace is simplified with a gradient of zero. Weights and state count as finite, and divisors as
not zero, so a value is called unchanged even where the dense update would turn it into NaN.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np

from optfactory.core.bound_rule import BoundRule
from optfactory.core.contract import outline
from optfactory.core.hyperparameters import Settings
from optfactory.core.program import trace
from optfactory.core.symbols import Symbol
from optfactory.engines.in_place.table import host_function
from optfactory.errors import EngineError


def is_inert(settings: Settings, unknown: Collection[str] = ()) -> bool:
    """Whether that holds at these settings, for any rate and any value of the `unknown` numbers."""
    bound = settings.bound
    pairs = zip(bound.numbers, settings.numbers, strict=True)
    return _is_inert(bound, tuple([None if k == "lr" or k in unknown else x for k, x in pairs]))


@lru_cache(256)
def _is_inert(bound: BoundRule, numbers: tuple[float | None, ...]) -> bool:
    if outline(bound).reductions or bound.shared:
        return False
    try:
        program = trace(bound, "float32")  # Rounding to 16 bits keeps what has not changed.
    except EngineError:
        return False
    # Each is a number, or the name of the first symbol that has its value.
    values: dict[str, Any] = {}
    for symbol in program.symbols:
        if symbol.operands:
            value = _simplified(symbol.op, [values[x.name] for x in symbol.operands])
        elif symbol.op == "number":
            value = numbers[symbol.args[0]]
        else:
            value = {"grad": 0.0, "constant": symbol.args[0]}.get(symbol.op)
        values[symbol.name] = symbol.name if value is None else value
    by_name = {symbol.name: symbol for symbol in program.symbols}

    def is_kept(new: Symbol, *source: Any) -> bool:
        old = by_name.get(values[new.name])
        return old is not None and (old.op, *old.args) == source

    slots = [is_kept(new, "slot", index) for index, new in program.slots.items() if not new.scalar]
    return all(slots) and (program.param is None or is_kept(program.param, "param", 0))


def _simplified(op: str, operands: list[Any]) -> Any:
    """The result as a number or as one of the operands, or None if it is neither."""
    if not any(isinstance(x, str) for x in operands):
        if op.startswith("round_"):
            return 0.0 if operands == [0] else None
        with np.errstate(all="ignore"):
            return float(host_function(op)(*operands))
    match op, *operands:
        case ("mul", 0, _) | ("mul", _, 0) | ("div", 0, _) | ("and", 0, _) | ("and", _, 0):
            return 0.0
        case ("add", 0, x) | ("add" | "sub", x, 0) | ("mul", 1, x) | ("mul" | "div", x, 1):
            return x
        case "sub", a, b if a == b:
            return 0.0
        case "where", _, a, b if a == b:
            return a
        case "where", float(condition), a, b:
            return a if condition else b
    return None
