"""Step and compile time of the JAX and Keras backends, against Optax's and Keras's own.

Run: python benchmarks/traced.py jax|keras [TEXT], for the cases whose names hold the text.
"""

import os
import sys
import time
from functools import partial

import harness
import jax
import numpy as np

import optfactory as of

RECIPE = {
    "optimizer": {"name": "adamw", "lr": 1e-3},
    "schedule": {"name": "cosine", "warmup_steps": 10, "total_steps": 1000},
    "groups": [{"max_ndim": 1, "weight_decay": 0}],
    "clip": {"norm": 1.0},
}
BLOCK = [(256, 768), (768,), (256, 256), (256,), (256, 1024), (1024,), (1024, 256), (256,)]
MODELS = {
    "600 small": harness.MODELS["600 small"],
    "tiny MLP": harness.MODELS["tiny MLP"],
    "transformer, 5M": BLOCK * 6,
    "4 large, 16M": [(2048, 2048)] * 4,
    "8 matrices, 1.6M": BLOCK[::2] * 2,
}


def report(case, makers):
    """Each maker returns a function that takes one step, and compiles on its first call."""
    steps, first = {}, dict.fromkeys(makers, float("inf"))
    for _ in range(1 if "600" in case else 2):
        for name, make in makers.items():
            jax.clear_caches()  # Or the second would use what the first traced.
            steps[name] = make()
            start = time.perf_counter()
            steps[name]()
            first[name] = min(first[name], time.perf_counter() - start)
    ours, peer = (1e3 * seconds for seconds in harness.race(steps, seconds=2).values())
    figures = ours, peer, ours / peer, first["ours"], first["peer"], first["ours"] / first["peer"]
    harness.print_row(case, *(f"{figure:.2f}" for figure in figures))


def jax_cases():
    import optax

    def stepper(shapes, make):
        rng = np.random.default_rng(0)
        params, grads = (
            jax.device_put(
                {f"l{i}": {"kernel": rng.standard_normal(s, "f4")} for i, s in enumerate(shapes)}
            )
            for _ in range(2)
        )
        tx = make(params)
        carry = [params, tx.init(params)]

        def step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        compiled = jax.jit(step, donate_argnums=(0, 1))

        def run():
            carry[:] = jax.block_until_ready(compiled(*carry, grads))

        return run

    def optax_recipe(params):
        rate = optax.warmup_cosine_decay_schedule(1e-4, 1e-3, 10, 1000)
        mask = jax.tree.map(lambda x: x.ndim > 1, params)
        chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, mask=mask))
        return optax.apply_if_finite(chain, 100)

    peers = {
        "adamw": lambda _: optax.adamw(1e-3),
        "recipe": optax_recipe,
        "lamb": lambda _: optax.lamb(1e-3),
        "lars": lambda _: optax.lars(1.0),
        "adafactor": lambda _: optax.adafactor(1e-2),
        "muon": lambda _: optax.contrib.muon(1e-3, weight_decay=0.1),
    }
    cases = [("adamw", model) for model in list(MODELS)[:4]] + [("recipe", "transformer, 5M")]
    cases += [(name, "8 matrices, 1.6M") for name in list(peers)[2:]]
    # JAX's start-up is charged to neither side.
    stepper([(3, 3)], peers["adamw"])()
    stepper([(3, 3)], lambda params: of.build("adamw", params))()
    for name, model in cases:
        makes = {
            "ours": partial(of.build, RECIPE if name == "recipe" else name),
            "peer": peers[name],
        }
        yield f"{name}, {model}", {k: partial(stepper, MODELS[model], m) for k, m in makes.items()}


def keras_cases():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    def fitter(depth, width, make):
        layers = [keras.layers.Dense(width, "tanh") for _ in range(depth)]
        model = keras.Sequential([keras.Input((width,)), *layers])
        model.compile(make(model), "mse")
        x = np.random.default_rng(0).standard_normal((8 * 20, width), "f4")
        return lambda: model.fit(x, x, batch_size=8, shuffle=False, verbose=0)

    peers = {
        "adamw": keras.optimizers.AdamW,
        "lamb": keras.optimizers.Lamb,
        "adafactor": keras.optimizers.Adafactor,
        "muon": keras.optimizers.Muon,
    }
    fitter(1, 2, lambda _: peers["adamw"]())()
    fitter(1, 2, lambda model: of.build("adamw", model))()
    cases = [("adamw", 60, 32), ("adamw", 4, 768)] + [(name, 4, 192) for name in list(peers)[1:]]
    for name, depth, width in cases:
        makes = {"ours": partial(of.build, name), "peer": lambda _, name=name: peers[name]()}
        makers = {side: partial(fitter, depth, width, make) for side, make in makes.items()}
        yield f"{name}, 20 steps of {depth} layers of {width}", makers


if __name__ == "__main__":
    framework, wanted = (*sys.argv[1:], "jax")[0], "".join(sys.argv[2:])
    harness.print_head(
        "Case", "Ours, ms", "Peer, ms", "Ratio", "Our first call, s", "Peer's, s", "Ratio"
    )
    for case, makers in {"jax": jax_cases, "keras": keras_cases}[framework]():
        if wanted in case:
            report(case, makers)
