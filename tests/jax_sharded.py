"""Sharded parameters, under both kinds of mesh, get the update and state of whole ones."""

import pickle
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.serialization import from_bytes, msgpack_restore
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from released import jax_sharded_run as old

import optfactory as of
from optfactory.backends.jax import restore_checkpoint

RECIPE = {
    "optimizer": {"name": "adam", "lr": 0.1},
    "groups": [{"match": "hidden.*", "optimizer": "muon"}],
    "clip": {"norm": 1.0},
}
rng = np.random.default_rng(0)
weights = {f"b{i}": rng.standard_normal(4, "float32") for i in range(16)}
weights |= {name: rng.standard_normal((8, 4), "float32") for name in ("packed", "hidden.kernel")}
weights |= {"table": rng.standard_normal((8, 4096), "float32"), "row": np.ones(8, "float32")}


def train(params, recipe=RECIPE):
    tx = of.build(recipe, params)

    def step(params, state):
        updates, state = tx.update(params, state, params)
        return optax.apply_updates(params, updates), state

    params, state = jax.jit(step, donate_argnums=1)(params, tx.init(params))
    run = tx.optfactory_run
    return params, run.restore(run.snapshot(state), state)


expected, whole_state = train(jax.device_put(weights))
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
    specs = {k: PartitionSpec("rows" if len(v) == 8 else None) for k, v in weights.items()}
    with jax.set_mesh(mesh):
        params, state = train(
            {k: jax.device_put(v, NamedSharding(mesh, specs[k])) for k, v in weights.items()}
        )
    for name in weights:
        np.testing.assert_allclose(params[name], expected[name], atol=1e-5)
    slots = state.slots["exp_avg"]["table"], state.slots["momentum_buffer"]["hidden.kernel"]
    assert jax.tree.structure(state) == jax.tree.structure(whole_state)
    for array in (*(params[k] for k in ("table", "packed", "row", "hidden.kernel")), *slots):
        assert len(array.addressable_shards[0].data) == 2
    for code in ("bfloat16", "int8"):
        recipe = {"optimizer": RECIPE["optimizer"], "state_dtype": code}
        whole, _ = train(jax.device_put({"table": weights["table"]}), recipe)
        with jax.set_mesh(mesh):
            table = jax.device_put(weights["table"], NamedSharding(mesh, specs["table"]))
            params, state = train({"table": table}, recipe)
        np.testing.assert_allclose(params["table"], whole["table"], atol=1e-5)
        codes = state.slots["exp_avg"]["table"]
        assert codes.dtype == code and len(codes.addressable_shards[0].data) == 2


def assert_resumes(tx, params, state):
    ended = old.train(tx, params, state)[0]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), ended, last)


saved, last = from_bytes((old.WEIGHTS,) * 2, (old.FOLDER / "weights.msgpack").read_bytes())
checkpointer = ocp.StandardCheckpointer()
for place, other in [(old.sharded, jax.device_put), (jax.device_put, old.sharded)]:
    # Orbax restores a state for parameters that are placed in another way.
    tx = of.build(old.RECIPE, params := other(old.WEIGHTS))
    _, state = old.train(tx, params, tx.init(params))
    tx = of.build(old.RECIPE, params := place(saved))
    with tempfile.TemporaryDirectory() as folder:
        checkpointer.save(Path(folder, "state"), state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(Path(folder, "state"), tx.init(params))
    jax.tree.map(np.testing.assert_array_equal, restored, state)
    assert_resumes(tx, params, jax.device_get(restored))

    # The first release kept a sharded leaf's slots apart.
    raw = [msgpack_restore((old.FOLDER / "saved.msgpack").read_bytes())]
    raw.append(checkpointer.restore(old.FOLDER / "orbax"))
    for tree in raw:
        state = restore_checkpoint(tx, tree, state=tx.init(params))
        assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))
        assert_resumes(tx, params, state)
    if jax.__version_info__ >= (0, 10):  # An older JAX cannot unpickle the one that wrote it.
        tx, state = pickle.loads((old.FOLDER / "saved.pickle").read_bytes())
        assert_resumes(tx, params, state)
