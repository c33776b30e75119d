"""Odd but legal rules give the same result on every backend and engine.

A rule keeps each expression in a slot of its own. The reference evaluates the same text on NumPy's
float64 arrays and scalars.
"""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from drivers import ENGINES, on, slots_of

import optfactory as of
from optfactory.rules import Number, Rule, Slot, learning_rate

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation", "ignore:Gradients do not exist"
)

# g is the gradient and w the weight; t, the update's number, and zero, an option, are scalars.
UNARY = "abs cos exp expm1 floor log sign sqrt tanh".split()
PAIRS = [("g", "w"), ("g", "t"), ("t", "g"), ("g", "2"), ("1.5", "g"), ("t", "zero"), ("-3", "t")]
EVERY_FUNCTION = [
    *(f"xp.{name}({x})" for name in UNARY for x in ("g", "1 - t")),
    *(f"xp.{name}({a}, {b})" for name in ("maximum", "minimum") for a, b in PAIRS),
    *(f"({a}) {sign} {b}" for sign in ("+", "-", "*", "/", "**") for a, b in PAIRS),
    *(f"xp.where({a} {sign} {b}, g, w)" for sign in ("<", ">=", "!=") for a, b in PAIRS),
    *(f"xp.where(g {sign} 2, t, 0.1)" for sign in ("<=", ">", "==")),
    *("-g", "abs(g)", "g ** 0.5", "g ** -1", "g ** 3", "xp.clip(g, -t, 1)", "xp.clip(t, 0, w)"),
    *("xp.maximum(g, zero / zero)", "xp.minimum(zero / zero, g)"),
    *("xp.maximum(zero / zero, 1)", "xp.minimum(1, zero / zero)", "xp.sign(zero / zero)"),
]
ODD = [
    *(
        "0.1",
        "3",
        "t",
        "zero",
        "g",
        "w",
        "g > 0",
        "t > 1",
        "xp.isfinite(g)",
        "xp.isfinite(1 / zero)",
    ),
    *("xp.where(g > 0, 0.1, 0.7)", "xp.where(g > 0, 1, 0) / 3", "xp.where(t > 1, 1, 0) / 3"),
    *("xp.where(True, g, 1)", "xp.where(t > 1, g, 0.1)", "xp.where(g > 0, w > 1, g)"),
    *("(g > 0) * 0.1", "(g > 0) * t * w", "(t > 1) * g", "(g > 0) * (w > 1) * 0.1", "True * g"),
    "xp.where((g > 0) * (w > 1), g, 0.1)",
    "xp.where((g > 0) & (t > 1) | (w < 1), g, 0.1)",
    "xp.where((t > 1) & (g > 0) & True, g, 0.1)",
    "xp.where(False | (t > 1) | (zero > 0), g, 0.1)",
    "xp.where(t > 1, 1 / (t - 1), 1.0)",
    "xp.where(t > 1, 1 / xp.log(t), 1.0) * w",
    "xp.where(zero > 0, 1 / zero, 2.0)",
    "xp.where(t > 9, 10.0 ** (400 * t), 2.0)",
    "xp.where(t > 9, xp.sqrt((t - 9) ** 0.5), 2.0)",
    "xp.where(w > 9, w * (t - 9) ** 0.5, 2.0)",
    "xp.where(w > 9, xp.exp(200 * t), w)",
    "xp.where(w > 9, xp.minimum(w, xp.exp(200 * t)) * xp.exp(200 * t), w)",
    "xp.lerp(w, xp.where(g > 0, 1.0, 0.0) * g, 0.1)",
    *("xp.lerp(w, 1, 0.1)", "xp.lerp(t, w, w)", "xp.lerp(w, (g > 0) * 0.5, 1 / t)"),
    *("xp.add_scaled(w * 1, g, t)", "xp.add_scaled(0.1, g, w)", "xp.divide_floored(g, w * 1, t)"),
]
NORMS = ["xp.norm(w)", "w / xp.norm(w)", "xp.where(xp.norm(w) > 2, 0.1, t)", "xp.norm(w * t) * g"]
NORMS += ["xp.lerp(w, xp.where(g > 0, 0.1, 0.7) * g, 0.1)", "xp.norm(xp.where(g > 0, 0.1, 0))"]
MATRIX = [
    "xp.reshape(xp.reshape(w, (-1,)), w.shape)",
    "w - xp.mean(w, -1) if w.ndim and 0 not in w.shape else w",
    "xp.where(w > 1, 0.1, 0.7) @ xp.permute_dims(w, (1, 0)) @ w if w.ndim == 2 else t",
]
# n is the slot's own last value.
SCALARS = ["0.1", "n + t", "t > 1", "xp.where(t > 1, n / (t - 1), 1.0)"]
OWN_SCALARS = ["0.5 * n + xp.norm(w)", "xp.where(xp.norm(w) > 2, t, 0.1)", "xp.norm(w) > 2"]
KINDS = {
    "elementwise": ({}, ODD, SCALARS),
    "norms": ({"elementwise": False, "norms_only": True}, NORMS, SCALARS + OWN_SCALARS),
    "matrix": (
        {"elementwise": False},
        ODD + NORMS + MATRIX,
        SCALARS + OWN_SCALARS + ["n + w.ndim"],
    ),
}
VALUES = np.array([-2.5, -1, 0, 0.375, 2, np.nan, np.inf, -np.inf])
# Equal shapes share a batch on PyTorch, and four small shapes share a pack when traced.
SHAPES = {"a": (2, 4), "b": (2, 4), "c": (), "d": (0, 3), "e": (3,), "f.kernel": (2, 2)}


