"""Print a traced formula, or a norm, as the source of one Numba kernel.

Only positions and numbers reach the source: no name that a user or plugin chose.
"""

import hashlib
import math
from pathlib import Path

from optfactory.core.bound_rule import working_dtype
from optfactory.engines.in_place.table import ABSENT, CHUNKS, FIRST_SLOT, PARAM, WORK
from optfactory.engines.in_place.trace import INFIX, Program, Symbol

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
    "round_float16": "round_param({0})",
    "round_bfloat16": "round_param({0})",
}

_RUN, _LONG_CHUNK, _BYTES_AHEAD = 128, 2**14, 4096

# The cache goes by a kernel's source, so what the kernel imports is hashed in here.
_PRIMITIVES = hashlib.sha256(Path(__file__).with_name("primitives.py").read_bytes()).hexdigest()

HEADER = f"""\
# primitives {_PRIMITIVES}
import math
from math import inf, nan
from numba import njit
from numpy import float64, floor, int64
from optfactory.engines.in_place.cpu.primitives import *

int64s, float64s = pointer_to("int64"), pointer_to("float64")
"""

FRAME = {
    **dict.fromkeys("rows row_bytes row_count all_numbers numbers_bytes tickets".split(), "int64"),
    **dict.fromkeys("chunks grads shares modes".split(), "int64s"),
    "floats": "float64s",
    "share_count": "int64",
}
"""The words that a kernel is given, in order, each with its type there."""

_UNPACK = "; ".join(f"{name} = {kind}(words[{i}])" for i, (name, kind) in enumerate(FRAME.items()))

# The arguments are those that PyTorch's thread pool passes.
_KERNEL = f"""\
{HEADER}
from numpy import {{work}} as work

load_param, store_param, round_param = accessors({{dtype!r}})
load_grad, _, _ = accessors({{grad_dtype!r}})
load_slot, store_slot, _ = accessors({{work!r}})
load_counter, store_counter, _ = accessors("float64")

@njit(nogil=True, error_model="numpy", fastmath={{fastmath}})
def kernel(_begin, _end, frame):
    words = int64s(frame)
    {_UNPACK}
    callers_mode, mode = swap_float_mode(-1, 0), -1
    while True:
        share = take_ticket(tickets, 0)
        if share >= share_count:
            break
        for chunk in range(shares[share], shares[share + 1]):
            row, start, stop = chunks[3 * chunk], chunks[3 * chunk + 1], chunks[3 * chunk + 2]
            own = int64s(rows + row * row_bytes)
            numbers = float64s(all_numbers + own[{WORK}] * numbers_bytes)
            grad = grads[row]
            if grad == {ABSENT}:
                continue
            if modes[row] != mode:
                mode = modes[row]
                swap_float_mode(~FLUSH_DENORMALS, mode)
{{body}}
    swap_float_mode(0, callers_mode)
"""

IS_LAST_CHUNK = f"own[{CHUNKS}] == 1 or take_ticket(tickets, row + 1) + 1 == own[{CHUNKS}]"
"""Every chunk of a tensor reads its counters, so the last to finish writes them."""


def kernel_source(body: list[str], dtype: str, grad_dtype: str, fastmath: str = "False") -> str:
    """The kernel that runs these statements on every chunk that has a gradient."""
    return _KERNEL.format(
        body="\n".join(" " * 12 + line for line in body),
        work=working_dtype(dtype),
        dtype=dtype,
        grad_dtype=grad_dtype,
        fastmath=fastmath,
    )


def addresses(slots: int) -> list[str]:
    """The statements that find the current row's parameter and slots."""
    held = [f"slot{index} = own[{FIRST_SLOT + index}]" for index in range(slots)]
    return [f"param = own[{PARAM}]", *held]


