import os

import jax
import numpy as np
import optax
import pytest
import pytorch_optimizer
import torch

import optfactory as of
from optfactory.testing.conformance import rule_checks

os.environ.setdefault("KERAS_BACKEND", "jax")

RULES = ("ademamix", "adan", "adopt", "mars", "normuon")
BACKENDS = ("numpy", "pytorch", "chainer", "jax", "keras")
CHECKS = [check for name in RULES for check in rule_checks(name, BACKENDS)]
RANDOM = np.random.default_rng(0)
START = RANDOM.normal(size=(4, 6))
# Each row has its own scale, down to that of eps.
GRADIENTS = RANDOM.normal(size=(30, 4, 6)) * np.array([[1.0], [1e-3], [1e-6], [1e-8]])


def ours(spec, **options):
    weights = {"w": START.copy()}
    opt = of.build(spec, weights, engine="array", **options)
    for gradient in GRADIENTS:
        opt.step({"w": gradient})
    return weights["w"] - START


def with_torch(make, **options):
    weight = torch.nn.Parameter(torch.tensor(START))
    opt = make([weight], **options)
    for gradient in GRADIENTS:
        weight.grad = torch.tensor(gradient)
        opt.step()
    return weight.detach().numpy() - START


def with_optax(make, **options):
    with jax.enable_x64():
        opt, weight = make(**options), jax.numpy.asarray(START)
        state, update = opt.init(weight), jax.jit(opt.update)
        for gradient in GRADIENTS:
            change, state = update(gradient, state, weight)
            weight = weight + change
        return np.asarray(weight) - START


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_conformance(check):
    check()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (optax.contrib.ademamix, {}),
        (optax.contrib.ademamix, {"b3": 0.99, "alpha": 2.0, "weight_decay": 0.1, "eps_root": 1e-9}),
        (optax.adan, {}),
        (optax.adan, {"b2": 0.8, "weight_decay": 0.1}),
        (optax.contrib.adopt, {}),
        (optax.contrib.adopt, {"nesterov": True, "b2": 0.9}),
        (optax.contrib.adopt, {"use_clipping": False}),
    ],
)
def test_agrees_with_optax(make, options):
    got = ours(make.__name__, convention="optax", learning_rate=0.01, **options)
    # Optax takes ADOPT's limit in float32.
    np.testing.assert_allclose(got, with_optax(make, learning_rate=0.01, **options), 1e-6, 1e-9)


@pytest.mark.parametrize("make", [optax.contrib.ademamix, optax.contrib.adopt])
def test_defaults_are_also_those_of_optax(make):
    wanted = with_optax(make, learning_rate=1e-3)
    np.testing.assert_allclose(ours(make.__name__), wanted, 1e-6, 1e-9)


@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize(
    ("name", "own", "theirs"),
    [
        ("AdEMAMix", {}, {"weight_decouple": True}),
        ("AdEMAMix", {"decoupled_weight_decay": False}, {}),
        ("Adan", {}, {}),
        ("Adan", {"no_prox": True}, {"weight_decouple": True}),
        ("ADOPT", {"use_clipping": False}, {"clip_lambda": None}),
        # The library counts the limit's steps from 1, where Optax counts from 0.
        ("ADOPT", {}, {"clip_lambda": lambda step: (step - 1) ** 0.25}),
    ],
)
def test_agrees_with_pytorch_optimizer(name, own, theirs, decay):
    wanted = with_torch(getattr(pytorch_optimizer, name), weight_decay=decay, **theirs)
    np.testing.assert_allclose(ours(name, weight_decay=decay, **own), wanted, 1e-9, 1e-14)


def test_the_schedules_give_the_warm_up_of_ademamix():
    schedules = {
        "alpha": {"name": "constant", "warmup_steps": 20},
        "beta3": {"name": "half_life", "warmup_steps": 20},
    }
    wanted = with_torch(pytorch_optimizer.AdEMAMix, t_alpha_beta3=20)
    got = ours({"optimizer": "ademamix", "schedules": schedules})
    np.testing.assert_allclose(got, wanted, 1e-9, 1e-14)


def test_half_life_traces():
    schedules = {"beta3": {"name": "half_life", "warmup_steps": 20}}
    recipe = {"optimizer": "ademamix", "schedules": schedules}
    got = with_optax(lambda: of.build(recipe, jax.numpy.asarray(START)))
    np.testing.assert_allclose(got, ours(recipe), 1e-9, 1e-14)


@pytest.mark.parametrize("name", RULES[:-1])
def test_runs_fused_by_default(name):
    model = torch.nn.Linear(2, 2)
    opt = of.build(name, model)
    model(torch.ones(2)).sum().backward()
    opt.step()
    assert "array" not in {engine for engine, _ in of.engine_report(opt).values()}
