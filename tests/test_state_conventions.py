"""A state file goes between `optfactory.optim`'s classes and `build`, whose formulas are alike."""

import copy

import pytest
import torch

import optfactory as of
from optfactory import optim


def train(model, opt):
    for _ in range(3):
        opt.zero_grad()
        model(torch.ones(3)).square().sum().backward()
        opt.step()


@pytest.mark.parametrize("direction", [1, -1], ids=["to build", "to the class"])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_a_run_goes_between_a_class_and_build(name, options, direction, tmp_path):
    first, second = [
        lambda model: getattr(optim, name)(model.parameters(), lr=0.01, **options),
        lambda model: of.build(name, model, lr=0.01, **options),
    ][::direction]
    model = torch.nn.Linear(3, 2)
    opt = first(model)
    train(model, opt)
    of.save_state(opt, tmp_path / "state")

    twin = copy.deepcopy(model)
    resumed = second(twin)
    with pytest.raises(of.OptFactoryError, match="pass new_recipe=True"):
        of.load_state(resumed, tmp_path / "state")
    of.load_state(resumed, tmp_path / "state", new_recipe=True)
    train(model, opt)
    train(twin, resumed)
    torch.testing.assert_close(twin.weight, model.weight)


@pytest.mark.parametrize("saved", [{}, {"convention": "torch"}])
def test_another_frameworks_formula_is_refused(saved, tmp_path):
    model = torch.nn.Linear(3, 2)
    of.save_state(of.build("adam", model, **saved), tmp_path / "state")
    opt = of.build("adam", model, convention="keras")
    with pytest.raises(of.OptFactoryError, match="another optimizer's"):
        of.load_state(opt, tmp_path / "state", new_recipe=True)


@pytest.mark.parametrize("setting", [{"state_dtype": "int8"}, {"lazy_rows": True}])
def test_a_refused_setting_names_the_rule(setting):
    with pytest.raises(of.OptFactoryError, match="and galore "):
        of.build("galore", torch.nn.Linear(3, 2), **setting)
