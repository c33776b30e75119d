"""Checks of the device's way of stepping, for test_device.py (CPU tensors) and test_cuda.py.

Each takes the fixture `device`. The fixture `capture` turns a function into a graph's replay.
"""

import copy
import math
import random
import warnings

import pytest
import torch
from trajectories import error, problem

import optfactory as of
from optfactory.engines.in_place.device import check, native

SHAPES = [(3, 5), (), (0, 2), (4, 3), (4, 3), (300,)]
COSINE = {"name": "cosine", "total_steps": 12, "warmup_steps": 2}
VECTORS = {"max_ndim": 1, "weight_decay": 0.5}
RULES = [
    {"name": "adamw", "lr": 0.05},
    {"name": "adam", "lr": 0.05, "amsgrad": True, "weight_decay": 0.1, "maximize": True},
    {"name": "sgd", "lr": 0.05, "momentum": 0.9, "nesterov": True},
    {"name": "sgd", "lr": 0.05, "momentum": 0.9, "dampening": 0.2},
    {"name": "adagrad", "lr": 0.05, "lr_decay": 0.1, "initial_accumulator_value": 0.1},
    {"name": "nadam", "lr": 0.05},
    {"name": "radam", "lr": 0.05},
    {"name": "lamb", "lr": 0.05},
    {"name": "prodigy", "d0": 0.01},
    {"name": "adafactor"},
    {"name": "muon", "lr": 0.05, "ns_dtype": "float32"},
]
_ADAMW, _CLIP = {"optimizer": "adamw"}, {"clip": {"norm": 1.0}}
WITHOUT_WAITING = {
    "plain": _ADAMW,
    "clip": _ADAMW | _CLIP,
    "clip each": _ADAMW | {"clip": {"tensor_norm": 0.5}},
    "skip": _ADAMW | {"nonfinite": "skip"},
    "schedule": _ADAMW | _CLIP | {"schedule": COSINE},
    "window": _ADAMW | _CLIP | {"accumulate": 2},
    "capturable": {"optimizer": {"name": "adamw", "capturable": True}, "accumulate": 2} | _CLIP,
    "bfloat16 state": _ADAMW | {"state_dtype": "bfloat16"},
    "int8 state": _ADAMW | _CLIP | {"state_dtype": "int8"},
    "wrappers": _ADAMW | {"wrap": ["cautious", "ema"]},
    **{name: {"optimizer": name} | _CLIP for name in ("lamb", "prodigy", "adafactor", "muon")},
}
"""Recipes whose steps never make the host wait."""


def parameters(weights, device):
    return [torch.tensor(w, device=device, requires_grad=True) for w in weights]


