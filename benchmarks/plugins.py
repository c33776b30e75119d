"""The plugins against their peers, and the cost of finding one plugin among 200.

python benchmarks/plugins.py [rules] [mlx] [discovery]
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import harness
from harness import print_head, print_row, race

import optfactory as of

BLOCK = [(768, 256), (768,), (256, 256), (256,), (1024, 256), (1024,), (256, 1024), (256,)]
MODELS = {
    "tiny MLP": harness.MODELS["tiny MLP"],
    "600 small": harness.MODELS["600 small"],
    "transformer, 5M": BLOCK * 6,
    "4 large, 16M": [(2048, 2048)] * 4,
}


def rules():
    import pytorch_optimizer
    import torch

    def stepper(make, shapes):
        params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        return make(params).step

    print_head("Rule", "Model", "optfactory, ms", "pytorch-optimizer, ms", "Speed-up")
    for name in ("AdEMAMix", "Adan", "ADOPT"):
        peer = getattr(pytorch_optimizer, name)
        makers = {
            "ours": partial(of.build, name),
            "loop": partial(peer, foreach=False),
            "foreach": partial(peer, foreach=True),
        }
        for model, shapes in MODELS.items():
            times = race({key: stepper(make, shapes) for key, make in makers.items()})
            ours, best = times["ours"], min(times["loop"], times["foreach"])
            print_row(name, model, f"{ours * 1e3:.2f}", f"{best * 1e3:.2f}", f"{best / ours:.1f}x")


def mlx():
    import mlx.core as mx
    from mlx import optimizers

    def stepper(make, shapes, compiled):
        params, grads = ({f"p{i}": mx.random.normal(s) for i, s in enumerate(shapes)} for _ in "pg")
        opt = make(params)
        opt.init(params)
        state = [params, opt.state]
        mx.eval(grads, state)
        update = partial(opt.update, params)
        update = mx.compile(update, state, state) if compiled else update
        return lambda: (update(grads), mx.eval(state))

    pairs = {
        "AdamW": (
            partial(of.build, "adamw"),
            lambda _: optimizers.AdamW(1e-3, bias_correction=True),
        ),
        "SGD": (partial(of.build, "sgd", momentum=0.9), lambda _: optimizers.SGD(1.0, 0.9)),
    }
    print_head("Optimizer", "Model", "Step", "optfactory, ms", "MLX, ms", "Ratio")
    for name, makers in pairs.items():
        for model, shapes in MODELS.items():
            for mode, compiled in (("eager", False), ("mx.compile", True)):
                steps = {i: stepper(make, shapes, compiled) for i, make in enumerate(makers)}
                # Compiled steps are close, so telling them apart takes more rounds.
                times = race(steps, seconds=1.5 if compiled else 0.3)
                ours, own = times[0] * 1e3, times[1] * 1e3
                print_row(name, model, mode, f"{ours:.2f}", f"{own:.2f}", f"{ours / own:.2f}")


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
            ask = partial(subprocess.check_output, env={**os.environ, "PYTHONPATH": site})
            runs = [ask([sys.executable, "-c", ASK]).split() for _ in range(5)]
        seconds, imported = min((float(seconds), int(imported)) for seconds, imported in runs)
        print_row(count, f"{seconds * 1e3:.0f}", imported)


if __name__ == "__main__":
    parts = {"rules": rules, "mlx": mlx, "discovery": discovery}
    for part in sys.argv[1:] or parts:
        parts[part]()
