"""A file that only shares keys with a tool is refused, and each key that is left out is named."""

import dataclasses
import re
import warnings

import pytest
from dialects.toy import load
from transformers import TrainingArguments

import optfactory as of
from optfactory import registry

ADAM = {"optimizer": {"_target_": "torch.optim.Adam"}}
TRAINER = {"learning_rate": 1e-4, "max_steps": 10}
STRICT = TRAINER | {"per_device_train_batch_size": 1}
ZERO = {"optimizer": {"type": "Adam", "params": {"lr": 0.1}}, "zero_optimization": {"stage": 1}}
COSINE = {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": 50}
LITGPT = {"lr_warmup_steps": 100, "min_lr": 6e-5, "global_batch_size": 8, "micro_batch_size": 1}


def loaded_quietly(config, **arguments):
    with warnings.catch_warnings(action="error"):
        return of.load_recipe(config, steps_per_epoch=3, **arguments)


@pytest.mark.parametrize(
    ("config", "dialect", "cause"),
    [
        (TRAINER | {"model": "x", "micro_batch_size": 1}, "huggingface", "micro_batch_size"),
        (TRAINER | {"model": "x", "cutoff_len": 8}, "huggingface", "LLaMA-Factory v1"),
        (TRAINER | {"model": {"width": 8}}, "huggingface", "has no model"),
        ({"learning_rate": 0.1, "num_train_epochs": 1, "batch_size": 8}, "huggingface", "no batch"),
        (TRAINER | {"log_every": 5, "use_wandb": True}, "huggingface", "no log_every, use_wandb"),
        (TRAINER | {"env": {"id": "x"}}, "huggingface", "has no env"),
        (TRAINER | {"per_device_batch_size": 1, "steps": 5}, "huggingface", "MaxText"),
        (STRICT | {"manual_seed": 1}, "huggingface", "Simple Transformers"),
        (STRICT | {"with_tracking": True}, "huggingface", "Accelerate"),
        (STRICT | {"model": "x", "train_type": "lora"}, "huggingface", "adam_beta2"),
        ({"do_train": 1, "adam_beta1": 0.9, "packing": True}, "huggingface", "learning_rate"),
        ({"optimizer": {"type": "Adam", "params": {"lr": 1}}, "arch": "x"}, "deepspeed", "no arch"),
        ({"optimizer": {"type": "SGD", "lr": 1}, "train_batch_size": 8, "a": 1}, "deepspeed", "a."),
        (ZERO | {"train_iters": 10}, "deepspeed", "GPT-NeoX"),
        ({"opt": "adamw", "lr": 0.1, "n_heads": 8}, "timm", "has no n_heads"),
        ({"opt": "adamw", "lr": 0.1, "sched": "cosine", "unscale_lr": False}, "timm", "DeiT"),
        ({"optim": "adam", "hidden_size": 8}, "espnet2", "has no hidden_size"),
        ({"optim": "adam", "dataset_conf": {}}, "espnet2", "default for grad_clip"),
        ({"opt": "adam", "grad_clip": 1, "hidden_size": 8}, "espnet1", "has no hidden_size"),
        ({"optimizer": {"class_path": "Adam"}, "train": {}, "out_dir": "x"}, "lightning", "LitGPT"),
    ],
)
def test_another_programs_file_loads_only_if_the_dialect_is_named(config, dialect, cause):
    with pytest.raises(of.OptFactoryError, match=f"{re.escape(cause)}.*dialect='{dialect}'"):
        load(config)
    assert load(config, dialect=dialect).lr_at(1) > 0


@pytest.mark.parametrize(
    ("config", "dialect", "keys"),
    [
        ({"optim": "adam", "lr": 0.1, "eps": 1e-6, "amsgrad": True}, "espnet2", "lr eps amsgrad"),
        ({"optim": "adam", "scheduler_params": {"n": 1}}, "espnet2", "scheduler_params"),
        ({"opt": "adam", "lr": 0.1, "accum-grad": 2}, "espnet1", "lr"),
        (
            ZERO | {"weight_decay": 0.1, "lr_decay_style": "cosine", "warmup": 0.01},
            "deepspeed",
            "weight_decay lr_decay_style warmup",
        ),
        (STRICT | {"run": {"train": {"grad_clip": 2}}}, "huggingface", "run.train.grad_clip"),
        (STRICT | {"warmup_steps": 0, "num_warmup_steps": 5}, "huggingface", "num_warmup_steps"),
        (STRICT | {"cosine_min_lr_ratio": 0.1}, "huggingface", "cosine_min_lr_ratio"),
        ({"sched": "none", "lr": 0.1, "weight_decay_end": 0.4}, "timm", "weight_decay_end"),
        ({"optimizer": {"class_name": "Adam", "lr": 0.1}}, "keras", "optimizer.lr"),
        (
            {"optimizer": {"class_path": "torch.optim.AdamW"}, "train": LITGPT},
            "lightning",
            "train.lr_warmup_steps train.min_lr train.global_batch_size",
        ),
        (ADAM | {"lr": 0.1, "param_groups": ["head"]}, "hydra", "lr param_groups"),
        ({"model": ADAM | {"warmup_steps": 5}}, "hydra", "model.warmup_steps"),
        (ADAM | {"experiment": {"grad_clip": 1}}, "hydra", "experiment.grad_clip"),
        (STRICT | {"final_lr_fraction": 0.1}, "huggingface", "final_lr_fraction"),
        (ADAM | {"main_scheduler": {"_target_": "my.Ramp"}}, "hydra", "main_scheduler"),
        (
            {"optimizer": {"_component_": "torch.optim.AdamW"}, "training": {"max_norm": 1}},
            "torchtune",
            "training.max_norm",
        ),
    ],
)
def test_each_key_that_is_left_out_is_named(config, dialect, keys):
    with pytest.raises(of.OptFactoryError) as error:
        load(config)
    assert set(keys.split()) <= set(re.findall(r"\w+(?:\.\w+)*", str(error.value)))
    with pytest.warns(of.OptFactoryWarning, match="left out") as caught:
        named = of.load_recipe(config, dialect=dialect)
    assert sorted(str(one.message).partition(":")[0] for one in caught) == sorted(keys.split())
    assert loaded_quietly(config, overrides=dict.fromkeys(keys.split())) == named


@pytest.mark.parametrize("dialect", registry.names("dialects"))
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"width": 8},
        {"generator_optimizer_params": {"lr": 2e-4}},
        {"generator_optimizer_params": {"lr": 2e-4}, "max_epoch": 3, "grad_clip": 1, "fp16": True},
    ],
)
def test_a_dialect_that_reads_nothing_is_refused(config, dialect):
    with pytest.raises(of.OptFactoryError):
        load(config, dialect=dialect, total_steps=10)


