"""Runs on the framework that KERAS_BACKEND names, and by default on JAX, then again on PyTorch."""

import os
import subprocess
import sys

import numpy as np
import pytest
from arrays import draw
from traced_recipes import TracedRecipes, assert_one_step_as_on_numpy

import optfactory as of
from optfactory.control import run_of
from optfactory.rules import Rule, learning_rate

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras  # noqa: E402

from optfactory.backends.keras import backend  # noqa: E402

PLATFORM = keras.backend.backend()
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


class Driver:
    def __init__(self, spec, weights, dtype="float32", **arguments):
        self.variables = {
            name: keras.Variable(array, dtype=dtype, name=name.split(".")[-1])
            for name, array in weights.items()
        }
        self.opt = of.build(spec, self.variables, **arguments)

    def _tensors(self, grads):
        return [
            keras.ops.convert_to_tensor(grads[k]) if k in grads else None for k in self.variables
        ]

    def step(self, grads):
        self.opt.apply(self._tensors(grads))

    def run(self, stream):
        """Take the steps as `fit` would: compiled, where Keras compiles."""
        variables = list(self.variables.values())
        self.opt.build(variables)
        if PLATFORM == "jax":
            import jax

            def step(carry, grads):
                return self.opt.stateless_apply(carry[1], grads, carry[0]), None

            stacked = [np.stack([grads[name] for grads in stream]) for name in self.variables]
            carry = [v.value for v in variables], [v.value for v in self.opt.variables]
            weights, state = jax.lax.scan(step, carry, stacked)[0]
            for variable, value in zip(
                variables + self.opt.variables, weights + state, strict=True
            ):
                variable.assign(value)
            return
        apply = self.opt.apply
        if PLATFORM == "tensorflow":
            import tensorflow as tf

            apply = tf.function(apply)
        for grads in stream:
            apply(self._tensors(grads))

    def weights(self):
        return {name: np.array(v.numpy(), "float32") for name, v in self.variables.items()}

    def flush(self):
        of.flush(self.opt)

    def read(self, function, *arguments):
        return function(self.opt, *arguments)

    write = read


class TestRecipes(TracedRecipes):
    Driver = Driver


X = np.random.default_rng(0).standard_normal((8, 3), "float32")


def regressor(spec=None, **arguments):
    start = keras.initializers.Constant(0.5)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, kernel_initializer=start)])
    model.compile(of.build(spec, model, **arguments) if spec else arguments["optimizer"], "mse")
    return model


def fit(model, **arguments):
    return model.fit(X, X, **{"batch_size": 4, "shuffle": False, "verbose": 0, **arguments})


def assert_same_weights(first, second, atol=0):
    for a, b in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, 0, atol)


def test_fit_with_callbacks_matches_keras():
    models = [
        regressor("adamw", convention="keras", learning_rate=0.1),
        regressor(optimizer=keras.optimizers.AdamW(0.1)),
    ]
    for model in models:
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, lr: float(lr) / 2)
        plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=1e9, factor=0.5)
        fit(model, epochs=3, callbacks=[halve, plateau])
    assert_same_weights(*models, atol=1e-5)
    ours, theirs = (model.optimizer for model in models)
    assert of.current_lr(ours) == pytest.approx(float(theirs.learning_rate.numpy()))
    assert ours.iterations.numpy() == 6
    assert (ours.beta_1, ours.epsilon, ours.weight_decay) == (0.9, 1e-7, 0.004)


def test_a_saved_model_resumes_in_an_open_window(tmp_path):
    recipe = {
        "optimizer": {"name": "adam", "lr": 0.1},
        "schedule": {"name": "linear", "total_steps": 4},
        "groups": [{"kind": "linear", "match": "dense.bias", "lr_scale": 0.1}],
        "accumulate": 3,
    }
    model = regressor(recipe)
    model.optimizer.beta_2 = 0.5
    fit(model, epochs=2)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert (loaded.optimizer.iterations.numpy(), loaded.optimizer.beta_2) == (1, 0.5)
    assert float(loaded.optimizer.learning_rate.numpy()) == pytest.approx(0.075)
    fit(model, epochs=3)
    fit(loaded, epochs=3)
    assert_same_weights(model, loaded)
    with pytest.raises(of.OptFactoryError, match="schedule sets this value.*LearningRateScheduler"):
        fit(loaded, callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch, lr: 0.5)])


