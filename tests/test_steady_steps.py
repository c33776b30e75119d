"""A step reuses what the last one found, and must still see every change between the two."""

import numpy as np
import pytest
import torch
from arrays import chainer

import optfactory as of
from optfactory import registry
from optfactory.recipe.schedules.ahead import values_ahead

SCHEDULES = {
    "constant": {"warmup_steps": 20, "warmup_shape": "log"},
    "cosine": {"warmup_steps": 20, "warmup_from": 0.01, "warmup_shape": "cosine", "cycles": 1.5},
    "cosine_restarts": {"cycle_steps": 7, "cycle_growth": 1.7, "cycle_decay": 0.9},
    "cosine_warmup_restarts": {"warmup": 3, "decay_steps": 9, "cycle_growth": 1.5},
    "cyclic": {"peak": 0.9, "up_steps": 11, "gamma": 0.99},
    "exponential": {"gamma": 0.97, "decay_steps": 3},
    "inverse_sqrt": {"warmup_steps": 13},
    "inverse_time": {"rate": 0.3},
    "linear": {"warmup_steps": 9},
    "multi_step": {"milestones": [5, 270], "gamma": 0.3},
    "noam": {"warmup_steps": 40, "model_size": 96},
    "one_cycle": {},
    "plateau": {"warmup_steps": 30},
    "polynomial": {"power": 0.5},
    "sequence": {"phases": [{"name": "linear", "steps": 30}, {"name": "polynomial", "power": 2}]},
    "step": {"step_size": 7, "gamma": 0.9},
    "tanh": {},
    "warmup_stable_decay": {"decay_steps": 100, "shape": "sqrt"},
}


@pytest.mark.parametrize("clock", [{}, {"step_length": 3, "stride": 2, "offset": -9}])
@pytest.mark.parametrize("name", SCHEDULES)
def test_values_computed_ahead_have_the_same_bits(name, clock):
    section = {"name": name, **SCHEDULES[name], **clock}
    recipe = of.load_recipe(
        {"optimizer": {"name": "sgd", "lr": 0.3}, "schedule": section}, total_steps=400
    )
    for first in 0, 10**7, 2**31:
        expected = [recipe.lr_at(t) for t in range(first, first + 500)]
        found = values_ahead(recipe.schedules["lr"], first, 500, 0.3, {})
        assert np.array(found).tobytes() == np.array(expected).tobytes()


def test_that_covers_each_built_in_schedule():
    found = {name: registry.find("schedules", name, object) for name in registry.names("schedules")}
    own = {k for k, x in found.items() if x.value.__module__.startswith("optfactory.recipe")}
    assert own == SCHEDULES.keys()


def on_torch(recipe):
    params = {"w": torch.zeros(1, 1).double(), "b": torch.zeros(1).double()}
    for param in params.values():
        param.requires_grad_().grad = torch.ones_like(param)
    return of.build(recipe, params).step, params.values()


def on_numpy(recipe):
    params = {"w": np.zeros((1, 1)), "b": np.zeros(1)}
    opt = of.build(recipe, params)
    return lambda: opt.step({name: np.ones_like(x) for name, x in params.items()}), params.values()


def on_chainer(recipe):
    link = chainer.links.Linear(1, 1, initialW=0.0)
    for param in link.W, link.b:
        param.array = param.array.astype(float)
        param.grad = np.ones_like(param.array)
    return of.build(recipe, link).update, [link.W.array, link.b.array]


@pytest.mark.parametrize("make", [on_torch, on_numpy, on_chainer])
def test_each_group_gets_each_rate_of_a_long_schedule(make):
    recipe = of.load_recipe(
        {
            "optimizer": {"name": "sgd", "lr": 0.5},
            "schedule": {"name": "cosine_warmup_restarts", "warmup": 5, "decay_steps": 200},
            "groups": [{"max_ndim": 1, "lr_scale": 0.25}],
        }
    )
    step, params = make(recipe)
    total = 0.0
    for t in range(600):
        step()
        total -= recipe.lr_at(t)
        assert [x.item() for x in params] == [total, total / 4]


