"""Trace a bound rule into a program: reading passes that end in sums, then one pass that writes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from optfactory.core.bound_rule import BoundRule, ContractError, check_use
from optfactory.core.integers import Integer, raw_functions
from optfactory.core.slots import working_dtype
from optfactory.core.symbols import Scope, Symbol, Tape
from optfactory.errors import EngineError
from optfactory.rules import Array, Namespace, Update
from optfactory.rules.declaration import Shape

SIZE = 0
"""A parameter has a row of `sums`: its whole size, each shared slot's value and new value, and
then each reduction's result."""

_FUNCTIONS = "abs cos exp expm1 floor isfinite log maximum minimum sign sqrt tanh where".split()
_WHOLE_ATTRIBUTES = (
    "T all any dim dot flatten max mean min ndim norm numel ravel reshape shape size std sum "
    "transpose var view"
).split()


class Reduction(NamedTuple):
    """The sum of `operand`, or of `|operand|**p`, which pass number `level` puts in `column`.

    For an infinite `p` it is the largest `|operand|`. A `total` is then summed over the family.
    """

    operand: Symbol
    p: float | None
    total: bool
    level: int
    column: int


@dataclass(frozen=True)
class Program:
    """A bound rule's operations, in order, with its results.

    Values enter through `grad`, `param`, `scale`, `constant`, `number` (by position in the bound
    rule's numbers), `slot` (by position in its slots) and `sum` (by column). 16-bit weights add
    `position` and the operations of `core.integers`, and compact state those of `codes.Bits`.

    `param` is None if the parameter is left alone. `slots` goes by position, `shared` by column.
    """

    symbols: list[Symbol]
    reductions: list[Reduction]
    param: Symbol | None = None
    slots: dict[int, Symbol] = field(default_factory=dict)
    shared: dict[int, Symbol] = field(default_factory=dict)

    def needed_for(self, results: Iterable[Symbol | None]) -> list[Symbol]:
        """The symbols that lead to these, in order."""
        needed = {result.name for result in results if result is not None}
        for symbol in reversed(self.symbols):
            if symbol.name in needed:
                needed.update(operand.name for operand in symbol.operands)
        return [symbol for symbol in self.symbols if symbol.name in needed]

    def reading(self, level: int) -> "Program":
        """One reading pass."""
        reductions = [reduction for reduction in self.reductions if reduction.level == level]
        return Program(self.needed_for(r.operand for r in reductions), reductions)

    def writing(self) -> "Program":
        """The last pass. It repeats arithmetic of the others, to spare memory."""
        symbols = self.needed_for([self.param, *self.slots.values(), *self.shared.values()])
        return Program(symbols, [], self.param, self.slots, self.shared)


@cache
def gradient_norm_program(p: float) -> Program:
    """The reading pass behind clipping."""
    grad = Tape(lambda *_: None).source("grad", Scope.ELEMENT)
    return Program([grad], [Reduction(grad, p, False, 0, 0)])


