"""MARS and NorMuon against independent implementations. test_extras.py has their conformance."""

import sys
import warnings
from functools import partial
from importlib import import_module, metadata
from types import ModuleType

import jax
import numpy as np
import pytest
import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer.muon import normuon as their_normuon

import optfactory as of
from optfactory.errors import ArgumentError

SHAPES = {"wide": (4, 6), "tall": (7, 3), "conv": (5, 2, 3, 3), "bias": (4,)}


def drawn(seed, scale=1.0):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape) * scale for name, shape in SHAPES.items()}


# MARS clips the larger gradients, and leaves the smaller ones.
GRADIENTS = [drawn(1 + step, [1.0, 0.02, 0.01][step % 3]) for step in range(12)]


def moved(make, gradients=GRADIENTS, decay=1.0):
    """The change of each weight, while a scheduler multiplies the rates by `decay` each step."""
    params = {name: torch.nn.Parameter(torch.tensor(x)) for name, x in drawn(0).items()}
    opt = make(params)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, decay)
    for grads in gradients:
        for name, grad in grads.items():
            params[name].grad = torch.tensor(grad)
        opt.step()
        scheduler.step()
    return {name: params[name].detach() - torch.tensor(x) for name, x in drawn(0).items()}


def ours(spec, **options):
    return lambda params: of.build(spec, params, **options)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.01, "betas": (0.8, 0.9), "gamma": 0.1, "weight_decay": 0.2},
        {"lr_1d": 0.02, "betas_1d": (0.7, 0.8), "weight_decay_1d": 0.3},
        {"optimize_1d": True, "lr": 0.01, "weight_decay": 0.2},
    ],
    ids=str,
)
def test_mars_agrees_with_pytorch_optimizer(options, monkeypatch):
    # It adds eps ahead of the bias correction, where the authors add it after, and 1e-15 to v.
    root = partial(pytorch_optimizer.MARS.apply_ams_bound, exp_avg_sq_eps=0.0)
    monkeypatch.setattr(pytorch_optimizer.MARS, "apply_ams_bound", staticmethod(root))

    def theirs(params):
        return pytorch_optimizer.MARS(params.values(), eps=1e-30, foreach=False, **options)

    found = moved(ours("mars", eps=1e-30, **options), decay=0.9)
    assert_close(found, moved(theirs, decay=0.9))


@pytest.fixture
def timm_mars(monkeypatch):
    """Skips timm's `__init__`, which needs torchvision."""
    package = ModuleType("timm_optim")
    package.__path__ = [str(metadata.distribution("timm").locate_file("timm/optim"))]
    monkeypatch.setitem(sys.modules, "timm_optim", package)
    return import_module("timm_optim.mars").Mars


def test_mars_agrees_with_timm_but_for_its_first_step(timm_mars):
    """timm leaves the first gradient uncorrected, which is the same once that is clipped."""
    shared = {"betas": (0.9, 0.99), "betas_1d": (0.8, 0.9), "weight_decay": 0.1, "eps": 1e-3}
    wanted = moved(lambda params: timm_mars(params.values(), lr_1d_factor=2.0, **shared))
    assert_close(moved(ours("mars", lr_1d=6e-3, **shared)), wanted)


def test_mars_without_correction_or_clipping_is_amsgrad():
    small = [drawn(step, 0.03 / (1 + step)) for step in range(12)]
    shared = {"lr": 0.01, "betas": (0.9, 0.5), "weight_decay": 0.1, "amsgrad": True}
    vectors = {"lr_1d": 0.01, "betas_1d": (0.9, 0.5)}
    wanted = moved(lambda params: torch.optim.AdamW(params.values(), **shared), small)
    assert_close(moved(ours("mars", gamma=0, **shared, **vectors), small), wanted)


def test_a_schedule_moves_the_vectors_rate_in_proportion():
    optimizer = {"name": "mars", "lr": 0.01, "lr_1d": 0.002}
    recipe = {"optimizer": optimizer, "schedule": {"name": "exponential", "gamma": 0.9}}
    params = {name: torch.nn.Parameter(torch.tensor(x)) for name, x in drawn(0).items()}
    opt = of.build(recipe, params)
    opt.step()
    assert [group["lr"] for group in opt.param_groups] == pytest.approx([0.009, 0.0018])


@pytest.mark.parametrize("own", [{"optimize_1d": True}, {"lr_1d": 0.02, "betas_1d": (0.5, 0.6)}])
def test_a_group_sets_what_its_vectors_get(own):
    wanted = moved(ours("mars", **own))
    assert_close(moved(ours({"optimizer": "mars", "groups": [{"match": "bias", **own}]})), wanted)
    assert_close(moved(lambda p: of.build("mars", [{"params": p.values(), **own}])), wanted)


def test_mars_needs_no_names_and_takes_its_authors_words():
    with warnings.catch_warnings(action="error"):
        params = torch.nn.Linear(2, 2).parameters()
        opt = of.build("mars", params, is_approx=True, mars_type="mars-adamw")
    assert len(opt.param_groups) == 2


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"optimizer": {"name": "mars", "is_approx": False}}, "two gradients"),
        ({"optimizer": {"name": "mars", "mars_type": "mars-lion"}}, "mars_type"),
        ({"optimizer": "mars", "schedules": {"lr_1d": "constant"}}, "lr_1d"),
    ],
)
def test_what_mars_cannot_honour_is_refused(recipe, cause):
    with pytest.raises(ArgumentError, match=cause):
        of.load_recipe(recipe)


def their_groups(params):
    matrices = [x for x in params.values() if x.ndim > 1]
    return [{"params": matrices, "use_muon": True}, {"params": [params["bias"]], "use_muon": False}]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.05, "momentum": 0.8, "beta2": 0.5, "weight_decay": 0.1, "nesterov": False},
        {"ns_steps": 3, "eps": 1e-3, "adamw_lr": 0.01, "adamw_betas": (0.5, 0.6), "adamw_wd": 0.1},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:These parameters have no names")
def test_normuon_agrees_with_pytorch_optimizer(options, monkeypatch):
    def theirs(params):
        return pytorch_optimizer.NorMuon(their_groups(params), foreach=False, **options)

    # It iterates in bfloat16 unless it is told otherwise.
    narrow = moved(theirs)
    wide = partial(their_normuon.zero_power_via_newton_schulz_5, dtype=torch.float64)
    monkeypatch.setattr(their_normuon, "zero_power_via_newton_schulz_5", wide)
    assert_close(found := moved(ours("normuon", **options)), moved(theirs))
    assert all((found[k] - x).norm() < 0.05 * x.norm() for k, x in narrow.items())
    assert_close(moved(lambda p: of.build("normuon", their_groups(p), **options)), found)


def test_normuon_balances_the_outputs_of_each_layer_of_a_flax_stack():
    grads = np.random.default_rng(0).normal(size=(3, 2, 4, 6)).astype("float32")
    stack = {"kernel": jax.numpy.zeros((2, 4, 6))}
    recipe = {"optimizer": "normuon", "groups": [{"match": "kernel", "stack": "layers"}]}
    tx, layers = of.build(recipe, stack), {"a": np.zeros((6, 4)), "b": np.zeros((6, 4))}
    state, opt, total = tx.init(stack), of.build("normuon", layers), 0
    for grad in grads:
        change, state = tx.update({"kernel": grad}, state, stack)
        total += change["kernel"]
        opt.step({"a": grad[0].T, "b": grad[1].T})
    np.testing.assert_allclose(total, np.stack([layers["a"].T, layers["b"].T]), atol=1e-6)
