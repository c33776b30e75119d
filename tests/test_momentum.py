"""A momentum that starts late, or pauses, against torch.optim."""

import numpy as np
import pytest
import torch
from drivers import ENGINES, on

import optfactory as of
from optfactory import registry
from optfactory.recipe.schedules import Schedule

MOMENTA = [0, 0, 0.9, 0.9, 0, 0.9, 0.9]
OPTIONS = {"SGD": {"lr": 1, "dampening": 0.5}, "RMSprop": {"lr": 1}}
# The last weight's buffer is a true zero when its first gradient comes, which is dampened.
GRADS = np.float32([[1, 0.5 + t, t > 4] for t in range(len(MOMENTA))])


def by_hand(make):
    """The weights after each update. `make(weight, old)` gives the optimizer for the next."""
    weight, opt, path = torch.nn.Parameter(torch.zeros(3)), None, []
    for momentum, grad in zip(MOMENTA, GRADS, strict=True):
        opt = make(weight, opt)
        opt.param_groups[0]["momentum"], weight.grad = momentum, torch.tensor(grad)
        opt.step()
        path.append(weight.tolist())
    return path


def with_torch(name):
    def make(weight, old):
        opt = old or getattr(torch.optim, name)([weight], **OPTIONS[name])
        if old and name == "RMSprop":  # It makes its buffer on the first update or never.
            opt.state[weight].setdefault("momentum_buffer", torch.zeros(3))
        return opt

    return by_hand(make)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("carry", [None, "state_dict", "file"])
@pytest.mark.parametrize(
    ("engine", "state_dtype", "limit"),
    [("fused", "float32", 1e-5), ("array", "float32", 1e-5), ("array", "int8", 0.02)],
)
def test_written_by_hand(name, carry, engine, state_dtype, limit, tmp_path):
    def make(weight, old):
        new = of.build(
            name.lower(), [weight], engine=engine, state_dtype=state_dtype, **OPTIONS[name]
        )
        if old and carry == "state_dict":
            new.load_state_dict(old.state_dict())
        elif old and carry == "file":
            of.save_state(old, tmp_path / "state")
            of.load_state(new, tmp_path / "state")
        return new if carry else old or new

    np.testing.assert_allclose(by_hand(make), with_torch(name), limit)


def _listed(xp, t, base, o):
    return sum(xp.where(xp.abs(t - at) < 0.5, float(x), 0.0) for at, x in enumerate(MOMENTA))


@on(ENGINES, "numpy-fused", "pytorch-array", "chainer-array", "jax", "keras", "mlx")
@pytest.mark.parametrize("name", OPTIONS)
def test_scheduled_and_resumed_after_every_update(backend, name, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    of.register("listed", Schedule(value=_listed, options={}))
    optimizer = {"name": name.lower(), "momentum": 0.9, **OPTIONS[name]}
    optimizer["convention"] = "torch" if name == "RMSprop" else None  # SGD's dampening suffices.
    recipe = {"optimizer": optimizer, "schedules": {"momentum": {"name": "listed"}}}
    driver = backend(recipe, {"w": np.zeros(3, "float32")})
    for grad, expected in zip(GRADS, with_torch(name), strict=True):
        driver.step({"w": grad})
        np.testing.assert_allclose(driver.weights()["w"], expected, 1e-5)
        driver.read(of.save_state, tmp_path / "state")
        driver.write(of.load_state, tmp_path / "state")


def test_torch_optim_takes_over_before_the_first_update():
    weight = torch.nn.Parameter(torch.zeros(1))
    options = {"lr": 1, "momentum": 0.9, "dampening": 0.5}
    saved, weight.grad = of.build("sgd", [weight], **options).state_dict(), torch.ones(1)
    for opt in (torch.optim.SGD([weight], **options), of.build("sgd", [weight], **options)):
        opt.load_state_dict(saved)
        opt.step()
    assert weight.item() == -2


def test_written_into_a_jax_state():
    import jax.numpy as jnp

    driver = ENGINES["jax"]("sgd", {"w": np.zeros(3, "float32")}, momentum=0.9, **OPTIONS["SGD"])
    for momentum, grad, expected in zip(MOMENTA, GRADS, with_torch("SGD"), strict=True):
        driver.state.hyperparams["momentum"] = jnp.float32(momentum)
        driver.step({"w": grad})
        np.testing.assert_allclose(driver.weights()["w"], expected, 1e-5)


@on(ENGINES, "pytorch-array", "jax")
def test_dampening_that_is_scheduled_from_zero_too(backend):
    rising = {"name": "linear", "total_steps": 1}
    schedules = {
        "momentum": rising | {"final_value": 0.9},
        "dampening": rising | {"final_value": 0.5},
    }
    driver = backend({"optimizer": "sgd", "schedules": schedules}, {"w": np.zeros(1, "float32")})
    for expected in (-1, -2, -3.4):
        driver.step({"w": np.ones(1, "float32")})
        assert driver.weights()["w"][0] == pytest.approx(expected)
