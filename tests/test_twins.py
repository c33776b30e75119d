"""Twins compute one function in every framework. PyTorch's own layers are the reference."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optfactory as of
from optfactory.testing import MODELS, Architecture, compare_twins, make_twin

os.environ.setdefault("KERAS_BACKEND", "jax")

RECIPE = {"optimizer": {"name": "adamw", "lr": 0.01, "eps": 1e-3}, "clip": 1.0}
SIX_DECIMALS = 1e-6


def assert_same(actual, expected, atol):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].shape == expected[name].shape, name
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=atol, err_msg=name)


def assert_twins(backend, architecture, dtype, atol, **batch):
    first, second = (make_twin(name, architecture, dtype=dtype) for name in ("pytorch", backend))
    inputs, labels = architecture.draw_batch(**batch)
    assert_same(second.forward(inputs), first.forward(inputs), atol)
    start = first.weights()
    for twin in (first, second):
        twin.build(RECIPE, engine="array")
        twin.step(twin.gradients(inputs, labels)[1])
    assert_same(second.weights(), first.weights(), atol)
    assert abs(first.weights()["head.weight"] - start["head.weight"]).max() > 100 * atol


@st.composite
def recurrent(draw, model):
    stack = not model.endswith("_cell")
    return Architecture(
        model,
        inputs=draw(st.integers(1, 6)),
        hidden=draw(st.integers(1, 6)),
        layers=draw(st.integers(1, 4)) if stack else 1,
        bias=draw(st.booleans()),
        bidirectional=stack and draw(st.booleans()),
        batch_first=draw(st.booleans()),
    )


@pytest.mark.parametrize("model", ["gru", "lstm", "gru_cell", "lstm_cell"])
@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(data=st.data(), size=st.integers(1, 5), length=st.integers(1, 6))
def test_recurrent_twins_in_chainer(model, data, size, length):
    dtype, atol = data.draw(st.sampled_from([("float32", SIX_DECIMALS), ("float64", 1e-12)]))
    assert_twins("chainer", data.draw(recurrent(model)), dtype, atol, size=size, length=length)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("model", ["linear", "mlp", "conv"])
@pytest.mark.parametrize("backend", ["numpy", "chainer"])
def test_feed_forward_twins(backend, model, bias):
    assert_twins(backend, Architecture.sample(model, bias=bias), "float64", 1e-12)


@pytest.mark.parametrize("backend", ["jax", "keras"])
@pytest.mark.parametrize(
    "architecture",
    [
        Architecture("conv", layers=2),
        Architecture("gru", bidirectional=True, batch_first=False),
        Architecture("lstm_cell", bias=False),
    ],
    ids=lambda architecture: architecture.model,
)
def test_traced_twins(backend, architecture):
    dtype, atol = ("float64", 1e-10) if backend == "jax" else ("float32", SIX_DECIMALS)
    assert_twins(backend, architecture, dtype, atol)


def test_keras_lstm_sums_the_two_biases():
    architecture = Architecture("lstm", bidirectional=True)
    keras, reference = (make_twin(name, architecture) for name in ("keras", "pytorch"))
    inputs, _ = architecture.draw_batch()
    expected = reference.forward(inputs)
    assert_same(keras.forward(inputs), expected, SIX_DECIMALS)
    assert not keras.weights()["rnn.bias_hh_l0"].any()
    reference.load(keras.weights())
    assert_same(reference.forward(inputs), expected, SIX_DECIMALS)
    assert "one bias" in keras.obstacle(of.load_recipe(RECIPE))


@pytest.mark.parametrize("model", MODELS)
def test_weights_convert_either_way_exactly(model):
    source, twin = make_twin("pytorch", model, seed=1), make_twin("chainer", model, seed=2)
    twin.load(source.weights())
    assert_same(twin.weights(), source.weights(), 0)


def test_a_users_pytorch_lstm_moves_to_chainer():
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(5, 8, 2, bidirectional=True)
    twin = make_twin(
        "chainer", Architecture("lstm", layers=2, bidirectional=True, batch_first=False)
    )
    twin.load(twin.weights() | {f"rnn.{k}": v.numpy() for k, v in lstm.state_dict().items()})
    inputs = torch.randn(4, 3, 5)
    outputs, (h, c) = lstm(inputs)
    results = twin.forward(inputs.numpy())
    for name, expected in {"outputs": outputs, "h": h, "c": c}.items():
        np.testing.assert_allclose(results[name], expected.detach(), atol=SIX_DECIMALS)


@pytest.mark.parametrize("backend", ["pytorch", "chainer"])
def test_making_a_twin_leaves_random_streams_alone(backend):
    def draws(between):
        torch.manual_seed(0), np.random.seed(0)
        between()
        return torch.rand(1).item(), np.random.rand()

    assert draws(lambda: make_twin(backend)) == draws(lambda: None)


def test_wrong_weights_are_refused_whole():
    twin = make_twin("numpy")
    before = twin.weights()
    with pytest.raises(
        of.OptFactoryError, match=r"'head.weight', expected \(3, 8\) but got \(8, 3"
    ):
        twin.load({name: 2 * w for name, w in before.items()} | {"head.weight": np.ones((8, 3))})
    assert_same(twin.weights(), before, 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Architecture("lsmt"), "Did you mean 'lstm'"),
        (lambda: Architecture("gru_cell", layers=2), "one layer"),
        (lambda: Architecture("mlp", bidirectional=True), "Only gru and lstm"),
        (lambda: Architecture(hidden=0), "hidden: Expected a whole number"),
        (lambda: make_twin("numpy", "gru"), "numpy has no gru twin"),
        (lambda: make_twin("numpy", dtype="int8"), "dtype: Unknown"),
        (lambda: make_twin("numpy").step({}), "no optimizer yet"),
    ],
)
def test_bad_requests(make, message):
    with pytest.raises(of.OptFactoryError, match=message):
        make()


def test_keras_gru_biases_are_vectors_to_a_selector():
    recipe = {"optimizer": {"name": "sgd", "lr": 0.1}, "groups": [{"max_ndim": 1, "lr": 0}]}
    backends = ["pytorch", "keras"]
    assert compare_twins(of.load_recipe(recipe), "gru_cell", backends=backends, steps=1).agree
