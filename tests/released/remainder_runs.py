"""16-bit runs of the first release, whose updates are so small that they live in the remainders.

They are written as `runs.py` says, by running this file.
"""

import sys

import numpy as np

import optfactory as of

if __name__ == "__main__":
    import runs
else:
    from released import runs

SLOW = {"optimizer": {"name": "adam", "lr": 3e-4}}
COMPACT = SLOW | {"state_dtype": "bfloat16"}


class NumPy(runs.NumPy):
    def __init__(self, recipe):
        self.params = {"w": np.zeros((40, 4), "float16")}
        self.opt = of.build(recipe, self.params)


class Chainer(runs.Chainer):
    def __init__(self, recipe):
        import optfactory.backends.chainer  # noqa: F401, I001
        import chainer

        with chainer.using_config("dtype", np.float16):
            super().__init__(recipe)

    def step(self, grads):
        super().step({path: grad.astype("float16") for path, grad in grads.items()})

    def save_native(self, path):
        if path.suffix == ".npz":
            return super().save_native(path)
        return path.write_bytes(runs.pickle.dumps(self.opt))

    def load_native(self, path):
        if path.suffix == ".npz":
            return super().load_native(path)
        self.opt = runs.pickle.loads(path.read_bytes())
        self.link = self.opt.target
        self.params = {name: param.array for name, param in self.link.namedparams()}
        return None


class Jax(runs.Jax):
    def save_native(self, path):
        import orbax.checkpoint as ocp

        if path.suffix != ".orbax":
            return super().save_native(path)
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.save(path, self.state)

    def load_native(self, path):
        import orbax.checkpoint as ocp

        from optfactory.backends.jax import restore_checkpoint

        if path.suffix != ".orbax":
            return super().load_native(path)
        saved = ocp.StandardCheckpointer().restore(path)  # The upgrade step.
        self.state = restore_checkpoint(self.opt, saved, state=self.state, params=self.params)
        return None


class Keras(runs.Keras):
    def __init__(self, recipe):
        import keras

        layer = keras.layers.Dense(40, name="block", dtype="bfloat16")
        self.model = keras.Sequential([keras.Input([4]), layer])
        self.opt = of.build(recipe, self.model)
        self.model.compile(self.opt, "mse")

    def arrays(self):
        return {name: x.astype("float32") for name, x in super().arrays().items()}


class Mlx(runs.Mlx):
    def __init__(self, recipe):
        import mlx.core as mx

        super().__init__(recipe)
        self.model.set_dtype(mx.float16)
        self.opt = of.build(recipe, self.model)

    def assign(self, arrays):
        super().assign({name: x.astype("float16") for name, x in arrays.items()})


RUNS = {
    "remainders-pytorch": (
        lambda: runs.PyTorch(SLOW, "bfloat16"),
        [".pickle", ".dcp", *runs.TORCH],
    ),
    "remainders-pytorch-compact": (lambda: runs.PyTorch(COMPACT, "float16"), [".pt", ".dcp"]),
    "remainders-numpy": (lambda: NumPy(COMPACT), [".pickle", ".safetensors"]),
    "remainders-chainer": (lambda: Chainer(COMPACT), [".npz", ".pickle"]),
    "remainders-jax": (lambda: Jax(SLOW, "bfloat16"), [".orbax", *runs.JAX]),
    "remainders-jax-compact": (lambda: Jax(COMPACT, "float16"), [".msgpack", ".safetensors"]),
    "remainders-keras": (lambda: Keras(SLOW), runs.KERAS),
    "remainders-mlx": (lambda: Mlx(SLOW), runs.NPZ),
}

if __name__ == "__main__":
    runs.RUNS |= RUNS
    for name in sys.argv[1:]:
        runs.write(name)
