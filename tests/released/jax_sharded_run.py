"""A run on sharded parameters. With the first release on the path, this writes its checkpoints.

It needs four devices: XLA_FLAGS=--xla_force_host_platform_device_count=4.
"""

import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.serialization import to_bytes

import optfactory as of

FOLDER = Path(__file__).resolve().with_name("jax-sharded")
RECIPE = {"optimizer": {"name": "adam", "lr": 0.1}, "accumulate": 2}
WEIGHTS = {
    "biases": [np.linspace(-1, 1, n, dtype="float32") for n in (2, 3, 5, 6)],
    "table": np.linspace(-1, 2, 16, dtype="float32").reshape(8, 2),
}


def sharded(params):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows" if x.ndim > 1 else None))),
        params,
    )


def train(tx, params, state, steps=3):
    for _ in range(steps):
        updates, state = tx.update(params, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


if __name__ == "__main__":
    tx = of.build(RECIPE, params := sharded(WEIGHTS))
    params, state = train(tx, params, tx.init(params))
    (FOLDER / "saved.msgpack").write_bytes(to_bytes(state))
    (FOLDER / "saved.pickle").write_bytes(pickle.dumps((tx, jax.device_get(state))))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER / "orbax", {"opt_state": state})
    both = jax.device_get((params, train(tx, params, state)[0]))
    (FOLDER / "weights.msgpack").write_bytes(to_bytes(both))
