"""Runs on the framework that KERAS_BACKEND names, and by default on JAX, then again on PyTorch."""

import os
import subprocess
import sys
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
from arrays import draw
from drivers import assert_one_step_as_on_numpy
from released import runs

import optfactory as of
from optfactory.control import run_of
from optfactory.rules import Rule, learning_rate

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras  # noqa: E402

from optfactory.backends.keras import backend  # noqa: E402

PLATFORM = keras.backend.backend()
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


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


def test_a_schedule_that_leaves_its_range_raises_with_no_reading():
    schedule = {"name": "cyclic", "peak": 1.5, "up_steps": 1}
    model = regressor({"optimizer": "adam", "schedules": {"beta1": schedule}})
    with pytest.raises(of.OptFactoryError, match="beta1|out of its range"):
        fit(model)
    with pytest.raises(of.OptFactoryError, match="beta1|out of its range"):
        push(model, 1, 1)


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
    optimizer.build_on_target()
    with pytest.raises(ValueError, match="before the optimizer is built"):
        optimizer.exclude_from_weight_decay(var_names=["bias"])


@pytest.mark.parametrize("convention", [None, "keras"])
@pytest.mark.parametrize(
    ("attribute", "value"),
    [("use_ema", True), ("gradient_accumulation_steps", 2)]
    + [(name, 0.1) for name in ("clipnorm", "clipvalue", "global_clipnorm")],
)
def test_what_keras_would_do_around_the_recipe_is_refused(attribute, value, convention):
    weight = keras.Variable(1.0)
    optimizer = of.build("sgd", [weight], lr=0.25, convention=convention)
    with pytest.raises(of.OptFactoryError, match=f"{attribute}: .*Pass {attribute}= to build"):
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


def feed(optimizer, variables, stream):
    """Apply each gradient, or list of them, in the way that `fit` does."""
    if not optimizer.built:
        optimizer.build(variables)
    step = optimizer.apply
    if PLATFORM == "tensorflow":
        import tensorflow as tf

        step = tf.function(step)
    elif PLATFORM == "jax":
        import jax

        compiled = jax.jit(optimizer.stateless_apply)

        def step(grads):
            state, weights = ([v.value for v in x] for x in (optimizer.variables, variables))
            weights, state = compiled(state, grads, weights)
            for variable, value in zip(
                variables + optimizer.variables, weights + state, strict=True
            ):
                variable.assign(value)

    seen = []
    for grads in stream:
        scale = float(optimizer.scale_loss(1.0))
        factors = [1.0 if v.overwrite_with_gradient else scale for v in variables]
        step([keras.ops.convert_to_tensor(g, "float32") for g in np.multiply(grads, factors)])
        seen.append([float(v.numpy()) for v in variables])
    return np.squeeze(seen).tolist()


def apply(optimizer, variables, value):
    """Apply one value as each variable's whole gradient, with nothing compiled."""
    grads = [optimizer.scale_loss(np.full(v.shape, value, "float32")) for v in variables]
    # On JAX, a LossScaleOptimizer's own `apply` fails unless its branches run in Python.
    scaled = PLATFORM == "jax" and isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    with sys.modules["jax"].disable_jit() if scaled else nullcontext():
        optimizer.apply([keras.ops.convert_to_tensor(grad) for grad in grads], variables)


def scaled_sgd(weight, **recipe):
    inner = of.build({"optimizer": {"name": "sgd", "lr": 1}, **recipe}, [weight])
    return keras.optimizers.LossScaleOptimizer(inner, initial_scale=1024.0)


@pytest.mark.filterwarnings("error::optfactory.errors.OptFactoryWarning")
@pytest.mark.parametrize("nonfinite", ["allow", "skip"])
def test_an_overflow_discards_its_whole_window(nonfinite):
    weight = keras.Variable(0.0)
    optimizer = scaled_sgd(weight, accumulate=2, nonfinite=nonfinite, max_skips=0)
    stream = [100, np.inf, 1, 3, np.inf, 100, 1, 3, np.nan, np.inf, 1, 3]
    assert feed(optimizer, [weight], stream) == [0, 0, 0, -2, -2, -2, -2, -4, -4, -4, -4, -6]
    assert (optimizer.iterations.numpy(), optimizer.dynamic_scale.numpy()) == (3, 64)
    for grad in (np.inf, 100, 1, 3):
        apply(optimizer, [weight], grad)
    assert weight.numpy() == -8


