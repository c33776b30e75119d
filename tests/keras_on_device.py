"""Keras on PyTorch, stepping the device's way. test_device.py runs it with KERAS_BACKEND=torch."""

import math

import numpy as np
import pytest
import torch
from device_checks import COSINE, RULES
from drivers import KerasDriver
from test_device import no_reads
from trajectories import error, problem

import optfactory as of
from optfactory.backends.keras import in_place

NAMES = "a.kernel", "a.bias"


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("rule", [0, 5, 8])
@pytest.mark.parametrize("more", [{}, {"schedule": COSINE, "clip": {"norm": 1}, "accumulate": 2}])
def test_equals_numpy_and_resumes_exactly_without_waiting(monkeypatch, rule, more):
    monkeypatch.setattr(in_place, "accelerator_of", lambda *_: torch.device("cpu"))
    weights, grads = problem([(4, 3), (3,)], 12, dtype="float32")
    if more:
        grads[6][1][0] = math.nan
    recipe, named = {"optimizer": RULES[rule], **more}, dict(zip(NAMES, weights, strict=True))
    stream = [dict(zip(NAMES, each, strict=True)) for each in grads]
    arrays = {name: w.copy() for name, w in named.items()}
    expected = of.build(recipe, arrays, engine="array")
    for each in stream:
        expected.step(each)

    driver = KerasDriver(recipe, named)
    driver.run(stream[:5])
    resumed = KerasDriver(recipe, driver.weights())
    resumed.opt.build(list(resumed.variables.values()))
    resumed.opt.set_weights([x.numpy() for x in driver.opt.variables])
    resumed.run(stream[5:])
    with no_reads():
        driver.run(stream[5:])
    assert error([*driver.weights().values()], [*arrays.values()], weights) < 1e-5
    np.testing.assert_equal(resumed.weights(), driver.weights())
    assert of.current_lr(driver.opt) == pytest.approx(of.current_lr(expected))
