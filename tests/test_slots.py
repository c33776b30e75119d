"""`get_slot` and `set_slot`, against the formulas and the snapshots of a whole state."""

import numpy as np
import pytest
import torch
from arrays import assert_close, assert_same, draw
from drivers import BACKENDS, on, slots_of

import optfactory as of

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

SHAPES = {"kernel": (30, 9), "b": (6, 4), "c": (7,), "d": (3, 2, 2), "e": ()}
START, GRADS = draw(SHAPES, 0, "float32"), draw(SHAPES, 1, "float32")


def get(driver, *arguments):
    return np.array(np.asarray(driver.read(of.get_slot, *arguments)), "float32")


@on(BACKENDS)
def test_a_written_slot_decides_the_next_step(backend):
    driver = backend({"optimizer": {"name": "sgd", "lr": 1, "momentum": 0.5}}, START)
    driver.step(GRADS)
    assert_same({name: get(driver, name, "momentum_buffer") for name in SHAPES}, GRADS)
    driver.write(of.set_slot, "kernel", "momentum_buffer", START["kernel"])
    driver.write(of.set_slot, "c", "momentum_buffer", driver.read(of.get_slot, "e", "step"))
    driver.write(of.set_slot, "d", "step", 5)
    before = driver.weights()
    driver.step(GRADS)
    buffers = GRADS | {"kernel": START["kernel"], "c": 1}
    assert_close(
        driver.weights(), {k: before[k] - GRADS[k] - buffers[k] / 2 for k in GRADS}, 0, 1e-6
    )
    assert [get(driver, name, "step") for name in "cd"] == [2, 6]


@on(BACKENDS, "pytorch", "chainer", "numpy", "jax", "keras")
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_compact_state_is_decoded_and_a_write_spares_the_rest(backend, state_dtype):
    driver = backend({"optimizer": "adam"}, START, state_dtype=state_dtype)
    driver.step(GRADS)
    before = slots_of(driver)
    found = backend.as_torch({name: get(driver, name, "exp_avg") for name in SHAPES})
    assert_same(found, {name: before[name]["exp_avg"] for name in SHAPES})
    driver.write(of.set_slot, "b", "exp_avg", START["b"])
    np.testing.assert_allclose(get(driver, "b", "exp_avg"), START["b"], 0.1, 0.01)
    after = slots_of(driver)
    del before["b"]["exp_avg"], after["b"]["exp_avg"]
    for name in SHAPES:
        assert_same(after[name], before[name])


@on(BACKENDS)
def test_a_shared_slot(backend):
    driver = backend({"optimizer": "prodigy"}, START)
    assert get(driver, None, "d") == get(driver, "b", "d") == np.float32(1e-6)
    driver.write(of.set_slot, None, "d", 0.25)
    driver.write(of.set_slot, "b", "d_max", 0.25)
    driver.step(GRADS)
    assert get(driver, "c", "d") == 0.25


@on(BACKENDS, "pytorch", "chainer", "numpy", "keras")
def test_a_parameter_stands_for_its_name_and_an_average_starts_where_it_is_set(backend):
    driver = backend({"optimizer": "sgd", "wrap": {"name": "ema", "decay": 0.5}}, START)
    param = (driver.variables if backend.traced else driver.params)["b"]
    assert np.array_equal(get(driver, param, "ema"), START["b"])
    of.set_slot(driver.opt, param, "ema", 0)
    driver.step(GRADS)
    assert np.array_equal(get(driver, "b", "ema"), driver.weights()["b"] / 2)


@on(BACKENDS)
def test_errors_name_the_cause(backend):
    driver = backend({"optimizer": "adam", "groups": [{"match": "c", "frozen": True}]}, START)
    for arguments, message in [
        (("kernal", "exp_avg", 0), "Did you mean 'kernel'"),
        (("c", "exp_avg", 0), "'c' is frozen"),
        ((np.ones(2), "exp_avg", 0), "not a parameter"),
        (("b", "ema", 0), "'b' has no slot 'ema'. It has step, exp_avg, exp_avg_sq"),
        ((None, "exp_avg", 0), "Name a parameter"),
        (("b", "exp_avg", np.ones(4)), r"shape \(6, 4\), and the value has \(4,\)"),
        (("b", "exp_avg", "0"), "an array or a number"),
        (("b", "step", -1), "a count"),
    ]:
        with pytest.raises(of.OptFactoryError, match=message):
            driver.write(of.set_slot, *arguments)


def test_jax_reads_and_writes_under_jit():
    import jax

    driver = BACKENDS["jax"]("adam", START)
    driver.step(GRADS)

    def halved(state):
        half = of.get_slot(driver.opt, "b", "exp_avg", state=state) / 2
        return of.set_slot(driver.opt, "b", "exp_avg", half, state=state)

    driver.state = jax.jit(halved)(driver.state)
    np.testing.assert_allclose(get(driver, "b", "exp_avg"), GRADS["b"] / 20, 1e-6)


@pytest.mark.parametrize("capturable", [False, True])
def test_clearing_pytorchs_state_starts_the_shared_slots_afresh(capturable):
    driver = BACKENDS["pytorch"]("prodigy", START, capturable=capturable)
    driver.run([GRADS] * 5)
    assert of.get_slot(driver.opt, None, "d") > 1e-6
    driver.opt.state.clear()
    fresh = BACKENDS["pytorch"]("prodigy", driver.weights(), capturable=capturable)
    for each in (driver, fresh):
        each.run([GRADS] * 3)
    assert_same(driver.weights(), fresh.weights())
    assert torch.is_tensor(of.get_slot(driver.opt, "b", "exp_avg"))


def test_an_average_that_is_written_before_the_first_step_is_evaluated():
    param = torch.ones(3, requires_grad=True)
    opt = of.build({"optimizer": "sgd", "wrap": "ema"}, [param])
    of.set_slot(opt, param, "ema", 7.0)
    with of.eval_weights(opt):
        assert param.tolist() == [7] * 3
