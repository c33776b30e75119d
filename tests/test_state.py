"""`save_state` and `load_state`: a resumed run is the unbroken one."""

import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import state_models
import torch
from state_models import MODELS, RECIPE, SHAPES, STEPS, Chainer, Jax, Keras, NumPy, PyTorch, draw

import optfactory as of
from optfactory.errors import StateError

import optfactory.backends.chainer  # isort: skip
import chainer  # isort: skip


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def assert_same(found, expected, tolerance=0.0):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, tolerance, err_msg=name)


def renaming(source, target):
    return {source.native(name): target.native(name) for name in SHAPES}


@pytest.mark.parametrize("backend", MODELS)
def test_a_new_process_resumes_bit_for_bit_from_any_step(backend, tmp_path):
    model = MODELS[backend](RECIPE, draw(0))
    stops = [5] if backend in ("jax", "keras") else [0, 1, 4, 7]  # Those compile for each.
    for step in range(STEPS):
        if step in stops:
            model.save(tmp_path / f"{step}.safetensors")
            np.savez(tmp_path / f"{step}.npz", **model.weights())
        model.train([step])
    subprocess.run([sys.executable, state_models.__file__, backend, tmp_path], check=True)
    for step in stops:
        assert_same(dict(np.load(tmp_path / f"{step}.end.npz")), model.weights())


@pytest.mark.filterwarnings("error::optfactory.OptFactoryWarning")
@pytest.mark.parametrize("name", ["nadam", "adafactor", "muon"])
def test_a_run_passes_through_every_backend(name, path):
    recipe = RECIPE | {"optimizer": {"name": name, "lr": 0.05, "weight_decay": 0.1}}
    model = PyTorch(recipe, draw(0)).train(range(3))
    stages = [(Jax, [3, 4]), (Chainer, [5]), (NumPy, [6]), (Keras, [7, 8]), (PyTorch, [9])]
    for kind, steps in stages:
        model.save(path)
        following = kind(recipe, model.weights())
        model = following.load(path, rename=renaming(model, following)).train(steps)
    assert_same(model.weights(), PyTorch(recipe, draw(0)).train(range(10)).weights(), 2e-6)


@pytest.mark.parametrize("name", of.list_optimizers())
def test_every_rule_rewinds(name, path):
    recipe = {
        "optimizer": {"name": name, "lr": 0.01} | ({"momentum": 0.9} if name == "sgd" else {})
    }
    model = NumPy(recipe, draw(0)).train(range(3))
    model.save(path)
    middle, end = model.weights(), model.train(range(3, 6)).weights()
    for key, array in middle.items():
        model.params[key][...] = array
    assert_same(model.load(path).train(range(3, 6)).weights(), end)


@pytest.mark.parametrize("backend", MODELS)
def test_a_plateau_schedule_keeps_its_memory(backend, path):
    schedule = {"name": "plateau", "patience": 1, "factor": 0.5}
    recipe = {"optimizer": {"name": "sgd", "lr": 1.0}, "schedule": schedule}
    source = NumPy(recipe, draw(0))
    for metric in [1.0, 2.0, 2.0, 2.0]:
        of.report_metric(source.opt, metric)
    source.save(path)
    model = MODELS[backend](recipe, draw(0))
    model.load(path, rename=model.native)
    assert of.current_lr(model.opt, state=model.state) == 0.5
    state = of.report_metric(model.opt, 2.0, state=model.state)
    assert of.current_lr(model.opt, state=state) == 0.25


@pytest.mark.parametrize("backend", MODELS)
def test_a_rate_changed_by_hand_is_kept(backend, path):
    recipe = {"optimizer": {"name": "adam", "lr": 0.1}, "groups": RECIPE["groups"]}
    source = NumPy(recipe, draw(0))
    source.opt.lr = 0.07
    source.save(path)
    model = MODELS[backend](recipe, draw(0))
    model.load(path, rename=model.native).train([0])
    assert_same(model.weights(), source.train([0]).weights(), 1e-6)


def test_one_chainer_parameter_keeps_its_own_rate(path):
    source = Chainer("adam", draw(0))
    source.link.a.W.update_rule.hyperparam.alpha = 0.5
    source.save(path)
    model = Chainer("adam", draw(0)).load(path)
    assert model.opt.alpha == 1e-3
    assert_same(model.train([0]).weights(), source.train([0]).weights())
    with pytest.raises(of.OptFactoryError, match="'a.weight' was saved with lr=0.5"):
        NumPy("adam", draw(0)).load(path, rename=renaming(source, NumPy("adam", draw(0))))


