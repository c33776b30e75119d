"""Sparse gradients, against the dense update and against torch.optim."""

import copy
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from scipy.sparse import coo_matrix
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import optfactory as of
from optfactory import optim, registry
from optfactory.core.hyperparameters import Settings
from optfactory.engines.in_place import notices
from optfactory.engines.in_place.inert import is_inert
from optfactory.errors import ArgumentError, OptFactoryWarning, TargetError
from optfactory.rules import Number, Rule, Slot

ROWS = 40
WAYS = {"kernel": {}, "array": {"engine": "array"}, "device": {"capturable": True}}
EVERY_WAY = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def table(shape=(ROWS, 5), dtype=torch.float32):
    return nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype))


def gradient(param, seed, axes=1, count=12):
    """Some rows repeat, and one is listed with a gradient of zero."""
    random = torch.Generator().manual_seed(seed)
    indices = torch.stack(
        [torch.randint(n, (count,), generator=random) for n in param.shape[:axes]]
    )
    values = torch.randn(count, *param.shape[axes:], generator=random).to(param.dtype)
    if count:
        indices[:, [3, 7]], values[-1] = indices[:, :1].clone(), -0.0
    return torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=True)


def listed(grad):
    return (
        torch.ones_like(grad._values())
        .new_zeros(grad.shape)
        .index_put(tuple(grad._indices()), torch.ones_like(grad._values()))
        != 0
    )


