import copy
import dataclasses
import os
import pickle
import subprocess
import sys
from pathlib import Path

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from arrays import draw
from drivers import JaxDriver as Driver
from drivers import assert_one_step_as_on_numpy, stepper
from flax import nnx
from flax.training.train_state import TrainState

import optfactory as of
from optfactory.backends.jax import backend, restore_checkpoint

ONE = {"w": np.float32([1])}


def assert_trees_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), actual, expected)


def test_hyperparameters_are_written_between_compiled_steps():
    driver = Driver("sgd", ONE, lr=0.5)
    assert isinstance(driver.opt, optax.GradientTransformation)
    for key, rate, weight in [("learning_rate", 0.25, 0.75), ("lr", 2.0, -1.25)]:
        driver.state.hyperparams[key] = jnp.float32(rate)
        assert driver.read(of.current_lr) == rate
        driver.step(ONE)
        assert driver.weights()["w"] == weight
        assert driver.state.hyperparams["lr"] == driver.state.hyperparams["learning_rate"] == rate
    driver.state = optax.tree_utils.tree_set(driver.state, learning_rate=0.0)
    driver.step(ONE)
    assert driver.weights()["w"] == -1.25
    driver.state.hyperparams["momentum"] = 0.9
    with pytest.raises(of.OptFactoryError, match="Unknown adjustable hyperparameter 'momentum'"):
        driver.step(ONE)


def test_writing_a_scheduled_rate_is_an_error(tmp_path):
    schedule = {"name": "constant", "warmup_steps": 4}
    driver = Driver({"optimizer": "sgd", "schedule": schedule}, ONE)
    driver.step(ONE)
    assert driver.state.hyperparams["learning_rate"] == 0.5
    driver.state.hyperparams["learning_rate"] = jnp.float32(9)
    with pytest.raises(of.OptFactoryError, match="schedule sets lr, and other code"):
        driver.opt.update(ONE, driver.state, driver.params)
    driver.step(ONE)
    assert driver.weights()["w"] == 0.25
    with pytest.raises(of.OptFactoryError, match="schedule sets lr, and other code"):
        driver.read(of.current_lr)
    with pytest.raises(of.OptFactoryError, match="schedule sets lr, and other code"):
        driver.read(of.report_metric, 1.0)
    with pytest.raises(of.OptFactoryError, match="schedule sets lr, and other code"):
        driver.opt.update(ONE, driver.state, driver.params)
    with pytest.warns(UserWarning, match="schedule sets lr, and other code"):
        driver.read(of.save_state, tmp_path / "state")
    state = of.load_state(driver.opt, tmp_path / "state", state=driver.opt.init(driver.params))
    assert of.current_lr(driver.opt, state=state) == 0.75


def test_update_needs_the_parameters_only_if_the_rule_reads_them():
    params = {"w": jnp.ones(1)}
    tx = of.build("adam", params, lr=1.0)
    state = tx.init(params)
    assert tx.update({"w": jnp.float32([1e-8])}, state)[0]["w"] == pytest.approx(-0.5)
    state.hyperparams["weight_decay"] = 0.1
    with pytest.raises(of.OptFactoryError, match="pass them"):
        tx.update(params, state)
    for name in ("adamw", "lamb"):
        tx = of.build(name, params)
        with pytest.raises(of.OptFactoryError, match="pass them"):
            tx.update(params, tx.init(params))


@pytest.mark.parametrize(("name", "value"), [("beta2", 1.5), ("lr", -1.0), ("eps", np.nan)])
def test_a_written_value_that_is_out_of_range_changes_no_weight(name, value, tmp_path):
    driver = Driver("adam", ONE, lr=0.5)
    _, state = driver.opt.update(ONE, driver.state, driver.params)
    good, state.hyperparams[name] = float(state.hyperparams[name]), jnp.float32(value)
    with pytest.raises(of.OptFactoryError, match=f"{name}: Expected a number"):
        driver.opt.update(ONE, state, driver.params)
    for written in (value, good):
        driver.state.hyperparams[name] = jnp.float32(written)
        driver.step(ONE)
        with pytest.raises(of.OptFactoryError, match="Expected a number|out of its range"):
            driver.read(of.current_lr)
    assert driver.weights()["w"] == pytest.approx(0.5)
    driver.read(of.save_state, tmp_path / "state")
    driver.write(of.load_state, tmp_path / "state")
    assert driver.read(of.current_lr) == 0.5


