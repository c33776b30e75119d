"""PyTorch's schedulers, hooks and habits, on the classes and on `build`'s result."""

import copy
import inspect
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.swa_utils import SWALR

import optfactory as of
from optfactory import optim

MAKERS = [optim.AdamW, of.optimizer_class("adamw"), partial(of.build, "adamw")]
CYCLES = [
    partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9),
    partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=2),
]


def weights():
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in [(4, 3), (5,)]]


def train(params, steppers, steps=range(6)):
    for step in steps:
        torch.manual_seed(step)
        for param in params:
            param.grad = torch.randn_like(param)
        for stepper in steppers:
            stepper.step()
    return params


@pytest.mark.parametrize("cycle", CYCLES)
@pytest.mark.parametrize(
    ("main", "other"),
    [("AdamW", "SGD"), ("SGD", "AdamW"), ("Adam", "Adagrad"), ("RMSprop", "Adagrad")],
)
def test_each_rule_has_its_own_momentum_cycled(cycle, main, other):
    params = weights()
    natives = [
        getattr(torch.optim, name)([x]) for name, x in zip((main, other), params, strict=True)
    ]
    schedulers = [cycle(x, cycle_momentum=not isinstance(x, torch.optim.Adagrad)) for x in natives]
    expected = train(params, natives + schedulers)
    recipe = {"optimizer": main, "groups": [{"max_ndim": 1, "optimizer": other}]}
    opt = of.build(recipe, params := weights())
    train(params, [opt, scheduler := cycle(opt)], range(2))
    params, opt, scheduler = pickle.loads(pickle.dumps((params, opt, scheduler)))
    train(params, [opt, scheduler], range(2, 4))
    assert all(type(group) is dict for group in opt.state_dict()["param_groups"])
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    torch.testing.assert_close(train(params, [opt, scheduler], range(4, 6)), expected)


@pytest.mark.filterwarnings("ignore:These parameters have no names")
def test_only_a_scheduler_moves_the_beta_of_muons_fallback():
    opt = of.build("muon", params := weights())
    for group in opt.param_groups:
        group["momentum"] = 0.5
    assert opt.param_groups[1]["betas"] == (0.9, 0.999)
    train(params, [opt, CYCLES[0](opt)], range(2))
    assert opt.param_groups[1]["betas"] == (opt.param_groups[0]["momentum"], 0.999)


@pytest.mark.parametrize("make", [*MAKERS, torch.optim.AdamW])
def test_hooks_see_and_replace_the_arguments_as_given(make):
    opt, seen = make(weights()), []

    def replace_closure(_, args, kwargs):
        seen.append((len(args), *kwargs))
        return (args, kwargs | {"closure": lambda: 2}) if len(args) == 1 else None

    opt.register_step_pre_hook(replace_closure)
    assert [opt.step(), opt.step(closure=lambda: 1), opt.step(lambda: 1)] == [2, 2, 1]
    assert seen == [(1,), (1, "closure"), (2,)]
    assert list(inspect.signature(opt.step).parameters) == ["closure"]


