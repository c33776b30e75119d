"""A setting in an unusual place is honoured, or else named. It is never passed over."""

import cProfile
import json
import re
import warnings

import numpy as np
import pytest
import torch
from dialects.toy import cases, load
from torch import nn

import optfactory as of

ADAM = {"optimizer": {"_target_": "torch.optim.Adam"}}
CLI = {"optimizer": {"class_path": "Adam"}}
HALVING = {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.5, "interval": "step"}
LOOP = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 4, "precision": "16-mixed"}
DEEPSPEED = {"optimizer": {"type": "Adam"}, "train_batch_size": 8}
TRAINER = {"learning_rate": 0.5, "max_steps": 10}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        # Another program's file, which shares a few keys with a tool's.
        ({"optim": "adam", "lr": 0.1, "weight_decay": 0.1}, "lr: The other keys suggest espnet2"),
        ({"optim": "adam", "optim_conf": {"lr": 1}, "weight_decay": 0.1}, "weight_decay: The"),
        ({"optimizer": "adam", "optim_conf": {"lr": 1}}, "optimizer: The other keys"),
        ({"optim": "sgd", "clip": 0.25}, "clip: The other keys"),
        ({"optim": "adam", "train_conf": {"accum_grad": 4}}, "train_conf.accum_grad: The other"),
        ({"lr": 0.1, "num_train_epochs": 2}, "lr: The other keys suggest huggingface"),
        (TRAINER | {"momentum": 0.9}, "momentum: The other keys"),
        (TRAINER | {"vit_lr": 0.1}, "vit_lr: The other keys"),
        ({"learning_rate": 0.1, "epochs": 90}, "epochs: The other keys"),
        (
            {"opt": "adamw", "lr": 0.1, "scheduler": "step"},
            "scheduler: The other keys suggest timm",
        ),
        ({"opt": "adam", "lr": 0.1, "grad_clip": 1}, "fit espnet1 and timm"),
        ({"opt": "sgd", "grad-clip": 1}, "grad-clip: The other keys suggest espnet1"),
        ({"batchsize": 32, "lr": 0.1}, "fit no other tool's"),
        (DEEPSPEED | {"lr_scheduler": {"type": "StepLR"}}, "lr_scheduler: The other keys"),
        # Other files.
        (ADAM | {"defaults": ["_self_", {"trainer": "gpu"}]}, "defaults: 'trainer' may hold"),
        (ADAM | {"defaults": ["base"]}, "defaults: 'base' may hold"),
        (ADAM | {"defaults": [{"data@_global_": "mnist"}]}, "defaults: 'data@_global_' may"),
        (ADAM | {"defaults": [{"encoder/optimizer": "sgd"}]}, "defaults: 'encoder/optimizer'"),
        (ADAM | {"defaults": ["/experiment/data"]}, "defaults: '/experiment' may hold"),
        ({"model": ADAM, "defaults": [{"override /model": "big"}]}, "defaults: 'override /model'"),
        ({"defaults": [{"optimizer": "adam"}]}, "defaults: 'optimizer' may hold"),
        ({"opt": "noam", "config2": "conf/more.yaml"}, "config2: Other files are not read"),
        ({"opt": "noam", "config3": "more"}, "config3: Other files are not read"),
        (TRAINER | {"_base_": ["common.yaml"]}, "_base_: Other files"),
        (CLI | {"config": ["base.yaml"]}, "config: Other files"),
        (CLI | {"trainer": "trainer.yaml"}, "trainer: Other files"),
        # Class paths.
        (ADAM | {"trainer": "${absent}"}, "trainer: Cannot resolve"),
        (ADAM | {"trainer": {"precision": "${absent}"}}, "trainer.precision: Cannot resolve"),
        (ADAM | {"trainer": LOOP, "gradient_clip_val": 2}, "trainer.gradient_clip_val: This diff"),
        (ADAM | {"t": LOOP, "trainer": "${t}", "trainer.precision": 32}, "trainer.precision: "),
        (ADAM | {"sched": {"_target_": "my.Ramp"}}, "sched._target_: 'my.Ramp' cannot"),
        (ADAM | {"policy": {"_target_": "my.WarmupCosine"}}, "policy._target_: 'my.WarmupCosine'"),
        (ADAM | {"lr_scheduler": {"main": {"_target_": "my.Ramp"}}}, "lr_scheduler.main._target_"),
        (
            {"gen_opt": ADAM["optimizer"], "gen_sched": {"_target_": "my.Ramp"}},
            "gen_sched._target_",
        ),
        (ADAM | {"sched": "cosine"}, "sched: This scheduler has no _target_"),
        ({"optimizer": ADAM["optimizer"] | {"params": "${g}"}, "g": [{}]}, "optimizer.params: "),
        ({"optimizer": {"class_path": "SGD", "init_args": {}, "lr": 1}}, "optimizer.lr: The class"),
        ({"seed_everything": 0, "optimizer": {"lr": 1}}, "optimizer: No optimizer here has a"),
        (
            ADAM | {"c": ["StochasticWeightAveraging"], "trainer": {"callbacks": "${c}"}},
            "trainer.callbacks: StochasticWeightAveraging changes",
        ),
        # DeepSpeed.
        (DEEPSPEED | {"fp16": {"enabled": "auto"}}, "fp16.enabled: 'auto'"),
        (DEEPSPEED | {"zero_optimization": {"zenflow": {}}}, "zero_optimization.zenflow: "),
        (TRAINER | {"deepspeed": {"gradient_clipping": 2}}, "deepspeed.gradient_clipping: The Tr"),
        (
            TRAINER | {"gradient_accumulation_steps": 2, "deepspeed": {"zero_optimization": {}}},
            "deepspeed.gradient_accumulation_steps: ",
        ),
        # Settings that mean something else.
        ({"class_name": "Nadam", "config": {"decay": 0.004}}, "config.decay: This key marks"),
        ({"class_name": "SGD", "config": {"lr": 1, "decay": 0, "clipnorm": 1}}, "config.clipnorm"),
        ({"sched": "cosine", "lr": 0.1, "start_epoch": 5}, "start_epoch: "),
        ({"opt": "adamw", "lr": 0.1, "sched": None}, "sched: timm refuses null"),
    ],
)
def test_a_setting_that_would_be_lost_is_an_error(config, message):
    with pytest.raises(of.OptFactoryError, match=re.escape(message)):
        load(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"opt": "noam", "lr": 0.1, "accum-grad": 2}, "lr: The file is taken for ASR's"),
        (DEEPSPEED | {"optimizer": {"type": "Adam", "lr": 1}}, "optimizer.lr: DeepSpeed does not"),
        (TRAINER | {"max_grad_norm": 2, "deepspeed": {"fp16": {}}}, "max_grad_norm: DeepSpeed"),
        (ADAM | {"kl_schedule": {"_target_": "my.Ramp"}}, "kl_schedule._target_: This is taken"),
        ({"optim_conf": {"lr": 1}, "lr": 0.1}, "lr: This is left out .* Another key"),
        ({"optim": "adam", "freeze_param": "encoder"}, "freeze_param: .* write it as a list"),
    ],
)
def test_a_setting_that_the_tool_may_not_read_warns(config, message):
    with pytest.warns(of.OptFactoryWarning, match=message):
        of.load_recipe(config)


