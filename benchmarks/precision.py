"""Time and size of an AdamW step with 16-bit weights and compact state, beside torch.optim.

Usage: python benchmarks/precision.py [millions of values]
"""

import statistics
import sys
import time

import torch

import optfactory

ROUNDS = 15
CASES = [
    (weights, state)
    for weights in ("float32", "bfloat16")
    for state in (None, "float32", "bfloat16", "int8")
]


def make(weights, state, tensors):
    """`state` None stands for PyTorch's fused AdamW, whose state has the weights' dtype."""
    dtype = getattr(torch, weights)
    params = [torch.nn.Parameter(torch.randn(1000, 1000).to(dtype)) for _ in range(tensors)]
    for param in params:
        param.grad = torch.randn(param.shape).to(dtype)
    if state is None:
        return torch.optim.AdamW(params, fused=True)
    return optfactory.build("adamw", params, state_dtype=state, engine="fused")


def bytes_per_value(optimizer):
    size = sum(array.nbytes for state in optimizer.state.values() for array in state.values())
    return size / sum(param.numel() for param in optimizer.state)


def main():
    tensors = int(sys.argv[1]) if len(sys.argv) > 1 else 25
    optimizers = {case: make(*case, tensors) for case in CASES}
    seconds = {case: [] for case in CASES}
    for _ in range(2 + ROUNDS):
        for case, optimizer in optimizers.items():
            time.sleep(0.02)  # PyTorch's threads spin for a while after its turn.
            started = time.perf_counter()
            optimizer.step()
            seconds[case].append(time.perf_counter() - started)
    medians = {case: statistics.median(times[2:]) for case, times in seconds.items()}
    print(f"{tensors}M values, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Weights | Optimizer | State, bytes a value | Step, ms | Against our float32 |")
    print("|---|---|---|---|---|")
    for (weights, state), median in medians.items():
        label = f"`state_dtype: {state}`" if state else "`torch.optim.AdamW(fused=True)`"
        size = bytes_per_value(optimizers[weights, state])
        ratio = median / medians["float32", "float32"]
        print(f"| {weights} | {label} | {size:.3f} | {median * 1e3:.1f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
