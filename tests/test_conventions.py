"""Every convention, run on another backend, against that framework's own optimizer."""

import inspect
from dataclasses import dataclass, field
from importlib import import_module

import pytest
import trajectories
from trajectories import error, problem, run_ours

import optfactory
from optfactory.lookup import find_rule


@dataclass
class Case:
    """Both optimizers get `arguments`. `implied` is what the peer's class says by its name."""

    rule: str
    peer: str
    arguments: dict = field(default_factory=dict)
    implied: dict = field(default_factory=dict)
    scales: tuple = (1e-3, 1e-6, 1e-8)


# The default scales put gradients near eps, whether it is inside the root or outside. A rule
# whose step shrinks with the gradient needs large ones for float32 weights to register it.
LARGE = {"scales": (1.0,)}
MIDDLE = {"scales": (1.0, 1e-3)}
RATE = {"learning_rate": 0.01}
TORCH_ADAM = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 1e-5}
CHAINER_ADAM = {"alpha": 0.01, "beta1": 0.8, "beta2": 0.95, "eps": 1e-6, "eta": 0.5}
OPTAX_ADAM = {**RATE, "b1": 0.8, "b2": 0.95, "eps": 1e-6}
KERAS_ADAM = {**RATE, "beta_1": 0.8, "beta_2": 0.95, "epsilon": 1e-6, "weight_decay": 0.1}
MLX_ADAM = {**RATE, "betas": [0.8, 0.95], "eps": 1e-6}
DECAY = {"weight_decay": 0.1}
GRAVES = {"lr": 1e-3, "alpha": 0.95, "momentum": 0.9, "eps": 1e-6}

