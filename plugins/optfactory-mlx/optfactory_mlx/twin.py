"""Twins made of `mlx.nn` layers, for `optfactory compare` and the conformance suite."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_unflatten

from optfactory.testing import Architecture, Twin
from optfactory.testing.twins.architecture import KERNEL, Arrays
from optfactory_mlx.parameters import leaves


class _Model(nn.Module):  # type: ignore[misc]
    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.body = [
            nn.Conv2d(width, a.hidden, KERNEL, bias=a.bias)
            if a.model == "conv"
            else nn.Linear(width, a.hidden, a.bias)
            for width in a.widths[:-1]
        ]
        self.head = nn.Linear(a.widths[-1], a.outputs, a.bias)

    def __call__(self, x: mx.array) -> Any:
        x = x.transpose(0, 2, 3, 1) if x.ndim == 4 else x
        for layer in self.body:
            x = mx.tanh(layer(x))
        return self.head(x.mean((1, 2)) if x.ndim == 4 else x)


def _tree(arrays: Arrays) -> Any:
    return tree_unflatten([(name, mx.array(array)) for name, array in arrays.items()])


def _on_host(tree: Any) -> Arrays:
    return {name: np.array(leaf) for name, leaf in leaves(tree).items()}


class MlxTwin(Twin):
    """MLX has PyTorch's layout, but for convolutions: `[out, *kernel, in]`."""

    backend = "mlx"
    models = ("linear", "mlp", "conv")
    dtypes = ("float32",)

    def make_model(self) -> Any:
        return _Model(self.architecture)

    def to_native(self, weights: Arrays) -> Arrays:
        return {name: w.transpose(0, 2, 3, 1) if w.ndim == 4 else w for name, w in weights.items()}

    def read_native(self) -> Arrays:
        return _on_host(self.model)

    def write_native(self, weights: Arrays) -> None:
        self.model.update(_tree(weights))

    def run_native(self, inputs: Any) -> Arrays:
        return {"logits": np.array(self.model(mx.array(inputs)))}

    def differentiate_native(self, inputs: Any, labels: Any) -> tuple[Any, Arrays]:
        def loss() -> Any:
            logits = self.model(mx.array(inputs))
            return nn.losses.cross_entropy(logits, mx.array(labels), reduction="mean")

        value, gradients = nn.value_and_grad(self.model, loss)()
        return value.item(), _on_host(gradients)

    def step_native(self, gradients: Arrays) -> None:
        self.optimizer.update(self.model, _tree(gradients))
        mx.eval(self.model.parameters(), self.optimizer.state)