def test_a_decay_written_without_the_parameters_is_not_dropped_under_jit():
    tx = of.build("adam", params := {"w": jnp.ones(1)})
    state = tx.init(params)
    state.hyperparams["weight_decay"] = 0.1
    updates, state = jax.jit(tx.update)(params, state)
    assert updates["w"] == 0
    with pytest.raises(of.OptFactoryError, match="given no parameters"):
        of.current_lr(tx, state=state)


def test_the_tree_of_the_state_depends_on_shapes_and_dtypes_alone(tmp_path):
    params = {"a": jnp.ones(2, "bfloat16"), "b": jnp.ones(2)}
    tx = of.build("adam", params)
    state, shapes = tx.init(params), jax.eval_shape(lambda: params)
    with jax.enable_x64():
        wide = stepper(tx)(params, of.build("adam", params).init(params), params)[1]
    for other in (wide, jax.eval_shape(of.build("adam", shapes, backend="jax").init, shapes)):
        assert jax.eval_shape(lambda x: x, other) == jax.eval_shape(lambda x: x, state)
    of.save_state(tx, tmp_path / "state", state=wide)
    for dtypes in [("float32", "bfloat16"), ("float32", "float32"), ("bfloat16", "bfloat16")]:
        cast = {name: jnp.ones(2, dtype) for name, dtype in zip("ab", dtypes, strict=True)}
        with pytest.raises(of.OptFactoryError, match="To cast the parameters, save_state"):
            tx.update(cast, state, cast)
        loaded = of.load_state(tx, tmp_path / "state", state=tx.init(cast))
        assert tx.update(cast, loaded, cast)[1].shared["updates"] == 2


class Stack(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(2, 1, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        self.blocks = nnx.List([nnx.Linear(1, 1, rngs=nnx.Rngs(0)) for _ in range(2)])


def test_a_state_of_the_former_reading_goes_on_under_it():
    model = Stack()
    recipe = {"optimizer": {"name": "sgd", "momentum": 0.5}, "groups": [{"layer_decay": 0.5}]}
    tx = of.build(recipe, model)
    grads = jax.tree.map(jnp.ones_like, nnx.state(model))
    old, new = (nnx.Optimizer(model, tx, wrt=nnx.Param) for _ in range(2))
    new.update(model, grads)
    assert model.embed.embedding[0, 0] == -0.25
    assert not tx.optfactory_run.snapshot(new.opt_state).former
    with pytest.warns(of.OptFactoryWarning, match="began with optfactory 0.1.0") as warned:
        old.opt_state = tx.optfactory_run.regroup(True, old.opt_state)
        old.update(model, grads)
        saved = flax.serialization.to_state_dict(nnx.to_pure_dict(nnx.state(old)))
        tx = of.build(recipe, model)
        new = nnx.Optimizer(model, tx, wrt=nnx.Param)
        new.opt_state = restore_checkpoint(tx, saved, state=new.opt_state)
        nnx.jit(lambda optimizer, model: optimizer.update(model, grads))(new, model)
    assert len([w for w in warned if w.category is of.OptFactoryWarning]) == 2  # One for each tx.
    assert model.embed.embedding[0, 0] == -0.25 - 1 - 1.5
    assert tx.optfactory_run.snapshot(new.opt_state).former


def test_it_composes_with_optax():
    params = {"a": jnp.ones(2), "b": jnp.ones(2), "c": jnp.ones(2)}
    groups = [{"match": "a", "lr_scale": 0.5}, {"match": "c", "frozen": True}]
    ours = of.build({"optimizer": {"name": "adam", "lr": 0.2}, "groups": groups}, params)
    results = []
    for inner in (ours, optax.adam(0.1)):
        masked = optax.masked(inner, {"a": True, "b": False, "c": False})
        tx = optax.chain(optax.clip(0.5), masked, optax.scale(2.0))
        results.append(jax.jit(stepper(tx))(params, tx.init(params), params))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), results[0][0], results[1][0])
    assert of.current_lr(ours, state=results[0][1]) == 0.2
    marked = optax.tree_map_params(ours, lambda _: "slot", ours.init(params))
    assert jax.tree.leaves(marked.slots) == ["slot"] * 4


