"""Print a traced formula, or a norm, as the source of one Numba kernel.

Only positions and numbers reach the source: no name that a user or plugin chose.
"""

import hashlib
import math
from pathlib import Path

from optfactory.engines.formula import working_dtype
from optfactory.engines.table import ABSENT, CHUNKS, FIRST_SLOT, PARAM, WORK
from optfactory.engines.trace import INFIX, Program, Symbol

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

# Numba's cache does not notice a change in what a kernel imports, so that is hashed in here.
_PRIMITIVES = hashlib.sha256(Path(__file__).with_name("primitives.py").read_bytes()).hexdigest()

_KERNEL = f"""\
# primitives {_PRIMITIVES}
import math
from math import inf, nan
from numba import njit
from numpy import float64, floor, int64, {{work}} as work
from optfactory.engines.cpu.primitives import *

load_param, store_param, round_param = accessors({{dtype!r}})
load_grad, _, _ = accessors({{grad_dtype!r}})
load_slot, store_slot, _ = accessors({{work!r}})
load_counter, store_counter, _ = accessors("float64")

@njit(nogil=True, cache=True, error_model="numpy", no_cfunc_wrapper=True, fastmath={{fastmath}})
def kernel(rows, chunks, grads, tickets, numbers, floats):
    mode = swap_float_mode(-1, FLUSH_DENORMALS)
    while True:
        chunk = take_ticket(tickets, 0)
        if chunk >= chunks.shape[0]:
            break
        row = chunks[chunk, 0]
        start = chunks[chunk, 1]
        stop = chunks[chunk, 2]
        grad = grads[row]
        if grad == {ABSENT}:
            continue
{{body}}
    swap_float_mode(0, mode)
"""


def _kernel(body: list[str], dtype: str, grad_dtype: str, fastmath: str = "False") -> str:
    return _KERNEL.format(
        body="\n".join(" " * 8 + line for line in body),
        work=working_dtype(dtype),
        dtype=dtype,
        grad_dtype=grad_dtype,
        fastmath=fastmath,
    )


def _expression(symbol: Symbol) -> str:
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
        "number": f"numbers[rows[row, {WORK}], {value}]",
        "scale": "floats[row]",
        "grad": "load_grad(grad, i)",
        "param": "load_param(param, i)",
        "slot": f"load_counter(slot{value}, 0)" if symbol.scalar else f"load_slot(slot{value}, i)",
    }[symbol.op]


def update_source(program: Program, counters: list[bool], dtype: str, grad_dtype: str) -> str:
    """The kernel that applies a program. `floats` holds each row's factor on its gradient."""
    ahead = [f"param = rows[row, {PARAM}]"]
    ahead += [f"slot{index} = rows[row, {FIRST_SLOT + index}]" for index in range(len(counters))]
    loop: list[str] = []
    last = []
    for symbol in program.symbols:
        (ahead if symbol.scalar else loop).append(f"{symbol.name} = {_expression(symbol)}")
    if program.param is not None:
        loop.append(f"store_param(param, i, {program.param.name})")
    for index, symbol in program.slots.items():
        if counters[index]:
            last.append(f"store_counter(slot{index}, 0, {symbol.name})")
        else:
            loop.append(f"store_slot(slot{index}, i, {symbol.name})")
    body = [
        *ahead,
        "for i in range(start, stop):",
        *("    " + line for line in loop),
        "# Every chunk of a tensor reads its counters, so the last to finish writes them.",
        f"if take_ticket(tickets, row + 1) + 1 == rows[row, {CHUNKS}]:",
        *("    " + line for line in last),
    ]
    return _kernel(body, dtype, grad_dtype)


def norm_source(p: float, grad_dtype: str) -> str:
    """The kernel that writes each chunk's sum of `|g|**p`, or largest `|g|`, to `floats`."""
    size = "abs(float64(load_grad(grad, i)))"
    if math.isinf(p):  # As integers, sizes keep their order and NaN is the largest.
        total, step = "0", f"max(total, float64({size}).view(int64))"
    else:
        power = {1.0: size, 2.0: f"{size} ** 2"}.get(p, f"{size} ** numbers[0, 0]")
        total, step = "0.0", f"total + {power}"
    body = [
        f"total = {total}",
        "for i in range(start, stop):",
        f"    total = {step}",
        f"floats[chunk] = {'int64(total).view(float64)' if math.isinf(p) else 'total'}",
    ]
    # Reordering lets the sum use vectors. Any other fast-math flag could optimise NaN away.
    return _kernel(body, grad_dtype, grad_dtype, fastmath="{'reassoc'}")
