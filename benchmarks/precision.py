"""Time and size of an AdamW step with 16-bit weights and compact state, beside PyTorch or Optax.

Usage: python benchmarks/precision.py [jax] [millions of values]
"""

import sys

import torch
from harness import jitted_step, print_head, print_row, race

import optfactory

SECONDS, SHAPE = 10, (1000, 1000)
TORCH = "`torch.optim.AdamW(fused=True)`"
CASES = [
    ("float32", None),
    ("float32", {}),
    ("float32", {"state_dtype": "bfloat16"}),
    ("float32", {"state_dtype": "int8"}),
    ("bfloat16", None),
    ("bfloat16", {}),
    ("bfloat16", {"state_dtype": "int8"}),
    ("bfloat16", {"state_dtype": "int8", "compensation": "int8"}),
    ("bfloat16", {"state_dtype": "int8", "compensation": "stochastic"}),
]
"""The weights' dtype, and the keywords of `build`. None stands for the framework's own AdamW."""


def label(settings):
    return ", ".join(f"`{key}: {value}`" for key, value in settings.items()) or "optfactory"


def on_pytorch(tensors):
    optimizers = {}
    for weights, settings in CASES:
        dtype = getattr(torch, weights)
        params = [torch.randn(SHAPE).to(dtype).requires_grad_() for _ in range(tensors)]
        for param in params:
            param.grad = torch.randn(SHAPE).to(dtype)
        if settings is None:
            optimizers[weights, TORCH] = torch.optim.AdamW(params, fused=True)
        else:
            opt = optfactory.build("adamw", params, engine="fused", **settings)
            optimizers[weights, label(settings)] = opt
    times = race({case: opt.step for case, opt in optimizers.items()}, SECONDS)
    print(f"{tensors}M values, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print_head("Weights", "Optimizer", "State, bytes a value", "Step, ms", "Speed-up over row 1")
    for case, opt in optimizers.items():
        size = sum(x.nbytes for state in opt.state.values() for x in state.values()) / tensors / 1e6
        speedup = times["float32", TORCH] / times[case]
        print_row(*case, f"{size:.3f}", f"{times[case] * 1e3:.1f}", f"{speedup:.2f}x")


def on_jax(tensors):
    import jax
    import optax

    grads = [jax.random.normal(key, SHAPE) for key in jax.random.split(jax.random.key(0), tensors)]

    def stepper(tx):
        return jitted_step(tx, [grad + 1 for grad in grads], tx.init(grads), grads)

    steps = {"`optax.adamw`": stepper(optax.adamw(1e-3))}
    for weights, settings in CASES:
        if weights == "float32" and settings is not None:
            steps[label(settings)] = stepper(optfactory.build("adamw", grads, **settings))
    times = race(steps, SECONDS)
    print(f"{tensors}M float32 values, jax {jax.__version__} on {jax.default_backend()}")
    print_head("Optimizer", "Step, ms", "Speed-up over row 1")
    for name, seconds in times.items():
        print_row(name, f"{seconds * 1e3:.1f}", f"{times['`optax.adamw`'] / seconds:.2f}x")


if __name__ == "__main__":
    sizes = [int(word) for word in sys.argv[1:] if word != "jax"]
    (on_jax if "jax" in sys.argv else on_pytorch)(sizes[0] if sizes else 25)
