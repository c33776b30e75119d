"""Sums over a tensor and over the model, shared slots and weight slots, on every engine."""

import numpy as np
import pytest
import torch
from arrays import assert_close, draw
from drivers import BACKENDS, ENGINES, on, slots_of

import optfactory as of
from optfactory.rules import Number, Rule, Slot, Switch, is_zero, learning_rate

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation", "ignore:Gradients do not exist"
)

# One tensor spans two of a kernel's chunks, and two can be stacked.
SHAPES = {"a": (5, 3), "b": (5, 3), "c": (), "d": (0, 2), "e": (70_001,)}
GROUPS = [{"match": "b", "lr_scale": 0.5}]


def update(xp, grad, param, state, h):
    """Three reading passes: a mean, a total of what depends on it, and a sum that needs that."""
    centered = grad - xp.mean(grad)
    average = 0.5 * state.average + centered
    energy = 0.5 * state.energy + xp.total(average**2) / xp.total(1.0) * h.first
    share = xp.sum(xp.abs(average) / (1 + xp.sqrt(energy)) > 0.001) + xp.sum(h.t)
    seen = state.seen + xp.sum(xp.where(h.t > 1, grad > 0, 1.0))
    step = -h.lr * (average / xp.sqrt(energy) + 0.1 * (param - state.start) + 1 / share)
    return step, {"average": average, "energy": energy, "seen": seen}


STATE = {
    "average": Slot(),
    "seen": Slot(scalar=True),
    "start": Slot(weights=True),
    "energy": Slot("first", scalar=True, shared=True),
}
OPTIONS = {"lr": learning_rate(0.1), "first": Number(2.0)}
KINDS = {"fused": {"norms_only": True}, "matrix": {"elementwise": False}}


def plant(function=update, state=STATE, options=OPTIONS, **declared):
    of.register("planted", Rule(update=function, options=options, state=state, **declared))


def stream(dtype, shapes=SHAPES):
    """`b` has no gradient at first, and `a` none at the third update."""
    grads = [draw(shapes, seed, dtype) for seed in range(1, 5)]
    del grads[0]["b"], grads[2]["a"]
    return grads


def by_hand(weights, grads):
    w = {name: x.astype(float) for name, x in weights.items()}
    start, average, energy = dict(w), dict.fromkeys(w, 0.0), 2.0
    seen, t = dict.fromkeys(w, 0.0), dict.fromkeys(w, 0)
    for each in grads:
        for name, g in each.items():
            t[name] += 1
            average[name] = 0.5 * average[name] + g - (g.astype(float).mean() if g.size else 0)
            seen[name] += (g > 0).sum() if t[name] > 1 else g.size
        energy = 0.5 * energy + 2 * sum((average[name] ** 2).sum() for name in each) / len(each)
        for name in each:
            share = (np.abs(average[name]) / (1 + energy**0.5) > 0.001).sum() + t[name]
            step = average[name] / energy**0.5 + 0.1 * (w[name] - start[name]) + 1 / share
            w[name] = w[name] - (0.05 if name == "b" else 0.1) * step
    return w, seen


def check_against_hand(backend, kind, dtype, **arguments):
    plant(**KINDS[kind])
    weights, grads = draw(SHAPES, 0, dtype), stream(dtype)
    driver = backend({"optimizer": "planted", "groups": GROUPS}, weights, **arguments)
    for each in grads:
        driver.step(each)
    expected, seen = by_hand(weights, grads)
    assert {name: own["seen"] for name, own in slots_of(driver).items()} == seen
    return driver, expected


@on(ENGINES)
@pytest.mark.parametrize("kind", KINDS)
def test_nested_sums_equal_a_loop_by_hand(backend, kind):
    driver, expected = check_against_hand(backend, kind, backend.dtype)
    backend.assert_close(driver.weights(), expected)
    if backend.engine == "fused" and kind == "fused":
        assert {engine for engine, _ in of.engine_report(driver.opt).values()} == {"cpu"}


