"""Drive the same named arrays through each eager backend, with gradients that a test supplies."""

import numpy as np
import torch
from arrays import chainer

import optfactory as of

BACKENDS = ["pytorch", "chainer", "numpy"]
ENGINES = ["fused", "array"]


class Driver:
    """`step(grads)` and `weights()` on dicts of NumPy arrays. Names may have one dot."""

    def __init__(self, backend, spec, weights, **arguments):
        self.backend = backend
        if backend == "pytorch":
            self.params = {k: torch.tensor(v, requires_grad=True) for k, v in weights.items()}
            self.target = list(self.params.items())
        elif backend == "chainer":
            self.params = {k: chainer.Parameter(np.array(v)) for k, v in weights.items()}
            self.target = _chain(self.params)
        else:
            self.target = self.params = {k: np.array(v) for k, v in weights.items()}
        self.opt = of.build(spec, self.target, **arguments)

    def step(self, grads):
        if self.backend == "numpy":
            return self.opt.step(grads)
        for name, param in self.params.items():
            grad = grads.get(name)
            convert = torch.tensor if self.backend == "pytorch" else np.array
            param.grad = None if grad is None else convert(grad)
        return self.opt.step() if self.backend == "pytorch" else self.opt.update()

    def weights(self):
        read = {"pytorch": lambda p: p.detach().numpy(), "chainer": lambda p: p.array}
        return {k: np.array(read.get(self.backend, np.asarray)(p)) for k, p in self.params.items()}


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
