"""What matrix rules such as SOAP and GaLore need, against NumPy and SciPy by hand."""

import numpy as np
import pytest
import scipy.linalg
from arrays import assert_close, draw
from drivers import BACKENDS, on, slots_of

import optfactory as of
from optfactory.control import run_of
from optfactory.rules import Count, Rule, Slot, learning_rate

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

SHAPES = {"a": (5, 3), "b": (5, 3), "c": (5, 3), "wide": (3, 4)}


def signed(basis):
    return basis * np.sign((basis**3).sum(0))


def plant(update, state=None, **options):
    options = {"lr": learning_rate(0.1), **options}
    of.register(
        "planted", Rule(update=update, options=options, state=state or {}, elementwise=False)
    )


def projected(xp, grad, param, state, h):
    def fresh():
        u, s, _ = xp.svd(grad)
        return xp.take(u, range(h.rank), axis=1), xp.sum(s) / h.t

    basis, size = xp.cond(h.t == 2 * xp.floor(h.t / 2) + 1, fresh, lambda: (state.basis, 1.0))
    step = basis @ (xp.permute_dims(basis, (1, 0)) @ grad)
    return -h.lr * h.t * step / size, {"basis": basis}


@on(BACKENDS)
def test_a_projection_of_a_chosen_rank_that_is_renewed_every_other_update(backend):
    basis = Slot(shape=lambda shape, rank: (shape[0], rank), options=("rank",))
    plant(projected, {"basis": basis}, rank=Count(1))
    weights, bases = draw(SHAPES, 0, backend.dtype), {}
    driver = backend("planted", weights, rank=2)
    for t in (1, 2, 3):
        driver.step(grads := draw(SHAPES, t, backend.dtype))
        for name, grad in grads.items():
            u, s, _ = scipy.linalg.svd(grad.astype(float))
            if t != 2:
                bases[name] = signed(u[:, :2])
            size = 1 if t == 2 else s.sum() / t
            weights[name] = weights[name] - 0.1 * t * bases[name] @ bases[name].T @ grad / size
    assert_close(driver.weights(), weights, 0, 1e-5)
    assert_close({name: own["basis"] for name, own in slots_of(driver).items()}, bases, 0, 1e-5)


def _eigh(xp, g):
    values, vectors = xp.eigh(xp.permute_dims(g, (1, 0)) @ g)
    order = xp.argsort(values, descending=True)[:2]
    return xp.mean(xp.take(vectors, order, axis=1) * xp.take(values, order), 1)[:, 0]


def _eigh_by_hand(g):
    values, vectors = scipy.linalg.eigh(g.T @ g)
    return (signed(vectors) * values)[:, -2:].mean(1)


def _qr(xp, g):
    q, r = xp.qr(g)
    return q @ r + xp.mean(q, 1) + xp.mean(r, 0)


def _qr_by_hand(g):
    q = signed(scipy.linalg.qr(g, mode="economic")[0])
    return g + q.mean(1, keepdims=True) + (q.T @ g).mean(0)


def _svd(xp, g):
    u, s, vh = xp.svd(g)
    return u * s @ vh + xp.mean(vh, 0)


def _svd_by_hand(g):
    u, s, _ = scipy.linalg.svd(g, full_matrices=False)
    return g + (signed(u).T @ g / s[:, None]).mean(0)


CASES = {
    "eigh": (_eigh, _eigh_by_hand),
    "qr": (_qr, _qr_by_hand),
    "svd": (_svd, _svd_by_hand),
    "a condition on values": (
        lambda xp, g: xp.cond(xp.sum(g) > 0, lambda: g, lambda: -2 * g),
        lambda g: g if g.sum() > 0 else -2 * g,
    ),
    "ties keep their order": (
        lambda xp, g: xp.take(g, xp.argsort(xp.sign(g[0])), axis=-1),
        lambda g: np.hstack([g[:, g[0] < 0], g[:, g[0] > 0]]),
    ),
}


