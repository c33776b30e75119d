"""Print one pass of a program on compact state as the source of a Numba kernel.

int8 codes need their block's range first. So a strip of blocks is walked twice, while it is in the
cache: once to update it and measure the new state, and once to encode that. The arithmetic on
ranges has loops of its own, over the strip, so that it runs in vectors too. Decoding has its own
loop in each block, and so have the moments of 16-bit weights, whose rounding is long: a processor
overlaps the turns of two short loops better than of a long one.
"""

import hashlib
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

from optfactory.core.integers import INTEGER_OPS
from optfactory.core.slots import BLOCK, SIXTEEN_BIT
from optfactory.core.symbols import TESTS, Symbol
from optfactory.engines.codes import codes
from optfactory.engines.in_place.cpu.source import Printer, nested

_STRIP = 16
"""How many blocks each loop takes in turn. What waits between loops must fit in the cache."""

_AHEAD = 8 * BLOCK
"""How many values ahead memory is fetched, so that it arrives during the arithmetic."""

UNIT_CHUNK = 2**14
"""The longest chunk under adaptive clipping. int8's update keeps its gradient on the stack."""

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
load_range, store_range = accessors("float32")
"""


def _operands(symbol: Symbol) -> list[Symbol]:
    return [operand for operand in symbol.operands if not operand.scalar]


def _kind(symbol: Symbol) -> str:
    """The type in which a symbol waits for a later loop."""
    return "int32" if symbol.op in INTEGER_OPS else "work"


class _Loop(IntEnum):
    """A kernel's loops, in the order that they run."""

    LANES, OLD_RANGES, DECODE, MOMENTS, UPDATE, NEW_RANGES, ENCODE = range(7)


_PER_BLOCK = {_Loop.OLD_RANGES, _Loop.NEW_RANGES}


