"""The bfloat16 and int8 codes for state, written once in terms of `xp`, so that they are traced.

A slow average changes by less than one step of either code, so rounding to nearest would freeze
it. Both codes round up with a probability that keeps the mean right. The chance comes from the
update count and the position alone, so a resumed run repeats it.

int8 works on *levels*. A level is the bit pattern of a float32 magnitude read as an integer, which
is a logarithm with straight pieces. Each block of values, in row-major order, spreads its codes
evenly from its smallest level above zero to its largest. Every value so keeps the same relative
precision, and none that is tiny beside its neighbours becomes zero under a division.
"""

from collections.abc import Callable
from typing import NamedTuple

from optfactory.core.slots import SlotSpec, range_names
from optfactory.rules import Array, Namespace

OCTAVE = 2.0**23
"""The difference in level that doubles a value."""

_NAN_LEVEL = float(0x7FC00000)
_FINEST_STEP = 128.0
"""float32 holds every level that is a multiple of this."""
_HIGHEST_FLOOR = (127 - 30) * OCTAVE
BINADE, BFLOAT16, MAGNITUDE = -(1 << 23), -(1 << 16), (1 << 31) - 1
"""Masks for a float32: its sign and exponent, those with 7 bits of fraction, all but its sign."""


class Bits(NamedTuple):
    """What the codes need beside `xp`. Every result is in the working dtype."""

    lane: Array
    """Each value's position in its block."""
    level: Callable[[Array], Array]
    """Rounded to float32."""
    magnitude: Callable[[Array], Array]
    """The inverse of `level`."""
    binade: Callable[[Array], Array]
    truncated: Callable[[Array], Array]
    copysign: Callable[[Array, Array], Array]
    code: Callable[[Array, Array], Array]
    """`trunc(a) + b`, where int8 holds that."""
    larger: Callable[[Array, Array], Array]
    """This and the rest are faster for taking no NaN."""
    smaller: Callable[[Array, Array], Array]
    block_max: Callable[[Array], Array]
    block_min: Callable[[Array], Array]


def dither(xp: Namespace, lane: Array, t: Array) -> Array:
    """Numbers in (0, 1). Irrational strides cover it more evenly over time than a hash would."""
    phase = t * 0.6180339887498949
    sweep = lane * 0.7548776662466927 + (phase - xp.floor(phase))
    # The margins keep rounding errors from moving a value that a code holds exactly.
    return (sweep - xp.floor(sweep)) * (1 - 2.0**-11) + 2.0**-12


def to_bfloat16(bits: Bits, x: Array, chance: Array) -> Array:
    """One of the two bfloat16 values around `x`."""
    return bits.truncated(x + bits.binade(x) * (chance * 2.0**-7))


def _grid(xp: Namespace, sign: Array) -> tuple[Array, Array]:
    """A block's number of steps, and its code for zero. With no sign, there are more steps."""
    zero = xp.where(sign < 0, 0.0 * sign, -128.0)
    return 126 - zero, zero


def from_int8(
    xp: Namespace,
    bits: Bits,
    codes: Array,
    top: Array,
    bottom: Array,
    variance: bool = False,
    signed: bool = True,
) -> Array:
    """The values. `top` is negated in a block that holds a negative one.

    A slot that may hold a `variance` takes the sign of `bottom`.
    """
    if variance:
        return bits.copysign(from_int8(xp, bits, codes, top, xp.abs(bottom)), bottom)
    steps, zero = _grid(xp, top)
    top, rank = xp.abs(top), codes - zero
    step = (top - bottom) / steps
    # An inexact step is made a little long, so that the limit gives the largest value back exactly.
    step = xp.where(bits.binade(step) == step, step, step * (1 + 2.0**-20))
    below = xp.abs(rank) - 1 if signed else codes - (zero + 1)
    # No compiler can fuse a product and a sum across `where`, so all engines decode alike.
    rise = xp.where(below >= 0, below * step, -bottom)
    level = bits.smaller(bottom + rise, bits.smaller(top, _NAN_LEVEL))
    return bits.copysign(bits.magnitude(level), rank) if signed else bits.magnitude(level)


def _aligned(
    xp: Namespace, bits: Bits, top: Array, bottom: Array, steps: Array
) -> tuple[Array, Array]:
    """The ends of the finest grid that holds this range on multiples of a power of two.

    A grid that follows its block's ends rounds every value afresh on each update, and a step that
    spans two octaves rounds a little upwards. Over thousands of updates both add up. This grid is
    up to twice as coarse, but it stays in place, and each step lies in one octave.
    """
    step = bits.larger(bits.binade((top - bottom) / steps), _FINEST_STEP)
    for _ in range(2):
        fits = top - xp.floor(bottom / step) * step <= steps * step
        step = xp.where(fits, step, 2 * step)
    top = xp.abs(xp.floor(-top / step)) * step
    return top, top - steps * step


def to_int8(
    xp: Namespace,
    bits: Bits,
    spec: SlotSpec,
    x: Array,
    chance: Array,
    last_top: Array,
    unsteady: bool = False,
) -> tuple[Array, Array, Array]:
    """The codes, top and bottom. With a `last_top` of 0, what `from_int8` gave is kept exactly.

    A value that decays for ever must not stretch its block's grid. So among signed values, as in
    a momentum, one below 2^-24 of the last top is dropped. Among others, which may be divisors,
    one is held up at 2^-48 of it, but never above 2^-30, so that a spike lifts no neighbour.

    `unsteady` is for a compiler that may compute `x` once for each use, and round it differently.
    """
    level = bits.level(x)
    alive = level > bits.larger(-last_top - 24 * OCTAVE, 0.0)
    floor = bits.smaller(last_top - 48 * OCTAVE, _HIGHEST_FLOOR)
    size = xp.where(alive, bits.larger(level, floor), 0.0)
    top, kept = bits.block_max(size), bits.copysign(size, x)
    least = bits.block_min(kept) if spec.signed else top
    bottom = bits.smaller(top, bits.larger(bits.block_min(xp.where(alive, level, 2.0**31)), floor))
    steps, zero = _grid(xp, least)
    nothing = bottom / 2
    if spec.slow:
        top, bottom = _aligned(xp, bits, top, bottom, steps)
        # This grid is exact, and the dither's margins would stall a change of 1e-4 an update.
        chance = (chance - 0.5) * (1 + 2.0**-11 - 2.0**-14) + 0.5
    density = steps / bits.larger(top - bottom, 1.0)
    rise = (xp.clip(size, bottom, top) if unsteady else size) - bottom
    rank = xp.where(size <= nothing, 0.0, rise * density + (chance + 1))
    codes = bits.code(bits.copysign(rank, kept) if spec.signed else rank, zero)
    return bits.larger(codes, -128.0) if unsteady else codes, xp.where(least < 0, -top, top), bottom


def encode(
    xp: Namespace,
    bits: Bits,
    spec: SlotSpec,
    name: str,
    x: Array,
    chance: Array,
    last_top: Array,
    unsteady: bool = False,
) -> dict[str, Array]:
    """The arrays that hold one slot, by name. Where the code holds a variance, `x` is that."""
    if spec.dtype == "bfloat16":
        marked, arrays = name, {name: to_bfloat16(bits, x, chance)}
    else:
        top, marked = range_names(name)
        results = to_int8(xp, bits, spec, x, chance, last_top, unsteady)
        arrays = dict(zip((name, top, marked), results, strict=True))
    if spec.variance:
        arrays[marked] = -xp.abs(arrays[marked])
    return arrays
