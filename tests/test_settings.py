"""A setting is honoured or refused, never ignored."""

import numpy as np
import pytest
import torch
from arrays import chainer
from torch import nn
from torch.optim import lr_scheduler

import optfactory as of


def weights(count):
    return [nn.Parameter(torch.zeros(2, 2, dtype=torch.float64)) for _ in range(count)]


def train(opt, params, steps=1, after=lambda step: None):
    for step in range(steps):
        for param in params:
            param.grad = torch.full_like(param, 1.0 + step)
        opt.step()
        after(step + 1)
    return [param[0, 0].item() for param in params]


def test_a_group_dict_can_freeze_scale_and_choose_an_optimizer():
    params = weights(5)
    keys = [
        {},
        {"frozen": True},
        {"lr_scale": 0.1},
        {"optimizer": "lion"},
        {"LR-scale": 0.5, "lr": 4},
    ]
    groups = [{"params": [param], **own} for param, own in zip(params, keys, strict=True)]
    opt = of.build({"optimizer": {"name": "sgd", "lr": 0.5}, "schedule": "constant"}, groups)
    assert train(opt, params, 2) == pytest.approx([-1.5, 0, -0.15, -1, -6])
    assert params[1] not in opt.state


@pytest.mark.parametrize("key", [{"use_muon": False}, {"use_fallback": True}])
def test_a_group_marked_for_adamw_gets_it_under_muon(key):
    a, b = weights(2)
    opt = of.build("muon", [{"params": [("a", a)]}, {"params": [("b", b)], **key}], lr=0.1)
    assert train(opt, [a, b])[1] == pytest.approx(-0.1) and "exp_avg" not in opt.state[a]


@pytest.mark.parametrize("key", ["layer_decay", "clip", "accumulate", "match"])
def test_a_recipes_key_in_a_group_dict_is_refused(key):
    with pytest.raises(of.OptFactoryError, match=f"'{key}' has no effect"):
        of.build("sgd", [{"params": weights(1), key: 1}])


def test_freezing_a_group_that_exists_is_refused():
    opt = of.build("sgd", params := weights(1))
    opt.param_groups[0]["frozen"] = True
    with pytest.raises(of.OptFactoryError, match="'frozen' has no effect"):
        train(opt, params)


def test_what_the_recipe_freezes_is_added_only_if_that_is_meant():
    a, b = weights(2)
    opt = of.build(
        {"optimizer": "sgd", "groups": [{"match": "b", "frozen": True}]}, {"a": a, "b": b}
    )
    with pytest.raises(of.OptFactoryError, match="'frozen': False"):
        opt.add_param_group({"params": [b]})
    opt.add_param_group({"params": [b], "frozen": False})
    assert train(opt, [a, b]) == [-1, -1]


def timm_scheduler(opt, timm):
    return timm.scheduler.CosineLRScheduler(
        opt, 5, lr_min=0.02, warmup_t=2, warmup_lr_init=0.01
    ).step


def scaling_loop(opt, timm):
    def adjust(step):
        for group in opt.param_groups:
            group["lr"] = 0.1 / (step + 1) * group["lr_scale"]

    adjust(0)
    return adjust


@pytest.mark.parametrize(
    ("scheduler", "scales"),
    [(timm_scheduler, [0.1]), (timm_scheduler, [0.1, 0.5, 1]), (scaling_loop, [0.1, 0.5])],
)
def test_a_scale_that_the_scheduler_applies_is_applied_once(scheduler, scales, timm):
    results = []
    for make in (torch.optim.SGD, lambda groups, lr: of.build("sgd", groups, lr=lr)):
        params = weights(len(scales))
        opt = make(
            [{"params": [p], "lr_scale": s} for p, s in zip(params, scales, strict=True)], 0.1
        )
        results.append(train(opt, params, 8, scheduler(opt, timm)))
    assert results[1] == pytest.approx(results[0], rel=1e-12)


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda opt: lr_scheduler.LambdaLR(opt, lambda step: step / 4),
        lambda opt: lr_scheduler.StepLR(opt, 2),
        lambda opt: lr_scheduler.LambdaLR(opt, [lambda step: 0.9**step, lambda step: 1]),
        lambda opt: lr_scheduler.SequentialLR(
            opt, [lr_scheduler.LinearLR(opt), lr_scheduler.CosineAnnealingLR(opt, 9)], [3]
        ),
    ],
)
def test_a_scale_that_the_scheduler_ignores_is_applied(scheduler):
    results = []
    for make, keys in [
        (torch.optim.SGD, [{"lr": 0.01}, {"lr": 0.25}]),
        (
            lambda g, lr: of.build("sgd", g, lr=lr),
            [{"lr_scale": 0.1}, {"lr_scale": 0.5, "lr": 0.5}],
        ),
    ]:
        params = weights(2)
        opt = make([{"params": [p], **own} for p, own in zip(params, keys, strict=True)], 0.1)
        results.append(train(opt, params, 8, lambda _, made=scheduler(opt): made.step()))  # noqa: B008
    assert results[1] == pytest.approx(results[0], rel=1e-12)


