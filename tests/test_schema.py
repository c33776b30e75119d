"""The JSON Schema agrees with the loader, and the generated docs with the code."""

import json
import os
import runpy
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML
from typer.testing import CliRunner

import optfactory as of
from optfactory import registry
from optfactory.cli import app
from optfactory.recipe.schema import recipe_schema
from optfactory.rules.adam import adam

os.environ.setdefault("KERAS_BACKEND", "jax")

ROOT = Path(__file__).parents[1]
GENERATED = runpy.run_path(str(ROOT / "docs/generate.py"))
VALIDATOR = Draft202012Validator(recipe_schema(plugins=False))

RIGHT = [
    (ROOT / "examples/digits.yaml").read_text(),
    "{$schema: recipe.schema.json, optimizer: AdamW, schedule: cosine, clip: 1.0}",
    "{optimizer: {name: adam, learning_rate: 1e-3, betas: [0.9, 0.95], fused: true}}",
    "{optimizer: {name: sgd, momentum: null}, accumulate: 4, nonfinite: raise, groups: null}",
    "{optimizer: {name: adamw, convention: chainer, weight_decay_rate: 0.1}}",
    "{optimizer: {name: adam, convention: keras, clipnorm: null}}",
    "{optimizer: adam, clip: {max_norm: 1, p: inf}, schedules: {beta1: {name: linear}}}",
    "{optimizer: adam, schedule: {name: multi_step, milestones: [10, 2 epochs, 90%]}}",
    """{optimizer: adam, schedule: {name: sequence, phases: [
        {name: constant, steps: 10%}, {name: cosine, start_value: 0.1}]}}""",
    """{optimizer: muon, groups: [{kind: [norm, embedding], optimizer: {name: sgd, lr: 1}},
        {regex: bias$, frozen: true}, {layer_decay: 0.9, layers: ['a.#']}]}""",
    "{optimizer: adam, groups: [{match: a, schedule: cosine, schedules: {beta1: linear}}]}",
    "{optimizers: {generator: {optimizer: adam}, critic: {optimizer: rmsprop}}}",
]
WRONG = [
    "{}",
    "{optimizer: adamz}",
    "{optimizer: {lr: 1}}",
    "{optimizer: {name: adam, lr: -1}}",
    "{optimizer: {name: Adam, weight_deacy: 1}}",
    "{optimizer: {name: adam, betas: [0.9, 1.0]}}",
    "{optimizer: {name: adam, betas: [0.9]}}",
    "{optimizer: {name: adam, amsgrad: maybe}}",
    "{optimizer: {name: adamw, weight_decay_rate: 0.1}}",
    "{optimizer: {name: adam, convention: caffe}}",
    "{optimizer: {name: adam, convention: keras, clipnorm: 1}}",
    "{optimizer: adam, shedule: cosine}",
    "{optimizer: adam, schedule: cosinus}",
    "{optimizer: adam, schedule: {name: cosine, warmup_steps: soon}}",
    "{optimizer: adam, schedule: {name: cosine, steps: 3}}",
    "{optimizer: adam, schedule: {name: multi_step}}",
    "{optimizer: adam, schedule: multi_step}",
    "{optimizer: adam, schedule: {name: sequence, phases: [{name: cosine, gamma: 1}]}}",
    "{optimizer: adam, schedules: {amsgrad: cosine}}",
    "{optimizer: adam, groups: [{kind: attention, frozen: true}]}",
    "{optimizer: adam, groups: [{max_ndim: 1, weight_decay: -1}]}",
    "{optimizer: adam, groups: [{mach: a, frozen: true}]}",
    "{optimizer: adam, groups: [{match: a, schedule: cosinus}]}",
    "{optimizer: adam, groups: [{match: a, schedules: {amsgrad: cosine}}]}",
    "{optimizer: adam, clip: {norm: 1, value: 1}}",
    "{optimizer: adam, clip: 0}",
    "{optimizer: adam, accumulate: 1.5}",
    "{optimizers: {a: {optimizer: adam}}, clip: 1}",
    "{optimizers: {a: {optimizer: adam, nonfinite: ignore}}}",
]


def load(data):
    return of.load_recipes(data, total_steps=1000, steps_per_epoch=50, dialect="optfactory")


@pytest.mark.parametrize("name", GENERATED["FILES"])
def test_generated_files_are_current(name):
    current = (ROOT / "docs" / name).read_text(encoding="utf-8") == GENERATED["FILES"][name]()
    assert current, "Run `python docs/generate.py`, and commit what it writes."


@pytest.mark.parametrize("text", RIGHT)
def test_right_recipes_pass(text):
    data = YAML(typ="safe").load(text)
    VALIDATOR.validate(data)
    for recipe in load(data).values():
        VALIDATOR.validate(json.loads(json.dumps(recipe.to_dict())))


@pytest.mark.parametrize("text", WRONG)
def test_wrong_recipes_fail_as_they_do_when_loaded(text):
    data = YAML(typ="safe").load(text)
    assert not VALIDATOR.is_valid(data)
    with pytest.raises(of.OptFactoryError):
        load(data)


@pytest.mark.parametrize("name", GENERATED["built_in"]("optimizers"))
def test_every_default_passes(name):
    for convention in (None, *registry.find("optimizers", name).conventions):
        recipe = of.load_recipe({"optimizer": {"name": name, "convention": convention}})
        VALIDATOR.validate(json.loads(json.dumps(recipe.to_dict())))


def test_the_command_adds_plugins(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_loaded", registry._loaded.copy())
    of.register("mine", adam)
    schema = json.loads(CliRunner().invoke(app, ["schema"]).stdout)
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    assert validator.is_valid({"optimizer": {"name": "mine", "eps": 1}})
    assert not validator.is_valid({"optimizer": {"name": "mine", "rho": 1}})
    assert "optimizer.mine" not in recipe_schema(plugins=False)["$defs"]
