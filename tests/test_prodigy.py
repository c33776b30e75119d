"""Prodigy, against its authors' package, on a problem where its rate grows."""

import copy
import pickle
from functools import partial

import numpy as np
import prodigyopt
import pytest
import torch
from arrays import assert_close, assert_same, chainer, draw
from drivers import BACKENDS, ENGINES, on

import optfactory as of

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

SHAPES = {"a": (6, 4), "b": (7,), "c": ()}
START, GOAL = draw(SHAPES, 0), draw(SHAPES, 1)
WARMUP = {"name": "linear", "warmup_steps": 5, "total_steps": 60}
OPTIONS = [
    {},
    {"weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True, "d_coef": 9},
    {"weight_decay": 0.1, "decouple": False, "betas": (0.0, 0.99), "beta3": 0.9},
    {"growth_rate": 1.3, "d0": 1e-4, "d_coef": 2.0, "lr": 0.5, "eps": 1e-3},
    {"growth_rate": float("inf")},
]


def train(driver, steps, dtype="float64"):
    """The first gradient is zero, and `b` lacks the fourth."""
    for step in steps:
        noise = draw(SHAPES, step, scale=0.1)
        grads = {
            k: np.array((w - GOAL[k] + noise[k]) * bool(step), dtype)
            for k, w in driver.weights().items()
        }
        driver.step({name: x for name, x in grads.items() if (name, step) != ("b", 3)})
    return driver.weights()


def authors(options, schedule=None, steps=30):
    driver = BACKENDS["pytorch"]("sgd", START)
    driver.opt = prodigyopt.Prodigy(driver.params.values(), **options)
    recipe = of.load_recipe({"optimizer": {"name": "prodigy", **options}, "schedule": schedule})
    for step in range(steps):
        driver.opt.param_groups[0]["lr"] = recipe.lr_at(step)
        train(driver, [step])
    assert driver.opt.param_groups[0]["d"] > 2 * options.get("d0", 1e-6)
    return driver.weights()


@on(ENGINES, "pytorch-fused", "pytorch-array", "numpy-fused", "chainer-array")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("schedule", [None, WARMUP], ids=["constant", "warm-up"])
def test_equals_prodigyopt(backend, options, schedule):
    driver = backend({"optimizer": {"name": "prodigy", **options}, "schedule": schedule}, START)
    assert_close(train(driver, range(30)), authors(options, schedule), 0, 1e-9)


@on(BACKENDS)
@pytest.mark.parametrize("options", OPTIONS[1:4], ids=str)
def test_equals_prodigyopt_in_float32_on_every_backend(backend, options):
    # A first step of 1e-6 is a few roundings of a weight near 1, and the estimate divides by it.
    options = options | {"d0": 1e-2}
    start = {name: x.astype("float32") for name, x in START.items()}
    driver = backend({"optimizer": {"name": "prodigy", **options}, "schedule": WARMUP}, start)
    assert_close(train(driver, range(30), "float32"), authors(options, WARMUP), 0, 2e-4)


@on(ENGINES, "pytorch-fused", "numpy-array", "jax")
@pytest.mark.parametrize("options", OPTIONS[:3], ids=str)
def test_an_infinite_weight_stays_and_does_not_affect_the_rate(backend, options):
    found = []
    for last in (-np.inf, 0.0):
        driver = backend(
            {"optimizer": {"name": "prodigy", **options, "d0": 0.1}}, {"w": backend.array(1, last)}
        )
        for _ in range(5):
            driver.step({"w": backend.array(1, 0)})
        found.append(driver.weights()["w"].tolist())
    assert found[0] == [found[1][0], -np.inf] and found[1][0] < 0.9


@pytest.mark.parametrize("own", [{"weight_decay": 0.2}, {"lr": 0}, {"eps": 0.01}], ids=str)
def test_a_group_has_its_own_options_as_in_prodigyopt(own):
    found = []
    for make in (prodigyopt.Prodigy, partial(of.build, "prodigy")):
        driver = BACKENDS["pytorch"]("sgd", START)
        first, *others = driver.params.values()
        driver.opt = make([{"params": [first]}, {"params": others, **own}])
        found.append(train(driver, range(30)))
    assert_close(*found, 0, 1e-9)


@pytest.mark.parametrize("way", ["state_dict", "pickle", "a group's own optimizer"])
def test_pytorch_checkpoints_hold_the_shared_rate(way):
    def start(weights):
        driver = BACKENDS["pytorch"]("prodigy", weights)
        if "group" in way:
            driver.opt = of.build(
                "sgd", [{"params": driver.target, "optimizer": "prodigy", "lr": 1.0}]
            )
        return driver

    first = start(START)
    second = start(train(first, range(15)))
    if way == "pickle":
        second.params, second.opt = pickle.loads(pickle.dumps((first.params, first.opt)))
    else:
        second.opt.load_state_dict(copy.deepcopy(first.opt.state_dict()))
    assert_same(train(second, range(15, 30)), train(first, range(15, 30)))
    assert_close(second.weights(), authors({}), 0, 1e-9)


def test_a_chainer_snapshot_holds_the_shared_rate(tmp_path):
    first = BACKENDS["chainer"]("prodigy", START)
    second = BACKENDS["chainer"]("prodigy", train(first, range(15)))
    chainer.serializers.save_npz(tmp_path / "opt.npz", first.opt)
    chainer.serializers.load_npz(tmp_path / "opt.npz", second.opt)
    assert_same(train(second, range(15, 30)), train(first, range(15, 30)))


def test_prodigyopts_own_state_is_refused():
    param = torch.nn.Parameter(torch.ones(3))
    param.grad, theirs = torch.ones(3), prodigyopt.Prodigy([param])
    theirs.step()
    with pytest.raises(of.OptFactoryError, match="lacks this rule's shared slots"):
        of.build("prodigy", [param]).load_state_dict(theirs.state_dict())


def test_the_authors_other_arguments_are_taken_at_their_defaults():
    assert of.build("prodigy", {"w": np.ones(1)}, slice_p=1, fsdp_in_use=False).lr == 1
    with pytest.raises(of.OptFactoryError, match="state_dtype"):
        of.build("prodigy", {"w": np.ones(1)}, slice_p=11)


@pytest.mark.parametrize(("main", "own"), [("prodigy", "adamw"), ("adamw", "prodigy")])
def test_a_group_of_another_rule_must_state_its_rate(main, own):
    model, entry = torch.nn.Linear(2, 2), {"match": "bias", "optimizer": own}
    with pytest.raises(of.OptFactoryError, match="State the group's lr"):
        of.build({"optimizer": main, "groups": [entry]}, model)
    with pytest.raises(of.OptFactoryError, match="State the group's lr"):
        of.build(main, [{"params": [model.weight]}, {"params": [model.bias], "optimizer": own}])
    for stated in {"lr": 0.5}, {"optimizer": {"name": own, "lr": 0.5}}:
        opt = of.build({"optimizer": main, "groups": [entry | stated]}, model)
        assert opt.param_groups[1]["lr"] == 0.5
        opt = of.build(
            main, [{"params": [model.weight]}, {"params": [model.bias], "optimizer": own} | stated]
        )
        assert opt.param_groups[1]["lr"] == 0.5
