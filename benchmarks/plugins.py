"""The plugins against their peers, and the cost of finding one plugin among 200.

python benchmarks/plugins.py [rules] [mlx] [discovery]
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import print_head, print_row, race
from traced import BLOCK, MODELS, table

import optfactory as of


def rules():
    import pytorch_optimizer
    import torch

    def stepper(make, shapes):
        params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        return make(params).step

    print_head("Times faster than pytorch-optimizer", *MODELS)
    for name in ("AdEMAMix", "Adan", "ADOPT"):
        peer, cells = getattr(pytorch_optimizer, name), []
        makers = partial(of.build, name), partial(peer, foreach=False), partial(peer, foreach=True)
        for shapes in MODELS.values():
            ours, *theirs = race({make: stepper(make, shapes) for make in makers}).values()
            cells.append(f"{min(theirs) / ours:.1f}x ({ours * 1e3:.2g} ms)")
        print_row(name, *cells)


def mlx():
    import mlx.core as mx
    from mlx import optimizers

    def stepper(compiled, shapes, make):
        params, grads = ({f"p{i}": mx.random.normal(s) for i, s in enumerate(shapes)} for _ in "pg")
        opt = make(params)
        opt.init(params)
        state = [params, opt.state]
        mx.eval(grads, state)
        update = partial(opt.update, params)
        update = mx.compile(update, state, state) if compiled else update
        return lambda: (update(grads), mx.eval(state))

    class Clipped(optimizers.AdamW):
        def update(self, model, gradients):
            super().update(model, optimizers.clip_grad_norm(gradients, 1.0)[0])

    peers = {
        "AdamW": lambda _: optimizers.AdamW(1e-3, bias_correction=True),
        "clip by norm": lambda _: Clipped(1e-3, bias_correction=True),
        "Adafactor": lambda _: optimizers.Adafactor(),
    }
    models = {"60 small tensors": [(32, 32), (32,)] * 30, "one block, 0.8M": BLOCK}
    others = ["EMA", "Schedule-Free", "Prodigy"]
    table("MLX, under mx.compile", models, partial(stepper, True), peers, others)
    table(
        "MLX, not compiled", models, partial(stepper, False), {"AdamW": peers["AdamW"]}, ["GaLore"]
    )


ASK = """
import sys, time
start = time.perf_counter()
import optfactory
optfactory.dynamic_import_optimizer("many_0", "numpy")
print(time.perf_counter() - start, sum(name.startswith("many_") for name in sys.modules))
"""


def discovery():
    print_head("Plugins installed", "Import optfactory and ask for one, ms", "Plugins imported")
    for count in (1, 200):
        with TemporaryDirectory() as site:
            for name in (f"many_{index}" for index in range(count)):
                Path(site, f"{name}.py").write_text("from optfactory.rules.lion import lion")
                info = Path(site, f"{name}-1.dist-info")
                info.mkdir()
                (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
                points = f"[optfactory.optimizers]\n{name} = {name}:lion\n"
                (info / "entry_points.txt").write_text(points)
            path = os.pathsep.join([site, *sys.path])
            ask = partial(subprocess.check_output, env={**os.environ, "PYTHONPATH": path})
            runs = [ask([sys.executable, "-c", ASK]).split() for _ in range(5)]
        seconds, imported = min((float(seconds), int(imported)) for seconds, imported in runs)
        print_row(count, f"{seconds * 1e3:.0f}", imported)


if __name__ == "__main__":
    os.environ.pop("MLX_DISABLE_COMPILE", None)  # The tests set it.
    parts = {"rules": rules, "mlx": mlx, "discovery": discovery}
    for part in sys.argv[1:] or parts:
        parts[part]()
