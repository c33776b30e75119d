import copy
import gc
import io
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import optfactory as of


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 2)).double()


def train(net, opt, steps=5, after=lambda: None):
    for seed in range(steps):
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        opt.zero_grad()
        net(x).square().sum().backward()
        opt.step()
        after()


def assert_equal_models(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=8),
        lambda opt: lr_scheduler.CyclicLR(opt, 0.001, 0.1, 2),
        lambda opt: lr_scheduler.LinearLR(opt, 1.0, 0.0, 3),
    ],
)
@pytest.mark.parametrize(("name", "peer"), [("adamw", "AdamW"), ("sgd", "SGD")])
@pytest.mark.filterwarnings("error")
def test_groups_and_schedulers_work_as_on_torch_optim(name, peer, scheduler):
    ours, theirs = model(), model()

    def groups(net):
        return [{"params": net[0].parameters(), "weight_decay": 0.1}, {"params": [net[2].weight]}]

    for net, opt in (
        (ours, of.build(name, groups(ours), lr=0.01)),
        (theirs, getattr(torch.optim, peer)(groups(theirs), lr=0.01)),
    ):
        train(net, opt, steps=2)
        opt.add_param_group({"params": net[1].parameters(), "lr": 0.02, "label": "norm"})
        train(net, opt, after=scheduler(opt).step)
        assert opt.param_groups[2]["label"] == "norm"
    assert_equal_models(ours, theirs)


def test_group_dicts_take_aliases_and_refuse_misspellings():
    params = list(model().parameters())
    group = of.build(
        "rmsprop", [{"params": params, "learning_rate": 0.5, "rho": 0.7}]
    ).param_groups[0]
    assert (group["lr"], group["alpha"]) == (0.5, 0.7)
    for key in ("weight_deacy", "weight_decay_rate"):
        with pytest.raises(of.OptFactoryError, match=key):
            of.build("adam", [{"params": params, key: 0.1}])
    with pytest.raises(of.OptFactoryError, match="more than one group"):
        of.build("adam", [{"params": params}, {"params": params[:1]}])


@pytest.mark.parametrize(
    ("key", "value"), [("lr", -1.0), ("lr", float("nan")), ("betas", (0.9,)), ("beta1", 0.5)]
)
def test_a_bad_value_written_between_steps_changes_nothing(key, value):
    net = model()
    opt = of.build("adam", net)
    opt.param_groups[0][key] = value
    with pytest.raises(of.OptFactoryError, match=key):
        train(net, opt)
    assert_equal_models(net, model())


def test_a_tensor_rate_changed_in_place_is_read_again():
    net = model()
    opt = of.build("adam", net)
    opt.param_groups[0]["lr"] = torch.tensor(0.1)
    train(net, opt, 1)
    before = copy.deepcopy(net)
    opt.param_groups[0]["lr"].fill_(0)
    train(net, opt, 1)
    assert_equal_models(net, before)


def test_the_closure_runs_once_with_gradients_and_hooks_fire_once():
    net, calls = model(), []
    opt = of.build("sgd", net)
    opt.register_step_pre_hook(lambda *_: calls.append("pre"))
    opt.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        calls.append(torch.is_grad_enabled())
        net[0].bias.sum().backward()
        return 7

    with torch.no_grad():
        assert opt.step(closure=closure) == 7
    assert calls == ["pre", True, "post"]
    torch.testing.assert_close(net[0].bias, model()[0].bias - 1)


