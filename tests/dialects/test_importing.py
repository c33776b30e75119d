"""Recognising a dialect, refusing what cannot be honoured, overrides, plugins and `convert`."""

import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from dialects.toy import UPDATES, cases, load
from typer.testing import CliRunner

import optfactory as of
from optfactory import registry
from optfactory.cli import app
from optfactory.recipe.dialects import Dialect
from optfactory.rules.namespace import Namespace

EVERY_CASE = {
    f"{dialect}-{name}": config
    for dialect in ("espnet1", "espnet2", "deepspeed", "torchtune")
    for name, config in cases(dialect).items()
}
ADAM = {"_target_": "torch.optim.Adam"}
WARMUP = {"optim": "adam", "optim_conf": {"lr": 0.5}, "scheduler": "warmuplr", "patience": 3}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"opt": "adam"}, "fit espnet1 and timm. Say which, with dialect='espnet1' or"),
        ({"model": "resnet"}, "fit no other tool's"),
        ({"optimizer": "adam", "schedul": "cosine"}, "Did you mean 'schedule'"),
        ({"optim": "adam", "scheduler": "lambdalr"}, "scheduler: Unknown or unsupported"),
        ({"optim": "lbfgs", "optim_conf": {}}, "optim: Unknown or unsupported"),
        ({"optim": "adam", "optim_conf": {"lr": -1}}, "optim_conf.lr: Expected a number"),
        ({"optim": "adam", "optim_conf": {"rate": 1}}, "optim_conf.rate: Unknown"),
        ({"optim": "adam", "optim_conf": [1]}, "optim_conf: Expected a mapping"),
        ({"optim": "adam", "grad_noise": True}, "grad_noise: "),
        ({"optim": "adam", "grad_clip": -1}, "grad_clip: Expected a number > 0"),
        (WARMUP | {"scheduler_conf": {"warmup": 1}}, "scheduler_conf.warmup: This key is unknown"),
        (WARMUP | {"scheduler": "steplr"}, "scheduler: This counts epochs"),
        ({"accum-grad": 2, "accum_grad": 3, "etype": "lstm"}, "are the same key"),
        ({"gradclip": 1, "schedulers": "lr=step"}, "schedulers: Expected KEY=noam"),
        ({"learning_rate": 1e-4}, "max_steps: This needs the length of the run"),
        ({"learning_rate": 1e-4, "optim": "lomo"}, "optim: Unknown or unsupported"),
        ({"learning_rate": 1, "optim": "schedule_free_sgd"}, "optim: This is another method"),
        ({"opt": "nmuon", "lr": 1}, "opt: This is another method than optfactory has: timm's"),
        ({"opt": "muon", "lr": 1, "opt_kwargs": {"nesterov": True}}, "opt_kwargs.nesterov: Only"),
        ({"opt": "adopt", "lr": 1, "opt_kwargs": {"clip_exp": None}}, "opt_kwargs.clip_exp: Null"),
        ({"opt": "adan", "lr": 1, "opt_betas": [0.9, 0.9]}, "opt_betas: Expected 3 numbers"),
        ({"optimizer": {"type": "OneBitAdam"}}, "optimizer.type: This is another method"),
        ({"optimizer": {"_target_": "prodigyopt.Prodigy", "slice_p": 11}}, "optimizer.slice_p: "),
        ({"adam_beta1": 0.9, "optimizer": "adamw_torch"}, "optimizer: This key of another"),
        ({"optimizer": {"type": "Adam", "params": {"lr": "auto"}}}, "optimizer.params.lr: 'auto'"),
        ({"zero_optimization": {}}, "optimizer: This file leaves the optimizer to the program"),
        (
            {"optimizer": {"type": "SGD"}, "train_batch_size": 8}
            | {"train_micro_batch_size_per_gpu": 2},
            "gradient_accumulation_steps: DeepSpeed sets this to 4 divided",
        ),
        ({"sched": "cosine", "lr": None}, "lr: timm scales lr_base"),
        ({"sched": "cosine", "lr": 1, "lr_noise": [0.4, 0.9]}, "lr_noise: "),
        ({"sched": "none", "lr": 1, "clip_grad": 1, "clip_mode": "unit"}, "clip_mode: "),
        ({"optimizer": ADAM | {"lr": "${eval:1e-3}"}}, "optimizer.lr: Cannot resolve '${eval"),
        ({"optimizer": ADAM | {"lr": "${a}"}, "a": "${b}", "b": "${a}"}, "optimizer.lr: Cannot"),
        ({"optimizer": ADAM | {"betas": [0.9, "???"]}}, "optimizer.betas: Cannot resolve"),
        ({"optimizer": ADAM, "scheduler": {"_target_": "my.Ramp"}}, "scheduler._target_: 'my."),
        ({"optimizer": ADAM, "scheduler": {"name": "ramp"}}, "scheduler: This scheduler has no"),
        ({"model": {"optimizer": ADAM, "scheduler": "ramp"}}, "model.scheduler: This scheduler"),
    ],
)
def test_an_error_names_the_key(config, message):
    with pytest.raises(of.OptFactoryError, match=re.escape(message)):
        of.load_recipe(config)


