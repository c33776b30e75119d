"""An update on compact state: decode it, apply the bound rule, and encode what has changed."""

from dataclasses import replace
from functools import cache, partial

from optfactory.core.bound_rule import BoundRule, Named
from optfactory.core.program import Program, Tracer, trace
from optfactory.core.slots import range_names
from optfactory.core.symbols import Scope, Symbol
from optfactory.core.variance import MEAN, SQUARE, to_mean_square, to_variance
from optfactory.engines.codes.codes import Bits, dither, encode, from_int8
from optfactory.rules import Array, Namespace, Update
from optfactory.rules.namespace import is_number


class Coder:
    """Converts a parameter's compact slots. Stored arrays come and go in the working dtype.

    Here all arrays have one block in each row, or are a kernel's. A subclass may lay out values
    otherwise than codes, through the last methods.
    """

    unsteady = False
    """As in `codes.to_int8`."""

    def __init__(self, xp: Namespace, bits: Bits, bound: BoundRule, dtype: str) -> None:
        self.xp, self.bits, self.bound, self.specs = xp, bits, bound, bound.coded(dtype)

    def apply(
        self,
        xp: Namespace,
        dtype: str,
        grad: Array,
        param: Array,
        state: Named,
        numbers: Named,
        scale: Array,
    ) -> Update:
        """As `BoundRule.apply`, on state as it is stored."""
        values = {**state, **self.decoded(state)}
        increment, changed = self.bound.apply(xp, dtype, grad, param, values, numbers, scale)
        return increment, changed | self.encoded(changed, state, changed[self.bound.counter])

    def decoded(self, stored: Named) -> dict[str, Array]:
        """The compact slots' values."""
        values = {name: stored[name] for name in self.specs}
        for name, spec in self.specs.items():
            if spec.dtype == "int8":
                top, bottom = (stored[key] for key in range_names(name))
                codes = self.in_rows(stored[name])
                rows = from_int8(self.xp, self.bits, codes, top, bottom, spec.variance, spec.signed)
                values[name] = self.shaped(rows)
        if self.bound.stores_variance:
            pair = self.exact(values[SQUARE]), self.exact(values[MEAN])
            values[SQUARE] = to_mean_square(self.xp, *pair)
        return values

    def encoded(self, values: Named, stored: Named, t: Array) -> dict[str, Array]:
        """What replaces `stored` at update `t`. With a `t` of None, decoded values are kept."""
        if self.bound.stores_variance:
            values = {**values, SQUARE: to_variance(self.xp, values[SQUARE], values[MEAN])}
        new: dict[str, Array] = {}
        for name in (name for name in self.specs if name in values):
            spec, x = self.specs[name], self.spread(values[name])
            in_blocks = spec.dtype == "int8"
            lane = self.bits.lane if in_blocks else self.lanes()
            chance = 0.5 if t is None else dither(self.xp, lane, t)
            last_top = stored[range_names(name)[0]] if in_blocks else None
            x = self.in_rows(x) if in_blocks else x
            new |= encode(self.xp, self.bits, spec, name, x, chance, last_top, self.unsteady)
        return new

    def spread(self, x: Array) -> Array:
        """A slot's new value as an array, though the rule may have given one number."""
        return x + 0.0 * self.lanes() if is_number(x) or getattr(x, "scalar", False) else x

    def lanes(self) -> Array:
        """Each value's position in its block."""
        return self.bits.lane

    def in_rows(self, x: Array) -> Array:
        return x

    def shaped(self, rows: Array) -> Array:
        return rows

    def exact(self, x: Array) -> Array:
        """A decoded array, in the dtype in which a variance becomes a mean square."""
        return x


@cache
def kernel_program(bound: BoundRule, dtype: str) -> Program:
    """The bound rule's trace, on state as it is stored."""
    program = trace(bound, dtype)
    if not bound.coded(dtype):
        return program
    tracer = Tracer(bound, dtype)
    operations = {name: partial(tracer.tape.record, name) for name in Bits._fields[1:]}
    bits = Bits(tracer.tape.source("lane", Scope.ELEMENT), **operations)
    coder = Coder(tracer.xp, bits, bound, dtype)
    for index, name in enumerate(bound.slots(dtype)):
        if name in coder.specs and _is_second_moment(program, index):
            coder.specs[name] = replace(coder.specs[name], signed=False)
    return tracer.run(coder.apply)


def _is_second_moment(program: Program, index: int) -> bool:
    """Whether the rule adds only squares to this slot, and takes the root of the result."""

    def adds_squares(x: Symbol) -> bool:
        if x.op == "slot":
            return x.scalar or x.args == (index,)
        if x.scalar or (x.op == "mul" and x.args[0] is x.args[1]):
            return True
        return x.op in ("add", "mul") and all(map(adds_squares, x.operands))

    new = program.slots.get(index)
    return any(x.op == "sqrt" and x.args[0] is new and adds_squares(new) for x in program.symbols)
