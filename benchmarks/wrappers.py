"""Prodigy, `cautious` and `ema` against their peers: python benchmarks/wrappers.py [torch] [jax]"""

import sys
import time
from functools import partial

from harness import MODELS, print_head, print_row, race, timm

import optfactory as of

SIZES = ("tiny MLP", "600 small", "ResNet-18", "transformer")
RECIPES = {
    "prodigy": {"optimizer": "prodigy"},
    "cautious AdamW": {"optimizer": "adamw", "wrap": "cautious"},
    "AdamW, ema": {"optimizer": "adamw", "wrap": "ema"},
}


def on_torch():
    import prodigyopt
    import torch

    adamw = timm("AdamWLegacy", "adamw")

    def averaged(params):
        opt, average = torch.optim.AdamW(params, fused=True), [p.detach().clone() for p in params]
        return torch.no_grad()(lambda: (opt.step(), torch._foreach_lerp_(average, params, 1e-3)))

    peers = {
        "prodigy": [lambda params: prodigyopt.Prodigy(params).step],
        "cautious AdamW": [
            lambda params, x=x: adamw(params, caution=True, foreach=x).step for x in (0, 1)
        ],
        "AdamW, ema": [averaged],
    }

    def stepper(make, shapes):
        params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        return make(params)

    def ours(recipe, engine, params):
        # Under steady gradients Prodigy's rate would grow until it overflowed.
        limit = {"growth_rate": 1.0} if recipe["optimizer"] == "prodigy" else {}
        return of.build(recipe, params, engine=engine, **limit).step

    print_head("PyTorch: fused, array", *SIZES)
    for name, recipe in RECIPES.items():
        makers = [partial(ours, recipe, "fused"), partial(ours, recipe, "array"), *peers[name]]
        cells = []
        for size in SIZES:
            steps = {i: stepper(make, MODELS[size]) for i, make in enumerate(makers)}
            fused, array, *others = race(steps, seconds=1).values()
            cells.append(f"{min(others) / fused:.2f}x, {min(others) / array:.2f}x")
        print_row(name, *cells)


def on_jax():
    import jax
    import numpy as np
    import optax

    def average(updates, state, params):
        return updates, optax.incremental_update(optax.apply_updates(params, updates), state, 1e-3)

    ema = optax.GradientTransformation(lambda params: params, average)
    peers = {
        "prodigy": optax.contrib.prodigy(),
        "AdamW, ema": optax.chain(optax.adamw(1e-3), ema),
    }

    def stepper(make, shapes):
        draw = np.random.default_rng(0).standard_normal
        params, grads = ([jax.numpy.array(draw(x, "float32")) for x in shapes] for _ in "pg")
        tx = make(params)
        carry = [params, jax.tree.map(jax.numpy.copy, tx.init(params))]

        @partial(jax.jit, donate_argnums=(0, 1))
        def update(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        def step():
            carry[:] = jax.block_until_ready(update(*carry, grads))

        started = time.perf_counter()
        step()
        return step, time.perf_counter() - started

    print_head("JAX: step, first call", *SIZES)
    for name, peer in peers.items():
        cells = []
        for size in SIZES:
            makers = partial(of.build, RECIPES[name]), lambda _, peer=peer: peer
            (ours, first), (theirs, their_first) = (stepper(x, MODELS[size]) for x in makers)
            own, other = race({0: ours, 1: theirs}, seconds=1).values()
            cells.append(f"{other / own:.2f}x, {their_first / first:.2f}x")
        print_row(name, *cells)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("torch", "jax"):
        {"torch": on_torch, "jax": on_jax}[part]()
