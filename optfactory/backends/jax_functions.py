"""JAX's array functions for the traced engine. Keras shares them, and needs no Optax."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optfactory.backends.traced import ArrayFunctions
from optfactory.engines.formula import SIXTEEN_BIT


def _astype(x: jax.Array, dtype: str) -> jax.Array:
    cast = jnp.astype(x, dtype)
    # XLA may drop a cast to 16 bits and back, and with it the rounding that is to be compensated.
    return jax.lax.optimization_barrier(cast) if dtype in SIXTEEN_BIT else cast


def _offsets(values: Sequence[int], counter: jax.Array) -> Sequence[Any]:
    """Hide constant offsets from XLA, behind a condition that always holds.

    On a CPU it compiles equal kernels once, but each constant offset makes a kernel of its own:
    for 600 leaves, that is half a minute instead of a second.
    """
    if (
        len(values) < 2
        or not isinstance(counter, jax.core.Tracer)
        or jax.default_backend() != "cpu"
    ):
        return values
    # Each offset is the sum of two digits, so that there are few to hide.
    unit = 1 << (max(values).bit_length() + 1) // 2
    digits = [
        {x: np.uint32(x) for x in xs}
        for xs in zip(*((v % unit, v - v % unit) for v in values), strict=True)
    ]
    low, high = jax.lax.cond(
        counter >= 0, lambda: digits, lambda: jax.tree.map(np.zeros_like, digits)
    )
    return [low[v % unit] + high[v - v % unit] for v in values]


def has_sharded_type(x: Any) -> bool:
    """Whether an explicit mesh shards the array. Unlike other sharding, that shows when traced."""
    return any(jax.typeof(x).sharding.spec)


def _whole(x: jax.Array) -> Any:
    """An explicit mesh will not choose how a product or a reshaped array is sharded."""
    if not has_sharded_type(x):
        return x
    everywhere = jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P())
    return jax.sharding.reshard(x, everywhere)


FUNCTIONS = ArrayFunctions(
    jnp,
    astype=_astype,
    matmul=lambda a, b: _whole(a) @ _whole(b),
    reshape=lambda x, shape: jnp.reshape(_whole(x), shape),
    offsets=_offsets,
    rows=jax.lax.dynamic_slice_in_dim,
    take=lambda x, indices: jnp.take(x, indices, mode="clip"),
)
