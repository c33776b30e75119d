"""Check that a change keeps every engine's results, bit for bit.

`same_bits.py FILE` records a digest of each run's weights and state, or compares with the record if
FILE exists. Record before the change, on the same machine. With TRITON_INTERPRET=1 it runs the
Triton kernels instead of the other engines.
"""

import hashlib
import json
import os
import sys
import warnings
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from drivers import ENGINES, slots_of  # noqa: E402

RULES = "adabelief adadelta adafactor adagrad adam adamax adamw lamb lars lion muon nadam radam"
SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}
CENTERED = {"name": "rmsprop", "centered": True, "momentum": 0.5}
FULL = {
    "optimizer": {"name": "adamw", "lr": 0.02},
    "schedule": {"name": "cosine", "warmup_steps": 2, "total_steps": 9},
    "schedules": {"beta1": {"name": "linear", "total_steps": 20}},
    "groups": [{"max_ndim": 1, "weight_decay": 0, "lr_scale": 0.5}],
    "clip": {"norm": 0.1},
    "accumulate": 2,
}
RECIPES = {
    **{name: {"optimizer": name} for name in RULES.split()},
    "sgd": {"optimizer": SGD},
    "maximize": {"optimizer": {"name": "adam", "maximize": True, "amsgrad": True}},
    "full": FULL,
    "full lamb": FULL | {"optimizer": {"name": "lamb", "weight_decay": 0.1}},
    "each": {"optimizer": "adam", "clip": {"tensor_norm": 0.5, "p": 3}, "accumulate": 3},
    "largest": {"optimizer": SGD, "clip": {"norm": 0.5, "p": "inf"}},
    "sum": {"optimizer": SGD, "clip": {"norm": 0.5, "p": 1}},
    "value": {"optimizer": CENTERED, "clip": {"value": 0.5}},
    **{f"adamw {code}": FULL | {"state_dtype": code} for code in ("bfloat16", "int8")},
    **{f"centered {c}": {"optimizer": CENTERED, "state_dtype": c} for c in ("bfloat16", "int8")},
}
OTHER_DTYPES = ("full", "lamb", "muon", "adamw int8")
SHAPES = {"a.kernel": (9, 7), "b.kernel": (9, 7), "c": (5,), "d": (), "e": (3, 4, 2), "f": (0, 2)}


def digest(backend, recipe, dtype, large):
    """Seven steps, of which one lacks a gradient and, under clipping, one holds a NaN."""
    random, shapes = np.random.default_rng(0), SHAPES | {"large": large}
    given = "float64" if dtype == "float64" else "float32"

    def draw():
        return {name: np.array(random.normal(size=shape), given) for name, shape in shapes.items()}

    driver = backend(recipe, draw(), dtype)
    for step in range(7):
        grads = draw()
        if step == 2:
            del grads["c"]
        if step == 4 and "clip" in recipe:
            grads["e"][0] = np.nan
        driver.step(grads)
    driver.flush()
    slots = {f"{name}:{k}": x for name, own in slots_of(driver).items() for k, x in own.items()}
    arrays = sorted((driver.weights() | slots).items())
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for _, x in arrays)).hexdigest()


def runs():
    engines, large = ENGINES, (300, 301)
    if os.environ.get("TRITON_INTERPRET"):
        from optfactory.backends.pytorch import run

        run.accelerator_of = lambda params, capturable: params[0].device
        engines, large = {"triton": ENGINES["pytorch-fused"]}, (30, 41)
    for engine, backend in engines.items():
        others = {"pytorch": ["bfloat16", "float64"], "numpy": ["float16"], "jax": ["bfloat16"]}
        for name, recipe in RECIPES.items():
            if engine == "mlx" and "state_dtype" in recipe:
                continue
            for dtype in [
                "float32",
                *(others.get(backend.name, ()) if name in OTHER_DTYPES else ()),
            ]:
                yield f"{engine}, {name}, {dtype}", digest(backend, recipe, dtype, large)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    path, found = Path(sys.argv[1]), dict(runs())
    if not path.exists():
        path.write_text(json.dumps(found, indent=1))
    changed = [name for name, old in json.loads(path.read_text()).items() if found[name] != old]
    print(*changed, f"{len(changed)} of {len(found)} runs differ from the record.", sep="\n")
    sys.exit(bool(changed))
