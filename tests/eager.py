"""Drive the same named arrays through each eager backend, with gradients that a test supplies."""

import numpy as np
import torch
from arrays import chainer

import optfactory as of

BACKENDS = ["pytorch", "chainer", "numpy"]
ENGINES = ["fused", "array"]


class Driver:
    """`step(grads)` and `weights()` on dicts of NumPy arrays. Names may have one dot."""

    def __init__(self, backend, spec, weights, dtype=None, **arguments):
        self.backend = backend
        if backend == "pytorch":
            dtype = dtype and getattr(torch, dtype)
            self.params = {
                k: torch.tensor(v, dtype=dtype, requires_grad=True) for k, v in weights.items()
            }
            self.target = list(self.params.items())
        elif backend == "chainer":
            self.params = {k: chainer.Parameter(np.array(v, dtype)) for k, v in weights.items()}
            self.target = _chain(self.params)
        else:
            self.target = self.params = {k: np.array(v, dtype) for k, v in weights.items()}
        self.opt = of.build(spec, self.target, **arguments)

    def step(self, grads):
        if self.backend == "numpy":
            return self.opt.step(grads)
        for name, param in self.params.items():
            grad = grads.get(name)
            convert = torch.tensor if self.backend == "pytorch" else np.array
            param.grad = None if grad is None else convert(grad, dtype=param.dtype)
        return self.opt.step() if self.backend == "pytorch" else self.opt.update()

    def run(self, stream):
        for grads in stream:
            self.step(grads)

    def weights(self):
        read = {"pytorch": _to_numpy, "chainer": lambda p: p.array}
        return {k: np.array(read.get(self.backend, np.asarray)(p)) for k, p in self.params.items()}

    def flush(self):
        of.flush(self.opt)

    def read(self, function, *arguments):
        return function(self.opt, *arguments)

    write = read


def _to_numpy(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def _chain(params):
    root = chainer.Chain()
    for name, param in params.items():
        owner = root
        for part in name.split(".")[:-1]:
            if not hasattr(owner, part):
                owner.add_link(part, chainer.Chain())
            owner = getattr(owner, part)
        with owner.init_scope():
            setattr(owner, name.split(".")[-1], param)
    return root
