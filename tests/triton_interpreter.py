"""Checks of the Triton kernels on CPU tensors. test_triton.py runs them under TRITON_INTERPRET=1.

The checks that take a `device` also run on a real GPU, from test_cuda.py.
"""

import functools
import math

import numpy as np
import pytest
import torch
import triton.language as tl
from trajectories import error, master_weights, problem, run_ours, run_torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import optfactory
from optfactory import registry
from optfactory.backends.pytorch import run as torch_run
from optfactory.engines.in_place.cuda import part, source
from optfactory.engines.in_place.device import check
from optfactory.options import Number
from optfactory.rules import Rule, Slot

SHAPES = [(3, 5), (), (0, 2), (1030,)]
ELEMENTWISE = [
    name for name in registry.names("optimizers") if registry.find("optimizers", name).elementwise
]
IN_TORCH = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"betas": (0.0, 0.9)}),
    ("Adamax", {}),
    ("NAdam", {}),
    ("RAdam", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    ("Adadelta", {"rho": 0.9, "eps": 1e-6}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
]


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(torch_run, "accelerator_of", lambda *_: torch.device("cpu"))
    cast = InterpreterBuilder.cast_impl

    def to_nearest(builder, source, kind):
        """A GPU rounds to bfloat16, where the interpreter truncates."""
        if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            source = TensorHandle(torch.tensor(source.data).bfloat16().float().numpy(), tl.float32)
        return cast(builder, source, kind)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", to_nearest)
    return "cpu"


def fused(spec, params, **options):
    optimizer = optfactory.build(spec, params, engine="fused", **options)
    assert {engine for engine, _ in optfactory.engine_report(optimizer).values()} == {"cuda"}
    return optimizer


def step(optimizer, params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else torch.tensor(grad).to(param)
    optimizer.step()


def run(recipe, weights, grads, device):
    params = [torch.tensor(w, device=device, requires_grad=True) for w in weights]
    optimizer = fused(recipe, params)
    for each in grads:
        step(optimizer, params, each)
    return [param.detach().cpu().numpy() for param in params]


@pytest.mark.parametrize(("name", "options"), IN_TORCH)
def test_equals_torch_optim(device, name, options):
    weights, grads = problem(SHAPES, 7)
    schedule = {"name": "step", "step_size": 3, "gamma": 0.5}
    found = run(
        {"optimizer": {"name": name, **options}, "schedule": schedule}, weights, grads, device
    )
    assert error(found, run_torch(name, options, weights, grads, halve_every=3), weights) < 1e-12


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_rule_equals_its_float64_array_form(device, name):
    weights, grads = problem([(40,)], 3)
    expected = run_ours(name, {"lr": 0.1}, weights, grads, engine="array")
    recipe = {"optimizer": {"name": name, "lr": 0.1}}
    assert error(run(recipe, weights, grads, device), expected, weights) < 1e-12
    narrow = [w.astype("float32") for w in weights]
    assert error(run(recipe, narrow, grads, device), expected, narrow) < 1e-4


def test_groups_and_late_gradients_get_their_own_scalars(device):
    weights, grads = problem([(4,), (20000,), (3,)], 4)
    grads[0][0] = grads[1][0] = grads[2][2] = None
    results = []
    for build in (lambda groups: fused("nadam", groups), torch.optim.NAdam):
        params = [torch.tensor(w, device=device, requires_grad=True) for w in weights]
        optimizer = build([{"params": params[:2]}, {"params": params[2:], "lr": 0.5}])
        for each in grads:
            step(optimizer, params, each)
        assert [float(optimizer.state[param]["step"]) for param in params] == [2, 4, 3]
        results.append(params)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_clipping_and_accumulation_equal_torch(device, p):
    weights, grads = problem(SHAPES, 2)
    recipe = {"optimizer": {"name": "sgd"}, "clip": {"norm": 0.5, "p": p}, "accumulate": 2}
    means = [(a + b) / 2 for a, b in zip(*grads, strict=True)]
    norm = np.linalg.norm(np.concatenate([np.ravel(mean) for mean in means]), p)
    expected = [w - mean * 0.5 / (norm + 1e-6) for w, mean in zip(weights, means, strict=True)]
    assert error(run(recipe, weights, grads, device), expected, weights) < 1e-12


@pytest.mark.parametrize("p", [2, math.inf])
def test_nan_is_noticed(device, p):
    param = torch.ones(9, device=device, requires_grad=True)
    optimizer = fused({"optimizer": {"name": "adam"}, "clip": {"norm": 1, "p": p}}, [param])
    with pytest.warns(optfactory.OptFactoryWarning, match="skipped"):
        step(optimizer, [param], [[1.0] * 4 + [math.nan] + [2.0] * 4])
        assert math.isnan(optfactory.grad_norm(optimizer))
    assert param.tolist() == [1] * 9


@pytest.mark.parametrize("offset", [4, 5])
def test_nothing_is_written_outside_a_view(device, offset):
    storage = torch.ones(2060, device=device)
    param = storage[offset : offset + 2050].view(50, 41).t().requires_grad_()
    grad = np.arange(2050.0).reshape(41, 50)
    version = param._version
    step(fused("sgd", [param]), [param], [grad])
    assert param.tolist() == (1 - grad).tolist() and param._version > version
    assert storage[:offset].eq(1).all() and storage[offset + 2050 :].eq(1).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_weights_lose_no_update(device, dtype):
    param = torch.ones(5, dtype=dtype, device=device, requires_grad=True)
    optimizer = fused("sgd", [param], lr=2**-13)
    for _ in range(10):
        step(optimizer, [param], [[1.0] * 5])
    arrays = param.detach().float().cpu(), optimizer.state[param]["compensation"].cpu()
    exact = master_weights(*arrays, str(dtype).removeprefix("torch."))
    assert exact.tolist() == [1 - 10 * 2**-13] * 5


@pytest.mark.parametrize("mode", ["int8", "stochastic"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_random_rounding_equals_the_array_engine(device, dtype, mode):
    found, wanted = (torch.ones(2**14 + 1300, dtype=dtype, device=x) for x in (device, "cpu"))
    settings = {"lr": 2**-14 + 2**-20, "compensation": mode}
    ours = fused("sgd", [found.requires_grad_()], **settings)
    plain = optfactory.build("sgd", [wanted.requires_grad_()], engine="array", **settings)
    for optimizer, param in 3 * [(ours, found), (plain, wanted)]:
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert found.tolist() == wanted.tolist()
    codes = [
        x["compensation"].tolist()
        for o in (ours, plain)
        for x in o.state.values()
        if mode == "int8"
    ]
    assert codes[:1] == codes[1:]


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_compact_state_equals_the_array_engine(device, dtype, state_dtype):
    weights, grads = problem([(), (0,), (1300,)], 4, dtype=dtype)
    recipe = {"optimizer": {"name": "adam"}, "state_dtype": state_dtype}
    arrays = {str(index): w.copy() for index, w in enumerate(weights)}
    optimizer = optfactory.build(recipe, arrays, engine="array")
    for each in grads:
        optimizer.step(dict(zip(arrays, each, strict=True)))
    assert error(run(recipe, weights, grads, device), [*arrays.values()], weights) < 1e-4


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("tl.sqrt_rn(", "tl.abs(", "other weights"),
        ("i < stop - offset", "i <= stop - offset", "other guards"),
        ("(tl.load(when) != 0)", "(row >= 0)", "other"),
        ("tl.load(case", "tl.lode(case", "cannot run"),
    ],
)
def test_a_wrong_kernel_fails_its_first_use_check(device, monkeypatch, right, wrong, cause):
    def spoilt(*arguments):
        return source.kernel_source(*arguments).replace(right, wrong)

    monkeypatch.setattr(part, "kernel_source", spoilt)
    monkeypatch.setattr(part, "pass_kernels", functools.cache(part.pass_kernels.__wrapped__))
    monkeypatch.setattr(check, "_faults", {})
    param = torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(optfactory.OptFactoryError, match=f"first-use check.*{cause}"):
        optfactory.build("rmsprop", [param], engine="fused", capturable=True)
    with pytest.warns(optfactory.OptFactoryWarning, match="first-use check"):
        step(
            optimizer := optfactory.build("rmsprop", [param], capturable=True), [param], [[2.0] * 3]
        )
    assert optfactory.engine_report(optimizer)["0"][0] == "array"
    assert param.tolist() == pytest.approx([0.9] * 3)


@pytest.mark.parametrize(
    ("recipe", "engine"),
    [
        ({"optimizer": "adamw"}, "torch"),
        ({"optimizer": "adamw", "clip": {"norm": 1}}, "cuda"),
        ({"optimizer": "adamw", "wrap": ["ema"]}, "cuda"),
        ({"optimizer": "lamb"}, "cuda"),
        ({"optimizer": "adafactor"}, "array"),
    ],
)
def test_what_auto_chooses(device, recipe, engine):
    optimizer = optfactory.build(recipe, [torch.ones(3, 2, device=device, requires_grad=True)])
    assert optfactory.engine_report(optimizer)["0"][0] == engine


def _odd_update(xp, grad, param, state, h):
    gate = xp.where((h.t > 1) & (grad > 0) | (param < 0), xp.cos(grad), -xp.floor(3 * grad))
    size = xp.log(1 + xp.exp(xp.minimum(grad, 0.5))) / (1 + abs(state.rate))
    return h.lr * xp.where(xp.isfinite(grad), gate * size, 0.0), {"rate": h.lr * h.t}


odd = Rule(update=_odd_update, options={"lr": Number(0.1)}, state={"rate": Slot()})


def test_a_plugin_rule_with_masks_and_functions(device):
    weights, grads = problem([(30,)], 3)
    grads[1][0][3] = math.inf
    optfactory.register("odd", odd)
    expected = run_ours("odd", {}, weights, grads, engine="array")
    found = run({"optimizer": {"name": "odd"}}, weights, grads, device)
    assert error(found, expected, weights) < 1e-12


def test_odd_expressions_equal_numpys(device):
    from drivers import ENGINES
    from test_odd_rules import ODD, SCALARS, compare, plant

    compare(ENGINES["pytorch-fused"], plant({}, ODD, SCALARS), "float32", ODD + SCALARS)


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    "optimizer", [{"name": "lamb", "lr": 0.1}, {"name": "prodigy", "d0": 0.1, "d_coef": 5}]
)
def test_reading_passes_equal_the_array_engine(device, optimizer, state_dtype):
    weights, grads = problem(SHAPES, 4)
    grads[0][0] = grads[2][1] = None
    recipe = {"optimizer": optimizer, "wrap": ["cautious", "ema"], "state_dtype": state_dtype}
    arrays = {str(index): w.copy() for index, w in enumerate(weights)}
    expected = optfactory.build(recipe, arrays, engine="array")
    for each in grads:
        expected.step(dict(zip(arrays, each, strict=True)))
    assert error(run(recipe, weights, grads, device), [*arrays.values()], weights) < 1e-6


def test_a_number_in_a_total_counts_once_for_a_tensor_of_many_chunks(device):
    rule = Rule(
        update=lambda xp, grad, *_: (xp.total(xp.mean(grad)), {}),
        options={"lr": Number(0.1)},
        norms_only=True,
    )
    optfactory.register("planted", rule)
    weights = [np.zeros(20_000), np.zeros(2)]
    found = run("planted", weights, [[weights[0] + 1, weights[1] + 2]], device)
    assert {*found[0], *found[1]} == {3}