class Tracer:
    """One call of a bound rule on symbols. Only with a `shape` do tensors have one."""

    def __init__(self, bound: BoundRule, dtype: str, shape: Shape | None = None) -> None:
        self.bound, self.dtype, self.shape = bound, dtype, shape
        self.tape = tape = Tape(self._on_whole)
        self.reductions: list[Reduction] = []
        self.calls_cond = False
        self.branches = False
        """Whether `xp.cond` may choose differently for two tensors at one update count."""
        self.xp = Namespace(
            **{name: partial(tape.record, name) for name in _FUNCTIONS},
            **dict.fromkeys(
                "mean reshape permute_dims argsort take take_along_axis eye_like".split(),
                lambda x, *_, **__: x,
            ),
            astype=self._astype,
            on_bits=lambda function, *operands: function(raw_functions(tape), *operands),
            positions=lambda x: Integer(tape.source("position", Scope.ELEMENT)),
            sum=lambda x: x if x.scalar else self._reduced(x),
            norm=lambda x: abs(x) if x.scalar else self._reduced(x, 2.0) ** 0.5,
            size=lambda x: 1 if x.scalar else tape.source("sum", Scope.TENSOR, SIZE),
            total=partial(self._reduced, total=True),
            cond=self._cond,
            eigh=lambda x: (x, x),
            qr=lambda x: (x, x),
            svd=lambda x, **_: (x, x, x),
        ).working_in(working_dtype(dtype))

    def _on_whole(self, what: str, x: Symbol) -> Any:
        is_attribute = what.startswith(".")
        if not is_attribute or what[1:] in _WHOLE_ATTRIBUTES:
            # A `norms_only` rule that reads an attribute gets single tensors, on the array engine.
            check_use(self.bound.rule, what, is_attribute and self.bound.rule.norms_only)
        if not is_attribute or (what == ".T" and self.shape is not None):
            return x
        if self.shape is None or what not in (".shape", ".ndim"):
            raise AttributeError(f"a fused tensor has no {what}")
        return self.shape if what == ".shape" else len(self.shape)

    def _astype(self, x: Symbol, to: str) -> Symbol:
        if self.shape is None and to != working_dtype(self.dtype):
            raise TypeError(f"a kernel cannot cast to {to}")
        return x

    def _reduced(self, x: Array, p: float | None = None, total: bool = False) -> Symbol:
        operand, column = self.tape.narrowed(x), first_sum(self.bound) + len(self.reductions)
        self.reductions.append(Reduction(operand, p, total, operand.level, column))
        scope = Scope.MODEL if total else Scope.TENSOR
        return self.tape.source("sum", scope, column, operand.level + 1)

    def _cond(self, condition: Symbol, *sides: Callable[[], Any]) -> Any:
        self.calls_cond = True
        self.branches |= condition.scope > Scope.MODEL
        before = sum(reduction.total for reduction in self.reductions)
        results = [side() for side in sides]
        if sum(reduction.total for reduction in self.reductions) != before:
            raise ContractError("The rule calls xp.total inside xp.cond. Call it before.")
        return results[0]

    def run(
        self, apply: Callable[..., Update] | None = None, number: float | None = None
    ) -> Program:
        """Record `apply`, by default the bound rule's. `number` stands in for all of `h`'s."""
        bound, tape = self.bound, self.tape
        slots, count = bound.slots(self.dtype), len(bound.shared)
        state = {
            name: tape.source("slot", Scope.TENSOR if spec.scalar else Scope.ELEMENT, index)
            for index, (name, spec) in enumerate(slots.items())
        }
        # Update counts seldom differ, so a shared slot may use `h.t`.
        state[bound.counter].scope = Scope.MODEL
        state |= {k: tape.source("sum", Scope.MODEL, 1 + i) for i, k in enumerate(bound.shared)}
        numbers = {
            name: tape.source("number", Scope.MODEL, index) if number is None else number
            for index, name in enumerate(bound.numbers)
        }
        grad, param = tape.source("grad", Scope.ELEMENT), tape.source("param", Scope.ELEMENT)
        xp = self.xp.working_in(working_dtype(self.dtype), ieee_floats=number is not None)
        increment, changed = (apply or bound.apply)(
            xp, self.dtype, grad, param, state, numbers, tape.source("scale", Scope.MODEL)
        )
        new_param = None if increment is None else param + increment
        new_slots = {
            index: (tape.number if spec.scalar else tape.narrowed)(changed[name])
            for index, (name, spec) in enumerate(slots.items())
            if name in changed
        }
        shared = {
            1 + count + index: tape.number(changed[name])
            for index, name in enumerate(bound.shared)
            if name in changed
        }
        return Program([*tape.symbols.values()], self.reductions, new_param, new_slots, shared)


def first_sum(bound: BoundRule) -> int:
    """The column of the first reduction."""
    return 1 + 2 * len(bound.shared)


@cache
def trace(bound: BoundRule, dtype: str) -> Program:
    """Record the bound rule, on float state, or raise `EngineError` with the reason."""
    if not bound.rule.fusable:
        raise EngineError("the rule works on whole tensors")
    try:
        return Tracer(bound, dtype).run()
    except ContractError:
        raise
    except Exception as error:
        raise EngineError(f"the rule cannot be traced: {error}") from error
