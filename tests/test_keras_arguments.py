"""Keras's own arguments, against Keras's own optimizers. test_keras.py runs this on PyTorch too."""

import os
import pickle
from contextlib import nullcontext
from importlib import import_module

import numpy as np
import pytest

import optfactory as of

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras  # noqa: E402
from keras import layers  # noqa: E402
from keras.optimizers import schedules  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

X = np.random.default_rng(0).standard_normal((8, 3), "float32")
SGD = {"learning_rate": 0.1, "momentum": 0.5, "weight_decay": 0.5}


@keras.saving.register_keras_serializable("tests")
class Falling(schedules.LearningRateSchedule):
    def __init__(self, start):
        self.start = start

    def __call__(self, step):
        return self.start / (keras.ops.cast(step * 0.5, "float32") + 1)

    def get_config(self):
        return {"start": self.start}


@keras.saving.register_keras_serializable("tests")
def fixed_rate():
    return 0.05


def compiled(optimizer):
    start = keras.initializers.RandomNormal(0.5, 0.3, seed=0)
    dense = layers.Dense(3, kernel_initializer=start, bias_initializer="ones")
    model = keras.Sequential([keras.Input((3,)), dense, layers.LayerNormalization()])
    model.compile(optimizer, "mse")
    return model


def ours(**arguments):
    return of.build("sgd", backend="keras", convention="keras", **arguments)


def fit(model, **arguments):
    return model.fit(X, X, **{"batch_size": 2, "shuffle": False, "verbose": 0, **arguments}).history


def assert_same_weights(first, second, atol=0):
    for a, b in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, 0, atol)


def uncompiled():
    """Outside `jit`, JAX would compile each of Keras's branches anew at every step."""
    return import_module("jax").disable_jit() if keras.backend.backend() == "jax" else nullcontext()


def push(optimizer, count):
    """The weights after each of some steps, with no model and nothing compiled."""
    weights, seen = [keras.Variable(X[0].copy()), keras.Variable(X[1:3].copy())], []
    for step in range(count):
        grads = [X[step % 8] * 2, X[[step % 7, 7]]]
        with uncompiled():
            optimizer.apply([keras.ops.convert_to_tensor(grad) for grad in grads], weights)
        seen.append(np.concatenate([weight.numpy().ravel() for weight in weights]))
    optimizer.finalize_variable_values(weights)
    return [*seen, np.concatenate([weight.numpy().ravel() for weight in weights])]


RATES = [
    schedules.ExponentialDecay(0.1, 3, 0.5, staircase=True),
    schedules.ExponentialDecay(0.01, 3, 2.0),
    schedules.InverseTimeDecay(0.1, 2, 0.5),
    schedules.PiecewiseConstantDecay([1, 4], [0.1, 0.2, 0.01]),
    schedules.PolynomialDecay(0.1, 5, 0.01, power=2.0),
    schedules.PolynomialDecay(0.1, 3, cycle=True),
    schedules.CosineDecay(0.0, 4, alpha=0.1, warmup_target=0.1, warmup_steps=2),
    schedules.CosineDecayRestarts(0.1, 2, t_mul=1.7, m_mul=0.5),
    schedules.CosineDecayRestarts(0.1, 2, m_mul=0.5),
    Falling(0.1),
    fixed_rate,
]
EMA = {"use_ema": True, "ema_momentum": 0.7}
WINDOWS = {"gradient_accumulation_steps": 2}


@pytest.mark.parametrize(
    "arguments",
    [{"learning_rate": rate} for rate in RATES]
    + [{"learning_rate": rate, **WINDOWS} for rate in (RATES[3], RATES[6], Falling(0.1))]
    + [{name: 1.5, **WINDOWS} for name in ("clipnorm", "global_clipnorm", "clipvalue")]
    + [{"loss_scale_factor": 4.0, "clipvalue": 0.3}, EMA, EMA | WINDOWS]
    + [EMA | {"ema_overwrite_frequency": 3}, {"ema_momentum": 0.5, "clipnorm": None}],
    ids=lambda arguments: "-".join(arguments),
)
def test_each_step_is_keras_own(arguments):
    optimizer, theirs = ours(**SGD | arguments), keras.optimizers.SGD(**SGD | arguments)
    np.testing.assert_allclose(push(optimizer, 8), push(theirs, 8), 0, 2e-6)
    for name in arguments.keys() - {"learning_rate"}:
        assert getattr(optimizer, name) == getattr(theirs, name)