def test_a_scheduled_rate_is_read_like_a_variable_and_never_written():
    model = regressor({"optimizer": "sgd", "schedule": {"name": "constant", "warmup_steps": 8}})
    model.compile(keras.optimizers.LossScaleOptimizer(model.optimizer), "mse")
    rate = model.optimizer.learning_rate
    for write in (rate.assign, rate.assign_add, rate.assign_sub):
        with pytest.raises(of.OptFactoryError, match="learning_rate: The recipe's schedule"):
            write(0.5)
    fit(model)
    assert float(rate) == rate.numpy() == np.array(rate) == float(rate * 1) == 0.375
    assert keras.ops.convert_to_numpy(keras.ops.cast(rate, "float32")) == 0.375
    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=1e9)
    with pytest.raises(of.OptFactoryError, match="schedule sets this value"):
        fit(model, epochs=2, callbacks=[plateau])


@pytest.mark.filterwarnings("ignore:.*update was skipped")
def test_fit_raises_for_a_long_run_of_skips_that_has_ended():
    model = regressor({"optimizer": "sgd", "clip": 1.0, "max_skips": 1})
    labels = np.concatenate([X[:4] * np.nan, X[4:]])
    with pytest.raises(of.OptFactoryError, match="max_skips"):
        model.fit(X, labels, batch_size=2, shuffle=False, verbose=0)
    fit(model)


def test_loading_without_the_import_names_it(monkeypatch):
    config = keras.saving.serialize_keras_object(of.build("sgd", [keras.Variable(1.0)]))
    monkeypatch.delitem(keras.saving.get_custom_objects(), "optfactory>RecipeOptimizer")
    with pytest.raises(TypeError, match="`import optfactory.backends.keras` before loading"):
        keras.saving.deserialize_keras_object(config)


def test_a_saved_model_cannot_import():
    config = of.build("sgd", [keras.Variable(1.0)]).get_config()
    config["recipe"]["optimizer"]["name"] = "os:system"
    with pytest.raises(of.OptFactoryError, match="would import"):
        of.backends.keras.RecipeOptimizer.from_config(config)


def test_loss_scaling_is_undone_before_clipping():
    recipe = {"optimizer": {"name": "sgd", "lr": 0.1}, "clip": {"norm": 100.0}}
    scaled, plain = regressor(recipe), regressor(optimizer=keras.optimizers.SGD(0.1))
    scaled.compile(keras.optimizers.LossScaleOptimizer(scaled.optimizer), "mse")
    fit(scaled)
    fit(plain)
    assert_same_weights(scaled, plain, atol=1e-6)
    assert 0 < of.grad_norm(scaled.optimizer) < 100


def test_observers_attach_between_fits():
    model = regressor({"optimizer": "sgd", "accumulate": 2}, lr=0.1)
    if PLATFORM == "tensorflow":
        with pytest.raises(of.OptFactoryError, match="cannot call observers"):
            of.add_observer(model.optimizer, "lr")
        return
    fit(model)
    rates = of.add_observer(model.optimizer, "lr")
    fit(model, epochs=2)
    assert rates.values == [0.1, 0.1]


def test_embedding_gradients_and_a_model_built_by_fit():
    tokens, weights = np.array([[1, 1, 3]]), []
    for make in (lambda model: of.build("sgd", model, lr=0.5), lambda _: keras.optimizers.SGD(0.5)):
        model = keras.Sequential([keras.layers.Embedding(4, 2, embeddings_initializer="ones")])
        model.compile(make(model), "mse")
        model.fit(tokens, np.zeros((1, 3, 2), "float32"), verbose=0)
        weights.append(model.get_weights()[0])
    np.testing.assert_allclose(*weights, atol=1e-6)
    assert weights[0][:, 0] == pytest.approx([1, 2 / 3, 1, 5 / 6])


