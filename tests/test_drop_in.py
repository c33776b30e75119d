"""`optfactory.optim` in the place of `torch.optim`, and the classes of `optimizer_class`."""

import copy
import inspect
import pickle
import subprocess
import sys
from importlib import import_module

import pytest
import torch

import optfactory as of
from optfactory import optim, registry
from optfactory.optim.signatures import class_name

NATIVE = [name for name in torch.optim.__all__ if inspect.isclass(getattr(torch.optim, name))]
REPLACED = sorted(set(NATIVE) - {"Optimizer", "LBFGS"})
RULES = [e.name for e in registry.entries("optimizers") if e.distribution == "optfactory"]
RECIPE = {
    "optimizer": {"name": "adamw", "lr": 0.1},
    "schedule": {"name": "cosine", "total_steps": 9},
    "groups": [{"max_ndim": 1, "weight_decay": 0}],
    "clip": 1.0,
}


def weights(dtype=torch.float32, shapes=((4, 3), (2, 5))):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def train(opt, steps=range(3)):
    params = [param for group in opt.param_groups for param in group["params"]]
    for step in steps:
        torch.manual_seed(step)
        for index, param in enumerate(params):
            param.grad = torch.randn_like(param) if (index, step) != (1, 1) else None
        opt.step()
    return [param.detach() for param in params]


