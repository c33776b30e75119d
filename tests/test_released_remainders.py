"""The first release kept a float remainder for each 16-bit weight. No way of loading loses it."""

import gc

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from released.remainder_runs import RUNS
from released.runs import ENDED, FOLDER, SAVED

import optfactory as of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def weights(name, moment):
    return {key: both[moment] for key, both in np.load(FOLDER / name / "weights.npz").items()}


def assert_ends_as_it_did(run, name):
    """Without the remainders, a fifth of the weights end elsewhere."""
    run.train(range(SAVED, ENDED))
    expected = weights(name, 1)
    same = [(x == expected[key]).ravel() for key, x in run.arrays().items()]
    assert np.concatenate(same).mean() >= 0.98


@pytest.mark.parametrize(
    ("name", "suffix"), [(name, suffix) for name, (_, kinds) in RUNS.items() for suffix in kinds]
)
def test_a_run_resumes(name, suffix):
    run = RUNS[name][0]()
    run.assign(weights(name, 0))
    run.load(FOLDER / name / f"saved{suffix}")
    assert_ends_as_it_did(run, name)


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("pytorch", ".pt"), ("pytorch", ".dcp"), ("jax", ".safetensors"), ("mlx", ".npz")],
)
def test_the_weights_may_be_loaded_last(name, suffix):
    run = RUNS[name := f"remainders-{name}"][0]()
    run.load(FOLDER / name / f"saved{suffix}")
    run.assign(weights(name, 0))
    assert_ends_as_it_did(run, name)


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("pytorch", ".pt"), ("pytorch", ".dcp"), ("chainer", ".npz"), ("jax", ".safetensors")],
)
@pytest.mark.parametrize("steps", [0, 1])
def test_it_is_saved_again(name, suffix, steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (RUNS[f"remainders-{name}"][0]() for _ in range(2))
    first.assign(weights(f"remainders-{name}", 0))
    first.load(FOLDER / f"remainders-{name}" / f"saved{suffix}")
    first.train(range(steps))
    first.save(path := tmp_path / f"again{suffix}")
    second.assign(first.arrays())
    second.load(path)
    for run in (first, second):
        run.train(range(SAVED, ENDED))
    np.testing.assert_equal(first.arrays(), second.arrays())


def test_a_distributed_checkpoint_rolls_a_run_back():
    run = RUNS[name := "remainders-pytorch"][0]()
    run.train(range(1))
    run.assign(weights(name, 0))
    run.load(FOLDER / name / "saved.dcp")
    assert_ends_as_it_did(run, name)


def test_keras_warns_if_the_weights_come_last():
    run = RUNS["remainders-keras"][0]()
    with pytest.warns(of.OptFactoryWarning, match="load the weights before"):
        run.load(FOLDER / "remainders-keras/saved.safetensors")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_orbax_cannot_cast_the_remainders_away():
    run = RUNS["remainders-jax"][0]()
    with pytest.raises(ValueError, match="shape"):
        ocp.StandardCheckpointer().restore(FOLDER / "remainders-jax/saved.orbax", run.state)
    gc.collect()  # Orbax's abandoned reads complain when they go.


def test_with_params_a_loaded_state_can_be_scanned():
    run, path = RUNS["remainders-jax"][0](), FOLDER / "remainders-jax/saved.safetensors"
    run.assign(weights("remainders-jax", 0))
    fresh = jax.eval_shape(lambda: run.state)
    run.params, run.state = of.load_state(run.opt, path, state=run.state, params=run.params)
    assert jax.eval_shape(lambda: run.state) == fresh
    assert_ends_as_it_did(run, "remainders-jax")
