"""Each feature on JAX and Keras, beside Optax's and Keras's own optimizers.

python benchmarks/traced.py [jax groups keras] [--only TEXT]

A ratio is our time over the peer's. Where a framework lacks the feature, the peer is its AdamW.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from functools import partial

import numpy as np
from harness import jitted_step, print_head, print_row, race

import optfactory as of

BLOCK = [(256, 768), (768,), (256, 256), (256,), (256, 1024), (1024,), (1024, 256), (256,)]
MODELS = {"60 small tensors": [(32, 32), (32,)] * 30, "transformer, 3M": BLOCK * 4}
ADAMW = {"optimizer": "adamw"}
RECIPES = {
    "AdamW": ADAMW,
    "clip by norm": ADAMW | {"clip": 1.0},
    "adaptive clipping": ADAMW | {"clip": {"adaptive": 0.01}},
    "accumulate": ADAMW | {"accumulate": 2},
    "EMA": ADAMW | {"wrap": ["ema"]},
    "Lookahead": ADAMW | {"wrap": ["lookahead"]},
    "cautious": ADAMW | {"wrap": ["cautious"]},
    "bfloat16 state": ADAMW | {"state_dtype": "bfloat16"},
    "int8 state": ADAMW | {"state_dtype": "int8"},
    "Schedule-Free": "schedule_free_adamw",
    **{name: name.lower() for name in "Prodigy LAMB Adafactor Muon GaLore SOAP".split()},
}


def table(title, models, stepper, peers, unmatched, only=""):
    """Print a row for each recipe in `peers` and `unmatched`, whose peer is AdamW's.

    `stepper(model, make)` returns a function that takes a step, and compiles on its first call.
    """

    def started(model, make):
        start = time.perf_counter()
        (step := stepper(model, make))()
        return step, time.perf_counter() - start

    def twice(step):  # Under `accumulate`, only every other step updates.
        return lambda: (step(), step())

    def ours(name):
        return partial(of.build, RECIPES[name])

    for make in (ours("AdamW"), peers["AdamW"]):  # The framework's start-up counts for neither.
        for model in models.values():
            started(model, make)
    columns = [cell for model in models for cell in (f"{model}, ms", "Ratio")]
    print_head(title, "Peer", *columns, "First step, s", "Ratio")
    theirs = {}
    for name in (x for x in RECIPES if x in {*peers, *unmatched} and only in x):
        peer, cells = name if name in peers else "AdamW", []
        try:
            for label, model in models.items():
                own, first = started(model, ours(name))
                if (peer, label) not in theirs:
                    theirs[peer, label] = started(model, peers[peer])
                other, other_first = theirs[peer, label]
                mine, native = race({0: twice(own), 1: twice(other)}, 0.4).values()
                cells += [f"{mine / 2 * 1e3:.3g}", f"{mine / native:.2f}"]
        except of.OptFactoryError:  # So that an earlier release can be timed.
            continue
        firsts = f"{first:.1f}", f"{first / other_first:.1f}"
        print_row(name, "its own" if peer == name else peer, *cells, *firsts)


def jax_stepper(shapes, make):
    import jax

    def tree(rng):
        return {f"l{i}": {"kernel": rng.standard_normal(s, "f4")} for i, s in enumerate(shapes)}

    params, grads = (jax.device_put(tree(np.random.default_rng(seed))) for seed in (0, 1))
    tx = make(params)
    # Some of Optax's states hold the parameters themselves, which cannot be donated twice.
    return jitted_step(tx, jax.device_put(tree(np.random.default_rng(0))), tx.init(params), grads)


def on_jax(only):
    import optax
    from optax import contrib

    adamw = optax.adamw(1e-3)
    peers = {
        "AdamW": adamw,
        "clip by norm": optax.chain(optax.clip_by_global_norm(1.0), adamw),
        "adaptive clipping": optax.chain(optax.adaptive_grad_clip(0.01), adamw),
        "accumulate": optax.MultiSteps(adamw, 2),
        "EMA": optax.chain(adamw, optax.ema(0.999)),
        "Schedule-Free": contrib.schedule_free_adamw(1e-3),
        "Prodigy": contrib.prodigy(),
        "LAMB": optax.lamb(1e-3),
        "Adafactor": optax.adafactor(1e-2),
        "Muon": contrib.muon(1e-3, weight_decay=0.1),
        "GaLore": contrib.galore(1e-3),
    }
    makers = {name: lambda _, tx=tx: tx for name, tx in peers.items()}
    table("JAX, under jit", MODELS, jax_stepper, makers, RECIPES, only)


def start_with_groups(side):
    import optax

    count, shapes = 200, [(128, 256), (256,)] * 200
    layers = [{f"l{2 * i}", f"l{2 * i + 1}"} for i in range(count)]
    groups = [
        {"match": [f"{name}.*" for name in x], "lr_scale": 0.99**i} for i, x in enumerate(layers)
    ]
    rates = {i: optax.adamw(1e-3 * 0.99**i) for i in range(count)}
    makers = {
        "optfactory, one group": partial(of.build, ADAMW),
        "optfactory, 200 groups": partial(of.build, ADAMW | {"groups": groups}),
        "Optax, one group": lambda _: rates[0],
        "Optax, 200 groups": lambda params: optax.multi_transform(
            rates, {name: int(name[1:]) // 2 for name in params}
        ),
    }
    jax_stepper(shapes[:1], makers["optfactory, one group"])()
    start = time.perf_counter()
    (step := jax_stepper(shapes, makers[side]))()
    first, seconds = time.perf_counter() - start, race({0: step})[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print_row(side, f"{first:.1f}", f"{peak:.0f}", f"{seconds * 1e3:.3g}")


def with_groups(_):
    print_head("AdamW on 400 tensors, 7M", "First step, s", "Process's peak, MB", "Step, ms")
    for library in ("optfactory", "Optax"):
        for groups in ("one group", "200 groups"):
            subprocess.run([sys.executable, __file__, "--side", f"{library}, {groups}"], check=True)


def on_keras(only):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras
    from keras import optimizers

    def stepper(widths, make):
        layers = [keras.layers.Dense(width, "tanh") for width in widths]
        model = keras.Sequential([keras.Input(widths[:1]), *layers])
        model.compile(make(model), "mse")
        x = np.random.default_rng(0).standard_normal((8 * 50, widths[0]), "f4")
        return partial(model.fit, x, x, batch_size=8, shuffle=False, verbose=0)

    peers = {
        "AdamW": optimizers.AdamW,
        "clip by norm": partial(optimizers.AdamW, global_clipnorm=1.0),
        "accumulate": partial(optimizers.AdamW, gradient_accumulation_steps=2),
        "Schedule-Free": optimizers.ScheduleFreeAdamW,
        "LAMB": optimizers.Lamb,
        "Muon": optimizers.Muon,
    }
    makers = {name: lambda _, make=make: make() for name, make in peers.items()}
    models = {"16 layers of 32": [32] * 16, "4 layers of 256": [256] * 4}
    table(
        "Keras, an epoch of 50 batches",
        models,
        stepper,
        makers,
        ["EMA", "Prodigy", "int8 state"],
        only,
    )


if __name__ == "__main__":
    parts = {"groups": with_groups, "jax": on_jax, "keras": on_keras}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        start_with_groups(args.side)
    else:
        for part in args.parts:
            parts[part](args.only)