def test_one_scale_for_all_is_applied_unless_a_loop_may_have():
    opt = of.build("sgd", [{"params": (params := weights(1)), "lr_scale": 0.1}])
    assert train(opt, params) == [-0.1]
    opt.param_groups[0]["lr"] = 0.5
    with pytest.raises(of.OptFactoryError, match="same lr_scale"):
        train(opt, params)
    lr_scheduler.LambdaLR(opt, lambda step: 2)
    assert train(opt, params) == [-0.2]


def test_a_scale_is_applied_under_a_scheduler_of_accelerates_wrapper():
    from accelerate import Accelerator

    opt = of.build("sgd", [{"params": (params := weights(1)), "lr_scale": 0.1}])
    lr_scheduler.LambdaLR(opt := Accelerator(cpu=True).prepare(opt), lambda step: 0.5)
    assert train(opt, params) == [-0.05]


def test_scales_outlast_a_group_that_joins_a_loop_of_level_rates():
    a, b, c = weights(3)
    opt = of.build(
        {"optimizer": "sgd", "groups": [{"match": "b", "lr_scale": 0.1}]}, {"a": a, "b": b}
    )
    for rate in (0.5, 0.25, 0.125):
        for group in opt.param_groups:
            group["lr"] = rate
        if rate == 0.25:
            opt.add_param_group({"params": [("c", c)]})
        found = train(opt, [a, b])
    assert found == pytest.approx([-0.875, -0.0875])


@pytest.mark.parametrize("schedule", [None, "constant"])
def test_a_scale_that_a_dicts_rate_already_holds_is_not_applied_again(schedule):
    params = weights(2)
    groups = [{"params": params[:1], "lr": 0.1, "lr_scale": 0.1}, {"params": params[1:]}]
    assert train(of.build({"optimizer": "sgd", "schedule": schedule}, groups), params) == [-0.1, -1]


@pytest.mark.parametrize("schedule", [None, {"name": "linear", "total_steps": 4}])
def test_a_group_that_is_added_again_is_not_scaled_again(schedule):
    results = []
    for again in (False, True):
        a, b = weights(2)
        entries = [{"match": "b", "lr_scale": 0.5}]
        recipe = {"optimizer": "sgd", "groups": entries, "schedule": schedule}
        train(opt := of.build(recipe, {"a": a, "b": b}), [a, b], 2)
        if again:
            opt.add_param_group(opt.param_groups.pop())
        results.append(train(opt, [a, b], 2))
    assert results[0] == results[1]


def test_a_group_that_comes_back_brings_no_gradient_of_a_closed_window():
    a, b = weights(2)
    opt = of.build({"optimizer": "sgd", "accumulate": 2}, [{"params": [a]}, {"params": [b]}])
    train(opt, [a, b])
    group = opt.param_groups.pop()
    train(opt, [a])
    opt.add_param_group(group)
    assert train(opt, [a, b], 2) == [-2.5, -1.5]


@pytest.mark.parametrize("saving", [False, True])
def test_a_loop_that_gives_all_groups_one_rate_keeps_their_proportions(saving, tmp_path):
    entry = {"lr_scale": 0.1}
    a, b = weights(2)
    opt = of.build({"optimizer": "sgd", "groups": [{"match": "b", **entry}]}, {"a": a, "b": b})
    for rate in (2.0, 2.0, 1.0):
        for group in opt.param_groups:
            group["lr"] = rate
        if saving:
            of.save_state(opt, tmp_path / "state")
            opt.load_state_dict(opt.state_dict())
            of.load_state(opt, tmp_path / "state")
            assert [group["lr"] for group in opt.param_groups] == [rate, rate]
        found = train(opt, [a, b])
    assert found == pytest.approx([-5, -0.5])


def test_a_new_group_takes_the_defaults_as_they_stand():
    results = []
    for make in (torch.optim.AdamW, lambda params: of.build("adamw", params)):
        a, b = weights(2)
        opt = make([a])
        opt.defaults.update(lr=0.01, betas=(0.5, 0.6), mine=3)
        opt.add_param_group({"params": [b]})
        results.append([*train(opt, [a, b], 3), opt.param_groups[1]["mine"]])
    assert results[1] == pytest.approx(results[0], rel=1e-12)


@pytest.mark.parametrize("in_a_group", [False, True])
def test_tensor_betas_can_be_changed_in_place(in_a_group):
    results = []
    for make in (torch.optim.Adam, lambda *given, **keys: of.build("adam", *given, **keys)):
        params, betas = weights(2), tuple(torch.tensor([0.9, 0.99], dtype=torch.float64))
        if in_a_group:
            opt = make([{"params": params, "betas": betas}])
        else:
            opt = make(params[:1], betas=betas)
            opt.add_param_group({"params": params[1:]})
        results.append(train(opt, params, 4, lambda _, beta=betas[0]: beta.mul_(0.5)))
    assert results[1] == pytest.approx(results[0], rel=1e-12)