CASES = {
    "torch": [
        Case("sgd", "SGD", **LARGE),
        Case("sgd", "SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, **DECAY}, **LARGE),
        Case("sgd", "SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}, **LARGE),
        Case("adam", "Adam"),
        Case("adam", "Adam", {**TORCH_ADAM, "amsgrad": True, "foreach": False}),
        Case("adamw", "AdamW"),
        Case("adamw", "AdamW", TORCH_ADAM | DECAY),
        Case("adamax", "Adamax"),
        Case("adamax", "Adamax", TORCH_ADAM),
        Case("nadam", "NAdam"),
        Case("nadam", "NAdam", {**TORCH_ADAM, "momentum_decay": 0.1}),
        Case("radam", "RAdam", **MIDDLE),
        Case("radam", "RAdam", TORCH_ADAM, **MIDDLE),
        Case("radam", "RAdam", {**TORCH_ADAM, **DECAY, "decoupled_weight_decay": True}),
        Case("adadelta", "Adadelta", **MIDDLE),
        Case("adadelta", "Adadelta", {"lr": 0.5, "rho": 0.8, "eps": 1e-5, **DECAY}),
        Case("adagrad", "Adagrad", scales=(1e-3, 1e-10)),
        Case("adagrad", "Adagrad", DECAY, **MIDDLE),
        Case("rmsprop", "RMSprop", {"lr": 1e-3, **DECAY}, **MIDDLE),
        Case("adagrad", "Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 1e-14}),
        Case("rmsprop", "RMSprop"),
        Case("rmsprop", "RMSprop", {"alpha": 0.9, "eps": 1e-7, "momentum": 0.5, "centered": True}),
        Case("asgd", "ASGD", **LARGE),
        Case("asgd", "ASGD", {"lambd": 0.1, "alpha": 0.5, "t0": 3, **DECAY}, **LARGE),
        Case("rprop", "Rprop"),
        Case("rprop", "Rprop", {"lr": 1e-3, "etas": (0.4, 1.5), "step_sizes": (1e-4, 3e-3)}),
        Case("adafactor", "Adafactor"),
        Case("adafactor", "Adafactor", {"beta2_decay": -0.5, "eps": (1e-6, 0.2), "d": 2, **DECAY}),
        Case("muon", "Muon"),
        Case("muon", "Muon", {"lr": 0.02, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
    ],
    "chainer": [
        Case("sgd", "SGD", **LARGE),
        Case("sgd", "MomentumSGD", {}, {"momentum": 0.9}, **LARGE),
        Case("sgd", "MomentumSGD", {"lr": 0.1, "momentum": 0.5, **DECAY}, **LARGE),
        Case("sgd", "NesterovAG", {"momentum": 0.8}, {"nesterov": True}, **LARGE),
        Case("adam", "Adam"),
        Case("adam", "Adam", {**CHAINER_ADAM, "weight_decay_rate": 0.01, "weight_decay": 1e-5}),
        Case("adam", "AMSGrad", CHAINER_ADAM, {"amsgrad": True}),
        Case("adamw", "AdamW"),
        Case("adamw", "AdamW", {**CHAINER_ADAM, "weight_decay_rate": 0.01}),
        Case("adadelta", "AdaDelta", **MIDDLE),
        Case("adadelta", "AdaDelta", {"rho": 0.8, "eps": 1e-5, **DECAY}),
        Case("adagrad", "AdaGrad"),
        Case("adagrad", "AdaGrad", DECAY, **MIDDLE),
        Case("rmsprop", "RMSprop", {"lr": 1e-3, **DECAY}, **MIDDLE),
        Case("adagrad", "AdaGrad", {"lr": 0.1, "eps": 1e-6}),
        Case("rmsprop", "RMSprop"),
        Case("rmsprop", "RMSprop", {"alpha": 0.9, "eps": 1e-12, "eps_inside_sqrt": True}),
        Case(
            "rmsprop",
            "RMSpropGraves",
            GRAVES,
            {"centered": True, "eps_inside_sqrt": True},
            **MIDDLE,
        ),
    ],
    "optax": [
        Case("sgd", "sgd", {**RATE, "momentum": None}, **LARGE),
        Case("sgd", "sgd", {**RATE, "momentum": 0.9}, **LARGE),
        Case("sgd", "sgd", {**RATE, "momentum": 0.9, "nesterov": True}, **LARGE),
        Case("adam", "adam", RATE),
        Case("adam", "adam", {**OPTAX_ADAM, "eps_root": 1e-12, "nesterov": True}),
        Case("adam", "amsgrad", {**OPTAX_ADAM, "eps_root": 1e-12}, {"amsgrad": True}),
        Case("adamw", "adamw", RATE, scales=(1e-3, 1e-8, 1e-9)),
        Case("adamw", "adamw", {**OPTAX_ADAM, **DECAY, "nesterov": True, "mask": None}),
        Case("adamax", "adamax", RATE),
        Case("adamax", "adamaxw", OPTAX_ADAM | DECAY),
        Case("nadam", "nadam", RATE),
        Case("nadam", "nadamw", {**OPTAX_ADAM, **DECAY, "eps_root": 1e-12}),
        Case("adabelief", "adabelief", RATE),
        Case(
            "adabelief", "adabelief", {**OPTAX_ADAM, **DECAY, "eps_root": 1e-14, "nesterov": True}
        ),
        Case("adadelta", "adadelta", {"learning_rate": 1.0}, **MIDDLE),
        Case("adadelta", "adadelta", {"learning_rate": 0.5, "rho": 0.8, "eps": 1e-5, **DECAY}),
        Case("adagrad", "adagrad", {"learning_rate": 0.1}, **MIDDLE),
        Case("adagrad", "adagrad", {**RATE, "initial_accumulator_value": 0.0}, scales=(1e-4,)),
        Case("rmsprop", "rmsprop", RATE, scales=(1e-2, 1e-4)),
        Case("rmsprop", "rmsprop", {**RATE, "decay": 0.95, "momentum": 0.5, "eps_in_sqrt": False}),
        Case(
            "rmsprop",
            "rmsprop",
            {**RATE, "momentum": 0.5, "nesterov": True, "centered": True, "initial_scale": 1e-6}
            | {"bias_correction": True, "eps": 1e-6},
            scales=(1e-3,),
        ),
        Case("lion", "lion", RATE),
        Case("lion", "lion", {**RATE, "b1": 0.8, "b2": 0.95, **DECAY}),
        Case("lamb", "lamb", RATE),
        Case("lamb", "lamb", {**OPTAX_ADAM, **DECAY, "eps_root": 1e-12}),
        Case("lars", "lars", {"learning_rate": 1.0}),
        Case(
            "lars",
            "lars",
            {"learning_rate": 2.0, "trust_coefficient": 0.01, "eps": 1e-6, "weight_decay": 1e-5}
            | {"momentum": 0.5, "nesterov": True},
        ),
    ],
    "keras": [
        Case("sgd", "SGD", **LARGE),
        Case("sgd", "SGD", {"learning_rate": 0.1, "momentum": 0.9, **DECAY}, **LARGE),
        Case("sgd", "SGD", {"momentum": 0.9, "nesterov": True, "clipnorm": None}, **LARGE),
        Case("adam", "Adam", scales=(1e-3, 1e-6)),
        Case("adam", "Adam", {**KERAS_ADAM, "amsgrad": True}),
        Case("adamw", "AdamW", scales=(1e-3, 1e-6)),
        Case("adamw", "AdamW", KERAS_ADAM),
        Case("adamax", "Adamax", scales=(1e-3, 1e-7)),
        Case("adamax", "Adamax", KERAS_ADAM),
        Case("nadam", "Nadam", scales=(1e-3, 1e-7)),
        Case("nadam", "Nadam", KERAS_ADAM),
        Case("adadelta", "Adadelta", **MIDDLE),
        Case("adadelta", "Adadelta", {"learning_rate": 0.5, "rho": 0.8, "epsilon": 1e-5, **DECAY}),
        Case("adagrad", "Adagrad", **LARGE),
        Case("adagrad", "Adagrad", {"initial_accumulator_value": 0.0, **DECAY}, scales=(1e-4,)),
        Case("rmsprop", "RMSprop", scales=(1e-2, 3e-4)),
        Case(
            "rmsprop",
            "RMSprop",
            {"rho": 0.95, "epsilon": 1e-6, "momentum": 0.5, "centered": True, **DECAY},
            **MIDDLE,
        ),
        Case("lion", "Lion"),
        Case("lion", "Lion", {**RATE, "beta_1": 0.8, "beta_2": 0.95, **DECAY}),
        Case("lamb", "Lamb"),
        Case("lamb", "Lamb", KERAS_ADAM),
        Case("adafactor", "Adafactor", {**RATE, "beta_2_decay": -0.5, **DECAY}),
        Case("muon", "Muon", {**RATE, "momentum": 0.8, **DECAY}, **MIDDLE),
    ],
    "mlx": [
        Case("sgd", "SGD", RATE, **LARGE),
        Case("sgd", "SGD", {**RATE, "momentum": 0.9, "dampening": 0.2, **DECAY}, **LARGE),
        Case("sgd", "SGD", {**RATE, "momentum": 0.9, "nesterov": True}, **LARGE),
        Case("adam", "Adam", RATE),
        Case("adam", "Adam", {**MLX_ADAM, "bias_correction": True}),
        Case("adamw", "AdamW", RATE),
        Case("adamw", "AdamW", {**MLX_ADAM, **DECAY, "bias_correction": True}),
        Case("adamax", "Adamax", RATE),
        Case("adamax", "Adamax", MLX_ADAM),
        Case("adadelta", "AdaDelta", {"learning_rate": 1.0}, **MIDDLE),
        Case("adadelta", "AdaDelta", {"learning_rate": 0.5, "rho": 0.8, "eps": 1e-5}, **MIDDLE),
        Case("adagrad", "Adagrad", RATE),
        Case("adagrad", "Adagrad", {**RATE, "eps": 1e-6}),
        Case("rmsprop", "RMSprop", RATE),
        Case("rmsprop", "RMSprop", {**RATE, "alpha": 0.9, "eps": 1e-7}),
        Case("lion", "Lion", RATE),
        Case("lion", "Lion", {**RATE, "betas": [0.8, 0.95], **DECAY}),
    ],
}
EVERY_CASE = [
    pytest.param(convention, case, id=f"{convention}-{case.peer}-{index}")
    for convention, cases in CASES.items()
    for index, case in enumerate(cases)
]


def compare(convention, case, scale, engine):
    shapes = [(8, 6)] if case.rule == "muon" else [(8, 6), (5,)]
    weights, grads = problem(shapes, 24, scale, "float32")
    if case.rule == "adadelta":
        # Its steps are tiny, and would be lost in the rounding of larger weights.
        weights = [w * 0.01 for w in weights]
    # Chainer's AdaDelta has no rate to change.
    halve_every = None if (convention, case.rule) == ("chainer", "adadelta") else 8
    run_peer = getattr(trajectories, f"run_{convention}")
    expected = run_peer(case.peer, case.arguments, weights, grads, halve_every)
    options = {"convention": convention, **case.arguments, **case.implied}
    backend = "chainer" if convention == "torch" else "pytorch"
    found = run_ours(case.rule, options, weights, grads, backend, engine, halve_every)
    assert error(found, expected, weights) < 1e-4, f"at gradient scale {scale}"


@pytest.mark.parametrize(("convention", "case"), EVERY_CASE)
def test_convention_matches_its_framework(convention, case, monkeypatch):
    if case.rule == "muon":
        # Keeps PyTorch's iteration in float32. test_matrix_rules.py compares it in bfloat16 too.
        monkeypatch.setattr("torch.Tensor.bfloat16", lambda tensor: tensor.clone())
    for scale in case.scales:
        compare(convention, case, scale, "array")


@pytest.mark.parametrize(
    ("convention", "rule"),
    [("chainer", "adamw"), ("optax", "adam"), ("optax", "rmsprop"), ("keras", "sgd")],
)
def test_conventions_run_fused(convention, rule):
    case = [case for case in CASES[convention] if case.rule == rule][-1]
    compare(convention, case, case.scales[0], "fused")


def test_every_declared_pair_has_cases():
    rules = {name: find_rule(name) for name in optfactory.list_optimizers()}
    declared = {
        (name, convention)
        for name, rule in rules.items()
        if rule.update.__module__.startswith("optfactory.rules")
        for convention in rule.conventions
        if convention not in ("timm", "transformers", "deepspeed")  # tests/dialects has those.
        and convention != "torch_sparse"  # test_optim_db.py has that.
    }
    assert declared == {(case.rule, key) for key, cases in CASES.items() for case in cases}


def signature_defaults(convention, peer):
    import optfactory.backends.chainer  # noqa: F401

    module = {"torch": "torch.optim", "optax": "optax"}.get(convention, f"{convention}.optimizers")
    parameters = inspect.signature(getattr(import_module(module), peer)).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty and p.name != "name"}


@pytest.mark.parametrize(
    ("convention", "rule", "peer"),
    sorted({(key, case.rule, case.peer) for key, cases in CASES.items() for case in cases}),
)
def test_every_argument_of_the_framework_is_known_with_its_default(convention, rule, peer):
    theirs = signature_defaults(convention, peer)
    if theirs.get("learning_rate", 0) is None:
        del theirs["learning_rate"]
    values = find_rule(rule).normalise(theirs, convention)
    if peer.lower() == rule:
        options = find_rule(rule).under(convention).options
        assert values == {name: options[name].default for name in values}


@pytest.mark.parametrize(
    ("name", "convention", "arguments", "advice"),
    [
        ("adam", "keras", {"clipnorm": 1.0}, "clip: {tensor_norm"),
        ("sgd", "keras", {"global_clipnorm": 1.0}, "clip: {norm"),
        ("sgd", None, {"clipvalue": 1.0}, "clip: {value"),
        ("rmsprop", "keras", {"use_ema": True}, "Average the weights"),
        ("lamb", "keras", {"gradient_accumulation_steps": 4}, "accumulate"),
        ("adamw", "optax", {"mask": {"w": True}}, "groups"),
        ("lion", "optax", {"mu_dtype": "bfloat16"}, "state_dtype"),
        ("lars", "optax", {"trust_ratio_mask": False}, "groups"),
        ("adam", "optax", {"bias_correction_mu": False}, "Both moments"),
        ("nadam", "optax", {"nesterov": False}, "adam"),
        ("nadam", "optax", {"momentum_decay": 0.1}, "optax convention's formula has no"),
        ("adam", "chainer", {"adabound": True}, "AdaBound"),
        ("adam", "keras", {"eps_root": 1e-8}, "convention='optax'"),
        ("radam", "optax", {}, "no convention 'optax'.*It has: torch"),
        ("adafactor", "optax", {}, "no convention 'optax'"),
        ("adam", "tensorflow", {}, "no convention 'tensorflow'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, convention, arguments, advice):
    with pytest.raises(optfactory.OptFactoryError, match=advice):
        optfactory.load_recipe({"optimizer": {"name": name, "convention": convention, **arguments}})
