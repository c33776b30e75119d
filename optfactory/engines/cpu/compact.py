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
    "block_max": ("work(-inf)", "larger({0}, {1})"),
    "block_min": ("work(inf)", "smaller({0}, {1})"),
    "block_any": ("False", "{0} | {1}"),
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
        self.program, compact = trace(formula, dtype), formula.compact_slots(dtype)
        self.kinds = [
            "counter" if slot.scalar else "range" if slot.shape else compact[name]
            for name, slot in formula.slots(dtype).items()
        ]
        self.per_block: set[str] = set()
        self.late: set[str] = set()
        for symbol in self.program.symbols:
            varying = {arg.name for arg in _operands(symbol) if not arg.scalar}
            if symbol.op in _REDUCTIONS or varying & self.late:
                self.late.add(symbol.name)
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
            value = f"{symbol.op}({symbol.args[0].name})"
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

    def needed(self, wanted: Iterable[Symbol], known: Iterable[Symbol] = ()) -> list[Symbol]:
        """The symbols of one walk, in order. It looks no further back than those `known`."""
        names, ends = {symbol.name for symbol in wanted}, {symbol.name for symbol in known}
        for symbol in reversed(self.per_value):
            if symbol.name in names - ends:
                names |= {arg.name for arg in _operands(symbol)}
        return [symbol for symbol in self.per_value if symbol.name in names]

    def walk(self) -> list[str]:
        """The statements that update one chunk."""
        symbols, param = self.program.symbols, self.program.param
        assert param is not None
        early = self.results("bfloat16") | {f"store_param(param, i, {param.name})": param}
        reductions = [s for s in symbols if s.op in _REDUCTIONS]
        first = self.needed([*early.values(), *(total.args[0] for total in reductions)])
        update = [*map(self.assign, first), *early]
        if "int8" not in self.kinds:
            return ["for i in range(start, stop):", *_indented(update)]
        second = self.needed(self.results("int8").values(), first)
        carried = sorted({s.name for s in first} & {s.name for s in second})
        update += [f"store_slot(room_{name}, j, {name})" for name in carried]
        for total in reductions:
            step = _REDUCTIONS[total.op][1]
            update.append(f"{total.name} = {step.format(total.name, total.args[0].name)}")
        encode = [f"{name} = load_slot(room_{name}, j)" for name in carried]
        encode += [self.assign(s) for s in second if s.name not in carried]
        per_block = [s for s in symbols if s.name in self.per_block and s.op not in _REDUCTIONS]
        loop = [f"for j in range(min({BLOCK}, stop - first)):", "    i = first + j"]
        block = [
            f"block = first // {BLOCK}",
            *(self.assign(s) for s in per_block if s.name not in self.late),
            *(f"{total.name} = {_REDUCTIONS[total.op][0]}" for total in reductions),
            *loop,
            *_indented(update),
            *(self.assign(s) for s in per_block if s.name in self.late),
            *loop,
            *_indented([*encode, *self.results("int8")]),
            *self.results("range"),
        ]
        rooms = [f"room_{name} = scratch()" for name in carried]
        return [*rooms, f"for first in range(start, stop, {BLOCK}):", *_indented(block)]


def update_source(formula: Formula, dtype: str, grad_dtype: str) -> str:
    """The kernel that applies a formula. It takes the arguments of `source.update_source`'s."""
    printer = _Printer(formula, dtype)
    body = [
        f"param = rows[row, {PARAM}]",
        *(f"slot{index} = rows[row, {FIRST_SLOT + index}]" for index in range(len(printer.kinds))),
        *(printer.assign(symbol) for symbol in printer.program.symbols if symbol.scalar),
        *printer.walk(),
        f"if take_ticket(tickets, row + 1) + 1 == rows[row, {CHUNKS}]:",
        *_indented(printer.results("counter")),
    ]
    return _HEADER + source._kernel(body, dtype, grad_dtype)
