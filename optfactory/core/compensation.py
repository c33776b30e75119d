"""A 16-bit weight is updated in float32. `compensation` says how much of that it keeps.

Here a value is an integer that counts 2^-16 of its format's spacing. The high bits are the weight,
and the low 16, with a sign, are its *code*. For bfloat16 that integer is float32's bit pattern.

`int16` stores the whole code, which makes the pair a float32 master weight. `int8` stores its top
byte and `stochastic` nothing. Both first add noise as wide as what they drop, so they are right on
average. No code reaches past half a spacing, so none can move a weight that was overwritten.

The functions that take `raw` work on a framework's own arrays: see `Namespace.on_bits`.
"""

from functools import partial
from typing import Any

from optfactory.rules import Array, Namespace
from optfactory.rules.namespace import is_number

CODE_BITS = {"int16": 16, "int8": 8, "stochastic": 0}

_LARGEST = {"float16": 65504.0, "bfloat16": 255 * 2.0**120}
_EXPONENT, _NAN, _LEAST_NORMAL = 0x7F800000, 0x7FC00000, (127 - 14) << 23
"""Bit patterns of float32. The last is that of float16's least normal value."""
_JUST_UNDER_ONE = {"float16": 1 - 2.0**-12, "bfloat16": 1 - 2.0**-15}
"""It takes float32's last place off half a spacing."""


def widened(
    xp: Namespace, dtype: str, mode: str, param: Array, code: Array | None
) -> tuple[Array, Array]:
    """The parameter in float32, without and with what its code adds.

    An infinite weight, as in a mask, counts as the largest one. Its increment is then finite, and
    adding that leaves it infinite.
    """
    param = _within(xp, _LARGEST[dtype], xp.astype(param, "float32"))
    if mode == "stochastic":
        return param, param
    return param, xp.on_bits(partial(_joined, dtype, mode), param, code)


def rounded(
    xp: Namespace, dtype: str, mode: str, param: Array, exact: Array, t: Array
) -> tuple[Array, Array | None]:
    """The increment that takes a widened parameter to its new value, and the new code."""
    noise = []
    if mode != "int16":
        noise = [xp.on_bits(partial(_noise, mode), param, xp.positions(param), t)]
    weight, code = _split(xp, dtype, mode, exact, *noise)
    return weight - param, code


def from_remainder(xp: Namespace, dtype: str, mode: str, param: Array, remainder: Array) -> Array:
    """The code for a float32 that is to be added to the weight, as release 0.1.0 stored it.

    One of more than half a spacing belongs to a weight that was overwritten, and is dropped.
    """
    param = _within(xp, _LARGEST[dtype], xp.astype(param, "float32"))
    exact = param
    for share in (_JUST_UNDER_ONE[dtype], 1.0):  # That release broke ties another way.
        other = param + share * remainder
        exact = xp.where(_split(xp, dtype, mode, other)[0] == param, other, exact)
    return _split(xp, dtype, mode, exact)[1]


def from_code(xp: Namespace, mode: str, code: Array, old_mode: str) -> Array:
    """The same code in another width."""
    factor = 2.0 ** (CODE_BITS[mode] - CODE_BITS[old_mode])
    return xp.astype(xp.floor(xp.astype(code, "float32") * factor), mode)


def _within(xp: Namespace, limit: float, x: Array) -> Array:
    # With the number first, each is one instruction in a kernel.
    return xp.minimum(limit, xp.maximum(-limit, x))


def _split(xp: Namespace, dtype: str, mode: str, exact: Array, *noise: Array) -> tuple[Array, Any]:
    """The weight in float32, and its code."""
    if dtype == "float16":  # Storing still makes this infinite.
        exact = _within(xp, 2.0**17, exact)
    exact = xp.computed_once(exact)  # Two roundings of it could lie on either side of a tie.
    count = xp.on_bits(partial(_counted, dtype), exact, *noise)
    weight = xp.on_bits(partial(_weight, dtype, mode), count, exact)
    return weight, None if mode == "stochastic" else xp.on_bits(partial(_code, mode), count)


def _binade(raw: Any, x: Array) -> Array:
    """The bits of 2^10 of float16's spacings at `x`. Near zero, they stop shrinking."""
    return raw.clip(raw.view(x, "int32") & _EXPONENT, _LEAST_NORMAL, _EXPONENT)


def _counted(dtype: str, raw: Any, exact: Array, noise: Array | None = None) -> Array:
    if dtype == "bfloat16":  # Rounding a GPU's NaN would carry into the sign.
        count = raw.clip(raw.view(exact, "int32"), -(2**31), _NAN)
    else:  # Flipping the exponent's bits gives 2 / binade.
        inverse = raw.view(_binade(raw, exact) ^ _EXPONENT, "float32")
        count = raw.astype(exact * inverse * 2.0**25, "int32")
    return count if noise is None else count + noise


def _weight(dtype: str, mode: str, raw: Any, count: Array, exact: Array) -> Array:
    count = count + (0 if mode == "stochastic" else 0x8000)
    count &= -0x10000
    if dtype == "bfloat16":
        return raw.view(count, "float32")
    binade = raw.view(_binade(raw, exact), "float32")
    return raw.astype(count, "float32") * 2.0**-26 * binade + 0.0 * exact  # NaN has no count.


def _code(mode: str, raw: Any, count: Array) -> Array:
    return raw.astype(raw.right_shift(count, 8) if mode == "int8" else count, mode)


def _joined(dtype: str, mode: str, raw: Any, param: Array, code: Array) -> Array:
    if dtype == "bfloat16":  # Counting down from zero would give NaN.
        bits, count = raw.view(param, "int32"), raw.astype(code, "int32")
        total = raw.clip(bits & 0x7FFFFFFF, 0, 256 if mode == "int8" else 1)
        total *= count
        total += bits
        return raw.view(total, "float32")
    share = raw.astype(code, "float32") * 2.0 ** (-10 - CODE_BITS[mode])
    # Just below a power of two, the spacing is half the weight's own.
    return param + share * raw.view(_binade(raw, param + share * abs(param)), "float32")


def _noise(mode: str, raw: Any, param: Array, position: Array, t: Array) -> Array:
    """A hash, as wide as the bits that the mode drops.

    The weight's own bits keep tensors and shards apart, and leave replicas alike. The state codes'
    dither would not do: it repeats in every block, and is too coarse for the smallest updates.
    """
    step = int(t) if is_number(t) else raw.astype(t, "int32")
    bits = ((position * -0x61C88647 + step) * 0x2C1B3C6D) ^ raw.view(param, "int32")
    for factor in (0x297A2D39, 0x735A2D97):
        bits = (bits ^ (raw.right_shift(bits, 16) & 0xFFFF)) * factor
    return raw.right_shift(bits, 16 + CODE_BITS[mode]) & (0xFFFF >> CODE_BITS[mode])