class CompactPrinter(Printer):
    """For an update, puts each of a program's symbols in the first loop that can compute it."""

    # Fused multiply-adds, since the codes are limited by arithmetic and not by memory.
    header, update_fastmath, block_aligned = _HEADER, "{'contract'}", True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._in_blocks = any(spec.scope == "block" for spec in self.slots)
        # A block may hold several units, so it cannot have one factor.
        self._buffers_grad = self.clips_units and self._in_blocks and not self.reads
        self.extremes = [symbol for symbol in self.varying if symbol.op in _REDUCTIONS]
        self.loops: dict[str, _Loop] = {}
        for symbol in self.varying:
            self.loops[symbol.name] = self._first_loop(symbol)
        self._measuring = _Loop.MOMENTS if self.dtype in SIXTEEN_BIT else _Loop.UPDATE
        for symbol in self.program.needed_for(self.extremes):
            if self.loops.get(symbol.name) == _Loop.UPDATE:
                self.loops[symbol.name] = self._measuring

    def _first_loop(self, symbol: Symbol) -> _Loop:
        if symbol.op == "lane":
            return _Loop.LANES
        if symbol.op in _REDUCTIONS:
            return _Loop.NEW_RANGES
        if symbol.op == "slot" and self.slots[symbol.args[0]].scope == "block":
            return _Loop.OLD_RANGES
        if symbol.op == "slot" and self._holds_int8(symbol.args[0]):
            return _Loop.DECODE
        loops = {self.loops[arg.name] for arg in _operands(symbol)}
        if loops - {_Loop.OLD_RANGES} == {_Loop.DECODE}:
            return _Loop.DECODE
        if loops == {_Loop.LANES} or (loops and loops <= _PER_BLOCK):
            return max(loops)
        return _Loop.ENCODE if loops & {_Loop.NEW_RANGES, _Loop.ENCODE} else _Loop.UPDATE

    def _holds_int8(self, index: int) -> bool:
        return self.slots[index].coded and self.slots[index].dtype == "int8"

    def _access(self, index: int) -> str | None:
        """The kind and the place of the current entry of a slot, unless that holds plain floats."""
        spec = self.slots[index]
        if spec.scope == "block":
            block = f"first // {BLOCK}" if self.program.reductions else "block + b"
            return f"range(slot{index}, {block}"
        return f"{spec.dtype}(slot{index}, i" if spec.coded else None

    def expression(self, symbol: Symbol) -> str:
        if symbol.op == "slot" and (access := self._access(symbol.args[0])):
            return f"work(load_{access}))"
        if symbol.op == "grad" and self._buffers_grad:
            return "clipped[i - start]"
        if symbol.op == "lane":
            return "work(lane(i))"
        if symbol.op in _REDUCTIONS:
            return self.kept(symbol)
        if symbol.op in codes.Bits._fields:
            return f"{symbol.op}({', '.join(arg.name for arg in symbol.args)})"
        return super().expression(symbol)

    def store(self, index: int) -> str:
        access = self._access(index)
        return (
            f"store_{access}, {self.program.slots[index].name})" if access else super().store(index)
        )

    def stored_in(self, loop: _Loop) -> list[int]:
        """The slots that a loop stores."""
        loops = {
            i: _Loop.NEW_RANGES
            if spec.scope == "block"
            else _Loop.ENCODE
            if self._holds_int8(i)
            else _Loop.UPDATE
            for i, spec in enumerate(self.slots)
            if i in self.program.slots and not spec.scalar
        }
        return [index for index in loops if loops[index] == loop]

    def stores(self, loop: _Loop) -> list[str]:
        weights = self.store_param() if loop == _Loop.UPDATE else []
        return [*map(self.store, self.stored_in(loop)), *weights]

    def kept(self, symbol: Symbol) -> str:
        """Where a symbol waits for a later loop."""
        at = {BLOCK: "j", _STRIP: "b"}.get(self._room(symbol), f"b * {BLOCK} + j")
        return f"kept_{symbol.name}[{at}]"

    def _room(self, symbol: Symbol) -> int:
        """How many of a symbol's values wait at once."""
        loop = self.loops[symbol.name]
        if loop in _PER_BLOCK:
            return _STRIP
        is_encoded = any(x.name == symbol.name for x in self.inputs(_Loop.ENCODE))
        return _STRIP * BLOCK if is_encoded and loop != _Loop.LANES else BLOCK

    def inputs(self, loop: _Loop) -> list[Symbol]:
        """What a loop takes from earlier ones."""
        used = {
            arg.name
            for symbol in self.varying
            if (self._measuring if symbol.op in _REDUCTIONS else self.loops[symbol.name]) == loop
            for arg in _operands(symbol)
        }
        used |= {self.program.slots[index].name for index in self.stored_in(loop)}
        if loop == _Loop.UPDATE and self.program.param is not None:
            used.add(self.program.param.name)
        return [s for s in self.varying if s.name in used and self.loops[s.name] < loop]

    def updating(self) -> list[str]:
        buffer = [
            f"clipped = scratch(work(0), {UNIT_CHUNK})",
            *self.in_runs(["clipped[i - start] = load_grad(grad, i) * factor"]),
        ]
        return ["use_widest_vectors()", *(buffer if self._buffers_grad else ()), *self._walk()]

    def _walk(self) -> list[str]:
        if not self._in_blocks:
            update = [*map(self.assign, self.varying), *self.stores(_Loop.UPDATE)]
            return self.in_runs(update)
        passed = {symbol.name for loop in _Loop for symbol in self.inputs(loop)}
        held = [x for x in self.varying if x.name in passed or x.op in _REDUCTIONS]

        def body(loop: _Loop) -> list[str]:
            own = [symbol for symbol in self.varying if self.loops[symbol.name] == loop]
            return [
                *(
                    f"{x.name} = {self.kept(x)}{' != 0' if x.op in TESTS else ''}"
                    for x in self.inputs(loop)
                ),
                *map(self.assign, own),
                *(f"{self.kept(s)} = {s.name}" for s in own if s.name in passed),
                *self.stores(loop),
            ]

        def each_value(lines: list[str], fetches: Sequence[str] = ()) -> list[str]:
            # A fixed length spares a whole block the checks and remainders of a vector loop.
            each = ["i = first + j", *lines]
            whole, last = (f"for j in range({n}):" for n in (BLOCK, "stop - first"))
            return [
                f"first = (block + b) * {BLOCK}",
                *fetches,
                *nested(f"if stop - first >= {BLOCK}:", nested(whole, each)),
                *nested("else:", nested(last, each)),
            ]

        totals = [(total, *_REDUCTIONS[total.op]) for total in self.extremes]
        folds = [f"{t.name} = {fold}({t.name}, {t.args[0].name})" for t, _, fold in totals]
        # Encoding reads no memory, so the codes of a later strip are fetched meanwhile.
        of_codes = [x for x in self.varying if x.op == "slot" and self._holds_int8(x.args[0])]
        others = [x for x in self.varying if all(x is not code for code in of_codes)]
        update = [
            *each_value(body(_Loop.DECODE), self._fetches(others, _AHEAD)),
            *(f"{total.name} = {initial}" for total, initial, _ in totals),
            *each_value([*body(self._measuring), *folds]),
            *(f"{self.kept(total)} = {total.name}" for total in self.extremes),
            *(each_value(body(_Loop.UPDATE)) if self._measuring == _Loop.MOMENTS else ()),
        ]
        loops = [body(_Loop.OLD_RANGES), update, body(_Loop.NEW_RANGES)]
        loops.append(each_value(body(_Loop.ENCODE), self._fetches(of_codes, 2 * _STRIP * BLOCK)))
        each_block = f"for b in range(min({_STRIP}, end - block)):"
        ranges = (i for i, spec in enumerate(self.slots) if spec.scope == "block")
        strip = [f"prefetch(slot{i} + (block + {4 * _STRIP}) * 4, 1)" for i in ranges]
        strip += [line for lines in loops for line in nested(each_block, lines)]
        return [
            *(f"kept_{x.name} = scratch({_kind(x)}(0), {self._room(x)})" for x in held),
            *nested(f"for j in range({BLOCK}):", ["i = j", *body(_Loop.LANES)]),
            f"end = (stop + {BLOCK - 1}) // {BLOCK}",
            *nested(f"for block in range(start // {BLOCK}, end, {_STRIP}):", strip),
        ]
