"""Rules and wrappers that keep weights or sums resume exactly, and move between backends."""

from itertools import pairwise

import pytest
from arrays import assert_close, assert_same, draw
from drivers import BACKENDS
from test_wrappers import EMA, evaluated, trained

import optfactory as of

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

SHAPES = {"a": (6, 4), "b": (7,)}
START = draw(SHAPES, 0, "float32")
GRADS = [draw(SHAPES, seed, "float32") for seed in range(1, 13)]
WRAP = ["cautious", {"name": "lookahead", "k": 3}, EMA]
# Prodigy's rate would magnify the rounding of a beta to float32.
RECIPES = {
    "schedule_free": {"optimizer": {"name": "schedule_free_adamw", "lr": 0.1, "warmup_steps": 5}},
    "wrapped prodigy": {
        "optimizer": {"name": "prodigy", "d0": 0.1, "d_coef": 2, "betas": (0.5, 0.75)},
        "wrap": WRAP,
        "clip": {"adaptive": 0.5},
    },
}


def resumed(backend, recipe, driver, path):
    driver.read(of.save_state, path)
    other = backend(recipe, driver.weights())
    other.write(of.load_state, path)
    return other


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_run_goes_through_every_backend_and_resumes_exactly_on_each(recipe, tmp_path):
    driver, path = BACKENDS["numpy"](recipe, START), tmp_path / "state"
    for backend, (start, stop) in zip(BACKENDS.values(), pairwise(range(0, 13, 2)), strict=True):
        unbroken = resumed(backend, recipe, driver, path)
        unbroken.step(GRADS[start])
        driver = resumed(backend, recipe, unbroken, path)
        for each in (unbroken, driver):
            each.step(GRADS[stop - 1])
        assert_same(driver.weights(), unbroken.weights())
        assert_same(evaluated(driver), evaluated(unbroken))
    expected = trained(BACKENDS["numpy"], recipe, GRADS, START)
    assert_close(driver.weights(), expected.weights(), 0, 1e-5)
    assert_close(evaluated(driver), evaluated(expected), 0, 1e-5)
