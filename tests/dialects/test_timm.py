"""Recipes read from args.yaml, against timm's factories in the order of its train.py."""

import runpy
import sys
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from dialects.toy import EPOCHS, METRICS, STEPS_PER_EPOCH, Toy, Trace, assert_same, load, train
from torch import nn

import optfactory as of
from optfactory import registry

ARGS = {
    **{"opt": "sgd", "opt_eps": None, "opt_betas": None, "momentum": 0.9, "weight_decay": 0.01},
    **{"lr": 0.02, "sched": "cosine", "epochs": EPOCHS, "warmup_epochs": 2, "warmup_lr": 1e-4},
    **{"min_lr": 1e-3, "decay_epochs": 2, "decay_rate": 0.5, "lr_cycle_decay": 0.5},
    **{"clip_grad": None, "clip_mode": "norm", "grad_accum_steps": 1, "patience_epochs": 0},
}
OPTIMIZERS = "sgd momentum sgdw adam adamw adamwlegacy adamax adadelta adagrad nadam radam radamw"
MORE = "lars larc nlars nlarc adafactor adabelief adan adanw adopt adoptw mars lambc lambw lambcw"
CAUTIOUS = "cadamw cadafactor cadopt cadoptw clamb clambw clion cmars cnadamw crmsproptf csgdw"
CHANGES = [
    *({"opt": name} for name in f"{MORE} {CAUTIOUS} rmsproptfw nesterovw nadamw".split()),
    {"opt": "lookahead_adamw"},
    {"opt": "Lookahead_cadamw"},
    {"opt": "adamwlegacy", "opt_kwargs": {"caution": True}},
    {"opt": "crmsproptf", "momentum": 0.0},
    {"opt": "lars", "opt_eps": 0.1, "opt_kwargs": {"trust_coeff": 0.1, "always_adapt": True}},
    {"opt": "adabelief", "opt_eps": 1e-3, "opt_betas": [0.8, 0.9]},
    {"opt": "adan", "opt_betas": [0.8, 0.9, 0.7]},
    {"opt": "mars", "opt_betas": [0.8, 0.9], "opt_eps": 1e-3},
    *({"opt": name} for name in f"{OPTIMIZERS} rmsprop rmsproptf lion lamb".split()),
    {"opt": "AdamW", "opt_eps": 1e-3, "opt_betas": [0.8, 0.9], "opt_kwargs": {"amsgrad": True}},
    {"opt": "lamb", "weight_decay": 0.0, "clip_grad": 5.0},
    {"opt": "lamb", "clip_grad": 0.5},
    {"opt_eps": 1e-3, "opt_betas": [0.8, 0.9], "clip_grad": 1.0, "grad_accum_steps": 2},
    {"clip_grad": 0.1, "clip_mode": "value"},
    {"sched": "none"},
    {"sched": "plateau"},
    {"sched": "plateau", "warmup_epochs": 4, "patience_epochs": 0},
    {"sched": "plateau", "warmup_epochs": 0, "patience_epochs": 0},
    {"sched": "step", "decay_epochs": 2.4},
    {"sched": "wsd", "decay_epochs": 0.4, "lr_decay_fn": "cosine"},
    {"epochs": 2, "warmup_epochs": 1, "lr_cycle_limit": 2, "lr_cycle_mul": 1.5},
    {"epochs": 2, "lr_cycle_limit": 3, "sched_on_updates": True, "warmup_prefix": True},
    *(
        {"sched": name, "epochs": 5, "decay_milestones": [1, 4], **clock}
        for name in ("cosine", "step", "multistep", "poly", "tanh", "constant", "wsd")
        for clock in (
            {},
            {"warmup_epochs": 0},
            {"warmup_prefix": True},
            {"sched_on_updates": True},
        )
    ),
]


@cache
def from_file(timm, path):
    """The names in one of timm's files, whose package needs torchvision."""
    with patch.dict(
        sys.modules, {"timm": timm, "timm.layers": SimpleNamespace(use_reentrant_ckpt=None)}
    ):
        return runpy.run_path(f"{timm.__path__[0]}/{path}")


