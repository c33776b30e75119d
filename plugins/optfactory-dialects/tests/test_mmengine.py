"""The MMEngine dialect, against MMEngine's own optimizer wrapper and schedulers."""

import copy
import random
import sys
from importlib import import_module
from importlib.metadata import distribution
from types import ModuleType

import pytest
import torch
from mmengine import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import OPTIMIZERS, PARAM_SCHEDULERS
from torch import nn

import optfactory as of
from optfactory.errors import ArgumentError

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `scheduler.step")

EPOCHS, UPDATES = 6, 4
SGD = {"type": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}
ADAMW = {"type": "AdamW", "lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.3}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cls_token, self.scale = nn.Parameter(torch.ones(1, 2)), nn.Parameter(torch.ones(2))
        for part in ("backbone", "head"):
            layers = {"conv": nn.Conv2d(2, 2, 1), "bn": nn.BatchNorm2d(2), "norm": nn.LayerNorm(2)}
            self.add_module(part, nn.ModuleDict(layers | {"gn": nn.GroupNorm(1, 2)}))
        self.double()

    def forward(self, x):
        return sum((i * x + p).sin().sum() for i, p in enumerate(self.parameters()))


def config(*schedulers, optimizer=SGD, **wrapper):
    return {
        "optim_wrapper": {"optimizer": optimizer, **wrapper},
        "param_scheduler": list(schedulers),
        "train_cfg": {"by_epoch": True, "max_epochs": EPOCHS},
    }


def load(data, **more):
    return of.load_recipe(data, steps_per_epoch=UPDATES, **more)


def train(model, data, batches):
    """Return each micro-batch's rate. This is the loop of `Runner`, which would need OpenCV."""
    wrapper, schedulers, rates = build_optim_wrapper(model, data["optim_wrapper"]), [], []
    for given in copy.deepcopy(data["param_scheduler"]):
        given.setdefault("end", EPOCHS if given.get("by_epoch", True) else EPOCHS * len(batches))
        known = {"optimizer": wrapper, "epoch_length": len(batches)}
        schedulers.append(PARAM_SCHEDULERS.build(given, default_args=known))

    def advance(by_epoch):
        for scheduler in schedulers:
            if scheduler.by_epoch == by_epoch:
                scheduler.step()

    for _ in range(EPOCHS):
        for batch in batches:
            rates.append(wrapper.get_lr()["lr"][0])
            wrapper.update_params(model(batch))
            advance(by_epoch=False)
        advance(by_epoch=True)
    return rates


def assert_same_run(data):
    accumulate = data["optim_wrapper"].get("accumulative_counts", 1)
    batches = torch.linspace(0, 3, UPDATES * accumulate).tolist()
    theirs, ours, recipe = Model(), Model(), load(data)
    rates = train(theirs, data, batches)[accumulate - 1 :: accumulate]
    if "paramwise_cfg" not in data["optim_wrapper"]:
        assert [*map(recipe.lr_at, range(EPOCHS * UPDATES))] == pytest.approx(rates, abs=1e-12)
    opt = of.build(recipe, ours, engine="array")
    for batch in batches * EPOCHS:
        opt.zero_grad()
        ours(batch).backward()
        opt.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-7, atol=1e-9)


def by_iteration(kind, **options):
    return {"type": kind, "by_epoch": False, **options}


def converted(kind, **options):
    return {"type": kind, "convert_to_iter_based": True, **options}


WARMUP = by_iteration("LinearLR", start_factor=0.01, end=7)
CHAINS = {
    "none": [],
    "drops within the warm-up": [WARMUP, {"type": "MultiStepLR", "milestones": [1, 3, 3, 9]}],
    "epochs within the warm-up": [WARMUP, {"type": "CosineAnnealingLR", "eta_min": 0.004}],
    "poly": [WARMUP, by_iteration("PolyLR", power=0.9, eta_min=1e-3, begin=7)],
    "poly by epoch": [{"type": "PolyLR", "begin": 1, "end": 5}],
    "converted": [
        converted("LinearLR", end_factor=0.5, end=1.5),
        converted("CosineAnnealingLR", T_max=3, eta_min_ratio=0.1, begin=2, end=5),
        {"type": "ConstantLR", "factor": 1, "begin": 5},
    ],
    "a cosine that rises again": [WARMUP, by_iteration("CosineAnnealingLR", T_max=5, begin=9)],
    "a cosine as a ramp": [
        converted("CosineAnnealingLR", eta_min=0.3, end=2),
        converted("CosineAnnealingLR", eta_min=1e-4, begin=2),
    ],
    "constant": [by_iteration("ConstantLR", end=5), {"type": "StepLR", "step_size": 2}],
    "steps within the warm-up": [WARMUP, by_iteration("StepLR", step_size=5, gamma=0.5)],
    "exponential": [{"type": "ExponentialLR", "gamma": 0.7, "begin": 1, "end": 4}],
    "restarts": [converted("CosineRestartLR", periods=[2, 3], restart_weights=[1, 0.5], eta_min=0)],
    "one cycle": [converted("OneCycleLR", eta_max=0.2, total_steps=6, pct_start=0.4)],
    "momentum": [converted("CosineAnnealingMomentum", eta_min=0.5, end=3), WARMUP],
    "decay": [{"type": "LinearParamScheduler", "param_name": "weight_decay", "end": 4}],
}


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("name", CHAINS)
def test_schedulers(name, accumulate):
    assert_same_run(config(*CHAINS[name], accumulative_counts=accumulate))


def any_scheduler(rng):
    clock = rng.choice([{"by_epoch": False}, {}, {"convert_to_iter_based": True}])
    top = 30 if "by_epoch" in clock else EPOCHS
    begin, floor = rng.choice([0, rng.randrange(top)]), rng.choice([0, 0.01])
    curves = [
        {"type": "LinearLR", "start_factor": 0.1, "end_factor": rng.choice([1, 0.5, 0])},
        {"type": "ConstantLR"},
        {"type": "StepLR", "step_size": rng.randint(1, 4)},
        {"type": "MultiStepLR", "milestones": [rng.randrange(5), rng.randrange(9)]},
        {"type": "PolyLR", "power": 0.9, "eta_min": floor},
        {"type": "CosineAnnealingLR", "T_max": rng.choice([None, 2, 5]), "eta_min": floor},
        {
            "type": "CosineRestartLR",
            "periods": [2, 3],
            "restart_weights": [1, 0.5],
            "eta_min": floor,
        },
    ]
    return rng.choice(curves) | clock | {"begin": begin, "end": rng.randint(begin + 1, top)}


def test_any_chain_is_followed_exactly_or_refused():
    rng, model, followed = random.Random(0), nn.Linear(1, 1), 0
    model.forward = lambda _: model.weight.sum()
    for _ in range(150):
        accumulate, chain = (
            rng.choice([1, 3]),
            [any_scheduler(rng) for _ in range(rng.randint(1, 3))],
        )
        data = config(*chain, accumulative_counts=accumulate)
        try:
            recipe = load(data)
        except ArgumentError as error:
            assert len(chain) > 1 and "same steps" in str(error)
            continue
        rates = train(model, data, range(UPDATES * accumulate))[accumulate - 1 :: accumulate]
        assert [*map(recipe.lr_at, range(len(rates)))] == pytest.approx(rates, abs=1e-12), chain
        followed += 1
    assert followed > 100


def test_momentum_is_adams_first_beta():
    assert_same_run(config(*CHAINS["momentum"], optimizer=ADAMW))


@pytest.mark.parametrize(
    "name", "SGD Adam AdamW Adamax NAdam RAdam RMSprop Adagrad Adadelta ASGD Rprop".split()
)
def test_optimizers_have_torchs_defaults(name):
    torch.set_default_dtype(torch.float64)  # Some keep a running number in the default dtype.
    try:
        assert_same_run(config(optimizer={"type": name}))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "clip",
    [{"max_norm": 0.5}, {"max_norm": 2, "norm_type": 1}, {"type": "value", "clip_value": 0.2}],
)
def test_clipping(clip):
    assert_same_run(config(clip_grad=clip, accumulative_counts=2))


RULES = {"bias_lr_mult": 2, "bias_decay_mult": 0.5, "norm_decay_mult": 0, "flat_decay_mult": 3}
KEYS = {
    "backbone": {"lr_mult": 0.1},
    "backbone.conv": {"decay_mult": 0},
    ".cls_token": {"decay_mult": 2},
    "bn.w": {"lr_mult": 3},
    "d.bn": {"lr_mult": 0},
    "head.gn": {},
}


@pytest.mark.parametrize(
    "groups",
    [
        *({key: RULES[key]} for key in RULES),
        RULES,
        {"custom_keys": KEYS},
        RULES | {"custom_keys": KEYS},
    ],
)
def test_groups(groups):
    assert_same_run(config(*CHAINS["converted"], optimizer=ADAMW, paramwise_cfg=groups))


@pytest.mark.parametrize(("clip", "decay"), [(None, 0.3), ({"max_norm": 0.5}, 0.3), (None, 0)])
def test_lamb(clip, decay, monkeypatch):
    # MMPreTrain copied timm's class. The rest of timm would need torchvision.
    monkeypatch.setitem(sys.modules, "timm_optim", folder := ModuleType("timm_optim"))
    folder.__path__ = [str(distribution("timm").locate_file("timm/optim"))]
    monkeypatch.setitem(OPTIMIZERS.module_dict, "Lamb", import_module("timm_optim.lamb").Lamb)
    groups = RULES | {"custom_keys": KEYS}
    assert_same_run(
        config(
            optimizer=ADAMW | {"type": "Lamb", "weight_decay": decay},
            paramwise_cfg=groups,
            clip_grad=clip,
        )
    )


def test_the_quadratic_warm_up_of_mmdetection():
    recipe = load(config(converted("mmdet.QuadraticWarmupLR", end=2)))
    expected = [0.1 * min((t + 1) / 8, 1) ** 2 for t in range(12)]
    assert [recipe.lr_at(t) for t in range(12)] == pytest.approx(expected)


@pytest.mark.parametrize("suffix", ["json", "yaml"])
def test_a_dumped_file_with_variables_that_other_tools_have(suffix, tmp_path):
    data = config(WARMUP, optimizer=ADAMW)
    variables = {"optimizer": SGD, "base_lr": 3.0, "warmup_epochs": 5, "learning_rate": 1.0}
    Config(data | variables).dump(path := tmp_path / f"run.{suffix}")
    assert load(path).to_dict() == load(data).to_dict()
    assert load(path, overrides=["optimizer.eps=2"]).optimizer.options["eps"] == 2


def test_a_class_may_stand_for_its_name():
    assert load(config(optimizer=SGD | {"type": torch.optim.SGD})) == load(config())


def test_a_python_config_is_not_run(tmp_path):
    (path := tmp_path / "run.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ArgumentError, match=r"never run.*Config.fromfile\(path\).to_dict\(\)"):
        load(path)
    assert not (tmp_path / "ran").exists()


def test_an_override_changes_the_config():
    recipe = load(
        config(WARMUP), overrides=["optim_wrapper.optimizer.lr=2", "param_scheduler.0.end=3"]
    )
    assert recipe.lr_at(2) == pytest.approx(2)


@pytest.mark.parametrize(
    ("data", "key"),
    [
        (config(paramwise_cfg={"custom_keys": {"bn": {"decay_multi": 0}}}), "bn.decay_multi"),
        (config() | {"custom_hooks": [{"type": "EMAHook"}]}, "custom_hooks.0.type"),
        (config() | {"lr_config": {"policy": "step"}}, "lr_config"),
    ],
)
def test_what_has_no_effect_warns(data, key):
    with pytest.warns(of.OptFactoryWarning, match=key):
        assert not load(data).groups


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (config(constructor="LayerDecayOptimizerConstructor"), "constructor: .*layer_decay"),
        (config(type="DeepSpeedOptimWrapper"), "optim_wrapper.type"),
        (config(optimizer={"type": "LARS", "lr": 1.0}), "optimizer.type: .*another formula"),
        (config(optimizer={"type": "timm.optim.AdamW"}), "optimizer.type"),
        (config(optimizer=SGD | {"momentun": 0.9}), "momentun"),
        (config(clip_grads={"max_norm": 1}), "optim_wrapper.clip_grads"),
        (config(paramwise_cfg={"dwconv_decay_mult": 0}), "dwconv_decay_mult"),
        (config(paramwise_cfg={"custom_keys": {"bn": {"momentum": 0}}}), "bn.momentum"),
        (config(optimizer={"type": "AdamW"}, paramwise_cfg=RULES), "state weight_decay"),
        (config(*CHAINS["poly"], paramwise_cfg=RULES), "1.eta_min: .*eta_min_ratio"),
        (config(*CHAINS["decay"], paramwise_cfg=RULES), "cannot schedule the decay"),
        (config(*[by_iteration("LinearLR", end=500)] * 2), "param_scheduler: .*same steps"),
        (config({"type": "ReduceOnPlateauLR"}), "param_scheduler.0.type"),
        (config(WARMUP | {"begin": 7}), "0.end: .*after begin"),
        (config(WARMUP | {"start": 1}), "0.start"),
        (config({"type": "MultiStepLR", "milestones": [1, -2]}), "milestones.1"),
        (config({"type": "PolyLR"}) | {"train_cfg": {"max_iters": 9}}, "never steps"),
        (config() | {"auto_scale_lr": {"enable": True}}, "auto_scale_lr.enable"),
        (config() | {"default_hooks": {"param_scheduler": {"type": "YOLOv5Hook"}}}, "YOLOv5Hook"),
        ({"optim_wrapper": {"generator": {"optimizer": SGD}}}, "several"),
    ],
)
def test_refusals_name_the_key(data, message):
    with pytest.raises(ArgumentError, match=message):
        load(data)


def test_epochs_need_their_length():
    with pytest.raises(ArgumentError, match="steps_per_epoch="):
        of.load_recipe(config({"type": "PolyLR"}))


@pytest.mark.parametrize(
    "optimizer",
    [
        {"type": "TorchAdafactor", "lr": 0.02, "weight_decay": 0.1},
        {"type": "Adafactor", "lr": 0.02, "relative_step": False, "scale_parameter": False},
    ],
)
def test_adafactor(optimizer):
    assert_same_run(config(optimizer=optimizer))


def test_eight_bits_become_int8_state():
    recipe = load(config(optimizer=ADAMW | {"type": "PagedAdamW8bit"}))
    assert (recipe.optimizer.name, recipe.state_dtype) == ("adamw", "int8")
