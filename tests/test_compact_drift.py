"""Rules whose compact state would diverge if each slot were simply rounded."""

import numpy as np
import pytest
import torch
from drivers import ENGINES, on, slots_of

import optfactory as of
from optfactory.errors import StateError
from optfactory.testing.conformance.compact import gradient_streams

CODES = ["bfloat16", "int8"]
CENTERED = {"name": "rmsprop", "lr": 1e-4, "rho": 0.95, "centered": True}
STEADY = gradient_streams(120)["steady"].astype("float32")
ZEROS = {"w": np.zeros(STEADY.shape[1], "float32")}


def trained(backend, optimizer, state_dtype, grads):
    driver = backend({"optimizer": optimizer, "state_dtype": state_dtype}, ZEROS)
    driver.run([{"w": grad} for grad in grads])
    return driver


def gap(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("state_dtype", CODES)
def test_centered_rmsprop_fits_a_regression(state_dtype):
    def loss_after(make):
        torch.manual_seed(0)
        x, model = torch.randn(256, 8), torch.nn.Linear(8, 1)
        y, opt = x @ torch.randn(8, 1) + torch.randn(256, 1), make(model.parameters())
        for _ in range(1000):
            opt.zero_grad()
            (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
            opt.step()
        return loss.item()

    expected = loss_after(lambda p: torch.optim.RMSprop(p, 1e-4, alpha=0.95, centered=True))
    found = loss_after(lambda p: of.build({"optimizer": CENTERED}, p, state_dtype=state_dtype))
    assert found == pytest.approx(expected, rel=0.02)


@on(ENGINES, "pytorch-fused", "pytorch-array", "chainer-array", "jax", "keras")
@pytest.mark.parametrize(("state_dtype", "limit"), [("bfloat16", 0.01), ("int8", 0.15)])
def test_centered_rmsprop_on_steady_gradients(backend, state_dtype, limit, tmp_path):
    """It follows float32 state, shows the same mean square, and resumes exactly."""
    expected = trained(ENGINES["numpy-array"], CENTERED, "float32", STEADY)
    first = trained(backend, CENTERED, state_dtype, STEADY)
    assert gap(first.weights()["w"], expected.weights()["w"]) < limit
    assert gap(*(slots_of(each)["w"]["square_avg"] for each in (first, expected))) < limit
    first.read(of.save_state, tmp_path / "state")
    second = backend({"optimizer": CENTERED, "state_dtype": state_dtype}, first.weights())
    second.write(of.load_state, tmp_path / "state")
    for each in (first, second):
        each.run([{"w": grad} for grad in STEADY[:5]])
    assert second.weights()["w"].tobytes() == first.weights()["w"].tobytes()


def test_the_variance_survives_each_change_of_state_dtype():
    def variance(driver):
        slots = slots_of(driver)["w"]
        return slots["square_avg"] - slots["grad_avg"].astype(float) ** 2

    source = trained(ENGINES["pytorch-array"], CENTERED, "float32", STEADY)
    expected = variance(source)
    for state_dtype in ("int8", "bfloat16", "int8", "float32", "bfloat16", "float32"):
        target = ENGINES["pytorch-array"]({"optimizer": CENTERED}, ZEROS, state_dtype=state_dtype)
        target.opt.load_state_dict(source.opt.state_dict())
        np.testing.assert_allclose(variance(source := target), expected, 0.1)


@pytest.mark.parametrize("state_dtype", CODES)
def test_centering_is_switched_off_mid_run(state_dtype):
    moved = []
    for each in ("float32", state_dtype):
        driver = trained(ENGINES["pytorch-array"], CENTERED, each, STEADY)
        driver.opt.param_groups[0]["centered"], before = False, driver.weights()["w"].copy()
        driver.run([{"w": grad} for grad in STEADY[:5]])
        moved.append(driver.weights()["w"] - before)
    assert gap(*moved) < 0.1


@on(ENGINES, "numpy-fused", "jax")
def test_a_slow_average_does_not_grow_in_int8(backend, tmp_path):
    sgd = {"name": "sgd", "momentum": 0.9999}
    grads = gradient_streams(10_000)["noisy"].astype("float32")
    expected = 0.9999 ** np.arange(len(grads))[::-1] @ grads
    driver = trained(backend, sgd, "int8", grads)
    found = slots_of(driver)["w"]["momentum_buffer"]
    # Rounding leaves noise in each value, but none of it may point one way.
    assert found @ expected / (expected @ expected) == pytest.approx(1, abs=0.08)
    driver.read(of.save_state, tmp_path / "state")
    driver.write(of.load_state, tmp_path / "state")
    assert slots_of(driver)["w"]["momentum_buffer"].tobytes() == found.tobytes()


def test_torch_optim_cannot_take_a_variance_for_a_mean_square():
    driver = trained(ENGINES["pytorch-array"], CENTERED, "bfloat16", STEADY[:2])
    with pytest.raises(StateError, match="torch.optim cannot read"):
        torch.optim.RMSprop(driver.params.values()).load_state_dict(driver.opt.state_dict())
