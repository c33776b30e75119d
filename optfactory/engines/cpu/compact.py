"""Print a traced formula with compact state as the source of one Numba kernel.

int8 codes need their block's range first. So each block is walked twice, while it is in the
cache: once to update it and measure the new state, and once to encode that.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from optfactory.engines.compact import codes
from optfactory.engines.cpu import source
from optfactory.engines.formula import BLOCK, Formula
from optfactory.engines.table import CHUNKS, FIRST_SLOT, PARAM
from optfactory.engines.trace import Symbol, trace

_REDUCTIONS = {
    "block_max": ("work(-inf)", "larger"),
    "block_min": ("work(inf)", "smaller"),
}

# As in `source`: Numba's cache must see a change in what the kernel imports.
_IMPORTED = Path(__file__).with_name("bits.py").read_bytes() + Path(codes.__file__).read_bytes()
_HEADER = f"""\
# bits {hashlib.sha256(_IMPORTED).hexdigest()}
from optfactory.engines.cpu.bits import *
from optfactory.engines.cpu.primitives import accessors

load_int8, store_int8 = code_accessors("int8")
load_bfloat16, store_bfloat16 = code_accessors("bfloat16")
load_range, store_range, _ = accessors("float32")
"""


def _operands(symbol: Symbol) -> list[Symbol]:
    return [arg for arg in symbol.args if isinstance(arg, Symbol)]


def _indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


class _Printer:
    """Sorts a program's symbols by how often, and in which walk, they are computed."""

    def __init__(self, formula: Formula, dtype: str) -> None:
        self.program, self.kinds = trace(formula, dtype), codes.slot_kinds(formula, dtype)
        self.per_block: set[str] = set()
        self.per_lane: set[str] = set()
        self.late: set[str] = set()
        for symbol in self.program.symbols:
            varying = {arg.name for arg in _operands(symbol) if not arg.scalar}
            if symbol.op in _REDUCTIONS or varying & self.late:
                self.late.add(symbol.name)
            if symbol.op == "lane" or (varying and varying <= self.per_lane):
                self.per_lane.add(symbol.name)
            is_range = symbol.op == "slot" and self.kinds[symbol.args[0]] == "range"
            if is_range or symbol.op in _REDUCTIONS or (varying and varying <= self.per_block):
                self.per_block.add(symbol.name)
        self.per_value = [
            s for s in self.program.symbols if not s.scalar and s.name not in self.per_block
        ]

    def place(self, index: int) -> str:
        """The arguments that locate the current entry of a slot."""
        at = {"counter": "0", "range": "block"}.get(self.kinds[index], "i")
        return f"slot{index}, {at}"

    def assign(self, symbol: Symbol) -> str:
        if symbol.op == "slot" and not symbol.scalar:
            value = f"work(load_{self.kinds[symbol.args[0]]}({self.place(symbol.args[0])}))"
        elif symbol.op == "lane":
            value = "work(lane(i))"
        elif symbol.op in codes.Bits._fields:
            value = f"{symbol.op}({', '.join(arg.name for arg in symbol.args)})"
        else:
            value = source._expression(symbol)
        return f"{symbol.name} = {value}"

    def results(self, *kinds: str) -> dict[str, Symbol]:
        """The statements that store these kinds of slot, each with the symbol that it stores."""
        return {
            f"store_{self.kinds[index]}({self.place(index)}, {new.name})": new
            for index, new in self.program.slots.items()
            if self.kinds[index] in kinds
        }

    def needed(self, wanted: Iterable[Symbol], known: set[str]) -> list[Symbol]:
        """The symbols of one walk, in order. It looks no further back than those `known`."""
        names = {symbol.name for symbol in wanted}
        for symbol in reversed(self.per_value):
            if symbol.name in names - known:
                names |= {arg.name for arg in _operands(symbol)}
        return [symbol for symbol in self.per_value if symbol.name in names]

    def walk(self) -> list[str]:
        """The statements that update one chunk."""
        symbols, param = self.program.symbols, self.program.param
        assert param is not None
        early = self.results("bfloat16") | {f"store_param(param, i, {param.name})": param}
        if "int8" not in self.kinds:
            update = [*map(self.assign, self.needed(early.values(), set())), *early]
            return ["for i in range(start, stop):", *_indented(update)]
        totals = [symbol for symbol in symbols if symbol.op in _REDUCTIONS]
        first = self.needed([*early.values(), *(t.args[0] for t in totals)], self.per_lane)
        known = self.per_lane | {symbol.name for symbol in first}
        second = self.needed(self.results("int8").values(), known)
        # What depends on the position alone is computed once, and what both walks use is kept.
        kept = {s.name for s in second} & known | {s.name for s in first} & self.per_lane

        def keep(names: set[str]) -> list[str]:
            return [f"kept_{name}[j] = {name}" for name in sorted(names)]

        def compute(walk: list[Symbol], ready: set[str]) -> list[str]:
            return [
                f"{s.name} = kept_{s.name}[j]" if s.name in ready else self.assign(s) for s in walk
            ]

        update = [*compute(first, self.per_lane), *early, *keep(kept - self.per_lane)]
        update += [f"{t.name} = {_REDUCTIONS[t.op][1]}({t.name}, {t.args[0].name})" for t in totals]
        per_block = [s for s in symbols if s.name in self.per_block and s.op not in _REDUCTIONS]
        loop = [f"for j in range(min({BLOCK}, stop - first)):", "    i = first + j"]
        block = [
            f"block = first // {BLOCK}",
            *(self.assign(s) for s in per_block if s.name not in self.late),
            *(f"{total.name} = {_REDUCTIONS[total.op][0]}" for total in totals),
            *loop,
            *_indented(update),
            *(self.assign(s) for s in per_block if s.name in self.late),
            *loop,
            *_indented([*compute(second, known), *self.results("int8")]),
            *self.results("range"),
        ]
        lanes = [self.assign(s) for s in symbols if s.name in self.per_lane]
        return [
            *(f"kept_{name} = scratch(work(0))" for name in sorted(kept)),
            f"for j in range({BLOCK}):",
            *_indented(["i = j", *lanes, *keep(kept & self.per_lane)]),
            f"for first in range(start, stop, {BLOCK}):",
            *_indented(block),
        ]


def update_source(formula: Formula, dtype: str, grad_dtype: str) -> str:
    """The kernel that applies a formula. It takes the arguments of `source.update_source`'s."""
    printer = _Printer(formula, dtype)
    body = [
        "use_widest_vectors()",
        f"param = rows[row, {PARAM}]",
        *(f"slot{index} = rows[row, {FIRST_SLOT + index}]" for index in range(len(printer.kinds))),
        *(printer.assign(symbol) for symbol in printer.program.symbols if symbol.scalar),
        *printer.walk(),
        f"if take_ticket(tickets, row + 1) + 1 == rows[row, {CHUNKS}]:",
        *_indented(printer.results("counter")),
    ]
    return _HEADER + source._kernel(body, dtype, grad_dtype)
