"""Step time of LAMB, LARS, Adafactor and Muon on PyTorch's CPU, against the fastest peer.

Run: python benchmarks/matrix_rules.py [RULE ...]. Needs timm and pytorch_optimizer.
"""

import sys
from functools import partial
from types import SimpleNamespace

import pytorch_optimizer
import torch
from harness import print_head, print_row, race, timm

import optfactory


def plain_muon(params, lr, weight_decay):
    """The textbook iteration in float32, which never stays on the Gram matrix."""
    buffers = [torch.zeros_like(param) for param in params]

    @torch.no_grad()
    def step():
        for param, buffer in zip(params, buffers, strict=True):
            rows, columns = param.shape
            x = param.grad.lerp(buffer.lerp_(param.grad, 0.05), 0.95)
            x = (x.T if rows > columns else x) / x.norm()
            for _ in range(5):
                gram = x @ x.T
                x = 3.4445 * x + (-4.775 * gram + 2.0315 * (gram @ gram)) @ x
            size = lr * max(1, rows / columns) ** 0.5
            param.mul_(1 - lr * weight_decay).sub_(x.T if rows > columns else x, alpha=size)

    return SimpleNamespace(step=step)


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
    # Muon's peers iterate in bfloat16, whose speed depends on the CPU.
    "muon bfloat16": {"torch.optim": torch.optim.Muon, "timm": timm("Muon")},
    "muon float32": {"textbook": plain_muon},
}


def transformer(width, layers):
    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [shape for matrix in block for shape in (matrix, matrix[:1])] * layers


def models(rule):
    if rule.startswith(
        "muon"
    ):  # torch.optim.Muon takes matrices alone, and each costs 15 products.
        sizes = {768: 1, 256: 1, 32: 12}
        return {f"width {width}": transformer(width, n)[::2] for width, n in sizes.items()}
    return {"width 768": transformer(768, 2), "width 64": transformer(64, 24)}


def parameters(shapes):
    generator = torch.Generator().manual_seed(0)
    params = [torch.nn.Parameter(0.1 * torch.randn(s, generator=generator)) for s in shapes]
    for param in params:
        param.grad = 0.01 * torch.randn(param.shape, generator=generator)
    return params


def main():
    print_head("Rule", "Model", "Tensors", "Values", "optfactory", "Fastest peer", "Time ratio")
    for rule in [x for x in PEERS if x.split()[0] in (sys.argv[1:] or x.split())]:
        name, _, dtype = rule.partition(" ")
        build = partial(optfactory.build, name, **({"ns_dtype": dtype} if dtype else {}))
        for model, shapes in models(rule).items():
            makers = {"optfactory": build, **PEERS[rule]}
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