@pytest.mark.parametrize(
    "arguments",
    [
        {"learning_rate": RATES[6], "global_clipnorm": 0.1, "ema_overwrite_frequency": 3, **EMA},
        {"learning_rate": Falling(0.1), "clipnorm": 0.1, "loss_scale_factor": 8.0, **WINDOWS},
        {"learning_rate": fixed_rate, "clipvalue": 0.1},
    ],
)
def test_fit_is_keras_own_and_goes_on_from_a_file(arguments, tmp_path):
    model, theirs = (compiled(make(**SGD | arguments)) for make in (ours, keras.optimizers.SGD))
    losses = []
    for each in (model, theirs):
        each.optimizer.exclude_from_weight_decay([each.layers[1].gamma], ["^b.as"])
        losses.append(fit(each, epochs=2, validation_data=(X, X))["val_loss"])
    np.testing.assert_allclose(*losses, 1e-5)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    theirs.set_weights(theirs.get_weights())  # On JAX, Keras leaves them aliasing its averages.
    for each in (model, theirs, loaded):
        fit(each)
    assert_same_weights(model, theirs, 1e-5)
    assert_same_weights(model, loaded)
    assert loaded.optimizer.use_ema == theirs.optimizer.use_ema


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_swap_ema_weights_validates_the_average(swap_on_epoch):
    models, losses = [compiled(make(**SGD | EMA)) for make in (ours, keras.optimizers.SGD)], []
    for model in models:
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch)
        losses.append(fit(model, epochs=2, validation_data=(X, X), callbacks=[swap])["val_loss"])
    np.testing.assert_allclose(*losses, 1e-5)
    assert_same_weights(*models, 1e-5)


def test_a_function_of_no_arguments_is_asked_at_each_step():
    rate, weight = [1.0], keras.Variable(0.0)
    optimizer = ours(learning_rate=lambda: rate[0])
    for rate[0] in (0.5, 0.25):
        optimizer.apply([keras.ops.convert_to_tensor(1.0)], [weight])
    assert weight.numpy() == -0.75


def test_a_function_of_the_step_drives_any_number():
    weight = keras.Variable(1.0)
    optimizer = ours(lr=lambda step: 0.5, weight_decay=schedules.InverseTimeDecay(1.0, 1, 1.0))
    for _ in range(2):
        optimizer.apply([keras.ops.convert_to_tensor(0.0)], [weight])
    assert weight.numpy() == 0.5 * 0.75


def test_a_groups_own_rate_moves_in_proportion_to_a_function():
    weight = keras.Variable(0.0)
    optimizer = of.build({"optimizer": "sgd", "groups": [{"lr": 3}]}, [weight], lr=Falling(0.25))
    for _ in range(2):
        optimizer.apply([keras.ops.convert_to_tensor(1.0)], [weight])
    assert weight.numpy() == pytest.approx(-3 - 2)


def test_an_assigned_schedule_goes_on_from_a_state_file(tmp_path):
    first, second = (of.build("sgd", [keras.Variable(0.0)]) for _ in range(2))
    first.learning_rate = second.learning_rate = Falling(0.75)
    first.apply([keras.ops.convert_to_tensor(1.0)])
    of.save_state(first, tmp_path / "state.safetensors")
    of.load_state(second, tmp_path / "state.safetensors")
    assert of.current_lr(second) == 0.5


def test_a_keras_optimizers_config_serves_as_arguments():
    theirs = keras.optimizers.Adam(RATES[2], clipnorm=1.0, name="mine")
    optimizer = of.build("adam", backend="keras", convention="keras", **theirs.get_config())
    assert optimizer.name == "mine"
    np.testing.assert_allclose(push(optimizer, 3), push(theirs, 3), 0, 1e-5)


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_a_saved_function_loads_only_where_keras_would_load_it(tmp_path):
    class Unregistered(Falling):
        pass

    path = tmp_path / "model.keras"
    compiled(ours(lr=lambda step: 0.25)).save(path)
    with pytest.raises(ValueError, match="safe_mode=False"):
        keras.models.load_model(path)
    assert of.current_lr(keras.models.load_model(path, safe_mode=False).optimizer) == 0.25
    compiled(ours(lr=Unregistered(0.5))).save(path)
    with pytest.raises(TypeError, match="Unregistered"):
        keras.models.load_model(path)
    loaded = keras.models.load_model(path, {"Unregistered": Unregistered})
    assert of.current_lr(pickle.loads(pickle.dumps(ours(lr=Falling(0.5))))) == 0.5
    assert of.current_lr(loaded.optimizer) == 0.5


