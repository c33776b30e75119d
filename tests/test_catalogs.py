import argparse
import os

import numpy as np
import pytest

import optfactory as of
from optfactory import registry
from optfactory.testing import make_twin

os.environ.setdefault("KERAS_BACKEND", "jax")

CATALOGS = {
    name: registry.find("catalogs", name) for name in ("torch", "chainer", "optax", "keras")
}
NEEDED = {"optax.contrib.dpsgd": {"l2_norm_clip": 1.0, "noise_multiplier": 0.1, "seed": 0}}
UPDATE_NEEDS = {
    "lbfgs": ["value", "grad", "value_fn"],
    "contrib.sophia": ["obj_fn"],
    **{name: ["value"] for name in ("polyak_sgd", "contrib.momo", "contrib.momo_adam")},
}


def entries(*prefixes):
    return [(prefix, name) for prefix in prefixes for name in CATALOGS[prefix].names()]


def is_refused(prefix, name):
    catalog = CATALOGS[prefix]
    if name in catalog.refused:
        with pytest.raises(of.OptFactoryError, match="wraps"):
            of.dynamic_import_optimizer(f"{prefix}.{name}", catalog.backend)
    return name in catalog.refused


def target(backend):
    return make_twin(backend, "linear").model


@pytest.mark.parametrize(("prefix", "name"), entries("chainer", "keras"))
def test_chainer_and_keras_entries_step(prefix, name):
    if is_refused(prefix, name):
        return
    twin = make_twin(prefix, "linear")
    before = twin.weights()
    opt = twin.build(f"{prefix}.{name}")
    assert type(opt).__name__ == name and type(opt).__module__.startswith(prefix)
    twin.step(before)
    assert 0 < np.abs(twin.weights()["head.weight"] - before["head.weight"]).max() < 10


@pytest.mark.parametrize("name", CATALOGS["torch"].names())
def test_torch_entries_step(name):
    import torch

    model = torch.nn.Embedding(4, 4, sparse=name == "SparseAdam")
    before = model.weight.clone()
    opt = of.build(f"torch.{name}", model)
    assert type(opt) is getattr(torch.optim, name)

    def closure():
        opt.zero_grad()
        loss = model(torch.tensor([1, 2])).square().sum()
        loss.backward()
        return loss

    opt.step(closure)
    assert 0 < (model.weight - before).abs().max() < 10


@pytest.mark.parametrize("name", CATALOGS["optax"].names())
def test_optax_entries_step(name):
    import jax
    import optax

    if is_refused("optax", name):
        return
    full, params = f"optax.{name}", {"w": jax.numpy.array([[1.0, 2.0], [3.0, -1.0]])}
    has_rate = "lr" in of.dynamic_import_optimizer(full, "jax").arguments.defaults
    opt = of.build(full, params, **({"lr": 0.1} if has_rate else {}), **NEEDED.get(full, {}))

    def loss(params):
        return (params["w"] ** 2).sum()

    # Operation by operation, all the entries share their compiled pieces.
    moved, state = params, opt.init(params)
    for _ in range(2):
        value, grad = jax.value_and_grad(loss)(moved)
        known = {"value": value, "grad": grad, "value_fn": loss, "obj_fn": loss}
        extra = {key: known[key] for key in UPDATE_NEEDS.get(name, ())}
        change, state = opt.update(grad, state, moved, **extra)
        moved = optax.apply_updates(moved, change)
    assert 0 < abs(moved["w"] - params["w"]).max() < 100


@pytest.mark.parametrize(
    "given",
    [
        {"lr": 0.5, "beta1": 0.8, "beta2": 0.9, "eps": 0.01},
        {"alpha": 0.5, "betas": [0.8, 0.9], "epsilon": "1e-2"},
        {"Learning-Rate": 0.5, "b1": 0.8, "beta_2": 0.9, "eps": 0.01},
    ],
)
def test_every_spelling_reaches_each_framework(given):
    group = of.build("torch.adam", target("pytorch"), **given).param_groups[0]
    assert (group["lr"], group["betas"], group["eps"]) == (0.5, (0.8, 0.9), 0.01)
    opt = of.build("chainer.Adam", target("chainer"), **given)
    assert (opt.alpha, opt.beta1, opt.beta2, opt.eps) == (0.5, 0.8, 0.9, 0.01)
    opt = of.build("keras.Adam", target("keras"), **given)
    assert (float(opt.learning_rate), opt.beta_1, opt.beta_2, opt.epsilon) == (0.5, 0.8, 0.9, 0.01)
    keywords = of.dynamic_import_optimizer("optax.adam", "jax").arguments.translate(given)
    assert keywords == {"learning_rate": 0.5, "b1": 0.8, "b2": 0.9, "eps": 0.01}


