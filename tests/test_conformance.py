import json
import os
import sys
from dataclasses import replace
from importlib.metadata import distribution

import pytest
from typer.testing import CliRunner

import optfactory as of
from optfactory import registry
from optfactory.backends import numpy as numpy_backend
from optfactory.cli import app
from optfactory.recipe.schedules import Schedule
from optfactory.rules import REQUIRED, Choice, Count, Number, Rule, Slot, Switch, learning_rate
from optfactory.testing.conformance import (
    ConformanceError,
    backend_checks,
    rule_checks,
    schedule_checks,
)
from optfactory.testing.twins.numpy import NumPyTwin

os.environ.setdefault("KERAS_BACKEND", "jax")


def built_in(kind):
    return sorted(distribution("optfactory").entry_points.select(group=f"optfactory.{kind}").names)


RULES = built_in("optimizers")
CHECKS = [check for name in RULES for check in rule_checks(name, backends=())]
CHECKS += [c for name in ("cosine", "one_cycle") for c in schedule_checks(name, ["numpy"])]
for backend in built_in("backends"):
    # Keras shares JAX's engine and is slow to drive, so it gets one rule of each sort.
    CHECKS += backend_checks(backend, ["adam", "muon"] if backend == "keras" else RULES)


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_built_ins_conform(check):
    check()


@pytest.fixture(autouse=True)
def forget_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_loaded", dict(registry._loaded))


def failures(checks):
    found = {}
    for check in checks:
        try:
            check()
        except ConformanceError as error:
            found[check.name] = str(error)
    return found


def plant_rule(update, options=(), **declared):
    options = {"lr": learning_rate(0.1), "careful": Switch(False), **dict(options)}
    of.register("planted", Rule(update=update, options=options, **declared))


def rule_failures(update, **declared):
    plant_rule(update, **declared)
    return failures(rule_checks("planted", ["numpy"]))


def backend_failures(build, **declared):
    of.register("planted", replace(numpy_backend.backend, build=build, **declared))
    of.register("planted", type("PlantedTwin", (NumPyTwin,), {"backend": "planted"}))
    return failures(backend_checks("planted", ["sgd"]))


def test_a_sound_rule_passes():
    assert not rule_failures(lambda xp, grad, param, state, h: (-h.lr * grad, {}))


def test_catches_a_branch_on_a_value():
    def update(xp, grad, param, state, h):
        return -h.lr * (grad if h.t > 2 else grad / 2), {}

    assert "xp.where" in rule_failures(update)["planted traces, with each switch and convention"]


def test_catches_a_branch_that_hides_behind_a_switch():
    def update(xp, grad, param, state, h):
        return -(min(h.lr, 1.0) if h.careful else h.lr) * grad, {}

    (message,) = rule_failures(update).values()
    assert "careful=True" in message and "xp.where" in message


def test_catches_state_kept_outside_the_slots():
    calls = []

    def update(xp, grad, param, state, h):
        calls.append(None)
        return -h.lr * grad / len(calls), {}

    assert "not saved" in rule_failures(update)["planted agrees with float64 and resumes on numpy"]


def test_catches_a_missing_epsilon():
    def update(xp, grad, param, state, h):
        total = state.total + grad**2
        return -h.lr * grad / xp.sqrt(total), {"total": total}

    found = rule_failures(update, state={"total": Slot()})
    assert list(found) == ["planted stays finite on a zero gradient"]


def test_catches_a_difference_of_slots_that_compact_state_cannot_hold():
    def update(xp, grad, param, state, h):
        mean, square = 0.99 * state.mean + 0.01 * grad, 0.99 * state.square + 0.01 * grad**2
        spread = xp.sqrt(xp.maximum(square - mean**2 if h.careful else square, 0.0))
        return -h.lr * grad / (spread + 1e-8), {"mean": mean, "square": square}

    found = rule_failures(update, state={"mean": Slot(), "square": Slot()})
    message = found["planted trains alike with bfloat16 and int8 state"]
    assert "careful=True" in message and "steady gradients" in message


def _changes_the_gradient(xp, grad, param, state, h):
    grad += 0.1 * param
    return -h.lr * grad, {}


def _divides_by_zero(xp, grad, param, state, h):
    return -h.lr * grad * xp.where(h.t > 1, 1 / (h.t - 1), 1.0), {}


def _negates_behind_a_switch(xp, grad, param, state, h):
    return -h.lr * (xp.where(~(grad > 0), grad, 2 * grad) if h.careful else grad), {}


def _branches_behind_an_optional_number(xp, grad, param, state, h):
    return -h.lr * (grad if h.cap is None else grad / max(h.t, h.cap)), {}


def _descend(xp, grad, param, state, h):
    return -h.lr * grad, {}