def test_float64_and_integer_leaves():
    with jax.enable_x64():
        params = {"w": jnp.ones(1), "half": jnp.ones(1, "float16"), "count": jnp.int32(7)}
        tx = of.build("adamw", params, lr=1e-3, weight_decay=0.1)
        new, _ = stepper(tx)(params, tx.init(params), jax.tree.map(jnp.zeros_like, params))
        assert float(new["w"][0]) == pytest.approx(0.9999, abs=1e-15)
        assert (new["half"][0], new["half"].dtype, new["count"]) == (1, "float16", 7)


def test_many_rates_stay_out_of_the_kernels():
    """XLA compiles equal kernels once, and a constant would make each layer's its own."""
    params = {f"layers_{i}": jnp.ones(2) for i in range(10)}
    groups = [{"layer_decay": 0.75}, {"match": "layers_8", "lr": 0.25, "weight_decay": 3}]
    sgd = {"name": "sgd", "lr": 0.5, "weight_decay": 1}
    tx = of.build({"optimizer": sgd, "groups": groups}, params)
    state = tx.init(params)
    state.hyperparams["lr"] = jnp.float32(1)
    update = jax.jit(tx.update).lower(params, state, params).compile()
    expected = {f"layers_{i}": -2 * 0.75 ** (9 - i) for i in range(10)} | {"layers_8": -1.5}
    assert_trees_close(update(params, state, params)[0], expected)
    kernels = [x for x in update.as_text().split("\n\n") if x.startswith("%fused_computation")]
    assert kernels and not any("constant(0.5625)" in kernel for kernel in kernels)


def test_observers_attach_to_a_compiled_step():
    driver = Driver({"optimizer": "sgd", "accumulate": 2}, ONE)
    driver.run([ONE] * 2)
    driver.step(ONE)
    count, norms = (of.add_observer(driver.opt, name) for name in ("count", "grad_norm"))
    for _ in range(4):
        driver.step({"w": np.float32([3])})
    jax.effects_barrier()
    assert (count.count, norms.values) == (2, [2.0, 3.0])
    of.remove_observer(driver.opt, count)
    driver.step(ONE)
    jax.effects_barrier()
    assert (count.count, len(norms.values)) == (2, 3)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.LayerNorm()(nn.Embed(5, 3, name="embed")(tokens))
        return nn.Dense(5, use_bias=False, name="lm_head")(nn.Dense(2, name="hidden")(x))


def test_linen_trains_and_serializes():
    variables = jax.jit(Linen().init)(jax.random.key(0), jnp.arange(3))
    assert [(i.name, i.kind, i.axes) for i in backend.describe(variables)] == [
        ("LayerNorm_0.bias", "norm", None),
        ("LayerNorm_0.scale", "norm", None),
        ("embed.embedding", "embedding", None),
        ("hidden.bias", "linear", None),
        ("hidden.kernel", "linear", (1, 0)),
        ("lm_head.kernel", "linear", (1, 0)),
    ]
    tx = of.build("muon", variables)
    state = TrainState.create(apply_fn=None, params=variables["params"], tx=tx)
    state = jax.jit(lambda state: state.apply_gradients(grads=state.params))(state)
    loaded = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    assert_trees_close(loaded.opt_state, state.opt_state)
    slots = tx.optfactory_run.snapshot(loaded).slots
    assert slots["hidden.kernel"]["momentum_buffer"].shape == (2, 3)
    assert slots["embed.embedding"].keys() == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("rule", ["muon", "adafactor"])
def test_attention_heads_update_as_pytorchs_matrices(rule):
    layer = nn.MultiHeadDotProductAttention(2, qkv_features=8)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((1, 3, 6)))["params"]
    shapes = {f"{name}.{k}": x.shape for name in ("query", "out") for k, x in shapes[name].items()}
    layouts = {
        "query.kernel": lambda x: x.reshape(6, 8).T,
        "out.kernel": lambda x: x.reshape(8, 6).T,
    }
    weights, grads = draw(shapes, 0, "float32"), draw(shapes, 1, "float32")
    driver = Driver(rule, weights)
    driver.step(grads)
    assert_one_step_as_on_numpy(rule, layouts, weights, grads, driver.weights())