@on(ENGINES, "pytorch-fused", "pytorch-array", "numpy-array", "jax")
@pytest.mark.parametrize(("state_dtype", "error"), [("bfloat16", 2e-3), ("int8", 5e-3)])
def test_sums_see_compact_state_and_not_its_padding(backend, state_dtype, error):
    driver, expected = check_against_hand(backend, "fused", "float32", state_dtype=state_dtype)
    assert_close(driver.weights(), expected, 0, error)
    start = {name: own["start"] for name, own in slots_of(driver).items()}
    assert_close(start, draw(SHAPES, 0, "float32"), 0, 0)


@on(ENGINES)
@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_a_total_over_joined_tensors_counts_no_padding_and_no_absent_gradient(backend, state_dtype):
    def counting(xp, grad, param, state, h):
        return xp.total(grad + 1) + 1000 * xp.total(h.t) + 0 * state.last, {"last": grad}

    plant(counting, {"last": Slot()}, norms_only=True)
    zeros = {f"w{size}": np.zeros(size, "float32") for size in (1, 3, 40, 130, 200)}
    compact = {} if backend.name == "mlx" else {"state_dtype": state_dtype}
    driver = backend("planted", zeros, **compact)
    driver.step({name: x + 1 for name, x in zeros.items() if name != "w3"})
    driver.step({name: x + 1 for name, x in zeros.items() if name != "w40"})
    first, second = 2 * 371 + 4000, 2 * 334 + 7000
    expected = dict.fromkeys(zeros, first + second) | {"w3": second, "w40": first}
    assert_close(driver.weights(), {name: x + expected[name] for name, x in zeros.items()}, 0, 0)


def test_a_total_spans_engines_and_dtypes():
    plant(norms_only=True)
    weights, grads = draw(SHAPES, 0), stream("float32")
    arrays = {name: x.copy() for name, x in weights.items()}
    arrays["a"] = np.repeat(weights["a"], 2, 1)[:, ::2]
    arrays["b"] = weights["b"] = weights["b"].astype("float32")
    opt = of.build(
        {"optimizer": "planted", "groups": GROUPS}, arrays := arrays | {"b": +arrays["b"]}
    )
    for each in grads:
        opt.step(each)
    assert {engine for engine, _ in of.engine_report(opt).values()} == {"array", "cpu"}
    assert_close(arrays, by_hand(weights, grads)[0], 0, 1e-6)


@on(BACKENDS)
def test_a_total_leaves_out_the_parameters_of_other_rules(backend):
    plant(lambda xp, g, w, state, h: (xp.total(g), {}), {}, norms_only=True)
    zeros = {name: backend.array(0, 0) for name in "abc"}
    driver = backend(
        {"optimizer": "planted", "groups": [{"match": "c", "optimizer": "sgd"}]}, zeros
    )
    driver.step({"a": backend.array(1, 2), "b": backend.array(3, 4), "c": backend.array(5, 6)})
    assert {k: x.tolist() for k, x in driver.weights().items()} == {
        "a": [10, 10],
        "b": [10, 10],
        "c": pytest.approx([-0.5, -0.6]),
    }


@on(ENGINES)
@pytest.mark.filterwarnings("ignore:.*was skipped")
def test_a_skipped_update_and_an_open_window_leave_shared_slots_alone(backend):
    plant(norms_only=True)
    shapes = {"a": (5, 3), "b": (5, 3)}
    weights, grads = draw(shapes, 0, backend.dtype), stream(backend.dtype, shapes)
    recipe = {"optimizer": "planted", "groups": GROUPS, "nonfinite": "skip", "accumulate": 2}
    driver, spoilt = backend(recipe, weights), {k: x * np.nan for k, x in weights.items()}
    for each in (spoilt, *grads[:2], spoilt, *grads[2:]):
        driver.step(each)
        driver.step(each)
    backend.assert_close(driver.weights(), by_hand(weights, grads)[0])


@on(BACKENDS)
@pytest.mark.parametrize("saved_at", [0, 2])
def test_a_run_moves_to_every_backend(backend, saved_at, tmp_path):
    plant(norms_only=True)
    shapes, recipe = {"a": (5, 3), "b": (5, 3)}, {"optimizer": "planted", "groups": GROUPS}
    weights, grads = draw(shapes, 0, "float32"), stream("float32", shapes)
    for first, second in [(backend, BACKENDS["pytorch"]), (BACKENDS["numpy"], backend)]:
        driver = first(recipe, weights)
        for each in grads[:saved_at]:
            driver.step(each)
        driver.read(of.save_state, tmp_path / "state")
        driver = second(recipe, driver.weights())
        driver.write(of.load_state, tmp_path / "state")
        for each in grads[saved_at:]:
            driver.step(each)
        assert_close(driver.weights(), by_hand(weights, grads)[0], 0, 1e-6)


