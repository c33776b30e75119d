"""Time and size of an AdamW step with 16-bit weights and compact state, beside PyTorch or Optax.

Usage: python benchmarks/precision.py [jax] [millions of values]
"""

import statistics
import sys
import time

import torch

import optfactory

ROUNDS = 15
CASES = [
    (weights, state, "int16")
    for weights in ("float32", "bfloat16")
    for state in (None, "float32", "bfloat16", "int8")
]
CASES += [("bfloat16", x, y) for x in ("float32", "int8") for y in ("int8", "stochastic")]


def make(weights, state, compensation, tensors):
    """`state` None stands for PyTorch's fused AdamW, whose state has the weights' dtype."""
    dtype = getattr(torch, weights)
    params = [torch.nn.Parameter(torch.randn(1000, 1000).to(dtype)) for _ in range(tensors)]
    for param in params:
        param.grad = torch.randn(param.shape).to(dtype)
    if state is None:
        return torch.optim.AdamW(params, fused=True)
    return optfactory.build(
        "adamw", params, state_dtype=state, compensation=compensation, engine="fused"
    )


def bytes_per_value(optimizer):
    size = sum(array.nbytes for state in optimizer.state.values() for array in state.values())
    return size / sum(param.numel() for param in optimizer.state)


def median_seconds(steps):
    seconds = {case: [] for case in steps}
    for _ in range(2 + ROUNDS):
        for case, step in steps.items():
            time.sleep(0.02)  # PyTorch's threads spin for a while after its turn.
            started = time.perf_counter()
            step()
            seconds[case].append(time.perf_counter() - started)
    return {case: statistics.median(times[2:]) for case, times in seconds.items()}


def on_jax(tensors):
    import jax
    import optax

    keys = jax.random.split(jax.random.key(0), tensors)
    grads = [jax.random.normal(key, (1000, 1000)) for key in keys]

    def stepper(tx):
        def step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        compiled = jax.jit(step, donate_argnums=(0, 1))
        carry = [[grad + 1 for grad in grads], tx.init(grads)]

        def take():
            carry[:] = jax.block_until_ready(compiled(*carry, grads))

        return take

    steps = {"`optax.adamw`": stepper(optax.adamw(1e-3))}
    for state in ("float32", "bfloat16", "int8"):
        tx = optfactory.build("adamw", grads, state_dtype=state)
        steps[f"`state_dtype: {state}`"] = stepper(tx)
    medians = median_seconds(steps)
    print(f"{tensors}M float32 values, jax {jax.__version__} on {jax.default_backend()}\n")
    print("| Optimizer | Step, ms | Against our float32 |")
    print("|---|---|---|")
    for label, median in medians.items():
        print(
            f"| {label} | {median * 1e3:.1f} | {median / medians['`state_dtype: float32`']:.2f}x |"
        )


def on_pytorch(tensors):
    optimizers = {case: make(*case, tensors) for case in CASES}
    medians = median_seconds({case: optimizer.step for case, optimizer in optimizers.items()})
    print(f"{tensors}M values, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Weights | Optimizer | State, bytes a value | Step, ms | Against our float32 |")
    print("|---|---|---|---|---|")
    for (weights, state, compensation), median in medians.items():
        label = f"`state_dtype: {state}`" if state else "`torch.optim.AdamW(fused=True)`"
        label += "" if compensation == "int16" else f", `compensation: {compensation}`"
        size = bytes_per_value(optimizers[weights, state, compensation])
        ratio = median / medians["float32", "float32", "int16"]
        print(f"| {weights} | {label} | {size:.3f} | {median * 1e3:.1f} | {ratio:.2f}x |")


if __name__ == "__main__":
    sizes = [int(word) for word in sys.argv[1:] if word != "jax"]
    (on_jax if "jax" in sys.argv else on_pytorch)(sizes[0] if sizes else 25)