def test_reordered_layers_are_matched_by_name(path):
    source = PyTorch(RECIPE, draw(0)).train(range(3))
    source.save(path)
    model = PyTorch(RECIPE, source.weights(), lambda m: list(m.named_parameters())[::-1])
    assert_same(model.load(path).train([3]).weights(), source.train([3]).weights())


@pytest.mark.parametrize("named", [(False, False), (True, False), (False, True)])
def test_nameless_parameters_go_by_position(named, path):
    first, second = ((lambda m: m) if has else torch.nn.Module.parameters for has in named)
    source = PyTorch(RECIPE, draw(0), first).train(range(3))
    source.save(path)
    model = PyTorch(RECIPE, source.weights(), second).load(path)
    assert_same(model.train([3]).weights(), source.train([3]).weights())


def test_tied_weights_have_one_state_under_either_name(path):
    tied = np.ones(3, "float32")
    source = of.build("adam", {"embed": tied, "head": tied}, backend="numpy")
    source.step({"embed": np.full(3, 2.0, "float32")})
    of.save_state(source, path)
    opt = of.build("adam", {"head": tied, "embed": tied}, backend="numpy")
    of.load_state(opt, path)
    np.testing.assert_allclose(opt.state["head"]["exp_avg"], 0.2, rtol=1e-6)
    untied = of.build("adam", {"embed": tied, "head": tied.copy()}, backend="numpy")
    with pytest.raises(StateError, match="one tied parameter"):
        of.load_state(untied, path)


@pytest.mark.parametrize("backend", MODELS)
def test_a_parameter_without_state_starts_afresh(backend, path):
    recipe = {"optimizer": {"name": "adagrad", "lr": 0.1, "initial_accumulator_value": 3.0}}

    def partly_frozen(module):
        module.a.weight.requires_grad_(False)
        return module

    source = PyTorch(recipe, draw(0), partly_frozen)
    source.save(path)
    model = MODELS[backend](recipe, draw(0)).train([5])
    start = model.weights()
    model.load(path, rename=model.native).train([0])
    assert_same(model.weights(), NumPy(recipe, start).train([0]).weights(), 1e-6)


@pytest.mark.parametrize("saved_after", [0, 2])
@pytest.mark.parametrize("weights_first", [True, False])
def test_lazy_chainer_links(saved_after, weights_first, path, tmp_path):
    def make():
        link = chainer.links.Linear(None, 2, initialW=0.5)
        return link, of.build({"optimizer": "adam", "groups": RECIPE["groups"]}, link)

    def train(link, opt, count):
        for _ in range(count):
            opt.update(lambda: chainer.functions.sum(link(np.float32([[1, 2, 3]])) ** 2))

    link, opt = make()
    train(link, opt, saved_after)
    of.save_state(opt, path)
    chainer.serializers.save_npz(tmp_path / "link.npz", link)
    other, resumed = make()
    loads = [lambda: of.load_state(resumed, path)]
    if saved_after:
        loads.append(lambda: chainer.serializers.load_npz(tmp_path / "link.npz", other))
    for load in loads[::-1] if weights_first else loads:
        load()
    train(link, opt, 2)
    train(other, resumed, 2)
    np.testing.assert_array_equal(other.W.array, link.W.array)
    assert resumed.t == opt.t


