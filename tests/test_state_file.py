"""The state file: its format, what it refuses, and how it survives a crash."""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from state_models import RECIPE, NumPy, draw

import optfactory as of
from optfactory.errors import StateError

VERSION_1 = Path(__file__).parent / "data" / "state-v1.safetensors"


@pytest.fixture
def path(tmp_path):
    NumPy(RECIPE, draw(0)).train(range(3)).save(tmp_path / "state.safetensors")
    return tmp_path / "state.safetensors"


def rewrite(path, change):
    """`change(arrays, recipe, parameters, metadata)` edits the file's parts in place."""
    with safe_open(path, "numpy") as opened:
        metadata = opened.metadata()
    arrays, parts = load_file(path), {k: json.loads(metadata[k]) for k in ("recipe", "parameters")}
    change(arrays, parts["recipe"], parts["parameters"], metadata)
    save_file(arrays, path, metadata | {key: json.dumps(part) for key, part in parts.items()})


def assert_refused(path, message, recipe=RECIPE, weights=None, **arguments):
    """The error names the file and the cause, and the run goes on as if nothing had been tried."""
    weights = draw(0) if weights is None else weights
    model, untouched = NumPy(recipe, weights), NumPy(recipe, weights)
    for each in (model, untouched):
        each.step(weights)
    with pytest.raises(of.OptFactoryError, match=message) as caught:
        model.load(path, **arguments)
    assert str(path) in str(caught.value)
    for each in (model, untouched):
        each.step(weights)
    np.testing.assert_equal(model.weights(), untouched.weights())
    np.testing.assert_equal(model.opt.state, untouched.opt.state)


def test_version_1_stays_readable():
    """Never write this file again. It is one update and one micro-batch into this run."""
    recipe = {
        "optimizer": {"name": "adam", "lr": 0.1},
        "schedule": {"name": "linear", "total_steps": 4},
        "groups": [{"max_ndim": 1, "lr_scale": 0.5}],
        "clip": {"norm": 100},
        "accumulate": 2,
    }
    params = {"weight": np.zeros((1, 2), "float32"), "bias": np.zeros(1, "float32")}
    opt = of.build(recipe, params, backend="numpy")
    of.load_state(opt, VERSION_1)
    # The gradients so far were 1 and 3, then 6: the windows' means are 2 and now 4.
    opt.step({name: np.full_like(array, 2) for name, array in params.items()})
    mean = (0.9 * 0.1 * 2 + 0.1 * 4) / (1 - 0.9**2)
    square = (0.999 * 0.001 * 4 + 0.001 * 16) / (1 - 0.999**2)
    np.testing.assert_allclose(params["weight"], -0.075 * mean / square**0.5, rtol=1e-6)
    np.testing.assert_allclose(params["bias"], -0.0375 * mean / square**0.5, rtol=1e-6)


def test_keys_that_a_later_release_adds_stand_for_their_defaults(path):
    def forget(arrays, recipe, parameters, metadata):
        del recipe["max_skips"], recipe["optimizer"]["momentum_decay"], recipe["clip"]["eps"]
        for entry in parameters:
            del entry["options"]["momentum_decay"]

    rewrite(path, forget)
    assert NumPy(RECIPE, draw(0)).load(path).opt.state["a.bias"]["step"] == 1
    assert_refused(path, "max_skips is 100 in the file and 5 here", RECIPE | {"max_skips": 5})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "adam"}, "optimizer.name is 'nadam' in the file and 'adam' here"),
        ({"optimizer": RECIPE["optimizer"] | {"lr": 1}}, "optimizer.lr is 0.05 in the file"),
        ({"clip": None}, "clip is .* in the file and unset here"),
        ({"schedules": {"beta1": "constant"}}, "schedules is unset in the file"),
        ({"accumulate": 3}, "accumulate is 2 in the file and 3 here"),
        ({"groups": [{"max_ndim": 1, "lr_scale": 0.3}]}, r"groups\[0\].weight_decay is 0"),
    ],
)
def test_another_recipe_is_reported(path, changes, message):
    assert_refused(path, message, RECIPE | changes)


def test_a_shorter_window_cannot_take_an_open_one(path):
    assert_refused(path, "longer accumulation", RECIPE | {"accumulate": 1}, new_recipe=True)


def test_another_model_is_reported(path):
    weights = draw(0)
    bias = weights.pop("b.bias")
    assert_refused(path, "This optimizer has no 'b.bias'", weights=weights)
    assert_refused(path, "no state for 'c'", weights=draw(0) | {"c": bias})
    assert_refused(path, "pass rename=", weights=weights | {"c": bias})
    turned = draw(0) | {"a.weight": weights["a.weight"].T}
    assert_refused(path, r"'a.weight' has shape \(3, 4\)", weights=turned)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"a.wieght": "a.weight"}, "Did you mean 'a.weight'"),
        ({"a.bias": "b.bias"}, "both stand for 'b.bias'"),
        (lambda name: None, "must be text"),
        ("a.bias", "a mapping or a function"),
    ],
)
def test_a_wrong_renaming_is_reported(path, rename, message):
    assert_refused(path, message, rename=rename)


