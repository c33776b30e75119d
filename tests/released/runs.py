"""The runs whose checkpoints, in this folder, were written by the first release.

Each was saved after `SAVED` micro-batches, beside its weights then and after `ENDED`. To add a run,
list it in `RUNS`, and run `runs.py NAME` with that release on the path. Never write one again.
"""

import json
import os
import pickle
import sys
import zlib
from pathlib import Path

import numpy as np

import optfactory as of

os.environ.setdefault("KERAS_BACKEND", "jax")

FOLDER = Path(__file__).parent
SAVED, ENDED = 5, 10

WINDOW = {
    "optimizer": {"name": "adamw", "lr": 0.05, "weight_decay": 0.1},
    "schedule": {"name": "cosine", "warmup_steps": 2, "total_steps": 8},
    "groups": [{"max_ndim": 1, "weight_decay": 0, "lr_scale": 0.3}],
    "clip": {"norm": 2.0},
    "accumulate": 2,
}
PLAIN = {"optimizer": {"name": "adam", "lr": 0.05}, "accumulate": 2}
DAMPENED = {
    "optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9, "dampening": 0.5},
    "clip": {"value": 1.0},
}
CENTERED = {"optimizer": {"name": "rmsprop", "centered": True, "momentum": 0.5}}
DECAYED = {"optimizer": {"name": "adamw", "lr": 0.05}, "groups": [{"layer_decay": 0.5}]}
SCHEDULED_DECAY = DECAYED | {"schedule": WINDOW["schedule"]}
MUON = {"optimizer": {"name": "muon", "lr": 0.05}}


def draw(name, shape, seed):
    rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
    return rng.standard_normal(shape).astype("float32")


class Run:
    """A small language model. `arrays` gives its weights by name, and `assign` sets them."""

    state = None

    def train(self, steps):
        for step in steps:
            self.step({name: draw(name, x.shape, 100 + step) for name, x in self.arrays().items()})

    def save(self, path):
        if path.suffix == ".safetensors":
            return of.save_state(self.opt, path, state=self.state)
        return self.save_native(path)

    def load(self, path):
        if path.suffix == ".safetensors":
            self.state = of.load_state(self.opt, path, state=self.state)
        else:
            self.load_native(path)


class PyTorch(Run):
    def __init__(self, recipe, dtype="float32", target=lambda model: model, unusual=False):
        import torch
        from torch import nn

        blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        layers = {"embed": nn.Embedding(40, 4), "blocks": blocks, "norm": nn.LayerNorm(4)}
        if unusual:
            from transformers.pytorch_utils import Conv1D

            experts = nn.Module()
            experts.up_proj = nn.Parameter(torch.zeros(3, 6, 4))
            layers |= {"c_fc": Conv1D(8, 4), "c_proj": Conv1D(4, 4), "experts": experts}
        self.model = nn.ModuleDict(layers | {"lm_head": nn.Linear(4, 7, bias=False)})
        self.model.to(getattr(torch, dtype))
        self.opt = of.build(recipe, target(self.model))

    def arrays(self):
        return {name: p.detach().float().numpy() for name, p in self.model.named_parameters()}

    def assign(self, arrays):
        for name, param in self.model.named_parameters():
            param.data.copy_(param.new_tensor(arrays[name]))

    def step(self, grads):
        for name, param in self.model.named_parameters():
            param.grad = param.new_tensor(grads[name])
        self.opt.step()

    def save_native(self, path):
        import torch

        if path.suffix == ".dcp":
            dcp, api = distributed_checkpoints()
            saved = api.get_optimizer_state_dict(self.model, self.opt)
            return dcp.save(saved, checkpoint_id=os.path.relpath(path))
        pickled = path.suffix == ".pickle"
        return torch.save((self.model, self.opt) if pickled else self.opt.state_dict(), path)

    def load_native(self, path):
        import torch

        if path.suffix == ".pickle":
            self.model, self.opt = torch.load(path, weights_only=False)
        elif path.suffix == ".dcp":
            dcp, api = distributed_checkpoints()
            if "muon" in path.parent.name:  # The upgrade step.
                of.backends.pytorch.use_former_groups(self.opt)
            dcp.load(
                saved := api.get_optimizer_state_dict(self.model, self.opt), checkpoint_id=path
            )
            api.set_optimizer_state_dict(self.model, self.opt, saved)
        else:
            self.opt.load_state_dict(torch.load(path, weights_only=True))


def distributed_checkpoints():
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict

    return checkpoint, state_dict


def frozen_by_a_label(model):
    first, *rest = model.parameters()
    return [{"params": [first], "frozen": True}, {"params": rest}]


def scaled_by_a_label(model):
    first, *rest = model.parameters()
    return [{"params": [first], "lr_scale": 0.1}, {"params": rest}]


def two_nameless_groups(model):
    params = list(model.parameters())
    return [{"params": params[:3]}, {"params": params[3:], "lr": 0.01}]


