"""Operands without values, which record what a rule does with them."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NoReturn

from optfactory.errors import EngineError

TESTS = ("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "isfinite")
"""The operations that give a truth value."""

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "and": "&", "or": "|"}
INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class Scope(IntEnum):
    """What has its own value. Above `ELEMENT`, values are computed in double, ahead of the loop."""

    MODEL, TENSOR, ELEMENT = range(3)


def _operator(op: str, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        return self.tape.record(op, *((other, self) if reflected else (self, other)))

    return method


class Symbol:
    """One value in a kernel. `level` counts the reading passes that must come before it."""

    __array_ufunc__ = None

    def __init__(
        self, tape: "Tape", op: str, args: tuple[Any, ...], scope: Scope, level: int
    ) -> None:
        self.tape, self.op, self.args, self.scope, self.level = tape, op, args, scope, level
        self.name, self.scalar = f"v{len(tape.symbols)}", scope < Scope.ELEMENT
        self.operands = [arg for arg in args if isinstance(arg, Symbol)]

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __lt__, __le__, __gt__, __ge__ = (_operator(op) for op in ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __rpow__ = _operator("pow", True)

    def __pow__(self, power: Any) -> "Symbol":
        if isinstance(power, int | float) and power in (2, 0.5):
            return self.tape.record(*(("mul", self, self) if power == 2 else ("sqrt", self)))
        return self.tape.record("pow", self, power)

    def __neg__(self) -> "Symbol":
        return self.tape.record("neg", self)

    def __abs__(self) -> "Symbol":
        return self.tape.record("abs", self)

    def __bool__(self) -> NoReturn:
        raise EngineError("it branches on a value, where it should use xp.where")

    def __matmul__(self, other: Any) -> Any:
        return self.tape.on_whole("@", self)

    def __getitem__(self, index: Any) -> Any:
        return self.tape.on_whole("an index", self)

    def __iter__(self) -> NoReturn:  # Python would go through `__getitem__` for ever.
        raise TypeError("A tensor cannot be iterated over.")

    def __getattr__(self, name: str) -> Any:
        return self.tape.on_whole(f".{name}", self)


class Tape:
    """Makes symbols, each distinct one once. `on_whole(what, x)` answers other uses of a tensor."""

    def __init__(self, on_whole: Callable[[str, Symbol], Any]) -> None:
        self.symbols: dict[tuple[Any, ...], Symbol] = {}
        self.on_whole = on_whole

    def source(self, op: str, scope: Scope, index: float = 0, level: int = 0) -> Symbol:
        """A value that enters from outside."""
        return self._symbol(op, (index,), scope, level)

    def _symbol(self, op: str, args: tuple[Any, ...], scope: Scope, level: int) -> Symbol:
        key = op, *(arg.name if isinstance(arg, Symbol) else repr(arg) for arg in args)
        if key not in self.symbols:
            self.symbols[key] = Symbol(self, op, args, scope, level)
        return self.symbols[key]

    def _derived(self, op: str, *args: Symbol) -> Symbol:
        return self._symbol(op, args, max(x.scope for x in args), max(x.level for x in args))

    def per_element(self, op: str, *args: Symbol) -> Symbol:
        """An operation on these operands as they are, inside the loop."""
        return self._symbol(op, args, Scope.ELEMENT, max(x.level for x in args))

    def _operand(self, value: Any) -> Symbol:
        if isinstance(value, Symbol):
            return value
        if isinstance(value, bool):
            return self.record("lt", 0.0, float(value))
        return self.source("constant", Scope.MODEL, float(value))

    def narrowed(self, value: Any) -> Symbol:
        """The operand in the working dtype. A scalar is cast once, ahead of the loop."""
        symbol = self.number(value)
        return self._derived("narrow", symbol) if symbol.scalar else symbol

    def number(self, value: Any) -> Symbol:
        """The operand, with 1 and 0 for true and false."""
        symbol = self._operand(value)
        return self.record("where", symbol, 1.0, 0.0) if symbol.op in TESTS else symbol

    def _truth(self, value: Any) -> Symbol:
        """The operand as a condition. A product of comparisons is one too."""
        symbol = self._operand(value)
        return symbol if symbol.op in TESTS else self.record("ne", symbol, 0.0)

    def record(self, op: str, *operands: Any) -> Symbol:
        count = {"where": 1, "and": 2, "or": 2}.get(op, 0)
        tests, numbers = tuple(map(self._truth, operands[:count])), operands[count:]
        args = (*tests, *map(self.number, numbers))
        if all(arg.scalar for arg in args):
            return self._derived(op, *args)
        if op == "div" and args[1].scalar:
            return self.record("mul", args[0], self.record("div", 1.0, args[1]))
        return self._derived(op, *tests, *map(self.narrowed, numbers))
