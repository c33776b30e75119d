"""Checkpoints that are taken inside `eval_weights`, PyTorch's modes, and Keras's `fit`."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from arrays import assert_close, assert_same, chainer, draw
from drivers import BACKENDS, on

import optfactory as of
from optfactory.errors import StateError

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

EMA = {"optimizer": {"name": "adamw", "lr": 0.1}, "wrap": {"name": "ema", "decay": 0.8}}
FREE = {"optimizer": {"name": "schedule_free_adamw", "lr": 0.1}}
both = pytest.mark.parametrize("recipe", [EMA, FREE], ids=["ema", "schedule_free"])
SHAPES = {"a": (6, 4), "b": (7,)}
START = draw(SHAPES, 0, "float32")
GRADS = [draw(SHAPES, seed, "float32") for seed in range(1, 7)]
INPUTS = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def trained(backend, recipe, grads=GRADS, dtype=None):
    driver = backend(recipe, START, dtype)
    for each in grads:
        driver.step(each)
    return driver


@both
@on(BACKENDS, "pytorch", "chainer", "numpy", "keras")
def test_a_state_file_from_inside_resumes(backend, recipe, tmp_path):
    first = trained(backend, recipe, GRADS[:3])
    with of.eval_weights(first.opt):
        of.save_state(first.opt, tmp_path / "state")
        shipped = first.weights()
    second = backend(recipe, shipped)
    of.load_state(second.opt, tmp_path / "state")
    assert_same(second.weights(), first.weights())
    for grads in GRADS[3:]:
        second.step(grads)
    assert_same(second.weights(), trained(backend, recipe).weights())


@on(BACKENDS, "jax", "mlx")
def test_a_functional_backend_takes_such_a_file_with_its_parameters(backend, tmp_path):
    first = trained(BACKENDS["numpy"], FREE, GRADS[:3])
    with of.eval_weights(first.opt):
        of.save_state(first.opt, tmp_path / "state")
        second = backend(FREE, first.weights())
    with pytest.raises(StateError, match="params="):
        second.write(of.load_state, tmp_path / "state")
    state = getattr(second, "state", None)
    loaded = of.load_state(second.opt, tmp_path / "state", state=state, params=second.params)
    if loaded:
        second.params, second.state = loaded
    assert_same(second.weights(), first.weights())


@both
@on(BACKENDS, "pytorch", "chainer", "numpy")
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_from_inside_resumes(backend, recipe, copied):
    first = trained(backend, recipe, GRADS[:3])
    with of.eval_weights(first.opt):
        second, shipped = copied((first.target, first))[1], first.weights()
        alone = copy.copy(first)
        alone.params = copied(first.params)
        assert_same(alone.weights(), shipped)
    assert_same(second.weights(), first.weights())
    for driver in (first, second):
        driver.run(GRADS[3:])
    assert_same(second.weights(), first.weights())


def torch_run(recipe, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 2).to(dtype)
    opt = of.build(recipe, model)

    def train(steps):
        for _ in range(steps):
            model(torch.tensor(INPUTS, dtype=dtype)).square().mean().backward()
            opt.step()
            opt.zero_grad()
        return model.weight.detach().clone()

    return model, opt, train


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_first", [True, False])
def test_state_dicts_from_inside_resume_in_either_order(recipe, dtype, model_first):
    model, opt, train = torch_run(recipe, dtype)
    train(3)
    keys, file = set(opt.state_dict()["state"][0]), io.BytesIO()
    opt.eval()
    torch.save([model.state_dict(), opt.state_dict()], file)
    opt.train()
    assert set(opt.state_dict()["state"][0]) == keys
    expected = train(3)
    for *parts, train in (torch_run(recipe, dtype, 1), (model, opt, train)):  # noqa: B020
        pairs = list(zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True))
        for part, saved in pairs if model_first else reversed(pairs):
            part.load_state_dict(saved)
        assert torch.equal(train(3), expected)
        assert not torch.nn.modules.module._global_forward_pre_hooks


def test_a_checkpoint_from_outside_loads_in_eval_mode_and_other_weights_stay():
    model, opt, train = torch_run(FREE)
    train(2)
    saved, expected = copy.deepcopy((model.state_dict(), opt.state_dict())), train(2)
    opt.eval()
    inside = copy.deepcopy(opt.state_dict())
    with pytest.raises(StateError, match=r"Call opt.train\(\)"):
        opt.step()
    model.load_state_dict(saved[0])
    opt.load_state_dict(saved[1])
    assert torch.equal(train(2), expected)
    torch.nn.init.ones_(model.weight)
    opt.load_state_dict(inside)
    with pytest.warns(of.OptFactoryWarning, match="'weight' holds neither"):
        opt.train()
    assert (model.weight == 1).all()


def test_weights_that_are_loaded_after_eval_stay():
    model, opt, train = torch_run(FREE)
    train(2)
    bias = model.bias.detach().clone()
    opt.eval()
    torch.nn.init.ones_(model.weight)
    with pytest.warns(of.OptFactoryWarning, match="'weight' holds neither"):
        opt.train()
    assert (model.weight == 1).all() and torch.equal(model.bias, bias)


def test_eval_changes_nothing_for_a_rule_without_such_weights():
    _, opt, train = torch_run("adamw")
    opt.eval()
    assert torch.equal(train(2), torch_run("adamw")[2](2))


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_a_distributed_checkpoint_resumes(tmp_path, inside, flatten):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    options = states.StateDictOptions(flatten_optimizer_state_dict=flatten)

    def parts(model, opt):
        return dict(zip("mo", states.get_state_dict(model, opt, options=options), strict=True))

    model, opt, train = torch_run(FREE)
    train(3)
    opt.eval() if inside else opt.train()
    dcp.save(parts(model, opt), checkpoint_id=tmp_path)
    opt.train()
    expected = train(3)
    assert all(map(torch.is_tensor, opt.state_dict()["state"][0].values()))
    model, opt, train = torch_run(FREE, seed=1)
    dcp.load(loaded := parts(model, opt), checkpoint_id=tmp_path)
    states.set_state_dict(
        model, opt, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options
    )
    assert torch.equal(train(3), expected)
    opt.eval()
    dcp.load(loaded := parts(model, opt), checkpoint_id=tmp_path)
    states.set_state_dict(
        model, opt, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options
    )
    assert torch.equal(train(3), expected)


@pytest.mark.parametrize("through_torch", [False, True])
def test_an_average_that_was_not_kept_up_starts_afresh(through_torch):
    model, opt, train = torch_run(EMA)
    train(2)
    plain = of.build({"optimizer": "adamw"}, model)
    if through_torch:
        plain = torch.optim.AdamW(model.parameters())
        plain.load_state_dict(copy.deepcopy(opt.state_dict()))
    else:
        with pytest.warns(of.OptFactoryWarning, match="another recipe"):
            plain.load_state_dict(opt.state_dict())
        assert "ema" not in plain.state[model.weight]
    model(torch.ones(3)).sum().backward()
    plain.step()
    with pytest.warns() if not through_torch else torch.no_grad():
        opt.load_state_dict(plain.state_dict())
    assert torch.equal(of.get_slot(opt, model.weight, "ema"), model.weight)


def chainer_run(recipe, seed=0):
    np.random.seed(seed)
    model = chainer.links.Linear(None, 2)
    return model, of.build(recipe, model)


def chainer_train(model, opt, steps):
    for _ in range(steps):
        opt.update(lambda: chainer.functions.sum((model(INPUTS) - 3) ** 2))
    return {name: param.array.copy() for name, param in model.namedparams()}


@pytest.mark.parametrize("order", [1, -1])
def test_a_chainer_snapshot_from_inside_resumes_in_either_order(tmp_path, order):
    chainer_train(*(first := chainer_run(FREE)), 3)
    with of.eval_weights(first[1]):
        for index, part in enumerate(first):
            chainer.serializers.save_npz(tmp_path / f"{index}.npz", part)
    second = chainer_run(FREE, 1)
    for index, part in list(enumerate(second))[::order]:
        chainer.serializers.load_npz(tmp_path / f"{index}.npz", part)
    assert_same(chainer_train(*second, 3), chainer_train(*first, 3))


def test_a_deep_copy_of_a_chainer_link_and_its_optimizer_trains_alike():
    chainer_train(*(first := chainer_run("adam")), 3)
    second = copy.deepcopy(copy.deepcopy(first))
    assert_same(chainer_train(*second, 3), chainer_train(*first, 3))


@pytest.mark.parametrize("order", [1, -1])
def test_an_mlx_state_from_inside_resumes_in_either_order(tmp_path, order):
    import mlx.core as mx
    from mlx import nn

    def train(model, opt):
        for _ in range(3):
            opt.update(model, GRADIENTS)
        return np.array(model.weight)

    GRADIENTS = {"weight": mx.array(INPUTS[:2]), "bias": mx.ones(2)}
    first, second = ((model, of.build(FREE, model)) for model in (nn.Linear(3, 2), nn.Linear(3, 2)))
    train(*first)
    keys = set(first[1].state)
    with of.eval_weights(first[1]):
        first[0].save_weights(str(tmp_path / "model.npz"))
        mx.savez(tmp_path / "state.npz", **first[1].state)
        third = copy.deepcopy(first)
    assert set(first[1].state) == keys
    for load in [
        lambda: second[0].load_weights(str(tmp_path / "model.npz")),
        lambda: setattr(second[1], "state", mx.load(str(tmp_path / "state.npz"))),
    ][::order]:
        load()
    expected = train(*first)
    assert np.array_equal(train(*second), expected) and np.array_equal(train(*third), expected)


def test_jax_returns_the_weights_under_masks():
    import jax.numpy as jnp
    import optax

    params = {name: jnp.array(x) for name, x in START.items()}
    tx, other = of.build(EMA, params), of.build("sgd", params)
    labels = {"a": "x", "b": "y"}
    for whole, averaged in [
        (optax.masked(tx, {"a": True, "b": False}), "a"),
        (optax.multi_transform({"x": other, "y": tx}, labels), "b"),
        (optax.multi_transform({"x": tx, "y": tx}, labels), "ab"),
        (optax.chain(optax.clip(1.0), tx), "ab"),
    ]:
        updates, state = whole.update(GRADS[0], whole.init(params), params)
        moved = optax.apply_updates(params, updates)
        expected = moved | {name: 0.8 * START[name] + 0.2 * moved[name] for name in averaged}
        assert_close(of.eval_weights(tx, state=state, params=moved), expected, 0, 1e-6)


def test_an_nnx_module_keeps_its_training_weights():
    from flax import nnx

    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    first, tx = np.array(model.kernel[...]), of.build(EMA, model)
    opt = nnx.Optimizer(model, tx, wrt=nnx.Param)
    opt.update(model, nnx.grad(lambda model: model(INPUTS).sum())(model))
    shipped = of.eval_weights(tx, state=opt.opt_state, params=model)
    np.testing.assert_allclose(abs(model.kernel[...] - first), 0.1, 0.02)
    np.testing.assert_allclose(shipped.kernel[...], 0.8 * first + 0.2 * model.kernel[...], 1e-5)


DATA = INPUTS, np.ones((8, 1), "float32")
FIT = {"batch_size": 4, "shuffle": False, "verbose": 0}


def keras_model(recipe, **layer):
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, **layer)])
    model.compile(of.build(recipe, model), "mse")
    return model


def by_hand(recipe, epochs):
    """The kernel to evaluate after each half of an epoch, and the loss there, from NumPy."""
    weights = dict(zip(("kernel", "bias"), keras_model(recipe).get_weights(), strict=True))
    opt, found = of.build(recipe, weights), []
    for x in [INPUTS[:4], INPUTS[4:]] * epochs:
        error = (x @ weights["kernel"] + weights["bias"] - 1) / 2
        opt.step({"kernel": x.T @ error, "bias": error.sum(0)})
        with of.eval_weights(opt):
            loss = np.mean((INPUTS @ weights["kernel"] + weights["bias"] - 1) ** 2)
            found.append((weights["kernel"].copy(), loss))
    return zip(*found, strict=True)


def assert_kernel(model, expected):
    np.testing.assert_allclose(model.get_weights()[0], expected, 0, 1e-5)


@both
def test_fit_validates_saves_and_ends_with_the_weights_to_evaluate(recipe, tmp_path):
    import keras

    model, (kernels, losses) = keras_model(recipe), by_hand(recipe, 4)
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        keras.callbacks.ModelCheckpoint(
            tmp_path / "3.weights.h5", save_weights_only=True, save_freq=3
        ),
    ]
    history = model.fit(*DATA, epochs=2, validation_data=DATA, callbacks=callbacks, **FIT).history
    np.testing.assert_allclose(history["val_loss"], losses[1:4:2], 1e-4)
    assert_kernel(model, kernels[3])
    with of.eval_weights(model.optimizer):
        assert_kernel(model, kernels[3])
    assert_kernel(model, kernels[3])
    model.fit(*DATA, epochs=2, **FIT)
    assert_kernel(model, kernels[7])

    loaded = keras.models.load_model(tmp_path / "1.keras")
    assert_kernel(loaded, kernels[1])
    loaded.fit(*DATA, epochs=3, **FIT)
    assert np.array_equal(loaded.get_weights()[0], model.get_weights()[0])
    model.load_weights(tmp_path / "3.weights.h5")
    assert_kernel(model, kernels[2])
    model.train_on_batch(INPUTS[4:], DATA[1][4:])
    model.optimizer.eval()
    assert_kernel(model, kernels[3])


def test_early_stopping_restores_the_best_average_and_a_second_fit_starts_there():
    import keras

    model, (kernels, _), seen = keras_model(EMA), by_hand(EMA, 1), []
    stop = keras.callbacks.EarlyStopping("loss", patience=1, mode="max", restore_best_weights=True)
    model.fit(*DATA, epochs=5, callbacks=[stop], **FIT)
    assert_kernel(model, kernels[1])
    look = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: seen.append(model.get_weights())
    )
    model.fit(*DATA, callbacks=[look], **FIT)
    np.testing.assert_allclose(seen[0][0], kernels[1], 0, 1e-5)


def test_the_weights_to_evaluate_meet_their_keras_constraint():
    model = keras_model(FREE, kernel_constraint="unit_norm")
    model.fit(*DATA, epochs=2, **FIT)
    assert np.linalg.norm(model.get_weights()[0]) == pytest.approx(1, 1e-5)


def test_a_micro_batch_that_was_compiled_earlier_is_noticed_on_leaving():
    import mlx.core as mx
    from mlx import nn

    model = nn.Linear(3, 2)
    opt = of.build(EMA | {"accumulate": 3}, model)
    state = [model.state, opt.state]
    step = mx.compile(lambda x: opt.update(model, {"bias": x}), state, state)
    step(mx.ones(2))
    with pytest.raises(StateError, match="inside eval_weights"), of.eval_weights(opt):
        step(mx.ones(2))


def test_fit_is_refused_inside():
    model = keras_model(EMA)
    model.fit(*DATA, **FIT)
    model.optimizer.train()
    loss = model.evaluate(*DATA, verbose=0)
    with pytest.raises(StateError, match="inside eval_weights"), of.eval_weights(model.optimizer):
        assert model.evaluate(*DATA, verbose=0) != loss
        model.fit(*DATA, **FIT)
    assert model.evaluate(*DATA, verbose=0) == loss


def test_a_keras_file_holds_the_training_weights_of_a_model_with_a_frozen_variable(tmp_path):
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(1)])
    model.compile(of.build(EMA, model), "mse")
    model.fit(*DATA, **FIT)
    model.layers[0].trainable = False
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    shipped = loaded.get_weights()[2]
    for each in (model, loaded):
        each.optimizer.train()
    assert all(map(np.array_equal, loaded.get_weights(), model.get_weights()))
    assert not np.array_equal(loaded.get_weights()[2], shipped)