def test_first_values_are_those_at_the_first_update():
    """The weights are loaded, and a group is given its option, after the optimizer was built."""
    plant(norms_only=True)
    param = torch.nn.Parameter(torch.zeros(3))
    opt = of.build("planted", [param])
    param.data.copy_(torch.tensor([1.0, 2.0, 3.0]))
    opt.param_groups[0]["first"], param.grad = 8.0, torch.ones(3)
    opt.step()
    assert opt.state[param]["start"].tolist() == [1, 2, 3]
    assert opt.state_dict()["param_groups"][0]["optfactory"]["progress"]["planted:energy"] == 4


SHARED = {"n": Slot(scalar=True, shared=True)}
BREACHES = {
    "uses xp.sum, .* norms_only=True": (lambda xp, g, h: xp.sum(g), {}),
    "uses xp.total, .* elementwise=False": (lambda xp, g, h: xp.total(g), {}),
    "uses xp.eigh, .* not set norms_only": (lambda xp, g, h: xp.eigh(g), KINDS["fused"]),
    "shared slot 'n' depends on one tensor": (lambda xp, g, h: xp.norm(g), KINDS["fused"]),
    "shared slot 'n' depends on one": (lambda xp, g, h: xp.mean(g @ g), KINDS["matrix"]),
    "xp.total under is_zero": (
        lambda xp, g, h: 0 if is_zero(h.lr) else xp.total(g),
        KINDS["fused"],
    ),
    "xp.total inside xp.cond": (
        lambda xp, g, h: xp.cond(h.t > 1, lambda: xp.total(g), lambda: 0.0),
        KINDS["matrix"],
    ),
}


@pytest.mark.parametrize("message", BREACHES)
def test_a_breach_is_refused_when_building_in_the_same_words(message):
    value, declared = BREACHES[message]
    plant(lambda xp, g, w, state, h: (g, {"n": value(xp, g, h)}), SHARED, **declared)
    words = set()
    for backend in BACKENDS.values():
        with pytest.raises(of.OptFactoryError, match=message) as caught:
            backend("planted", {"a": np.ones((2, 2), "float32")})
        words.add(str(caught.value))
    assert len(words) == 1


@on(BACKENDS, "numpy", "jax")
def test_groups_that_take_different_totals_are_refused(backend):
    def maybe(xp, grad, param, state, h):
        return xp.total(grad) if h.sums else grad, {}

    plant(maybe, {}, {**OPTIONS, "sums": Switch(True)}, norms_only=True)
    ones = {name: backend.array(1, 1) for name in "ab"}
    with pytest.raises(of.OptFactoryError, match="calls xp.total differently"):
        backend({"optimizer": "planted", "groups": [{"match": "a", "sums": False}]}, ones).step(
            ones
        )


@pytest.mark.parametrize(
    ("slot", "message"),
    [
        (Slot(shared=True), "set scalar=True"),
        (Slot(1.0, weights=True), "takes no initial"),
        (Slot(options=("maximize",)), "no shape"),
        (Slot(shape=lambda shape, lr: shape, options=("lr",)), "must be static"),
        (Slot(shape=lambda shape, rank: shape, options=("rank",)), "unknown option 'rank'"),
    ],
)
def test_a_slot_that_makes_no_sense_is_refused(slot, message):
    with pytest.raises(of.OptFactoryError, match=message):
        plant(state={"n": slot}, elementwise=False)


def test_a_chainer_parameter_cannot_step_alone_under_a_total():
    driver = BACKENDS["chainer"]("prodigy", {"a": np.ones(2)})
    driver.params["a"].grad = np.ones(2)
    with pytest.raises(of.OptFactoryError, match="needs all gradients at once"):
        driver.params["a"].update()
