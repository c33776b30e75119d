import argparse
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from arrays import chainer

import optfactory as of


def twins():
    torch.manual_seed(0)
    module, link = torch.nn.Linear(3, 1), chainer.links.Linear(3, 1)
    link.W.array[...], link.b.array[...] = module.weight.detach(), module.bias.detach()
    return module, link


@pytest.mark.parametrize("name", of.list_optimizers())
def test_twin_linear_models_agree_after_a_real_step(name):
    module, link = twins()
    before = link.W.array.copy()
    torch_opt = of.dynamic_import_optimizer(name, "pytorch").build(module.parameters())
    chainer_opt = of.dynamic_import_optimizer(name, "chainer").build(link)
    x = torch.randn(5, 3)
    for _ in range(2):  # Some rules only set up their state on the first step.
        torch_opt.zero_grad()
        link.cleargrads()
        losses = module(x).sum(), chainer.functions.sum(link(x.numpy()))
        for loss in losses:
            loss.backward()
        torch_opt.step()
        chainer_opt.update()
        np.testing.assert_allclose(losses[0].item(), losses[1].item(), rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(module.weight.detach(), link.W.array, rtol=1e-6)
        np.testing.assert_allclose(module.bias.detach(), link.b.array, rtol=1e-6)
    assert (link.W.array != before).all()


@pytest.mark.parametrize(
    ("name", "key", "attribute"),
    [("adam", "lr", "alpha"), ("sgd", "lr", "lr"), ("adadelta", "rho", "rho")],
)
def test_results_speak_their_frameworks_language(name, key, attribute):
    module, link = twins()
    torch_opt = of.dynamic_import_optimizer(name.upper(), "torch").build(module, **{key: 0.9})
    chainer_opt = of.dynamic_import_optimizer(name, "Chainer").build(link, **{key: 0.9})
    assert isinstance(torch_opt, torch.optim.Optimizer)
    assert isinstance(chainer_opt, chainer.Optimizer)
    assert torch_opt.param_groups[0][key] == getattr(chainer_opt, attribute) == 0.9


@pytest.mark.parametrize(
    ("name", "defaults"),
    [
        ("sgd", {"lr": 1.0, "weight_decay": 0.0}),
        ("adam", {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0}),
        ("adadelta", {"rho": 0.95, "eps": 1e-8, "weight_decay": 0.0}),
    ],
)
def test_espnets_flags_keep_their_defaults(name, defaults):
    parser = of.dynamic_import_optimizer(name, "chainer").add_arguments(argparse.ArgumentParser())
    assert vars(parser.parse_args([])).items() >= defaults.items()


def test_from_args_takes_its_own_arguments_from_a_programs():
    builder = of.backends.pytorch.OPTIMIZER_FACTORY_DICT["adam"]
    parser = argparse.ArgumentParser()
    parser.add_argument("--alpha", default=0.3)
    parser.add_argument("--eps", type=float, default=1e-5)
    builder.add_arguments(parser)
    args = parser.parse_args(["--lr", "1e-2", "--weight-decay", "0.1", "--amsgrad"])
    group = builder.from_args(twins()[0].parameters(), args).param_groups[0]
    assert [group[k] for k in ("lr", "eps", "weight_decay", "amsgrad")] == [0.01, 1e-5, 0.1, True]


class PlainFactory(of.OptimizerFactoryInterface):
    @staticmethod
    def add_arguments(parser):
        parser.add_argument("--lr", type=float, default="0.5")
        return parser

    @staticmethod
    def from_args(target, args):
        return torch.optim.SGD(target, lr=args.lr, momentum=getattr(args, "momentum", 0))


def test_a_subclass_with_static_methods_works_unchanged():
    builder = of.dynamic_import_optimizer(f"{__name__}:PlainFactory", "pytorch")
    params = list(twins()[0].parameters())
    assert builder.build(params).defaults["lr"] == 0.5
    assert builder.build(params, lr=0.1, momentum=0.9).defaults["momentum"] == 0.9
    with pytest.raises(of.OptFactoryError, match="'lrr'"):
        builder.build(params, lrr=0.1)


def test_the_factory_dict_is_a_read_only_mapping_of_builders():
    builders = of.backends.chainer.OPTIMIZER_FACTORY_DICT
    assert list(builders) == of.list_optimizers()
    assert builders["adam"] is of.dynamic_import_optimizer("Adam", "chainer")
    assert issubclass(builders["adam"], of.OptimizerFactoryInterface)
    assert builders.get("nothing") is None
    with pytest.raises(TypeError):
        builders["mine"] = PlainFactory


@pytest.mark.parametrize(
    "target",
    [
        lambda m: m,
        lambda m: m.parameters(),
        lambda m: m.named_parameters(),
        lambda m: dict(m.named_parameters()),
        lambda m: [{"params": m.weight}, {"params": iter([m.bias])}],
        lambda m: [{"params": []}, {"params": m.parameters()}],
    ],
)
def test_the_backend_is_inferred(target):
    opt = of.build("adam", target(twins()[0]))
    assert sum(len(group["params"]) for group in opt.param_groups) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, link: of.build("adamm", m), "Did you mean 'adam'"),
        (lambda m, link: of.build("adam", m, backend="pytroch"), "Did you mean 'pytorch'"),
        (lambda m, link: of.build("adam", m, engine="fast"), "auto"),
        (lambda m, link: of.build("adam", m, backend="chainer"), "needs a chainer.Link"),
        (lambda m, link: of.build("adam", link, backend="pytorch"), "not a Linear"),
        (lambda m, link: of.build("adam", m, backend="numpy"), "dict of names"),
        (lambda m, link: of.build("adam", link.params()), "Pass the model itself"),
        (lambda m, link: of.build("adam", m.parameters), "Cannot tell the backend"),
        (lambda m, link: of.build("adam", m.weight), "list of parameters"),
        (lambda m, link: of.build("adam", iter([])), "no parameters"),
        (lambda m, link: of.build("adam", set(m.parameters())), "order"),
        (lambda m, link: of.build("adam", [m.weight * 2]), "leaf"),
        (lambda m, link: of.build("train.yaml", m), "load_recipe"),
        (lambda m, link: of.build(None, m), "Expected a name"),
        (lambda m, link: of.build("adafactor", m.to(torch.complex64)), "complex"),
        (lambda m, link: of.build("adam", {"w": np.ones(2, int)}), "int64"),
        (lambda m, link: of.dynamic_import_optimizer("no.such:Class", "torch"), "Cannot import"),
        (lambda m, link: of.dynamic_import_optimizer("os:sep", "torch"), "neither a Rule"),
    ],
)
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_a_wrong_request_says_what_to_do(call, message):
    with pytest.raises(of.OptFactoryError, match=message):
        call(*twins())


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_importing_and_listing_load_no_framework_or_plugin():
    loaded = python(
        "import sys, optfactory as o; o.list_optimizers(); o.list_backends(); print(*sys.modules)"
    ).stdout.split()
    assert not {"numpy", "numba", "torch", "chainer", "jax", "keras"} & set(loaded)
    assert not [name for name in loaded if name.startswith(("optfactory.rules", "optfactory_"))]