@pytest.mark.parametrize(
    ("update", "declared", "message"),
    [
        (_changes_the_gradient, {}, f"no array in place. At {__file__}, line"),
        (_divides_by_zero, {}, "Both sides of xp.where"),
        (_negates_behind_a_switch, {}, "careful=True"),
        (_branches_behind_an_optional_number, {"options": {"cap": Number(None)}}, "cap=0.5"),
        (lambda xp, g, p, s, h: -h.lr * g, {}, "Return (increment, {slot: value})"),
        (lambda xp, g, p, s, h: (-g, {"m": g}), {"state": {"m": Slot(scalar=True)}}, "an array"),
        (_descend, {"options": {"shift": Number(-1.0)}}, "shift: Expected a number >= 0"),
        (_descend, {"options": {"shift": Number(1.0, aliases="bias")}}, "not one name"),
        (_descend, {"options": {"norm": Choice("L2", choices=("L2",))}}, "Declare 'L2' as 'l2'"),
    ],
)
def test_says_what_is_wrong_with_a_rule(update, declared, message):
    plant_rule(update, **declared)
    assert message in " ".join(failures(rule_checks("planted", ())[:2]).values())


@pytest.mark.parametrize("name", ["params", "engine", "fused", "name"])
def test_an_option_that_would_never_reach_the_rule_is_refused(name):
    with pytest.raises(of.OptFactoryError, match=name):
        plant_rule(_descend, {name: Number(1.0)})


def test_a_rule_with_required_options_is_checked_once_they_are_given():
    options = {"lr": learning_rate(REQUIRED), "horizon": Count(REQUIRED, "Updates in all.")}
    plant_rule(lambda xp, grad, param, state, h: (-h.lr / h.horizon * grad, {}), options)
    command = ["check", "planted", "--backend", "numpy", "learning_rate=0.5"]
    assert "Missing 'horizon'" in CliRunner().invoke(app, command).stderr
    assert "6 passed, 0 failed" in CliRunner().invoke(app, [*command, "horizon=3"]).stdout
    assert not [check for check in backend_checks("numpy") if "planted" in check.name]


def test_catches_a_schedule_that_branches_or_goes_negative():
    def value(xp, t, base, o):
        return base if t < 3 else base * (1 - t / 50)

    of.register("planted", Schedule(value=value, options={}))
    result = CliRunner().invoke(app, ["check", "planted", "--backend", "numpy"])
    assert "FAILED  planted traces" in result.stdout and "update 51 is -" in result.stdout


def test_the_command_finds_a_module_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("from optfactory.rules.sgd import sgd")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    assert CliRunner().invoke(app, ["check", "beside:sgd", "--backend", "numpy"]).exit_code == 0


def test_catches_a_wrong_sign():
    found = rule_failures(lambda xp, grad, param, state, h: (h.lr * grad, {}))
    assert list(found) == ["planted descends a quadratic"]


def test_catches_a_backend_that_drops_weight_decay():
    def build(recipe, target, engine):
        optimizer = recipe.optimizer.with_options({"weight_decay": 0.0})
        return numpy_backend.backend.build(replace(recipe, optimizer=optimizer), target, engine)

    found = backend_failures(build)
    assert "away from the float64" in found["sgd agrees with float64 and resumes on planted"]


def test_catches_a_backend_that_ignores_clipping_or_claims_to_lack_what_it_accepts():
    def build(recipe, target, engine):
        return numpy_backend.backend.build(replace(recipe, clip=None), target, engine)

    found = backend_failures(build, lacks={"flush": "Not yet."})
    assert {"planted supports clip: norm", "planted supports clip: value"} <= found.keys()
    assert "does not refuse" in found["planted supports flush"]
    assert "planted supports groups" not in found


def test_catches_a_backend_that_does_not_save_its_state():
    def build(recipe, target, engine):
        opt = numpy_backend.backend.build(recipe, target, engine)
        opt.optfactory_run.restore = lambda snapshot, state: None
        return opt

    assert "not saved" in backend_failures(build)["sgd agrees with float64 and resumes on planted"]


def test_the_command_says_what_failed():
    plant_rule(lambda xp, grad, param, state, h: (h.lr * grad, {}))
    result = CliRunner().invoke(app, ["check", "planted", "--backend", "numpy"])
    assert result.exit_code == 1 and "FAILED  planted descends a quadratic" in result.stdout
    result = CliRunner().invoke(app, ["check", "NumPy", "--optimizer", "sgd", "--json"])
    assert result.exit_code == 0 and all(row["passed"] for row in json.loads(result.stdout))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("adamm", "Did you mean 'adam'"),
        ("torch.SGD", "no rule to check"),
        ("adam --backend jaxx", "Did you mean 'jax'"),
        ("numpy --optimizer sdg", "Unknown optimizer 'sdg'"),
        ("numpy --backend jax", "--optimizer"),
    ],
)
def test_the_command_refuses_bad_input(arguments, message):
    result = CliRunner().invoke(app, ["check", *arguments.split()])
    assert result.exit_code == 2 and message in result.stderr
