"""On PyTorch the array engine reorders a formula and runs it in place. NumPy's does neither."""

import numpy as np
import pytest
import torch
from arrays import draw
from eager import Driver
from hypothesis import given, settings
from hypothesis import strategies as st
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
]
PICK = st.integers(0, 100)


@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), PICK, PICK), max_size=8),
    st.tuples(PICK, PICK, PICK),
)
@settings(max_examples=200, deadline=None, derandomize=True)
def test_any_formula_gives_numpys_result(program, results):
    def update(xp, grad, param, state, h):
        values = [grad, param, state.a, state.b]
        for operation, a, b in program:
            values.append(operation(xp, values[a % len(values)], values[b % len(values)]))
        increment, a, b = (values[-1 - pick % len(values)] for pick in results)
        return increment, {"a": a, "b": b}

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


class Passes(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += "_foreach" in str(function) and args[0][0].ndim > 0
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
def test_a_step_makes_about_as_few_passes_as_torch_optims(name):
    params, counts = [torch.ones(3, requires_grad=True)], []
    params[0].grad = torch.ones(3)
    options = {"momentum": 0.9} if name == "SGD" else {}
    ours = of.build(name, params, engine="array", **options)
    for opt in ours, getattr(torch.optim, name)(params, foreach=True, **options):
        opt.step()
        with Passes() as passes:
            opt.step()
        counts.append(passes.count)
    assert 0 < counts[0] <= counts[1] + 2


class SlowOnAGpu(TorchDispatchMode):
    """Notes what would launch a kernel per tensor: a plain call, or mixed dtypes in a batch."""

    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = str(function)
        if "_foreach" in name:
            dtypes = {x[0].dtype for x in args if isinstance(x, list)}
            slow = len(dtypes) > 1 and "copy" not in name
        else:
            slow = torch.is_tensor(args[0]) and args[0].ndim and "empty_like" not in name
        self.calls |= {name} if slow else set()
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", sorted(FUSED))
def test_built_in_rules_keep_to_the_batched_path(name, dtype):
    params = [torch.ones(3, dtype=dtype, requires_grad=True) for _ in range(2)]
    for options in FUSED[name]:
        opt = of.build(name, params, engine="array", **options)
        for param in params:
            param.grad = torch.ones_like(param)
        opt.step()
        with SlowOnAGpu() as slow:
            opt.step()
        assert not slow.calls
