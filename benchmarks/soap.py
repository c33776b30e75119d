"""SOAP and GaLore against their peers, on a transformer's matrices: python benchmarks/soap.py

Add `heavyball` to race that package's SOAP too. It first compiles for some minutes.
"""

import sys
from functools import partial
from itertools import cycle

import pytorch_optimizer
import torch
from harness import print_head, print_row, race

import optfactory as of

SIZES = {"128 wide, 2 layers": (128, 2), "256 wide": (256, 1), "384 wide": (384, 1)}
PERIOD = 10
GALORE = {"rank": 32, "update_proj_gap": PERIOD, "scale": 0.25}


def heavyball_soap(params):
    import heavyball

    options = {"precondition_frequency": PERIOD, "max_precond_dim": 10_000, "merge_dims": False}
    return heavyball.SOAP(params, **options)


CONTENDERS = {
    "soap": [
        partial(of.build, "soap"),
        pytorch_optimizer.SOAP,
        *([heavyball_soap] if "heavyball" in sys.argv else []),
    ],
    "galore": [
        partial(of.build, "galore", **GALORE),
        partial(pytorch_optimizer.GaLore, **GALORE, projection_type="std"),
    ],
}


def one_period(make, width, layers):
    """A function that takes as many steps as lie between two renewals of the bases."""
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layers
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    grads, opt = cycle([list(map(torch.randn, shapes)) for _ in range(PERIOD)]), make(params)

    def run():
        for _ in range(PERIOD):
            for param, grad in zip(params, next(grads), strict=True):
                param.grad = grad
            opt.step()

    return run


if __name__ == "__main__":
    print_head("A step, and the speed-up over the fastest peer", *SIZES)
    for name, makers in CONTENDERS.items():
        cells = []
        for size in SIZES.values():
            runs = {index: one_period(make, *size) for index, make in enumerate(makers)}
            ours, *others = race(runs).values()
            cells.append(f"{ours / PERIOD * 1e3:.0f} ms, {min(others) / ours:.2f}x")
        print_row(name, *cells)