def test_alpha_is_the_smoothing_in_rmsprop():
    group = of.build("torch.RMSprop", target("pytorch"), rho=0.5).param_groups[0]
    assert (group["alpha"], group["lr"]) == (0.5, 0.01)
    assert of.build("keras.RMSprop", target("keras"), alpha=0.5).rho == 0.5
    assert of.build("torch.ASGD", target("pytorch"), alpha=0.5).param_groups[0]["lr"] == 0.01


def test_one_beta_leaves_the_other_at_its_default():
    assert of.build("torch.Adam", target("pytorch"), beta2=0.5).defaults["betas"] == (0.9, 0.5)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("torch.Adam", {"lr": 1, "learning_rate": 1}, "both set lr"),
        ("torch.Adam", {"betas": (0.8, 0.9), "b2": 0.5}, "both set beta2"),
        ("torch.Adam", {"betas": 0.9}, "Expected 2 numbers"),
        ("torch.Adam", {"weight_deacy": 1}, "Did you mean 'weight_decay'"),
        ("torch.Adam", {"beta1": 2}, "Invalid beta"),
        ("torch.Adamm", {}, "Did you mean 'Adam'"),
        ("torch.Optimizer", {}, "Unknown catalog entry"),
        ("torch.lr_scheduler.StepLR", {}, "Unknown catalog entry"),
        ("torhc.Adam", {}, "Did you mean 'torch'"),
        ("optax.adam", {"lr": 1}, "native to jax, and not portable to pytorch"),
    ],
)
def test_mistakes_are_explained(name, given, message):
    with pytest.raises(of.OptFactoryError, match=message):
        of.build(name, target("pytorch"), **given)


def test_values_and_names_that_chainer_would_take_wrongly_are_refused():
    for given in ({"lr": float("nan")}, {"lr": -1}, {"weight_decay": 0.1}):
        with pytest.raises(of.OptFactoryError):
            of.build("chainer.AdamW", target("chainer"), **given)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("optax.ademamix", {"lr": 0.1}, "Did you mean 'contrib.ademamix'"),
        ("optax.adam", {"lr": np.float32("nan")}, "lr: Expected a number"),
        ("optax.adam", {"lr": 0.1, "b1": np.float32("nan")}, "b1: Expected a"),
    ],
)
def test_a_missing_module_and_numpys_nan_are_explained(name, given, message):
    with pytest.raises(of.OptFactoryError, match=message):
        of.build(name, {}, backend="jax", **given)


def test_from_args_reads_a_mapping_as_the_portable_builders_do():
    builder = of.dynamic_import_optimizer("torch.SGD", "pytorch")
    assert builder.from_args(target("pytorch"), {"lr": 0.3, "epochs": 2}).defaults["lr"] == 0.3


def test_a_recipe_feature_is_refused():
    with pytest.raises(of.OptFactoryError, match="clip"):
        of.build({"optimizer": "torch.LBFGS", "clip": {"norm": 1}}, target("pytorch"))


def test_a_schedule_object_passes_through():
    import keras

    schedule = keras.optimizers.schedules.ExponentialDecay(0.5, 10, 0.1)
    config = of.build("keras.SGD", target("keras"), lr=schedule, clipnorm=2.0).get_config()
    assert config["learning_rate"]["class_name"] == "ExponentialDecay" and config["clipnorm"] == 2


def test_torch_targets_keep_their_groups_and_names():
    model = target("pytorch")
    groups = [{"params": model.parameters(), "lr": 0.5}]
    (group,) = of.dynamic_import_optimizer("torch.SGD", "torch").build(groups).param_groups
    assert (len(group["params"]), group["lr"]) == (2, 0.5)
    (group,) = of.build("torch.SGD", model.named_parameters()).param_groups
    assert group["param_names"] == ["head.weight", "head.bias"]


def test_builds_from_a_command_line():
    builder = of.dynamic_import_optimizer("torch.LBFGS", "pytorch")
    assert issubclass(builder, of.OptimizerFactoryInterface) and "not portable" in builder.__doc__
    parser = builder.add_arguments(argparse.ArgumentParser())
    parser.add_argument("--epochs", default=3)
    args = parser.parse_args("--lr 0.5 --max-iter 7 --line-search-fn strong_wolfe".split())
    group = builder.from_args(target("pytorch"), args).param_groups[0]
    assert (group["lr"], group["max_iter"], group["line_search_fn"]) == (0.5, 7, "strong_wolfe")


def test_a_groups_keys_are_translated_too():
    params = list(target("pytorch").parameters())
    given = {"params": params, "learning_rate": 0.5, "beta2": 0.7, "name": "all"}
    for groups in (given, [given], iter([given])):
        (group,) = of.build("torch.Adam", groups, backend="torch", beta1=0.6).param_groups
        assert (group["lr"], group["betas"], group["name"]) == (0.5, (0.6, 0.7), "all")
    with pytest.raises(of.OptFactoryError, match="both set lr"):
        of.build("torch.Adam", [given | {"lr": 0.1}])
