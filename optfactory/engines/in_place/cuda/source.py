"""Print one pass of a program as the source of a Triton kernel.

Only positions and numbers reach the source: no name that a user or plugin chose.
"""

import math
from collections.abc import Callable, Sequence

from optfactory.core.integers import INTEGER_INFIX
from optfactory.core.program import Program
from optfactory.core.slots import BLOCK, SlotSpec, working_dtype
from optfactory.core.symbols import INFIX, TESTS, Symbol
from optfactory.engines.codes.codes import BFLOAT16, BINADE, MAGNITUDE
from optfactory.engines.in_place.table import ABSENT, FIRST_SLOT, PARAM

TILE = 1024
"""How many values one instance of a kernel holds at a time, as rows of one block each."""

_TAIL = 256
"""The same in the masked loop, whose width sets how many registers the whole kernel needs."""

OPERATIONS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in INFIX.items()},
    **{op: f"tl.{op}({{0}})" for op in "abs cos exp floor log sqrt".split()},
    **{op: f"libdevice.{op}({{0}})" for op in ("expm1", "tanh")},
    **{op: f"tl.{op}({{0}}, {{1}}, tl.PropagateNan.ALL)" for op in ("maximum", "minimum")},
    "pow": "libdevice.pow({0}, {1})",
    "neg": "{0} * -1.0",
    "isfinite": "tl.abs({0}) < float('inf')",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, {0}))",
    "where": "tl.where({0}, {1}, {2})",
}
_PATTERN = "{0}.to(tl.float32).to(tl.int32, bitcast=True)"
_VALUE = ".to(tl.float32, bitcast=True).to(tl.{work})"
_BITS = {
    "lane": f"(i % {BLOCK}).to(tl.{{work}})",
    "level": f"({_PATTERN} & {MAGNITUDE}).to(tl.float32).to(tl.{{work}})",
    "magnitude": "{0}.to(tl.float32).to(tl.int32)" + _VALUE,
    "binade": f"({_PATTERN} & {BINADE}){_VALUE}",
    "truncated": f"({_PATTERN} & {BFLOAT16}){_VALUE}",
    "copysign": "tl.where({1} < 0, -tl.abs({0}), tl.abs({0}))",
    "code": "{0}.to(tl.int32).to(tl.{work}) + {1}",
    "larger": "tl.maximum({0}, {1})",
    "smaller": "tl.minimum({0}, {1})",
    "block_max": "tl.max(tl.where({inside}, {0}, -float('inf')), 1, keep_dims=True)",
    "block_min": "tl.min(tl.where({inside}, {0}, float('inf')), 1, keep_dims=True)",
}
_INTEGERS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in INTEGER_INFIX.items()},
    **{f"float_of_int{n}": f"{{0}}.to(tl.int{n}).to(tl.float32)" for n in (8, 16, 32)},
    "int_clip": "tl.minimum(tl.maximum({0}, {1}), {2})",
    "int_of": "{0}.to(tl.int32)",
    "bits_of": "{0}.to(tl.int32, bitcast=True)",
    "from_bits": "{0}.to(tl.float32, bitcast=True)",
    "position": "start.to(tl.int32) + offset + i",
}
# In float32, Triton's plain forms of these two are approximations.
_ROUNDED_RIGHT = {"sqrt": "tl.sqrt_rn({0})", "div": "tl.div_rn({0}, {1})"}

