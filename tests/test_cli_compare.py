"""`optfactory compare` raises the alarm for real faults, and only for those."""

import json
import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import optfactory as of
from optfactory import registry
from optfactory.backends import numpy as numpy_backend
from optfactory.cli import app
from optfactory.testing.twins.numpy import NumPyTwin

os.environ.setdefault("KERAS_BACKEND", "jax")

EXAMPLES = Path(__file__).parents[1] / "examples"
PAIR = ["--backend", "pytorch", "--backend", "chainer", "--engine", "array"]
WITH_PLUGIN = ["--backend", "numpy", "--backend", "mine", "--engine", "array"]


def compare(*arguments, exit_code=0):
    result = CliRunner().invoke(
        app, ["compare", *map(str, arguments), "--json"], catch_exceptions=False
    )
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout) if exit_code < 2 else result.stderr


def verdicts(report):
    return {name: outcome["verdict"] for name, outcome in report["outcomes"].items()}


@pytest.fixture
def plugin(monkeypatch):
    """Register a backend, `mine`, that is NumPy's with the given changes."""
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_loaded", registry._loaded.copy())

    def register(change=lambda recipe: recipe, **twin):
        def build(recipe, target, engine):
            return numpy_backend.backend.build(change(recipe), target, engine)

        of.register("mine", replace(numpy_backend.backend, build=build))
        of.register("mine", type("Mine", (NumPyTwin,), {"backend": "mine", **twin}))

    return register


def test_the_example_recipe_agrees_on_every_backend():
    report = compare(EXAMPLES / "digits.yaml", "--engine", "array")
    assert report["agree"]
    for name in ("chainer", "numpy", "jax", "keras"):
        assert verdicts(report)[name] == "agrees"
    losses = report["outcomes"]["pytorch"]["losses"]
    assert len(losses) == 30 and losses[-1] < 0.7 * losses[0]
    assert report["outcomes"]["chainer"]["losses"] == pytest.approx(losses, abs=1e-12)
    assert report["outcomes"]["chainer"]["difference"] < 1e-12 < 0.01 < report["moved"]


@pytest.mark.parametrize(
    "name", [e.name for e in registry.entries("optimizers") if e.distribution == "optfactory"]
)
def test_no_optimizer_raises_a_false_alarm(name):
    assert compare(name, "--dtype", "float32", "--steps", 10, *PAIR)["agree"]


def test_chaotic_training_is_put_down_to_rounding():
    report = compare("sgd", "optimizer.lr=8", "--dtype", "float32", "--steps", 100, *PAIR)
    outcome = report["outcomes"]["chainer"]
    assert outcome["difference"] > outcome["allowed"]
    assert outcome["verdict"] == "rounding" and report["agree"]


def test_a_plugin_backend_with_a_twin_takes_part(plugin):
    plugin()
    assert verdicts(compare("adam", *WITH_PLUGIN)) == {"numpy": "reference", "mine": "agrees"}


@pytest.mark.parametrize(("dtype", "eps"), [("float64", 1.1e-8), ("float32", 1e-4)])
def test_a_backend_with_another_eps_parts(plugin, dtype, eps):
    plugin(lambda r: replace(r, optimizer=r.optimizer.with_options({"eps": eps})))
    report = compare("adam", "--dtype", dtype, *WITH_PLUGIN, exit_code=1)
    assert verdicts(report)["mine"] == "parts" and not report["agree"]


@pytest.mark.parametrize(("lr", "verdict"), [(3e-3, "agrees"), (3.001e-3, "parts")])
def test_soap_is_still_held_to_its_rate(plugin, lr, verdict):
    plugin(lambda r: replace(r, optimizer=r.optimizer.with_options({"lr": lr})))
    report = compare("soap", *WITH_PLUGIN, exit_code=int(verdict == "parts"))
    assert verdicts(report)["mine"] == verdict


def test_a_twin_that_is_another_model_parts(plugin):
    plugin(
        differentiate_native=lambda self, x, y: NumPyTwin.differentiate_native(self, 1.01 * x, y)
    )
    assert verdicts(compare("adam", *WITH_PLUGIN, exit_code=1))["mine"] == "parts"


def test_plateau_and_accumulation_are_exercised(plugin):
    recipe = ["adam", "schedule={name: plateau, patience: 1}", "accumulate=2", "--steps", 6]
    plugin()
    assert len(compare(*recipe, *WITH_PLUGIN)["outcomes"]["mine"]["losses"]) == 6
    plugin(report_metric=lambda self, metric: None)
    compare(*recipe, *WITH_PLUGIN, exit_code=1)


def test_groups_for_another_model_are_pointed_out():
    groups = "groups=[{match: 'encoder.*', frozen: true}, {kind: norm, weight_decay: 0}]"
    report = compare("adam", groups, "--backend", "numpy", "--steps", 2)
    assert [remark[:25] for remark in report["remarks"]] == [
        "groups[0] selects nothing",
        "groups[1] selects nothing",
    ]


def test_a_name_that_only_one_framework_uses_parts_with_the_reason():
    report = compare("adam", "groups=[{match: '*.bias', frozen: true}]", *PAIR, exit_code=1)
    assert "19 on pytorch, 0 on chainer" in report["remarks"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lamb", "--model", "lstm", *PAIR], "divide the weights into other tensors"),
        (["adam", "state_dtype=bfloat16", "--model", "lstm_cell", *PAIR], "reorder the weights"),
        (["adam", "--model", "rnn"], "Unknown value 'rnn'"),
        (["adam", "--backend", "mxnet"], "Unknown backend 'mxnet'"),
        (["adam", "--engine", "fast"], "Unknown value 'fast'"),
        (["adam", "schedule={name: cosine, warmup: 100}"], "pass --total-steps"),
        (["sgd", "optimizer.lr=1e300", "optimizer.wd=1", "--backend", "numpy"], "diverged"),
    ],
)
def test_what_cannot_be_compared_is_an_error(arguments, message):
    assert message in compare(*arguments, exit_code=2)


def test_the_digits_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["digits.py"])
    runpy.run_path(str(EXAMPLES / "digits.py"), run_name="__main__")
    last = capsys.readouterr().out.splitlines()[-1].replace("%", "").split()
    _, torch_loss, chainer_loss, torch_accuracy, chainer_accuracy, gap = map(float, last)
    assert torch_loss == pytest.approx(chainer_loss, abs=1e-5)
    assert torch_accuracy == chainer_accuracy > 95
    assert gap < 1e-5