MOMENT = "parameters/b.bias/exp_avg"
DAMAGE = {
    f"lacks '{MOMENT}'": lambda a, r, p, m: a.pop(MOMENT),
    "'b.bias' lacks 'exp_avg'": lambda a, r, p, m: p[3]["slots"].remove("exp_avg"),
    "half of an accumulation": lambda a, r, p, m: p[3]["slots"].remove("grad_sum"),
    "'exp_avg' of 'b.bias' has shape": lambda a, r, p, m: a.update({MOMENT: np.zeros(5)}),
    "not floating-point": lambda a, r, p, m: a.update({MOMENT: np.zeros(4, int)}),
    "'updates' is -1": lambda a, r, p, m: a.update({"progress/updates": np.array(-1.0)}),
    "lacks 'skips'": lambda a, r, p, m: a.pop("progress/skips"),
    "b.bias.beta1": lambda a, r, p, m: p[3]["options"].update(beta1=7),
    "damaged": lambda a, r, p, m: p.append(3),
    "twice": lambda a, r, p, m: p.append(p[0]),
    "version '2'.*Upgrade": lambda a, r, p, m: m.update(version="2"),
    "Does it hold weights": lambda a, r, p, m: m.update(format="pt"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused(path, message):
    rewrite(path, DAMAGE[message])
    assert_refused(path, message)


@pytest.mark.parametrize("length", [0, 4, 100, -1])
def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(path.read_bytes()[:length])
    assert_refused(path, "cut short")


def test_a_frameworks_checkpoint_is_told_apart(tmp_path):
    np.savez(tmp_path / "snapshot.npz", t=1)
    assert_refused(tmp_path / "snapshot.npz", "load_npz")


def test_a_missing_file_is_reported(tmp_path):
    assert_refused(tmp_path / "absent", "No such file")
    assert_refused(tmp_path, "directory")


def test_a_recipe_in_a_file_is_never_imported(path, tmp_path, monkeypatch):
    (tmp_path / "named_in_state.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    other = {"name": "named_in_state:rule"}
    rewrite(path, lambda a, recipe, p, m: recipe["groups"][0].update(optimizer=other))
    assert_refused(path, "named_in_state")
    rewrite(path, lambda a, recipe, p, m: recipe.update(optimizer=other))
    assert_refused(path, "named_in_state")
    assert "named_in_state" not in sys.modules


def test_saving_keeps_links_and_permissions_and_leaves_nothing_else(path, tmp_path):
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path)
    NumPy("sgd", draw(0)).save(link)
    NumPy("sgd", draw(0)).load(path)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(StateError, match="not a regular file"):
        NumPy("sgd", draw(0)).save(tmp_path)
    with pytest.raises(StateError, match="cannot be written"):
        NumPy("sgd", draw(0)).save(plain / "state")
    assert set(tmp_path.iterdir()) == {path, link, plain}


SAVES_FOREVER = """
import sys, numpy, optfactory as of
opt = of.build("adam", {"w": numpy.zeros(4_000_000, "float32")}, backend="numpy", engine="array")
while True:
    for slot in opt.state["w"].values():
        slot += 1
    of.save_state(opt, sys.argv[1])
"""


def test_a_process_killed_while_saving_leaves_the_previous_file_whole(tmp_path):
    path = tmp_path / "state.safetensors"

    def half_written():
        sizes = [file.stat().st_size for file in tmp_path.iterdir() if file != path]
        return path.exists() and any(sizes)

    child = subprocess.Popen([sys.executable, "-c", SAVES_FOREVER, path])
    try:
        while True:  # Look only while it stands still, so that it dies where it was seen.
            time.sleep(0.005)
            child.send_signal(signal.SIGSTOP)
            assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
            if half_written():
                break
            child.send_signal(signal.SIGCONT)
    finally:
        child.kill()
    assert child.wait() == -signal.SIGKILL and half_written()
    opt = of.build("adam", {"w": np.zeros(4_000_000, "float32")}, backend="numpy", engine="array")
    of.load_state(opt, path)
    state = opt.state["w"]
    assert state["step"] >= 1
    assert (state["exp_avg"] == state["step"]).all() and (
        state["exp_avg_sq"] == state["step"]
    ).all()


def test_a_file_reaches_the_disk_before_it_replaces_one_and_soon_otherwise(tmp_path, monkeypatch):
    path, events, model = tmp_path / "state", [], NumPy("adam", draw(0))
    fsync, replace = os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), events.append(os.fstat(fd).st_ino)))
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), events.append("renamed")))
    for replaces in (False, True):
        events.clear()
        model.save(path)
        for thread in threading.enumerate():
            if thread.name == "optfactory-save":
                thread.join()
        order = [path.stat().st_ino, "renamed"][:: 1 if replaces else -1]
        assert events[:3] == [*order, tmp_path.stat().st_ino]


def test_a_full_disk_leaves_the_previous_file_whole(path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    model = NumPy("adam", {"w": np.zeros(100_000, "float32")})
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(StateError, match="cannot be written"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