def test_the_error_says_that_nothing_was_read():
    with pytest.raises(of.OptFactoryError, match="generator_optimizer_params: .* read nothing"):
        load({"generator_optimizer_params": {"lr": 2e-4}}, dialect="espnet2")


def test_a_missing_deepspeed_file_is_refused_until_it_is_cleared():
    config = TRAINER | {"deepspeed": "absent.json"}
    for dialect in (None, "huggingface"):
        with pytest.raises(of.OptFactoryError, match="deepspeed: .*absent.json.*deepspeed=null"):
            load(config, dialect=dialect)
    assert loaded_quietly(config, overrides=["deepspeed=null"]) == load(TRAINER)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"name": "sgd", "lr": 0.1, "nesterov": True, "weight_decay": 0.1}, "optimizer's section"),
        ({"module": "mine", "class_name": "Adam", "config": {}}, "module: Only Keras's"),
        (ADAM | {"scheduler": COSINE, "use_scheduler": False}, "use_scheduler: "),
        (ADAM | {"scheduler": COSINE, "trainer": {"max_epochs": 5}}, "set scheduler.interval"),
        (ADAM | {"scheduler": COSINE, "trainer": {"max_steps": 50}}, "set scheduler.interval"),
        (ADAM | {"scheduler": COSINE | {"T_max": 10_000}}, "set scheduler.interval"),
    ],
)
def test_what_could_only_be_guessed_is_refused(config, cause):
    with pytest.raises(of.OptFactoryError, match=cause):
        load(config)


@pytest.mark.parametrize(
    ("config", "extra"),
    [
        (STRICT, {"my_flag": 1, "packing": True, "model": {"width": 8}, "epsilon": 0.2}),
        (TRAINER, {"output_dir": "x", "seed": 1, "bf16": True, "lora_r": 8}),
        (ZERO, {"zero_allow_untested_optimizer": True, "warmup": "0", "accum_steps": 1}),
        (TRAINER, {"model_name": "x", "task_name": "y", "train_file": "z"}),
        ({"optimizer": ZERO["optimizer"], "fp16": {}}, {"dump_state": True}),
        ({"opt": "adamw", "lr": 0.1}, {"model": "resnet50", "batch_size": 8, "hflip": 0.5}),
        ({"optim": "adam", "grad_clip": 5}, {"dataset_conf": {"batch_size": 8}}),
        ({"class_name": "Adam", "config": {}}, {"model": {"width": 8}}),
        (ADAM, {"kl_warmup_steps": 5, "noise_scheduler": "ddpm", "global_batch_size": 8}),
    ],
)
def test_a_tools_file_may_have_keys_that_do_not_bear_on_the_optimizer(config, extra):
    assert loaded_quietly(config | extra) == load(config)


def test_every_training_argument_is_known():
    for field in dataclasses.fields(TrainingArguments):
        value = None if field.default is dataclasses.MISSING else field.default
        loaded_quietly({field.name: value} | TRAINER)


@pytest.mark.parametrize(
    "config", [TRAINER | {"base_model": "x", "datasets": ["y"]}, {"optim_wrapper": {"type": "x"}}]
)
def test_a_file_that_needs_the_plugin_says_so_without_it(config, monkeypatch):
    own = [one for one in registry.entries("dialects") if one.name not in ("axolotl", "mmengine")]
    entries = registry.entries
    monkeypatch.setattr(registry, "entries", lambda k: own if k == "dialects" else entries(k))
    with pytest.raises(of.OptFactoryError, match="optfactory-dialects"):
        load(config, total_steps=10)
