"""Print a traced formula with compact state as the source of one Numba kernel.

int8 codes need their block's range first. So a strip of blocks is walked twice, while it is in the
cache: once to update it and measure the new state, and once to encode that. The arithmetic on
ranges has loops of its own, over the strip, so that it runs in vectors too.
"""

import hashlib
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path

from optfactory.core.bound_rule import BLOCK, BoundRule
from optfactory.engines.codes import codes
from optfactory.engines.in_place.cpu import source
from optfactory.engines.in_place.trace import Symbol, trace

_STRIP = 16
"""How many blocks each loop takes in turn. What waits between loops must fit in the cache."""

_REDUCTIONS = {
    "block_max": ("work(-inf)", "larger"),
    "block_min": ("work(inf)", "smaller"),
}

# As in `source`: Numba's cache must see a change in what the kernel imports.
_IMPORTED = Path(__file__).with_name("bits.py").read_bytes() + Path(codes.__file__).read_bytes()
_HEADER = f"""\
# bits {hashlib.sha256(_IMPORTED).hexdigest()}
from optfactory.engines.in_place.cpu.bits import *
from optfactory.engines.in_place.cpu.primitives import accessors

load_int8, store_int8 = code_accessors("int8")
load_bfloat16, store_bfloat16 = code_accessors("bfloat16")
load_range, store_range, _ = accessors("float32")
"""


def _operands(symbol: Symbol) -> list[Symbol]:
    return [arg for arg in symbol.args if isinstance(arg, Symbol) and not arg.scalar]


def _indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def _nested(head: str, lines: Iterable[str]) -> list[str]:
    return [head, *_indented(lines)]


class _Loop(IntEnum):
    """A kernel's loops, in the order that they run."""

    LANES, OLD_RANGES, UPDATE, NEW_RANGES, ENCODE = range(5)


_PER_BLOCK = {_Loop.OLD_RANGES, _Loop.NEW_RANGES}
_STORES = {_Loop.UPDATE: "bfloat16", _Loop.NEW_RANGES: "range", _Loop.ENCODE: "int8"}