class Tagger(keras.Model):
    def __init__(self):
        super().__init__()
        layers = keras.layers
        self.embed = layers.Embedding(5, 2)
        self.rnn = layers.Bidirectional(layers.GRU(2, use_bias=False))
        self.blocks = [keras.Sequential([layers.Dense(2, use_bias=False) for _ in range(2)])]
        self.out = layers.BatchNormalization(center=False, name="head")

    def build(self, shape):
        self.embed.build(shape)
        self.rnn.build((1, 3, 2))
        self.blocks[0].build((1, 4))
        self.out.build((1, 2))


def test_names_do_not_depend_on_other_instances():
    for _ in range(2):
        model = Tagger()
        model.build((1, 3))
        infos = backend.describe(model)
        assert [(info.name, info.kind, info.axes) for info in infos] == [
            ("embed.embeddings", "embedding", None),
            *(
                (f"rnn.{way}_layer.cell.{name}", "recurrent", (1, 0))
                for way in ("forward", "backward")
                for name in ("kernel", "recurrent_kernel")
            ),
            ("blocks.0.dense.kernel", "linear", (1, 0)),
            ("blocks.0.dense_1.kernel", "linear", (1, 0)),
            ("out.gamma", "norm", None),
        ]
        assert infos[-1].other_names == ("head.gamma",)
        assert "batch_norm" in infos[-1].kinds
        listed = backend.describe(model.blocks[0].trainable_variables)
        assert [info.name for info in listed] == [
            f"tagger.sequential.{name}.kernel" for name in ("dense", "dense_1")
        ]


def test_a_layer_frozen_after_building_is_left_out():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)])
    optimizer = of.build("adam", model)
    model.layers[0].trainable = False
    assert list(run_of(optimizer).snapshot(None).slots) == ["dense_1.kernel", "dense_1.bias"]


@pytest.mark.parametrize("rule", ["muon", "adafactor"])
def test_heads_and_depthwise_kernels_update_as_pytorchs(rule):
    x = keras.Input((5, 6))
    heads = keras.layers.EinsumDense("abc,cde->abde", (5, 2, 4), bias_axes="de", name="heads")
    joined = keras.layers.EinsumDense("abcd,cde->abe", (5, 3), name="joined")
    conv = keras.layers.DepthwiseConv1D(4, depth_multiplier=2, name="conv")
    model = keras.Model(x, conv(joined(heads(x))))
    layouts = {
        "heads/kernel": lambda x: x.reshape(6, 8).T,
        "joined/kernel": lambda x: x.reshape(8, 3).T,
        "conv/kernel": lambda x: x.reshape(4, 1, 6).T,
    }
    weights = {v.path: v.numpy().copy() for v in model.weights}
    grads = draw({name: array.shape for name, array in weights.items()}, 0, "float32")
    of.build(rule, model).apply([keras.ops.convert_to_tensor(g) for g in grads.values()])
    moved = {v.path: v.numpy() for v in model.weights}
    assert_one_step_as_on_numpy(rule, layouts, weights, grads, moved)


def test_a_weights_file_restores_a_fresh_optimizer(tmp_path):
    trained, fresh = regressor("adam"), regressor("adam")
    fit(trained)
    trained.save_weights(tmp_path / "model.weights.h5")
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert fresh.optimizer.iterations.numpy() == 2


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_model_loads_with_a_layer_frozen_since_training(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)])
    recipe = {"optimizer": "sgd", "groups": [{"kind": "linear", "lr": 0.1}]}
    model.compile(of.build(recipe, model), "mse")
    model.optimizer.build_on_target()
    model.layers[0].trainable = False
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert list(of.engine_report(loaded.optimizer)) == ["dense_1.kernel", "dense_1.bias"]


def test_the_rate_is_read_in_the_middle_of_an_epoch():
    model = regressor({"optimizer": "sgd", "schedule": {"name": "constant", "warmup_steps": 4}})
    rates = []

    def read(batch, logs):
        rates.append(of.current_lr(model.optimizer))

    fit(model, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=read)])
    assert rates == [0.25, 0.5]


