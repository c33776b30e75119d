"""ASGD's and Rprop's weights and state against torch.optim's."""

import copy

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from trajectories import error, problem, run_ours, run_torch

import optfactory as of

CASES = {
    "ASGD": {"lr": 0.1, "lambd": 0.05, "alpha": 0.6, "t0": 4, "weight_decay": 0.1},
    "Rprop": {"lr": 0.02, "etas": (0.4, 1.5), "step_sizes": (1e-3, 0.05), "maximize": True},
}
NAMES = pytest.mark.parametrize("name", CASES)


def train(opt, steps):
    """The rate halves every third step, and the second parameter misses gradients."""
    first, second = opt.param_groups[0]["params"]
    for step in steps:
        torch.manual_seed(step)
        first.grad, second.grad = torch.randn(5, 3), torch.randn(4) if step % 4 > 1 else None
        opt.param_groups[0]["lr"] = 0.03 / 2 ** (step // 3)
        opt.step()
    return opt


def fresh():
    return [torch.ones(5, 3, requires_grad=True), torch.ones(4, requires_grad=True)]


def assert_same(found, expected, **tolerance):
    for ours, theirs in zip(*(x.param_groups[0]["params"] for x in (found, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, **tolerance)
        torch.testing.assert_close(
            found.state[ours], expected.state[theirs], check_dtype=False, rtol=1e-5, atol=1e-6
        )


@NAMES
@pytest.mark.parametrize("way", [{"engine": "array"}, {"engine": "fused"}, {"capturable": True}])
def test_state_equals_torchs_under_a_changing_rate(name, way):
    expected = train(getattr(torch.optim, name)(fresh(), **CASES[name]), range(20))
    assert_same(train(of.build(name, fresh(), **CASES[name], **way), range(20)), expected)


@NAMES
@pytest.mark.parametrize("scale", [1.0, 1e-6])
def test_float64_weights_equal_torchs(name, scale):
    weights, grads = problem([(4, 3), ()], 200, scale)
    found = run_ours(name.lower(), CASES[name], weights, grads, engine="array")
    assert error(found, run_torch(name, CASES[name], weights, grads), weights) < 1e-9


@NAMES
def test_a_run_passes_to_torch_and_back(name):
    native, params = getattr(torch.optim, name), fresh()
    opt = train(of.build(name, params, **CASES[name]), range(7))
    for follower, steps in (native(params), range(7, 13)), (of.build(name, params), range(13, 20)):
        follower.load_state_dict(copy.deepcopy(opt.state_dict()))
        opt = train(follower, steps)
    assert_same(opt, train(native(fresh(), **CASES[name]), range(20)))


@pytest.mark.parametrize(("name", "slot"), [("ASGD", "ax"), ("Rprop", "step_size")])
def test_int8_state_leaves_what_would_drift_exact(name, slot):
    opts = [
        train(of.build(name, fresh(), **CASES[name], state_dtype=dtype), range(20))
        for dtype in ("int8", "float32")
    ]
    found, expected = (opt.state[opt.param_groups[0]["params"][0]][slot] for opt in opts)
    torch.testing.assert_close(found, expected)


def on_jax(optimizer, grads, groups=()):
    params = {"layers": {"w": jnp.ones(grads.shape[1:])}}
    tx = of.build({"optimizer": optimizer, "groups": list(groups)}, params)
    state = tx.init(params)
    for grad in grads:
        updates, state = tx.update({"layers": {"w": grad}}, state, params)
        params = optax.apply_updates(params, updates)
    return params["layers"]["w"]


def test_a_stack_under_layer_decay_gets_rprop_and_is_refused_by_asgd():
    grads = np.random.default_rng(0).normal(size=(6, 2, 4, 3)).astype("float32")
    decay = [{"stack": "layers", "layer_decay": 0.5}]
    found = on_jax("rprop", grads, decay)
    for layer, rate in enumerate([0.005, 0.01]):
        expected = on_jax({"name": "rprop", "lr": rate}, grads[:, layer])
        np.testing.assert_allclose(found[layer], expected, 1e-5)
    with pytest.raises(of.OptFactoryError, match="layer_decay"):  # It keeps one rate a tensor.
        on_jax("asgd", grads, decay)


@pytest.mark.parametrize("name", ["ASGD", "Rprop"])
def test_torch_takes_a_state_that_has_not_stepped_at_the_rate_that_was_set_since(name):
    results = []
    for loads in False, True:
        param = torch.ones(2, requires_grad=True)
        ours, theirs = of.build(name, [param], lr=0.1), getattr(torch.optim, name)([param], lr=0.01)
        ours.param_groups[0]["lr"], param.grad = 0.01, torch.ones(2)
        if loads:
            theirs.load_state_dict(ours.state_dict())
        theirs.step()
        results.append(param)
    torch.testing.assert_close(*results)
