"""How close a step comes to the machine's limits, and what it costs to start.

python benchmarks/limits.py [bandwidth compiled loop scaling start recipe]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc

import torch
from harness import MODELS, print_head, print_row, race
from torch import nn

import optfactory as of


def parameters(shapes):
    params = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def bandwidth():
    """The limit is `a += b` on large tensors, scaled by the bytes that each rule must move."""
    print_head("rule, 25M values", "GB/s", "`a += b`, GB/s", "share")
    params = parameters(MODELS["transformer"])
    size = sum(param.numel() for param in params)
    a, b = torch.zeros(2 * size), torch.ones(2 * size)
    for rule, slots in {"adamw": 2, "adadelta": 2, "rmsprop": 1, "lion": 1}.items():
        times = race({"ours": of.build(rule, params).step, "limit": lambda: a.add_(b)}, 2)
        ours, limit = 4 * size * (3 + 2 * slots) / times["ours"], 24 * size / times["limit"]
        print_row(rule, f"{ours / 1e9:.1f}", f"{limit / 1e9:.1f}", f"{ours / limit:.0%}")


def compiled():
    print_head("`torch.compile`d Adadelta", "its first step, s", "its step's time over ours")
    for model in ("tiny MLP", "embedding"):
        params = parameters(MODELS[model])
        with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
            step = torch.compile(torch.optim.Adadelta(params).step)
            started = time.perf_counter()
            step()
            first = time.perf_counter() - started
            times = race({"ours": of.build("adadelta", params).step, "peer": step}, 2)
        print_row(model, f"{first:.1f}", f"{times['peer'] / times['ours']:.2f}x")


def loop():
    print_head("training loop, AdamW", "ours, ms", "times faster than with torch's fused")
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    models = {
        "MLP, 20K values": (nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 10)), (32, 64)),
        "MLP, 1M": (nn.Sequential(*[nn.Linear(512, 512) for _ in range(4)]), (32, 512)),
        "transformer, 3M": (nn.TransformerEncoder(layer, 4), (2, 16, 256)),
        "MLP, 25M": (nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(6)]), (8, 2048)),
    }
    for name, (model, shape) in models.items():

        def iteration(opt, model=model, x=torch.randn(shape)):  # noqa: B008
            opt.zero_grad()
            model(x).square().mean().backward()
            opt.step()

        ours = of.build("adamw", model, lr=1e-6)
        peer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
        times = race({"ours": lambda o=ours: iteration(o), "peer": lambda o=peer: iteration(o)}, 3)
        print_row(name, f"{times['ours'] * 1e3:.3g}", f"{times['peer'] / times['ours']:.2f}x")


def scaling():
    print_head("AdamW step", "usual size", "ten times that", "Python heap at its peak")
    for unit, shape, count, per in (("value", (2500, 1000), 10, 2.5e6), ("tensor", (32,), 600, 1)):
        costs = []
        for factor in (1, 10):
            step = of.build("adamw", parameters([shape] * count * factor)).step
            costs.append(race({"ours": step})["ours"] / (count * factor * per) * 1e9)
        tracemalloc.start()
        step()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print_row(f"ns per {unit}", *[f"{cost:.4g}" for cost in costs], f"{peak / 1e3:.0f} kB")


def timed_in_new_process(setup, code, **env):
    program = f"from time import perf_counter as now\n{setup}\nt = now()\n{code}\nprint(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", program], env=os.environ | env))


def start():
    print_head("in a new process", "seconds")
    for count in (6, 600):
        setup = (
            "import torch, optfactory as of\n"
            f"params = [torch.zeros(8, requires_grad=True) for _ in range({count})]\n"
            "for p in params: p.grad = torch.ones(8)\n"
            "opt = of.build('adadelta', params)"
        )
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = [
                timed_in_new_process(setup, "opt.step()", OPTFACTORY_CACHE_DIR=cache)
                for _ in range(4)
            ]
        print_row(f"first step, {count} tensors, cold cache", f"{cold:.2f}")
        print_row(f"first step, {count} tensors, warm cache", f"{statistics.median(warm):.2f}")
    for label, code in {
        "`import numba`": "import numba",
        "import and listings": "import optfactory as o; o.list_optimizers(); o.list_backends()",
        "scanning entry points": "import importlib_metadata as m; m.entry_points(group='x')",
    }.items():
        print_row(
            label, f"{statistics.median(timed_in_new_process('', code) for _ in range(7)):.3f}"
        )


def recipe():
    print_head(
        "clip, schedule, two groups, AdamW", "ours, ms", "times faster than torch's fused, by hand"
    )
    spec = {
        "optimizer": "adamw",
        "schedule": {"name": "cosine", "total_steps": 10**6},
        "groups": [{"max_ndim": 1, "weight_decay": 0}],
        "clip": 1.0,
    }
    for model in ("transformer", "600 small"):
        params = parameters(MODELS[model])
        groups = [{"params": [p for p in params if p.ndim == ndim]} for ndim in (1, 2)]
        peer = torch.optim.AdamW([groups[0] | {"weight_decay": 0}, groups[1]], fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(peer, 10**6)

        def by_hand(params=params, peer=peer, scheduler=scheduler):
            nn.utils.clip_grad_norm_(params, 1.0)
            peer.step()
            scheduler.step()

        times = race({"ours": of.build(spec, params).step, "peer": by_hand}, 2)
        print_row(model, f"{times['ours'] * 1e3:.3g}", f"{times['peer'] / times['ours']:.2f}x")
    print_head("building with 50 group entries", "µs per tensor")
    spec["groups"] = [{"match": f"layer{i}.*", "lr_scale": 0.99**i} for i in range(50)]
    for count in (1000, 10_000):
        named = [(f"layer{i % 50}.w{i}", p) for i, p in enumerate(parameters([(4,)] * count))]
        seconds = race({"ours": lambda named=named: of.build(spec, named)})["ours"]
        print_row(f"{count:,} tensors", f"{seconds / count * 1e6:.0f}")


if __name__ == "__main__":
    for section in sys.argv[1:] or ["bandwidth", "loop", "scaling", "start", "recipe", "compiled"]:
        globals()[section]()