@contextmanager
def only_rows(param):
    """Fail if a dense tensor as large as the table is made or filled."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and not (result.is_sparse or function.is_view):
                assert result.numel() < param.numel() or "index_put" in str(function), function
            return result

    with Watch():
        yield


def run(spec, param, grads, watched=False, **settings):
    opt = of.build(spec, {"table": param}, **settings)
    for count, grad in enumerate(grads):
        param.grad = grad
        if watched and count > 1:
            with only_rows(param):
                opt.step()
        else:
            opt.step()
    return opt


def assert_same_run(opt, other, **tolerances):
    (found,), (expected,) = opt.state, other.state
    torch.testing.assert_close(found, expected, **tolerances)
    for key, value in other.state[expected].items():
        if key != "grad_sum" and value.dtype != torch.int8:  # Zero has two codes.
            torch.testing.assert_close(opt.state[found][key], value, **tolerances)


def assert_equals_dense(spec, shape=(ROWS, 5), dtype=torch.float32, axes=1, rows=True, **settings):
    sparse, dense = table(shape, dtype), table(shape, dtype)
    grads = [gradient(sparse, seed, axes, 0 if seed == 2 else 12) for seed in range(6)]
    found = run(spec, sparse, grads, rows, **settings)
    expected = run(spec, dense, [grad.to_dense() for grad in grads], **settings)
    exact = {} if settings.keys() & {"engine", "capturable"} else {"rtol": 0, "atol": 0}
    assert_same_run(found, expected, **exact)
    assert not torch.equal(sparse, table(shape, dtype))


SGD, ADAGRAD = {"name": "sgd", "lr": 0.1}, {"name": "adagrad", "lr": 0.1, "lr_decay": 0.1}


@EVERY_WAY
@pytest.mark.parametrize(
    "recipe",
    [
        {"optimizer": SGD | {"maximize": True}},
        {"optimizer": ADAGRAD, "schedule": {"name": "linear", "total_steps": 8}},
        {"optimizer": ADAGRAD, "clip": {"norm": 1.0}},
        {"optimizer": ADAGRAD, "clip": {"tensor_norm": 1.0, "p": "inf"}},
        {"optimizer": SGD, "clip": {"value": 0.5}},
        {"optimizer": ADAGRAD, "accumulate": 2, "clip": {"norm": 1.0}},
    ],
    ids=["sgd", "schedule", "norm", "tensor_norm", "value", "accumulate"],
)
def test_only_the_rows_are_touched_with_the_dense_result(recipe, way):
    assert_equals_dense(recipe, **way)


@EVERY_WAY
def test_adaptive_clipping(way):
    recipe = {"optimizer": ADAGRAD, "clip": {"adaptive": 0.3}}
    assert_equals_dense(recipe, **{"engine": "auto"} | way)
    assert_equals_dense(recipe, axes=2, rows=False, **way)


@pytest.mark.parametrize("engine", [{}, {"engine": "array"}], ids=["kernel", "array"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((ROWS, 5), 2), ((ROWS,), 1), ((ROWS, 3, 2), 1), ((ROWS, 3, 2), 2)]
)
def test_layouts(shape, axes, engine):
    assert_equals_dense({"optimizer": ADAGRAD, "accumulate": 2}, shape, axes=axes, **engine)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes(dtype):
    assert_equals_dense({"optimizer": ADAGRAD}, dtype=dtype)
    assert_equals_dense({"optimizer": ADAGRAD, "accumulate": 2}, dtype=dtype, engine="array")


def test_compact_state():
    assert_equals_dense({"optimizer": ADAGRAD}, state_dtype="bfloat16")
    assert_equals_dense({"optimizer": ADAGRAD}, (ROWS, 256), state_dtype="int8")
    assert_equals_dense({"optimizer": ADAGRAD}, (ROWS, 256), state_dtype="int8", engine="array")
    assert_equals_dense({"optimizer": ADAGRAD}, rows=False, state_dtype="int8")


def test_many_rows_on_several_threads():
    sparse, dense = table((5000, 33)), table((5000, 33))
    grads = [gradient(sparse, 0, count=count) for count in (10, 40_000, 3000, 0, 50_000)]
    recipe = {"optimizer": ADAGRAD, "clip": {"norm": 1.0}}
    expected = run(recipe, dense, [grad.to_dense() for grad in grads])
    assert_same_run(run(recipe, sparse, grads), expected, rtol=0, atol=0)


def test_a_complex_table():
    recipe = {"optimizer": SGD, "clip": {"adaptive": 0.3}}
    assert_equals_dense(recipe, dtype=torch.complex64, rows=False, engine="array")


@pytest.mark.parametrize("accumulate", [1, 2])
def test_stepping_in_backward(accumulate):
    weights, recipe = [], {"optimizer": "adamw", "lazy_rows": True, "accumulate": accumulate}
    for early in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(ROWS, 4, sparse=True), nn.Linear(4, 2))
        opt = of.build(recipe, model)
        if early:
            of.step_in_backward(opt)
        for _ in range(6):
            model(torch.randint(ROWS, (9,))).square().sum().backward()
            opt.step()
            opt.zero_grad()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_table_in_another_order():
    turned, plain = nn.Parameter(table().detach().T.contiguous().T), table()
    grads = [gradient(plain, seed) for seed in range(4)]
    assert_same_run(run("adagrad", turned, grads, True), run("adagrad", plain, grads))


@pytest.mark.parametrize(
    "recipe",
    [
        {"optimizer": SGD | {"momentum": 0.9}},
        {"optimizer": SGD | {"weight_decay": 0.1}, "accumulate": 2},
        {"optimizer": SGD, "wrap": "ema"},
        {"optimizer": SGD, "wrap": "cautious"},
        {"optimizer": "adam", "clip": {"adaptive": 0.3}},
        {"optimizer": "adafactor"},
    ],
    ids=str,
)
def test_any_other_rule_moves_all_rows(recipe):
    assert_equals_dense(recipe, rows=False, engine="array")


@EVERY_WAY
def test_decay_and_dense_gradients_may_come_and_go(way):
    opts = []
    for is_sparse in (True, False):
        other, param = table((3,)), table()
        opts.append(opt := of.build({"optimizer": ADAGRAD, "accumulate": 2}, [other, param], **way))
        for seed in range(16):
            opt.param_groups[0]["weight_decay"] = 0.1 * (seed in (5, 6, 7))
            grad = gradient(param, seed)
            param.grad = grad if is_sparse and seed not in (2, 9) else grad.to_dense()
            param.grad, other.grad = None if seed in (12, 13) else param.grad, torch.ones(3)
            opt.step()
    torch.testing.assert_close(*(opt.param_groups[0]["params"] for opt in opts))


def test_the_trace_tells_which_rules_ignore_a_zero_gradient():
    def inert(name, **options):
        recipe = of.load_recipe({"optimizer": {"name": name, **options}}, allow_imports=True)
        return is_inert(Settings(recipe, recipe.optimizer))

    names = [e.name for e in registry.entries("optimizers") if e.distribution == "optfactory"]
    assert {name for name in names if inert(name)} == {"sgd", "adagrad"}
    assert inert("adagrad", convention="keras") and inert(f"{__name__}:CLAMPED")
    assert not inert("adagrad", weight_decay=1e-9) and not inert(f"{__name__}:CLAMPED", fade=0.9)


def _clamped(xp, grad, param, state, h):
    total = h.fade * state.total + xp.abs(grad)
    return -h.lr * xp.clip(grad, -h.limit, h.limit) / (total + 1), {"total": total}


CLAMPED = Rule(
    update=_clamped,
    options={"lr": Number(0.1), "limit": Number(0.5), "fade": Number(1.0)},
    state={"total": Slot()},
)


def lazy_reference(spec, grads, window=1, **settings):
    """The dense update, undone in the rows that no gradient lists."""
    opt = of.build(spec, {"table": (param := table())}, **settings)
    for start in range(0, len(grads), window):
        state, mask = opt.state[param], sum(map(listed, grads[start : start + window])) > 0
        before = [(x, x.clone()) for x in (param.data, *state.values()) if x.shape == param.shape]
        for grad in grads[start : start + window]:
            param.grad = grad.to_dense()
            opt.step()
        for now, old in before:
            now.copy_(torch.where(mask, now, old))
    return opt


@pytest.mark.parametrize(
    ("recipe", "way"),
    [
        *(({"optimizer": "adamw", "clip": {"norm": 1.0}}, way) for way in WAYS.values()),
        *(({"optimizer": "adamw", "accumulate": 2}, way) for way in WAYS.values()),
        ({"optimizer": "adam", "wrap": ["lookahead", "ema"]}, {}),
        ({"optimizer": SGD | {"momentum": 0.9, "dampening": 0.5}}, {"engine": "array"}),
        *(
            ({"optimizer": name}, {"engine": "array"})
            for name in "nadam lion rprop asgd rmsprop schedule_free_adamw".split()
        ),
    ],
    ids=str,
)
def test_lazy_rows(recipe, way):
    grads = [gradient(table(), seed) for seed in range(8)]
    found = run(recipe, table(), grads, True, lazy_rows=True, **way)
    assert_same_run(found, lazy_reference(recipe, grads, recipe.get("accumulate", 1), **way))


def test_an_average_starts_from_weights_that_were_loaded_late():
    opt = of.build({"optimizer": "adam", "wrap": "ema"}, [param := table()], lazy_rows=True)
    param.data.fill_(3.0)
    param.grad = gradient(param, 0)
    opt.step()
    with of.eval_weights(opt):
        assert (param[~listed(param.grad)] == 3).all()


@pytest.mark.parametrize(("axes", "last"), [(1, 6), (2, 6), (1, 4)])
def test_a_lazy_run_resumes_inside_a_window(axes, last):
    recipe = {"optimizer": "adam", "accumulate": 3, "lazy_rows": True}
    grads = [gradient(table(), seed, axes) for seed in range(last)]
    expected, first = run(recipe, table(), grads), run(recipe, param := table(), grads[:4])
    resumed = of.build(recipe, {"table": param})
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    for param.grad in grads[4:]:
        resumed.step()
    of.flush(expected)
    of.flush(resumed)
    assert_same_run(resumed, expected, rtol=0, atol=0)


@EVERY_WAY
def test_a_gradient_that_is_not_finite_is_skipped(way):
    recipe = {"optimizer": "adam", "lazy_rows": True, "nonfinite": "skip"}
    grads = [gradient(table(), seed) for seed in range(3)]
    with pytest.warns(OptFactoryWarning, match="'table' is not finite"):
        found = run(recipe, table(), [grads[0], grads[1] * torch.inf, grads[2]], **way)
        of.grad_norm(found)
    assert_same_run(found, run(recipe, table(), grads[::2], **way), rtol=0, atol=0)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_grad_scaler(accumulate):
    recipe = {"optimizer": "adam", "lazy_rows": True, "accumulate": accumulate}
    grads = [gradient(table(), seed) for seed in range(6)]
    opt, scaler = of.build(recipe, [param := table()]), torch.amp.GradScaler("cpu", 4.0)
    for count, grad in enumerate(grads):
        param.grad = grad * scaler.scale(torch.tensor(torch.inf if count == 2 else 1.0))
        scaler.step(opt)
        scaler.update()
    assert_same_run(opt, run(recipe, table(), grads[:2] + grads[2 + accumulate :]))


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_training_matches_torch_optim(name, layer):
    weights = []
    for module in (optim, torch.optim):
        torch.manual_seed(0)
        model = layer(ROWS, 4, sparse=True, padding_idx=0)
        opt = getattr(module, name)(model.parameters(), lr=0.01)
        for _ in range(5):
            opt.zero_grad()
            model(torch.randint(ROWS, (6, 3))).sum().backward()
            (1e-7 * model(torch.randint(ROWS, (6, 3))) ** 2).sum().backward()  # eps matters here.
            with torch.sparse.check_sparse_tensor_invariants():
                opt.step()
        weights.append(model.weight)
    torch.testing.assert_close(*weights)


def test_sparse_adam_refuses_a_dense_gradient_and_runs_hooks_once():
    opt, calls = optim.SparseAdam([param := table()]), []
    with pytest.raises(RuntimeError, match="dense gradients"):
        opt.step(lambda: param.sum().backward())
    opt.register_step_post_hook(lambda *_: calls.append(1))
    param.grad = gradient(param, 0)
    assert opt.step(lambda: 2.0) == 2.0 and calls == [1]


def test_a_group_can_be_lazy():
    def moved(make):
        model = nn.ParameterDict({"lazy": table(), "usual": table()})
        opt = make(model)
        model.lazy.grad = model.usual.grad = grad = gradient(table(), 0)
        opt.step()
        return [not torch.equal(x[~listed(grad)], table()[~listed(grad)]) for x in model.values()]

    def dicts(model):
        return [{"params": [model.lazy], "lazy_rows": True}, {"params": [model.usual]}]

    entry = {"optimizer": "adamw", "groups": [{"match": "lazy", "lazy_rows": True}]}
    inverse = {"optimizer": "adamw", "groups": [{"match": "usual", "lazy_rows": False}]}
    assert moved(lambda model: of.build(entry, model)) == [False, True]
    assert moved(lambda model: of.build(inverse, model, lazy_rows=True)) == [False, True]
    assert moved(lambda model: of.build("adamw", dicts(model))) == [False, True]
    assert moved(lambda model: optim.AdamW(dicts(model))) == [False, True]
    assert moved(lambda model: copy.copy(of.build("adamw", dicts(model)))) == [False, True]


def test_the_key_is_written_only_if_it_is_set():
    assert "lazy_rows" not in of.load_recipe({"optimizer": "adam"}).to_dict()
    recipe = of.load_recipe({"optimizer": "adam", "lazy_rows": True})
    assert of.load_recipe(recipe.to_dict()).lazy_rows


@pytest.mark.parametrize("engine", ["auto", "array"])
def test_scipy_gradients(engine):
    grads = [gradient(table(), seed, 2) for seed in range(4)]
    weights = table().detach().numpy()
    opt = of.build("adamw", {"table": weights}, lazy_rows=True, engine=engine)
    for grad in grads:
        opt.step({"table": coo_matrix((grad._values().double(), [*grad._indices()]), grad.shape)})
    (expected,) = lazy_reference("adamw", grads).state
    np.testing.assert_allclose(weights, expected.detach(), rtol=1e-6)


def test_a_dense_gradient_lists_every_row(monkeypatch):
    monkeypatch.setattr(notices, "_said", set())
    grads = [gradient(table(), seed).to_dense() for seed in range(3)]
    with pytest.warns(OptFactoryWarning, match="sparse=True"):
        found = run("adamw", table(), grads, lazy_rows=True)
    assert_same_run(found, run("adamw", table(), grads), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["jax", "keras", "chainer"])
def test_a_backend_without_sparse_gradients_refuses(backend):
    target = None if backend == "chainer" else {"table": np.ones((2, 2), "float32")}
    for recipe in ({"lazy_rows": True}, {"groups": [{"lazy_rows": True}]}):
        with pytest.raises(ArgumentError, match="dense gradients"):
            of.build({"optimizer": "adam", **recipe}, target, backend=backend)


def test_refusals_change_nothing():
    for recipe in ({"optimizer": "lamb"}, {"optimizer": "adam", "wrap": "cautious"}):
        with pytest.raises(ArgumentError, match="lazy_rows is for elementwise"):
            of.build(recipe, [table()], lazy_rows=True)
    with pytest.raises(ArgumentError, match="native"):
        of.build("torch.Adam", [table()], lazy_rows=True)
    opt = of.build("adam", [table()])
    opt.param_groups[0]["lazy_rows"] = True
    with pytest.raises(ArgumentError, match="when the group is added"):
        opt.step()
    outside = torch.sparse_coo_tensor(
        [[1, ROWS]], torch.ones(2, 5), (ROWS, 5), check_invariants=False
    )
    for keys, grad, cause in [
        ({"state_dtype": "int8"}, gradient(table(), 0), "blocks of 128"),
        ({"clip": {"adaptive": 0.1}}, gradient(table(), 0, 2), "whole units"),
        ({}, outside, "a row that it lacks"),
    ]:
        with pytest.raises(TargetError, match=cause):
            run({"optimizer": "adam", **keys}, param := table(), [grad], lazy_rows=True)
        assert torch.equal(param, table())


def test_ddp_reduces_sparse_gradients(tmp_path):
    distributed = torch.distributed
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        weights = []
        for module in (optim, torch.optim):
            torch.manual_seed(0)
            model = nn.parallel.DistributedDataParallel(nn.Embedding(ROWS, 4, sparse=True))
            opt = module.SparseAdam(model.parameters(), lr=0.1)
            for _ in range(3):
                opt.zero_grad()
                (model(torch.randint(ROWS, (20,))) ** 2).sum().backward()
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Sparse invariant")
                    opt.step()
            weights.append(model.module.weight)
        torch.testing.assert_close(*weights)
    finally:
        distributed.destroy_process_group()