def plant(declared, arrays, scalars=(), increment="0.0"):
    texts = [compile(text, text, "eval") for text in (*arrays, *scalars)]

    def update(xp, grad, param, state, h):
        names = {"xp": xp, "g": grad, "w": param, "t": h.t, "zero": h.zero}
        new = {
            f"s{index}": eval(text, names | {"n": getattr(state, f"s{index}")})
            for index, text in enumerate(texts)
        }
        return eval(increment, names | {"n": state.s0}), new

    slots = {f"s{i}": Slot(0.25, scalar=i >= len(arrays)) for i in range(len(texts))}
    options = {"lr": learning_rate(1.0), "zero": Number(0.0)}
    rule = Rule(update=update, options=options, state=slots, **declared)
    of.register("planted", rule)
    return rule


REFERENCE = SimpleNamespace(
    **{name: getattr(np, name) for name in [*UNARY, "isfinite", "where", "maximum", "minimum"]},
    clip=np.clip,
    reshape=np.reshape,
    permute_dims=np.transpose,
    norm=lambda x: np.sqrt((x**2).sum()),
    mean=lambda x, axis: x.mean(axis, keepdims=True),
    lerp=lambda a, b, share: (1 - share) * a + share * b,
    add_scaled=lambda a, b, factor: a + factor * b,
    divide_floored=lambda a, b, floor: a / np.maximum(b, floor),
)


def compare(backend, rule, dtype, texts, missing=None):
    """Two updates. The second has no gradient for the parameter `missing`."""
    weights, grads = {}, {}
    for index, (name, shape) in enumerate(SHAPES.items()):
        weights[name] = np.resize(np.roll([0.5, 2, 1.5, 3, 0.25], index), shape)
        grads[name] = np.resize(np.roll(VALUES, -index), shape)
    given = "float64" if dtype == "float64" else "float32"
    driver = backend("planted", {k: x.astype(given) for k, x in weights.items()}, dtype)
    weights = backend.as_torch(weights)
    states = {name: dict.fromkeys(rule.state, np.float64(0.25)) for name in SHAPES}
    tolerance, wrong = 1e-12 if dtype == "float64" else 1e-5, {}
    for t in (1, 2):
        driver.step({name: x.astype(given) for name, x in grads.items()})
        for name, grad in backend.as_torch(grads).items():
            h = SimpleNamespace(t=np.float64(t), zero=np.float64(0))
            with np.errstate(all="ignore"):
                step, new = rule.update(
                    REFERENCE, grad, weights[name], SimpleNamespace(**states[name]), h
                )
                weights[name], states[name] = weights[name] + step, new
        slots, moved = slots_of(driver), backend.as_torch(driver.weights())
        for name, (slot, text) in itertools.product(SHAPES, zip(rule.state, texts, strict=False)):
            actual, expected = slots[name][slot], np.float64(states[name][slot])
            if not np.allclose(actual, expected, tolerance, tolerance, equal_nan=True):
                wrong.setdefault(text, f"{name} at update {t}: {actual} for {expected}")
        assert not wrong, "\n".join(map(str, wrong.items()))
        for name in SHAPES:
            np.testing.assert_allclose(moved[name], weights[name], tolerance, err_msg=name)
        grads.pop(missing, None)


# Chainer's arrays are NumPy's and Keras's are JAX's, so the longer lists leave those two out.
DISTINCT = "pytorch-fused", "pytorch-array", "numpy-array", "jax", "mlx"


@on(ENGINES, *DISTINCT)
def test_every_function_with_every_kind_of_operand(backend):
    compare(backend, plant({}, EVERY_FUNCTION), "float32", EVERY_FUNCTION)


@on(ENGINES, *DISTINCT)
@pytest.mark.parametrize("kind", KINDS)
def test_odd_expressions(backend, kind):
    declared, arrays, _ = KINDS[kind]
    compare(backend, plant(declared, arrays), "float32", arrays)


@on(ENGINES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_tensor_has_its_own_scalar_slots(backend, kind):
    declared, _, scalars = KINDS[kind]
    compare(backend, plant(declared, [], scalars, "n * w"), "float32", scalars, missing="b")


@on(ENGINES, "pytorch-fused", "pytorch-array", "numpy-array", "jax")
@pytest.mark.parametrize(
    ("kind", "dtype"), [("elementwise", "float64"), ("norms", "float64"), ("norms", "float16")]
)
def test_odd_expressions_in_other_dtypes(backend, kind, dtype):
    import jax

    declared, arrays, scalars = KINDS[kind]
    with jax.enable_x64(dtype == "float64"):
        compare(backend, plant(declared, arrays, scalars), dtype, arrays + scalars)


@on(ENGINES, *DISTINCT)
@pytest.mark.parametrize("kind", ["elementwise", "matrix"])
@pytest.mark.parametrize("increment", ["1", "1 / t", "w", "n", "g > 0"])
def test_odd_increments(backend, kind, increment):
    compare(backend, plant(KINDS[kind][0], ["w"], (), increment), "float32", ["w"])


@on(ENGINES, *DISTINCT)
def test_a_norm_as_the_increment(backend):
    compare(backend, plant(KINDS["norms"][0], ["w"], (), "xp.norm(w)"), "float32", ["w"])


@on(ENGINES, "pytorch-array", "numpy-array", "jax")
@pytest.mark.parametrize("kind", ["elementwise", "matrix"])
def test_an_array_in_a_scalar_slot_is_refused(backend, kind):
    plant(KINDS[kind][0], [], ["g"], "g")
    ones = {"a": np.ones(2, "float32"), "b": np.ones(2, "float32")}
    driver = backend("planted", ones) if kind == "matrix" else None  # Only there do shapes tell.
    with pytest.raises(of.OptFactoryError, match="scalar slot 's0' was given an array"):
        driver.step(ones) if driver else backend("planted", ones)
    assert not driver or driver.weights()["a"].tolist() == [1, 1]