def test_a_tensor_rate_reaches_groups_that_the_recipe_made():
    (a, b), rate = weights(2), torch.tensor(1.0)
    recipe = {"optimizer": "sgd", "groups": [{"match": "b", "lr_scale": 0.5}]}
    opt = of.build(recipe, {"a": a, "b": b}, lr=rate)
    assert train(opt, [a, b], 2, lambda _: rate.mul_(0.25)) == [-1.5, -0.75]

    opt = of.build({"optimizer": "sgd", "schedule": "constant"}, [a], lr=rate)
    with pytest.raises(of.OptFactoryError, match="two owners"):
        train(opt, [a], 2, lambda _: rate.mul_(0.25))


def halves(name):
    return {"optimizer": {"name": "sgd", "lr": 0.5}, "groups": [{"match": name, "frozen": True}]}


@pytest.mark.parametrize("native", [False, True])
def test_two_optimizers_each_train_their_half(native):
    model = nn.ParameterDict(dict(zip("ab", weights(2), strict=True)))
    second = torch.optim.SGD([model.b], 0.5) if native else of.build(halves("a"), model)
    opts = of.build(halves("b"), model), second
    for _ in range(2):
        (model.a + 2 * model.b).sum().backward()
        for opt in opts:
            opt.step()
            opt.zero_grad()
    assert (model.a[0, 0], model.b[0, 0]) == (-1, -2)


def test_a_frozen_gradient_is_cleared_until_another_optimizer_needs_it():
    model = nn.ParameterDict(dict(zip("ab", weights(2), strict=True)))
    opt = of.build(halves("b"), model)
    for trained in (False, False, True):
        second = torch.optim.SGD([model.b]) if trained else None
        (model.a + model.b).sum().backward()
        opt.zero_grad()
        assert (model.b.grad is None) == (second is None)


def test_an_earlier_stages_optimizer_does_not_keep_a_frozen_gradient():
    model = nn.ParameterDict(dict(zip("ab", weights(2), strict=True)))
    train(earlier := of.build("sgd", model), [model.a, model.b])
    of.build(halves("b"), model).zero_grad()
    assert model.b.grad is None and earlier.state


def test_two_chainer_optimizers_each_train_their_half():
    link = chainer.links.Linear(1, 1, initialW=0)
    opts = of.build(halves("b"), link), of.build(halves("W"), link)
    link.W.grad, link.b.grad = np.ones((1, 1), "float32"), np.full(1, 2, "float32")
    for opt in opts:
        opt.update()
    assert (link.W.array.item(), link.b.array.item()) == (-0.5, -1)


@pytest.mark.parametrize("recipe", [{"clip": 1}, {"accumulate": 2}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_gradients_are_unscaled_after_a_scalers_step(recipe, dtype):
    table = nn.Embedding(2, 1, sparse=dtype == torch.float32, dtype=dtype)
    opt, scaler = of.build({"optimizer": "sgd"} | recipe, table), torch.amp.GradScaler("cpu")
    scaler.scale((table(torch.tensor([0])).float() * 0.001).sum()).backward()
    scaler.step(opt)
    assert table.weight.grad.to_dense()[0].item() == pytest.approx(0.001, rel=1e-3)


@pytest.mark.parametrize("recipe", [{"clip": 1}, {"accumulate": 2}])
def test_accelerate_sees_an_overflow(recipe):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")
    opt = of.build({"optimizer": "sgd"} | recipe, params := weights(1))
    opt, scheduler = accelerator.prepare(opt, lr_scheduler.StepLR(opt, 1, 0.5))
    seen = []
    for factor in (1, torch.inf, 1):
        accelerator.backward(params[0].float().sum() * factor)
        opt.step()
        scheduler.step()
        opt.zero_grad()
        seen.append((opt.step_was_skipped, *scheduler.get_last_lr()))
    assert seen == [(False, 0.5), (True, 0.5), (False, 0.25)]


def test_chainers_overflow_discards_its_whole_window():
    link = chainer.links.Linear(1, 1, nobias=True, initialW=0)
    opt = of.build({"optimizer": "sgd", "accumulate": 2}, link)
    opt.loss_scaling()
    with pytest.warns(UserWarning, match="Non finite"):
        for factor in (100, np.inf, 1, 3):
            opt.update(lambda x: chainer.functions.sum(link.W) * x, factor)
    assert link.W.array.item() == pytest.approx(-2)


def test_a_layer_that_is_added_later_gets_its_depths_rate():
    layers = nn.ModuleDict({"blocks": nn.ModuleList(nn.Linear(1, 1, False) for _ in range(3))})
    named = list(layers.named_parameters())
    opt = of.build({"optimizer": "sgd", "groups": [{"layer_decay": 0.5}]}, named[1:])
    opt.add_param_group({"params": named[:1]})
    assert [group["lr"] for group in opt.param_groups] == [0.5, 1, 0.25]


def test_a_scale_of_all_groups_that_one_cycle_would_undo_is_refused():
    opt = of.build({"optimizer": "sgd", "groups": [{"lr_scale": 0.1}]}, params := weights(1))
    lr_scheduler.OneCycleLR(opt, 0.3, 10)
    with pytest.raises(of.OptFactoryError, match="undoes its lr_scale"):
        train(opt, params)