def give(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else torch.tensor(grad).to(param)


def values(params):
    return [param.detach().cpu().numpy() for param in params]


def engines(opt):
    return {engine for engine, _ in of.engine_report(opt).values()}


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("capturable", [False, True])
def test_a_whole_recipe_equals_the_loop_that_a_torch_user_writes(device, capturable):
    weights, grads = problem(SHAPES, 20, dtype="float32")
    grads[4][0][1, 1] = math.nan
    recipe = {"optimizer": RULES[0], "clip": {"norm": 1.0}, "accumulate": 2}
    params = parameters(weights, device)
    schedule = {"name": "step", "step_size": 3, "gamma": 0.5}
    opt = of.build(recipe | {"schedule": schedule}, params, capturable=capturable)
    for each in grads:
        give(params, each)
        opt.step()

    theirs = parameters(weights, "cpu")
    reference = torch.optim.AdamW(theirs, lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(reference, 3, 0.5)
    for window in zip(grads[::2], grads[1::2], strict=True):
        give(theirs, [(a + b) / 2 for a, b in zip(*window, strict=True)])
        if (norm := torch.nn.utils.clip_grad_norm_(theirs, 1.0)).isfinite():
            reference.step()
            scheduler.step()
    assert error(values(params), values(theirs), weights) < 1e-5
    assert of.grad_norm(opt) == pytest.approx(norm.item(), rel=1e-5)
    assert of.current_lr(opt) == opt.param_groups[0]["lr"]
    assert of.current_lr(opt) == pytest.approx(scheduler.get_last_lr()[0], rel=1e-12)


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("seed", range(33))
def test_any_recipe_equals_numpy_through_skips_windows_and_resumes(device, seed, tmp_path):
    rng = random.Random(seed)
    recipe = {
        "optimizer": RULES[seed % len(RULES)],
        "clip": rng.choice([None, {"norm": 1.0}, {"tensor_norm": 0.5}, {"value": 0.3}]),
        "accumulate": rng.choice([1, 1, 3]),
        "schedule": rng.choice([None, COSINE]),
        "wrap": rng.choice([[], [], ["ema"], ["cautious"]]),
        "nonfinite": "skip",
    }
    recipe = {key: value for key, value in recipe.items() if value}
    capturable = rng.random() < 0.4
    weights, grads = problem(SHAPES, 14, dtype=rng.choice(["float32", "float64"]), seed=seed)
    grads[rng.randrange(14)][0][0, 0] = math.nan
    grads[rng.randrange(14)][5][7] = math.inf
    for _ in range(0 if capturable else 5):
        grads[rng.randrange(14)][rng.choice([1, 3, 4])] = None
    arrays = {str(index): w.copy() for index, w in enumerate(weights)}
    expected = of.build(recipe, arrays, engine="array")

    def build(params):
        return of.build(recipe, dict(zip(arrays, params, strict=True)), capturable=capturable)

    params = parameters(weights, device)
    opt = build(params)
    for each in grads:
        expected.step(dict(zip(arrays, each, strict=True)))
        give(params, each)
        opt.step()
        action = rng.randrange(12)
        if action == 0:
            saved, opt = copy.deepcopy(opt.state_dict()), build(params)
            opt.load_state_dict(saved)
        elif action == 1:
            of.save_state(opt, tmp_path / "state")
            of.load_state(opt := build(params), tmp_path / "state")
        elif action == 2:
            params, opt = copy.deepcopy((params, opt))
        elif action == 3:
            of.flush(opt)
            of.flush(expected)
    assert error(values(params), [*arrays.values()], weights) < 2e-5
    assert of.current_lr(opt) == pytest.approx(of.current_lr(expected), rel=1e-12)


def test_a_skip_is_reported_late_but_by_name_and_too_many_raise(device):
    good, bad = parameters([[1.0], [1.0]], device)
    opt = of.build({"optimizer": "sgd", "nonfinite": "skip", "max_skips": 2}, {"a": good, "b": bad})
    give([good, bad], [[1.0], [math.nan]])
    with pytest.warns(of.OptFactoryWarning, match="'b'.*at update 0"):
        opt.step()
        assert math.isnan(of.grad_norm(opt))
    with warnings.catch_warnings(), pytest.raises(of.OptFactoryError, match="in a row"):
        warnings.simplefilter("ignore")
        for _ in range(3):
            opt.step()
        of.grad_norm(opt)
    assert good.tolist() == bad.tolist() == [1]


def test_nonfinite_raise_is_exact(device):
    (param,) = parameters([[1.0]], device)
    opt = of.build({"optimizer": "adam", "nonfinite": "raise"}, [param])
    give([param], [[math.inf]])
    with pytest.raises(of.OptFactoryError, match="finite"):
        opt.step()
    assert param.item() == 1 and opt.state[param]["step"].item() == 0


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
def test_a_rate_on_the_device_is_followed(device, name):
    weights, grads = problem(SHAPES, 4, dtype="float32")
    params, theirs = parameters(weights, device), parameters(weights, "cpu")
    lr = torch.tensor(0.5, device=device)
    opt, reference = of.build(name, params, lr=lr), getattr(torch.optim, name)(theirs, lr=0.5)
    for each in grads:
        for own, stepper in (params, opt), (theirs, reference):
            give(own, each)
            stepper.step()
        lr /= 2
        reference.param_groups[0]["lr"] /= 2
    assert error(values(params), values(theirs), weights) < 1e-5


@pytest.mark.parametrize("name", ["adam", "adamw", "sgd"])
def test_torchs_kernel_runs_the_rules_that_it_matches(device, name):
    assert engines(of.build(name, parameters([[1.0]], device))) == {"torch"}
    for unlike in {"convention": "chainer"}, {"state_dtype": "bfloat16"}:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert "torch" not in engines(of.build(name, parameters([[1.0]], device), **unlike))


def test_clipping_leaves_the_gradients_as_they_are(device, monkeypatch):
    monkeypatch.setattr(native, "SCRATCH", 100)
    weights, (grads,) = problem(SHAPES, 1, dtype="float32")
    params = parameters(weights, device)
    give(params, grads)
    of.build({"optimizer": {"name": "sgd", "lr": 1}, "clip": {"norm": 1}}, params).step()
    assert [param.grad.tolist() for param in params] == [grad.tolist() for grad in grads]
    moved = sum(((new - old) ** 2).sum() for new, old in zip(values(params), weights, strict=True))
    assert moved == pytest.approx(1, rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*array engine")
def test_a_kernel_of_torchs_that_computes_something_else_is_not_used(device, monkeypatch):
    monkeypatch.setattr(check, "_faults", {})
    monkeypatch.setattr(torch, "_fused_adamw_", torch._fused_adam_)
    assert "torch" not in engines(of.build("adamw", parameters([[1.0]], device), weight_decay=9))


@pytest.mark.filterwarnings("ignore:.*(skipped|no names)")
@pytest.mark.parametrize("rule", [0, 2, 5, 7, 8, 10])
@pytest.mark.parametrize("more", [{}, {"accumulate": 3, "clip": {"norm": 1.0}, "wrap": ["ema"]}])
def test_a_graph_replays_a_recipe_with_its_schedule(device, capture, rule, more):
    weights, grads = problem(SHAPES, 14, dtype="float32")
    if more:
        grads[7][0][0, 0] = math.nan
    recipe = {"optimizer": RULES[rule], "schedule": COSINE, **more}
    results = []
    for captured in (False, True):
        params = parameters(weights, device)
        opt = of.build(recipe, params, capturable=captured)
        give(params, grads[0])
        step = opt.step
        for index, each in enumerate(grads):
            for param, grad in zip(params, each, strict=True):
                param.grad.copy_(torch.tensor(grad))
            if captured and index == 3:
                step = capture(opt.step)
            step()
        results.append((values(params), of.current_lr(opt), opt.param_groups[0]["lr"]))
    assert error(results[1][0], results[0][0], weights) < 1e-5
    assert results[1][1:] == results[0][1:]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("plain", "capturable=True"),
        ("soap", "other work on some steps"),
        ("betas", "tensor for 'betas'"),
        ("scheduler", "recipe's schedule"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(device, capture, case, message):
    params, number = parameters([[[1.0, 2.0]] * 2, [1.0]], device), torch.tensor(0.5, device=device)
    recipe = {"optimizer": "soap" if case == "soap" else "adam", "groups": [VECTORS]}
    given = {"betas": {"betas": (number, number)}, "scheduler": {"lr": number}}.get(case, {})
    opt = of.build(
        recipe, dict(zip("ab", params, strict=True)), capturable=case != "plain", **given
    )
    if case == "scheduler":
        torch.optim.lr_scheduler.StepLR(opt, 2)
    give(params, values(params))
    opt.step()
    with pytest.raises(of.OptFactoryError, match=message):
        capture(opt.step)


@pytest.mark.parametrize("name", ["adamw", "nadam"])
def test_a_graph_goes_on_from_a_loaded_state(device, capture, name):
    params = parameters([[1.0, 2.0]], device)
    opt = of.build({"optimizer": name, "schedule": COSINE}, params, capturable=True)
    give(params, [[1.0, 3.0]])
    opt.step()
    replay, saved = capture(opt.step), copy.deepcopy(opt.state_dict())
    ends = []
    for _ in range(2):
        params[0].detach().fill_(1)
        for _ in range(3):
            replay()
        ends.append((params[0].tolist(), opt.state[params[0]]["step"].item(), of.current_lr(opt)))
        opt.load_state_dict(saved)
    assert ends[0] == ends[1] and ends[0][1] == 4


def test_groups_may_be_added_between_windows_and_after_replays(device, capture):
    first, second = params = parameters([[1.0], [1.0]], device)
    recipe = {"optimizer": "adamw", "schedule": COSINE, "accumulate": 2}
    opt = of.build(recipe, [first], capturable=True)
    give(params, [[1.0], [1.0]])
    opt.step()
    replay = capture(opt.step)
    for _ in range(9):
        replay()
    opt.add_param_group({"params": [second], "optimizer": "prodigy", "lr": 1.0})
    opt.step()
    opt.step()
    assert [opt.state[param]["step"].item() for param in params] == [6, 1]
    assert of.current_lr(opt) == of.load_recipe(recipe).lr_at(6)


@pytest.mark.filterwarnings("ignore:.*array engine")
@pytest.mark.parametrize(
    "recipe", [{"optimizer": RULES[3]}, {"optimizer": "adamw", "schedules": {"eps": COSINE}}]
)
def test_torchs_kernel_is_not_reported_for_numbers_that_it_cannot_take(device, recipe):
    assert "torch" not in engines(of.build(recipe, parameters([[1.0]], device), capturable=True))


def test_a_count_that_is_written_by_hand_is_followed(device):
    results = []
    for build in (lambda x: of.build("adam", x), torch.optim.Adam):
        (param,) = parameters([[1.0]], device)
        opt = build([param])
        give([param], [[1.0]])
        for index in range(4):
            if index == 2:
                opt.state[param]["step"].fill_(50)
            opt.step()
        results.append(param.item())
    assert results[0] == pytest.approx(results[1], abs=1e-7)


@pytest.mark.parametrize("recipe", [{}, {"schedule": COSINE, "clip": {"norm": 1.0}}])
def test_torch_compile_does_not_recompile_as_the_rate_changes(device, recipe):
    from torch._dynamo.testing import CompileCounter

    (param,), counter = parameters([[1.0, 2.0]], device), CompileCounter()
    opt = of.build({"optimizer": {"name": "sgd", "lr": 0.1}, **recipe}, [param])

    @torch.compile(backend=counter)
    def train():
        param.square().sum().backward()
        opt.step()
        opt.zero_grad()

    torch.compiler.reset()
    train()
    train()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for index in range(4):
            if not recipe:
                opt.param_groups[0]["lr"] = 0.01 * (index + 1)
            train()
    assert counter.frame_count and opt.state[param]["step"] == 6
