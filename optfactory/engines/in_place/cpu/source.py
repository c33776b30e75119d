"""Print one pass of a program as the source of a Numba kernel.

Only positions and numbers reach the source: no name that a user or plugin chose.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import ascii_letters

from llvmlite import binding

from optfactory.core.integers import INTEGER_INFIX
from optfactory.core.program import Program
from optfactory.core.slots import BLOCK, SlotSpec, working_dtype
from optfactory.core.symbols import INFIX, Symbol
from optfactory.engines.in_place.table import ABSENT, CHUNKS, FIRST_SLOT, GROUP, PARAM

_OPERATIONS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in INFIX.items()},
    **{op: f"math.{op}({{0}})" for op in "cos exp expm1 isfinite log sqrt tanh".split()},
    "abs": "abs({0})",
    "floor": "floor({0})",
    "neg": "-{0}",
    "maximum": "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "sign": "select(abs({0}) > work(0), math.copysign(work(1), {0}), {0})",
    "where": "select({0}, {1}, {2})",
    "narrow": "work({0})",
    **{op: f"int32({{0}} {sign} {{1}})" for op, sign in INTEGER_INFIX.items()},
    **{f"float_of_{kind}": f"work({kind}({{0}}))" for kind in ("int8", "int16", "int32")},
    "int_clip": "min(max({0}, {1}), {2})",
    "int_of": "int32({0})",
    "bits_of": "bits_of({0})",
    "from_bits": "from_bits({0})",
}

_SLOW = {"pow", "cos", "exp", "expm1", "log", "tanh"}

_RUN, _LONG_CHUNK, _BYTES_AHEAD = BLOCK, 2**14, 4096

_IS_ZEN = binding.get_host_cpu_name().startswith("znver")
"""On AMD's Zen, prefetching makes a pass that writes up to a tenth slower."""

# The cache goes by a kernel's source, so what the kernel imports is hashed in here.
_PRIMITIVES = hashlib.sha256(Path(__file__).with_name("primitives.py").read_bytes()).hexdigest()

HEADER = f"""\
# primitives {_PRIMITIVES}
import math
from math import inf, nan
from numba import njit
from numpy import float64, floor, int8, int16, int32, int64
from optfactory.engines.in_place.cpu.primitives import *

int64s, float64s = pointer_to("int64"), pointer_to("float64")
"""

FRAME = {
    **dict.fromkeys(
        "rows row_bytes all_numbers numbers_bytes all_sums sums_bytes".split(), "int64"
    ),
    **dict.fromkeys("chunks grads shares claims modes units".split(), "int64s"),
    **dict.fromkeys("scales partials order by_unit".split(), "float64s"),
    **dict.fromkeys("tickets share_count".split(), "int64"),
}
"""The words that a kernel is given, in order, each with its type there."""

_UNPACK = "; ".join(f"{name} = {kind}(words[{i}])" for i, (name, kind) in enumerate(FRAME.items()))

# The arguments are those that PyTorch's thread pool passes. Each thread starts at its own share, so
# that on each step it finds the same values in its cache, and goes on until all are claimed.
_KERNEL = f"""\
{HEADER}
from numpy import {{work}} as work

load_param, store_param = accessors({{dtype!r}})
load_grad, _ = accessors({{grad_dtype!r}})
load_slot, store_slot = accessors({{work!r}})
load_code, store_code = accessors({{code!r}})
load_counter, store_counter = accessors("float64")

@njit(nogil=True, error_model="numpy", fastmath={{fastmath}})
def kernel(begin, _end, frame):
    words = int64s(frame)
    {_UNPACK}
    callers_mode, mode = swap_float_mode(-1, 0), -1
    {{remembered}}
    for turn in range(begin, begin + share_count):
        share = turn if turn < share_count else turn - share_count
        if claims[share] or take_ticket(words[{list(FRAME).index("claims")}], share):
            continue
        for chunk in range(shares[share], shares[share + 1]):
            row, start, stop = chunks[3 * chunk], chunks[3 * chunk + 1], chunks[3 * chunk + 2]
            own = int64s(rows + row * row_bytes)
            numbers = float64s(all_numbers + own[{GROUP}] * numbers_bytes)
            sums = float64s(all_sums + row * sums_bytes)
            grad = grads[row]
            if grad == {ABSENT}:
                continue
            is_first = modes[row] != mode
            if is_first:
                mode = modes[row]
                swap_float_mode(~FLUSH_DENORMALS, mode)
{{body}}
    swap_float_mode(0, callers_mode)
"""


def nested(head: str, lines: Iterable[str]) -> list[str]:
    return [head, *("    " + line for line in lines)]


