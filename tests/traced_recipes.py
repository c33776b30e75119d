"""What every traced backend must do. A test class inherits `TracedRecipes` and sets `Driver`."""

import fnmatch

import numpy as np
import pytest
import torch
from arrays import assert_close, assert_same, draw

import optfactory as of
from optfactory.control import run_of

TORCH = {
    "sgd": ("SGD", {"lr": 1e-3, "momentum": 0.9, "nesterov": True}),
    "adam": ("Adam", {"lr": 1e-3, "weight_decay": 0.01, "amsgrad": True}),
    "adamw": ("AdamW", {"lr": 1e-3, "weight_decay": 0.1}),
    "adadelta": ("Adadelta", {"lr": 0.5, "rho": 0.9, "eps": 1e-6}),
    "adagrad": ("Adagrad", {"lr": 1e-2, "lr_decay": 1e-3, "initial_accumulator_value": 0.1}),
    "adamax": ("Adamax", {"lr": 1e-3}),
    "nadam": ("NAdam", {"lr": 1e-3}),
    "radam": ("RAdam", {"lr": 1e-3}),
    "rmsprop": ("RMSprop", {"lr": 1e-4, "momentum": 0.5, "centered": True}),
    "adafactor": ("Adafactor", {"lr": 1e-3, "weight_decay": 0.01}),
}
RULES = [*TORCH, "adabelief", "lamb", "lars", "lion", "muon"]
RECIPE = {
    "optimizer": {"name": "adamw", "lr": 0.01, "weight_decay": 0.1},
    "schedule": {"name": "cosine", "warmup_steps": 2, "total_steps": 8, "min_lr": 1e-3},
    "groups": [
        {"match": "head.*", "lr_scale": 0.5, "weight_decay": 0},
        {"match": "embed.*", "frozen": True},
    ],
    "clip": {"norm": 1.0},
    "accumulate": 2,
}
# The sixteen small ones are packed, in one row or two with zeros after, and the rest are not.
SHAPES = {"head.kernel": (3, 2), "embed.embedding": (3, 2)} | {
    f"small.w{i:02}": (7, 5) if i % 2 else (2,) for i in range(16)
}


def as_torch(name, array):
    """An array in PyTorch's layout."""
    return array.transpose(-1, -2, *range(array.ndim - 2)) if name.endswith("kernel") else array


def turned(arrays):
    return {name: as_torch(name, array) for name, array in arrays.items()}


def float64_reference(rule, weights, stream):
    """torch.optim where it has the rule in double precision, else the NumPy backend."""
    weights = {name: array.astype("float64") for name, array in turned(weights).items()}
    params = {name: torch.from_numpy(array) for name, array in weights.items()}
    if rule in TORCH:
        opt = getattr(torch.optim, TORCH[rule][0])(params.values(), **TORCH[rule][1])
    else:
        opt = of.build(rule, weights, engine="array")
    for grads in stream:
        grads = {name: grad.astype("float64") for name, grad in turned(grads).items()}
        for name, param in params.items():
            param.grad = torch.from_numpy(grads[name])
        opt.step() if rule in TORCH else opt.step(grads)
    return weights


def recipe_by_hand(weights, windows):
    """RECIPE as a PyTorch loop, given each update's micro-batches."""
    params = {k: torch.tensor(v, dtype=torch.float64) for k, v in weights.items()}
    head, small = ([params[k] for k in fnmatch.filter(params, p)] for p in ("head.*", "small.*"))
    groups = [{"params": small}, {"params": head, "weight_decay": 0}]
    opt = torch.optim.AdamW(groups, weight_decay=0.1)
    for t, window in enumerate(windows):
        lr = 0.005 * (t + 1) if t < 2 else 1e-3 + 9e-3 * (1 + np.cos(np.pi * (t - 2) / 6)) / 2
        opt.param_groups[0]["lr"], opt.param_groups[1]["lr"] = lr, lr / 2
        for name, param in params.items():
            given = [torch.tensor(grads[name]).double() for grads in window if name in grads]
            param.grad = sum(given) / len(window) if given else None
        torch.nn.utils.clip_grad_norm_(small + head, 1.0)
        opt.step()
    return {name: param.numpy() for name, param in params.items()}


