"""What 16-bit weights keep of small updates, even if they change behind the optimizer's back."""

from functools import partial

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
import torch
from drivers import ENGINES, on, slots_of
from trajectories import master_weights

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
def test_a_code_cannot_move_an_overwritten_weight(backend, dtype, state_dtype):
    sgd = {"name": "sgd", "lr": 1}
    weights = Weights(backend, dtype, [1000] * 6, sgd, state_dtype=state_dtype)
    assert weights.step([-0.1875] * 6) == [1000] * 6
    overwritten = [0, 1, -0.5, 2.0**-20, 1000, 1000]
    weights.overwrite(overwritten)
    assert weights.step([0] * 6) == overwritten
    exact = master_weights(overwritten, slots_of(weights.driver)["w"]["compensation"], dtype)
    # The last two were written with their own values, so they lose nothing.
    assert exact.astype(dtype).tolist() == overwritten and exact[4:].tolist() == [1000.1875] * 2


@pytest.mark.parametrize(("backend", "dtype", "state_dtype"), CASES)
def test_an_infinite_weight_stays_so(backend, dtype, state_dtype):
    adamw = {"name": "adamw", "lr": 0.25, "weight_decay": 0.01}
    weights = Weights(backend, dtype, [-np.inf, np.inf, 0], adamw, state_dtype=state_dtype)
    weights.step([0, 1, 0])
    assert weights.step([0, 1, 0]) == [-np.inf, np.inf, 0]
    weights.overwrite([1, 1, 1])
    assert np.isfinite(weights.step([0, 0, 0])).all()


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


@pytest.mark.parametrize("backend", ["pytorch-fused", "pytorch-array", "numpy-array", "jax"])
def test_good_weights_replace_ones_that_became_nan(backend):
    weights = Weights(backend, "bfloat16", [1], {"name": "sgd", "lr": 1}, nonfinite="allow")
    assert np.isnan(weights.step([np.nan]))
    weights.overwrite([1])
    assert weights.step([0.5]) == [0.5]


