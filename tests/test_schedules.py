import math

import jax
import optax
import pytest
import torch
from torch.optim import lr_scheduler as peers

import optfactory as of


def rates(schedule, count=40, **run):
    recipe = of.load_recipe({"optimizer": {"name": "sgd", "lr": 0.5}, "schedule": schedule}, **run)
    assert of.load_recipe(recipe.to_dict()) == recipe
    return [recipe.lr_at(t) for t in range(count)]


def in_sequence(opt):
    first, second = peers.LinearLR(opt, 0.1, 1.0, 8), peers.CosineAnnealingLR(opt, 32)
    return peers.SequentialLR(opt, [first, second], [8])


RAMP = {"name": "linear", "steps": 8, "start_value": 0.05, "final_value": 0.5}


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        ({"name": "constant", "warmup_steps": 5}, lambda o: peers.LinearLR(o, 0.2, 1.0, 4)),
        (
            {"name": "linear", "total_steps": 30, "min_lr": 0.1},
            lambda o: peers.LinearLR(o, 1, 0.2, 30),
        ),
        (
            {"name": "polynomial", "total_steps": 30, "power": 2},
            lambda o: peers.PolynomialLR(o, 30, 2),
        ),
        ({"name": "cosine", "min_lr": 0.1}, lambda o: peers.CosineAnnealingLR(o, 40, 0.1)),
        ({"name": "cosine-restarts", "T_0": 7}, lambda o: peers.CosineAnnealingWarmRestarts(o, 7)),
        (
            {"name": "cosine_restarts", "cycle_steps": 1, "cycle_growth": 3, "min_lr": 0.1},
            lambda o: peers.CosineAnnealingWarmRestarts(o, 1, 3, 0.1),
        ),
        ({"name": "exponential", "gamma": 0.9}, lambda o: peers.ExponentialLR(o, 0.9)),
        ({"name": "step", "step_size": "1 epoch"}, lambda o: peers.StepLR(o, 7)),
        ({"name": "multi_step", "milestones": [3, "50%"]}, lambda o: peers.MultiStepLR(o, [3, 20])),
        ("one_cycle", lambda o: peers.OneCycleLR(o, 0.5, 40)),
        (
            {"name": "one_cycle", "shape": "linear", "pct_start": 0.33},
            lambda o: peers.OneCycleLR(o, 0.5, 40, pct_start=0.33, anneal_strategy="linear"),
        ),
        ({"name": "sequence", "phases": [RAMP, {"name": "cosine"}]}, in_sequence),
    ],
)
def test_against_pytorch(schedule, peer):
    opt = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler, expected = peer(opt), []
    for _ in range(40):
        expected.append(opt.param_groups[0]["lr"])
        opt.step()
        scheduler.step()
    assert rates(schedule, total_steps=40, steps_per_epoch=7) == pytest.approx(expected, abs=1e-12)


def test_warmup_stable_decay_against_optax():
    parts = [optax.linear_schedule(0.1, 0.5, 4), optax.cosine_decay_schedule(0.5, 10, 0.2)]
    with jax.enable_x64():
        expected = [float(optax.join_schedules(parts, [20])(t)) for t in range(40)]
    schedule = {"warmup_steps": 5, "decay_steps": 10, "shape": "cosine", "min_lr": 0.1}
    found = rates({"name": "warmup_stable_decay", **schedule}, total_steps=30)
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        (
            {"name": "cosine", "warmup_from": 0.1, "warmup_steps": 5, "min_lr": 0.01},
            optax.warmup_cosine_decay_schedule(0.1, 0.5, 5, 30, 0.01),
        ),
        ({"name": "cosine", "min_lr": 0.1}, optax.cosine_decay_schedule(0.5, 30, 0.2)),
        ({"name": "linear", "min_lr": 0.1}, optax.linear_schedule(0.5, 0.1, 30)),
        (
            {"name": "exponential", "decay_steps": 7, "gamma": 0.9},
            optax.exponential_decay(0.5, 7, 0.9),
        ),
    ],
)
def test_the_manuals_translations_of_optax_schedules(schedule, peer):
    expected = peer(jax.numpy.arange(40)).tolist()
    assert rates(schedule, total_steps=30) == pytest.approx(expected, rel=1e-5)


def test_noam_and_inverse_sqrt_against_the_transformer_papers_formula():
    paper = [512**-0.5 * min(n**-0.5, n * 9**-1.5) for n in range(1, 41)]
    noam = rates({"name": "noam", "warmup_steps": 9, "model_size": 512})
    assert noam == pytest.approx([0.5 * rate for rate in paper])
    inverse = rates({"name": "inverse_sqrt", "warmup_steps": 9})
    assert inverse == pytest.approx([0.5 * rate / max(paper) for rate in paper])


@pytest.mark.parametrize("name", ["cosine", "linear", "polynomial"])
def test_the_ends_of_a_run(name):
    schedule = {"name": name, "total_steps": 4, "min_lr": 0.1}
    assert rates(schedule, 6)[::4] + rates(schedule, 6)[5:] == pytest.approx([0.5, 0.1, 0.1])
    assert rates(schedule | {"warmup_steps": 4}, 6) == pytest.approx(
        [0.125, 0.25, 0.375, 0.5, 0.1, 0.1]
    )


@pytest.mark.parametrize("total", [1, 2, 3])
def test_a_tiny_one_cycle_is_finite(total):
    assert all(map(math.isfinite, rates("one_cycle", total_steps=total)))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("cosine", "needs total_steps"),
        ({"name": "constant", "warmup_steps": "10%"}, "needs total_steps"),
        ({"name": "constant", "warmup_steps": "2 epochs"}, "needs steps_per_epoch"),
        ({"name": "constant", "warmup_steps": 0.1}, "'10%'"),
        ({"name": "cosine", "warmup_steps": 5, "total_steps": 4}, "more than total_steps"),
        ({"name": "cosin"}, "schedule.name.*Did you mean 'cosine'"),
        ({"name": "step"}, "Missing 'step_size'"),
        ({"name": "sequence", "phases": [{"name": "constant"}] * 2}, r"phases\[0\].steps"),
        ({"name": "sequence", "phases": [{"name": "plateau"}]}, "follows a metric"),
    ],
)
def test_what_is_missing_is_asked_for_by_name(schedule, message):
    with pytest.raises(of.OptFactoryError, match=message):
        rates(schedule)


def test_a_cycle_that_ends_between_two_updates_restarts_at_the_later():
    schedule = {"name": "cosine_restarts", "cycle_steps": 2, "cycle_growth": 1.7}
    recipe = of.load_recipe({"optimizer": "sgd", "schedule": schedule})
    # The second cycle runs from 2 to 5.4.
    assert recipe.lr_at(5) == pytest.approx((1 + math.cos(math.pi * 3 / 3.4)) / 2)
    assert recipe.lr_at(2) == 1 and recipe.lr_at(6) > 0.9
