"""Recipes read from a Keras optimizer's config, against that optimizer."""

import json
import os

import jax
import numpy as np
import pytest
from dialects.toy import UPDATES, load

import optfactory as of

os.environ.setdefault("KERAS_BACKEND", "jax")
import keras  # noqa: E402
from keras import optimizers  # noqa: E402
from keras.optimizers import schedules  # noqa: E402

START = {"kernel": np.cos(np.arange(6.0)).reshape(2, 3), "bias": np.sin(np.arange(3.0))}
NAMES = "SGD Adam AdamW Adamax Nadam RMSprop Adagrad Adadelta Lion Lamb".split()
SCHEDULES = [
    schedules.ExponentialDecay(0.1, 5, 0.5),
    schedules.ExponentialDecay(0.1, 5, 0.5, staircase=True),
    schedules.InverseTimeDecay(0.1, 5, 0.5),
    schedules.InverseTimeDecay(0.1, 5, 0.5, staircase=True),
    schedules.PiecewiseConstantDecay([0, 10], [0.1, 0.2, 0.01]),
    schedules.PolynomialDecay(0.1, 15, power=2.0),
    schedules.CosineDecay(0.1, 15, alpha=0.1, warmup_steps=4),
    schedules.CosineDecay(0.01, 15, alpha=0.1, warmup_target=0.1, warmup_steps=4),
    schedules.CosineDecayRestarts(0.1, 4, m_mul=0.5, alpha=0.2),
]
CASES = [
    *((name, {}) for name in NAMES),
    ("Adam", {"learning_rate": 0.05, "weight_decay": 0.1, "amsgrad": True, "clipnorm": 1.0}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "global_clipnorm": 1.0}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "clipvalue": 0.5}),
    *(("SGD", {"learning_rate": schedule}) for schedule in SCHEDULES),
    ("Adafactor", {"learning_rate": 0.5, "weight_decay": 0.1, "epsilon_1": 0.01}),
    ("ScheduleFreeAdamW", {"learning_rate": 0.05, "warmup_steps": 4}),
    ("Adam", {"gradient_accumulation_steps": 2}),
    ("SGD", {"learning_rate": SCHEDULES[1], "gradient_accumulation_steps": 3}),
]


def gradient(weights, batch):
    return np.float32(weights - np.cos(batch + np.arange(weights.size)).reshape(weights.shape))


@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_numpy_trains_as_keras_does(name, arguments):
    theirs = getattr(optimizers, name)(**arguments)
    recipe = load(json.loads(json.dumps(optimizers.serialize(theirs))))
    assert load(theirs.get_config()) == recipe
    variables = [keras.Variable(np.float32(array)) for array in START.values()]
    weights = {key: np.float32(array) for key, array in START.items()}
    ours = of.build(recipe, weights, engine="array")
    for batch in range(UPDATES):
        grads = [gradient(variable.numpy(), batch) for variable in variables]
        with jax.disable_jit():  # Or each of Keras's conditions is compiled on each call.
            theirs.apply([keras.ops.convert_to_tensor(grad) for grad in grads], variables)
        ours.step({key: gradient(array, batch) for key, array in weights.items()})
        for variable, array in zip(variables, weights.values(), strict=True):
            np.testing.assert_allclose(array, variable.numpy(), rtol=1e-5, atol=2e-6)


def test_reads_the_optimizer_of_a_saved_model():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    inner = optimizers.Adam(0.25)
    model.compile(optimizers.LossScaleOptimizer(inner), "mse")
    recipe = load(keras.saving.serialize_keras_object(model))
    assert recipe.optimizer == load(inner.get_config()).optimizer
    assert recipe.nonfinite == "skip"


def layers():
    stack = [keras.layers.Embedding(5, 4), keras.layers.Conv1D(6, 2), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack])
    random = np.random.default_rng(0)
    model.set_weights([random.normal(size=array.shape) for array in model.get_weights()])
    return model


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Adafactor", {"learning_rate": 0.1}),
        ("Muon", {"learning_rate": 0.02, "adam_weight_decay": 0.1, "epsilon": 0.01}),
        ("SGD", {"use_ema": True, "ema_momentum": 0.8}),
        ("SGD", {"use_ema": True, "ema_momentum": 0.8, "gradient_accumulation_steps": 2}),
        ("SGD", {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": 3}),
    ],
)
def test_a_model_ends_on_the_weights_that_keras_gives_it(name, arguments):
    theirs, (first, second) = getattr(optimizers, name)(**arguments), (layers(), layers())
    ours = of.build(load(optimizers.serialize(theirs)), second)
    for optimizer, model in ((theirs, first), (ours, second)):
        random = np.random.default_rng(1)
        for _ in range(8):
            grads = [keras.ops.array(random.normal(size=v.shape), "float32") for v in model.weights]
            with jax.disable_jit(optimizer is theirs):
                optimizer.apply(grads, model.trainable_variables)
    theirs.finalize_variable_values(first.trainable_variables)
    with of.eval_weights(ours):
        for found, expected in zip(second.get_weights(), first.get_weights(), strict=True):
            np.testing.assert_allclose(found, expected, atol=2e-5)