@pytest.mark.filterwarnings("error::optfactory.errors.OptFactoryWarning")
@pytest.mark.parametrize("nonfinite", ["allow", "skip"])
def test_a_discarded_window_is_saved_and_flushed(nonfinite, tmp_path):
    weight, other = keras.Variable(0.0), keras.Variable(0.0)
    first, second = (scaled_sgd(w, accumulate=4, nonfinite=nonfinite) for w in (weight, other))
    feed(first, [weight], [100, np.inf, 100])
    of.save_state(first, tmp_path / "state")
    of.load_state(second, tmp_path / "state")
    assert feed(second, [other], [100, 1, 1, 3, 3]) == [0, 0, 0, 0, -2]
    arrays = {"variable": np.zeros((), "float32")}
    on_numpy = of.build(run_of(first).recipe, arrays, engine="array")
    of.load_state(on_numpy, tmp_path / "state")
    for grad in (100, 1, 1, 3, 3):
        on_numpy.step({"variable": np.array(grad, "float32")})
    assert arrays["variable"] == -2
    of.flush(first)
    assert feed(first, [weight], [1, 1, 3, 3]) == [0, 0, 0, -2]


def test_fit_discards_the_window_of_an_overflow():
    recipe = {"optimizer": {"name": "adam", "lr": 0.1}, "accumulate": 2}
    scaled, plain = regressor(recipe), regressor(recipe)
    scaled.compile(keras.optimizers.LossScaleOptimizer(scaled.optimizer), "mse")
    labels = np.concatenate([X[:2] * np.inf, X[2:]])
    scaled.fit(X, labels, batch_size=2, shuffle=False, verbose=0)
    plain.fit(X[4:], X[4:], batch_size=2, shuffle=False, verbose=0)
    assert_same_weights(scaled, plain, atol=1e-6)


def float8_scale(name="scale"):
    variable = keras.Variable(9.0, name=name)
    variable.overwrite_with_gradient = True
    return variable


@pytest.mark.parametrize("others", [0, 16])
def test_a_float8_scale_takes_the_largest_of_its_window_as_in_keras(others):
    seen = []
    for make in (
        lambda own: of.build({"optimizer": {"name": "sgd", "lr": 1}, "accumulate": 2}, own),
        lambda own: keras.optimizers.SGD(1.0, gradient_accumulation_steps=2),
    ):
        own = [*(keras.Variable(0.0) for _ in range(others)), float8_scale()]
        seen.append(feed(make(own), own, [5, 2, 1, 3]))
    assert seen[0] == seen[1]
    assert np.reshape(seen[0], (4, -1))[:, -1].tolist() == [9, 5, 5, 3]


@pytest.mark.filterwarnings("ignore:.*update was skipped")
def test_a_float8_scale_follows_skips_freezing_and_state_files(tmp_path):
    recipe = {"optimizer": "sgd", "nonfinite": "skip", "groups": [{"match": "off", "frozen": True}]}
    own = [keras.Variable(0.0, name="w"), float8_scale(), float8_scale("off")]
    assert feed(of.build(recipe, own), own, [[np.nan, 7, 7], 4]) == [[0, 9, 9], [-4, 4, 9]]
    first, second = (of.build(recipe | {"accumulate": 3}, own) for _ in range(2))
    feed(first, own, [5])
    of.save_state(first, tmp_path / "state")
    of.load_state(second, tmp_path / "state")
    assert feed(second, own, [1]) == [-4, 4, 9]
    of.flush(second)
    assert [v.numpy() for v in own] == [-7, 5, 9]


def test_a_constraint_spares_a_frozen_variable():
    own = {name: keras.Variable(-1.0) for name in "ab"}
    for variable in own.values():
        variable.constraint = keras.constraints.NonNeg()
    optimizer = of.build({"optimizer": "sgd", "groups": [{"match": "b", "frozen": True}]}, own)
    assert feed(optimizer, list(own.values()), [1]) == [0, -1]


def test_small_numbers_survive_float16():
    keras.config.set_floatx("float16")
    try:
        weight = keras.Variable(0.0)
        optimizer = of.build("adam", [weight], lr=1e-8)
    finally:
        keras.config.set_floatx("float32")
    assert of.current_lr(optimizer) == 1e-8
    optimizer.learning_rate, optimizer.loss_scale_factor = 1.0, 2.0**15
    optimizer.apply([keras.ops.convert_to_tensor(2.0**15 * 1e-8, "float16")])
    assert weight.numpy() == pytest.approx(-0.5, abs=1e-3)


def test_a_new_number_reaches_a_compiled_step_in_the_middle_of_an_epoch(tmp_path):
    recipe = {"optimizer": {"name": "adamw", "lr": 0.1}}
    regressor(recipe).save(tmp_path / "model.keras")
    model, stepwise = keras.models.load_model(tmp_path / "model.keras"), regressor(recipe)
    optimizer = model.optimizer

    def steer(optimizer):
        optimizer.betas, optimizer.weight_decay, optimizer.learning_rate = (0.5, 0.6), 0.5, 0.2

    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: steer(optimizer)
    )
    fit(model, callbacks=[callback])
    stepwise.train_on_batch(X[:4], X[:4])
    steer(stepwise.optimizer)
    stepwise.compile(stepwise.optimizer, "mse")
    stepwise.train_on_batch(X[4:], X[4:])
    assert_same_weights(model, stepwise, atol=1e-6)


