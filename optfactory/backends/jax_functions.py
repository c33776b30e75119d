"""JAX's array functions for the traced engine. Keras shares them, and needs no Optax."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optfactory.backends.traced import ArrayFunctions
from optfactory.core.slots import SIXTEEN_BIT
from optfactory.engines.functional.layout import SMALL


def _astype(x: jax.Array, dtype: str) -> jax.Array:
    cast = jnp.astype(x, dtype)
    # XLA may drop a cast to 16 bits and back, and with it the rounding that is to be compensated.
    return jax.lax.optimization_barrier(cast) if dtype in SIXTEEN_BIT else cast


def _computed_once(x: jax.Array) -> jax.Array:
    """XLA's CPU loops lose their vector instructions when they reach across a reshape."""
    return jax.lax.optimization_barrier(x) if jax.default_backend() == "cpu" else x


def _shares_kernels(counter: jax.Array) -> bool:
    return isinstance(counter, jax.core.Tracer) and jax.default_backend() == "cpu"


def _hidden(constants: Any, counter: jax.Array) -> Any:
    """Hide a tree of constants from XLA, behind a condition that always holds."""
    return jax.lax.cond(
        counter >= 0, lambda: constants, lambda: jax.tree.map(np.zeros_like, constants)
    )


def _variables(values: Sequence[float], dtype: str, counter: jax.Array) -> Any:
    return _hidden([*np.array(values, dtype)], counter) if _shares_kernels(counter) else values


def _offsets(values: Sequence[int], counter: jax.Array) -> Callable[[int], Any]:
    """Hide constant offsets from XLA.

    On a CPU it compiles equal kernels once, but each constant offset makes a kernel of its own:
    for 600 leaves, that is half a minute instead of a second.
    """
    if len(values) < 2 or not _shares_kernels(counter):
        return int

    def digits_in(unit: int) -> list[dict[int, Any]]:
        pairs = zip(*((v % unit, v - v % unit) for v in values), strict=True)
        return [{x: np.uint32(x) for x in set(xs)} for xs in pairs]

    # Each offset is the sum of two digits. Layers repeat, so some unit leaves few digits to hide.
    unit = min(values[1:64], key=lambda unit: sum(map(len, digits_in(unit))))
    low, high = _hidden(digits_in(unit), counter)
    return cache(lambda v: jax.lax.add(low[v % unit], high[v - v % unit]))


def _is_accelerated() -> bool:
    device = jax.default_device.value or jax.default_backend()
    return bool(getattr(device, "platform", device) != "cpu")


def _is_traced_for_one_cpu(x: jax.Array) -> bool:
    """Then reshaping `x` is free, since it has no shards, and a loop is compiled only once."""
    return _shares_kernels(x) and jax.device_count() == 1 and jax.typeof(x).sharding.mesh.empty


def has_sharded_type(x: Any) -> bool:
    """Whether an explicit mesh shards the array. Unlike other sharding, that shows when traced."""
    return any(jax.typeof(x).sharding.spec)


def _whole(x: jax.Array) -> Any:
    """An explicit mesh will not choose how a product or a reshaped array is sharded."""
    if not has_sharded_type(x):
        return x
    everywhere = jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P())
    return jax.sharding.reshard(x, everywhere)


def _reshape(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`lax` traces in half the time, which counts when there are hundreds of leaves."""
    if x.shape == shape:
        return x
    return (jnp.reshape if -1 in shape else jax.lax.reshape)(_whole(x), shape)


@jax.custom_jvp
def _unless_differentiated(usual: jax.Array, otherwise: jax.Array) -> jax.Array:
    return usual


_unless_differentiated.defjvp(lambda values, tangents: (values[1], tangents[1]))


def _plus(a: jax.Array, b: jax.Array) -> jax.Array:
    return a - (-b)


def _sum(x: jax.Array, **keywords: Any) -> jax.Array:
    """On a CPU, XLA stores all of a sum's terms first, unless they are plain products.

    It does compute them inside a short reduction that it does not recognize as a sum.
    """
    if not keywords and x.size > SMALL and x.size % 8 == 0 and _is_traced_for_one_cpu(x):
        x = jax.lax.reduce(x.reshape(-1, 8), x.dtype.type(0), _plus, [1])
    return jnp.sum(x, **keywords)


def _cond(condition: jax.Array, *sides: Callable[[], Any]) -> Any:
    """An explicit mesh needs both sides sharded alike. Where they are not, both are gathered."""
    if not isinstance(condition, jax.core.Tracer):  # Outside jit, each call would compile anew.
        return sides[0]() if condition else sides[1]()
    try:
        return jax.lax.cond(condition, *sides)
    except TypeError:
        return jax.lax.cond(condition, *(lambda x=x: [*map(_whole, x())] for x in sides))


FUNCTIONS = ArrayFunctions(
    jnp,
    astype=_astype,
    sign=jnp.sign,
    sum=_sum,
    unless_differentiated=_unless_differentiated,
    as_complex=lambda x: jax.lax.complex(x[..., 0], x[..., 1]),
    is_accelerated=_is_accelerated,
    only_if=lambda condition, compute, usual: jax.lax.cond(condition, compute, lambda: usual),
    cond=_cond,
    concatenate=lambda arrays: jnp.concatenate([_whole(x) for x in arrays]),
    view=jax.lax.bitcast_convert_type,
    matmul=lambda a, b: _whole(a) @ _whole(b),
    reshape=_reshape,
    computed_once=_computed_once,
    prefers_loops=_is_traced_for_one_cpu,
    map=jax.lax.map,
    offsets=_offsets,
    variables=_variables,
    rows=lambda x, offset, count: jax.lax.dynamic_slice(x, [offset], [count]),
    take=lambda x, indices, axis=0: jnp.take(_whole(x), indices, axis, mode="clip"),
    take_along_axis=lambda x, at, axis: jnp.take_along_axis(_whole(x), _whole(at), axis, "clip"),
)
FUNCTIONS.flushes_denormals = FUNCTIONS.gates_slots = True
