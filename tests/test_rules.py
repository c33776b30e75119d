"""The elementwise rules against torch.optim and Optax in float64, and worked numbers."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from trajectories import error, problem, run_optax, run_ours, run_torch

import optfactory
from optfactory.lookup import find_rule

STEPS = 200
SCALES = (1.0, 1e-3, 1e-6)
TORCH = {
    "sgd": "SGD",
    "adam": "Adam",
    "adamw": "AdamW",
    "adadelta": "Adadelta",
    "adagrad": "Adagrad",
    "rmsprop": "RMSprop",
    "adamax": "Adamax",
    "nadam": "NAdam",
    "radam": "RAdam",
    "asgd": "ASGD",
}


def powers(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


def or_zero(numbers):
    return numbers | st.just(0.0)


FLAG = st.booleans()
SHAPES = st.lists(st.lists(st.integers(1, 5), max_size=3).map(tuple), min_size=1, max_size=3)
EPS = powers(-10, -4)
MOMENTUM = or_zero(st.floats(0.1, 0.95))
SHARED = {"lr": powers(-3, -2), "weight_decay": or_zero(powers(-4, -1)), "maximize": FLAG}
ADAM = {"betas": st.tuples(MOMENTUM, st.floats(0.9, 0.9999)), "eps": EPS}
OPTAX = {"b1": MOMENTUM, "b2": st.floats(0.9, 0.9999), "decoupled_weight_decay": FLAG}
DRAWN = {
    "sgd": {
        "lr": powers(-1, 0),
        "momentum": MOMENTUM,
        "dampening": or_zero(st.floats(0.1, 0.9)),
        "nesterov": FLAG,
    },
    "adam": {**ADAM, "amsgrad": FLAG, "decoupled_weight_decay": FLAG},
    "adamw": {**ADAM, "amsgrad": FLAG},
    "adadelta": {"lr": powers(-1, 0), "rho": st.floats(0.5, 0.99), "eps": EPS},
    "adagrad": {
        "lr": powers(-2, -1),
        "lr_decay": or_zero(powers(-3, -1)),
        "initial_accumulator_value": or_zero(powers(-12, -1)),
        "eps": EPS,
    },
    "rmsprop": {"alpha": st.floats(0.9, 0.999), "eps": EPS, "momentum": MOMENTUM, "centered": FLAG},
    "adamax": ADAM,
    "nadam": {**ADAM, "momentum_decay": or_zero(powers(-3, 0)), "decoupled_weight_decay": FLAG},
    "radam": {**ADAM, "decoupled_weight_decay": FLAG},
    "asgd": {"lambd": or_zero(powers(-4, -1)), "alpha": st.floats(0.5, 1), "t0": powers(0, 3)},
    "lion": OPTAX,
    "adabelief": {**OPTAX, "eps": powers(-16, -4), "eps_root": or_zero(powers(-16, -8))},
}


def options_of(name):
    def allowed_by_torch(options):
        if options.get("nesterov"):
            return options | {"momentum": options["momentum"] or 0.9, "dampening": 0.0}
        return options

    return st.fixed_dictionaries(SHARED | DRAWN[name]).map(allowed_by_torch)


def reference(name, options, weights, grads):
    if name in TORCH:
        return run_torch(TORCH[name], options, weights, grads)
    options = dict(options)
    options["learning_rate"] = options.pop("lr")
    if options.pop("maximize", False):
        grads = [[-g for g in step] for step in grads]
    if not options.pop("decoupled_weight_decay", True):
        options |= {"coupled_decay": options["weight_decay"], "weight_decay": 0.0}
    return run_optax(name, options, weights, grads)


def check(name, options, shapes, scale, engine, seed=0):
    # Decay follows the gradients' scale, or it would drown them. Coupled decay that dominates
    # also makes the adaptive rules chaotic, so that no two roundings of them agree.
    options = options | {"weight_decay": options["weight_decay"] * scale}
    weights, grads = problem(shapes, STEPS, scale, seed=seed)
    found = run_ours(name, options, weights, grads, engine=engine)
    assert error(found, reference(name, options, weights, grads), weights) < 1e-9


def test_every_elementwise_rule_is_covered():
    declared = {name: find_rule(name) for name in optfactory.list_optimizers()}
    own = {n: r for n, r in declared.items() if r.update.__module__.startswith("optfactory.rules")}
    del own["schedule_free_adamw"]  # It has a file of its own.
    del own["rprop"]  # It has no weight decay, and is in test_asgd_rprop.py.
    assert {name for name, rule in own.items() if rule.elementwise} == set(DRAWN) == set(FUSED)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("name", DRAWN)
def test_array_engine_matches_reference(name, scale):
    @settings(max_examples=6 if name in TORCH else 3, derandomize=True, deadline=None)
    @given(options_of(name), SHAPES, st.integers(0, 2**16))
    @example(FUSED[name][-1], [(4, 3), ()], 0)
    def run(options, shapes, seed):
        check(name, options, shapes, scale, "array", seed)

    run()


# Each set of switches is a kernel to compile, so these few turn every switch both off and on.
PLAIN = {"lr": 3e-3, "weight_decay": 0.0}
BUSY = {"lr": 3e-3, "weight_decay": 0.05, "maximize": True}
BETAS = {"betas": (0.8, 0.95), "eps": 1e-6}
FUSED = {
    "sgd": [
        PLAIN | {"lr": 0.1},
        BUSY | {"lr": 0.1, "momentum": 0.9, "nesterov": True},
        PLAIN | {"lr": 0.1, "momentum": 0.8, "dampening": 0.3},
    ],
    "adam": [PLAIN | {"weight_decay": 0.05}, BUSY | BETAS | {"decoupled_weight_decay": True}],
    "adamw": [PLAIN, BUSY | BETAS | {"amsgrad": True}],
    "adadelta": [BUSY | {"lr": 0.5, "rho": 0.8, "eps": 1e-6}],
    "adagrad": [BUSY | {"lr": 0.1, "lr_decay": 0.01, "initial_accumulator_value": 1e-7}],
    "rmsprop": [PLAIN, BUSY | {"alpha": 0.9, "eps": 1e-6, "momentum": 0.5, "centered": True}],
    "adamax": [BUSY | BETAS],
    "nadam": [BUSY | BETAS | {"momentum_decay": 0.1, "decoupled_weight_decay": True}],
    "radam": [PLAIN, BUSY | BETAS],
    "asgd": [BUSY | {"lambd": 0.01, "t0": 5}],
    "lion": [BUSY | {"b1": 0.8, "b2": 0.95}],
    "adabelief": [BUSY | {"b1": 0.8, "b2": 0.95, "eps": 1e-6, "eps_root": 1e-14}],
}


@pytest.mark.parametrize(
    ("name", "options"), [(name, options) for name, cases in FUSED.items() for options in cases]
)
def test_fused_engine_matches_reference(name, options):
    for scale in SCALES:
        check(name, options, [(7, 5), (3,), ()], scale, "fused")


@pytest.mark.parametrize("name", ["adagrad", "adamw", "rmsprop", "adamax", "nadam", "radam"])
def test_defaults_are_pytorchs(name):
    weights, grads = problem([(4, 3)], 20, 1e-6)
    found = run_ours(name, {}, weights, grads, engine="array")
    assert error(found, run_torch(TORCH[name], {}, weights, grads), weights) < 1e-9


@pytest.mark.parametrize(
    ("name", "options"),
    [("sgd", {"lr": 1.0}), ("adam", {"lr": 1e-3}), ("adadelta", {"rho": 0.95, "eps": 1e-8})],
)
def test_defaults_are_espnets(name, options):
    weights, grads = problem([(4, 3)], 20, 1e-4)
    found = run_ours(name, {}, weights, grads, engine="array")
    assert error(found, run_torch(TORCH[name], options, weights, grads), weights) < 1e-9


def final_weight(name, options, start, grads, backend):
    stream = [[np.array([grad])] for grad in grads]
    return run_ours(name, options, [np.array([start])], stream, backend, "array")[0].item()


BACKENDS = pytest.mark.parametrize("backend", ["numpy", "pytorch", "chainer"])


@BACKENDS
@pytest.mark.parametrize(
    ("convention", "moved"), [(None, 0.5), ("keras", 0.030653), ("chainer", 0.030653)]
)
def test_adam_with_a_gradient_equal_to_eps(backend, convention, moved):
    options = {"lr": 1.0, "eps": 1e-8, "convention": convention}
    assert final_weight("adam", options, 0.0, [1e-8], backend) == pytest.approx(-moved, abs=1e-6)


@BACKENDS
@pytest.mark.parametrize(
    ("options", "end"),
    [
        ({"weight_decay": 0.1}, 0.9999),
        ({"weight_decay_rate": 0.1, "convention": "chainer"}, 0.9),
        ({"weight_decay": 0.1, "convention": "chainer"}, 0.9),
    ],
)
def test_adamw_decay_without_a_gradient(backend, options, end):
    found = final_weight("adamw", {"lr": 1e-3, **options}, 1.0, [0.0], backend)
    assert found == pytest.approx(end, abs=1e-12)


@pytest.mark.parametrize(("convention", "end"), [(None, -0.119), ("keras", -0.2)])
def test_sgd_momentum_when_the_rate_falls(convention, end):
    import torch

    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = optfactory.build(
        "sgd", [weight], momentum=0.9, convention=convention, engine="array"
    )
    for rate in (0.1, 0.01):
        optimizer.param_groups[0]["lr"], weight.grad = rate, torch.ones_like(weight)
        optimizer.step()
    assert weight.item() == pytest.approx(end, abs=1e-12)


def test_a_late_gradient_starts_its_own_first_step():
    weights = {"early": np.ones(1), "late": np.ones(1)}
    optimizer = optfactory.build("adamw", weights, lr=0.1, weight_decay=0.5, engine="array")
    for _ in range(2):
        optimizer.step({"early": np.ones(1), "late": None})
    assert weights["late"] == 1
    optimizer.step({"early": np.ones(1), "late": np.ones(1)})
    assert weights["late"] == pytest.approx(1 - 0.1 * 0.5 - 0.1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", DRAWN)
def test_zero_gradients_move_nothing(name, dtype):
    weights = [np.ones(shape, dtype) for shape in [(3,), (), (0, 2)]]
    grads = [[np.zeros_like(w) for w in weights]] * 8
    undecayed = {"lambd": 0} if name == "asgd" else {"weight_decay": 0}
    for found in run_ours(name, undecayed, weights, grads, engine="array"):
        assert (found == 1).all()


def test_centered_rmsprop_survives_a_steady_gradient():
    """Rounding takes the variance below zero, where a bare square root gives NaN."""
    grads = [[np.linspace(0.1, 1, 50, dtype="float32")]] * 100
    options = {"centered": True, "rho": 0.5}
    [found] = run_ours("rmsprop", options, [np.zeros(50, "float32")], grads, engine="array")
    assert np.isfinite(found).all()