@pytest.mark.parametrize(
    ("config", "dialect"),
    [
        ({"opt": "noam"}, "espnet1"),
        ({"opt": "adam", "accum_grad": 2}, "espnet1"),
        ({"grad-clip": 1}, "espnet1"),
        ({"grad_clip": 1}, "espnet2"),
        ({"optim": "adamw"}, "espnet2"),
        ({"optim": "adamw_torch"}, "huggingface"),
        ({"opt": "adamw", "lr": 0.1}, "timm"),
        ({"opt": "sgd", "lr": 0.1, "momentum": 0.9}, "timm"),
        ({"optimizer": {"type": "Adam"}}, "deepspeed"),
        ({"optimizer": {"class_name": "Adam", "config": {}}}, "keras"),
        ({"optimizer": {"type": "Adam", "comment": ""}, "train_batch_size": 8}, "deepspeed"),
        (ADAM, "hydra"),
        ({"learning_rate": 1, "max_epoch": 2, "model": {"optimizer": ADAM | {"lr": 1}}}, "hydra"),
        (
            {"optimizer": ADAM, "net": {"_target_": "my.SimCLR"}, "kl": {"_target_": "my.Anneal"}},
            "hydra",
        ),
    ],
)
def test_a_short_config_is_recognised(config, dialect):
    assert load(config) == load(config, dialect=dialect)


def test_dialect_settles_what_the_keys_cannot():
    config = {"opt": "adam", "lr": 0.5, "weight_decay": 0.1}
    assert load(config, dialect="ESPnet1").lr_at(0) == 1e-3
    assert load(config, dialect="timm").lr_at(0) == 1e-5
    with pytest.raises(of.OptFactoryError, match="Did you mean 'timm'"):
        of.load_recipe(config, dialect="tim")


def test_the_models_keys_are_left_alone():
    model = {"lr": 0.5, "model_conf": {"lr": "${oc.env:LR}", "optim": "auto"}, "clip": "ViT"}
    assert of.load_recipe(WARMUP | model) == of.load_recipe(WARMUP)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"etype": "blstmp"}, "criterion: .* reloads the best weights"),
        (
            {"optimizer": ADAM, "scheduler": {"_target_": "ExponentialLR", "gamma": 0.5}},
            "scheduler.interval: .* once per epoch is assumed",
        ),
    ],
)
def test_what_is_left_to_the_user_warns(config, message):
    with pytest.warns(of.OptFactoryWarning, match=message) as caught:
        of.load_recipe(config, steps_per_epoch=3)
    assert caught[0].filename == __file__


def test_espnet_gives_a_recipe_per_optimizer_and_its_own_epoch_length():
    second = {"optim2": "sgd", "scheduler2": "exponentiallr", "scheduler2_conf": {"gamma": 0.5}}
    loop = {"grad_clip": -1, "num_iters_per_epoch": 20, "accum_grad": 2}
    recipes = of.load_recipes(WARMUP | second | loop)
    assert [recipe.optimizer.name for recipe in recipes.values()] == ["adam", "sgd"]
    assert [recipes["optim2"].lr_at(t) for t in (9, 10)] == pytest.approx([0.1, 0.05])
    assert recipes["optim"].clip is None


def test_espnet_on_chainer_has_chainers_formula_and_repeats_the_first_rate():
    noam = {"opt": "noam", "transformer-lr": 1.0}
    ours, theirs = load(noam | {"backend": "chainer"}), load(noam)
    assert [ours.lr_at(t) for t in range(3)] == [theirs.lr_at(t) for t in (0, 0, 1)]
    assert (ours.optimizer.convention, ours.clip.eps) == ("chainer", 0)


def test_an_override_changes_the_config_or_else_the_recipe():
    changes = ["optim_conf.lr=0.25", "schedule.warmup_steps=2", "optimizer.eps=0.5", "clip=3"]
    recipe = of.load_recipe(WARMUP, overrides=changes)
    assert (recipe.lr_at(1), recipe.optimizer.options["eps"], recipe.clip.limit) == (0.25, 0.5, 3)
    auto = {"optimizer": {"type": "Adam", "params": {"lr": "auto"}}}
    assert of.load_recipe(auto, overrides=["optimizer.params.lr=0.5"]).lr_at(0) == 0.5
    with pytest.raises(of.OptFactoryError, match="optim_cnf"):
        of.load_recipe(WARMUP, overrides=["optim_cnf.lr=1"])