@pytest.mark.parametrize("rule", ["adam", "adafactor"])
def test_a_file_with_unmerged_heads_opens(rule, tmp_path):
    weight = draw({"w": (3, 2, 4)}, 0, "float32")["w"]
    unmerged = {"query.kernel": weight.transpose(2, 1, 0).copy()}
    opt = of.build(rule, unmerged, engine="array")
    opt.step({"query.kernel": weight.transpose(2, 1, 0)})
    of.save_state(opt, tmp_path / "state")
    driver = Driver(rule, {"query.kernel": weight})
    if rule == "adafactor":
        with pytest.warns(UserWarning, match="starts afresh"):
            driver.write(of.load_state, tmp_path / "state")
    else:
        driver.write(of.load_state, tmp_path / "state")
        assert_trees_close(driver.state.slots["exp_avg"], {"query.kernel": 0.1 * weight})


def test_it_is_copied_and_pickled_with_a_python_float_as_a_leaf():
    params = {"w": 1.0}
    state = TrainState.create(
        apply_fn=None, params=params, tx=of.build("sgd", params, backend="jax")
    )
    assert jax.tree.structure(copy.deepcopy(state)) == jax.tree.structure(state)
    assert pickle.loads(pickle.dumps(state)).apply_gradients(grads={"w": 3.0}).params == {"w": -2}


def test_flush_updates_an_nnx_module():
    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    tx = of.build({"optimizer": "sgd", "accumulate": 2}, model)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert of.flush(tx, state=optimizer.opt_state, params=model)[0] is model
    assert model.kernel[0, 0] == -1


def test_nnx_trains_as_with_optax(tmp_path):
    recipe = {
        "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9},
        "groups": [{"match": "bias", "frozen": True}],
    }
    peer = optax.sgd(0.1, 0.9)
    models = [nnx.Linear(3, 2, rngs=nnx.Rngs(0)) for _ in range(2)]
    tx = of.build(recipe, models[0])

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: (m.kernel[...] ** 2).sum())(model))

    optimizers = [
        nnx.Optimizer(m, t, wrt=nnx.Param) for m, t in zip(models, (tx, peer), strict=True)
    ]
    for model, optimizer in [*zip(models, optimizers, strict=True)] * 2:
        step(model, optimizer)
    of.save_state(tx, tmp_path / "state", state=optimizers[0].opt_state)
    optimizers[0] = nnx.Optimizer(models[0], tx, wrt=nnx.Param)
    optimizers[0].opt_state = of.load_state(tx, tmp_path / "state", state=optimizers[0].opt_state)
    for model, optimizer in zip(models, optimizers, strict=True):
        step(model, optimizer)
    assert_trees_close(*map(nnx.state, models))


def test_the_backend_is_found_inside_dataclasses():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        name: str = dataclasses.field(metadata={"static": True})
        weight: jax.Array

    layer = Layer("first", jnp.ones(2))
    for params in (layer, [layer, layer], {"outer": Layer("outer", layer)}):
        tx = of.build("sgd", params, lr=0.5)
        assert jax.tree.leaves(tx.update(params, tx.init(params))[0])[0].tolist() == [-0.5, -0.5]


def test_unusable_targets_and_states_are_named():
    with pytest.raises(of.OptFactoryError, match="Pass the parameters"):
        of.build("adam", Linen())
    with pytest.raises(of.OptFactoryError, match="have no names"):
        of.build({"optimizer": "sgd", "groups": [{"match": "0", "lr": 1}]}, [jnp.ones(1)])
    params = {"w": jnp.ones(1)}
    tx = of.build("adam", params)
    with pytest.raises(of.OptFactoryError, match="pass state="):
        of.current_lr(tx)
    with pytest.raises(of.OptFactoryError, match="not made by this"):
        tx.update(params, of.build("sgd", params).init(params), params)
    with pytest.raises(of.OptFactoryError, match="tree differs"):
        tx.update({"v": jnp.ones(1)}, tx.init(params), params)


def test_sharded_arrays():
    # The number of devices is fixed when JAX starts.
    script = Path(__file__).with_name("jax_sharded.py")
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    flags["PYTHONPATH"] = os.pathsep.join([str(script.parent), os.environ.get("PYTHONPATH", "")])
    subprocess.run([sys.executable, script], env=os.environ | flags, check=True)