def python(code, given=b""):
    done = subprocess.run([sys.executable, "-c", code], input=given, capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return done.stdout


def test_it_exports_what_torch_optim_does():
    assert set(optim.__all__) == {*torch.optim.__all__, *map(class_name, RULES)}
    for name in set(torch.optim.__all__) - set(REPLACED):
        assert getattr(optim, name) is getattr(torch.optim, name)
    for name in ("lr_scheduler", "swa_utils", "optimizer"):
        assert import_module(f"optfactory.optim.{name}") is import_module(f"torch.optim.{name}")


@pytest.mark.parametrize("name", REPLACED)
def test_signatures_and_bases_are_torchs(name):
    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    found, expected = (
        [(x.name, x.kind, x.default) for x in inspect.signature(cls).parameters.values()]
        for cls in (ours, theirs)
    )
    assert found == expected
    opt = ours(weights())
    assert isinstance(opt, theirs) and of.engine_report(opt)
    assert isinstance(opt, optim.Adam) == issubclass(theirs, torch.optim.Adam)
    assert set(repr(theirs(weights())).splitlines()) <= set(repr(opt).splitlines())
    assert "optfactory" not in repr(opt)


@pytest.mark.parametrize("name", RULES)
def test_each_class_runs_its_rule_and_can_be_copied(name):
    cls = getattr(optim, class_name(name))
    convention = "torch" if cls.__name__ in REPLACED else None
    expected = train(of.build(name, weights(), lr=0.01, convention=convention), range(6))
    opt = cls(weights(), 0.01)
    train(opt)
    for other in (copy.deepcopy(opt), pickle.loads(pickle.dumps(opt)), opt):
        assert type(other) is cls and other.defaults.items() >= opt.defaults.items()
        assert all(map(torch.equal, train(other, range(3, 6)), expected))


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_bfloat16_weights_resume_exactly(name):
    def make(params):
        return getattr(optim, name)(params, 0.01)

    params = weights(torch.bfloat16, [(40, 30), (20, 5)])
    train(opt := make(params))
    resumed = make(copy.deepcopy(params))
    resumed.load_state_dict(copy.deepcopy(opt.state_dict()))
    assert all(map(torch.equal, train(resumed, range(3, 9)), train(opt, range(3, 9))))


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_what_rounding_left_over_is_dropped_after_torch_has_trained(name):
    params = weights(torch.bfloat16, [(40, 30), (20, 5)])
    train(opt := getattr(optim, name)(params, 0.01))
    native = getattr(torch.optim, name)(params)
    native.load_state_dict(copy.deepcopy(opt.state_dict()))
    train(native)
    assert opt.state[params[0]]["compensation"].any()
    opt.load_state_dict(native.state_dict())
    assert not opt.state[params[0]]["compensation"].any()


def test_state_passes_between_a_class_and_build(tmp_path):
    train(opt := optim.AdamW(params := weights(), 0.01, foreach=True))
    of.save_state(opt, tmp_path / "class")
    built = of.build("adamw", copy.deepcopy(params), convention="torch")
    of.load_state(built, tmp_path / "class", new_recipe=True)
    built.load_state_dict(copy.deepcopy(opt.state_dict()))
    again = optim.AdamW(copy.deepcopy(params), 0.01, foreach=True)
    again.load_state_dict(copy.deepcopy(built.state_dict()))
    of.load_state(again, tmp_path / "class")
    assert again.param_groups[0]["foreach"] and "foreach" not in built.param_groups[0]
    expected = train(opt, range(3, 6))
    for other in (built, again):
        assert all(map(torch.equal, train(other, range(3, 6)), expected))


def test_a_groups_other_keys_are_labels_and_its_dict_stays_live():
    labels = {"lr_scale": 0.5, "rho": 0.05, "frozen": True, "schedule": "mine", "wd": 1, "lrs": 2}
    ends = []
    for module in (optim, torch.optim):
        first, second = weights()
        groups = [{"params": first, **labels}, {"params": [second], "decoupled_weight_decay": True}]
        opt = module.RMSprop(groups, weight_decay=0.1)
        module.lr_scheduler.StepLR(opt, 1)
        train(opt)
        groups[1]["lr"] = 0.3
        opt.load_state_dict(copy.deepcopy(saved := opt.state_dict()))
        assert saved["param_groups"][0].items() >= labels.items()
        ends.append(train(opt))
    torch.testing.assert_close(*ends)


def test_one_optimizers_groups_can_start_another():
    ends = []
    for module in (optim, torch.optim):
        train(first := module.AdamW(weights(), 0.01))
        train(module.SGD(first.param_groups, momentum=0.9))
        ends.append(train(first))
    torch.testing.assert_close(*ends)


def test_a_tensor_rate_is_followed_with_capturable():
    rate = torch.tensor(0.1)
    first, second = weights()
    opt = optim.Adam([first], rate, capturable=True)
    opt.add_param_group({"params": second})
    assert all(group["lr"] is rate and group["capturable"] for group in opt.param_groups)
    rate.fill_(0.02)
    torch.testing.assert_close(train(opt), train(torch.optim.Adam(weights(), 0.02)))


class Counting(optim.AdamW):
    def __init__(self, params, rate):
        super().__init__(params, rate, weight_decay=0.5)
        self.defaults["calls"] = 0

    def step(self, closure=None):
        self.defaults["calls"] += 1
        return super().step(closure)


class Named(of.optimizer_class(RECIPE)):
    pass


def test_subclasses_train_and_pickle():
    opt = pickle.loads(pickle.dumps(Counting(weights(), 0.01)))
    expected = train(torch.optim.AdamW(weights(), 0.01, weight_decay=0.5))
    torch.testing.assert_close(train(opt), expected)
    assert opt.defaults["calls"] == 3 and repr(opt).startswith("Counting (")
    assert type(pickle.loads(pickle.dumps(Named([torch.ones(2)])))) is Named


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda module: module.SGD([]), ValueError),
        (lambda module: module.SGD(weights(), nesterov=True), ValueError),
        (lambda module: module.SGD([weights()[0] * 2]), ValueError),
        (lambda module: module.SGD([1.0]), TypeError),
        (lambda module: module.SGD([{"params": set(weights())}]), TypeError),
        (lambda module: module.Adam(weights(), learning_rate=0.1), TypeError),
        (lambda module: module.Adam(p := weights()).add_param_group({"params": p}), ValueError),
        (lambda module: module.Adam(weights()).add_param_group(weights()), TypeError),
        (
            lambda module: module.Adam(weights()).load_state_dict(
                module.Adam(weights()[:1]).state_dict()
            ),
            ValueError,
        ),
    ],
)
def test_errors_have_torchs_types(make, error):
    for module in (optim, torch.optim):
        with pytest.raises(error):
            make(module)


