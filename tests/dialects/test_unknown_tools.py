"""An unknown tool's file gets one error with a recipe to write. A recipe's typo keeps its own."""

import re

import pytest
from ruamel.yaml import YAML

import optfactory as of

FLAT = {"backbone": "x", "epochs": 3, "optimizer": "paged_adamw_8bit", "learning_rate": 2e-4}
NESTED = {"name": "run", "fit": {"optim": {"name": "SGD", "lr": "1e-2", "momentum": 0.9}}}
SPEECH = {"optim": "novograd", "encoder_size": 1, "heads": 2, "vocab": "a", "frontend": "b"}


def error_of(config):
    with pytest.raises(of.OptFactoryError) as error:
        of.load_recipe(config)
    return str(error.value)


@pytest.mark.parametrize(
    ("config", "seen", "recipe"),
    [
        (
            FLAT | {"lr_scheduler": "cosine", "warmup_ratio": 0.1, "max_norm": 1, "grad_accum": 4},
            "optimizer = 'paged_adamw_8bit'",
            {
                "optimizer": {"name": "adamw", "lr": 2e-4},
                "schedule": {"name": "cosine", "warmup_steps": "10%"},
                "clip": 1,
                "accumulate": 4,
            },
        ),
        (
            NESTED,
            "fit.optim.momentum = 0.9",
            {"optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0.9}},
        ),
        (
            {"optimizer": {"type": "Lion", "lr": 0.5, "betas": "(0.8, 0.9)", "extra": 1}},
            "optimizer.extra = 1",
            {"optimizer": {"name": "lion", "lr": 0.5, "betas": [0.8, 0.9]}},
        ),
        (
            {"run": {"optim": {"name": "adam", "lr": [0.5], "sched": {"name": "NoamAnnealing"}}}},
            "run.optim.sched.name = 'NoamAnnealing'",
            {"optimizer": {"name": "adam", "lr": 0.5}},
        ),
        (SPEECH | {"lr": 0.1}, "optim = 'novograd'", {"optimizer": {"name": "adamw", "lr": 0.1}}),
    ],
)
def test_the_error_lists_the_settings_and_a_recipe_that_loads(config, seen, recipe):
    verdict, settings, lines = re.split(r"\n(?! ).*", error_of(config))
    assert "unknown tool" in verdict and "Unknown key" not in verdict
    assert seen in settings and "backbone" not in settings
    assert YAML(typ="safe").load(lines) == recipe
    assert of.load_recipe(recipe, total_steps=100).lr_at(10) > 0


def test_a_file_with_tags_of_its_own_is_an_unknown_tools(tmp_path):
    path = tmp_path / "train.yaml"
    path.write_text("lr: 0.5\nmodel: !new:my.Net {a: 1}\nopt_class: !name:torch.optim.RAdam\n")
    assert "optimizer: {name: radam, lr: 0.5}" in error_of(path)
    path.write_text("optimizer: {name: adam, lr: !ref <lr>}")
    assert re.search("optimizer.lr: .*the tag !ref", error_of(path))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimiser": "adam"}, "optimiser: Unknown key 'optimiser'. Did you mean 'optimizer'"),
        ({"optimizer": "adam", "scheduler": "cosine", "clipp": 1}, "Did you mean 'schedule'"),
        ({"optimizer": "adam", "acumulate": 2, "lr": 1}, "Did you mean 'accumulate'"),
        (
            {"optimizer": "adam", "lr": 1, "weight_decay": 0},
            "lr: This key belongs to the optimizer",
        ),
        ({"Optimizer": "adam", "seed": 1}, "seed: Unknown key 'seed'"),
        ({"optimizer": "adam", "schedule": {"type": "cosine"}}, "schedule"),
        ({"optimizer": "adam", "grups": [], "seed": 1, "note": ""}, "Did you mean 'groups'"),
    ],
)
def test_a_recipes_mistake_is_named(config, message):
    assert message in error_of(config)