class Printer:
    """Prints one pass of a program, on these slots.

    A reading pass writes each chunk's sums to `partials`, and the last pass updates. An unusual
    power is read from `order`, so that no new number needs a new kernel.
    """

    header, update_fastmath, block_aligned = "", "False", False

    def __init__(
        self,
        program: Program,
        slots: Sequence[SlotSpec],
        dtype: str,
        grad_dtype: str,
        clips_units: bool = False,
    ) -> None:
        self.clips_units = clips_units
        self.program, self.slots, self.dtype, self.grad_dtype = program, slots, dtype, grad_dtype
        self.varying = [symbol for symbol in program.symbols if not symbol.scalar]

    @property
    def reads(self) -> bool:
        return bool(self.program.reductions)

    def body(self) -> list[str]:
        """The statements for one chunk."""
        program = self.program
        return [
            f"param = own[{PARAM}]",
            *(f"slot{index} = own[{FIRST_SLOT + index}]" for index in range(len(self.slots))),
            *(line for symbol in program.symbols if symbol.scalar for line in self._scalar(symbol)),
            *(self.reading() if self.reads else [*self.updating(), *self._counting()]),
        ]

    def _scalar(self, symbol: Symbol) -> list[str]:
        """Tensors mostly have one count of updates, and so share what is slow to compute."""
        if symbol.op not in _SLOW:
            return [self.assign(symbol)]
        seen = {f"{symbol.name}_{i}": f"float64({x.name})" for i, x in enumerate(symbol.args)}
        tests = " or ".join(f"{old} != {new}.view(int64)" for old, new in seen.items())
        keep = [f"{old} = {new}.view(int64)" for old, new in seen.items()]
        return nested(f"if is_first or {tests}:", [self.assign(symbol), *keep])

    def source(self) -> str:
        slow = [x.name for x in self.program.symbols if x.scalar and x.op in _SLOW]
        return self.header + _KERNEL.format(
            remembered="; ".join(f"{name}, {name}_0, {name}_1 = 0.0, 0, 0" for name in slow),
            body="\n".join(" " * 12 + line for line in self.body()),
            work=working_dtype(self.dtype),
            dtype=self.dtype,
            code="int8" if any(x.dtype == "int8" and not x.coded for x in self.slots) else "int16",
            grad_dtype=self.grad_dtype,
            # Reordering lets a sum use vectors. Any other flag could optimise NaN away.
            fastmath="{'reassoc'}" if self.reads else self.update_fastmath,
        )

    def assign(self, symbol: Symbol) -> str:
        return f"{symbol.name} = {self.expression(symbol)}"

    def expression(self, symbol: Symbol) -> str:
        """The source that computes a symbol from its operands."""
        if template := _OPERATIONS.get(symbol.op):
            if symbol.scalar and symbol.op == "sign":
                template = template.replace("work(", "float64(")
            return template.format(*(arg.name for arg in symbol.args))
        (value,) = symbol.args
        if symbol.op == "slot" and not symbol.scalar:
            return f"load_{self._kind(value)}(slot{value}, i)"
        return {
            "constant": f"float64({value!r})",
            "number": f"numbers[{value}]",
            "sum": f"sums[{value}]",
            "scale": "scales[row]",
            "grad": "load_grad(grad, i) * factor" if self.clips_units else "load_grad(grad, i)",
            "param": "load_param(param, i)",
            "slot": f"load_counter(slot{value}, 0)",
            "int": f"int32({value})",
            "position": "int32(i)",
        }[symbol.op]

    def _kind(self, index: int) -> str:
        return "code" if self.slots[index].dtype in ("int8", "int16") else "slot"

    def reading(self) -> list[str]:
        before, each, after = [], [], []
        for k, (operand, p, *_) in enumerate(self.program.reductions):
            x, total = f"float64({operand.name})", f"total{k}"
            if operand.scalar:
                before.append(f"{total} = select(start == 0, {x}, 0.0)")
            elif p == math.inf:  # As integers, sizes keep their order and NaN is the largest.
                before.append(f"{total} = 0")
                each.append(f"{total} = max({total}, float64(abs({x})).view(int64))")
                total = f"int64({total}).view(float64)"
            else:
                terms = {None: x, 1.0: f"abs({x})", 2.0: f"{x} * {x}"}
                before.append(f"{total} = 0.0")
                each.append(f"{total} += {terms.get(p, f'abs({x}) ** order[0]')}")
            after.append(f"partials[chunk * {len(self.program.reductions)} + {k}] = {total}")
        loop = (
            self._each_value([*map(self.assign, self.varying), *each], self.varying) if each else []
        )
        return [*before, *loop, *after]

    def updating(self) -> list[str]:
        """Most updates leave some slots alone, such as Lookahead's, and need not even read them."""
        written = [i for i in self.program.slots if not self.slots[i].scalar]
        rare = {x.name for i in written for x in self._written_only_if(i)}
        usual = self._update_loop([i for i in written if not self._written_only_if(i)], rare)
        if not rare:
            return usual
        return [
            *nested(f"if {' | '.join(sorted(rare))}:", self._update_loop(written, set())),
            *nested("else:", usual),
        ]

    def _update_loop(self, written: list[int], false: set[str]) -> list[str]:
        """The loop that stores the parameter and these slots, given that some tests are `false`."""
        results = [self.program.param, *map(self.program.slots.get, written)]
        needed, symbols, lines = {x.name for x in results if x is not None}, [], []
        for symbol in (x for x in reversed(self.varying) if x.name in needed):
            known = symbol.op == "where" and symbol.args[0].name in false
            needed.update(x.name for x in (symbol.args[2:] if known else symbol.operands))
            lines.append(f"{symbol.name} = {symbol.args[2].name}" if known else self.assign(symbol))
            symbols.append(symbol)
        body = [*reversed(lines), *self.store_param(), *map(self.store, written)]
        return self._each_value(body, symbols[::-1])

    def _written_only_if(self, index: int) -> list[Symbol]:
        """The scalar tests of which one must hold for a slot to change, if there are such."""
        new, tests = self.program.slots[index], []
        while new.op == "where" and new.args[0].scalar:
            tests.append(new.args[0])
            new = new.args[2]
        return tests if (new.op, new.args) == ("slot", (index,)) else []

    def store(self, index: int) -> str:
        """The statement that stores one value of a slot."""
        store = f"store_{self._kind(index)}(slot{index}, i, {self.program.slots[index].name})"
        tests = " | ".join(test.name for test in self._written_only_if(index))
        return f"if {tests}: {store}" if tests else store

    def store_param(self) -> list[str]:
        new = self.program.param
        return [] if new is None else [f"store_param(param, i, {new.name})"]

    def _counting(self) -> list[str]:
        """Every chunk of a tensor reads its scalar slots, so the last to finish writes them."""
        counters = {i: new for i, new in self.program.slots.items() if self.slots[i].scalar}
        return [
            f"if own[{CHUNKS}] == 1 or take_ticket(tickets, row) + 1 == own[{CHUNKS}]:",
            *(f"    store_counter(slot{index}, 0, {new.name})" for index, new in counters.items()),
            *(f"    sums[{column}] = {new.name}" for column, new in self.program.shared.items()),
        ]

    def _each_value(self, body: list[str], symbols: Sequence[Symbol]) -> list[str]:
        """Run statements, which compute these symbols, for each `i` of a chunk.

        The processor's own prefetching stops at every page, so a long chunk goes in short runs that
        each ask for what lies ahead. That is a tenth faster from memory, and slower from the cache.
        """
        if _IS_ZEN and not self.reads:
            return self.in_runs(body)
        short_run = _RUN if self.block_aligned else _LONG_CHUNK
        fetches = nested(f"if run == {_RUN}:", self._fetches(symbols) or ["pass"])
        return [
            f"run = {_RUN} if stop - start >= {_LONG_CHUNK} else {short_run}",
            *self.in_runs(body, "run", fetches),
        ]

    def _fetches(self, symbols: Sequence[Symbol], values: int = 0) -> list[str]:
        """Ask for the run that lies some `values` ahead, or by default some bytes."""
        dtypes = {"grad": self.grad_dtype, "param": self.dtype}
        streams = {symbol.op: dtypes[symbol.op] for symbol in symbols if symbol.op in dtypes}
        read = (symbol.args[0] for symbol in symbols if symbol.op == "slot")
        streams |= {f"slot{i}": self.slots[i].dtype for i in read if self.slots[i].scope != "block"}
        widths = {name: int(dtype.lstrip(ascii_letters)) // 8 for name, dtype in streams.items()}
        ahead = _BYTES_AHEAD // max(len(widths), 1)
        return [
            f"prefetch({name} + first * {n} + {values * n or ahead}, {_RUN * n // 64})"
            for name, n in widths.items()
        ]

    def in_runs(self, body: list[str], run: str = "", before: Sequence[str] = ()) -> list[str]:
        """A loop over the chunk that pauses at each multiple of `run`, and at each unit's end."""
        head = [*before, f"last = min((first | ({run} - 1)) + 1, stop)" if run else "last = stop"]
        if self.clips_units:
            head += [
                "unit = first // units[2 * row]",
                "last = min((unit + 1) * units[2 * row], last)",
                "factor = work(by_unit[2 * (units[2 * row + 1] + unit)])",
            ]
        loop = [*head, *nested("for i in range(first, last):", body), "first = last"]
        return ["first = start", *nested("while first < stop:", loop)]
