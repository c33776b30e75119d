"""One small model on every backend, under its framework's names and layout.

As a script: `state_models.py BACKEND FOLDER` resumes every run that was saved in the folder.
"""

import os
import sys
from pathlib import Path

import numpy as np

import optfactory as of

os.environ.setdefault("KERAS_BACKEND", "jax")

SHAPES = {"a.weight": (4, 3), "a.bias": (4,), "b.weight": (4, 4), "b.bias": (4,)}
RECIPE = {
    "optimizer": {"name": "nadam", "lr": 0.05, "weight_decay": 0.1},
    "schedule": {"name": "cosine", "warmup_steps": 2, "total_steps": 6},
    "groups": [{"max_ndim": 1, "weight_decay": 0, "lr_scale": 0.3}],
    "clip": {"norm": 2.0},
    "accumulate": 2,
}
STEPS = 10


def draw(seed):
    """Weights or gradients, in PyTorch's names and layout."""
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype("float32") for name, shape in SHAPES.items()}


class Model:
    leaves = {"weight": "weight", "bias": "bias"}
    state = None

    def native(self, name):
        layer, leaf = name.split(".")
        return f"{layer}.{self.leaves[leaf]}"

    def train(self, steps):
        for step in steps:
            self.step(draw(100 + step))
        return self

    def save(self, path):
        of.save_state(self.opt, path, state=self.state)

    def load(self, path, **arguments):
        self.state = of.load_state(self.opt, path, state=self.state, **arguments)
        return self


class NumPy(Model):
    def __init__(self, recipe, weights):
        self.params = {name: array.copy() for name, array in weights.items()}
        self.opt = of.build(recipe, self.params, backend="numpy")
        self.step = self.opt.step

    def weights(self):
        return {name: array.copy() for name, array in self.params.items()}


class PyTorch(Model):
    def __init__(self, recipe, weights, target=lambda module: module):
        import torch

        layers = {"a": torch.nn.Linear(3, 4), "b": torch.nn.Linear(4, 4)}
        self.module = torch.nn.ModuleDict(layers)
        self.module.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
        self.opt = of.build(recipe, target(self.module))

    def step(self, grads):
        for name, param in self.module.named_parameters():
            param.grad = param.new_tensor(grads[name])
        self.opt.step()

    def weights(self):
        return {name: x.numpy().copy() for name, x in self.module.state_dict().items()}


class Chainer(Model):
    leaves = {"weight": "W", "bias": "b"}

    def __init__(self, recipe, weights):
        import optfactory.backends.chainer  # noqa: F401, I001
        import chainer

        self.link = chainer.Chain(a=chainer.links.Linear(3, 4), b=chainer.links.Linear(4, 4))
        found = {path[1:].replace("/", "."): param for path, param in self.link.namedparams()}
        self.params = {name: found[self.native(name)] for name in SHAPES}
        for name, param in self.params.items():
            param.array[...] = weights[name]
        self.opt = of.build(recipe, self.link)

    def step(self, grads):
        for name, param in self.params.items():
            param.grad = grads[name].copy()
        self.opt.update()

    def weights(self):
        return {name: param.array.copy() for name, param in self.params.items()}


class Jax(Model):
    leaves = {"weight": "kernel", "bias": "bias"}

    def __init__(self, recipe, weights):
        import jax

        self.params = self.tree(weights)
        self.opt = of.build(recipe, self.params, backend="jax")
        self.state, self.update = self.opt.init(self.params), jax.jit(self.opt.update)

    def tree(self, arrays):
        return {
            layer: {"kernel": arrays[f"{layer}.weight"].T, "bias": arrays[f"{layer}.bias"]}
            for layer in "ab"
        }

    def step(self, grads):
        import optax

        updates, self.state = self.update(self.tree(grads), self.state, self.params)
        self.params = optax.apply_updates(self.params, updates)

    def weights(self):
        return {name: np.array(self.params[name[0]][self.native(name)[2:]]).T for name in SHAPES}


class Keras(Model):
    leaves = {"weight": "kernel", "bias": "bias"}

    def __init__(self, recipe, weights):
        import keras

        layers = [keras.layers.Dense(4, name=name) for name in "ab"]
        self.model = keras.Sequential([keras.Input([3]), *layers])
        self.model.set_weights([weights[name].T for name in SHAPES])
        self.opt = of.build(recipe, self.model)

    def step(self, grads):
        self.opt.apply([grads[name].T for name in SHAPES], self.model.trainable_variables)

    def weights(self):
        return {name: x.T for name, x in zip(SHAPES, self.model.get_weights(), strict=True)}


MODELS = {"numpy": NumPy, "pytorch": PyTorch, "chainer": Chainer, "jax": Jax, "keras": Keras}


if __name__ == "__main__":
    for path in Path(sys.argv[2]).glob("*.safetensors"):
        model = MODELS[sys.argv[1]](RECIPE, dict(np.load(path.with_suffix(".npz")))).load(path)
        np.savez(
            path.with_suffix(".end.npz"), **model.train(range(int(path.stem), STEPS)).weights()
        )
