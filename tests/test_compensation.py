"""The remainder that 16-bit weights keep, when the weights change behind the optimizer's back."""

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
import torch
from drivers import ENGINES, on, slots_of

import optfactory as of

CASES = [
    ("pytorch-fused", "bfloat16", "float32"),
    ("pytorch-fused", "float16", "int8"),
    ("pytorch-array", "bfloat16", "float32"),
    ("pytorch-array", "float16", "float32"),
    ("pytorch-array", "bfloat16", "bfloat16"),
    ("numpy-array", "bfloat16", "int8"),
    ("chainer-array", "float16", "float32"),
    ("jax", "bfloat16", "float32"),
    ("jax", "float16", "bfloat16"),
    ("keras", "float16", "float32"),
    ("mlx", "bfloat16", "float32"),
]


class Weights:
    """One 16-bit vector, with its optimizer."""

    def __init__(self, backend, dtype, values, optimizer, **recipe):
        self.dtype, recipe = dtype, {"optimizer": optimizer, **recipe}
        self.driver = ENGINES[backend](recipe, {"w": np.array(values, "float32")}, dtype)

    def step(self, grad):
        self.driver.step({"w": np.array(grad, "float32")})
        return self.driver.weights()["w"].astype("float32").tolist()

    def overwrite(self, values):
        driver, values = self.driver, np.array(values, "float32")
        if hasattr(driver, "variables"):
            driver.variables["w"].assign(values)
        elif not hasattr(driver, "backend"):  # JAX's and MLX's arrays are replaced.
            old = driver.params["w"]
            driver.params["w"] = old.__array_namespace__().array(values).astype(old.dtype)
        elif driver.backend == "pytorch":
            driver.params["w"].data.copy_(torch.tensor(values))
        else:
            getattr(driver.params["w"], "array", driver.params["w"])[...] = values


@pytest.mark.parametrize(("backend", "dtype", "state_dtype"), CASES)
def test_a_remainder_does_not_outlive_its_weight(backend, dtype, state_dtype):
    sgd = {"name": "sgd", "lr": 1}
    weights = Weights(backend, dtype, [1000] * 6, sgd, state_dtype=state_dtype)
    assert weights.step([-0.1875] * 6) == [1000] * 6
    overwritten = [0, 1, -0.5, 2.0**-20, 1000, 1000]
    weights.overwrite(overwritten)
    assert weights.step([0] * 6) == overwritten
    # The last two were written with their own values, so they keep their remainders.
    assert slots_of(weights.driver)["w"]["compensation"].tolist() == [0] * 4 + [0.1875] * 2


@pytest.mark.parametrize(("backend", "dtype", "state_dtype"), CASES)
def test_an_infinite_weight_stays_so(backend, dtype, state_dtype):
    adamw = {"name": "adamw", "lr": 0.25, "weight_decay": 0.01}
    weights = Weights(backend, dtype, [-np.inf, np.inf, 0], adamw, state_dtype=state_dtype)
    weights.step([0, 1, 0])
    assert weights.step([0, 1, 0]) == [-np.inf, np.inf, 0]
    assert np.isfinite(slots_of(weights.driver)["w"]["compensation"]).all()


@on(ENGINES, "pytorch-fused", "pytorch-array", "jax")
@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_no_decay_leaves_an_infinite_float32_weight_alone(backend, name):
    driver = backend(name, {"w": np.array([-np.inf], "float32")}, weight_decay=0)
    driver.step({"w": np.zeros(1, "float32")})
    assert driver.weights()["w"] == -np.inf


@pytest.mark.parametrize("backend", ["pytorch-fused", "pytorch-array", "numpy-array", "jax"])
def test_float16_at_both_ends_of_its_range(backend):
    weights = Weights(backend, "float16", [65000, 65000, 0], {"name": "sgd", "lr": 0.125})
    for _ in range(16):
        found = weights.step([-60000, -60000, -(2.0**-24)])
    assert found == [np.inf, np.inf, 2.0**-23]
    weights.overwrite([np.inf, 1, 0])
    assert weights.step([0, 0, 0]) == [np.inf, 1, 0]


@pytest.mark.parametrize("backend", ["pytorch-fused", "numpy-array", "jax"])
def test_good_weights_replace_ones_that_became_nan(backend):
    weights = Weights(backend, "bfloat16", [1], {"name": "sgd", "lr": 1}, nonfinite="allow")
    assert np.isnan(weights.step([np.nan]))
    weights.overwrite([1])
    assert weights.step([0.5]) == [0.5]


@pytest.mark.parametrize("backend", ["pytorch-fused", "pytorch-array", "numpy-array", "jax"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_each_weight_is_a_float32_copy_rounded(backend, dtype):
    """Steps from far below a weight's spacing to far above the weight, and powers of two."""
    rng = np.random.default_rng(0)

    def draw(low, high):
        values = rng.choice([-1, 1], 500) * 2.0 ** np.round(rng.uniform(low, high, 500), 1)
        return values.astype(dtype).astype("float32")

    master = draw(-20, 8)
    weights = Weights(backend, dtype, master, {"name": "sgd", "lr": 1})
    for _ in range(20):
        master = master - (grad := draw(-24, 4))
        found = weights.step(grad)
        if backend == "jax":  # A 16-bit update may miss by a little, which the next one makes up.
            found = weights.step(np.zeros(500))
        assert found == master.astype(dtype).astype("float32").tolist()


@pytest.mark.parametrize("backend", ["pytorch-fused", "pytorch-array", "jax"])
def test_float16_gradients_are_summed_and_clipped_in_float32(backend):
    sgd, clip = {"name": "sgd", "lr": 1}, {"norm": 5}
    weights = Weights(backend, "float16", [0, 0], sgd, accumulate=2, clip=clip)
    weights.step([48000, 64000])
    assert weights.step([48000, 64000]) == [-3, -4]


@pytest.mark.parametrize("engine", ["fused", "array"])
@pytest.mark.parametrize("between", [torch.float32, torch.float16])
def test_a_model_is_cast_and_cast_back(engine, between):
    model = torch.nn.Linear(1, 1, bias=False).bfloat16()
    torch.nn.init.constant_(model.weight, 100)
    opt = of.build("sgd", model, lr=1, engine=engine)
    for dtype, grad, expected in [(torch.bfloat16, -0.1875, 100), (between, 99, None)]:
        model.to(dtype).weight.grad = torch.full((1, 1), grad, dtype=dtype)
        opt.step()
        assert expected in (None, model.weight.item())
    assert ("compensation" in opt.state[model.weight]) == (between == torch.float16)
    before = model.bfloat16().weight.item()
    model.weight.grad = torch.zeros_like(model.weight)
    opt.step()
    assert model.weight.item() == before == 1


def test_weights_that_diverged_can_be_rolled_back():
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    opt = of.build("sgd", [weight], engine="fused")
    for grad in (torch.nan, 0):
        weight.data.fill_(1)
        weight.grad = torch.full_like(weight, grad)
        opt.step()
    assert weight.item() == 1