@on(BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_the_same_result_and_signs_everywhere(backend, case):
    ours, by_hand = CASES[case]
    plant(lambda xp, grad, param, state, h: (0 * param + ours(xp, grad), {}))
    grads = draw(SHAPES, 3, backend.dtype)
    driver = backend("planted", {name: 0 * grad for name, grad in grads.items()})
    driver.step(grads)
    expected = {name: 0 * grad + by_hand(grad.astype(float)) for name, grad in grads.items()}
    assert_close(driver.weights(), expected, 0, 2e-5)


@on(BACKENDS)
@pytest.mark.parametrize("case", ["eigh", "qr", "svd"])
def test_nan_passes_through_a_decomposition(backend, case):
    plant(lambda xp, grad, param, state, h: (0 * param + CASES[case][0](xp, grad), {}))
    driver = backend("planted", {"a": np.zeros((3, 3), backend.dtype)})
    driver.step({"a": np.diag(backend.array(1, np.nan, 2))})
    assert np.isnan(driver.weights()["a"]).all()


@on(BACKENDS, "numpy", "pytorch")
def test_the_side_that_is_not_taken_is_not_called(backend):
    calls = []

    def update(xp, grad, param, state, h):
        return xp.cond(h.t == 2, lambda: calls.append(h.t) or grad, lambda: -grad), {}

    plant(update)
    driver = backend("planted", {"a": np.zeros((2, 2))})
    calls.clear()
    driver.run([{"a": np.ones((2, 2))}] * 3)
    assert calls == [2]


def test_jax_branches():
    import jax

    plant(lambda xp, g, w, s, h: (xp.cond(h.t > 1, lambda: _svd(xp, g), lambda: g), {}))
    driver = BACKENDS["jax"]("planted", {"a": np.zeros((2, 2), "float32")})
    steps = jax.make_jaxpr(driver.opt.update)(driver.params, driver.state, driver.params).eqns
    assert [step.primitive.name for step in steps if "svd" in str(step)] == ["cond"]


def by_rows(xp, grad, param, state, h):
    """It tells rows from columns, and has a slot of each kind."""
    rows = state.rows + xp.mean(grad * grad, -1)
    total = state.total + grad
    return -h.lr * total / xp.sqrt(rows), {"rows": rows, "total": total}


@pytest.mark.parametrize("shape", [(6, 4), (4, 4)])
def test_a_rule_with_slots_of_its_own_sees_a_transposed_weight_as_on_jax(shape, tmp_path):
    import torch
    from transformers.pytorch_utils import Conv1D

    plant(by_rows, {"rows": Slot(shape=lambda shape: (shape[0], 1)), "total": Slot()})
    recipe, path = {"optimizer": "planted", "wrap": "ema"}, tmp_path / "state.safetensors"
    first, *stream = (draw({"kernel": shape}, seed, "float32") for seed in range(5))
    on_jax = BACKENDS["jax"](recipe, first)
    on_jax.run(stream[:2])
    on_jax.read(of.save_state, path)
    layer = Conv1D(*shape[::-1])
    layer.weight.data, layer.bias = torch.tensor(on_jax.weights()["kernel"]), None
    opt = of.build(recipe, layer)
    of.load_state(opt, path, rename={"kernel": "weight"})
    opt.load_state_dict(opt.state_dict())
    for grads in stream[2:]:
        layer.weight.grad = torch.tensor(grads["kernel"])
        opt.step()
        on_jax.step(grads)
    assert_close({"kernel": layer.weight.detach().numpy()}, on_jax.weights(), 0, 1e-6)
    slots = run_of(opt).snapshot(None).slots["weight"]
    assert_close(slots, slots_of(on_jax)["kernel"], 0, 1e-5)
    averages = of.eval_weights(on_jax.opt, state=on_jax.state, params=on_jax.params)
    with of.eval_weights(opt):
        assert_close({"kernel": layer.weight.detach().numpy()}, averages, 0, 1e-6)
