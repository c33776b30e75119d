"""Loading part of a state: skipped, frozen and recurrent parameters."""

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from state_models import MODELS, SHAPES, NumPy, PyTorch, draw
from test_state import assert_same, zeros
from torch import nn

import optfactory as of
from optfactory.errors import ArgumentError, StateError

import optfactory.backends.chainer  # isort: skip
import chainer  # isort: skip

ADAM = {"optimizer": {"name": "adam", "lr": 0.1}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def freezing(glob):
    return ADAM | {"groups": [{"match": glob, "frozen": True}]}


def assert_only_b_goes_on(model, a_is_frozen=False):
    """`model` holds the state of steps 0 to 2. torch.optim's Adam says what step 3 does."""
    before = model.weights()
    after = model.train([3]).weights()
    for name, param in zip(SHAPES, zeros(SHAPES.values()), strict=True):
        native = torch.optim.Adam([param], lr=0.1)
        for step in range(4) if name[0] == "b" else [3]:
            param.data.zero_()
            param.grad = torch.tensor(draw(100 + step)[name])
            native.step()
        expected = 0 if a_is_frozen and name[0] == "a" else param.detach()
        np.testing.assert_allclose(after[name] - before[name], expected, 0, 5e-6, err_msg=name)


@pytest.mark.parametrize("backend", MODELS)
def test_skipped_parameters_start_afresh(backend, path):
    NumPy(ADAM, draw(0)).train(range(3)).save(path)
    model = MODELS[backend](ADAM, draw(0)).train([9])
    assert_only_b_goes_on(model.load(path, rename=model.native, skip="a.*"))


@pytest.mark.parametrize("skip", [["x.*"], ["a.weight", "a.b*"], ["x.weight", "a.bias"]])
def test_either_name_skips_a_pair(skip, path):
    named = lambda m: [(k.replace("a.", "x."), p) for k, p in m.named_parameters()]  # noqa: E731
    PyTorch(ADAM, draw(0), named).train(range(3)).save(path)
    model = NumPy(ADAM, draw(0)).load(path, rename=lambda k: k.replace("x.", "a."), skip=skip)
    assert_only_b_goes_on(model)


@pytest.mark.parametrize(
    ("recipe", "arguments"),
    [
        (ADAM, {"skip": "a.*"}),
        (ADAM, {"skip": "[01]"}),
        (ADAM, {"skip": ["a.*", "[01]"]}),
        (freezing("a.*"), {"new_recipe": True}),
    ],
)
def test_a_partial_load_by_position(recipe, arguments, path):
    PyTorch(recipe, draw(0)).train(range(3)).save(path)
    assert_only_b_goes_on(PyTorch(ADAM, draw(0), nn.Module.parameters).load(path, **arguments))


@pytest.mark.parametrize(
    ("skip", "message"),
    [("c.*", r"skip: 'c\.\*' matches no parameter"), (["a.*", "a"], "'a' matches no"), (3, "skip")],
)
def test_a_wrong_skip_is_reported(skip, message, path):
    NumPy(ADAM, draw(0)).save(path)
    with pytest.raises(ArgumentError, match=message):
        NumPy(ADAM, draw(0)).load(path, skip=skip)


@pytest.mark.parametrize("backend", MODELS)
def test_a_new_recipe_may_unfreeze_and_freeze(backend, path):
    make = MODELS[backend]
    make(freezing("a.*"), draw(0)).train(range(3)).save(path)
    assert_only_b_goes_on(make(ADAM, draw(0)).load(path, new_recipe=True))
    NumPy(ADAM, draw(0)).train(range(3)).save(path)
    model = make(freezing("a.*"), draw(0))
    assert_only_b_goes_on(model.load(path, rename=model.native, new_recipe=True), a_is_frozen=True)


@pytest.mark.parametrize("recipes", [(freezing("a.*"), ADAM), (ADAM, freezing("a.*"))])
def test_freezing_does_not_hide_another_model(recipes, path):
    NumPy(recipes[0], draw(0)).save(path)
    other = np.zeros(9, "float32")
    with pytest.raises(StateError, match="no state for 'c'.*skip="):
        NumPy(recipes[1], draw(0) | {"c": other}).load(path, new_recipe=True)
    with pytest.raises(StateError, match="'a.bias' has shape.*skip="):
        NumPy(recipes[1], draw(0) | {"a.bias": other}).load(path, new_recipe=True)


def test_a_renaming_function_need_not_know_what_stays_behind(path):
    NumPy(freezing("a.bias"), draw(0)).train(range(3)).save(path)
    names = {name: name for name in ("b.weight", "b.bias")}
    for rename in (names.get, names.__getitem__):
        model = NumPy(ADAM, draw(0)).load(path, rename=rename, skip="a.weight", new_recipe=True)
        assert_only_b_goes_on(model)


def test_a_skipped_parameter_joins_an_open_window(path):
    recipe = {"optimizer": {"name": "sgd", "lr": 1.0}, "accumulate": 2}
    NumPy(recipe, draw(0)).train([0]).save(path)
    expected = {
        k: x - (draw(101)[k] + draw(100)[k] * (k[0] == "b")) / 2 for k, x in draw(0).items()
    }
    for backend in ("pytorch", "jax"):
        model = MODELS[backend](recipe, draw(0))
        model.load(path, rename=model.native, skip="a.*")
        assert_same(model.train([1]).weights(), expected, 1e-6)


def test_an_lstm_cells_state_does_not_cross_though_its_shapes_agree(path):
    names = {"upward.W": "weight_ih", "upward.b": "bias_ih", "lateral.W": "weight_hh"}
    link, cell = of.build("adam", chainer.links.LSTM(3, 4)), nn.LSTMCell(3, 4)
    del cell.bias_hh
    for target in (cell, list(cell.named_parameters())):
        of.save_state(link, path)
        with pytest.raises(StateError, match="'lateral.W'.*gates.*skip="):
            of.load_state(opt := of.build("adam", target), path, rename=names)
        of.save_state(opt, path)
        with pytest.raises(StateError, match="'weight_hh'.*gates"):
            of.load_state(link, path, rename={new: old for old, new in names.items()})
        of.load_state(of.build("adam", cell.parameters()), path)


def test_a_grus_state_does_not_cross_to_nameless_parameters(path):
    import keras

    model = keras.Sequential([keras.Input((3, 4)), keras.layers.GRU(5, use_bias=False)])
    opt = of.build("adam", nn.GRU(4, 5, bias=False).parameters())
    for target in (model, model.trainable_variables):
        of.save_state(source := of.build("adam", target), path)
        of.load_state(source, path)
        with pytest.raises(StateError, match="gates"):
            of.load_state(opt, path)
        of.load_state(opt, path, skip="gru.*")


def test_a_dense_layer_named_like_a_gate_moves(path):
    params = {"block": {"in": {"kernel": np.zeros((3, 2), "float32")}}}
    tx = of.build("adam", params, backend="jax")
    of.save_state(tx, path, state=tx.update(params, tx.init(params), params)[1])
    opt = of.build("adam", layer := nn.Linear(3, 2, bias=False))
    of.load_state(opt, path, rename={"block.in.kernel": "weight"})
    assert opt.state[layer.weight]["step"] == 1


def stepped(named):
    opt = of.build(ADAM, named)
    for index, param in enumerate(opt.param_groups[0]["params"]):
        param.grad = torch.full_like(param, index + 1)
    opt.step()
    return opt


def test_a_recurrent_layer_moves_to_a_copy_with_its_own_names(path):
    layer = nn.GRU(3, 4)
    of.save_state(saved := stepped(layer), path)
    opt = of.build(ADAM, {name: p.detach().numpy() for name, p in layer.named_parameters()})
    of.load_state(opt, path)
    for name, param in layer.named_parameters():
        np.testing.assert_array_equal(opt.state[name]["exp_avg"], saved.state[param]["exp_avg"])


def test_plain_layers_may_have_the_names_of_gates():
    from optfactory.backends.jax.parameters import describe

    def kinds(*names):
        return {i.kind for i in describe({"net": {n: {"kernel": np.ones((2, 2))} for n in names}})}

    assert kinds("ih", "ho", "in") == {"linear"}
    assert kinds("ir", "in", "hr", "hn") == kinds("ii", "hg", "ho") == {"recurrent"}


def test_a_pytorch_file_without_the_ordered_key_loads_by_position(path):
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("fc1", "fc2")})
    of.save_state(stepped(model), path)
    with safe_open(path, "numpy") as file:
        metadata = {k: v for k, v in file.metadata().items() if k != "ordered"}
    save_file(load_file(path), path, metadata)
    of.load_state(opt := of.build(ADAM, model.parameters()), path)
    assert opt.state[model.fc2.weight]["exp_avg"][0, 0] == pytest.approx(0.2)


def test_like_keras_layers_load_by_position(path):
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(2)])
    saved = of.build(ADAM, model)
    weights = model.trainable_variables
    saved.apply([keras.ops.full(w.shape, i + 1.0) for i, w in enumerate(weights)], weights)
    of.save_state(saved, path)
    params = list(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).parameters())
    of.load_state(opt := of.build(ADAM, params), path)
    averages = [opt.state[param]["exp_avg"].mean() for param in params]
    assert averages == pytest.approx([0.1, 0.2, 0.3, 0.4])
