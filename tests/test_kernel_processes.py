"""The kernel cache and thread pool, seen from new processes."""

import os
import subprocess
import sys

import pytest

from optfactory.engines.in_place import cache
from optfactory.engines.in_place.cpu.primitives import IS_X86

STEP = """
import numpy as np, optfactory as of
params, grads = {"w": np.zeros(2**20, "f4")}, {"w": np.ones(2**20, "f4")}
opt = of.build(NAME, params)
opt.step(grads)
print(params["w"].min(), params["w"].max(), of.engine_report(opt)["w"][0])
"""


def start(code, folder, name="sgd", **env):
    return subprocess.Popen(
        [sys.executable, "-B", "-c", code.replace("NAME", repr(name))],
        env=os.environ | {"OPTFACTORY_CACHE_DIR": str(folder)} | env,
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


def test_a_damaged_entry_reads_as_absent(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTFACTORY_CACHE_DIR", str(tmp_path))
    cache.write("one", b"machine code")
    (path,) = (tmp_path / "kernels").iterdir()
    cache.write("two", b"another processor's")
    (other,) = set(path.parent.iterdir()) - {path}
    whole = path.read_bytes()
    assert cache.read("one") == b"machine code"
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    cut = [whole[:i] for i in range(len(whole))]
    for damaged in [*flipped, *cut, bytes(len(whole)), other.read_bytes()]:
        path.write_bytes(damaged)
        assert cache.read("one") is None
    path.write_bytes(whole)
    path.parent.chmod(0o777)
    assert cache.read("one") is None


def test_a_damaged_cache_is_mended_and_a_sound_one_compiles_nothing(tmp_path):
    assert finish(start(STEP, tmp_path))[0] == "-1.0 -1.0 cpu"
    for path in (tmp_path / "kernels").iterdir():
        content = bytearray(path.read_bytes())
        content[200:2000] = bytes(1800)
        path.write_bytes(content)
    assert finish(start(STEP, tmp_path))[0] == "-1.0 -1.0 cpu"
    code = "from optfactory.engines.in_place.cpu import compiling; compiling._compile = None" + STEP
    assert finish(start(code, tmp_path))[0] == "-1.0 -1.0 cpu"


def test_a_full_disk_no_threads_and_strict_settings_cost_only_time(tmp_path):
    code = f"""
import os, resource, shutil, threading, numpy
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
threading.stack_size(2**60)  # So that no thread can start.
numpy.seterr(all="raise")
{STEP}
assert not list(os.scandir({str(tmp_path / "kernels")!r}))
shutil.rmtree({str(tmp_path)!r})
of.build({{"optimizer": "sgd", "clip": 1}}, params).step({{"w": np.full(2**20, 1e-60)}})
"""
    process = start(code, tmp_path, PYTHONWARNINGS="error", OMP_NUM_THREADS="4,2")
    output, errors = finish(process)
    assert output == "-1.0 -1.0 cpu"
    assert errors.count("compiled again in every process") == 1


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


BREAK_COMPILER = "from numba.core.registry import CPUDispatcher; CPUDispatcher.compile = None"


@pytest.mark.parametrize(
    ("before", "env", "reason"),
    [
        ("import sys; sys.modules['numba'] = None", {}, "Numba cannot be imported"),
        (BREAK_COMPILER, {}, "Numba cannot compile"),
        ("", {"NUMBA_DISABLE_JIT": "1"}, "NUMBA_DISABLE_JIT"),
        *([("", {"NUMBA_CPU_NAME": "generic"}, "the processor")] if IS_X86 else []),
    ],
)
def test_without_a_kernel_auto_says_why_once_and_fused_raises(tmp_path, before, env, reason):
    fused = (
        "of.build('adam', params).step(grads)\n"
        "try: of.build('adam', params, engine='fused')\n"
        "except of.OptFactoryError as error: print(error)"
    )
    output, errors = finish(start(before + STEP.replace("f4", "f2") + fused, tmp_path, **env))
    assert output.startswith(f"-1.0 -1.0 array\nengine='fused' cannot run, because {reason}")
    assert errors.count("runs unfused") == 1


def test_the_norm_is_taken_unfused_if_only_its_kernel_fails(tmp_path):
    clipped = (
        "of.build({'optimizer': 'sgd', 'clip': 512}, params).step(grads); print(params['w'][0])"
    )
    output, errors = finish(start(f"{STEP}{BREAK_COMPILER}\n{clipped}", tmp_path))
    assert output == "-1.0 -1.0 cpu\n-1.5"
    assert errors.count("runs unfused") == 1
