"""`lookahead` against Optax's, and the wrappers around one another."""

from itertools import permutations

import numpy as np
import pytest
from arrays import assert_close, assert_same
from drivers import BACKENDS, ENGINES, on
from test_wrappers import ADAMW, EMA, GRADS, START, evaluated, trained

import optfactory as of
from optfactory.testing.conformance import wrapper_checks

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation", "ignore:Gradients do not exist"
)

LOOKAHEAD = {"name": "lookahead", "k": 2, "alpha": 0.3}
SCHEDULE_FREE = {"name": "schedule_free_adamw", "lr": 0.1}


@pytest.fixture(scope="module")
def in_optax():
    """The fast and the slow weights after each update."""
    import optax

    tx = optax.lookahead(optax.adamw(0.1, weight_decay=0.5), 2, 0.3)
    history = [optax.LookaheadParams.init_synced(START)]
    state = tx.init(history[0])
    for grads in GRADS:
        updates, state = tx.update(grads, state, history[-1])
        history.append(optax.apply_updates(history[-1], updates))
    return history[1:]


@on(ENGINES)
def test_equals_optax_and_evaluates_the_slow_weights(backend, in_optax):
    driver = backend({"optimizer": ADAMW, "wrap": LOOKAHEAD}, START)
    for grads, expected in zip(GRADS, in_optax, strict=True):
        driver.step(grads)
        assert_close(driver.weights(), expected.fast, 0, 5e-6)
        assert_close(evaluated(driver), expected.slow, 0, 5e-6)


@on(ENGINES, "pytorch-fused", "pytorch-array", "jax")
def test_each_parameter_counts_its_own_updates_and_a_mask_stays(backend):
    weights = {name: np.array([1, -np.inf], "float32") for name in "ab"}
    one = np.array([1, 0], "float32")
    recipe = {"optimizer": {"name": "sgd", "lr": 1}, "wrap": LOOKAHEAD | {"alpha": 0.25}}
    stream = [{"a": one, "b": one}, {"a": one}, {"a": one, "b": one}]
    driver = trained(backend, recipe, stream, weights, "bfloat16")
    assert_same(driver.weights(), {"a": [-0.5, -np.inf], "b": [0.5, -np.inf]})
    assert_same(evaluated(driver), {"a": [0.5, -np.inf], "b": [0.5, -np.inf]})


def test_cautious_masks_the_rules_own_step_wherever_it_stands():
    """So the way back to the slow weights, which goes with the gradient, is not masked."""
    inner = BACKENDS["numpy"]({"optimizer": ADAMW, "wrap": "cautious"}, START)
    inner.run(GRADS[:2])
    expected = {name: START[name] + 0.3 * (w - START[name]) for name, w in inner.weights().items()}
    for wrap in permutations(["cautious", LOOKAHEAD, EMA]):
        driver = trained(BACKENDS["numpy"], {"optimizer": ADAMW, "wrap": wrap}, GRADS[:2])
        assert_close(driver.weights(), expected, 0, 1e-6)


@pytest.mark.parametrize(("wrap", "followed"), [((EMA, LOOKAHEAD), -2), ((LOOKAHEAD, EMA), -0.6)])
def test_an_average_follows_what_is_inside_it_and_is_evaluated(wrap, followed):
    recipe = {"optimizer": {"name": "sgd", "lr": 1}, "wrap": wrap}
    driver = trained(BACKENDS["numpy"], recipe, [{"w": np.ones(1)}] * 2, {"w": np.zeros(1)})
    first = -0.2 if wrap[0] is EMA else 0
    assert evaluated(driver)["w"] == pytest.approx(0.8 * first + 0.2 * followed)


def test_cautious_masks_the_whole_move_of_schedule_frees_weights():
    """Its own sequence always steps against the gradient, so a mask there would do nothing."""
    plain, cautious = (
        trained(
            BACKENDS["numpy"],
            {"optimizer": SCHEDULE_FREE, "wrap": wrap},
            [{"w": np.ones(2)}] * 4,
            {"w": np.zeros(2)},
        )
        for wrap in ([], "cautious")
    )
    assert_same(cautious.weights(), before := plain.weights())
    for driver in (plain, cautious):
        driver.step({"w": np.array([1, -0.01])})
    moves = plain.weights()["w"] - before["w"]
    assert moves.max() < 0
    assert cautious.weights()["w"] - before["w"] == pytest.approx([2 * moves[0], 0])


def test_schedule_frees_decay_stays_outside_the_mask():
    """With no gradient every step is masked."""
    optimizer, zeros = SCHEDULE_FREE | {"weight_decay": 0.5}, [{"w": np.zeros(1)}] * 2
    driver = trained(
        BACKENDS["numpy"], {"optimizer": optimizer, "wrap": "cautious"}, zeros, {"w": np.ones(1)}
    )
    assert driver.weights()["w"] == pytest.approx((1 - 0.05) * (1 - 0.55 * 0.05))


@pytest.mark.parametrize("wrap", ["cautious", "lookahead", ["cautious", "lookahead", EMA]], ids=str)
def test_wrapped_schedule_free_converges_under_noise(wrap):
    random = np.random.default_rng(0)
    driver = BACKENDS["numpy"]({"optimizer": SCHEDULE_FREE, "wrap": wrap}, {"w": np.full(50, 3.0)})
    for _ in range(1000):
        driver.step({"w": driver.weights()["w"] + random.normal(0, 0.3, 50)})
    assert np.sqrt(np.mean(evaluated(driver)["w"] ** 2)) < 0.1


def test_a_run_that_gains_it_takes_k_steps_first(tmp_path):
    plain = {"optimizer": {"name": "sgd", "lr": 1}}
    first = trained(BACKENDS["numpy"], plain, [{"w": np.ones(1)}], {"w": np.zeros(1)})
    of.save_state(first.opt, tmp_path / "state")
    second = BACKENDS["numpy"](plain | {"wrap": LOOKAHEAD}, first.weights())
    of.load_state(second.opt, tmp_path / "state", new_recipe=True)
    second.run([{"w": np.ones(1)}] * 2)
    assert second.weights()["w"] == pytest.approx(-1.6)


@pytest.mark.parametrize(
    "check", wrapper_checks("lookahead", ["numpy", "mlx"], options={"k": 2}), ids=str
)
def test_conformance(check):
    check()