@pytest.mark.parametrize(
    "backend", ["pytorch-fused", "pytorch-array", "numpy-array", "keras", "mlx"]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weight_and_code_are_a_float32_master_weight(backend, dtype):
    """Steps from far below a weight's spacing to far above the weight, and powers of two."""
    rng = np.random.default_rng(0)

    def draw(low, high):
        values = rng.choice([-1, 1], 500) * 2.0 ** np.round(rng.uniform(low, high, 500), 1)
        return values.astype(dtype).astype("float32")

    master = draw(-20, 8)
    weights = Weights(backend, dtype, master, {"name": "sgd", "lr": 1})
    for _ in range(20):
        master = master - (grad := draw(-24, 4))
        found = np.float32(weights.step(grad))
        assert (abs(found - master) <= abs(master.astype(dtype) - master)).all()
        exact = master_weights(found, slots_of(weights.driver)["w"]["compensation"], dtype)
        # Below float16's least normal value, a code counts steps of 2^-40.
        np.testing.assert_allclose(exact, master, 0, 2.0**-40 if dtype == "float16" else 0)


@pytest.mark.parametrize("backend", ["pytorch-fused", "pytorch-array"])
def test_an_update_of_float32s_last_place_passes_a_tie(backend):
    weights = Weights(backend, "bfloat16", [1], {"name": "sgd", "lr": 1})
    for grad in (-(2.0**-8), 2.0**-22, *[-(2.0**-23)] * 4):
        found = weights.step([grad])
    codes = slots_of(weights.driver)["w"]["compensation"]
    assert master_weights(found, codes, "bfloat16") == 1 + 2.0**-8 + 2.0**-22


@pytest.mark.parametrize("mode", ["int8", "stochastic"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_random_rounding_is_right_on_average_and_alike_on_every_engine(dtype, mode):
    """A step is about a thousandth of a spacing. Small tensors are packed or joined."""
    rate = {"bfloat16": 2.0**-17, "float16": 2.0**-20}[dtype] * 1.25
    shapes = {"w": (300, 500), "a": (3,), "b": (130,), "c": (), "d": (2, 5)}
    start = {name: np.full(shape, 1.5, "float32") for name, shape in shapes.items()}
    recipe, ends = {"optimizer": {"name": "sgd", "lr": rate}, "compensation": mode}, []
    for backend in ("pytorch-fused", "pytorch-array", "numpy-array", "jax", "mlx"):
        driver = ENGINES[backend](recipe, start, dtype)
        for _ in range(40):
            driver.step({name: np.ones_like(x) for name, x in start.items()})
        ends.append((driver.weights(), slots_of(driver)))
    for end in ends[1:]:
        np.testing.assert_equal(end, ends[0])
    weights, slots = ends[0][0]["w"], ends[0][1]["w"]
    assert ("compensation" in slots) == (mode == "int8")
    moved = 1.5 - master_weights(weights, 256 * np.int32(slots.get("compensation", 0)), dtype)
    assert moved.mean() == pytest.approx(40 * rate, rel=0.04)
    # No row or column moves as one, and nor do the values that share a state code's dither.
    for lines in (moved, moved.T, moved.ravel()[: 128 * 1000].reshape(-1, 128).T):
        assert lines.mean(1).var() * lines.shape[1] == pytest.approx(moved.var(), rel=0.35)


def test_tensors_with_other_values_round_apart():
    params = [torch.full((20000,), x, dtype=torch.bfloat16, requires_grad=True) for x in (1, 1.5)]
    opt = of.build("sgd", params, lr=2.0**-8, compensation="stochastic")
    for param in params:
        param.grad = -torch.ones_like(param)
    opt.step()
    assert abs(np.corrcoef([x.tolist() for x in params])[0, 1]) < 0.03


@pytest.mark.parametrize("mode", ["int8", "stochastic"])
def test_noise_does_not_depend_on_how_a_tensor_is_cut(mode):
    ends = []
    for engine in ("fused", "array"):
        param = torch.ones(2**20 + 300, dtype=torch.bfloat16, requires_grad=True)
        param.grad = torch.ones_like(param)
        of.build("sgd", [param], lr=2.0**-9 + 2.0**-17, compensation=mode, engine=engine).step()
        ends.append(param)
    assert torch.equal(*ends) and len(ends[0].unique()) == 2


@pytest.mark.parametrize("mode", ["int8", "stochastic"])
@pytest.mark.parametrize("backend", ["pytorch-fused", "numpy-array", "jax"])
def test_random_rounding_spares_overwritten_and_infinite_weights(backend, mode):
    weights = Weights(backend, "bfloat16", [3] * 600, {"name": "sgd", "lr": 1}, compensation=mode)
    weights.step(np.linspace(-1, 1, 600))
    weights.overwrite(overwritten := [0, 1, -2, 0.75, np.inf, -np.inf] * 100)
    for _ in range(3):
        assert weights.step([0] * 600) == overwritten
    assert np.isnan(weights.step([np.nan] * 600)).all()


@pytest.mark.parametrize(
    ("mode", "size"), [("int16", 4.125), ("int8", 3.125), ("stochastic", 2.125)]
)
def test_bytes_of_state(mode, size):
    model = torch.nn.Linear(256, 256, bias=False).bfloat16()
    opt = of.build("adamw", model, state_dtype="int8", compensation=mode)
    assert sum(x.nbytes for x in opt.state[model.weight].values()) == size * 256**2 + 8


@pytest.mark.parametrize("backend", ["pytorch-fused", "chainer-array", "jax", "keras", "mlx"])
def test_a_state_file_resumes_exactly_and_changes_width(backend, tmp_path):
    def made(values, mode):
        return Weights(backend, "float16", values, {"name": "sgd", "lr": 1}, compensation=mode)

    grad, path = np.linspace(-1e-3, 1e-3, 300), tmp_path / "state"
    first = made(np.linspace(-2, 2, 300), "int8")
    saved = first.step(grad)
    first.driver.read(of.save_state, path)
    codes = np.int32(slots_of(first.driver)["w"]["compensation"])
    same, wider, without = (made(saved, mode) for mode in ("int8", "int16", "stochastic"))
    same.driver.write(of.load_state, path)
    assert [same.step(grad) for _ in range(5)] == [first.step(grad) for _ in range(5)]
    for other in (wider, without):
        other.driver.write(partial(of.load_state, new_recipe=True), path)
    assert slots_of(wider.driver)["w"]["compensation"].tolist() == (256 * codes).tolist()
    assert "compensation" not in slots_of(without.driver)["w"]


@pytest.mark.parametrize("mode", ["int16", "int8"])
def test_codes_come_back_from_torch_optim(mode):
    param = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    param.grad = -torch.ones_like(param)
    opt, theirs = of.build("adam", [param], compensation=mode), torch.optim.Adam([param])
    opt.step()
    code = opt.state[param]["compensation"].item()
    theirs.load_state_dict(opt.state_dict())
    opt.load_state_dict(theirs.state_dict())
    assert opt.state[param]["compensation"].item() == pytest.approx(code, rel=2**-8) != 0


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
    assert model.weight.item() == before == pytest.approx(1, abs=2**-5)  # Half a spacing at 100.


def test_weights_that_diverged_can_be_rolled_back():
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    opt = of.build("sgd", [weight], engine="fused")
    for grad in (torch.nan, 0):
        weight.data.fill_(1)
        weight.grad = torch.full_like(weight, grad)
        opt.step()
    assert weight.item() == 1
