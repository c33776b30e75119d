"""Imports point one way: backends, then engines, then recipe, then rules."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "optfactory"
FRAMEWORKS = {"torch", "chainer", "jax", "optax", "keras", "flax", "mlx"}
ABOVE_ENGINES = {f"optfactory.{name}" for name in ("backends", "factory", "cli", "testing")}
FORBIDDEN = {
    "rules": {"optfactory.recipe", "optfactory.engines", "numpy", *ABOVE_ENGINES, *FRAMEWORKS},
    "recipe": {"optfactory.engines", "numba", *ABOVE_ENGINES, *FRAMEWORKS},
    "engines": ABOVE_ENGINES | FRAMEWORKS,
    "backends": {"optfactory.cli"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", FORBIDDEN)
def test_a_layer_imports_nothing_above_it(layer):
    wrong = [
        (str(path.relative_to(PACKAGE)), name)
        for path in (PACKAGE / layer).rglob("*.py")
        for name in imported(path)
        if any(f"{name}.".startswith(f"{above}.") for above in FORBIDDEN[layer])
        # Triton takes its buffers and streams from PyTorch.
        and not (path.parent.name == "cuda" and name.partition(".")[0] == "torch")
    ]
    assert wrong == []
