"""Updates that are as narrow as their 16-bit weights.

Such an update holds `new - old` exactly, unless the weight more than doubles or halves. Then the
weight lands beside its new value, and the miss joins the remainder. That may exceed half the
weight's spacing, which would mark it as left from an overwritten weight. So its lowest byte, which
a remainder does not need, holds a hash of the weight that it belongs to. A compact remainder has no
byte to spare, and loses the miss.
"""

import jax
import jax.numpy as jnp
from jax.lax import bitcast_convert_type

from optfactory.backends.jax_functions import FUNCTIONS


def with_misses(param: jax.Array, remainder: jax.Array, usual: jax.Array) -> jax.Array:
    """The exact weights: the `usual` ones, but for those whose last update missed."""
    bits = bitcast_convert_type(remainder, "int32")
    exact = param + bitcast_convert_type(bits & ~0xFF, "float32")
    return jnp.where(bits & 0xFF == _hash(param), exact, usual)


def narrowed(dtype: str, param: jax.Array, exact: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The update towards `exact` that this dtype holds, and the remainder. All are float32."""
    if not FUNCTIONS.is_accelerated():
        # XLA would repeat the whole rule for each of the two results, but it repeats no division.
        exact = exact / jnp.where(exact == 0, 2.0, 1.0)
    nearest = _rounded(exact, dtype)
    update = _rounded(nearest - param, dtype)
    landed = _rounded(param + update, dtype)
    remainder = exact - landed
    if dtype == "float16":  # Only this overflows in a run that has not diverged.
        remainder = jnp.where(jnp.isinf(landed), 0.0, remainder)
    hashed = bitcast_convert_type(remainder, "int32") & ~0xFF | _hash(landed)
    # NaN compares as false, so it never counts as a miss.
    missed = (landed < nearest) | (landed > nearest)
    return update, jnp.where(missed, bitcast_convert_type(hashed, "float32"), remainder)


def _rounded(x: jax.Array, dtype: str) -> jax.Array:
    if dtype == "bfloat16":  # This is faster, but would flush float16's subnormals.
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return jnp.astype(FUNCTIONS.astype(x, dtype), "float32")


def _hash(weights: jax.Array) -> jax.Array:
    """A byte that is never 0. A weight of zero, as pruning leaves, shares it with no other."""
    bits = bitcast_convert_type(weights, "int32")
    return jnp.where(weights == 0, 1, (bits >> 16 ^ bits >> 23) & 0x7F | 0x80)
