"""One optimizer step against the fastest eager peer, for every rule and model shape.

python benchmarks/step.py [--backend pytorch chainer heavyball] [--device cuda] [--chart FILE]

HeavyBall compiles for each rule and shape, so it has a small table of its own, if it is installed.
"""

import argparse
import importlib.util
import inspect
import itertools
import os
import tempfile
import timeit
from functools import partial
from statistics import geometric_mean

import numpy as np
import torch
from harness import MODELS, print_head, print_row, race

import optfactory as of

# Ours, then torch.optim's class, then Chainer's.
RULES = {
    "sgd": ({"momentum": 0.9}, "SGD", "MomentumSGD"),
    "adam": ({}, "Adam", "Adam"),
    "adamw": ({}, "AdamW", "AdamW"),
    "adadelta": ({}, "Adadelta", "AdaDelta"),
    "adagrad": ({}, "Adagrad", "AdaGrad"),
    "rmsprop": ({}, "RMSprop", "RMSprop"),
    "adamax": ({}, "Adamax", None),
    "nadam": ({}, "NAdam", None),
    "radam": ({}, "RAdam", None),
    "lion": ({}, "Lion", None),
    "adabelief": ({}, "AdaBelief", None),
}
HEAVYBALL = {"sgd": "SGD", "adamw": "AdamW"}
HEAVYBALL_MODELS = ("tiny MLP", "LoRA", "embedding")


def torch_peers(class_name):
    if hasattr(torch.optim, class_name):
        peer = getattr(torch.optim, class_name)
    else:
        peer = getattr(importlib.import_module("pytorch_optimizer"), class_name)
    accepted = inspect.signature(peer).parameters
    modes = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
    usable = {name: flags for name, flags in modes.items() if flags.keys() <= accepted.keys()}
    return {name: partial(peer, **flags) for name, flags in (usable or {"loop": {}}).items()}


def awaited(opt, device):
    return opt.step if device == "cpu" else lambda: (opt.step(), torch.cuda.synchronize())


def torch_cell(rule, shapes, device):
    options, class_name, _ = RULES[rule]
    makers = {"ours": partial(of.build, rule), **torch_peers(class_name)}
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    supply = itertools.cycle([[torch.randn_like(p) for p in params] for _ in range(2)])

    def fresh_gradients(_):
        for param, grad in zip(params, next(supply), strict=True):
            param.grad = grad.detach()

    opts = {name: make(params, lr=1e-4, **options) for name, make in makers.items()}
    steps = {name: awaited(opt, device) for name, opt in opts.items()}
    return race(steps, before=fresh_gradients)


def chainer_cell(rule, shapes, device):
    chainer = of.backends.chainer and importlib.import_module("chainer")
    options, _, class_name = RULES[rule]
    if class_name is None:
        return None
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    supply = itertools.cycle([[array * scale for array in arrays] for scale in (0.5, -0.4)])
    links = {name: chainer.Link() for name in ("ours", "chainer")}
    for link in links.values():
        with link.init_scope():
            for index, array in enumerate(arrays):
                setattr(link, f"p{index}", chainer.Parameter(array.copy()))

    def fresh_gradients(name):
        for index, grad in enumerate(next(supply)):
            getattr(links[name], f"p{index}").grad = grad.view()

    ours = of.build(rule, links["ours"], lr=1e-4, **options)
    peer = getattr(chainer.optimizers, class_name)().setup(links["chainer"])
    return race({"ours": ours.update, "chainer": peer.update}, before=fresh_gradients)


def heavyball_table(rules, models, device):
    """HeavyBall's first step finds the compiler running, and its cache empty."""
    heavyball = importlib.import_module("heavyball")
    print_head("heavyball", "model", "times faster", "ours, ms", "its first step, s")
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        torch.compile(torch.sin)(torch.ones(8, device=device))
        for rule, model in itertools.product(rules, models):
            torch.compiler.reset()  # It allows only so many shapes for one function.
            peer = partial(getattr(heavyball, HEAVYBALL[rule]), lr=1e-4)
            first, times = heavyball_cell(rule, peer, MODELS[model], device)
            ratio = f"{times['peer'] / times['ours']:.2f}x"
            print_row(rule, model, ratio, f"{times['ours'] * 1e3:.3g}", f"{first:.1f}")


def heavyball_cell(rule, peer, shapes, device):
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    grads = [(torch.randn_like(param), torch.empty_like(param)) for param in params]

    def fresh_gradients(_):  # HeavyBall overwrites them.
        for param, (values, memory) in zip(params, grads, strict=True):
            param.grad = memory.copy_(values).detach()

    ours = of.build(rule, params, lr=1e-4, **RULES[rule][0])
    steps = {"ours": awaited(ours, device), "peer": awaited(peer(params), device)}
    fresh_gradients("peer")
    first = timeit.timeit(steps["peer"], number=1)
    return first, race(steps, before=fresh_gradients)


def draw(ratios, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, len(ratios), figsize=(6 * len(ratios), 3.6), squeeze=False)
    for axis, (backend, cells) in zip(axes[0], ratios.items(), strict=True):
        for model in dict.fromkeys(model for _, model in cells):
            own = {rule: ratio for (rule, shape), ratio in cells.items() if shape == model}
            axis.semilogy(list(own), list(own.values()), "o", label=model)
        axis.axhline(1, color="grey")
        axis.set(title=f"{backend}: times faster than the best peer")
        axis.tick_params("x", rotation=45)
    axes[0][-1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, bbox_inches="tight", dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    optional = ["heavyball"] if importlib.util.find_spec("heavyball") else []
    parser.add_argument("--backend", nargs="+", default=["pytorch", "chainer", *optional])
    parser.add_argument("--rule", nargs="+", default=list(RULES))
    parser.add_argument("--model", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--chart")
    args = parser.parse_args()
    ratios = {backend: {} for backend in args.backend if backend != "heavyball"}
    models = args.model or list(MODELS)
    for backend, cells in ratios.items():
        cell = {"pytorch": torch_cell, "chainer": chainer_cell}[backend]
        print_head(backend, *models)
        for rule in args.rule:
            row = []
            for model in models:
                if times := cell(rule, MODELS[model], args.device):
                    ours = times.pop("ours")
                    cells[rule, model] = min(times.values()) / ours
                    row.append(f"{cells[rule, model]:.2f}x ({ours * 1e3:.3g} ms)")
            if row:
                print_row(rule, *row)
        print(f"\nGeometric mean {geometric_mean(cells.values()):.2f}x.", end=" ")
        print(f"Lowest cell {min(cells.values()):.2f}x.")
    if args.chart:
        draw(ratios, args.chart)
    if "heavyball" in args.backend:
        rules = [rule for rule in args.rule if rule in HEAVYBALL]
        heavyball_table(rules, args.model or HEAVYBALL_MODELS, args.device)


if __name__ == "__main__":
    main()