class NumPy(Run):
    def __init__(self, recipe):
        shapes = {"embed.w": (40, 4), "blocks.0.w": (4, 4), "blocks.1.w": (4, 4), "head.b": (7,)}
        self.params = {name: np.zeros(shape, "float32") for name, shape in shapes.items()}
        self.opt = of.build(recipe, self.params)

    def arrays(self):
        return self.params

    def assign(self, arrays):
        for name, param in self.params.items():
            param[...] = arrays[name]

    def step(self, grads):
        self.opt.step(grads)

    def save_native(self, path):
        path.write_bytes(pickle.dumps((self.params, self.opt)))

    def load_native(self, path):
        self.params, self.opt = pickle.loads(path.read_bytes())


class Chainer(NumPy):
    def __init__(self, recipe):
        import optfactory.backends.chainer  # noqa: F401, I001
        import chainer

        links = chainer.links
        blocks = chainer.ChainList(links.Linear(4, 4), links.Linear(4, 4))
        head = links.Linear(4, 7, nobias=True)
        self.link = chainer.Chain(embed=links.EmbedID(40, 4), blocks=blocks, lm_head=head)
        self.params = {path: param.array for path, param in self.link.namedparams()}
        self.opt, self.serializers = of.build(recipe, self.link), chainer.serializers

    def step(self, grads):
        for path, param in self.link.namedparams():
            param.grad = grads[path]
        self.opt.update()

    def save_native(self, path):
        self.serializers.save_npz(path, self.opt)

    def load_native(self, path):
        self.serializers.load_npz(path, self.opt)


class Jax(Run):
    def __init__(self, recipe, dtype="float32", stacked=False):
        import jax
        from flax.traverse_util import unflatten_dict

        shapes = {"embed.embedding": (40, 4), "norm.scale": (4,), "lm_head.kernel": (4, 7)}
        for block in ["layers"] if stacked else ["blocks_0", "blocks_1"]:
            stack = (3,) * stacked
            shapes |= {f"{block}.Dense_0.kernel": (*stack, 4, 6)}
            shapes |= {f"{block}.Dense_0.bias": (*stack, 6)}
        self.tree = lambda arrays: unflatten_dict(
            {name: jax.numpy.asarray(x, dtype) for name, x in arrays.items()}, sep="."
        )
        self.assign({name: np.zeros(shape) for name, shape in shapes.items()})
        self.opt = of.build(recipe, self.params)
        self.state = self.opt.init(self.params)

    def arrays(self):
        from flax.traverse_util import flatten_dict

        return {k: np.array(x, "float32") for k, x in flatten_dict(self.params, sep=".").items()}

    def assign(self, arrays):
        self.params = self.tree(arrays)

    def step(self, grads):
        import optax

        updates, self.state = self.opt.update(self.tree(grads), self.state, self.params)
        self.params = optax.apply_updates(self.params, updates)

    def save_native(self, path):
        import jax
        from flax.serialization import to_bytes

        dumps = pickle.dumps if path.suffix == ".pickle" else to_bytes
        path.write_bytes(dumps(jax.device_get(self.state)))

    def load_native(self, path):
        from flax.serialization import from_bytes, msgpack_restore

        from optfactory.backends.jax import restore_checkpoint

        data = path.read_bytes()
        if path.suffix == ".pickle":
            self.state = pickle.loads(data)
        elif "reading" in self.state.shared:
            self.state = restore_checkpoint(self.opt, msgpack_restore(data), state=self.state)
        else:
            self.state = from_bytes(self.state, data)


class Keras(Run):
    def __init__(self, recipe):
        import keras

        layers = [keras.layers.Embedding(40, 4, name="embed")]
        layers += [keras.layers.Dense(4, name=f"block{i}") for i in range(2)]
        layers += [keras.layers.Dense(7, use_bias=False, name="lm_head")]
        self.model = keras.Sequential([keras.Input([3], dtype="int32"), *layers])
        self.opt = of.build(recipe, self.model)
        self.model.compile(self.opt, "mse")

    def arrays(self):
        return {str(i): x for i, x in enumerate(self.model.get_weights())}

    def assign(self, arrays):
        self.model.set_weights([arrays[name] for name in self.arrays()])

    def step(self, grads):
        self.opt.apply(list(grads.values()), self.model.trainable_variables)

    def save_native(self, path):
        (self.model.save if path.suffix == ".keras" else self.model.save_weights)(path)

    def load_native(self, path):
        import keras

        if path.suffix == ".keras":
            self.model = keras.models.load_model(path)
            self.opt = self.model.optimizer
        else:
            self.model.load_weights(path)


class Mlx(Run):
    def __init__(self, recipe):
        from mlx import nn

        self.model = nn.Module()
        self.model.embed, self.model.lm_head = nn.Embedding(40, 4), nn.Linear(4, 7, bias=False)
        self.model.blocks = [nn.Linear(4, 4) for _ in range(2)]
        self.opt = of.build(recipe, self.model)

    def tree(self, arrays):
        import mlx.core as mx
        from mlx.utils import tree_unflatten

        return tree_unflatten([(name, mx.array(x)) for name, x in arrays.items()])

    def arrays(self):
        from mlx.utils import tree_flatten

        return {name: np.array(x) for name, x in tree_flatten(self.model.parameters())}

    def assign(self, arrays):
        self.model.update(self.tree(arrays))

    def step(self, grads):
        self.opt.update(self.model, self.tree(grads))

    def save_native(self, path):
        from mlx.utils import tree_flatten

        np.savez(path, **{name: np.array(x) for name, x in tree_flatten(self.opt.state)})

    def load_native(self, path):
        self.opt.state = self.tree(np.load(path))


