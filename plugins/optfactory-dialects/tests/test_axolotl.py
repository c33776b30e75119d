"""The axolotl dialect. axolotl is too heavy to install, so its formulas are restated here."""

import json
import math

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import optfactory as of
from optfactory.cli import app
from optfactory.errors import ArgumentError

LR = 0.01
BASE = {"base_model": "m", "datasets": [], "micro_batch_size": 2, "learning_rate": LR}


def load(steps_per_epoch=205, **keys):
    return of.load_recipe(BASE | keys, steps_per_epoch=steps_per_epoch)


def trainers(**keys):
    return of.load_recipe({"learning_rate": LR, "lr_scheduler_type": "cosine", **keys})


@pytest.mark.parametrize(
    ("keys", "warmup", "total"),
    [
        ({}, 6, 205),
        ({"num_epochs": 20}, 100, 4100),
        ({"warmup_ratio": 0.1, "num_epochs": 1.5}, 30, 308),
        ({"warmup_ratio": 0.005}, 2, 205),
        ({"warmup_steps": 1}, 2, 205),
        ({"warmup_steps": 0}, 0, 205),
        ({"warmup_steps": 0.1}, 21, 205),
        ({"warmup_ratio": 0.1, "max_steps": 50}, 5, 50),
        ({"warmup_ratio": 0.1, "max_steps": 900}, 20, 900),
        ({"warmup_ratio": 0.1, "max_steps": 900, "pretraining_dataset": "text"}, 90, 900),
        ({"warmup_ratio": 0.1, "max_steps": 50, "rl": "dpo"}, 20, 50),
        ({"warmup_ratio": 0.1, "rl": "grpo"}, 21, 205),
    ],
)
def test_the_lengths_that_the_trainer_is_given(keys, warmup, total):
    assert load(**keys) == trainers(warmup_steps=warmup, max_steps=total)


def test_the_trainers_keys_are_passed_on():
    shared = {"weight_decay": 0.1, "adam_beta2": 0.95, "max_grad_norm": 3, "fp16": True}
    shared |= {"gradient_accumulation_steps": 4, "warmup_steps": 9, "max_steps": 70}
    own = load(optimizer="paged_adamw_8bit", lr_scheduler="linear", bf16="auto", **shared)
    assert own == trainers(optim="paged_adamw_8bit", lr_scheduler_type="linear", **shared)
    assert load(optimizer="sgd", optim_args={"momentum": 0.5}).optimizer.options["momentum"] == 0.5


def test_empty_keys_keep_their_defaults():
    empty = "optimizer lr_scheduler max_grad_norm weight_decay deepspeed fp16 warmup_steps relora"
    assert load(**dict.fromkeys(empty.split())) == load()


def test_a_deepspeed_scheduler_replaces_axolotls():
    scheduler = {
        "type": "WarmupLR",
        "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"},
    }
    engine = {"scheduler": scheduler, "gradient_accumulation_steps": "auto"}
    own = load(deepspeed=engine, cosine_min_lr_ratio=0.1)
    assert own == trainers(deepspeed=engine, warmup_steps=6)


def wave(t, end):
    return (1 + math.cos(math.pi * (t - 10) / (end - 10))) / 2


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({"cosine_min_lr_ratio": 0.2}, lambda t: t / 10 if t < 10 else 0.2 + 0.8 * wave(t, 205)),
        (
            {"cosine_min_lr_ratio": 0.2, "cosine_constant_lr_ratio": 0.5},
            lambda t: t / 10 if t < 10 else 0.2 + 0.8 * wave(min(t, 102), 102),
        ),
        ({"cosine_constant_lr_ratio": 0.5}, lambda t: t / 10 if t < 10 else wave(t, 205)),
        (
            {"lr_quadratic_warmup": True, "cosine_min_lr_ratio": 0.2},
            lambda t: (t / 10) ** 2 if t < 10 else wave(t, 205),
        ),
        ({"lr_scheduler": "constant", "cosine_min_lr_ratio": 0.2}, lambda t: 1),
    ],
)
def test_axolotls_own_cosines(keys, factor):
    recipe = load(warmup_steps=10, **keys)
    assert [*map(recipe.lr_at, range(205))] == pytest.approx([LR * factor(t) for t in range(205)])


