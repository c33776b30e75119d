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
from optfactory.core.bound_rule import bind_rule
from optfactory.engines.in_place.cuda.by_row import by_row
from optfactory.engines.in_place.cuda.part import norm_kernels, options, pass_kernels
from optfactory.errors import EngineError
from optfactory.options import Number
from optfactory.rules import Rule

TARGETS = "sm_80", "sm_90", "gfx942"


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


def test_the_gpu_tests_need_no_other_framework():
    """benchmarks/gpu.py runs them where only PyTorch, Triton and pytest are installed."""
    absent = "chainer jax keras mlx numba hypothesis ml_dtypes transformers".split()
    arguments = [
        "-q",
        "--co",
        "-p",
        "no:cacheprovider",
        str(Path(__file__).with_name("test_cuda.py")),
    ]
    program = f"import sys, pytest; sys.modules |= dict.fromkeys({absent}); "
    program += f"sys.exit(pytest.main({arguments}))"
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def built(kernel, floats, target="sm_80", warps=1):
    """Compile down to machine code, for pointers that are aligned as PyTorch's are."""
    types = {"floats": f"*{floats}", "when": "*i1", "largest": "constexpr"}
    types |= dict.fromkeys(("rows", "chunks", "grads", "bounds", "columns"), "*i64")
    types |= dict.fromkeys(("numbers", "sums", "scales", "partials"), "*fp64")
    signature = {name: types.get(name, "i32") for name in kernel.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, kind in enumerate(signature.values())
        if kind.startswith("*")
    }
    constants = {"largest": True} if "largest" in signature else {}
    gpu = ("cuda", int(target[3:]), 32) if target.startswith("sm_") else ("hip", target, 64)
    return triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget(*gpu), options(warps)
    )


def resources(compiled, folder):
    """The registers of one thread, and the bytes that have spilled from them."""
    if "amdgcn" in compiled.asm:
        names = "vgpr_count", "vgpr_spill_count", "private_segment_fixed_size"
        found = [re.search(rf"\.{name}:\s+(\d+)", compiled.asm["amdgcn"])[1] for name in names]
    else:
        (file := folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.check_output([tool, "-res-usage", file], text=True)
        found = [re.search(rf"{name}:(\d+)", usage)[1] for name in ("REG", "STACK", "LOCAL")]
    return int(found[0]), int(found[1]) + int(found[2])


def has_wide_loads(compiled):
    if "amdgcn" in compiled.asm:
        return "load_dwordx4" in compiled.asm["amdgcn"]
    return "ld.global.v4" in compiled.asm["ptx"]


def check_pass(this, floats, folder, target="sm_80"):
    """Return the kernel on the values, which has wide loads and no spills."""
    assert this.scalars is None or built(this.scalars, floats, target).kernel
    compiled = built(this.values, floats, target, this.warps)
    assert has_wide_loads(compiled) and resources(compiled, folder)[1] == 0
    return compiled


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_adamw_needs_few_registers(dtype, target, tmp_path):
    compiled = check_pass(pass_kernels(bound("adamw"), dtype, dtype), "fp32", tmp_path, target)
    assert resources(compiled, tmp_path)[0] <= 64


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_rule_compiles_with_exact_arithmetic(name, dtype, target, tmp_path):
    compiled = check_pass(pass_kernels(bound(name), dtype, dtype), "fp32", tmp_path, target)
    assert not re.search(r"sqrt\.approx|div\.full|div\.approx", compiled.asm.get("ptx", ""))


def test_float64_compiles():
    this = pass_kernels(bound("adamw"), "float64", "float64")
    assert (
        built(this.scalars, "fp64").kernel and built(this.values, "fp64", warps=this.warps).kernel
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_compact_state_compiles(state_dtype, dtype, target, tmp_path):
    this = pass_kernels(bound("adamw", state_dtype), dtype, dtype)
    check_pass(this, "fp32", tmp_path, target)


@pytest.mark.parametrize("target", TARGETS)
def test_norms_compile(target, tmp_path):
    for p in 2.0, 3.0, float("inf"):
        check_pass(norm_kernels(p, "float32"), "fp32", tmp_path, target)
    assert built(by_row, "fp32", target).kernel


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_every_pass_of_a_rule_with_sums_compiles(state_dtype, tmp_path):
    recipe = {"optimizer": "prodigy", "wrap": ["cautious", "ema"], "state_dtype": state_dtype}
    prodigy = bind_rule(recipe := optfactory.load_recipe(recipe), recipe.optimizer)
    for level in (0, 1, None):
        check_pass(pass_kernels(prodigy, "float32", "float32", level), "fp32", tmp_path)


def test_plugin_functions_compile(tmp_path):
    def update(xp, grad, param, state, h):
        return xp.tanh(grad) * xp.expm1(param) * abs(grad) ** h.lr * 2**param, {}

    for rule in (odd, Rule(update=update, options={"lr": Number(0.1)})):
        optfactory.register("planted", rule)
        this = pass_kernels(bound("planted"), "float32", "float32")
        assert built(this.scalars, "fp32").kernel and built(this.values, "fp32").kernel


@pytest.fixture
def build(monkeypatch):
    """Build as on a GPU. The variable is set too late for Triton, so no kernel could run."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    params = [torch.ones(3, requires_grad=True)]
    return lambda engine: optfactory.build("lion", params, engine=engine, capturable=True)


def test_without_a_c_compiler(build, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EngineError, match="C compiler"):
        build("fused")
    with pytest.warns(optfactory.OptFactoryWarning, match="C compiler"):
        ((engine, reason),) = optfactory.engine_report(build("auto")).values()
    assert engine == "array" and "C compiler" in reason


def test_without_triton(build, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in [name for name in sys.modules if ".in_place.cuda" in name]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(EngineError, match=r"Triton cannot be imported.*optfactory\[triton\]"):
        build("fused")