def saved_and_loaded(pair):
    buffer, net = io.BytesIO(), copy.deepcopy(pair[0])
    torch.save(pair[1].state_dict(), buffer)
    opt = of.build(pair[1].optfactory_run.recipe, net)
    opt.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    return net, opt


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair)), saved_and_loaded]
)
def test_a_copy_goes_on_alone_and_identically(clone):
    recipe = {
        "optimizer": "nadam",
        "schedule": {"name": "linear", "total_steps": 9},
        "accumulate": 2,
    }
    net = model()
    opt = of.build(recipe, net)
    train(net, opt, 3)
    other, other_opt = clone((net, opt))
    paused = copy.deepcopy(net)
    train(other, other_opt)
    assert_equal_models(net, paused)
    train(net, opt)
    torch.testing.assert_close(net.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_state_exists_at_once_but_only_for_what_is_trained():
    net = model()
    net[0].requires_grad_(False)
    opt = of.build("adam", net)
    assert set(opt.state_dict()["state"]) == {2, 3, 4, 5}
    train(net, opt, 2)
    net[0].requires_grad_(True)
    train(net, opt, 1)
    assert [float(opt.state[p]["step"]) for p in net.parameters()] == [1, 1, 3, 3, 3, 3]


def test_a_lazy_module_trains_once_it_has_shapes():
    net = nn.LazyLinear(2).double()
    opt = of.build("adam", net)
    train(net, opt, 2)
    assert opt.state[net.weight]["exp_avg"].shape == (2, 4)


@pytest.mark.parametrize("engine", ["fused", "array"])
def test_tied_weights_get_one_update_and_count_once_in_the_norm(engine):
    net = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    net[1].weight = net[0].weight
    nn.init.zeros_(net[0].weight)
    opt = of.build({"optimizer": "sgd", "clip": 100}, net, engine=engine)
    net[0].weight.grad = torch.full((1, 1), 3.0)
    opt.step()
    assert (net[0].weight.item(), of.grad_norm(opt), len(opt.state)) == (-3, 3, 1)


@pytest.mark.parametrize("engine", ["fused", "array"])
def test_a_sparse_gradient_equals_the_dense_one(engine):
    weights = []
    for sparse in (True, False):
        torch.manual_seed(0)
        table = nn.Embedding(5, 3, sparse=sparse)
        opt = of.build({"optimizer": "adamw", "clip": 1}, table, engine=engine)
        for _ in range(3):
            opt.zero_grad()
            table(torch.tensor([1, 1, 3])).square().sum().backward()
            opt.step()
        weights.append(table.weight)
    assert torch.equal(*weights)


def test_layer_kinds_select_groups():
    net = nn.ModuleDict({"e": nn.Embedding(3, 2), "n": nn.RMSNorm(2), "l": nn.Linear(2, 2, False)})
    groups = [{"kind": ["norm", "embedding"], "weight_decay": 0}]
    opt = of.build({"optimizer": "adamw", "groups": groups}, net)
    found = [(group["param_names"], group["weight_decay"]) for group in opt.param_groups]
    assert found == [(["e.weight", "n.weight"], 0), (["l.weight"], 0.01)]
    for nameless, key in ((groups, "layers"), ([{"match": "e*", "lr": 1}], "no names")):
        with pytest.raises(of.OptFactoryError, match=key):
            of.build({"optimizer": "adamw", "groups": nameless}, net.parameters())


def test_an_optimizer_frees_its_state_and_gradients_without_the_collector():
    net = model()
    opt = of.build("adam", net)
    train(net, opt, 1)
    grad, moment = weakref.ref(net[0].bias.grad), weakref.ref(opt.state[net[0].bias]["exp_avg"])
    gc.disable()
    try:
        opt.zero_grad()
        assert grad() is None
        del opt
        assert moment() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("in_a_group", [False, True])
def test_a_tensor_rate_can_be_changed_in_place(in_a_group):
    nets = model(), model()
    for net, make in zip(nets, [partial(of.build, "adam"), torch.optim.Adam], strict=True):
        rate = torch.tensor(0.1, dtype=torch.float64)
        if in_a_group:
            opt = make([{"params": net.parameters(), "lr": rate}])
        else:
            opt = make(net.parameters(), lr=rate)
        train(net, opt, after=partial(rate.mul_, 0.5))
        opt.load_state_dict(copy.deepcopy(opt.state_dict()))
        train(net, opt)
    assert_equal_models(*nets)


@pytest.mark.parametrize("entry", [{"match": "0.*", "lr_scale": 0.1}, {"layer_decay": 0.5}])
@pytest.mark.parametrize("level", [False, True])
@pytest.mark.filterwarnings("error")
def test_scaled_rates_outlast_a_scheduler_of_absolute_rates(entry, level):
    recipe = {"optimizer": {"name": "sgd", "lr": 0.01}, "groups": [entry]}
    opt = of.build(recipe, ours := model())
    rates, params = [group["lr"] for group in opt.param_groups], dict(model().named_parameters())
    native = torch.optim.SGD(
        {"params": [params[name] for name in group["param_names"]]} for group in opt.param_groups
    )
    train(ours, opt, 9, lr_scheduler.OneCycleLR(opt, 0.01 if level else rates, 10).step)
    theirs = partial(torch.func.functional_call, model(), params)
    train(theirs, native, 9, lr_scheduler.OneCycleLR(native, rates, 10).step)
    torch.testing.assert_close(dict(ours.named_parameters()), params, rtol=1e-10, atol=1e-12)


def test_a_tensor_rate_is_shared_only_where_torch_would_share_it():
    rate, net = torch.tensor(0.5), model()
    groups = [{"params": net[0].parameters()}, {"params": net[1].parameters(), "lr": 0.5}]
    opt = of.build("sgd", groups, lr=rate)
    opt.add_param_group({"params": net[2].parameters()})
    assert [group["lr"] is rate for group in opt.param_groups] == [True, False, True]

    recipe = {"optimizer": "sgd", "groups": [{"max_ndim": 1, "weight_decay": 0.1}]}
    opt = of.build(recipe, net, lr=rate)
    lr_scheduler.LambdaLR(opt, [lambda _: 1, lambda _: 0.5])
    assert [group["lr"] for group in opt.param_groups] == [0.5, 0.25]

    opt = of.build("sgd", net, lr=torch.tensor(1))
    lr_scheduler.LambdaLR(opt, lambda _: 0.5)
    assert opt.param_groups[0]["lr"] == 0.5


def test_a_floor_that_scaled_rates_reach_is_kept():
    recipe = {"optimizer": {"name": "sgd", "lr": 0.01}, "groups": [{"layer_decay": 0.5}]}
    opt = of.build(recipe, net := model())
    train(net, opt, 3, lr_scheduler.CosineAnnealingLR(opt, 3, eta_min=1e-4).step)
    (resumed := of.build(recipe, net)).load_state_dict(opt.state_dict())
    for each in (opt, resumed):
        train(net, each, 1)
        assert {group["lr"] for group in each.param_groups} == {1e-4}


def test_a_state_dict_is_no_target():
    with pytest.raises(of.OptFactoryError, match="Pass the model itself"):
        of.build("adam", model().state_dict())
    tensors = model().state_dict()
    tensors["0.weight"].requires_grad_()
    assert len(of.build("adam", tensors).state) == 1
