"""Twins in plain NumPy, so that recipes can be tried with no framework."""

from typing import Any

import numpy as np

from optfactory.testing.twins.architecture import Arrays
from optfactory.testing.twins.twin import Twin


class NumPyTwin(Twin):
    """A dict of arrays. Each layer is a convolution, and a dense one sees a single pixel."""

    backend = "numpy"
    models = ("linear", "mlp", "conv")

    def make_model(self) -> Any:
        return {name: np.zeros(s, self.dtype) for name, s in self.architecture.shapes().items()}

    def to_native(self, weights: Arrays) -> Arrays:
        return weights

    def read_native(self) -> Arrays:
        return dict(self.model)

    def write_native(self, weights: Arrays) -> None:
        for name, array in self.model.items():
            array[...] = weights[name]

    def run_native(self, inputs: Any) -> Arrays:
        return {"logits": self._head(self._activations(inputs)[-1])}

    def differentiate_native(self, inputs: Any, labels: Any) -> tuple[Any, Arrays]:
        activations = self._activations(inputs)
        logits, top = self._head(activations[-1]), activations[-1]
        log_p = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        chosen = np.eye(logits.shape[1], dtype=self.dtype)[labels]
        error = (np.exp(log_p) - chosen) / len(labels)
        grads = {"head.weight": error.T @ top.mean((2, 3)), "head.bias": error.sum(0)}
        error = (error @ self.model["head.weight"])[:, :, None, None] / top[0, 0].size
        for layer in reversed(range(len(activations) - 1)):
            error = error * (1 - activations[layer + 1] ** 2)
            kernel = self._kernel(layer)
            grad = np.einsum("nohw,nihwab->oiab", error, _windows(activations[layer], kernel))
            grads[f"body.{layer}.weight"] = grad.reshape(self.model[f"body.{layer}.weight"].shape)
            grads[f"body.{layer}.bias"] = error.sum((0, 2, 3))
            margins = [(0, 0), (0, 0), *((side - 1, side - 1) for side in kernel.shape[2:])]
            error = _convolve(np.pad(error, margins), kernel[:, :, ::-1, ::-1].swapaxes(0, 1))
        return -(log_p * chosen).sum(1).mean(), {name: grads[name] for name in self.model}

    def step_native(self, gradients: Arrays) -> None:
        self.optimizer.step(gradients)

    def _kernel(self, layer: int) -> Any:
        return _as_images(self.model[f"body.{layer}.weight"])

    def _activations(self, inputs: Any) -> list[Any]:
        activations = [_as_images(inputs)]
        for layer in range(len(self.architecture.widths) - 1):
            total = _convolve(activations[-1], self._kernel(layer))
            if self.architecture.bias:
                total += self.model[f"body.{layer}.bias"][:, None, None]
            activations.append(np.tanh(total))
        return activations

    def _head(self, images: Any) -> Any:
        return images.mean((2, 3)) @ self.model["head.weight"].T + self.model.get("head.bias", 0)


def _as_images(array: Any) -> Any:
    return array if array.ndim == 4 else array[:, :, None, None]


def _windows(images: Any, kernel: Any) -> Any:
    return np.lib.stride_tricks.sliding_window_view(images, (1, 1, *kernel.shape[2:]))[
        ..., 0, 0, :, :
    ]


def _convolve(images: Any, kernel: Any) -> Any:
    return np.einsum("nihwab,oiab->nohw", _windows(images, kernel), kernel)
