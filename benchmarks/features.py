"""What each feature costs, on two models that no other benchmark uses.

python benchmarks/features.py [features rules housekeeping commands]
"""

import copy
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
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
    "schedule": {"schedule": COSINE},
    "groups and a schedule": {
        "schedule": COSINE,
        "groups": [{"match": f"*{i}*", "lr_scale": 0.9**i, "optional": True} for i in range(6)]
        + [{"max_ndim": 1, "weight_decay": 0}],
    },
    "clip by norm": {"clip": 1.0},
    "clip by value": {"clip": {"value": 1.0}},
    "clip each tensor": {"clip": {"tensor_norm": 1.0}},
    "skip non-finite": {"nonfinite": "skip"},
    "accumulate, per window of 2": {"accumulate": 2},
    "bfloat16 state": {"state_dtype": "bfloat16"},
    "int8 state": {"state_dtype": "int8"},
}


def with_gradients(make):
    model = make()
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    return model


def stepper(backend, spec, model, **keywords):
    """A function that takes one whole update."""
    arrays = {name: p.detach().numpy() for name, p in model.named_parameters()}
    grads = {name: p.grad.numpy() for name, p in model.named_parameters()}
    if backend == "pytorch":
        step = of.build(spec, model, **keywords).step
    elif backend == "numpy":
        step = partial(of.build(spec, arrays, **keywords).step, grads)
    else:
        chainer = of.backends.chainer and sys.modules["chainer"]
        link = chainer.Link()
        with link.init_scope():
            for name, array in arrays.items():
                setattr(link, name.replace(".", "_"), chainer.Parameter(array))
                getattr(link, name.replace(".", "_")).grad = grads[name]
        step = of.build(spec, link, **keywords).update
    return (lambda: (step(), step())) if "accumulate" in spec else step


def features():
    for name, make in MODELS.items():
        model, columns = with_gradients(make), []
        for backend in ("pytorch", "chainer", "numpy"):
            specs = {"AdamW alone": {}, **FEATURES}
            steps = {
                k: stepper(backend, {"optimizer": "adamw"} | v, model) for k, v in specs.items()
            }
            for convention in ("chainer", "optax", "keras", "mlx"):
                steps[f"convention {convention}"] = stepper(
                    backend, "adamw", model, convention=convention
                )
            columns.append(race(steps, 2))
        print_head(f"{name}: ms per update", "pytorch", "chainer", "numpy")
        for feature in columns[0]:
            print_row(feature, *[f"{column[feature] * 1e3:.3g}" for column in columns])


def rules():
    """The array engine is what runs on a GPU by default, and without Numba."""
    print_head("times faster than `foreach`: fused, array", *MODELS)
    models = [with_gradients(make) for make in MODELS.values()]
    for name in "SGD Adam AdamW Adadelta Adagrad RMSprop Adamax NAdam RAdam".split():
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
            scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9999)
            return {
                "build and first step": lambda: build().step(),
                "step with a torch scheduler": lambda: (opt.step(), scheduler.step()),
                "state_dict": opt.state_dict,
                "load_state_dict": lambda: opt.load_state_dict(saved),
                "zero_grad in place": partial(opt.zero_grad, False),
                "zero_grad": opt.zero_grad,
            }

        ours, peer = map(jobs, makers)
        for job in ours:
            times = race({"ours": ours[job], "peer": peer[job]})
            rows.setdefault(job, []).append(", ".join(f"{t * 1e3:.3g}" for t in times.values()))
    for job, cells in rows.items():
        print_row(job, *cells)


CONFIGS = {
    "recipe": "optimizer: {name: adamw, lr: 1e-3}\nschedule: {name: cosine, total_steps: 1000}\n",
    "espnet1": "opt: adadelta\neps-decay: 0.01\n",
    "espnet2": "optim: adam\noptim_conf: {lr: 0.002}\nscheduler: warmuplr\n",
    "huggingface": "learning_rate: 2e-5\nlr_scheduler_type: cosine\nmax_steps: 1000\n",
    "deepspeed": "train_batch_size: 8\noptimizer: {type: Adam, params: {lr: 0.001}}\n"
    "gradient_accumulation_steps: 1\n",
    "timm": "opt: sgd\nlr: 0.1\nsched: cosine\nepochs: 10\n",
    "keras": "class_name: Adam\nconfig: {learning_rate: 0.001}\n",
    "hydra": "optimizer: {_target_: torch.optim.Adam, lr: 0.001}\n",
    "lightning": "optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.001}}\n",
    "torchtune": "optimizer: {_component_: torch.optim.AdamW, lr: 0.001}\n",
}


def commands():
    with tempfile.TemporaryDirectory() as folder:
        print_head("load_recipe, ms", "short file", "with 1,000 keys of the model's")
        rng = np.random.default_rng(0)
        filler = "model:\n" + "".join(f"  key{i}: {rng.random()}\n" for i in range(1000))
        for name, text in CONFIGS.items():
            files = {Path(folder, f"{name}.yaml"): text}
            if name != "recipe":
                files[Path(folder, f"{name}-long.yaml")] = text + filler
            for path, content in files.items():
                path.write_text(content)
            lengths = {"total_steps": 1000, "steps_per_epoch": 100}
            times = race({path: partial(of.load_recipe, path, **lengths) for path in files}, 0.2)
            print_row(name, *[f"{seconds * 1e3:.3g}" for seconds in times.values()])
        print_head("optfactory ...", "seconds")
        for command in (
            *("--help", "list", "describe adam", "plugins", "schema"),
            *("explain recipe.yaml", "convert espnet2.yaml"),
        ):
            times = []
            for _ in range(3):
                started = time.perf_counter()
                program = [sys.executable, "-m", "optfactory", *command.split()]
                subprocess.run(program, cwd=folder, check=True, capture_output=True)
                times.append(time.perf_counter() - started)
            print_row(f"`{command}`", f"{statistics.median(times):.2f}")


if __name__ == "__main__":
    for section in sys.argv[1:] or ["features", "rules", "housekeeping", "commands"]:
        globals()[section]()