def test_a_metric_outdates_the_values_computed_ahead():
    param = np.zeros(1)
    plateau = {"name": "plateau", "patience": 0, "factor": 0.5}
    opt = of.build({"optimizer": {"name": "sgd", "lr": 1.0}, "schedule": plateau}, {"w": param})
    for _ in range(3):
        for _ in range(100):
            opt.step({"w": np.ones(1)})
        of.report_metric(opt, 1.0)
    assert param.item() == -250


def test_a_copied_group_has_its_own_rate():
    params = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    opt = of.optim.SGD(params, lr=1.0)
    (first,) = opt.param_groups
    opt.param_groups[:] = first | {"params": params[:1]}, first | {"params": params[1:], "lr": 2.0}
    for _ in range(3):
        for param in params:
            param.grad = torch.ones(1)
        opt.step()
    assert [param.item() for param in params] == [-3, -6]


def test_values_that_change_in_place_are_read_on_each_step():
    ours, theirs = (torch.ones(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    for make, param in (of.optim.Adam, ours), (torch.optim.Adam, theirs):
        opt = make([param], lr=torch.tensor(0.5, dtype=torch.float64))
        betas = opt.param_groups[0]["betas"] = [0.9, 0.99]
        for step in range(6):
            param.grad = param.detach() + step
            opt.step()
            if step == 2:
                betas[0] = 0.5
            if step == 4:
                opt.param_groups[0]["lr"].mul_(0.1)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("rate", [-1.0, float("nan"), float("inf")])
def test_a_bad_rate_is_refused_after_good_ones(rate):
    param = torch.zeros(1, requires_grad=True)
    opt, param.grad = of.build("sgd", [param], lr=1.0), torch.ones(1)
    for good in 1.0, 2.0, 0.0, 4.0:
        opt.param_groups[0]["lr"] = good
        opt.step()
    opt.param_groups[0]["lr"] = rate
    with pytest.raises(of.OptFactoryError, match="lr"):
        opt.step()
    assert param.item() == -7


def test_autograd_hears_of_each_update_and_of_no_other():
    params = [torch.ones(2, requires_grad=True) for _ in range(2)]
    opt = of.build("adam", params, engine="fused")
    params[0].grad, versions = torch.ones(2), [x._version for x in params]
    for _ in range(3):
        loss = (params[0] ** 2).sum()
        opt.step()
    assert [x._version for x in params] == [versions[0] + 3, versions[1]]
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_an_inference_tensor_has_no_version_to_count():
    with torch.inference_mode():
        param = torch.nn.Parameter(torch.zeros(2))
        opt, param.grad = of.build("sgd", [param], lr=1.0, engine="fused"), torch.ones(2)
        opt.step()
        opt.step()
    assert param.tolist() == [-2, -2]


def test_a_new_layout_is_noticed_in_a_tensor_of_many_axes():
    param = torch.zeros([2] * 7, requires_grad=True)
    opt, grad = of.build("sgd", [param], lr=1.0, engine="fused"), torch.arange(128.0).view([2] * 7)
    for param.grad in grad, grad, grad.transpose(5, 6):
        opt.step()
    assert torch.equal(param, -2 * grad - grad.transpose(5, 6))


def test_a_lazy_copy_of_a_parameter_keeps_its_values():
    param = torch.zeros(2, requires_grad=True)
    opt, param.grad = of.build("sgd", [param], lr=1.0, engine="fused"), torch.ones(2)
    opt.step()
    copy = torch._lazy_clone(param.detach())
    opt.step()
    assert (copy.tolist(), param.tolist()) == ([-1, -1], [-2, -2])


def test_tensors_at_other_counts_get_their_own_bias_correction():
    ours, theirs = ([torch.ones(2, requires_grad=True) for _ in range(4)] for _ in range(2))
    for make, params in (of.optim.Adam, ours), (torch.optim.Adam, theirs):
        opt = make([{"params": params[:3]}, {"params": params[3:], "betas": (0.5, 0.6)}], lr=0.1)
        for step in range(5):
            for index, param in enumerate(params):
                param.grad = None if index == 1 and step < 3 else param.detach() + step
            opt.step()
    torch.testing.assert_close(ours, theirs)
