"""Prodigy, Schedule-Free and the wrappers against their peers: wrappers.py [torch] [jax]"""

import runpy
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from harness import MODELS, jitted_step, print_head, print_row, race, timm

import optfactory as of

SIZES = ("tiny MLP", "600 small", "transformer")
CLIPPED = {"optimizer": "adamw", "wrap": "ema", "clip": {"norm": 1}}
RECIPES = {
    "Schedule-Free": {"optimizer": "schedule_free_adamw"},
    "prodigy": {"optimizer": "prodigy"},
    "cautious AdamW": {"optimizer": "adamw", "wrap": "cautious"},
    "AdamW, lookahead": {"optimizer": "adamw", "wrap": "lookahead"},
    "adaptive clip, AdamW": {"optimizer": "adamw", "clip": {"adaptive": 0.01}},
    "clip, AdamW, ema": CLIPPED,
    "clip, AdamW, ema, bfloat16 state": CLIPPED | {"state_dtype": "bfloat16"},
}


def on_torch():
    import prodigyopt
    import schedulefree
    import torch

    timm_folder = find_spec("timm").submodule_search_locations[0]
    adamw, lookahead = timm("AdamWLegacy", "adamw"), timm("Lookahead")
    agc = runpy.run_path(str(Path(timm_folder) / "utils" / "agc.py"))["adaptive_clip_grad"]
    torch_adamw = partial(torch.optim.AdamW, fused=True)

    def averaged(params):
        opt, average = torch_adamw(params), [param.detach().clone() for param in params]

        @torch.no_grad()
        def step():
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            opt.step()
            torch._foreach_lerp_(average, params, 1e-3)

        return step

    def schedule_free(params, foreach):
        opt = schedulefree.AdamWScheduleFree(params, foreach=foreach)
        opt.train()
        return opt.step

    def adaptive(params):
        opt = torch_adamw(params)
        return lambda: (agc(params), opt.step())

    peers = {
        "Schedule-Free": [partial(schedule_free, foreach=x) for x in (False, True)],
        "prodigy": [lambda params: prodigyopt.Prodigy(params).step],
        "cautious AdamW": [
            lambda params, x=x: adamw(params, caution=True, foreach=x).step for x in (0, 1)
        ],
        "AdamW, lookahead": [lambda params: lookahead(torch_adamw(params), k=5).step],
        "adaptive clip, AdamW": [adaptive],
        "clip, AdamW, ema": [averaged],
        "clip, AdamW, ema, bfloat16 state": [averaged],
    }

    def stepper(make, shapes):
        params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        step = make(params)
        # Lookahead's steps differ in cost, so a round is its whole cycle.
        return (lambda: [step() for _ in range(5)]) if "lookahead" in name else step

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
        "Schedule-Free": optax.contrib.schedule_free_adamw(),
        "prodigy": optax.contrib.prodigy(),
        "adaptive clip, AdamW": optax.chain(optax.adaptive_grad_clip(0.01), optax.adamw(1e-3)),
        "clip, AdamW, ema": optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3), ema),
    }

    def stepper(make, shapes):
        draw = np.random.default_rng(0).standard_normal
        params, grads = ([jax.numpy.array(draw(x, "float32")) for x in shapes] for _ in "pg")
        tx = make(params)
        step = jitted_step(tx, params, jax.tree.map(jax.numpy.copy, tx.init(params)), grads)
        started = time.perf_counter()
        step()
        return step, time.perf_counter() - started

    print_head("JAX: step, first call", *SIZES[::2])
    for name, peer in peers.items():
        cells = []
        for size in SIZES[::2]:
            makers = partial(of.build, RECIPES[name]), lambda _, peer=peer: peer
            (ours, first), (theirs, their_first) = (stepper(x, MODELS[size]) for x in makers)
            own, other = race({0: ours, 1: theirs}, seconds=1).values()
            cells.append(f"{other / own:.2f}x, {their_first / first:.2f}x")
        print_row(name, *cells)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("torch", "jax"):
        {"torch": on_torch, "jax": on_jax}[part]()