def steps(**keys):
    """Each parameter's step over the main rate, if its value and its gradient are 1."""
    layers = {name: nn.Linear(1, 1) for name in ("q_proj", "up_proj", "lm_head", "visual")}
    model = nn.ModuleDict({"model": nn.ModuleDict(layers)}).double()
    for param in model.parameters():
        param.grad = torch.ones_like(nn.init.ones_(param))
    recipe = load(
        optimizer="sgd", lr_scheduler="constant", max_grad_norm=0, weight_decay=0.5, **keys
    )
    of.build(recipe, model, engine="array").step()
    return [round((1 - param.item()) / LR, 6) for param in model.parameters()]


GROUPS = [
    {"name": "attention", "modules": ["q_proj"], "lr": 10 * LR},
    {"name": "others", "modules": ["_proj", "lm_head"], "lr": 2 * LR},
]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [1.5, 1, 1.5, 1, 1.5, 1, 1.5, 1]),
        ({"embedding_lr": 3 * LR}, [1.5, 1, 1.5, 1, 3, 3, 1.5, 1]),
        ({"embedding_lr": 3 * LR, "embedding_lr_scale": 2}, [1.5, 1, 1.5, 1, 2, 2, 1.5, 1]),
        ({"lr_groups": GROUPS}, [15, 1, 3, 1, 1, 1, 1.5, 1]),
        ({"freeze_mm_modules": True}, [1.5, 1, 1.5, 1, 1.5, 1, 0, 0]),
        (
            {"unfrozen_parameters": ["model.q_proj.*", ".+head.weight$"]},
            [1.5, 1, 0, 0, 1.5, 0, 0, 0],
        ),
    ],
)
def test_groups(keys, expected):
    assert steps(**keys) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"adam_eps": 1e-5}, "adam_eps: .*adam_epsilon"),
        ({"plugins": ["mine.Plugin"]}, "mine.Plugin"),
        ({"max_steps": 50, "steps_per_epoch": None}, "max_steps: .*steps_per_epoch="),
    ],
)
def test_cautions(keys, message):
    with pytest.warns(of.OptFactoryWarning, match=message):
        load(**keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer": "came_pytorch"}, "^optimizer: .*came_pytorch"),
        ({"optimizer": {"lr": 1}}, "^optimizer: .*learning_rate"),
        ({"lr_scheduler": "rex"}, "^lr_scheduler: .*rex"),
        ({"learning_rate": None}, "^learning_rate: .*missing"),
        ({"loraplus_lr_ratio": 16}, "^loraplus_lr_ratio"),
        ({"relora": True}, "^relora"),
        ({"lisa_n_layers": 4}, "^lisa_n_layers"),
        ({"plugins": ["axolotl.integrations.grokfast.GrokfastPlugin"]}, "^plugins: .*gradients"),
        ({"batch_size": 8}, "^batch_size: .*gradient_accumulation_steps"),
        ({"warmup_steps": 5, "warmup_ratio": 0.1}, "^warmup_ratio: .*Keep one"),
        ({"unfrozen_parameters": ["^embed.weight$[:100]"]}, "part of a tensor"),
        ({"steps_per_epoch": None}, "total_steps="),
    ],
)
def test_refusals_name_the_key(keys, message):
    with pytest.raises(ArgumentError, match=message):
        load(**keys)


def test_the_report_has_axolotls_names(tmp_path):
    (path := tmp_path / "run.json").write_text(json.dumps(BASE | {"optimizer": "adamw_8bit"}))
    result = CliRunner().invoke(app, ["convert", str(path), "--total-steps", "100"])
    report = " ".join(result.output.split())
    assert "Read as axolotl" in report and "other rounding" in report
    assert "used optimizer = adamw_8bit" in report and "defaulted lr_scheduler = cosine" in report