def assert_one_step_as_on_numpy(rule, layouts, weights, grads, moved):
    """`layouts` turns each kernel into PyTorch's. Anything else is a bias, so a vector there."""

    def laid_out(arrays):
        return {name: layouts.get(name, np.ravel)(x).copy() for name, x in arrays.items()}

    expected = laid_out(weights)
    of.build(rule, expected, engine="array").step(laid_out(grads))
    assert_close(laid_out(moved), expected, 0, 1e-6)


def batches(count, shapes=SHAPES):
    return [draw(shapes, seed + 1, "float32") for seed in range(count)]


class TracedRecipes:
    """`Driver(spec, weights)` has `step(grads)`, `run(stream)`, `weights()`, `flush()`, and
    `read` and `write`, which call a function of the optimizer with its state."""

    Driver = None

    @pytest.mark.parametrize("rule", RULES)
    def test_a_thousand_float32_steps_match_float64(self, rule):
        # Lion flips a sign where its blend is within rounding of 0. This stream has no such tie.
        shapes = {"conv.kernel": (2, 3, 2, 5)}
        weights, stream = draw(shapes, 0, "float32", 0.1), batches(1000, shapes)
        driver = self.Driver({"optimizer": {"name": rule, **TORCH.get(rule, [0, {}])[1]}}, weights)
        driver.run(stream)
        assert_close(turned(driver.weights()), float64_reference(rule, weights, stream), 0, 1e-5)

    @pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:.*update was skipped")
    def test_a_whole_recipe_matches_a_pytorch_loop(self):
        weights, stream = draw(SHAPES, 0, "float32"), batches(11)
        for index in (0, 1, 2, 6, 7):
            del stream[index]["small.w03"], stream[index]["head.kernel"]
        stream[4]["small.w00"][0] = np.nan
        stream[8]["embed.embedding"][0] = np.inf
        driver = self.Driver(RECIPE, weights)
        for index, grads in enumerate(stream):
            before = driver.weights()
            driver.step(grads)
            if index % 2 == 0 or index == 5:
                assert_same(driver.weights(), before)
        assert driver.read(of.current_lr) == pytest.approx(of.load_recipe(RECIPE).lr_at(4))
        driver.flush()
        driver.flush()
        windows = [stream[start : start + 2] for start in (0, 2, 6, 8, 10)]
        assert_close(driver.weights(), recipe_by_hand(weights, windows), 0, 1e-6)
        assert np.array_equal(driver.weights()["embed.embedding"], weights["embed.embedding"])
        norm = np.sqrt(sum((g**2).sum() for k, g in stream[10].items() if "embed" not in k))
        assert driver.read(of.grad_norm) == pytest.approx(norm)
        slots = driver.read(lambda opt, state=None: run_of(opt).snapshot(state)).slots
        assert "embed.embedding" not in slots
        assert [slots[k]["step"] for k in ("small.w03", "head.kernel", "small.w04")] == [3, 3, 5]

    def test_state_moves_to_numpy_and_back_in_an_open_window(self, tmp_path):
        weights, stream, path = draw(SHAPES, 0, "float32"), batches(8), tmp_path / "state"
        driver = self.Driver(RECIPE, weights)
        driver.run(stream[:3])
        driver.read(of.save_state, path)
        arrays = {name: array.copy() for name, array in turned(driver.weights()).items()}
        opt = of.build(RECIPE, arrays, engine="array")
        of.load_state(opt, path)
        for grads in stream[3:5]:
            opt.step(turned(grads))
        of.save_state(opt, path)
        driver = self.Driver(RECIPE, turned(arrays))
        driver.write(of.load_state, path)
        driver.run(stream[5:])
        windows = [stream[start : start + 2] for start in range(0, 8, 2)]
        assert_close(driver.weights(), recipe_by_hand(weights, windows), 0, 1e-6)

    @pytest.mark.parametrize(
        ("clip", "expected"),
        [
            ({"norm": 2.0, "p": "inf"}, [1.5, -2.0]),
            ({"norm": 1.4, "p": 1}, [0.6, -0.8]),
            ({"tensor_norm": 3.5}, [3.0, -3.5]),
            ({"value": 3.5}, [3.0, -3.5]),
        ],
    )
    @pytest.mark.filterwarnings("ignore:.*update was skipped")
    def test_clipping_with_empty_and_scalar_tensors(self, clip, expected):
        grads = {"m.a": np.float32([3]), "m.b": np.array(-4, "float32"), "m.c": np.float32([])}
        zeros = {name: np.zeros_like(grad) for name, grad in grads.items()}
        driver = self.Driver({"optimizer": "sgd", "clip": clip}, zeros)
        driver.run([{**grads, "m.a": np.float32([np.nan])}, grads])
        moved = driver.weights()
        assert [-moved["m.a"][0], -moved["m.b"]] == pytest.approx(expected, rel=1e-5)

    def test_bfloat16_weights_keep_what_rounding_loses(self):
        spec = {"optimizer": {"name": "adamw", "lr": 1e-3, "weight_decay": 0.01}}
        driver = self.Driver(spec, {"m.w": np.ones(2, "float32")}, dtype="bfloat16")
        driver.run([{"m.w": np.zeros(2, "float32")}] * 1000)
        slots = driver.read(lambda opt, state=None: run_of(opt).snapshot(state)).slots["m.w"]
        assert slots["exp_avg"].dtype == "float32"
        assert driver.weights()["m.w"] == pytest.approx(0.99, abs=2e-3)
        assert driver.weights()["m.w"] + slots["compensation"] == pytest.approx(0.99005, abs=2e-5)

    def test_a_reported_metric_lowers_the_rate(self):
        recipe = {"optimizer": "sgd", "schedule": {"name": "plateau", "patience": 0}}
        driver = self.Driver(recipe, {"m.w": np.float32([0])})
        for metric in (1.0, np.float32(2.0)):
            driver.write(of.report_metric, metric)
        driver.step({"m.w": np.float32([1])})
        assert driver.read(of.current_lr) == 0.1
        assert driver.weights()["m.w"] == pytest.approx([-0.1])
        with pytest.raises(of.OptFactoryError, match="one number"):
            driver.write(of.report_metric, [1.0, 2.0])

    @pytest.mark.filterwarnings("ignore:.*update was skipped")
    def test_a_long_run_of_skips_raises(self):
        recipe = {"optimizer": "sgd", "nonfinite": "skip", "max_skips": 2}
        driver = self.Driver(recipe, {"m.w": np.float32([1])})
        driver.run([{"m.w": np.float32([np.inf])}] * 2)
        assert driver.read(of.current_lr) == 1
        with pytest.raises(of.OptFactoryError, match="3.* in a row"):
            driver.step({"m.w": np.float32([np.inf])})
            driver.read(of.current_lr)
        assert driver.weights()["m.w"] == 1

    @pytest.mark.filterwarnings("ignore:.*update was skipped")
    def test_a_good_update_hides_no_long_run_of_skips_and_is_not_lost(self, tmp_path):
        recipe = {"optimizer": "sgd", "nonfinite": "skip", "max_skips": 1, "accumulate": 2}
        driver, errors = self.Driver(recipe, {"m.w": np.float32([0])}), []
        # A step that runs on the host raises at once, and a compiled one leaves it to a reading.
        for window in ([np.nan, 1], [1, np.nan], [1, 3], []):
            try:
                stream = [{"m.w": np.float32([grad])} for grad in window]
                driver.run(stream) if stream else driver.read(of.current_lr)
            except of.OptFactoryError as error:
                errors.append(str(error))
        assert len(errors) == 1 and "max_skips" in errors[0]
        assert driver.weights()["m.w"] == -2
        driver.read(of.save_state, tmp_path / "state")
        driver.write(of.load_state, tmp_path / "state")
        assert driver.read(of.current_lr) == 1

    def test_what_cannot_be_traced_is_refused(self):
        weights = {"m.w": np.float32([1])}
        with pytest.raises(of.OptFactoryError, match="nonfinite: A compiled update cannot raise"):
            self.Driver({"optimizer": "sgd", "nonfinite": "raise"}, weights)
        with pytest.raises(of.OptFactoryError, match="matches no parameter"):
            self.Driver({"optimizer": "sgd", "groups": [{"match": "x", "frozen": True}]}, weights)
        with pytest.raises(of.OptFactoryError, match="profiler|TensorFlow"):
            of.add_observer(self.Driver("sgd", weights).opt, "time")
        with pytest.raises(of.OptFactoryError, match=r"'m.w' has shape \(2,\), not \(1,\)"):
            self.Driver("sgd", weights).step({"m.w": np.float32([1, 2])})