def test_an_error_in_fit_is_not_hidden():
    model = regressor("sgd")
    fit(model)
    with pytest.raises(Exception, match="(?i)incompatible shapes|size of tensor"):
        model.fit(X, X[:, :2], verbose=0)


def test_only_pytorch_runs_the_fused_engine():
    variables = [keras.Variable(np.ones(2, "float32"), name="w")]
    if PLATFORM != "torch":
        with pytest.raises(of.OptFactoryError, match="own compiler"):
            of.build("sgd", variables, engine="fused")
        return
    optimizer = of.build("sgd", variables, engine="fused", lr=0.25)
    assert of.engine_report(optimizer)["w"][0] == "cpu"
    grads = [keras.ops.ones(2)]
    (moved,), _ = optimizer.stateless_apply(optimizer.variables, grads, variables)
    assert (moved[0], variables[0].numpy()[0]) == (0.75, 1)


def test_misuse_is_named():
    with pytest.raises(of.OptFactoryError, match="Expected a Keras model or its variables"):
        of.build("adam", [np.ones(2)], backend="keras")
    optimizer = of.build("sgd", [keras.Variable(1.0)])
    with pytest.raises(of.OptFactoryError, match="momentum: This decides the formula"):
        optimizer.momentum = 0.9
    with pytest.raises(of.OptFactoryError, match="group instead"):
        optimizer.exclude_from_weight_decay(var_names=["bias"])


@pytest.mark.parametrize("convention", [None, "keras"])
@pytest.mark.parametrize(
    ("attribute", "value", "advice"),
    [
        ("use_ema", True, "own optimizer"),
        ("gradient_accumulation_steps", 2, "accumulate"),
        ("clipnorm", 0.1, "{tensor_norm:"),
        ("clipvalue", 0.1, "{value:"),
        ("global_clipnorm", 0.1, "{norm:"),
    ],
)
def test_what_keras_would_do_around_the_recipe_is_refused(attribute, value, advice, convention):
    weight = keras.Variable(1.0)
    optimizer = of.build("sgd", [weight], lr=0.25, convention=convention)
    with pytest.raises(of.OptFactoryError, match=f"{attribute}: .*{advice}"):
        setattr(optimizer, attribute, value)
    setattr(optimizer, attribute, None)
    optimizer.ema_momentum, optimizer.ema_overwrite_frequency = 0.5, 1
    optimizer.apply([keras.ops.convert_to_tensor(1.0)], [weight])
    optimizer.finalize_variable_values([weight])
    assert weight.numpy() == 0.75


def test_a_rule_without_decay_refuses_the_attribute():
    rule = Rule(update=lambda xp, g, p, s, h: (-h.lr * g, {}), options={"lr": learning_rate(0.1)})
    of.register("undecayed", rule)
    optimizer = of.build("undecayed", [keras.Variable(1.0)])
    with pytest.raises(of.OptFactoryError, match="weight_decay: .*no weight decay"):
        optimizer.weight_decay = 0.1
    assert optimizer.weight_decay is None


def test_decay_and_a_fixed_loss_scale_act_as_in_keras_and_are_saved():
    ours, theirs = keras.Variable(1.0), keras.Variable(1.0)
    optimizer = of.build("sgd", [ours], lr=0.25, convention="keras")
    for each, weight in [(optimizer, ours), (keras.optimizers.SGD(0.25), theirs)]:
        each.loss_scale_factor, each.weight_decay = 8.0, 0.5
        each.apply([keras.ops.convert_to_tensor(each.scale_loss(1.0))], [weight])
    assert ours.numpy() == theirs.numpy() == 0.625
    loaded = type(optimizer).from_config(optimizer.get_config())
    assert (loaded.loss_scale_factor, loaded.weight_decay) == (8.0, 0.5)


if PLATFORM == "jax":

    def test_all_of_this_on_pytorch():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "torch"}, check=True)
