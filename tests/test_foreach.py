"""On PyTorch the array engine reorders a formula and runs it in place. NumPy's does neither."""

from functools import partial

import numpy as np
import pytest
import torch
from arrays import draw
from eager import Driver
from hypothesis import given, settings
from hypothesis import strategies as st
from meta_tensors import metered_step
from test_rules import FUSED
from torch.utils._python_dispatch import TorchDispatchMode

import optfactory as of
from optfactory.rules import Rule, Slot, learning_rate

OPERATIONS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b,
    lambda xp, a, b: a * b,
    lambda xp, a, b: a * 0.7,
    lambda xp, a, b: 0.9 * a + 0.1 * b**2,
    lambda xp, a, b: b - 0.3 * a / (xp.sqrt(abs(b)) + 1),
    lambda xp, a, b: 2 / (abs(a) + 1) - a / 3,
    lambda xp, a, b: xp.maximum(a, xp.tanh(b)),
    lambda xp, a, b: xp.where(a > 0.1, b, 0.5 * a),
    lambda xp, a, b: a + (a > 0.1) * (b > 0.1) * 0.5,
    lambda xp, a, b: ((a > 0.1) + 0.5 * (b > 0.1)) * a,
    lambda xp, a, b: xp.astype(a, "float64"),
    lambda xp, a, b: 0.9 * a + (1 - 0.9) * b,
    lambda xp, a, b: 0.75 * b + a * 0.5 * 0.5,
    lambda xp, a, b: -(a * 0.7) * 2,
]
PICK = st.integers(0, 100)


@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), PICK, PICK), max_size=8),
    st.tuples(PICK, PICK, PICK),
    st.sampled_from([0.0, 0.1]),
)
@settings(max_examples=300, deadline=None, derandomize=True)
def test_any_formula_gives_numpys_result(program, results, decay):
    def update(xp, grad, param, state, h):
        values = [grad, param, state.a, state.b]
        for operation, a, b in program:
            values.append(operation(xp, values[a % len(values)], values[b % len(values)]))
        increment, a, b = (values[-1 - pick % len(values)] for pick in results)
        return increment - decay * param if decay else increment, {"a": a, "b": b}

    slots = {"a": Slot(initial=0.3), "b": Slot(initial=-0.6)}
    globals()["drawn"] = Rule(update=update, options={"lr": learning_rate(1.0)}, state=slots)
    shapes, weights = {"u": (3, 2), "v": ()}, []
    for backend in ("numpy", "pytorch"):
        driver = Driver(backend, f"{__name__}:drawn", draw(shapes, 0, "f8"), engine="array")
        for seed in (1, 2, 3):
            driver.step(draw(shapes, seed, "f8"))
        weights.append(driver.weights())
    for name in shapes:
        np.testing.assert_allclose(weights[1][name], weights[0][name], rtol=1e-9, atol=1e-12)


DECAY, MOMENTUM = {"weight_decay": 0.1}, {"momentum": 0.9}
DECOUPLED = DECAY | {"decoupled_weight_decay": True}
USUAL = {
    "SGD": [DECAY, MOMENTUM, MOMENTUM | DECAY | {"nesterov": True}],
    "Adam": [DECAY, {"amsgrad": True}],
    "AdamW": [{"amsgrad": True}, {"lr": 1e-4}],
    "NAdam": [DECAY, DECOUPLED],
    "RAdam": [DECAY, DECOUPLED],
    "Adamax": [DECAY],
    "Adagrad": [DECAY],
    "Adadelta": [DECAY],
    "RMSprop": [DECAY, MOMENTUM],
    "Adafactor": [],
}


@pytest.mark.parametrize("name", USUAL)
def test_a_step_moves_no_more_bytes_than_torchs_foreach_mode(name):
    shapes = [(256, 768), (768,), (768, 768), (768, 768)]
    for options in {}, {"maximize": True}, *USUAL[name]:
        ours = metered_step(partial(of.build, name, engine="array", **options), shapes)
        theirs = metered_step(partial(getattr(torch.optim, name), foreach=True, **options), shapes)
        assert 0 < ours.bytes <= theirs.bytes, options


def test_a_decay_below_the_weights_spacing_is_not_lost():
    weights, grads = draw({"w": (4096,)}, 0, "f4"), draw({"w": (4096,)}, 1, "f4")
    ends = []
    for decay in 0.0, 2e-5:
        driver = Driver("pytorch", "adamw", weights, engine="array", weight_decay=decay)
        driver.run({"w": grads["w"] * np.float32(np.cos(t))} for t in range(200))
        ends.append(np.abs(driver.weights()["w"], dtype="f8").sum())
    assert 1 - ends[1] / ends[0] == pytest.approx(200 * 1e-3 * 2e-5, rel=0.1)


def test_a_gpus_way_to_adafactors_step_gives_the_cpus(monkeypatch):
    shapes, weights = {"u": (5, 3), "v": (5, 3), "w": (2, 3, 4), "x": (3,)}, []
    for is_cpu in True, False:
        driver = Driver("pytorch", "adafactor", draw(shapes, 0, "f8"))
        monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
        driver.run(draw(shapes, seed, "f8") for seed in (1, 2, 3))
        weights.append(driver.weights())
    for name in shapes:
        np.testing.assert_allclose(weights[1][name], weights[0][name], rtol=1e-12)


class SlowOnAGpu(TorchDispatchMode):
    """Notes what would launch a kernel per tensor: a plain call, or mixed dtypes in a batch."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = str(function)
        if "_foreach" in name:
            dtypes = {x[0].dtype for x in args if isinstance(x, list)}
            slow = len(dtypes) > 1 and "copy" not in name
        else:
            slow = torch.is_tensor(args[0]) and args[0].ndim and "empty_like" not in name
        if slow and not function.is_view:
            self.calls.append(name)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", sorted(FUSED))
def test_built_in_rules_keep_to_the_batched_path(name, dtype):
    def slow_calls(count, options):
        params = [torch.ones(3, dtype=dtype, requires_grad=True) for _ in range(count)]
        opt = of.build(name, params, engine="array", **options)
        for param in params:
            param.grad = torch.ones_like(param)
        opt.step()
        with SlowOnAGpu() as slow:
            opt.step()
        return slow.calls

    for options in FUSED[name]:
        # The bits of 16-bit weights take some plain calls, on all of them joined.
        assert slow_calls(3, options) == (slow_calls(2, options) if dtype.itemsize == 2 else [])
