"""The array engine keeps its temporaries small, and joins compact state on the device."""

from functools import partial

import numpy as np
import pytest
import torch
from arrays import draw
from meta_tensors import metered_step
from test_rules import FUSED

import optfactory as of
from optfactory.engines.in_place import array

SHAPES = {"small": (5,), "matrix": (37, 29), "kernel": (3, 7, 5, 11), "wide": (2, 701), "one": ()}
STATE_DTYPES = ["float32", "bfloat16", "int8"]


def trained(backend, name, state_dtype, transposed):
    """The weights and every array of state after a few steps."""

    def made(seed):
        arrays = {k: np.array(x) for k, x in draw(SHAPES, seed, "f4").items()}
        arrays = {k: x.T if transposed else x for k, x in arrays.items()}
        return arrays if backend == "numpy" else {k: torch.from_numpy(x) for k, x in arrays.items()}

    params = made(0)
    target = params if backend == "numpy" else [x.requires_grad_() for x in params.values()]
    opt = of.build(name, target, engine="array", state_dtype=state_dtype, weight_decay=0.1)
    for seed in range(1, 5):
        if backend == "numpy":
            opt.step(made(seed))
            continue
        for param, grad in zip(target, made(seed).values(), strict=True):
            param.grad = grad
        opt.step()
    arrays = [*params.values(), *(x for state in opt.state.values() for x in state.values())]
    return [x.detach().double().numpy() if torch.is_tensor(x) else x for x in arrays]


@pytest.fixture
def cuts(monkeypatch):
    """Call it to lower the limit. It returns a list that gains each shape that is cut."""

    def lower(limit):
        shapes, cut = [], array.cut
        monkeypatch.setattr(array, "TEMPORARY_BYTES", limit)
        monkeypatch.setattr(array, "cut", lambda *given: shapes.append(given[0]) or cut(*given))
        return shapes

    return lower


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("backend", ["pytorch", "numpy"])
def test_results_do_not_depend_on_the_piece_size(backend, state_dtype, transposed, cuts):
    whole = trained(backend, "nadam", state_dtype, transposed)
    # PyTorch rounds a strided view's products and sums otherwise than a dense tensor's.
    exact = (backend, state_dtype, transposed) != ("pytorch", "float32", True)
    for limit in 9_000, 20_000:
        shapes = cuts(limit)
        for own, expected in zip(
            trained(backend, "nadam", state_dtype, transposed), whole, strict=True
        ):
            np.testing.assert_allclose(own, expected, rtol=0, atol=0 if exact else 3e-7)
        assert len(set(shapes)) == 3


@pytest.mark.parametrize(("name", "state_dtype"), [("prodigy", "float32"), ("lamb", "bfloat16")])
@pytest.mark.parametrize("backend", ["pytorch", "numpy"])
def test_sums_cover_every_piece(backend, name, state_dtype, cuts):
    whole = trained(backend, name, state_dtype, True)
    shapes = cuts(9_000)
    for own, expected in zip(trained(backend, name, state_dtype, True), whole, strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-5, atol=1e-6 * np.abs(expected).max())
    assert shapes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("name", ["sgd", "adamw", "rmsprop", "lion"])
def test_temporaries_stay_under_the_limit(name, state_dtype, dtype, cuts):
    cuts(limit := 10**6)
    build = partial(of.build, name, engine="array", state_dtype=state_dtype, **FUSED[name][-1])
    assert 0 < metered_step(build, [(201, 257)], dtype).peak < limit


@pytest.mark.parametrize("laid_out", [torch.clone, torch.t])
def test_a_huge_tensor_needs_under_256_megabytes(laid_out):
    build = partial(of.build, "adamw", engine="array")
    assert 0 < metered_step(build, [(2, 10**8 + 1)], laid_out=laid_out).peak < 256e6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("state_dtype", STATE_DTYPES[1:])
def test_compact_state_stays_on_the_device_and_is_batched(state_dtype, dtype):
    build = partial(of.build, "adamw", engine="array", state_dtype=state_dtype)
    few, many = (metered_step(build, [(3, 50), (128,)] * count, dtype) for count in (1, 10))
    assert few.uploads == few.reads == 0
    assert few.calls == many.calls