def test_a_subclass_runs_hooks_once():
    class Own(optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    opt, calls = Own(weights()), []
    opt.register_step_post_hook(lambda *_: calls.append(1))
    opt.step()
    assert calls == [1]


@pytest.mark.parametrize("make", MAKERS)
def test_a_lone_empty_group_can_be_joined_by_others(make):
    opt = make([{"params": []}], lr=0.1)
    opt.step()
    opt.zero_grad()
    opt.load_state_dict(opt.state_dict())
    opt.add_param_group({"params": []})
    opt.add_param_group({"params": (params := weights())})
    assert [len(group["params"]) for group in opt.param_groups] == [0, 0, 2]
    expected = weights()
    torch.testing.assert_close(
        train(params, [opt]), train(expected, [torch.optim.AdamW(expected, 0.1)])
    )


@pytest.mark.parametrize("make", MAKERS)
def test_zeroing_keeps_each_gradient_and_drops_its_graph(make):
    opt = make(params := weights())
    params[0].grad, params[1].grad = params[0] * 2, torch.ones(5, requires_grad=True)
    grads = [param.grad for param in params]
    opt.zero_grad(set_to_none=False)
    for param, grad in zip(params, grads, strict=True):
        assert param.grad is grad and not (grad.requires_grad or grad.any())


LINEAR = {"name": "linear", "total_steps": 10}


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("through", ["state_dict", "file"])
@pytest.mark.parametrize("stop", [2, 4, 5])
@pytest.mark.parametrize("section", [{"schedule": LINEAR}, {"groups": [{"schedule": LINEAR}]}])
def test_swalr_takes_over_from_the_schedule(section, stop, through, capturable, tmp_path):
    """It is made at the start, as in PyTorch's manual, and first stepped after update 3."""

    def run(opt, swa, steps):
        for step in steps:
            train(params, [opt], [step])
            if step >= 3:
                of.current_lr(opt)  # Waits for a device's counters.
                swa.step()

    def make():
        opt = of.build({"optimizer": "sgd", **section}, params, lr=0.1, capturable=capturable)
        return opt, SWALR(opt, 0.02, 3)

    native = torch.optim.SGD(params := weights(), 0.1)
    before = lr_scheduler.LambdaLR(native, lambda t: 1 - t / 10)
    swa = SWALR(native, 0.02, 3)
    train(params, [native, before], range(3))
    train(params, [native, before, swa], [3])
    expected, params = train(params, [native, swa], range(4, 8)), weights()
    opt, swa = make()
    run(opt, swa, range(stop))
    resumed, its_swa = make()
    if through == "file":
        of.save_state(opt, tmp_path / "state")
        of.load_state(resumed, tmp_path / "state")
    else:
        resumed.load_state_dict(opt.state_dict())
    its_swa.load_state_dict(swa.state_dict())
    run(resumed, its_swa, range(stop, 8))
    torch.testing.assert_close(params, expected)
    assert of.current_lr(resumed) == pytest.approx(0.02)


def names(opt):
    return [group.get("name") for group in opt.param_groups]


def test_entries_and_dicts_name_groups(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(2)))
    vectors = {"max_ndim": 1, "weight_decay": 0}
    recipe = {"optimizer": "adamw", "groups": [vectors, {"match": "1.*", "name": "head"}]}
    assert of.load_recipe(of.load_recipe(recipe).to_dict()) == of.load_recipe(recipe)
    assert names(of.build(recipe, model)) == [None, None, "head", "head/2"]
    labelled = [{"params": list(model.named_parameters()), "name": "net"}]
    assert names(of.build(recipe, labelled)) == ["net", "net", "net/head", "net/head/2"]
    with pytest.raises(of.OptFactoryError, match=r"groups\[0\].name.*text"):
        of.load_recipe({"optimizer": "sgd", "groups": [{"name": 1}]})
    nameless = of.build({"optimizer": "adamw", "groups": [vectors]}, model)
    named = of.build({"optimizer": "adamw", "groups": [vectors | {"name": "vectors"}]}, model)
    assert not any("name" in group for group in nameless.state_dict()["param_groups"])
    named.load_state_dict(nameless.state_dict())
    of.save_state(nameless, tmp_path / "state")
    of.load_state(named, tmp_path / "state", new_recipe=True)
    assert names(named) == [None, "vectors"]


def appended(module):
    opt = module.Adam((params := weights())[:1], 0.1)
    train(params, [opt], range(2))
    opt.param_groups.append({**opt.defaults, "params": params[1:], "lr": 0.3})
    train(params, [opt], range(2))
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    return train(params, [opt])


def exchanged(module, first, second):
    train(params := weights(), [opt := getattr(module, first)(params, 0.1, weight_decay=0.5)])
    (other := getattr(module, second)(params)).load_state_dict(opt.state_dict())
    return train(params, [other])


def own_way_to_add(module):
    class Own(module.SGD):
        def add_param_group(self, group):
            group["lr"] = self.defaults["lr"] / (1 + len(self.param_groups))
            super().add_param_group(group)

    params = weights()
    return train(params, [Own([{"params": param} for param in params], 0.1)])


def own_accumulator(module):
    groups = [{"params": [x], "initial_accumulator_value": 3.0} for x in weights()]
    with warnings.catch_warnings(record=True, action="always") as caught:
        opt = module.Adagrad(groups[:1], initial_accumulator_value=0.5)
        opt.add_param_group(groups[1])
    assert sum("has no effect" in str(x.message) for x in caught) == (2 if module is optim else 0)
    return train([group["params"][0] for group in groups], [opt])


@pytest.mark.parametrize(
    "program",
    [
        appended,
        own_accumulator,
        own_way_to_add,
        partial(exchanged, first="Adam", second="AdamW"),
        partial(exchanged, first="AdamW", second="Adam"),
    ],
)
def test_a_program_ends_as_with_torch_optim(program):
    torch.testing.assert_close(program(optim), program(torch.optim))
