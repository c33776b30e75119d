"""The kernel cache and thread pool, seen from new processes."""

import os
import subprocess
import sys

import pytest

STEP = """
import numpy as np, optfactory as of
params, grads = {"w": np.zeros(2**20, "f4")}, {"w": np.ones(2**20, "f4")}
opt = of.build(NAME, params)
opt.step(grads)
print(params["w"].min(), params["w"].max(), of.engine_report(opt)["w"][0])
"""


def start(code, cache, name="sgd", **env):
    return subprocess.Popen(
        [sys.executable, "-B", "-c", code.replace("NAME", repr(name))],
        env=os.environ | {"OPTFACTORY_CACHE_DIR": str(cache)} | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    output, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    return output.strip(), errors


def test_a_cold_cache_two_compilers_at_once_and_an_edited_rule(tmp_path):
    rule = (
        "from optfactory.rules import *\n"
        "rule = Rule(update=lambda xp, g, p, s, h: (-FACTOR * h.lr * g, {}),"
        " options={'lr': learning_rate(1.0)})"
    )

    def step():
        return start(STEP, tmp_path, "mine:rule", PYTHONPATH=str(tmp_path))

    (tmp_path / "mine.py").write_text(rule.replace("FACTOR", "2"))
    assert [finish(process)[0] for process in [step(), step()]] == ["-2.0 -2.0 cpu"] * 2
    assert (tmp_path / "kernels").stat().st_mode & 0o077 == 0
    (tmp_path / "mine.py").write_text(rule.replace("FACTOR", "3"))
    assert finish(step())[0] == "-3.0 -3.0 cpu"
    for path in (tmp_path / "kernels").rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:50])
    assert finish(step())[0] == "-3.0 -3.0 cpu"


def test_an_unusable_cache_costs_only_time_and_a_forked_child_steps(tmp_path):
    (tmp_path / "file").touch()
    fork = (
        "import os\n"
        "if os.fork() == 0:\n"
        "    opt.step(grads); os._exit(int(params['w'].max() != -2))\n"
        "assert os.wait()[1] == 0"
    )
    output, errors = finish(start(STEP + fork, tmp_path / "file" / "cache"))
    assert output == "-1.0 -1.0 cpu"
    assert errors.count("compiled again in every process") == 1


@pytest.mark.parametrize("parent", ["step()", "pass"])
def test_a_forked_child_does_not_wait_for_pytorchs_threads(parent):
    code = f"""
import os, signal, torch
torch.set_num_threads(2)
params = [torch.zeros(2**14, requires_grad=True) for _ in range(64)]
torch.ones(2**20).exp_()  # Starts the threads.

def step():
    import optfactory as of
    for param in params:
        param.grad = torch.ones(2**14)
    of.build("sgd", params).step()

{parent}
before = params[0][0].item()
if os.fork() == 0:
    signal.alarm(100)
    step()
    os._exit(int(any((param != before - 1).any() for param in params)))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_numba_auto_says_why_once_and_fused_raises(tmp_path):
    fused = (
        "of.build('adam', params).step(grads)\n"
        "try: of.build('adam', params, engine='fused')\n"
        "except of.OptFactoryError as error: print(error)"
    )
    output, errors = finish(
        start("import sys; sys.modules['numba'] = None" + STEP + fused, tmp_path)
    )
    assert output.startswith("-1.0 -1.0 array\nengine='fused' cannot run, because Numba")
    assert errors.count("runs unfused") == 1
