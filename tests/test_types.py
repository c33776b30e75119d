"""A user's script under mypy: `build`'s types, and planted mistakes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import optfactory

SCRIPT = """
from typing import Any, assert_type

import numpy as np

import keras  # import-untyped
import optfactory as of
from optfactory.backends.numpy import Optimizer as NumPyOptimizer

arrays = {"w": np.zeros(3)}
anything: Any = arrays
name: str = "mlx"
assert_type(of.build("adam", arrays, lr=0.1), NumPyOptimizer)
assert_type(of.build({"optimizer": "adam"}, anything, backend="numpy"), NumPyOptimizer)
assert_type(of.build(of.load_recipe("recipe.yaml"), arrays, backend=name), Any)
assert_type(of.build("adam", anything), Any)
assert_type(of.build("adam", backend=name), Any)
of.build("adam")  # call-overload
assert_type(of.build("adam", object()), Any)
class Untyped(keras.Model): ...  # misc
assert_type(of.build("adam", Untyped()), Any)
of.biuld("adam", arrays)  # attr-defined
from optfactory import load_recipie  # attr-defined
of.build(3, arrays)  # call-overload
of.build("adam", arrays).step()  # call-arg
of.load_recipe("recipe.yaml", total_step=9)  # call-arg
rate: str = of.current_lr(anything)  # assignment
"""
FRAMEWORKS = """
import jax.numpy as jnp
import torch

from optfactory import optim
from optfactory.backends.chainer import Optimizer as ChainerOptimizer
from optfactory.backends.jax.transformation import Transformation
from optfactory.backends.keras import RecipeOptimizer
from optfactory.backends.pytorch import Optimizer
from optfactory.optim.lr_scheduler import StepLR

model = torch.nn.Linear(3, 1)
assert_type(of.build("adam", model), Optimizer)
assert_type(of.build("adam", torch.nn.Sequential(model)), Optimizer)
assert_type(of.build("adam", model.parameters()), Optimizer)
assert_type(of.build("adam", model.named_parameters()), Optimizer)
assert_type(of.build("adam", dict(model.named_parameters())), Optimizer)
assert_type(of.build("adam", [{"params": [model.weight], "lr": 0.1}]), Optimizer)
assert_type(of.build("adam", anything, backend="torch"), Optimizer)
assert_type(of.build("adam", {"dense": {"w": jnp.zeros(3)}}), Transformation)
assert_type(of.build("adam", [(jnp.zeros(3), jnp.zeros(3))]), Transformation)
assert_type(of.build("adam", jnp.zeros(3)), Transformation)
assert_type(of.build("adam", arrays, backend="jax"), Transformation)
assert_type(of.build("adam", backend="jax"), Transformation)
assert_type(of.build("adam", anything, backend="keras"), RecipeOptimizer)
assert_type(of.build("adam", anything, backend="chainer"), ChainerOptimizer)
adamw: torch.optim.AdamW = optim.AdamW(model.parameters(), 1e-3, (0.9, 0.99), fused=True)
made: optim.Optimizer = of.optimizer_class("lion")(model.parameters(), lr=0.1)
assert_type(of.optim.lr_scheduler.StepLR(of.build("adam", model), 3), StepLR)
optim.swa_utils.SWALR(optim.LBFGS(model.parameters()), 0.1)
of.build("adam", model).stpe()  # attr-defined
optim.AdamV(model.parameters())  # attr-defined
optim.AdamW(model.parameters(), lr="fast")  # arg-type
optim.Lion(model.parameters(), weight_decy=0.1)  # call-arg
optim.SGD(model.parameters)  # arg-type
optim.lr_scheduler.StepRL(adamw, 3)  # attr-defined
"""
ABSENT = "torch.*,jax.*,jaxlib.*,optax.*,flax.*,keras.*,chainer.*,numba.*,triton.*,mlx.*"


@pytest.mark.parametrize(
    ("script", "skipped"),
    [(SCRIPT, ABSENT), (SCRIPT + FRAMEWORKS, "keras.*,flax.*,chainer.*,numba.*,triton.*")],
    ids=["numpy alone", "frameworks"],
)
def test_mypy_finds_the_planted_mistakes_and_no_other(script, skipped, tmp_path):
    # As in an installed package, mypy reads optfactory's types and reports none of its lines.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nmypy_path = {Path(optfactory.__file__).parents[1]}\n"
        f"follow_imports = silent\n"
        f"[mypy-{skipped}]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    (tmp_path / "train.py").write_text(script)
    command = [sys.executable, "-m", "mypy", "train.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = re.findall(r"^(.+):(\d+): error: .*\[([\w-]+)\]$", output, re.MULTILINE)
    lines = enumerate(script.splitlines(), 1)
    planted = [("train.py", str(n), line.partition("# ")[2]) for n, line in lines if "# " in line]
    assert found == planted, output
