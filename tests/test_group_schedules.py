"""A group entry's own schedules, against torch.optim with the values written by hand."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from drivers import BACKENDS, on

import optfactory as of

NAMES = "a.bias", "b.bias", "c.bias", "d.bias"
HALVING = {"name": "step", "step_size": 2, "gamma": 0.5}
RECIPE = {
    "optimizer": {"name": "adamw", "lr": 0.1},
    "schedule": {"name": "exponential", "gamma": 0.9},
    "groups": [
        {
            "match": ["b.*", "c.*", "d.*"],
            "optimizer": {"name": "sgd", "lr": 0.2, "momentum": 0.8},
            "schedule": HALVING,
            "schedules": {"momentum": {"name": "exponential", "gamma": 0.7}},
        },
        {"match": "c.*", "lr": 0.4, "momentum": 0.3},
        {"match": "d.*", "lr_scale": 0.1},
    ],
}
RNG = np.random.default_rng(0)
WEIGHTS, *STREAM = [{k: RNG.standard_normal(3, "float32") for k in NAMES} for _ in range(8)]


def by_hand():
    params = {name: torch.tensor(w, requires_grad=True) for name, w in WEIGHTS.items()}
    a, *rest = params.values()
    adamw, sgd = torch.optim.AdamW([a]), torch.optim.SGD([{"params": x} for x in rest])
    for t, grads in enumerate(STREAM):
        adamw.param_groups[0]["lr"] = 0.1 * 0.9**t
        momenta = 0.8 * 0.7**t, 0.3, 0.8 * 0.7**t
        for group, lr, momentum in zip(sgd.param_groups, (0.2, 0.4, 0.02), momenta, strict=True):
            group.update(lr=lr * 0.5 ** (t // 2), momentum=momentum)
        for name, param in params.items():
            param.grad = torch.tensor(grads[name])
        adamw.step()
        sgd.step()
    return {name: param.detach().numpy() for name, param in params.items()}


def assert_as_by_hand(driver):
    for name, expected in by_hand().items():
        np.testing.assert_allclose(driver.weights()[name], expected, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("first", "second"), [*itertools.pairwise([*BACKENDS, "pytorch"])])
def test_equals_torch_across_a_move_to_another_backend(first, second, tmp_path):
    driver = BACKENDS[first](RECIPE, WEIGHTS)
    driver.run(STREAM[:3])
    assert driver.read(of.current_lr) == pytest.approx(0.1 * 0.9**3)
    driver.read(of.save_state, tmp_path / "state")
    driver = BACKENDS[second](RECIPE, driver.weights())
    driver.write(of.load_state, tmp_path / "state")
    driver.run(STREAM[3:])
    assert_as_by_hand(driver)


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("capturable", [False, True])
def test_pytorch_shows_the_values_and_resumes(capturable):
    recipe = RECIPE | {"nonfinite": "skip"}
    driver = BACKENDS["pytorch"](recipe, WEIGHTS, capturable=capturable)
    driver.run([*STREAM[:2], {name: np.full(3, math.nan) for name in NAMES}, STREAM[2]])
    saved = copy.deepcopy(driver.opt.state_dict())
    assert [x["lr"] for x in saved["param_groups"]] == pytest.approx([0.0729, 0.1, 0.2, 0.01])
    driver = BACKENDS["pytorch"](recipe, driver.weights(), capturable=capturable)
    driver.opt.load_state_dict(saved)
    driver.run(STREAM[3:])
    assert_as_by_hand(driver)
    driver.opt.param_groups[1]["lr"] = 1.0
    with pytest.raises(of.OptFactoryError, match="lr has two owners.*'step'"):
        driver.step(STREAM[0])


def test_a_group_dicts_own_rate_moves_in_proportion():
    recipe = {"optimizer": "sgd", "groups": [{"min_ndim": 1, "schedule": HALVING, "lr_scale": 2}]}
    opt = of.build(recipe, [{"params": [torch.ones(1, requires_grad=True)], "lr": 0.1}])
    opt.step()
    opt.step()
    assert opt.param_groups[0]["lr"] == pytest.approx(0.1)


@on(BACKENDS)
def test_only_a_group_has_a_schedule_and_it_follows_a_metric(backend):
    entry = {"match": "b.*", "schedule": {"name": "plateau", "patience": 0, "factor": 0.25}}
    zeros = {name: np.zeros(1, "float32") for name in NAMES[:2]}
    driver = backend({"optimizer": "sgd", "groups": [entry]}, zeros)
    for metric in 1.0, 2.0:
        driver.write(of.report_metric, metric)
    driver.step({name: x + 1 for name, x in zeros.items()})
    assert [x.item() for x in driver.weights().values()] == [-1, -0.25]
    assert driver.read(of.current_lr) == 1


def test_lengths_are_resolved_and_the_recipe_loads_back():
    entry = {"match": "*", "lr": 2, "schedule": {"name": "linear", "warmup_steps": "10%"}}
    recipe = of.load_recipe({"optimizer": "adam", "groups": [entry]}, total_steps=100)
    assert [recipe.value_at("group0_lr", t) for t in (10, 55)] == pytest.approx([2, 1])
    for each in recipe, of.load_recipe(RECIPE):
        assert of.load_recipe(each.to_dict()) == each


@pytest.mark.parametrize(
    ("schedules", "message"),
    [
        ({"momentun": HALVING}, "momentum"),
        ({"nesterov": HALVING}, "numeric"),
        ({"dampening": {"name": "linear", "total_steps": 9, "final_value": 3}}, "at update"),
    ],
)
def test_what_is_refused(schedules, message):
    recipe = {"optimizer": "sgd", "groups": [{"match": "*", "schedules": schedules}]}
    with pytest.raises(of.OptFactoryError, match=message):
        of.build(recipe, dict(WEIGHTS))
