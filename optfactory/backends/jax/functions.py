"""JAX's array functions, for the traced engine."""

import jax
import jax.numpy as jnp

from optfactory.engines.formula import SIXTEEN_BIT
from optfactory.engines.traced import ArrayFunctions


def _astype(x: jax.Array, dtype: str) -> jax.Array:
    cast = jnp.astype(x, dtype)
    # XLA may drop a cast to 16 bits and back, and with it the rounding that is to be compensated.
    return jax.lax.optimization_barrier(cast) if dtype in SIXTEEN_BIT else cast


FUNCTIONS = ArrayFunctions(
    jnp, astype=_astype, take=lambda x, indices: jnp.take(x, indices, mode="clip")
)
