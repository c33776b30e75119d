"""A model that changes between steps is planned again only where it changed."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

import optfactory as of
from optfactory.engines.in_place import plan
from optfactory.engines.in_place.part import Part

COUNT = 128


@pytest.fixture
def calls(monkeypatch):
    """Counts the parameters that are given state, are put in a part, or have a gradient checked."""
    counts = Counter()

    def count(owner, name, key, amount=lambda *arguments: 1):
        function = getattr(owner, name)

        def counted(*arguments):
            counts[key] += amount(*arguments)
            return function(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(plan, "fitted_state", "fitted")
    count(Part, "__init__", "placed", lambda *arguments: len(arguments[3]))
    count(plan.Library, "gradient", "checked")
    return counts


def unfreeze(opt, params, step):
    params[step].requires_grad_()
    return params[: step + 1]


def one_after_another(opt, params, step):
    return [params[step].requires_grad_()]


def add_group(opt, params, step):
    if step:
        opt.add_param_group({"params": [params[step]], "lr": 0.01 * step})
    return params[: step + 1]


def append(opt, params, step):
    if step:
        opt.param_groups[0]["params"].append(params[step])
    return params[: step + 1]


def experts(opt, params, step):
    return random.Random(step).sample(params, 8)


def take_turns(opt, params, step):
    return [param.requires_grad_() for param in params[step % 2 :: 2]]


def replace_data(opt, params, step):
    params[step].data = params[step].data.clone()
    return params


@pytest.mark.parametrize(
    "change", [unfreeze, one_after_another, add_group, append, experts, take_turns, replace_data]
)
def test_a_change_on_every_step_costs_no_more_than_it_must(change, calls):
    count = COUNT // 2 if change is add_group else COUNT
    frozen = change in (unfreeze, one_after_another, take_turns)

    def train(build):
        params = [torch.ones(2, requires_grad=not frozen) for _ in range(count)]
        opt = build(params[:1] if change in (add_group, append) else params)
        for step in range(count):
            opt.zero_grad()
            for param in change(opt, params, step):
                param.grad = param.detach() + step
            opt.step()
        return params

    ours = train(lambda params: of.build("sgd", params, lr=0.01, momentum=0.5))
    torch.testing.assert_close(ours, train(lambda params: torch.optim.SGD(params, 0.01, 0.5)))
    assert count <= calls["fitted"] <= 2 * count
    assert max(calls["placed"], calls["checked"]) <= count * math.log2(count)


def test_a_numpy_array_that_replaces_another_is_the_one_updated(calls):
    params = {str(i): np.zeros(2) for i in range(8)}
    opt, grads = of.build("sgd", params), dict.fromkeys(params, np.ones(2))
    for step, name in enumerate(params):
        old, params[name] = params[name], params[name].copy()
        opt.step(grads)
        assert old.tolist() == [-step] * 2
    assert calls["fitted"] == 8
    for change in (lambda x: x.astype("f4"), lambda x: x.repeat(2)[::2], np.copy):
        params["3"] = change(params["3"])
        opt.step(grads)
    assert all(array.tolist() == [-11, -11] for array in params.values())


def test_parts_become_one_when_the_model_settles():
    params = [torch.zeros(1) for _ in range(12)]
    opt = of.build("sgd", params)
    for step in range(12 + plan.QUIET_STEPS):
        params[min(step, 11)].requires_grad_().grad = torch.ones(1)
        opt.step()
    assert len(opt.optfactory_run.executor.updates._plan.parts) == 1
    assert [-param.item() for param in params] == [12 + plan.QUIET_STEPS - i for i in range(12)]


@pytest.mark.parametrize("how", ["joins", "moves"])
def test_memory_that_comes_to_be_shared_is_noticed(how):
    first = torch.zeros(3, requires_grad=True)
    second = first.detach() if how == "joins" else torch.zeros(3, requires_grad=True)
    opt, first.grad = of.build("sgd", [first, second]), torch.ones(3)
    opt.step()
    second.data, second.requires_grad_().grad = first.data, torch.ones(3)
    opt.step()
    assert first.tolist() == [-3] * 3
    assert {engine for engine, _ in opt.optfactory_run.executor.updates.report.values()} == {
        "array"
    }


def test_a_part_that_changed_while_it_was_idle_is_not_trusted():
    params = [torch.zeros(2) for _ in range(4)]
    opt = of.build("sgd", params)

    def step(*active):
        for index, param in enumerate(params):
            param.grad = torch.ones_like(param) if index in active else None
        opt.step()

    step(0, 1)
    old, params[0].data = params[0].data, params[0].data.double()
    step(2)
    step(0, 1, 2, 3)
    assert [param[0].item() for param in params] == [-2, -2, -2, -1]
    assert old.tolist() == [-1, -1]
