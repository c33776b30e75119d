"""The CUDA engine without a GPU: its kernels interpreted and compiled, and when it is chosen."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton_interpreter import ELEMENTWISE, odd

import optfactory
from optfactory.backends.pytorch.tensors import TorchTensors
from optfactory.core.bound_rule import bind_rule
from optfactory.engines.in_place import planning
from optfactory.engines.in_place.cuda.part import OPTIONS, norm_kernel, pass_kernel
from optfactory.errors import EngineError
from optfactory.options import Number
from optfactory.rules import Rule


def bound(name, state_dtype="float32"):
    recipe = optfactory.load_recipe({"optimizer": name, "state_dtype": state_dtype})
    return bind_rule(recipe, recipe.optimizer)


def test_in_the_interpreter():
    # Triton reads the variable once, when it is imported.
    checks = Path(__file__).with_name("triton_interpreter.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def ptx(kernel, floats):
    """Compile down to machine code for an A100."""
    signature = {"rows": "*i64", "chunks": "*i64", "grads": "*i64", "floats": f"*{floats}"}
    source = ASTSource(kernel.function, signature | {"partials": "*fp64"})
    compiled = triton.compile(source, GPUTarget("cuda", 80, 32), OPTIONS)
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_rule_compiles_with_wide_loads_and_exact_arithmetic(name):
    code = ptx(pass_kernel(bound(name), "float32", "float32"), "fp32")
    assert "ld.global.v4" in code and "st.global.v4" in code
    assert not re.search(r"sqrt\.approx|div\.full|div\.approx", code)


@pytest.mark.parametrize(("dtype", "floats"), [("bfloat16", "fp32"), ("float64", "fp64")])
def test_other_dtypes_compile(dtype, floats):
    assert "st.global" in ptx(pass_kernel(bound("adamw"), dtype, dtype), floats)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_compact_state_compiles(state_dtype):
    kernel = pass_kernel(bound("adamw", state_dtype), "bfloat16", "bfloat16")
    assert "st.global.v4" in ptx(kernel, "fp32")


@pytest.mark.parametrize("p", [2.0, 3.0, float("inf")])
def test_norms_compile(p):
    assert "ld.global.v4" in ptx(norm_kernel(p, "float32"), "fp64")


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_every_pass_of_a_rule_with_sums_compiles(state_dtype):
    recipe = {"optimizer": "prodigy", "wrap": ["cautious", "ema"], "state_dtype": state_dtype}
    prodigy = bind_rule(recipe := optfactory.load_recipe(recipe), recipe.optimizer)
    for level in (0, 1, None):
        assert "ld.global.v4" in ptx(pass_kernel(prodigy, "float32", "float32", level), "fp32")


def test_plugin_functions_compile():
    def update(xp, grad, param, state, h):
        return xp.tanh(grad) * xp.expm1(param) * abs(grad) ** h.lr * 2**param, {}

    for rule in (odd, Rule(update=update, options={"lr": Number(0.1)})):
        optfactory.register("planted", rule)
        plugin = bound("planted")
        assert "st.global" in ptx(pass_kernel(plugin, "float32", "float32"), "fp32")


class OnGpu(TorchTensors):
    def device(self, array):
        return "cuda:1"


@pytest.fixture
def choose():
    planning._fused_kind.cache_clear()
    yield lambda engine: planning.choose_engine(OnGpu(), bound("adam"), torch.ones(3), engine)
    planning._fused_kind.cache_clear()


def test_only_fused_chooses_the_kernels(choose):
    kind, reason = choose("auto")
    assert kind.engine == "array" and "real GPU" in reason
    assert choose("fused")[0].engine == "cuda"


def test_fused_without_a_c_compiler(choose, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EngineError, match="C compiler"):
        choose("fused")
    assert choose("auto")[0].engine == "array"


def test_fused_without_triton(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in ("optfactory.engines.in_place.cuda", "optfactory.engines.in_place.cuda.part"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(EngineError, match=r"Triton cannot be imported.*optfactory\[triton\]"):
        choose("fused")