@pytest.mark.parametrize("name", EVERY_CASE)
def test_a_converted_recipe_loads_back_and_can_be_traced(name):
    recipe = load(EVERY_CASE[name])
    assert of.load_recipe(json.loads(json.dumps(recipe.to_dict()))) == recipe
    for key, schedule in recipe.schedules.items():
        steps, base = np.arange(UPDATES, dtype=np.float32), recipe.optimizer.options[key]
        traced = jax.jit(lambda t, s=schedule, b=base: s.at(Namespace(jax.numpy), t, b) + 0 * t)
        expected = [recipe.value_at(key, t) for t in range(UPDATES)]
        np.testing.assert_allclose(traced(steps), expected, rtol=0, atol=1e-6 * max(expected))


def test_step_length_counts_the_other_lengths_in_steps():
    schedule = {"name": "linear", "step_length": "1 epoch", "warmup_steps": "2 epochs"}
    recipe = load({"optimizer": "sgd", "schedule": schedule}, total_steps=12)
    assert [recipe.lr_at(t) for t in range(13)] == [0.5] * 3 + [1] * 6 + [0.5] * 3 + [0]
    assert of.load_recipe(recipe.to_dict()) == recipe


def test_a_bare_dict_of_arrays_is_spared_by_name_with_a_warning():
    recipe = of.load_recipe({"lr_scheduler_type": "constant", "weight_decay": 0.5})
    weights = {name: np.ones(2) for name in ("dense.weight", "dense.bias", "LayerNorm.weight")}
    with pytest.warns(of.OptFactoryWarning, match="shows no layers"):
        optimizer = of.build(recipe, weights, engine="array")
    optimizer.step({name: np.zeros(2) for name in weights})
    assert [name for name, array in weights.items() if array[0] < 1] == ["dense.weight"]


def test_a_native_recipe_loads_no_dialect():
    program = (
        "import sys, optfactory\n"
        "optfactory.load_recipe({'optimizer': {'name': 'sgd'}, 'schedule': 'constant'})\n"
        "sys.exit(any('dialects' in name for name in sys.modules))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_plugin_is_recognised_beside_a_broken_one(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_loaded", {})

    def convert(config, run):
        return {"optimizer": {"name": "sgd", "lr": config.number("base_lr")}}

    of.register("solver", Dialect(recognises=lambda data: "base_lr" in data, convert=convert))
    of.register("broken", Dialect(recognises=lambda data: data["absent"], convert=convert))
    with pytest.warns(of.OptFactoryWarning, match="Skipped the dialect 'broken'"):
        assert of.load_recipe({"base_lr": 0.25}).lr_at(0) == 0.25
    assert of.load_recipe({"base_lr": 0.25}, dialect="broken").lr_at(0) == 0.25


def test_a_plugin_may_read_the_mapping_itself(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_loaded", {})

    def convert(config, run):
        return {"optimizer": {"name": config.data["solver"], "lr": config.data["lr"]}}

    of.register("solver", Dialect(recognises=lambda data: "solver" in data, convert=convert))
    assert of.load_recipe({"solver": "sgd", "lr": 0.25}).lr_at(0) == 0.25


def test_convert_writes_the_recipe_and_reports_each_key(tmp_path):
    source, target = tmp_path / "train.json", tmp_path / "recipe.yaml"
    source.write_text(json.dumps(WARMUP | {"encoder": "conformer"}))
    result = CliRunner().invoke(app, ["convert", str(source)])
    target.write_text(result.stdout)
    assert of.load_recipe(target) == of.load_recipe(source)
    for line in ("used +optim_conf.lr = 0.5", "defaulted +grad_clip = 5", "no effect +patience"):
        assert re.search(line, result.stderr)
    assert "encoder" not in result.output

    kept = CliRunner().invoke(app, ["convert", str(source), "-o", str(source)])
    assert kept.exit_code == 2 and "exists" in kept.stderr and "encoder" in source.read_text()
    CliRunner().invoke(app, ["convert", str(source), "-o", str(tmp_path / "new.json")])
    assert of.load_recipe(tmp_path / "new.json") == of.load_recipe(source)
    report = json.loads(CliRunner().invoke(app, ["convert", str(source), "--json"]).stdout)
    assert report["dialect"] == "espnet2"
    assert {"key": "optim", "status": "used", "value": "adam", "reason": ""} in report["keys"]


def test_an_override_of_a_rate_that_the_schedule_never_reads_is_refused(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    schedule = {"name": "sequence", "phases": [{"name": "constant", "start_value": 0.5}]}
    recipe = {"optimizer": "sgd", "schedule": schedule}
    of.register("fixed", Dialect(recognises=lambda _: False, convert=lambda *_: recipe))
    with pytest.raises(of.OptFactoryError, match="optimizer.lr would have no effect"):
        of.load_recipe({}, dialect="fixed", overrides=["optimizer.lr=1"])
