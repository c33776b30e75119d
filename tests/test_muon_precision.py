"""Muon's `ns_dtype`: which precision runs where, and what checkpoints hold of it."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from arrays import draw
from drivers import BACKENDS, on
from meta_tensors import metered_step
from trajectories import error, problem, run_ours, run_torch

import optfactory as of
from optfactory.backends.numpy.arrays import ARRAYS
from optfactory.options import Frozen
from optfactory.recipe.optimizer import parse_optimizer

SHAPES = {"a": (48, 80), "b": (48, 80), "tall": (96, 32)}


@on(BACKENDS)
def test_bfloat16_moves_a_step_by_a_few_percent(backend):
    start, steps = draw(SHAPES, 0, "f4"), {}
    for ns_dtype in "auto", "float32", "bfloat16":
        driver = backend("muon", start, lr=1.0, weight_decay=0.0, ns_dtype=ns_dtype)
        driver.step(draw(SHAPES, 1, "f4"))
        steps[ns_dtype] = {name: x - start[name] for name, x in driver.weights().items()}
    for name, exact in steps["float32"].items():
        np.testing.assert_array_equal(steps["auto"][name], exact)
        assert 1e-3 < np.linalg.norm(steps["bfloat16"][name] - exact) / np.linalg.norm(exact) < 0.03


def test_bfloat16_follows_torchs_muon():
    weights, grads = problem(SHAPES.values(), 10, dtype="float32")
    found = run_ours("muon", {"ns_dtype": "bfloat16"}, weights, grads, "pytorch")
    assert error(found, run_torch("Muon", {}, weights, grads), weights) < 0.01


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_numpy_rounds_as_bfloat16_does(dtype):

    x = (draw({"x": (999,)}, 0, "f4")["x"] * np.logspace(-20, 20, 999, dtype="f4")).astype(dtype)
    np.testing.assert_array_equal(ARRAYS.xp.narrowed(x), torch.tensor(x).bfloat16().double())


@pytest.mark.parametrize(
    ("ns_dtype", "weights", "products"),
    [
        ("auto", torch.float32, torch.bfloat16),
        ("auto", torch.float16, torch.bfloat16),
        ("auto", torch.float64, torch.float64),
        ("float32", torch.bfloat16, torch.float32),
    ],
)
def test_the_precision_on_a_device(ns_dtype, weights, products):
    meter = metered_step(partial(of.build, "muon", ns_dtype=ns_dtype), SHAPES.values(), weights)
    assert meter.product_dtypes == {products}


@pytest.mark.parametrize(("rows", "products"), [(128, 5 * 3), (1024, 7 + 7 + 3)])
def test_a_device_stays_on_the_gram_matrix_only_where_that_is_worth_more_calls(rows, products):
    meter = metered_step(partial(of.build, "muon"), [(rows, 4 * rows)] * 3)
    assert sum(name.endswith("mm") for name in meter.calls) == products
    assert meter.product_dtypes == {torch.bfloat16}


def test_jax_goes_by_its_default_device():
    import jax

    from optfactory.backends.jax_functions import FUNCTIONS

    with jax.default_device("gpu"):
        assert FUNCTIONS.is_accelerated()
        with jax.default_device(jax.devices("cpu")[0]):
            assert not FUNCTIONS.is_accelerated()


def test_equal_shapes_are_multiplied_in_one_batch():
    meter = metered_step(partial(of.build, "muon"), [(48, 80), (96, 32)] * 6)
    assert sum(name.endswith("mm") for name in meter.calls) == 2 * 5 * 3


def stepped(**options):
    weight = torch.tensor(draw(SHAPES, 0, "f4")["a"], requires_grad=True)
    weight.grad = weight.detach().cos()
    opt = of.build("muon", [weight], **options)
    opt.step()
    return opt, weight


def test_a_group_holds_the_option_only_when_it_is_chosen():
    opt, weight = stepped()
    assert "ns_dtype" not in opt.state_dict()["param_groups"][0] | opt.param_groups[0]
    narrow, narrow_weight = stepped(ns_dtype="bfloat16")
    opt.load_state_dict(copy.deepcopy(narrow.state_dict()))
    weight.data.copy_(narrow_weight)
    opt.step()
    narrow.step()
    assert torch.equal(weight, narrow_weight)


def test_a_pickle_from_before_the_option_gains_it_in_its_place():
    spec = parse_optimizer("muon", allow_imports=False)[0]
    rebuild, (name, options, convention) = spec.__reduce__()
    older = Frozen({key: value for key, value in options.items() if key != "ns_dtype"})
    assert list(rebuild(name, older, convention).options.items()) == list(options.items())
