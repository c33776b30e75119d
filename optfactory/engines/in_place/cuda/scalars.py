"""Print a pass's scalars as a small Triton kernel, which runs ahead of the pass itself.

It has one lane for each parameter, and computes in double. The kernel on the values then needs no
double arithmetic, and few registers.
"""

from collections.abc import Sequence

from optfactory.core.program import Program
from optfactory.core.slots import SlotSpec
from optfactory.core.symbols import TESTS
from optfactory.engines.in_place.cuda.source import OPERATIONS, given_scalars
from optfactory.engines.in_place.table import ABSENT, FIRST_SLOT, GROUP

LANES = 32

# These use only what Triton's interpreter has, so that they are tested without a GPU.
_KERNEL = """\
import triton
import triton.language as tl

@triton.jit
def expm1(x):
    u = tl.exp(x)
    return tl.where(u == 1, x, tl.where(tl.abs(x) < 1, (u - 1) * x / tl.log(u), u - 1))

@triton.jit
def tanh(x):
    t = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, t, -t) / (t + 2)

@triton.jit
def power(a, b):
    size = tl.where((b == 0) | (tl.abs(a) == 1), 1.0, tl.exp(b * tl.log(tl.abs(a))))
    signed = tl.where(tl.floor(b / 2) == b / 2, size, -size)
    return tl.where(a < 0, tl.where(tl.floor(b) == b, signed, float("nan")), size)

@triton.jit(do_not_specialize=["count", "sums_width", "scale_stride"])
def kernel(rows, grads, numbers, sums, scales, when, floats, count, sums_width, scale_stride):
    row = tl.program_id(0).to(tl.int64) * {lanes} + tl.arange(0, {lanes})
    given = tl.load(grads + row, row < count, {absent}) != {absent}
    applied = given & (tl.load(when + 0 * row) != 0)
    group = tl.load(rows + {width} * row + {group}, given, 0)
{body}
"""

_OPERATIONS = OPERATIONS | {
    "expm1": "expm1({0})",
    "tanh": "tanh({0})",
    "pow": "power({0}, {1})",
    "narrow": "{0}",
}


def scalars_source(program: Program, slots: Sequence[SlotSpec], number_count: int) -> str:
    """The kernel that fills `floats` with each row's `given_scalars`, and writes scalar slots."""
    width = FIRST_SLOT + len(slots)

    def counter(index: int) -> str:
        address = f"tl.load(rows + {width} * row + {FIRST_SLOT + index}, given, 0)"
        return f"{address}.to(tl.pointer_type(tl.float64))"

    lines = []
    for symbol in (symbol for symbol in program.symbols if symbol.scalar):
        at = symbol.args[0]
        if symbol.operands:
            value = _OPERATIONS[symbol.op].format(*(operand.name for operand in symbol.operands))
        elif symbol.op == "constant":
            value = f"tl.full(({LANES},), float('{at!r}'), tl.float64)"
        else:
            places = {
                "number": f"numbers + {number_count} * group + {at}",
                "sum": f"sums + sums_width * row + {at}",
                "scale": "scales + scale_stride * row",
            }
            value = f"tl.load({places.get(symbol.op) or counter(at)}, given, 1.0)"
        lines.append(f"{symbol.name} = {value}")
    results = given_scalars(program)
    for position, symbol in enumerate(results):
        value = f"tl.where({symbol.name}, 1.0, 0.0)" if symbol.op in TESTS else symbol.name
        lines.append(f"tl.store(floats + {len(results)} * row + {position}, {value}, given)")
    # Several threads may read one counter, and one writes it.
    lines.append("tl.debug_barrier()")
    for index, new in program.slots.items():
        if slots[index].scalar:
            lines.append(f"tl.store({counter(index)}, {new.name}, applied)")
    for column, new in program.shared.items():
        lines.append(f"tl.store(sums + sums_width * row + {column}, {new.name}, applied)")
    body = "\n".join("    " + line for line in lines)
    return _KERNEL.format(lanes=LANES, absent=ABSENT, width=width, group=GROUP, body=body)
