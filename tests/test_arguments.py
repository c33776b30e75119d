"""Every framework's spelling of an argument, execution hints, and the errors for bad ones."""

import argparse
import json
import math

import numpy as np
import pytest

import optfactory
from optfactory.errors import ArgumentError


def options(name, **arguments):
    return dict(
        optfactory.load_recipe({"optimizer": {"name": name, **arguments}}).optimizer.options
    )


@pytest.mark.parametrize(
    ("name", "given", "canonical"),
    [
        ("adam", {"alpha": 0.5}, {"lr": 0.5}),
        ("adam", {"learning_rate": 0.5, "epsilon": 0.1}, {"lr": 0.5, "eps": 0.1}),
        ("adam", {"betas": (0.5, 0.6)}, {"beta1": 0.5, "beta2": 0.6}),
        ("adam", {"betas": np.array([0.5, 0.6])}, {"beta1": 0.5, "beta2": 0.6}),
        ("adamw", {"b1": 0.5, "b2": 0.6}, {"beta1": 0.5, "beta2": 0.6}),
        ("lion", {"beta_1": 0.5, "beta_2": 0.6}, {"beta1": 0.5, "beta2": 0.6}),
        ("adamw", {"Weight-Decay": "1e-3"}, {"weight_decay": 1e-3}),
        ("adamw", {"weight_decay": None}, {"weight_decay": 0.0}),
        ("adam", {"lr": np.float32(0.5), "amsgrad": np.True_}, {"lr": 0.5, "amsgrad": True}),
        ("rmsprop", {"alpha": 0.5}, {"rho": 0.5}),
        ("rmsprop", {"decay": 0.5, "momentum": None}, {"rho": 0.5}),
        ("sgd", {"lr": 1, "wd": 0.5}, {"weight_decay": 0.5}),
        ("lars", {"trust_coeff": 0.5}, {"trust_coefficient": 0.5}),
        ("adafactor", {"beta_2_decay": -0.5, "clip_threshold": 2}, {"beta2_decay": -0.5, "d": 2}),
        ("adafactor", {"eps": [1e-30, "1e-2"]}, {"eps": (1e-30, 1e-2)}),
        ("adafactor", {"eps": "none, 0.1"}, {"eps": (None, 0.1)}),
        ("muon", {"beta": 0.5}, {"momentum": 0.5}),
        ("muon", {"ns_coeffs": [2, -1.5, 0.5]}, {"ns_coefficients": (2, -1.5, 0.5)}),
        ("adam", {"foreach": True, "fused": None, "capturable": False}, {}),
        ("sgd", {"fused": True, "differentiable": False}, {}),
    ],
)
def test_spellings(name, given, canonical):
    assert options(name, **given) == options(name) | canonical


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("adam", {"weight_deacy": 0.1}, "Did you mean 'weight_decay'"),
        ("adam", {"momentum": 0.9}, "Unknown argument 'momentum'"),
        ("sgd", {"alpha": 0.9}, "Unknown argument 'alpha'"),
        ("sgd", {"betas": (0.9, 0.99)}, "Unknown argument 'betas'"),
        ("adam", {"lr": 0.1, "learning_rate": 0.1}, "both set lr"),
        ("rmsprop", {"alpha": 0.9, "rho": 0.9}, "both set rho"),
        ("adam", {"betas": (0.9, 0.99), "b1": 0.9}, "both set beta1"),
        ("adam", {"betas": 0.9}, r"Expected \[beta1, beta2\]"),
        ("adam", {"betas": (0.9, 0.99, 0.999)}, r"Expected \[beta1, beta2\]"),
        ("adam", {"betas": (0.9, 1.0)}, "beta2.*< 1"),
        ("adam", {"lr": -1}, "lr.*>= 0"),
        ("adam", {"lr": math.nan}, "lr.*nan"),
        ("adam", {"lr": math.inf}, "lr.*inf"),
        ("adam", {"lr": True}, "lr.*True"),
        ("adam", {"lr": None}, "lr.*None"),
        ("adam", {"amsgrad": "maybe"}, "amsgrad.*true or false"),
        ("adamw", {"weight_decay_rate": 0.1}, "without scaling it by lr.*convention='chainer'"),
        ("adam", {"eta": 0.1}, "convention='chainer'"),
        ("rmsprop", {"eps_in_sqrt": True}, "convention='chainer' or convention='optax'"),
        ("adamw", {"convention": "chainer", "wd": 0.1, "weight_decay_rate": 0.1}, "both set"),
        ("adam", {"capturable": True}, "capturable=True is for PyTorch"),
        ("adam", {"differentiable": True}, "differentiable=True is not supported"),
        ("adafactor", {"eps": 1e-8}, "eps.*Expected 2 numbers"),
        ("adafactor", {"eps": (1e-8, None)}, "eps.*None"),
        ("adafactor", {"beta2_decay": 0.8}, "beta2_decay.*<= 0"),
        ("muon", {"ns_coefficients": (1, 2)}, "Expected 3 numbers"),
        ("muon", {"ns_steps": 2.5}, "ns_steps.*whole number"),
        ("muon", {"adjust_lr_fn": "match_rms"}, "Did you mean 'match_rms_adamw'"),
    ],
)
def test_bad_arguments(name, given, message):
    with pytest.raises(ArgumentError, match=message):
        optfactory.build(name, {"w": np.ones((2, 2))}, **given)


@pytest.mark.parametrize("name", optfactory.list_optimizers())
def test_options_survive_json(name):
    recipe = optfactory.load_recipe({"optimizer": name})
    assert optfactory.load_recipe(json.loads(json.dumps(recipe.to_dict()))) == recipe


def test_a_pair_from_the_command_line():
    builder = optfactory.dynamic_import_optimizer("adafactor", "numpy")
    args = builder.add_arguments(argparse.ArgumentParser()).parse_args(["--eps", "1e-30,0.5"])
    weights = {"w": np.zeros(3)}
    builder.from_args(weights, args).step({"w": np.ones(3)})
    np.testing.assert_allclose(weights["w"], -0.01 * 0.5)


@pytest.mark.parametrize("key", ["lr", "betas", "amsgrad", "convention", "engine", "state_dtype"])
def test_a_number_too_long_to_print_is_refused_like_any_other(key):
    with pytest.raises(ArgumentError, match="a number of 16610 bits"):
        optfactory.build("adam", {"w": np.ones(1)}, **{key: 10**5000})