@pytest.mark.parametrize(
    "config",
    [
        ADAM | {"trainer": "${t}", "t": LOOP},
        ADAM | {"trainer": LOOP | {"precision": "${p}"}, "p": 16},
        ADAM | {"lightning": {"trainer": LOOP}},
        ADAM | {"train": {"pl_trainer": LOOP}},
        ADAM | {"training": LOOP},
        ADAM | {"runner": {"_target_": "lightning.Trainer", **LOOP}},
        ADAM | {"trainer": LOOP, "hydra": {"sweeper": {"trainer.precision": "choice(16, 32)"}}},
        CLI | {f"trainer.{key}": value for key, value in LOOP.items()},
        CLI | {"trainer": LOOP | {"precision": 32}, "trainer.precision": 16},
        {"optimizer.class_path": "Adam", "trainer": {"class_path": "my.Fit", "init_args": LOOP}},
        {"fit": CLI | {"trainer": LOOP}, "test": {"trainer": {"precision": 32}}},
    ],
)
def test_the_trainer_is_found(config):
    recipe = of.load_recipe(config)
    assert (recipe.clip.limit, recipe.accumulate, recipe.nonfinite) == (0.5, 4, "skip")


@pytest.mark.parametrize(
    "scheduler",
    [
        {"sched": HALVING},
        {"anything": HALVING},
        {"scheduler": "${s}", "s": HALVING},
        {"lr_policy": HALVING | {"_target_": "exponentiallr"}},
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_scheduler_is_found(scheduler):
    assert of.load_recipe(ADAM | scheduler).lr_at(1) == 5e-4


def test_a_class_that_the_program_fixes_is_named_in_an_override():
    config = {"seed_everything": 0, "optimizer": {"lr": 0.5}, "lr_scheduler": {"gamma": 0.5}}
    classes = ["optimizer.class_path=SGD", "lr_scheduler.class_path=ExponentialLR"]
    assert load(config, overrides=classes).lr_at(3) == 0.25


def test_the_datas_keys_and_the_trainers_lists_are_left_alone():
    data = {"train": {"transforms": [{"_target_": "my.Scale", "clip": True, "keys": ["a"]}]}}
    config = ADAM | {"data": data, "trainer": {"devices": [0, 1]}}
    with warnings.catch_warnings(action="error"):
        assert of.load_recipe(config) == of.load_recipe(ADAM)


def test_defaults_that_bring_no_optimization_settings_are_left_alone():
    groups = [{"data": "mnist"}, {"override hydra/job_logging": "none"}, "logger/wandb"]
    defaults = ["_self_", *groups, {"model": "resnet"}, {"experiment": None}]
    assert of.load_recipe(ADAM | {"defaults": defaults}) == of.load_recipe(ADAM)
    cleared = of.load_recipe(ADAM | {"defaults": ["base"]}, overrides=["defaults=null"])
    assert cleared == of.load_recipe(ADAM)


@pytest.mark.parametrize(
    ("settings", "nonfinite"),
    [
        ({}, "allow"),
        ({"bf16": {"enabled": True}}, "skip"),
        ({"zero_optimization": {"stage": 2}, "fp16": {"enabled": "auto"}}, "skip"),
        (
            {"zero_optimization": {"stage": 1}}
            | {"bf16": {"enabled": True, "check_grad_overflow": False}},
            "allow",
        ),
    ],
)
def test_deepspeed_skips_an_overflow_with_zero_or_half_precision(settings, nonfinite):
    assert of.load_recipe(DEEPSPEED | settings).nonfinite == nonfinite


def test_the_deepspeed_section_may_be_json_text():
    config = cases("huggingface_deepspeed")["deepspeeds_scheduler"]
    assert load(config | {"deepspeed": json.dumps(config["deepspeed"])}) == load(config)


def test_a_space_in_freeze_mods_freezes_nothing_and_warns():
    with pytest.warns(of.OptFactoryWarning, match="freeze-mods: ESPnet keeps the space in ' dec.'"):
        recipe = of.load_recipe({"opt": "noam", "freeze-mods": "enc., dec."})
    assert recipe == of.load_recipe({"opt": "noam", "freeze-mods": "enc."})


def test_a_keras_training_config_is_read():
    optimizer = {"class_name": "Adam", "config": {"lr": 0.5, "decay": 0.0}}
    saved = {"optimizer_config": optimizer, "loss": "mse"}
    assert load(saved) == load({"training_config": saved}) == load(optimizer)


def s4_config(*rates, **more):
    layers = [*({"_name_": "s4", "lr": lr} for lr in rates), {"_name_": "ff"}]
    optim = {"optim": "sgd", "optim_conf": {"weight_decay": 0.5}, "exclude_weight_decay": True}
    return optim | {"decoder": "s4", "decoder_conf": {"layer": layers}} | more


@pytest.mark.parametrize(
    ("config", "marked", "plain"),
    [
        (s4_config(0.02), 0.02, 0.15),
        (s4_config(None), 0.1, 0.15),
        (s4_config(0.02, scheduler="warmuplr", scheduler_conf={"warmup_steps": 2}), 0.01, 0.075),
        (s4_config(0.02, exclude_weight_decay=False), 0.15, 0.15),
        (s4_config(0.02, sharded_ddp=True), 0.15, 0.15),
    ],
)
def test_an_s4_kernel_has_its_own_rate_and_no_decay(config, marked, plain):
    kernel = nn.ParameterDict({name: torch.ones(1) for name in ("log_dt", "C")})
    kernel["log_dt"]._optim = {"weight_decay": 0.0}
    model = kernel
    for name in ("kernel", "kernel", "layer"):
        model = nn.ModuleDict({name: model})
    optimizer = of.build(of.load_recipe(config), model, engine="array")
    sum(kernel.values()).backward()
    optimizer.step()
    assert [1 - kernel[name].item() for name in ("log_dt", "C")] == pytest.approx(
        [marked, plain], abs=1e-6
    )


@pytest.mark.parametrize(
    "config", [s4_config(0.02, None), s4_config(0.02, scheduler="reducelronplateau")]
)
def test_an_s4_rate_that_a_group_cannot_follow_is_an_error(config):
    with pytest.raises(of.OptFactoryError, match=r"decoder_conf\.layer\.0\.lr: This can be"):
        load(config)
    assert load(config, overrides=["decoder_conf.layer.0.lr=null"]).groups


@pytest.mark.parametrize(("updates", "last"), [(3, 0.1), (4, 0.05)])
def test_espnet_forgets_a_drop_during_the_warm_up(updates, last):
    plateau = {"warmup_steps": 4, "factor": 0.5, "patience": 0}
    config = {"optim": "sgd", "scheduler": "warmupreducelronplateau", "scheduler_conf": plateau}
    optimizer = of.build(of.load_recipe(config), {"w": np.ones(1)}, engine="array")
    of.report_metric(optimizer, 1.0)
    for update in range(1, 7):
        optimizer.step({"w": np.ones(1)})
        if update == updates:
            of.report_metric(optimizer, 2.0)
    assert of.current_lr(optimizer) == pytest.approx(last)


@pytest.mark.parametrize("name", cases("huggingface_deepspeed"))
def test_the_deepspeed_section_may_be_a_file(name, tmp_path, monkeypatch):
    config = cases("huggingface_deepspeed")[name]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds.json").write_text(json.dumps(config["deepspeed"]))
    assert load(config | {"deepspeed": "ds.json"}) == load(config)
    with pytest.raises(of.OptFactoryError, match="cannot be set in 'ds.json'"):
        load(config | {"deepspeed": "ds.json"}, overrides=["deepspeed.gradient_clipping=2"])


@pytest.mark.parametrize("config", [{"optim": "adam"}, TRAINER, ADAM])
def test_reading_takes_time_in_proportion_to_the_keys(config):
    def calls(size):
        with cProfile.Profile() as profile:
            load(config | {f"part_{i}": {"train": {"size": i}} for i in range(size)})
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert calls(300) < 11 * calls(30)
