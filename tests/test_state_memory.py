"""A state file is written and read one tensor at a time."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from drivers import BACKENDS

import optfactory as of

COUNT, SIZE = 60, 40_000


def peak(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_int8_state_is_never_all_floats(backend, tmp_path):
    xp, path = np if backend == "numpy" else jnp, tmp_path / "state"
    params = {f"w{i}": xp.ones(SIZE, "float32") for i in range(COUNT)}
    opt = of.build("adam", params, state_dtype="int8", backend=backend)
    given = {"state": opt.init(params)} if backend == "jax" else {}
    if backend == "numpy":
        opt.step({name: x / 2 for name, x in params.items()})
    floats = 8 * COUNT * SIZE
    assert peak(lambda: of.save_state(opt, path, **given)) < floats / 5
    assert path.stat().st_size > floats
    # The new state is complete before it replaces the old.
    assert peak(lambda: of.load_state(opt, path, **given)) < floats * 0.7


@pytest.mark.parametrize("code", ["int8", "bfloat16"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_tensor_of_many_pieces_resumes_exactly(code, transposed, tmp_path):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(700, 901).T if transposed else torch.zeros(901, 700))
    weight.grad = torch.randn(901, 700) * torch.logspace(-4, 0, 901)[:, None]
    opt, resumed = (of.build("adam", [weight], state_dtype=code, engine="array") for _ in "ab")
    opt.step()
    of.save_state(opt, tmp_path / "state")
    of.load_state(resumed, tmp_path / "state")
    found = of.get_slot(resumed, weight, "exp_avg")
    assert torch.equal(found, of.get_slot(opt, weight, "exp_avg"))
    assert (found / (0.1 * weight.grad) - 1).abs().median() < 0.05


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_state_that_must_be_copied_to_the_host_is_never_all_there(state_dtype, tmp_path):
    """Keras copies even on a CPU, as every framework does from a GPU."""
    ones = {f"w{i}": np.ones(SIZE, "float32") for i in range(COUNT)}
    (opt := BACKENDS["keras"]("adam", ones, state_dtype=state_dtype).opt).build_on_target()
    floats = 8 * COUNT * SIZE
    assert peak(lambda: of.save_state(opt, tmp_path / "state")) < floats / 5
    assert peak(lambda: of.load_state(opt, tmp_path / "state")) < floats * 1.3


def test_16_bit_training_weights_are_never_all_floats(tmp_path):
    params = {f"w{i}": np.ones(SIZE, "float16") for i in range(COUNT)}
    opt = of.build({"optimizer": "sgd", "wrap": ["ema"]}, params, engine="array")
    opt.step(params)
    with of.eval_weights(opt):
        assert peak(lambda: of.save_state(opt, tmp_path / "state")) < COUNT * SIZE


@pytest.mark.parametrize("code", ["int8", "bfloat16"])
@pytest.mark.parametrize("spec", ["adam", {"name": "rmsprop", "centered": True}])
def test_one_large_jax_kernel_is_converted_in_pieces(spec, code, tmp_path):
    grad = np.random.default_rng(0).normal(size=(1501, 1300)).astype("float32")
    driver = BACKENDS["jax"]({"optimizer": spec}, {"kernel": grad}, state_dtype=code)
    driver.step({"kernel": grad})
    saved, path = driver.state, tmp_path / "state"
    driver.state = driver.opt.init(driver.params)
    assert peak(lambda: of.save_state(driver.opt, path, state=saved)) < 6 * grad.nbytes
    assert peak(lambda: driver.write(of.load_state, path)) < 10 * grad.nbytes
    for slot in ("exp_avg", "exp_avg_sq") if spec == "adam" else ("grad_avg", "square_avg"):
        expected = of.get_slot(driver.opt, "kernel", slot, state=saved)
        np.testing.assert_array_equal(driver.read(of.get_slot, "kernel", slot), expected)
