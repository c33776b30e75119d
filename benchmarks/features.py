"""What each feature costs, on two models that no other benchmark uses.

python benchmarks/features.py [features rules housekeeping starts]
"""

import copy
import io
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from harness import print_head, print_row, race
from torch import nn

import optfactory as of

MODELS = {
    "GRU, 16 tensors, 0.1M": lambda: nn.GRU(40, 48, 2, bidirectional=True),
    "decoder, 108 tensors, 14M": lambda: nn.TransformerDecoder(
        nn.TransformerDecoderLayer(384, 6, 1536), 6
    ),
}
COSINE = {"name": "cosine", "warmup_steps": 10, "total_steps": 10**7}
FEATURES = {
    "AdamW alone": {},
    "schedule": {"schedule": COSINE},
    "groups and a schedule": {
        "schedule": COSINE,
        "groups": [{"match": f"*{i}*", "lr_scale": 0.9**i, "optional": True} for i in range(6)]
        + [{"max_ndim": 1, "weight_decay": 0}],
    },
    "skip non-finite": {"nonfinite": "skip"},
    "clip by norm": {"clip": 1.0},
    "adaptive clipping": {"clip": {"adaptive": 0.01}},
    "accumulate, per window of 2": {"accumulate": 2},
    "bfloat16 state": {"state_dtype": "bfloat16"},
    "int8 state": {"state_dtype": "int8"},
    "int8 state for matrices": {"groups": [{"min_ndim": 2, "state_dtype": "int8"}]},
    "EMA": {"wrap": ["ema"]},
    "Lookahead": {"wrap": ["lookahead"]},
    "cautious": {"wrap": ["cautious"]},
    "Schedule-Free AdamW": {"optimizer": "schedule_free_adamw"},
    "Prodigy": {"optimizer": "prodigy"},
}


def with_gradients(make):
    model = make()
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    return model


def stepper(backend, spec, model):
    """A function that takes one whole update."""
    arrays = {name: p.detach().numpy() for name, p in model.named_parameters()}
    grads = {name: p.grad.numpy() for name, p in model.named_parameters()}
    if backend == "pytorch":
        step = of.build(spec, model).step
    elif backend == "numpy":
        step = partial(of.build(spec, arrays).step, grads)
    else:
        chainer = of.backends.chainer and sys.modules["chainer"]
        link = chainer.Link()
        with link.init_scope():
            for name, array in arrays.items():
                setattr(link, name.replace(".", "_"), chainer.Parameter(array))
                getattr(link, name.replace(".", "_")).grad = grads[name]
        step = of.build(spec, link).update
    return (lambda: (step(), step())) if "accumulate" in spec else step


def features():
    small, large = (with_gradients(make) for make in MODELS.values())
    columns = {
        "PyTorch, GRU of 0.1M": ("pytorch", small),
        "Chainer, GRU": ("chainer", small),
        "NumPy, GRU": ("numpy", small),
        "PyTorch, decoder of 14M": ("pytorch", large),
    }
    times = []
    for backend, model in columns.values():
        steps = {}
        for name, keys in FEATURES.items():
            with suppress(of.OptFactoryError):  # So that an earlier release can be timed.
                steps[name] = stepper(backend, {"optimizer": "adamw"} | keys, model)
        times.append(race(steps, 2))
    print_head("ms per update", *columns)
    for name in times[0]:
        print_row(name, *[f"{column[name] * 1e3:.2g}" for column in times])


def rules():
    """The array engine is what runs without Numba."""
    print_head("times faster than `foreach`: fused, array", *MODELS)
    models = [with_gradients(make) for make in MODELS.values()]
    for name in ("SGD", "AdamW", "Adadelta"):
        row, options = [], {"lr": 1e-6} | ({"momentum": 0.9} if name == "SGD" else {})
        for model in models:
            steps = {e: of.build(name, model, engine=e, **options).step for e in ("fused", "array")}
            peer = getattr(torch.optim, name)(model.parameters(), foreach=True, **options)
            times = race(steps | {"peer": peer.step})
            row.append(", ".join(f"{times['peer'] / times[engine]:.2f}x" for engine in steps))
        print_row(name, *row)


def housekeeping():
    print_head("ms: ours, torch.optim's", *MODELS)
    rows = {}
    for make in MODELS.values():
        model = with_gradients(make)
        makers = (
            partial(of.build, "adamw", model),
            lambda m=model: torch.optim.AdamW(m.parameters()),
        )

        def jobs(build):
            (opt := build()).step()
            saved = copy.deepcopy(opt.state_dict())
            torch.save(saved, file := io.BytesIO())

            def resume():
                file.seek(0)
                opt.load_state_dict(torch.load(file))

            return {
                "build and first step": lambda: build().step(),
                "`state_dict`": opt.state_dict,
                "`state_dict` and `torch.save`": lambda: torch.save(opt.state_dict(), io.BytesIO()),
                "`load_state_dict`": lambda: opt.load_state_dict(saved),
                "`torch.load` and `load_state_dict`": resume,
            }

        ours, peer = map(jobs, makers)
        for job in ours:
            times = race({"ours": ours[job], "peer": peer[job]})
            rows.setdefault(job, []).append(", ".join(f"{t * 1e3:.3g}" for t in times.values()))
    for job, cells in rows.items():
        print_row(job, *cells)


PROGRAM = """
import time, torch
(param := torch.zeros(8, requires_grad=True)).grad = torch.ones(8)
for line in {lines}:
    start = time.perf_counter()
    exec(line)
    print(time.perf_counter() - start)
"""
PROGRAMS = (
    ["import optfactory as of", "opt = of.build('adamw', [param])", "opt.step()"],
    ["from optfactory import optim", "opt = optim.AdamW([param])"],
    ["opt = torch.optim.AdamW([param])"],
)
COMMANDS = (
    *("--help", "list", "describe adam", "schema", "explain recipe.yaml", "convert espnet2.yaml"),
    *("check cosine --backend numpy", "plugins", "plugins --load"),
)


def starts():
    """Each is the best of three new processes, so bytecode and kernels are cached."""
    env = {k: x for k, x in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as folder:

        def python(*arguments, check=True):
            started, command = time.perf_counter(), [sys.executable, *arguments]
            done = subprocess.run(command, cwd=folder, env=env, check=check, capture_output=True)
            return time.perf_counter() - started, done.stdout

        print_head("After `import torch`, in turn", "seconds")
        for lines in PROGRAMS:
            with suppress(subprocess.CalledProcessError):  # An earlier release has no `optim`.
                runs = [python("-c", PROGRAM.format(lines=lines))[1].split() for _ in range(3)]
                for line, *times in zip(lines, *runs, strict=True):
                    print_row(f"`{line}`", f"{min(map(float, times)):.3f}")
        Path(folder, "recipe.yaml").write_text(f"optimizer: adamw\nschedule: {COSINE}")
        Path(folder, "espnet2.yaml").write_text("optim: adam\nscheduler: warmuplr")
        print_head("optfactory ...", "seconds")
        for command in COMMANDS:
            # `plugins` exits with 1 if an installed plugin has a fault.
            run = partial(
                python, "-m", "optfactory", *command.split(), check="plugins" not in command
            )
            seconds = min(run()[0] for _ in range(3))
            print_row(f"`{command}`", f"{seconds:.2f}")


if __name__ == "__main__":
    for section in sys.argv[1:] or ["features", "rules", "housekeeping", "starts"]:
        globals()[section]()
