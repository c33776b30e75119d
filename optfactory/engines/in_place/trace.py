"""Record a formula as a list of operations, by calling it with symbolic operands."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NoReturn

from optfactory.core.bound_rule import BoundRule, working_dtype
from optfactory.engines.codes import codes
from optfactory.errors import EngineError
from optfactory.rules import Namespace

TESTS = ("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "isfinite")
"""The operations that give a truth value."""

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "and": "&", "or": "|"}
INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def _operator(op: str, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        return self.tape.record(op, *((other, self) if reflected else (self, other)))

    return method


class Symbol:
    """One value in a kernel. A `scalar` is the same for a whole tensor, and is kept in double."""

    __array_ufunc__ = None

    def __init__(self, tape: "_Tape", op: str, args: tuple[Any, ...], scalar: bool) -> None:
        self.tape, self.op, self.args, self.scalar = tape, op, args, scalar
        self.name = f"v{len(tape.symbols)}"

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


class _Tape:
    def __init__(self) -> None:
        self.symbols: dict[tuple[Any, ...], Symbol] = {}

    def _symbol(self, op: str, args: tuple[Any, ...], scalar: bool) -> Symbol:
        key = op, *(arg.name if isinstance(arg, Symbol) else repr(arg) for arg in args)
        if key not in self.symbols:
            self.symbols[key] = Symbol(self, op, args, scalar)
        return self.symbols[key]

    def source(self, op: str, index: int = 0, *, scalar: bool) -> Symbol:
        return self._symbol(op, (index,), scalar)

    def operand(self, value: Any) -> Symbol:
        if isinstance(value, Symbol):
            return value
        if isinstance(value, bool):
            return self.record("lt", 0.0, float(value))
        return self._symbol("constant", (float(value),), True)

    def narrowed(self, value: Any) -> Symbol:
        """The operand in the working dtype. A scalar is cast once, ahead of the loop."""
        symbol = self.number(value)
        return self._symbol("narrow", (symbol,), True) if symbol.scalar else symbol

    def number(self, value: Any) -> Symbol:
        """The operand, with 1 and 0 for true and false."""
        symbol = self.operand(value)
        return self.record("where", symbol, 1.0, 0.0) if symbol.op in TESTS else symbol

    def truth(self, value: Any) -> Symbol:
        """The operand as a condition. A product of comparisons is one too."""
        symbol = self.operand(value)
        return symbol if symbol.op in TESTS else self.record("ne", symbol, 0.0)

    def record(self, op: str, *operands: Any) -> Symbol:
        count = {"where": 1, "and": 2, "or": 2}.get(op, 0)
        tests, numbers = tuple(map(self.truth, operands[:count])), operands[count:]
        args = (*tests, *map(self.number, numbers))
        if all(arg.scalar for arg in args):
            return self._symbol(op, args, True)
        if op == "div" and args[1].scalar:
            return self.record("mul", args[0], self.record("div", 1.0, args[1]))
        return self._symbol(op, (*tests, *map(self.narrowed, numbers)), False)


@dataclass(frozen=True)
class Program:
    """A formula's operations, in order, with its results.

    Values enter through `grad`, `param`, `scale`, `constant`, `number` (by position in the
    formula's numbers) and `slot` (by position in its slots). `round_float16` and `round_bfloat16`
    round to those dtypes. `param` is None for a formula that leaves the parameter alone.
    Compact state adds the operations of `codes.Bits`.
    """

    symbols: list[Symbol]
    param: Symbol | None
    slots: dict[int, Symbol]
    norms: list[Symbol]
    """The tensors whose norms the rule takes. Those enter as numbers, after the formula's own."""


@cache
def trace(bound: BoundRule, dtype: str) -> Program:
    """Record the formula for parameters of this dtype, or raise `EngineError` with the reason."""
    if not (bound.elementwise or bound.rule.norms_only):
        raise EngineError("the rule works on whole tensors")
    tape = _Tape()

    def astype(x: Symbol, target: str) -> Symbol:
        return x if target == working_dtype(dtype) else tape.record(f"round_{target}", x)

    norms: list[Symbol] = []

    def norm(x: Symbol) -> Symbol:
        norms.append(tape.number(x))
        return tape.source("number", len(bound.numbers) + len(norms) - 1, scalar=True)

    functions = "abs cos exp expm1 floor isfinite log maximum minimum sign sqrt tanh where".split()
    xp = Namespace(
        astype=astype, norm=norm, **{name: partial(tape.record, name) for name in functions}
    ).working_in(working_dtype(dtype))
    slots = bound.slots(dtype)
    state = {
        name: tape.source("slot", index, scalar=slot.scalar)
        for index, (name, slot) in enumerate(slots.items())
    }
    numbers = {name: tape.source("number", i, scalar=True) for i, name in enumerate(bound.numbers)}
    grad, param = tape.source("grad", scalar=False), tape.source("param", scalar=False)
    apply = partial(bound.apply, xp)
    if bound.compact_slots(dtype):
        operations = {name: partial(tape.record, name) for name in codes.Bits._fields[1:]}
        bits = codes.Bits(tape.source("lane", scalar=False), **operations)
        apply = partial(codes.apply, bound, xp, bits)
    try:
        increment, changed = apply(
            dtype, grad, param, state, numbers, tape.source("scale", scalar=True)
        )
        new_param = None if increment is None else param + increment
        new_slots = {
            index: (tape.number if slot.scalar else tape.narrowed)(changed[name])
            for index, (name, slot) in enumerate(slots.items())
            if name in changed
        }
    except (EngineError, TypeError, AttributeError) as error:
        raise EngineError(f"the rule cannot be traced: {error}") from error
    if any(
        s.scalar and not new_slots[i].scalar for i, s in enumerate(slots.values()) if i in new_slots
    ):
        raise EngineError("the rule cannot be traced: a scalar slot depends on an array")
    return Program(list(tape.symbols.values()), new_param, new_slots, norms)