def test_a_new_number_reaches_a_step_that_the_user_compiled_or_is_refused():
    weight = keras.Variable(1.0)
    optimizer = of.build("sgd", [weight], lr=0.5)
    feed(optimizer, [weight], [1])
    if PLATFORM == "tensorflow":
        with pytest.raises(of.OptFactoryError, match="weight_decay: Your own tf.function"):
            optimizer.weight_decay = 1.0
        assert optimizer.weight_decay == 0
    else:
        optimizer.weight_decay = 1.0
        assert feed(optimizer, [weight], [1]) == -0.25


def test_iterations_can_be_set_before_the_first_step():
    weight = keras.Variable(0.0)
    recipe = {"optimizer": "sgd", "schedule": {"name": "linear", "total_steps": 4}}
    optimizer = of.build(recipe, [weight])
    optimizer.iterations.assign(3)
    assert feed(optimizer, [weight], [1]) == -0.25


WINDOWED = {"optimizer": {"name": "adam", "lr": 0.1}, "accumulate": 2}


def three_layers(recipe=WINDOWED, frozen=(), scaler=False):
    layers = [keras.layers.Dense(3, kernel_initializer="ones", name=f"l{i}") for i in range(3)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    optimizer = of.build(recipe, model)
    freeze(model, frozen)
    wrap = keras.optimizers.LossScaleOptimizer if scaler else lambda inner: inner
    model.compile(wrap(optimizer), "mse")
    return model


def freeze(model, frozen):
    for index, layer in enumerate(model.layers):
        layer.trainable = index not in frozen


def push(model, *values):
    for value in values:
        apply(model.optimizer, model.trainable_variables, value)


def reloaded(model, path, fresh):
    """Save and load, with no warning. A weights file goes into `fresh`."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        if path.suffix == ".keras":
            model.save(path)
            return keras.models.load_model(path)
        model.save_weights(path)
        fresh.load_weights(path)
        return fresh


FILES = pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])


@FILES
def test_a_run_resumes_with_a_layer_frozen_since_it_began(name, tmp_path):
    groups = [{"match": "l2.*", "weight_decay": 0.1}, {"layer_decay": 0.5, "layers": "l#"}]
    model = three_layers(WINDOWED | {"groups": groups})
    push(model, 1, 2)
    freeze(model, [2])
    push(model, 3)
    loaded = model
    for _ in range(2):
        loaded = reloaded(loaded, tmp_path / name, three_layers(WINDOWED | {"groups": groups}, [2]))
    assert "l2.bias" not in of.engine_report(loaded.optimizer)
    for each in (model, loaded):
        push(each, -4, -5, -6)
    assert_same_weights(model, loaded)
    fit(loaded)
    assert loaded.optimizer.iterations.numpy() == 4


@FILES
def test_a_run_resumes_under_a_loss_scaler_with_its_changed_numbers(name, tmp_path):
    model = three_layers(scaler=True)
    model.optimizer.inner_optimizer.beta_1 = 0.5
    push(model, 1, 2, np.inf)
    loaded = reloaded(model, tmp_path / name, three_layers(scaler=True))
    assert loaded.optimizer.dynamic_scale.numpy() == 2**14
    for each in (model, loaded):
        push(each, 100, -5, -6)
    assert_same_weights(model, loaded)


@pytest.mark.parametrize("scaler", [False, True])
def test_an_initial_checkpoint_resets_a_used_optimizer(scaler, tmp_path):
    used, fresh = three_layers(scaler=scaler), three_layers(scaler=scaler)
    push(used, 100, 100, np.inf)
    used.optimizer.learning_rate = 5.0
    reloaded(fresh, tmp_path / "model.weights.h5", used)
    for each in (used, fresh):
        push(each, -1, -1)
    for ours, theirs in zip(used.optimizer.variables, fresh.optimizer.variables, strict=True):
        assert ours.name == "iteration" or np.array_equal(ours.numpy(), theirs.numpy())
    assert_same_weights(used, fresh)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"frozen": [1]}, "other trainable variables"),
        ({"frozen": [0], "recipe": WINDOWED | {"optimizer": "adamax"}}, "optimizer.* is .*adamax"),
        ({"frozen": [0], "scaler": True}, "LossScaleOptimizer"),
    ],
)
def test_another_runs_weights_load_without_its_state(other, cause, tmp_path):
    model, tuned = three_layers(frozen=[0]), three_layers(**other)
    push(model, 1, 2)
    model.save_weights(tmp_path / "model.weights.h5")
    with pytest.warns(of.OptFactoryWarning, match=f"Skipping variable loading.*{cause}"):
        tuned.load_weights(tmp_path / "model.weights.h5")
    assert tuned.optimizer.iterations.numpy() == 0
    assert_same_weights(model, tuned)


def test_a_new_recipe_applies_to_state_that_fits_it(tmp_path):
    model = three_layers()
    lower = three_layers(WINDOWED | {"optimizer": {"name": "adam", "lr": 0.01}})
    push(model, 1, 2)
    model.save_weights(tmp_path / "model.weights.h5")
    with pytest.warns(of.OptFactoryWarning, match="another recipe.*0.1.*0.01"):
        lower.load_weights(tmp_path / "model.weights.h5")
    assert (lower.optimizer.iterations.numpy(), of.current_lr(lower.optimizer)) == (1, 0.01)
    with pytest.raises(of.OptFactoryError, match="do not fit"):
        lower.optimizer.set_weights(model.optimizer.variables[:-1])


def test_backup_and_restore_resumes(tmp_path):
    recipe = WINDOWED | {"accumulate": 3}
    whole, broken, resumed = regressor(recipe), regressor(recipe), regressor(recipe)
    for model, epochs in [(broken, 2), (resumed, 3)]:
        backup = keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
        fit(model, epochs=epochs, callbacks=[backup])
    fit(whole, epochs=3)
    assert_same_weights(whole, resumed)


def test_fit_gives_no_layer_the_state_of_one_that_was_frozen_in_its_place():
    model = three_layers(frozen=[0])
    push(model, 1)
    freeze(model, [1])
    model.compile(model.optimizer, "mse")
    with pytest.raises((of.OptFactoryError, ValueError), match="was unfrozen|Unknown variable"):
        fit(model)


def test_each_layer_of_a_stack_has_its_own_rate():
    own = {"blocks.w": keras.Variable(np.zeros((3, 2), "float32"))}
    groups = [{"match": "blocks.*", "stack": "layers"}, {"layer_decay": 0.5}]
    optimizer = of.build({"optimizer": {"name": "sgd", "lr": 1}, "groups": groups}, own)
    apply(optimizer, list(own.values()), 1)
    assert own["blocks.w"].numpy()[:, 0].tolist() == [-0.25, -0.5, -1]


def former_warnings(call, *arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(*arguments)
    return sum("began with optfactory 0.1.0" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("name", "suffixes"),
    [
        ("keras-layer-decay", (".keras", ".weights.h5")),
        ("keras-muon-head", (".weights.h5", ".keras")),
    ],
)
def test_a_run_of_the_first_release_keeps_its_reading_when_saved_again(name, suffixes, tmp_path):
    first, second, new = (runs.RUNS[name][0]() for _ in range(3))
    new.save(tmp_path / "initial.weights.h5")
    new.train([0])
    new.save(tmp_path / "new.weights.h5")
    assert former_warnings(first.load, runs.FOLDER / name / f"saved{suffixes[0]}") == 1
    first.save(tmp_path / "again.safetensors")
    assert former_warnings(second.load, tmp_path / "again.safetensors") == 1
    of.load_state(second.opt, tmp_path / "again.safetensors", new_recipe=True)
    assert not run_of(second.opt).snapshot(None).former
    first.save(tmp_path / f"again{suffixes[1]}")
    assert former_warnings(second.load, tmp_path / f"again{suffixes[1]}") == 1
    assert run_of(second.opt).snapshot(None).former
    second.train(range(runs.SAVED, runs.ENDED))
    for key, (_, ended) in np.load(runs.FOLDER / name / "weights.npz").items():
        np.testing.assert_allclose(second.arrays()[key], ended, atol=1e-4)
    for run, start in [(first, "initial"), (second, "new")]:
        assert not former_warnings(run.load, tmp_path / f"{start}.weights.h5")
        run.train(range(int(run.opt.iterations.numpy()), 2))
    new.train([1])
    assert_same_weights(first.model, new.model)
    assert_same_weights(second.model, new.model)


def test_regrouping_is_undone_by_the_opposite_call():
    run, untouched = (runs.Keras(runs.DECAYED) for _ in range(2))
    untouched.assign(run.arrays())
    run.train([0])
    for former in (True, False):
        run_of(run.opt).regroup(former, None)
        assert run_of(run.opt).snapshot(None).former == former
    run.train([1])
    untouched.train([0, 1])
    assert_same_weights(run.model, untouched.model)


if PLATFORM == "jax":

    def test_all_of_this_on_pytorch():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        command.append(__file__.replace("test_keras.py", "test_keras_arguments.py"))
        subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "torch"}, check=True)
