"""A transformation used as Optax's own are: no target, and Optax's arguments and wrappers."""

import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from drivers import stepper
from flax import nnx
from flax.training.train_state import TrainState
from trajectories import master_weights

import optfactory as of

RATE = optax.warmup_cosine_decay_schedule(0.0, 0.1, warmup_steps=2, decay_steps=6)


def tree(dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"kernel": (3, 2), "bias": (2,)}
    return {"dense": {k: jnp.asarray(rng.normal(size=x), dtype) for k, x in shapes.items()}}


def ours(name):
    def build(learning_rate, **arguments):
        arguments |= {"learning_rate": learning_rate, "convention": "optax"}
        return of.build(name, backend="jax", **arguments)

    return build


def trained(tx, params, dtype="float32"):
    """Six updates under `scan`, which refuses a state whose types change."""
    grads = jax.tree.map(lambda *xs: jnp.stack(xs), *(tree(dtype, seed) for seed in range(1, 7)))
    step = stepper(tx)
    return jax.lax.scan(lambda c, g: (step(*c, g), None), (params, tx.init(params)), grads)[0]


def assert_close(actual, expected, atol=1e-5):
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=0, atol=atol)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("adamw", {"weight_decay": optax.linear_schedule(0.0, 1.0, 4), "mask": matrices}),
        ("lion", {"weight_decay": 0.5, "mask": {"dense": {"kernel": False, "bias": True}}}),
        ("lamb", {"weight_decay": 0.5, "mask": {"dense": False}}),
        ("lars", {"weight_decay": 0.5, "weight_decay_mask": matrices, "trust_coefficient": 1.0}),
    ],
)
def test_schedule_functions_and_masks_mean_what_they_do_in_optax(name, arguments):
    txs = ours(name)(RATE, **arguments), getattr(optax, name)(RATE, **arguments)
    assert_close(*(trained(tx, tree())[0] for tx in txs))


def injected(adamw):
    def make(rate, b1):
        return adamw(rate, b1=b1)

    return optax.inject_hyperparams(make)(RATE, optax.linear_schedule(0.9, 0.5, 4))


