"""Sharded parameters, under both kinds of mesh, get the update that whole ones get."""

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optfactory as of

RECIPE = {
    "optimizer": {"name": "adam", "lr": 0.1},
    "groups": [{"match": "hidden.*", "optimizer": "muon"}],
    "clip": {"norm": 1.0},
}
rng = np.random.default_rng(0)
weights = {f"b{i}": rng.standard_normal(4, "float32") for i in range(16)}
weights |= {name: rng.standard_normal((8, 4), "float32") for name in ("table", "hidden.kernel")}


def train(params, recipe=RECIPE):
    tx = of.build(recipe, params)

    def step(params, state):
        updates, state = tx.update(params, state, params)
        return optax.apply_updates(params, updates), state

    params, state = jax.jit(step, donate_argnums=1)(params, tx.init(params))
    run = tx.optfactory_run
    return params, run.restore(run.snapshot(state), state)


expected, _ = train(jax.device_put(weights))
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
    specs = {k: PartitionSpec("rows" if v.ndim == 2 else None) for k, v in weights.items()}
    with jax.set_mesh(mesh):
        params, state = train(
            {k: jax.device_put(v, NamedSharding(mesh, specs[k])) for k, v in weights.items()}
        )
    for name in weights:
        np.testing.assert_allclose(params[name], expected[name], atol=1e-5)
    slots = state.slots["exp_avg"]["table"], state.slots["momentum_buffer"]["hidden.kernel"]
    for array in (params["table"], params["hidden.kernel"], *slots):
        assert array.addressable_shards[0].data.shape == (2, 4)
    for code in ("bfloat16", "int8"):
        recipe = {"optimizer": RECIPE["optimizer"], "state_dtype": code}
        whole, _ = train(jax.device_put({"table": weights["table"]}), recipe)
        with jax.set_mesh(mesh):
            table = jax.device_put(weights["table"], NamedSharding(mesh, specs["table"]))
            params, state = train({"table": table}, recipe)
        np.testing.assert_allclose(params["table"], whole["table"], atol=1e-5)
        codes = state.slots["exp_avg"]["table"]
        assert codes.dtype == code and codes.addressable_shards[0].data.shape == (2, 4)
