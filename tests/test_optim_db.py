"""PyTorch's own database of optimizer cases, run on `optfactory.optim` beside `torch.optim`.

Its cases for `differentiable=True` are left out.
"""

import copy
import warnings

import pytest
import torch
from hypothesis import settings

from optfactory import optim

# The import freezes torch.backends' flags and changes Hypothesis's profile, for every other test.
settings.register_profile("before", settings())
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db
settings.load_profile("before")

INFOS = [info for info in optim_db if getattr(optim, info.name) is not info.optim_cls]
EVERY_CLASS = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)
SHAPES = [(4, 3), (2, 5), (3, 3)]


@pytest.fixture(autouse=True)
def muon_iterates_in_float32(monkeypatch):
    """As optfactory's does on a CPU. test_muon_precision.py compares the two in bfloat16."""
    monkeypatch.setattr("torch.Tensor.bfloat16", lambda tensor: tensor.clone())


def pair(info, kwargs, arrange=list, dtypes=(torch.float32,) * 3):
    """Our optimizer and PyTorch's, on equal parameters."""
    opts = []
    for cls in (getattr(optim, info.name), info.optim_cls):
        torch.manual_seed(0)
        params = [torch.nn.Parameter(torch.randn(x, dtype=dtypes[i])) for i, x in enumerate(SHAPES)]
        opts.append(cls(arrange(params), **copy.deepcopy(kwargs)))
    return opts


def cases(info):
    return [case.kwargs for case in info.optim_inputs_func(device="cpu")]


def params_of(opt):
    return [param for group in opt.param_groups for param in group["params"]]


def step(opts, seed, edit=lambda index, grad: grad):
    for opt in opts:
        torch.manual_seed(seed)
        for index, param in enumerate(params_of(opt)):
            param.grad = edit(index, torch.randn_like(param))
            if param.grad is not None and isinstance(opt, torch.optim.SparseAdam):
                param.grad = param.grad.to_sparse()
        opt.step()


def assert_same(ours, theirs, case):
    def close(found, expected):
        torch.testing.assert_close(found, expected, check_dtype=False, msg=lambda x: f"{case}: {x}")

    for found, expected in zip(params_of(ours), params_of(theirs), strict=True):
        close(found, expected)
        state = {k: x for k, x in theirs.state.get(expected, {}).items() if x is not None}
        if isinstance(state.get("step"), int):  # SparseAdam's.
            state["step"] = torch.tensor(state["step"])
        close({key: ours.state[found][key] for key in state}, state)
    for found, expected in zip(ours.param_groups, theirs.param_groups, strict=True):
        for key in expected.keys() - {"params"}:
            assert found[key] == expected[key], (case, key)


@EVERY_CLASS
def test_values_state_and_groups(info):
    hints = [{}, *({flag: True} for flag in info.supported_impls if flag != "differentiable")]
    for kwargs in cases(info):
        has_tensors = "tensor" in repr(kwargs)
        for hint in hints[: 1 if has_tensors else None]:
            ours, theirs = opts = pair(info, kwargs | hint)
            assert ours.defaults == theirs.defaults
            for seed in range(7):
                step(opts, seed)
            assert_same(ours, theirs, kwargs | hint)


@pytest.mark.parametrize("info", [x for x in INFOS if x.supports_complex], ids=lambda x: x.name)
@pytest.mark.parametrize("before", [0, 3])
def test_complex_values_and_state_pass_both_ways(info, before):
    dtypes = torch.complex64, torch.float32, torch.complex64
    for kwargs in cases(info):
        opts, followers = (pair(info, kwargs, dtypes=dtypes) for _ in range(2))
        for seed in range(before):
            step([*opts, *followers], seed)
        for follower, source in zip(followers, reversed(opts), strict=True):
            follower.load_state_dict(copy.deepcopy(source.state_dict()))
        for seed in range(3, 7):
            step([*opts, *followers], seed)
        for opt in (opts[0], *followers):
            assert_same(opt, opts[1], kwargs)
            state = opt.state[params_of(opt)[0]].values()
            assert all(x.dtype == torch.complex64 for x in state if getattr(x, "ndim", 0))


@EVERY_CLASS
def test_groups_with_names_and_values_of_their_own(info):
    def arrange(params):
        named = list(zip(["embed.weight", "body.weight", "head.weight"], params, strict=True))
        return [{"params": named[:1], "lr": 0.003}, {"params": named[1:2]}]

    for kwargs in cases(info):
        opts = pair(info, kwargs, arrange)
        step(opts, 0)
        for opt in opts:
            opt.add_param_group({"params": [("lm_head.weight", torch.ones(5, 2))], "lr": 0.02})
        for seed in range(1, 4):
            step(opts, seed)
        assert_same(*opts, kwargs)


@EVERY_CLASS
def test_missing_and_zero_gradients(info):
    for kwargs in cases(info):
        opts = pair(info, kwargs)
        step(opts, 0, lambda index, grad: None)
        for seed in range(6):
            step(opts, seed, lambda i, grad, seed=seed: [grad, None, grad * 0][(i + seed) % 3])
        assert_same(*opts, kwargs)


@pytest.mark.parametrize("info", [x for x in INFOS if x.supports_sparse], ids=lambda x: x.name)
@pytest.mark.parametrize("maximize", [False, True])
def test_sparse_gradients(info, maximize):
    kwargs, schedulers = info.metadata_for_sparse
    opts = pair(info, kwargs | {"maximize": maximize})
    running = [make(opt) for opt in opts for make in schedulers]
    for seed in range(6):
        step(opts, seed, lambda index, grad: grad.relu().to_sparse())
        advance(running)
    for ours, theirs in zip(*map(params_of, opts), strict=True):
        torch.testing.assert_close(ours, theirs)


def advance(schedulers):
    for scheduler in schedulers:
        scheduler.step(
            *[1.0] if isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau) else []
        )


@EVERY_CLASS
def test_schedulers(info):
    for makers in info.scheduler_inputs:
        for kwargs in cases(info):
            opts = pair(info, kwargs)
            running = [make(opt) for opt in opts for make in makers]
            for seed in range(13):
                step(opts, seed)
                advance(running)
            assert_same(*opts, kwargs)


@EVERY_CLASS
@pytest.mark.parametrize("before", [0, 3])
def test_state_dicts_pass_both_ways(info, before):
    for kwargs in cases(info):
        ours, theirs = opts = pair(info, kwargs)
        for seed in range(before):
            step(opts, seed)
        saved = [copy.deepcopy(opt.state_dict()) for opt in opts]
        assert saved[0]["param_groups"][0].keys() >= saved[1]["param_groups"][0].keys()
        followers = pair(info, {})
        for follower, state in zip(followers, reversed(saved), strict=True):
            follower.load_state_dict(state)
            for param, source in zip(params_of(follower), params_of(theirs), strict=True):
                param.data.copy_(source)
        for seed in range(3, 6):
            step([theirs, *followers], seed)
        for follower in followers:
            assert_same(follower, theirs, kwargs)


@EVERY_CLASS
def test_error_inputs(info):
    for case in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
        given = case.optimizer_error_input
        if case.error_on is OptimizerErrorEnum.STEP_ERROR:
            opt = getattr(optim, info.name)(given.params, **given.kwargs)
            with pytest.raises(case.error_type, match=case.error_regex):
                opt.step()
            continue
        params = [torch.ones(2, 2, requires_grad=True)] if given.params is None else given.params
        with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
            warnings.simplefilter("error")
            getattr(optim, info.name)(params, **given.kwargs)
