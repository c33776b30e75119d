"""Step time of LAMB, LARS, Adafactor and Muon on PyTorch's CPU, against the fastest peer.

Run: python benchmarks/matrix_rules.py [RULE ...]. Needs timm and pytorch_optimizer.
"""

import sys
from functools import partial

import pytorch_optimizer
import torch
from harness import print_head, print_row, race, timm

import optfactory

DECAY = {"lr": 1e-3, "weight_decay": 0.01}
PEERS = {
    "lamb": {
        "timm": partial(timm("Lamb"), max_grad_norm=None, foreach=False),
        "timm, foreach": partial(timm("Lamb"), max_grad_norm=None, foreach=True),
        "pytorch_optimizer": partial(pytorch_optimizer.Lamb, max_grad_norm=0.0),
    },
    "lars": {
        "timm": partial(timm("Lars"), momentum=0.9, foreach=False),
        "timm, foreach": partial(timm("Lars"), momentum=0.9, foreach=True),
        "pytorch_optimizer": partial(pytorch_optimizer.LARS, momentum=0.9),
    },
    "adafactor": {
        "torch.optim": partial(torch.optim.Adafactor, foreach=False),
        "torch.optim, foreach": partial(torch.optim.Adafactor, foreach=True),
        "timm": timm("Adafactor"),
    },
    "muon": {"torch.optim": torch.optim.Muon, "timm": timm("Muon")},
}


def transformer(width, layers):
    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [shape for matrix in block for shape in (matrix, matrix[:1])] * layers


def models(rule):
    if rule == "muon":  # torch.optim.Muon takes matrices alone, and each costs 15 products.
        return {"width 256": transformer(256, 1)[::2], "width 32": transformer(32, 12)[::2]}
    return {"width 768": transformer(768, 2), "width 64": transformer(64, 24)}


def parameters(shapes):
    generator = torch.Generator().manual_seed(0)
    params = [torch.nn.Parameter(0.1 * torch.randn(s, generator=generator)) for s in shapes]
    for param in params:
        param.grad = 0.01 * torch.randn(param.shape, generator=generator)
    return params


def main():
    print_head("Rule", "Model", "Tensors", "Values", "optfactory", "Fastest peer", "Time ratio")
    for rule in sys.argv[1:] or PEERS:
        for model, shapes in models(rule).items():
            makers = {"optfactory": partial(optfactory.build, rule), **PEERS[rule]}
            steps = {name: make(parameters(shapes), **DECAY).step for name, make in makers.items()}
            times = {name: 1e3 * seconds for name, seconds in race(steps, seconds=4).items()}
            ours = times.pop("optfactory")
            peer = min(times, key=times.get)
            values = sum(torch.Size(shape).numel() for shape in shapes)
            figures = (
                f"{ours:.1f} ms",
                f"{times[peer]:.1f} ms ({peer})",
                f"{ours / times[peer]:.2f}",
            )
            print_row(rule, model, len(shapes), f"{values / 1e6:.1f}M", *figures)


if __name__ == "__main__":
    main()
