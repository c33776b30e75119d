"""Train with compact state, and compare with float32 state."""

import numpy as np

from optfactory.core.bound_rule import STATE_ERRORS
from optfactory.core.hyperparameters import Settings
from optfactory.core.slots import BLOCK
from optfactory.factory import build
from optfactory.recipe.loading import load_recipe
from optfactory.rules import Array
from optfactory.testing.conformance.trials import ConformanceError, Spec

STEPS = 400
"""Enough for an average that decays by 0.99 to forget its start."""
LIMITS = {"bfloat16": 0.05, "int8": 0.25}
"""Of the distance moved."""
_ADVICE = (
    "A slot is rounded after each update, by about {:.0%}. So keep a small difference in a slot of "
    "its own, and give a slow average of signed values Slot(decay=...)."
)


def gradient_streams(steps: int) -> dict[str, Array]:
    """Each kind of gradient, with a row for each update. A row fills one block of int8 state."""
    random = np.random.default_rng(0)
    mean, noise = random.normal(size=BLOCK), random.normal(size=(steps, BLOCK))
    return {
        "noisy": mean / 2 + noise,
        "steady": mean * (1 + noise / 10),
        "sparse": (mean + noise) * (random.random(noise.shape) < 0.02),
        "widely scaled": (mean / 2 + noise) * np.geomspace(1e-4, 1, BLOCK),
    }


def expect_compact_agreement(spec: Spec, steps: int = STEPS) -> None:
    """Each code must end near float32 state, on each kind of gradient."""
    plain = load_recipe(spec, allow_imports=True)
    if not Settings(plain, plain.optimizer).bound.present:
        return
    streams = gradient_streams(steps)
    grads = np.stack(list(streams.values()), 1).astype("float32")

    def moved(state_dtype: str) -> Array:
        weights = {"w": np.zeros_like(grads[0])}
        recipe = load_recipe({**spec, "state_dtype": state_dtype}, allow_imports=True)
        opt = build(recipe, weights, engine="array")
        for grad in grads:
            opt.step({"w": grad})
        return weights["w"].astype(float)

    expected = moved("float32")
    for code, limit in LIMITS.items():
        for kind, got, wanted in zip(streams, moved(code), expected, strict=True):
            gap, distance = np.linalg.norm(got - wanted), np.linalg.norm(wanted)
            if np.isfinite(distance) and not gap <= limit * distance:
                raise ConformanceError(
                    f"With {code} state and {kind} gradients, the weights end {gap:.3g} away from "
                    f"where float32 state takes them, which is {distance:.3g} from the start. "
                    + _ADVICE.format(STATE_ERRORS[code])
                )