def test_what_cannot_be_honoured_is_refused_and_changes_nothing():
    with pytest.raises(of.OptFactoryError, match="differentiable"):
        optim.Adam(weights(), differentiable=True)
    opt = optim.Muon(weights())
    with pytest.raises(ValueError, match="2D"):
        opt.add_param_group({"params": torch.ones(3)})
    assert len(opt.param_groups) == 1


@pytest.mark.parametrize(
    "spec",
    ["sgd", "LION", "optfactory.rules.lamb:lamb", RECIPE, of.load_recipe(RECIPE), "torch.SGD"],
)
def test_a_specs_class_builds_what_build_does(spec):
    cls, settings = of.optimizer_class(spec), {"weight_decay": 0.2}
    assert cls is of.optimizer_class(spec) is pickle.loads(pickle.dumps(cls))
    assert issubclass(cls, torch.optim.Optimizer)
    shapes = [(4, 3), (5,)]
    expected = train(of.build(spec, weights(shapes=shapes), lr=0.02, **settings))
    for opt in (
        cls(weights(shapes=shapes), 0.02, **settings),
        cls(params=iter(weights(shapes=shapes)), lr=0.02, **settings),
    ):
        assert isinstance(opt, torch.optim.SGD if spec == "torch.SGD" else cls)
        assert all(map(torch.equal, train(opt), expected))


def test_a_specs_class_shows_its_arguments_and_takes_builds():
    cls = of.optimizer_class(RECIPE)
    assert inspect.signature(cls).parameters["lr"].default == 0.1 and "betas:" in cls.__doc__
    opt = cls(torch.nn.Linear(3, 2), engine="array", state_dtype="bfloat16")
    assert opt.state[opt.param_groups[0]["params"][0]]["exp_avg"].dtype == torch.bfloat16
    for wrong, advice in {
        "adamww": "'adamw'",
        "torch.Adamz": "Adam",
        "a.yaml": "load_recipe",
    }.items():
        with pytest.raises(of.OptFactoryError, match=advice):
            of.optimizer_class(wrong)
    with pytest.raises(of.OptFactoryError, match="Did you mean 'weight_decay'"):
        cls(weights(), weight_decy=0.1)


def test_a_specs_class_and_its_instances_pickle_across_processes():
    cls, shapes = of.optimizer_class(RECIPE), [(4, 3), (5,)]
    train(opt := cls(weights(shapes=shapes)))
    code = (
        "import pickle, sys\n"
        "cls, opt = pickle.load(sys.stdin.buffer)\n"
        "assert type(opt) is cls\n"
        "opt.step()\n"
        "assert 'torch._dynamo' not in sys.modules\n"
        "pickle.dump(opt, sys.stdout.buffer)"
    )
    for group in opt.param_groups:  # A pickled tensor keeps no gradient.
        group["params"][0].grad = None
    back = pickle.loads(python(code, pickle.dumps((cls, opt))))
    opt.step()
    assert type(back) is cls
    assert all(map(torch.equal, train(back, range(3, 6)), train(opt, range(3, 6))))


def test_only_optim_imports_torch():
    python(
        "import sys\n"
        "from optfactory import *\n"
        "assert 'torch' not in sys.modules\n"
        "from optfactory.optim.lr_scheduler import StepLR\n"
        "import optfactory.optim.swa_utils, torch\n"
        "optfactory.optim.Adam([torch.ones(2)]).add_param_group({'params': torch.ones(1)})\n"
        "assert optfactory.optim.lr_scheduler.StepLR is StepLR\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
