"""The int32 arithmetic of `Namespace.on_bits`, on symbols."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from optfactory.core.symbols import Scope, Symbol, Tape

INTEGER_INFIX = {"int_add": "+", "int_mul": "*", "int_and": "&", "int_xor": "^", "int_shift": ">>"}
INTEGER_OPS = {*INTEGER_INFIX, "int", "int_clip", "int_of", "bits_of", "position"}
"""The operations that give an int32."""


def _operator(op: str) -> Callable[..., "Integer"]:
    def method(self: "Integer", *others: Any) -> "Integer":
        tape = self.symbol.tape
        own = [tape.source("int", Scope.ELEMENT, x) if type(x) is int else x.symbol for x in others]
        return Integer(tape.per_element(op, self.symbol, *own))

    return method


class Integer:
    """A symbol that holds an int32, whose arithmetic wraps."""

    def __init__(self, symbol: Symbol) -> None:
        self.symbol = symbol

    __add__, __mul__, __and__, __xor__, right_shift = map(_operator, INTEGER_INFIX)


def raw_functions(tape: Tape) -> SimpleNamespace:
    """A kernel loads and stores int16 and int8 as floats, so a cast to those gives a float."""

    def view(x: Any, dtype: str) -> Any:
        if dtype == "int32":
            return Integer(tape.per_element("bits_of", x))
        return tape.per_element("from_bits", x.symbol)

    def astype(x: Any, dtype: str) -> Any:
        if isinstance(x, Integer):
            return tape.per_element(f"float_of_{dtype.replace('float', 'int')}", x.symbol)
        return x if dtype == "float32" else Integer(tape.per_element("int_of", tape.narrowed(x)))

    return SimpleNamespace(
        view=view, astype=astype, clip=_operator("int_clip"), right_shift=Integer.right_shift
    )