def test_a_lazy_torch_module_takes_state_before_it_has_a_shape(path):
    def train(module, opt):
        module(torch.tensor([[1.0, 2.0, 3.0]])).square().sum().backward()
        opt.step()
        opt.zero_grad()

    module, other = torch.nn.Linear(3, 2), torch.nn.LazyLinear(2)
    opt, resumed = of.build("adam", module), of.build("adam", other)
    train(module, opt)
    of.save_state(opt, path)
    of.load_state(resumed, path)
    other.load_state_dict(module.state_dict())
    train(module, opt)
    train(other, resumed)
    assert torch.equal(other.weight, module.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_any_layout_shape_and_dtype(dtype, path):
    def make():
        torch.manual_seed(0)
        conv = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
        values = [conv, torch.randn(3, 5).T, torch.randn(()), torch.randn(0, 3)]
        params = [torch.nn.Parameter(x.to(dtype)) for x in values]
        for param in params:
            param.grad = torch.randn_like(param)
        return params, of.build("adamw", params, lr=0.01)

    (params, opt), (others, resumed) = make(), make()
    opt.step()
    of.save_state(opt, path)
    of.load_state(resumed, path)
    for param, other in zip(params, others, strict=True):
        torch.testing.assert_close(resumed.state[other], opt.state[param], rtol=0, atol=0)
        other.data.copy_(param)
    opt.step()
    resumed.step()
    assert all(map(torch.equal, params, others))


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_compact_state_resumes_bit_for_bit_and_can_be_widened(state_dtype, path):
    recipe = RECIPE | {"state_dtype": state_dtype}
    source = PyTorch(recipe, draw(0)).train(range(5))
    source.save(path)
    model = PyTorch(recipe, source.weights()).load(path)
    wide = NumPy(RECIPE, source.weights()).load(path, new_recipe=True).train([5])
    # An update uses its new moments before they are rounded.
    assert_same(wide.weights(), source.train([5]).weights(), 1e-6)
    assert_same(model.train(range(5, 10)).weights(), source.train(range(6, 10)).weights())


def test_a_new_recipe_keeps_the_state_and_brings_its_own_values(path):
    NumPy(RECIPE, draw(0)).train(range(4)).save(path)
    longer = RECIPE | {"schedule": {"name": "linear", "total_steps": 10}, "accumulate": 1}
    model = NumPy(longer, draw(0)).load(path, new_recipe=True)
    assert model.opt.lr == pytest.approx(0.05 * 0.8)
    assert model.opt.state["a.bias"]["step"] == 2
    with pytest.raises(StateError, match="optimizer.name is 'nadam' in the file and 'adam' here"):
        NumPy("adam", draw(0)).load(path, new_recipe=True)


def zeros(shapes):
    return [torch.zeros(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("shapes", "rivals"),
    [
        ({"l1.W": 2, "l10.W": 2, "l2.W": 2}, "'l1.W' from 'l10.W'"),
        ({"1.W": 2, "10.W": 2, "2.W": 2}, "'1.W' from '10.W'"),
        ({"decoder.W": (2, 2), "encoder.W": (2, 2)}, "'decoder.W' from 'encoder.W'"),
        ({"z": 3, "norm.beta": 2, "norm.gamma": 2}, "'norm.beta' from 'norm.gamma'"),
        ({"a.W": (2, 3), "a.b": 2, "b.W": (2, 2), "b.b": 2}, None),
        ({"0.W": (2, 2), "0.b": 2, "1.W": (2, 2), "1.b": 2}, None),
        ({"encoder.W": (2, 2), "decoder.W": (2, 2)}, None),
    ],
)
@pytest.mark.parametrize("named_first", [True, False])
def test_positions_count_only_where_no_other_order_fits(shapes, rivals, named_first, path):
    named = of.build("adam", {name: np.zeros(shape, "f4") for name, shape in shapes.items()})
    source, target = [named, of.build("adam", zeros(shapes.values()))][:: 1 if named_first else -1]
    of.save_state(source, path)
    with pytest.raises(StateError, match=rivals) if rivals else nullcontext():
        of.load_state(target, path)
    rename = {name: str(position) for position, name in enumerate(shapes)}
    of.load_state(target, path, rename=rename if named_first else {v: k for k, v in rename.items()})


def test_sorted_names_are_in_the_models_order_only_on_pytorch(path):
    nameless = of.build("adam", zeros([(2, 2)] * 2))
    links = {name: chainer.links.Linear(2, 2, nobias=True) for name in ("enc", "dec")}
    of.save_state(of.build("adam", chainer.Chain(**links)), path)
    with pytest.raises(StateError, match="'dec.W' from 'enc.W'"):
        of.load_state(nameless, path)
    tx = of.build("adam", tree := {name: np.zeros((2, 2), "f4") for name in links}, backend="jax")
    of.save_state(tx, path, state=tx.init(tree))
    with pytest.raises(StateError, match="'dec' from 'enc'"):
        of.load_state(nameless, path)
    of.save_state(of.build("adam", zip("ab", zeros([(2, 2)] * 2), strict=True)), path)
    of.load_state(nameless, path)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_a_loss_scalers_overflow_does_not_reach_another_backend(backend, path):
    recipe = {"optimizer": "adam", "accumulate": 2}
    source = PyTorch(recipe, draw(0))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(sum(param.sum() for param in source.module.parameters()) * torch.inf).backward()
    scaler.step(source.opt)
    source.save(path)
    model = MODELS[backend](recipe, draw(0))
    assert_same(model.load(path, rename=model.native).train([0]).weights(), draw(0))
    assert all(np.isfinite(x).all() for x in model.train([1, 2]).weights().values())