BY_KIND = {
    "optimizer": {"name": "adamw", "lr": 0.1},
    "groups": [{"kind": "norm", "frozen": True}, {"match": "dense.bias", "lr_scale": 0.5}],
}


def test_without_a_target_it_finds_its_model(tmp_path):
    def new():
        model = compiled(of.build(BY_KIND, backend="keras"))
        model.optimizer.exclude_from_weight_decay(var_names=["kernel"])
        return model

    late, early = new(), compiled("sgd")
    spared = {"match": "dense.kernel", "weight_decay": 0}
    early.compile(of.build(BY_KIND | {"groups": [*BY_KIND["groups"], spared]}, early), "mse")
    late.save(tmp_path / "unbuilt.keras")
    unbuilt = keras.models.load_model(tmp_path / "unbuilt.keras")
    for model in (late, early, unbuilt):
        fit(model)
        assert_same_weights(model, late)
    late.save_weights(tmp_path / "run.weights.h5")
    of.save_state(late.optimizer, tmp_path / "run.safetensors")
    from_weights, from_state = new(), new()
    from_weights.load_weights(tmp_path / "run.weights.h5")
    of.load_state(from_state.optimizer, tmp_path / "run.safetensors")
    for model in (from_weights, from_state):
        np.testing.assert_array_equal(
            keras.ops.convert_to_numpy(of.get_slot(model.optimizer, "dense.bias", "exp_avg")),
            keras.ops.convert_to_numpy(of.get_slot(late.optimizer, "dense.bias", "exp_avg")),
        )


def test_a_loop_of_ones_own_gives_only_variables():
    model, optimizer = compiled("sgd"), of.build(BY_KIND, backend="keras", weight_decay=0)
    larger = keras.Sequential([keras.Input((3,)), layers.Dense(3), model])
    variables = model.trainable_variables
    optimizer.apply([keras.ops.ones(variable.shape) for variable in variables], variables)
    _, bias, gamma, _ = larger.layers[1].get_weights()
    np.testing.assert_allclose([bias, gamma], [[0.95] * 3, [1] * 3], 1e-5)


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ({"clip": 1}, {"clipvalue": 1.0}, "clipvalue: The recipe's 'clip'"),
        ({"accumulate": 2}, WINDOWS, "gradient_accumulation_steps: The recipe's 'accumulate'"),
        ({"wrap": "ema"}, EMA, "use_ema: The recipe's 'wrap'"),
        ({"schedule": "constant"}, {"lr": RATES[0]}, "two schedules"),
        ({"schedule": "constant"}, {"lr": fixed_rate}, "The recipe's schedule"),
        ({}, {"clipnorm": 1.0, "clipvalue": 1.0}, "^clipvalue: Keras takes only one"),
        ({}, {"use_ema": True, "ema_momentum": 2}, "^ema_momentum: "),
        ({}, {"loss_scale_factor": 0}, "^loss_scale_factor: "),
        ({"groups": [{"lr": 1}]}, {"lr": Falling(0.0)}, r"groups.0..lr: .*Use lr_scale"),
        ({}, {"lr": Falling}, "not the class"),
        ({}, {"momentum": fixed_rate}, "Only the learning rate"),
    ],
)
def test_a_wrong_argument_is_named(keys, arguments, message):
    with pytest.raises(of.OptFactoryError, match=message):
        of.build({"optimizer": "sgd", **keys}, backend="keras", **arguments)


def test_state_needs_variables(tmp_path):
    with pytest.raises(of.OptFactoryError, match="Compile a model with it"):
        of.save_state(ours(), tmp_path / "state.safetensors")
