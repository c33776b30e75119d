"""Schedule-Free AdamW, against its authors' package."""

import numpy as np
import pytest
import schedulefree
from arrays import assert_close, assert_same, draw
from drivers import BACKENDS, ENGINES, on, slots_of
from test_wrappers import evaluated, trained

import optfactory as of

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation", "ignore:Gradients do not exist"
)

NAME = "schedule_free_adamw"
SHAPES = {"a": (6, 4), "b": (7,), "c": ()}
START = draw(SHAPES, 0, "float32")
GRADS = [draw(SHAPES, seed, "float32") for seed in range(1, 13)]
FULL = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3, "warmup_steps": 4}
OPTIONS = [{}, FULL, FULL | {"r": 1.5, "weight_lr_power": 0}, {"lr": 0.1, "weight_lr_power": 1}]
RISES_AND_FALLS = {"name": "linear", "warmup_steps": 3, "total_steps": 14}


def authors(options, schedule=None, grads=GRADS, start=START):
    """The training weights and the average, in float64."""
    driver = BACKENDS["pytorch"]("sgd", start, "float64")
    driver.opt = schedulefree.AdamWScheduleFree(driver.params.values(), **options)
    driver.opt.train()
    recipe = of.load_recipe({"optimizer": {"name": NAME, **options}, "schedule": schedule})
    for step, each in enumerate(grads):
        driver.opt.param_groups[0]["lr"] = recipe.lr_at(step)
        driver.step({name: x.astype("float64") for name, x in each.items()})
    weights = driver.weights()
    driver.opt.eval()
    return weights, driver.weights()


def assert_both_close(driver, expected, atol):
    assert_close(driver.weights(), expected[0], 0, atol)
    assert_close(evaluated(driver), expected[1], 0, atol)


@on(ENGINES, "pytorch-fused", "pytorch-array")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("schedule", [None, RISES_AND_FALLS], ids=["constant", "changing"])
def test_equals_schedulefree(backend, options, schedule):
    recipe = {"optimizer": {"name": NAME, **options}, "schedule": schedule}
    driver = trained(backend, recipe, GRADS, START, "float64")
    assert_both_close(driver, authors(options, schedule), 1e-12)


@on(BACKENDS)
def test_equals_schedulefree_in_float32_on_every_backend(backend):
    options = FULL | {"r": 0.5}
    recipe = {"optimizer": {"name": NAME, **options}, "schedule": RISES_AND_FALLS}
    assert_both_close(
        trained(backend, recipe, GRADS, START), authors(options, RISES_AND_FALLS), 2e-6
    )


@on(ENGINES, "pytorch-fused", "numpy-array", "jax")
def test_each_parameter_has_its_groups_options_and_counts_its_own_updates(backend):
    own = {"lr": 0.02, "warmup_steps": 7, "weight_decay": 0}
    recipe = {"optimizer": {"name": NAME, **FULL}, "groups": [{"match": "b", **own}]}
    grads = [{k: x for k, x in g.items() if k == "a" or i % 3} for i, g in enumerate(GRADS)]
    expected = {}, {}
    for name, options in {"a": FULL, "b": FULL | own, "c": FULL}.items():
        seen = [{name: each[name]} for each in grads if name in each]
        for found, alone in zip(
            expected, authors(options, None, seen, {name: START[name]}), strict=True
        ):
            found |= alone
    assert_both_close(trained(backend, recipe, grads, START), expected, 2e-6)


@on(ENGINES, "pytorch-fused", "pytorch-array", "jax")
def test_16_bit_weights_follow_the_exact_ones(backend):
    """Each step is a tenth of a rounding."""
    start, grads = {"w": np.array([1, -2, 1.5], "float32")}, [{"w": np.ones(3, "float32")}] * 60
    driver = trained(backend, {"optimizer": {"name": NAME, "lr": 1e-3}}, grads, start, "bfloat16")
    assert_both_close(driver, authors({"lr": 1e-3}, None, grads, start), 2**-7)
    assert_close({"w": slots_of(driver)["w"]["z"]}, {"w": start["w"] - 0.06}, 0, 1e-5)


@on(ENGINES, "pytorch-fused", "numpy-array", "jax")
def test_an_infinite_weight_stays(backend):
    start, grads = (
        {"w": np.array([1, -np.inf], "float32")},
        [{"w": np.array([1, 0], "float32")}] * 3,
    )
    driver = trained(backend, NAME, grads, start, weight_decay=0.1)
    assert driver.weights()["w"][1] == evaluated(driver)["w"][1] == -np.inf


def test_before_any_update_and_at_a_rate_of_zero_the_weights_are_the_first():
    for grads in ([], GRADS[:2]):
        driver = trained(BACKENDS["numpy"], {"optimizer": {"name": NAME, "lr": 0}}, grads, START)
        assert_same(evaluated(driver), START)


def test_without_momentum_the_weights_would_imply_no_average():
    with pytest.raises(of.OptFactoryError, match="> 0"):
        of.load_recipe({"optimizer": {"name": NAME, "betas": (0, 0.9)}})