def named(model):
    return model.named_parameters()


INT8, BFLOAT16 = WINDOW | {"state_dtype": "int8"}, WINDOW | {"state_dtype": "bfloat16"}
TORCH, JAX = [".pt", ".safetensors"], [".msgpack", ".pickle", ".safetensors"]
KERAS, NPZ = [".keras", ".weights.h5", ".safetensors"], [".npz", ".safetensors"]

RUNS = {
    "pytorch-window": (lambda: PyTorch(WINDOW), [*TORCH, ".pickle", ".dcp"]),
    "pytorch-nameless": (lambda: PyTorch(PLAIN, target=two_nameless_groups), [*TORCH, ".pickle"]),
    "pytorch-labels": (lambda: PyTorch(PLAIN, target=frozen_by_a_label), [*TORCH, ".pickle"]),
    "pytorch-scale": (lambda: PyTorch(PLAIN, target=scaled_by_a_label), [*TORCH, ".pickle"]),
    "pytorch-bfloat16-int8": (lambda: PyTorch(INT8, "bfloat16"), TORCH),
    "pytorch-bfloat16": (lambda: PyTorch(WINDOW, "bfloat16"), TORCH),
    "pytorch-float16-bfloat16": (lambda: PyTorch(BFLOAT16, "float16"), TORCH),
    "pytorch-dampened": (lambda: PyTorch(DAMPENED), TORCH),
    "pytorch-centered": (lambda: PyTorch(CENTERED), TORCH),
    "pytorch-centered-int8": (lambda: PyTorch(CENTERED | {"state_dtype": "int8"}), TORCH),
    "pytorch-layer-decay": (lambda: PyTorch(DECAYED), TORCH),
    "pytorch-scheduled-layer-decay": (lambda: PyTorch(SCHEDULED_DECAY), TORCH),
    "pytorch-muon-head": (lambda: PyTorch(MUON), [*TORCH, ".dcp"]),
    "pytorch-muon-named": (lambda: PyTorch(MUON, target=named), TORCH),
    "pytorch-muon-layouts": (lambda: PyTorch(MUON, unusual=True), TORCH),
    "pytorch-adafactor-layouts": (lambda: PyTorch({"optimizer": "adafactor"}, unusual=True), TORCH),
    "pytorch-adam-layouts": (lambda: PyTorch(PLAIN, unusual=True), TORCH),
    "numpy-window": (lambda: NumPy(WINDOW), [".pickle", ".safetensors"]),
    "numpy-layer-decay": (lambda: NumPy(SCHEDULED_DECAY), [".safetensors"]),
    "chainer-window": (lambda: Chainer(WINDOW), NPZ),
    "chainer-int8": (lambda: Chainer(INT8), NPZ),
    "chainer-muon-head": (lambda: Chainer(MUON), NPZ),
    "jax-window": (lambda: Jax(WINDOW), JAX),
    "jax-packed": (lambda: Jax(PLAIN), JAX),
    "jax-bfloat16-int8": (lambda: Jax(INT8, "bfloat16"), JAX),
    "jax-dampened": (lambda: Jax(DAMPENED), JAX),
    "jax-layer-decay": (lambda: Jax(DECAYED), JAX),
    "jax-muon-head": (lambda: Jax(MUON), JAX),
    "jax-stacked": (lambda: Jax(WINDOW, stacked=True), JAX),
    "keras-window": (lambda: Keras(WINDOW), KERAS),
    "keras-layer-decay": (lambda: Keras(DECAYED), KERAS),
    "keras-muon-head": (lambda: Keras(MUON), KERAS),
    "mlx-window": (lambda: Mlx(WINDOW), NPZ),
}


def recipe_facts(path):
    recipe = of.load_recipe(path, total_steps=100, steps_per_epoch=10)
    return {"recipe": recipe.to_dict(), "rates": [recipe.lr_at(t) for t in range(0, 110, 7)]}


def write(name):
    if name.startswith("recipes/"):
        facts = recipe_facts(FOLDER / name)
        (FOLDER / f"{name}.loaded").write_text(json.dumps(facts) + "\n")
        return
    make, suffixes = RUNS[name]
    run = make()
    run.assign({key: draw(key, x.shape, 0) for key, x in run.arrays().items()})
    run.train(range(SAVED))
    (FOLDER / name).mkdir()
    for suffix in suffixes:
        run.save(FOLDER / name / f"saved{suffix}")
    then = {key: x.copy() for key, x in run.arrays().items()}
    run.train(range(SAVED, ENDED))
    both = {key: np.stack([then[key], x]) for key, x in run.arrays().items()}
    np.savez(FOLDER / name / "weights.npz", **both)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(name)