def test_a_missing_framework_is_named_and_chainer_leaves_numpy_as_it_was():
    output = python(
        "import sys, numpy, optfactory as of\n"
        "sys.modules['torch'] = None\n"
        "before = set(vars(numpy))\n"
        "of.dynamic_import_optimizer('adam', 'chainer')\n"
        "assert ('sctypes' in vars(numpy)) == ('sctypes' in before)\n"
        "try: of.dynamic_import_optimizer('adam', 'pytorch')\n"
        "except of.OptFactoryError as error: print(error)"
    ).stdout
    assert "Install 'torch' through optfactory's extra [torch]" in output


def test_from_args_reads_a_mapping():
    builder = of.dynamic_import_optimizer("adam", "numpy")
    assert builder.from_args({"w": np.zeros(2)}, {"lr": 0.5, "epochs": 3}).lr == 0.5


def test_the_items_of_named_parameters_are_a_target():
    opt = of.build("adam", dict(torch.nn.Linear(3, 1).named_parameters()).items())
    assert opt.param_groups[0]["param_names"] == ["weight", "bias"]


@pytest.mark.parametrize(
    ("spec", "arguments", "advice"),
    [
        ("adam", {"clip": 1.0}, "'clip' is no hyperparameter. It is a recipe's key"),
        ({"optimizer": "adam"}, {"accumulate": 2}, "a recipe's key"),
        ({"optimizer": "adam", "schedule": "cosine"}, {"total_steps": 9}, "of load_recipe"),
        ({"optimizer": "adam"}, {"total_steps": 9}, "of load_recipe"),
        ({"name": "adam", "lr": 0.1}, {}, "Put it under the key 'optimizer'"),
    ],
)
def test_a_setting_in_the_wrong_place_is_pointed_to_the_right_one(spec, arguments, advice):
    with pytest.raises(of.OptFactoryError, match=advice):
        of.build(spec, {"w": np.ones(2)}, **arguments)


@pytest.mark.parametrize(
    ("backend", "message"),
    [(None, "without a target"), ("pytorch", "built on its parameters"), ("numpy", "On numpy")],
)
def test_a_missing_target_is_named(backend, message):
    with pytest.raises(of.OptFactoryError, match=message):
        of.build("adam", backend=backend)


def test_an_observer_is_detached_and_not_one_that_equals_it():
    @dataclass
    class Log(of.Observer):
        name: str = "log"

    opt = of.build("sgd", {"w": np.zeros(2)})
    first, second = of.add_observer(opt, Log()), of.add_observer(opt, Log())
    of.remove_observer(opt, second)
    assert [id(x) for x in of.observers(opt)] == [id(first)]
    with pytest.raises(of.OptFactoryError, match="not attached"):
        of.remove_observer(opt, second)