# A chunk's start is 64-bit. Offsets from there are 32-bit, which saves registers.
_KERNEL = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def kernel(rows, chunks, grads, when, floats, partials):
    chunk = tl.program_id(0).to(tl.int64)
    row = tl.load(chunks + 3 * chunk)
    start = tl.load(chunks + 3 * chunk + 1)
    stop = (tl.load(chunks + 3 * chunk + 2) - start).to(tl.int32)
    grad_at = tl.load(grads + row)
    if (grad_at != {absent}) & (tl.load(when) != 0):
{body}
"""


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]


def _kernel(body: list[str]) -> str:
    return _KERNEL.format(absent=ABSENT, body="\n".join(_indented(_indented(body))))


def _loops(dtypes: dict[str, str], tile: Callable[[str], list[str]]) -> list[str]:
    """Walk the chunk. `dtypes` names the arrays, and `tile(mask)` gives the work on one tile.

    Whole tiles of aligned arrays get a loop with no mask, which alone compiles to wide loads.
    """

    def loop(first: str, last: str, whole: bool) -> list[str]:
        size, lines = TILE if whole else _TAIL, []
        for name, dtype in dtypes.items():
            pointer = f"{name}_at.to(tl.pointer_type(tl.{dtype})) + start + offset"
            lines.append(f"{name} = " + (f"tl.multiple_of({pointer}, 16)" if whole else pointer))
        lines += tile("None") if whole else ["inside = i < stop - offset", *tile("inside")]
        return [
            f"block = tl.arange(0, {size // BLOCK})[:, None]",
            f"i = block * {BLOCK} + tl.arange(0, {BLOCK})[None, :]",
            f"for offset in range({first}, {last}, {size}):",
            *_indented(lines),
        ]

    aligned = f"({' | '.join(f'{name}_at' for name in dtypes)}) % 16 == 0"
    return [
        f"middle = tl.where({aligned}, stop - stop % {TILE}, 0)",
        *loop("0", "middle", True),
        *loop("middle", "stop", False),
    ]


def given_scalars(program: Program) -> list[Symbol]:
    """The scalars that the kernel reads. `cuda.scalars` computes them."""
    read = [
        operand for symbol in program.symbols if not symbol.scalar for operand in symbol.operands
    ]
    results = [*program.slots.values(), *(reduction.operand for reduction in program.reductions)]
    read += [symbol for symbol in results if symbol.op == "narrow"]
    return list({symbol.name: symbol for symbol in read if symbol.scalar}.values())


def kernel_source(program: Program, slots: Sequence[SlotSpec], dtype: str, grad_dtype: str) -> str:
    """The kernel of one pass. A reading pass writes each chunk's sums to `partials`.

    `grads` has each row's gradient, and `floats` its `given_scalars`.
    """
    work = working_dtype(dtype)
    operations = OPERATIONS | _BITS | _INTEGERS | (_ROUNDED_RIGHT if work == "float32" else {})
    specs = {f"slot{index}": spec for index, spec in enumerate(slots) if not spec.scalar}
    columns = {f"slot{index}": FIRST_SLOT + index for index in range(len(slots))}
    dtypes = {name: spec.dtype for name, spec in specs.items() if spec.scope != "block"}
    dtypes |= {"grad": grad_dtype, "param": dtype} if slots else {"grad": grad_dtype}
    results = {f"slot{i}": new for i, new in program.slots.items() if f"slot{i}" in specs}
    results |= {} if program.param is None else {"param": program.param}

    def tile(mask: str) -> list[str]:
        def place(array: str) -> tuple[str, str]:
            """A tile's addresses, and their mask."""
            if array in dtypes:
                return f"{array} + i", mask
            first = f"{array}_at.to(tl.pointer_type(tl.float32)) + start // {BLOCK}"
            ranges = f"{first} + offset // {BLOCK} + block"
            return ranges, f"block * {BLOCK} < stop - offset"

        lines, inside = [], "True" if mask == "None" else mask
        for symbol in (symbol for symbol in program.symbols if not symbol.scalar):
            if symbol.op in operations:
                names = [operand.name for operand in symbol.operands]
                value = operations[symbol.op].format(*names, work=work, inside=inside)
            elif symbol.op == "int":
                value = f"tl.full((1, 1), {symbol.args[0]}, tl.int32)"
            else:
                array = f"slot{symbol.args[0]}" if symbol.op == "slot" else symbol.op
                value = "tl.load({}, {}).to(tl.{})".format(*place(array), work)
            lines.append(f"{symbol.name} = {value}")
        for k, (operand, p, *_) in enumerate(program.reductions):
            if not operand.scalar:
                x = f"tl.where({inside}, {operand.name}, 0.0).to(tl.float64)"
                total = f"{'whole' if mask == 'None' else 'tail'}{k}"
                lines += [f"x = {x}", f"{total} = {_fold(p).format(total)}"]
        # Many threads read a range, and one writes it.
        if results and specs.keys() - dtypes.keys():
            lines.append("tl.debug_barrier()")
        for array, new in results.items():
            is_code = array in specs and specs[array].dtype == "bfloat16"
            value = f"{new.name}.to(tl.float32)" if is_code else new.name
            lines.append("tl.store({0}, {2}, {1})".format(*place(array), value))
        return lines

    scalars, width = given_scalars(program), FIRST_SLOT + len(slots)
    ahead = [
        f"{name}_at = tl.load(rows + {width} * row + {column})"
        for name, column in (({"param": PARAM} | columns) if slots else {}).items()
    ]
    ahead.append(f"case = floats + {len(scalars)} * row")
    for position, symbol in enumerate(scalars):
        value = f"tl.load(case + {position})"
        truth = f"tl.full((1, 1), {value}, tl.{work}) != 0"
        ahead.append(f"{symbol.name} = {truth if symbol.op in TESTS else value}")
    after = []
    for k, (operand, p, *_) in enumerate(program.reductions):
        kind = "int64" if p == math.inf else "float64"
        for loop, size in {"whole": TILE, "tail": _TAIL}.items():
            ahead.append(f"{loop}{k} = tl.zeros(({size // BLOCK}, {BLOCK}), tl.{kind})")
        value = f"tl.sum(whole{k}) + tl.sum(tail{k})"
        if operand.scalar:
            value = f"tl.where(start == 0, {operand.name}, 0.0)"
        elif p == math.inf:
            value = f"tl.maximum(tl.max(whole{k}), tl.max(tail{k})).to(tl.float64, bitcast=True)"
        after.append(f"tl.store(partials + chunk * {len(program.reductions)} + {k}, {value})")
    return _kernel(ahead + _loops(dtypes, tile) + after)


def _fold(p: float | None) -> str:
    """What adds a tile `x` to the total `{0}`."""
    if p == math.inf:  # As integers, sizes keep their order and NaN is the largest.
        return "tl.maximum({0}, tl.abs(x).to(tl.int64, bitcast=True))"
    general = f"tl.exp(tl.log(tl.abs(x)) * tl.full((), {p!r}, tl.float64))"
    return "{0} + " + {None: "x", 1.0: "tl.abs(x)", 2.0: "x * x"}.get(p, general)