class _Printer:
    """Puts each of a program's symbols in the first loop that can compute it."""

    def __init__(self, bound: BoundRule, dtype: str) -> None:
        self.program, self.kinds = trace(bound, dtype), codes.slot_kinds(bound, dtype)
        self.varying = [symbol for symbol in self.program.symbols if not symbol.scalar]
        self.totals = [symbol for symbol in self.varying if symbol.op in _REDUCTIONS]
        self.loops: dict[str, _Loop] = {}
        for symbol in self.varying:
            self.loops[symbol.name] = self._first_loop(symbol)

    def _first_loop(self, symbol: Symbol) -> _Loop:
        if symbol.op == "lane":
            return _Loop.LANES
        if symbol.op in _REDUCTIONS:
            return _Loop.NEW_RANGES
        if symbol.op == "slot" and self.kinds[symbol.args[0]] == "range":
            return _Loop.OLD_RANGES
        loops = {self.loops[arg.name] for arg in _operands(symbol)}
        if loops == {_Loop.LANES} or (loops and loops <= _PER_BLOCK):
            return max(loops)
        return _Loop.ENCODE if loops & {_Loop.NEW_RANGES, _Loop.ENCODE} else _Loop.UPDATE

    def place(self, index: int) -> str:
        """The arguments that locate the current entry of a slot."""
        at = {"counter": "0", "range": "block + b"}.get(self.kinds[index], "i")
        return f"slot{index}, {at}"

    def assign(self, symbol: Symbol) -> str:
        if symbol.op == "slot" and not symbol.scalar:
            value = f"work(load_{self.kinds[symbol.args[0]]}({self.place(symbol.args[0])}))"
        elif symbol.op == "lane":
            value = "work(lane(i))"
        elif symbol.op in _REDUCTIONS:
            value = self.kept(symbol)
        elif symbol.op in codes.Bits._fields:
            value = f"{symbol.op}({', '.join(arg.name for arg in symbol.args)})"
        else:
            value = source.expression(symbol)
        return f"{symbol.name} = {value}"

    def stores(self, kind: str) -> list[str]:
        """The statements that store this kind of slot."""
        stores = [
            f"store_{kind}({self.place(index)}, {new.name})"
            for index, new in self.program.slots.items()
            if self.kinds[index] == kind
        ]
        assert self.program.param is not None
        return stores + [f"store_param(param, i, {self.program.param.name})"] * (kind == "bfloat16")

    def kept(self, symbol: Symbol) -> str:
        """Where a symbol waits for a later loop."""
        loop = self.loops[symbol.name]
        at = "j" if loop == _Loop.LANES else "b" if loop in _PER_BLOCK else f"b * {BLOCK} + j"
        return f"kept_{symbol.name}[{at}]"

    def inputs(self, loop: _Loop) -> list[Symbol]:
        """What a loop takes from earlier ones."""
        used = {
            arg.name
            for symbol in self.varying
            if (_Loop.UPDATE if symbol.op in _REDUCTIONS else self.loops[symbol.name]) == loop
            for arg in _operands(symbol)
        }
        slots = self.program.slots
        used |= {new.name for i, new in slots.items() if self.kinds[i] == _STORES.get(loop)}
        return [s for s in self.varying if s.name in used and self.loops[s.name] < loop]

    def walk(self) -> list[str]:
        """The statements that update one chunk."""
        if "int8" not in self.kinds:
            update = [*map(self.assign, self.varying), *self.stores("bfloat16")]
            return _nested("for i in range(start, stop):", update)
        passed = {symbol.name for loop in _Loop for symbol in self.inputs(loop)}
        held = sorted(passed | {total.name for total in self.totals})

        def body(loop: _Loop) -> list[str]:
            own = [symbol for symbol in self.varying if self.loops[symbol.name] == loop]
            return [
                *(f"{symbol.name} = {self.kept(symbol)}" for symbol in self.inputs(loop)),
                *map(self.assign, own),
                *(f"{self.kept(s)} = {s.name}" for s in own if s.name in passed),
                *(self.stores(_STORES[loop]) if loop in _STORES else ()),
            ]

        def each_value(lines: list[str]) -> list[str]:
            # A fixed length spares a whole block the checks and remainders of a vector loop.
            each = _indented(["i = first + j", *lines])
            whole, last = (f"for j in range({n}):" for n in (BLOCK, "stop - first"))
            return [
                f"first = (block + b) * {BLOCK}",
                *_nested(f"if stop - first >= {BLOCK}:", [whole, *each]),
                *_nested("else:", [last, *each]),
            ]

        totals = [(total, *_REDUCTIONS[total.op]) for total in self.totals]
        folds = [f"{t.name} = {fold}({t.name}, {t.args[0].name})" for t, _, fold in totals]
        update = [
            *(f"{total.name} = {initial}" for total, initial, _ in totals),
            *each_value([*body(_Loop.UPDATE), *folds]),
            *(f"{self.kept(total)} = {total.name}" for total in self.totals),
        ]
        loops = [body(_Loop.OLD_RANGES), update, body(_Loop.NEW_RANGES)]
        loops.append(each_value(body(_Loop.ENCODE)))
        each_block = f"for b in range(min({_STRIP}, end - block)):"
        room = {_Loop.LANES: BLOCK, _Loop.UPDATE: _STRIP * BLOCK}
        return [
            *(f"kept_{n} = scratch(work(0), {room.get(self.loops[n], _STRIP)})" for n in held),
            *_nested(f"for j in range({BLOCK}):", ["i = j", *body(_Loop.LANES)]),
            f"end = (stop + {BLOCK - 1}) // {BLOCK}",
            f"for block in range(start // {BLOCK}, end, {_STRIP}):",
            *_indented(line for lines in loops for line in _nested(each_block, lines)),
        ]


def update_source(bound: BoundRule, dtype: str, grad_dtype: str) -> str:
    """The kernel that applies a formula. It takes the arguments of `source.update_source`'s."""
    printer = _Printer(bound, dtype)
    body = [
        "use_widest_vectors()",
        *source.addresses(len(printer.kinds)),
        *(printer.assign(symbol) for symbol in printer.program.symbols if symbol.scalar),
        *printer.walk(),
        f"if {source.IS_LAST_CHUNK}:",
        *_indented(printer.stores("counter")),
    ]
    # Fused multiply-adds, since the codes are limited by arithmetic and not by memory.
    return _HEADER + source.kernel_source(body, dtype, grad_dtype, fastmath="{'contract'}")