class Shapes(Toy):
    """Has each shape that timm's Muon or Adafactor tells apart."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 18), nn.Linear(18, 5)
        self.wide, self.thin = nn.Conv2d(17, 18, 2), nn.Conv2d(2, 8, 3)
        self.depthwise, self.long = nn.Conv2d(8, 8, 3, groups=8), nn.Linear(4, 520)
        self.latent, self.cube = (
            nn.Parameter(torch.ones(1, 8, 32)),
            nn.Parameter(torch.ones(4, 9, 9)),
        )
        self.double()
        generator = torch.Generator().manual_seed(0)
        for param in self.parameters():
            param.data.normal_(generator=generator)


def run_timm(timm, config, model=None, after_update=lambda count: None):
    args, model = SimpleNamespace(**config), model or Toy()
    extra = config.get("opt_kwargs", {})
    optimizer = timm.optim.create_optimizer_v2(model, **timm.optim.optimizer_kwargs(args), **extra)
    scheduler, _ = timm.scheduler.create_scheduler_v2(
        optimizer, **timm.scheduler.scheduler_kwargs(args), updates_per_epoch=STEPS_PER_EPOCH
    )
    trace, window = Trace(model), args.grad_accum_steps
    clip = {"norm": torch.nn.utils.clip_grad_norm_, "value": torch.nn.utils.clip_grad_value_}
    clip["agc"] = from_file(timm, "utils/agc.py")["adaptive_clip_grad"]
    for epoch in range(EPOCHS):
        for update in range(epoch * STEPS_PER_EPOCH, (epoch + 1) * STEPS_PER_EPOCH):
            for batch in range(update * window, (update + 1) * window):
                (model(batch) / window).backward()
            if args.clip_grad is not None:
                clip[args.clip_mode](model.parameters(), args.clip_grad)
            optimizer.step()
            trace.after_step(optimizer)
            optimizer.zero_grad()
            after_update(update + 1)
            if scheduler:
                scheduler.step_update(update + 1)
        if scheduler:
            scheduler.step(epoch + 1, METRICS[epoch])
    return trace.to_dict()


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler")
@pytest.mark.parametrize("change", CHANGES, ids=lambda c: "-".join(map(str, c.values())))
def test_trains_as_timm_does(timm, change):
    config = ARGS | change
    ours = train(load(config))
    # PyTorch's NAdam keeps its product of momenta in float32.
    assert_same(ours, run_timm(timm, config), atol=1e-6 if config["opt"] == "nadam" else 1e-9)


@pytest.mark.parametrize(("opt", "lr"), [("sgd", 0.4), ("adamw", 0.2)])
def test_the_rate_is_scaled_from_lr_base_once_the_devices_are_known(opt, lr):
    config = ARGS | {"opt": opt, "lr": None, "batch_size": 128, "grad_accum_steps": 2}
    assert load(config, overrides=["world_size=4"]).optimizer.options["lr"] == lr


@pytest.mark.parametrize(
    "change",
    [
        {"opt": "muon"},
        {"opt": "muon", "opt_betas": [0.8, 0.9], "opt_eps": 1e-3, "momentum": 0.8},
        {"opt": "adafactor"},
        {"opt": "adafactor", "opt_betas": [0.8, 0.9], "opt_eps": 1e-3},
        {"clip_grad": 0.01, "clip_mode": "agc"},
    ],
    ids=str,
)
def test_trains_each_shape_as_timm_does(timm, change, monkeypatch):
    iterate = timm.optim.muon.zeropower_via_newtonschulz
    in_float64 = partial(iterate, dtype=torch.float64)
    monkeypatch.setattr(timm.optim.muon, "zeropower_via_newtonschulz", in_float64)
    config = ARGS | change
    assert_same(train(load(config), Shapes()), run_timm(timm, config, Shapes()), atol=1e-7)


@pytest.mark.parametrize("warmup", [False, True])
def test_keeps_the_average_that_timm_does(timm, warmup):
    config = ARGS | {"model_ema": True, "model_ema_decay": 0.85, "model_ema_warmup": warmup}
    theirs, ours = Toy(), Toy()
    average = from_file(timm, "utils/model_ema.py")["ModelEmaV3"](
        theirs, decay=0.85, use_warmup=warmup
    )
    run_timm(timm, config, theirs, partial(average.update, theirs))
    built = []
    train(load(config), ours, built.append)
    with of.eval_weights(built[0]):
        torch.testing.assert_close(list(ours.parameters()), list(average.module.parameters()))


@pytest.mark.parametrize(
    "matcher",
    [
        {"stem": "^pos_embed|embed", "blocks": [(r"^\w+?_?(\d)", None), ("^final", (99999,))]},
        {"none": None, "blocks": [("^encoder_", (2,)), ("^encoder", (1,))]},
        len,
    ],
)
def test_each_layer_has_the_rate_that_timm_gives_it(timm, matcher, monkeypatch):
    def rates(optimizer, key):
        found = {id(p): group[key] for group in optimizer.param_groups for p in group["params"]}
        return [found[id(p)] for p in model.parameters()]

    grouping = from_file(timm, "models/_manipulate.py")["group_parameters"]
    monkeypatch.setattr(timm.optim._param_groups, "group_parameters", grouping)
    model = Toy()
    model.group_matcher = lambda coarse: matcher
    recipe = load(ARGS | {"opt": "adamw", "lr": 1.0, "warmup_epochs": 0, "layer_decay": 0.75})
    theirs = timm.optim.create_optimizer_v2(model, "adamw", layer_decay=0.75)
    assert rates(of.build(recipe, model), "lr") == pytest.approx(rates(theirs, "lr_scale"))


def test_a_model_that_declares_no_layers_has_its_numbered_ones_decayed():
    recipe = load(ARGS | {"lr": 1.0, "warmup_epochs": 0, "layer_decay": 0.5, "weight_decay": 0})
    with pytest.warns(of.OptFactoryWarning, match="no group_matcher"):
        optimizer = of.build(recipe, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 1]


def test_a_plugins_rule_is_read_with_a_warning(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    of.register("my_adam", registry.find("optimizers", "sgd"))
    with pytest.warns(of.OptFactoryWarning, match="opt: .* not checked against timm's"):
        recipe = of.load_recipe(ARGS | {"opt": "my_adam", "sched": "none"})
    assert (recipe.optimizer.name, recipe.optimizer.options["momentum"]) == ("my_adam", 0.9)


def test_no_word_of_a_name_is_dropped():
    recipe = load(ARGS | {"opt": "lookahead_schedule_free_adamw"})
    assert (recipe.optimizer.name, recipe.wrap[0].name) == ("schedule_free_adamw", "lookahead")
    with pytest.raises(of.OptFactoryError, match="schedule_free_sgd"):
        load(ARGS | {"opt": "schedule_free_sgd"})
