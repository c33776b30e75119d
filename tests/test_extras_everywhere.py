"""One run of MARS or NorMuon, from optfactory-extras, goes through all six backends."""

import pytest
from arrays import assert_close, draw
from drivers import BACKENDS

import optfactory as of
from optfactory.testing.conformance.rules import agreement_check

SHAPES = {"a": (4, 6), "b": (4, 6), "conv": (5, 2, 3), "bias": (4,)}


@pytest.mark.parametrize("name", ["mars", "normuon"])
def test_a_run_moves_from_backend_to_backend(name, tmp_path):
    recipe = {"optimizer": {"name": name, "lr": 0.02, "weight_decay": 0.1}}
    weights, path = draw(SHAPES, 0, "f4"), tmp_path / "state"
    unbroken = BACKENDS["numpy"](recipe, draw(SHAPES, 0, "f4"))
    for leg, backend in enumerate([*BACKENDS.values(), BACKENDS["pytorch"]]):
        driver = backend(recipe, weights)
        if leg:
            driver.write(of.load_state, path)
        for step in 1, 2:
            for each in driver, unbroken:
                each.step(draw(SHAPES, 2 * leg + step, "f4", 0.1 * step))
        driver.read(of.save_state, path)
        weights = {key: x.astype("f4") for key, x in driver.weights().items()}
        assert_close(weights, unbroken.weights(), 0, 2e-6)


@pytest.mark.parametrize("name", ["mars", "normuon"])
def test_conformance_on_mlx(name):
    agreement_check(name, "mlx")()