def value_loop(body: list[str], streams: dict[str, str]) -> list[str]:
    """Run statements for each `i` of a chunk. `streams` gives each address's dtype.

    The processor's own prefetching stops at every page, so a long chunk goes in short runs that
    each ask for what lies ahead. That is a tenth faster from memory, and slower from the cache.
    """
    widths = {name: int(dtype[-2:]) // 8 for name, dtype in streams.items()}
    ahead = _BYTES_AHEAD // len(streams)
    fetches = [
        f"prefetch({name} + first * {width} + {ahead}, {_RUN * width // 64})"
        for name, width in widths.items()
    ]
    return [
        f"run = {_RUN} if stop - start >= {_LONG_CHUNK} else {_LONG_CHUNK}",
        "first = start",
        "while first < stop:",
        f"    if run == {_RUN}:",
        *("        " + line for line in fetches),
        "    last = select(first + run < stop, first + run, stop)",
        "    for i in range(first, last):",
        *("        " + line for line in body),
        "    first = last",
    ]


def program_streams(program: Program, dtype: str, grad_dtype: str) -> dict[str, str]:
    """The addresses that a program reads values from, with their dtypes."""
    read = [
        symbol.args[0] for symbol in program.symbols if symbol.op == "slot" and not symbol.scalar
    ]
    slots = {f"slot{index}": working_dtype(dtype) for index in read}
    return {"grad": grad_dtype, **slots} | ({} if program.param is None else {"param": dtype})


def expression(symbol: Symbol) -> str:
    """The source that computes a symbol from its operands."""
    if symbol.op in _OPERATIONS:
        template = _OPERATIONS[symbol.op]
        template = (
            template.replace("work(", "float64(")
            if symbol.scalar and symbol.op == "sign"
            else template
        )
        return template.format(*(arg.name for arg in symbol.args))
    (value,) = symbol.args
    return {
        "constant": f"float64({value!r})",
        "number": f"numbers[{value}]",
        "scale": "floats[row]",
        "grad": "load_grad(grad, i)",
        "param": "load_param(param, i)",
        "slot": f"load_counter(slot{value}, 0)" if symbol.scalar else f"load_slot(slot{value}, i)",
    }[symbol.op]


def update_source(program: Program, counters: list[bool], dtype: str, grad_dtype: str) -> str:
    """The kernel that applies a program. `floats` holds each row's factor on its gradient."""
    ahead = addresses(len(counters))
    loop: list[str] = []
    last = []
    for symbol in program.symbols:
        (ahead if symbol.scalar else loop).append(f"{symbol.name} = {expression(symbol)}")
    if program.param is not None:
        loop.append(f"store_param(param, i, {program.param.name})")
    for index, symbol in program.slots.items():
        if counters[index]:
            last.append(f"store_counter(slot{index}, 0, {symbol.name})")
        else:
            loop.append(f"store_slot(slot{index}, i, {symbol.name})")
    body = [
        *ahead,
        *value_loop(loop, program_streams(program, dtype, grad_dtype)),
        f"if {IS_LAST_CHUNK}:",
        *("    " + line for line in last),
    ]
    return kernel_source(body, dtype, grad_dtype)


def norm_source(p: float, grad_dtype: str) -> str:
    """The kernel that writes each chunk's sum of `|g|**p`, or largest `|g|`, to `floats`."""
    size = "abs(float64(load_grad(grad, i)))"
    if math.isinf(p):  # As integers, sizes keep their order and NaN is the largest.
        total, step = "0", f"max(total, float64({size}).view(int64))"
    else:
        power = {1.0: size, 2.0: f"{size} ** 2"}.get(p, f"{size} ** float64s(all_numbers)[0]")
        total, step = "0.0", f"total + {power}"
    body = [
        f"total = {total}",
        *value_loop([f"total = {step}"], {"grad": grad_dtype}),
        f"floats[chunk] = {'int64(total).view(float64)' if math.isinf(p) else 'total'}",
    ]
    # Reordering lets the sum use vectors. Any other fast-math flag could optimise NaN away.
    return kernel_source(body, grad_dtype, grad_dtype, fastmath="{'reassoc'}")
