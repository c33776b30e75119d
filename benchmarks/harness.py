"""Model shapes, and a timer that interleaves the contenders so that they share any noise."""

import statistics
import sys
import time
from importlib import import_module, util


def _resnet18():
    shapes, channels = [(64, 3, 7, 7), (64,), (64,)], 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        norm = [(width,), (width,)]
        shapes += [(width, channels, 3, 3), *norm, (width, width, 3, 3), *norm]
        if width != channels:
            shapes += [(width, channels, 1, 1), *norm]
        channels = width
    return [*shapes, (1000, 512), (1000,)]


def _transformer(width=512, layers=8):
    dense = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [*dense, *[shape[:1] for shape in dense], *[(width,)] * 4] * layers


MODELS = {
    "tiny MLP": [(64, 64), (64,), (100, 64), (100,), (10, 100), (10,)],
    "LoRA": [(8, 768), (768, 8)] * 72,
    "600 small": [(32, 32), (32,)] * 300,
    "ResNet-18": _resnet18(),
    "transformer": _transformer(),
    "embedding": [(50_000, 512)],
}
GPT2 = [(50_257, 768), (1024, 768), *_transformer(768, 12), (768,), (768,)]


def timm(name, module=None):
    """One of timm's optimizers, without running its `__init__` files, which need torchvision."""
    for package in ("timm", "timm.optim"):
        sys.modules.setdefault(package, util.module_from_spec(util.find_spec(package)))
    return getattr(import_module(f"timm.optim.{module or name.lower()}"), name)


def race(contenders, seconds=0.5, before=lambda name: None):
    """Return each contender's median seconds per call. `before` runs untimed ahead of each."""
    times = {name: [] for name in contenders}
    for name, run in contenders.items():
        for _ in range(2):
            before(name)
            run()
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < deadline:
        rounds += 1
        for name, run in contenders.items():
            # A short burst: its later calls find the caches as a training loop would leave them.
            burst = time.perf_counter() + 0.01
            while True:
                before(name)
                started = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - started)
                if time.perf_counter() > burst:
                    break
    return {name: statistics.median(own) for name, own in times.items()}


def jitted_step(tx, params, state, grads):
    """A function that takes one Optax step. It donates `params` and `state`."""
    import jax
    import optax

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled, carry = jax.jit(step, donate_argnums=(0, 1)), [params, state]

    def take():
        carry[:] = jax.block_until_ready(compiled(*carry, grads))

    return take


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