WRAPPERS = {
    "multi_transform": lambda adamw: optax.multi_transform(
        {"a": adamw(0.1), "b": optax.chain(optax.clip(0.5), adamw(RATE)), "unused": adamw(1.0)},
        {"dense": {"kernel": "a", "bias": "b"}},
    ),
    "apply_if_finite": lambda adamw: optax.apply_if_finite(adamw(0.1), 3),
    "MultiSteps": lambda adamw: optax.MultiSteps(adamw(RATE), 2),
    "conditionally_mask": lambda adamw: optax.conditionally_mask(adamw(0.1), lambda t: t % 2 == 0),
    "sam": lambda adamw: optax.contrib.sam(adamw(RATE), optax.sgd(0.01)),
    "schedule_free": lambda adamw: optax.contrib.schedule_free(adamw(0.1, b1=0.0), 0.1),
    "inject_hyperparams": injected,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_optax_wraps_it_as_it_wraps_its_own(name):
    tx = WRAPPERS[name](ours("adamw"))
    assert_close(trained(tx, tree())[0], trained(WRAPPERS[name](optax.adamw), tree())[0])
    narrow = tree("bfloat16")
    state = jax.eval_shape(tx.init, narrow)
    updates, after = jax.eval_shape(tx.update, narrow, state, narrow)
    assert {str(x.dtype) for x in jax.tree.leaves(updates)} == {"bfloat16"}
    assert after == state


def test_lookahead_resets_its_state():
    params = optax.LookaheadParams.init_synced(tree())
    txs = (optax.lookahead(x(0.1), 2, 0.5, True) for x in (ours("adamw"), optax.adamw))
    assert_close(*(trained(tx, params)[0] for tx in txs))


def test_an_injected_number_wins_outside_jit_too():
    params = {"w": jnp.ones(2)}
    tx = optax.inject_hyperparams(lambda rate: of.build("sgd", params, lr=rate))(0.5)
    state = tx.init(params)
    state.hyperparams["rate"] = 0.25
    assert tx.update(params, state, params)[0]["w"].tolist() == [-0.25] * 2
    tx = of.build("sgd", params, lr=jnp.float32(0.5))  # Any other array is a first value.
    state = tx.init(params)
    state.hyperparams["lr"] = 0.25
    assert tx.update(params, state, params)[0]["w"].tolist() == [-0.25] * 2


def test_injecting_a_number_leaves_the_tree_of_the_state_as_it_is():
    make = ours("adam")
    inner = optax.inject_hyperparams(lambda b1: make(0.1, b1=b1))(0.5).init(tree()).inner_state
    assert_close(inner, make(0.1, b1=0.5).init(tree()), 0)


def test_an_injected_beta_that_bfloat16_rounds_to_one_is_refused():
    tx = optax.inject_hyperparams(lambda b2: ours("adam")(0.1, b2=b2))(0.999)
    with pytest.raises(of.OptFactoryError, match="b2: Expected a number"):
        tx.init(tree("bfloat16"))


def test_weights_are_evaluated_where_the_groups_fit_only_a_part():
    recipe = {"optimizer": "sgd", "wrap": {"name": "ema", "decay": 0.5}}
    inner = of.build(recipe, backend="jax", mask={"params": {"a": True}})
    params, tx = {"a": jnp.ones(1), "b": jnp.ones(1)}, optax.masked(inner, {"a": True, "b": False})
    new, state = stepper(tx)(params, tx.init(params), params)
    assert_close(of.eval_weights(inner, state=state, params=new), [jnp.float32([0.5]), new["b"]])


def test_a_sweep_under_vmap():
    def run(adamw, peak):
        return trained(adamw(optax.linear_schedule(peak, 0.0, 6), b2=1 - peak), tree())[0]

    peaks = jnp.array([0.1, 0.3])
    assert_close(*(jax.vmap(lambda p, x=x: run(x, p))(peaks) for x in (ours("adamw"), optax.adamw)))


@pytest.mark.parametrize("name", ["adamw", "muon", "prodigy", "schedule_free_adamw"])
def test_the_state_keeps_its_types(name):
    recipe = {"optimizer": name, "wrap": "ema", "schedule": "plateau", "accumulate": 2, "clip": 1}
    params = {"weak": jnp.full((2, 2), 1.0), "half": jnp.ones((2, 2), "float16")}
    tx = of.build(recipe, backend="jax")
    state = jax.eval_shape(tx.init, params)
    updates, after = jax.eval_shape(tx.update, params, state, params)
    assert after == state
    assert {k: x.dtype for k, x in updates.items()} == {k: x.dtype for k, x in params.items()}


def test_a_plateau_outlasts_a_wrapper_that_blends_states():
    schedule = {"name": "plateau", "patience": 0}
    tx = of.build({"optimizer": "sgd", "schedule": schedule}, backend="jax")
    state = trained(optax.contrib.sam(tx, optax.sgd(0.01)), tree())[1]
    assert of.current_lr(tx, state=of.report_metric(tx, 1.0, state=state)) == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_update_misses_by_no_more_than_its_own_rounding(dtype):
    rng, tx = np.random.default_rng(0), of.build("sgd", backend="jax", lr=1)
    params = {"w": jnp.asarray(rng.normal(size=500), dtype)}
    master, state, step = np.float32(params["w"]), tx.init(params), jax.jit(stepper(tx))
    for _ in range(20):
        grad = jnp.asarray(rng.normal(size=500), dtype)
        params, state = step(params, state, {"w": grad})
        wanted = master - np.float32(grad)
        master = master_weights(params["w"], state.slots["compensation"]["w"], dtype)
        assert (abs(master - wanted) <= jnp.finfo(dtype).eps * abs(np.float32(grad))).all()
    zeros = {"w": jnp.zeros(500, dtype)}
    assert not step(zeros, state, zeros)[0]["w"].any()


def test_one_transformation_serves_two_trees(tmp_path):
    tx, peer = ours("adamw")(0.1, mask=matrices), optax.adamw(0.1, mask=matrices)
    trees = [tree(), {"w": jnp.ones((2, 4))}]
    states = [jax.jit(tx.init)(params) for params in trees]
    for params, state in zip(trees, states, strict=True):
        updates, state = tx.update(params, state, params)
        assert_close(updates, peer.update(params, peer.init(params), params)[0])
        of.save_state(tx, tmp_path / "state", state=state)
        assert_close(of.load_state(tx, tmp_path / "state", state=tx.init(params)), state, 0)


def test_a_restored_state_needs_no_init(tmp_path):
    recipe = {"optimizer": "adamw", "schedule": {"name": "plateau", "patience": 0}, "clip": 1}
    first, tx = (of.build(recipe, backend="jax", lr=0.5) for _ in range(2))
    params, state = trained(first, tree())
    state = pickle.loads(pickle.dumps(state))
    assert of.grad_norm(tx, state=state) == of.grad_norm(first, state=state)
    state = of.report_metric(tx, 2.0, state=of.report_metric(tx, 1.0, state=state))
    assert of.current_lr(tx, state=state) == 0.05
    with pytest.raises(of.OptFactoryError, match="seen no parameters yet"):
        of.save_state(tx, tmp_path / "state", state=state)
    assert_close(tx.update(params, state, params), first.update(params, state, params), 0)


def test_flax_trainers_bind_it():
    def linen(adamw):
        tx = adamw(RATE, weight_decay=0.5, mask=matrices)
        state = TrainState.create(apply_fn=None, params=tree(), tx=tx)
        state = cloudpickle.loads(cloudpickle.dumps(state.apply_gradients(grads=tree())))
        return state.apply_gradients(grads=tree()).params

    def module(adamw):
        model = nnx.Linear(3, 2, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        tx = adamw(0.1, weight_decay=0.5, mask=matrices)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        nnx.jit(lambda o, m: o.update(m, nnx.state(m)))(optimizer, model)
        return nnx.state(model)

    for train in (linen, module):
        assert_close(train(ours("adamw")), train(optax.adamw))


def test_a_file_resumes_only_under_the_same_function_and_mask(tmp_path):
    def load(rate, mask=matrices, **settings):
        tx = ours("adamw")(rate, mask=mask)
        state = of.load_state(tx, tmp_path / "state", state=tx.init(tree()), **settings)
        return of.current_lr(tx, state=state)

    tx = ours("adamw")(lambda count: 1 / (2 + count), mask=matrices)
    of.save_state(tx, tmp_path / "state", state=trained(tx, tree())[1])
    assert load(lambda count: (2.0 + count) ** -1) == 0.125
    with pytest.raises(of.OptFactoryError, match="another recipe: schedule.samples"):
        load(lambda count: 1 / (4 + count))
    with pytest.raises(of.OptFactoryError, match="was saved with weight_decay"):
        load(lambda count: 1 / (2 + count), mask=None)
    assert load(lambda count: 1 / (4 + count), new_recipe=True) == 0.1
    with pytest.raises(of.OptFactoryError, match="was a Python function"):
        of.load_recipe(tx.optfactory_run.recipe.to_dict())


@pytest.mark.parametrize(
    ("spec", "arguments", "message"),
    [
        ({"optimizer": "sgd", "schedule": "constant"}, {"lr": RATE}, "two schedules"),
        ("sgd", {"nesterov": RATE}, "nesterov: This is fixed"),
        ("sgd", {"lr": lambda count: 0.1 if count else 0.2}, "lr: .*traced count"),
        ("sgd", {"lr": lambda count: jnp.ones(2)}, "must return one number"),
        ("adam", {"b2": lambda count: 1.5}, "beta2: Expected a number"),
        ("adamw", {"mask": {"dense": {"kernel": True}}}, "no True or False for 'dense.bias'"),
        ("adamw", {"mask": lambda params: params}, "Expected True or False"),
        ("rprop", {"mask": True}, "no weight decay"),
    ],
)
def test_bad_arguments_are_named(spec, arguments, message):
    with pytest.raises(of.OptFactoryError, match=message):
        tx = of.build(spec, backend="jax", **arguments)
        tx.update(tree(), tx.init(tree()), tree())


def test_a_native_optimizer_keeps_its_own_arguments():
    tx = of.build("optax.adamw", backend="jax", learning_rate=RATE, mask=matrices)
    assert_close(*(trained(x, tree())[0] for x in (tx, optax.adamw(RATE, mask=matrices))), 0)
