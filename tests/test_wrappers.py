"""`cautious` against timm's optimizers, `ema` against PyTorch's average, and `eval_weights`."""

import copy
import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from arrays import assert_close, assert_same, draw
from drivers import BACKENDS, ENGINES, on, slots_of
from torch.optim.swa_utils import get_ema_multi_avg_fn

import optfactory as of
from optfactory.errors import StateError
from optfactory.rules import Slot, Wrapper
from optfactory.testing.conformance import ConformanceError, wrapper_checks

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation", "ignore:Gradients do not exist"
)

SHAPES = {"a": (6, 4), "b": (6, 4), "c": (7,), "d": (3, 2, 2), "e": (1,)}
START = draw(SHAPES, 0, "float32")
GRADS = [draw(SHAPES, seed, "float32") for seed in range(1, 7)]
EMA = {"name": "ema", "decay": 0.8}
ADAMW = {"name": "adamw", "lr": 0.1, "weight_decay": 0.5}
BOTH = {"optimizer": ADAMW, "wrap": ["cautious", EMA]}
DECAYED = {"lr": 0.1, "weight_decay": 0.5, "caution": True}
IN_TIMM = {
    "adamw": (ADAMW, lambda timm, p: timm.optim.AdamWLegacy(p, **DECAYED, foreach=False)),
    "lion": (
        ADAMW | {"name": "lion"},
        lambda timm, p: timm.optim.Lion(p, **DECAYED, foreach=False),
    ),
    "sgd": (
        ADAMW | {"name": "sgd", "momentum": 0.9, "decoupled_weight_decay": True},
        lambda timm, p: timm.optim.SGDW(p, **DECAYED, momentum=0.9, foreach=False),
    ),
    "lamb": (
        ADAMW | {"name": "lamb"},
        lambda timm, p: timm.optim.Lamb(p, **DECAYED, max_grad_norm=None),
    ),
}


def reference(make, grads=GRADS):
    """The last weights and their average, in float64."""
    driver = BACKENDS["pytorch"]("sgd", START, "float64")
    params = list(driver.params.values())
    driver.opt, average = make(params), [param.detach().clone() for param in params]
    for each in grads:
        driver.step(each)
        get_ema_multi_avg_fn(0.8)(average, params, 0)
    return driver.weights(), {name: x.numpy() for name, x in zip(START, average, strict=True)}


def trained(backend, recipe, grads=GRADS, weights=START, dtype=None, **arguments):
    driver = backend(recipe, weights, dtype, **arguments)
    for each in grads:
        driver.step(each)
    return driver


def evaluated(driver):
    before = driver.weights()
    if hasattr(driver, "state") or "Mlx" in type(driver).__name__:
        other, state = copy.copy(driver), getattr(driver, "state", None)
        other.params = of.eval_weights(driver.opt, state=state, params=driver.params)
        found = other.weights()
    else:
        with of.eval_weights(driver.opt):
            found = driver.weights()
    assert_same(driver.weights(), before)
    return found


@on(ENGINES)
@pytest.mark.parametrize("name", IN_TIMM)
def test_cautious_equals_timm_and_the_average_equals_pytorchs(timm, backend, name):
    optimizer, make = IN_TIMM[name]
    driver, (weights, average) = (
        trained(backend, BOTH | {"optimizer": optimizer}),
        reference(partial(make, timm)),
    )
    assert_close(driver.weights(), weights, 0, 2e-6)
    assert_close(evaluated(driver), average, 0, 2e-6)
    if backend.engine == "fused":
        assert {engine for engine, _ in of.engine_report(driver.opt).values()} == {"cpu"}


@on(ENGINES)
def test_an_average_changes_no_update_and_needs_no_reading_pass(backend):
    driver = trained(backend, {"optimizer": ADAMW, "wrap": EMA})
    weights, average = reference(lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.5))
    assert_close(driver.weights(), weights, 0, 2e-6)
    assert_close(evaluated(driver), average, 0, 2e-6)


@pytest.mark.parametrize("name", ["lars", "adafactor", "muon", "prodigy"])
def test_the_average_follows_the_real_weights_in_either_order(name):
    optimizer = {"name": name, "lr": 0.1, "weight_decay": 0.5}
    for wrap in (["cautious", EMA], [EMA, "cautious"]):
        driver, average = BACKENDS["numpy"]({"optimizer": optimizer, "wrap": wrap}, START), START
        for grads in GRADS:
            driver.step(grads)
            average = {k: 0.8 * average[k] + 0.2 * w for k, w in driver.weights().items()}
        assert_close(evaluated(driver), average, 0, 1e-6)


@pytest.mark.parametrize("name", ["adafactor", "muon", "prodigy", "adan", "adamw"])
def test_decoupled_decay_stays_outside_the_mask(name):
    """With no gradient every step is masked, so only the decay is left."""
    zeros = {name: 0 * x for name, x in START.items()}
    optimizer = {"name": name, "lr": 0.1, "weight_decay": 0.5}
    optimizer |= {"adamw": {"convention": "chainer"}, "prodigy": {"d0": 0.1}}.get(name, {})
    driver = trained(BACKENDS["numpy"], {"optimizer": optimizer, "wrap": "cautious"}, GRADS[:1])
    before = driver.weights()
    driver.step(zeros)
    ratios = np.concatenate([(w / before[k]).ravel() for k, w in driver.weights().items()])
    assert ratios.max() < 0.996 and np.ptp(ratios) < 1e-6


def test_a_warm_up_forgets_the_first_weights_sooner():
    recipe = {"optimizer": "sgd", "wrap": {"name": "ema", "decay": 0.25, "warmup": True}}
    driver = trained(BACKENDS["numpy"], recipe, [{"w": -np.ones(1)}] * 3, {"w": np.zeros(1)})
    assert evaluated(driver)["w"] == pytest.approx(((9 / 11) / 4 + 1.5) / 4 + 2.25)


@on(BACKENDS)
def test_groups_and_fallbacks_are_wrapped_and_frozen_weights_stay(backend):
    groups = [{"match": "b", "optimizer": "sgd"}, {"match": "e", "frozen": True}]
    driver = backend({"optimizer": "muon", "groups": groups, "wrap": EMA}, START)
    assert_same(evaluated(driver), START)
    driver.step(GRADS[0])
    average = {name: 0.8 * START[name] + 0.2 * w for name, w in driver.weights().items()}
    assert_close(evaluated(driver), average, 0, 1e-6)
    assert all("ema" in own for own in slots_of(driver).values())


@on(ENGINES, "pytorch-fused", "pytorch-array", "jax", "keras")
@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
def test_the_average_of_16_bit_weights_is_exact_under_any_state_dtype(backend, state_dtype):
    """No update is large enough to move a bfloat16 weight, or an average held in that."""
    recipe = {"optimizer": {"name": "lion", "lr": 2**-12}, "wrap": ["cautious", EMA]}
    weights = {"w": np.array([1, 2, -np.inf], "float32")}
    grads = [{"w": np.ones(3, "float32")}] * 2
    driver = trained(backend, recipe, grads, weights, "bfloat16", state_dtype=state_dtype)
    assert slots_of(driver)["w"]["ema"][:2] == pytest.approx(weights["w"][:2] - 0.56 * 2**-12, 3e-7)
    assert_same(evaluated(driver), weights)


@on(BACKENDS)
def test_a_run_may_gain_or_lose_a_wrapper_when_it_resumes(backend, tmp_path):
    plain, path = {"optimizer": ADAMW}, tmp_path / "state"
    first = trained(backend, plain, GRADS[:3])
    first.read(of.save_state, path)
    second = backend(plain | {"wrap": EMA}, weights := first.weights())
    with pytest.raises(StateError, match="another recipe: wrap is unset"):
        second.write(of.load_state, path)
    second.write(lambda *given, **state: of.load_state(*given, **state, new_recipe=True), path)
    assert_same(evaluated(second), weights)
    second.step(GRADS[3])
    average = {name: 0.8 * weights[name] + 0.2 * w for name, w in second.weights().items()}
    assert_close(evaluated(second), average, 0, 1e-6)
    second.read(of.save_state, path)
    third = backend(plain, second.weights())
    third.write(lambda *given, **state: of.load_state(*given, **state, new_recipe=True), path)
    third.step(GRADS[4])
    assert_close(third.weights(), trained(backend, plain, GRADS[:5]).weights(), 0, 1e-6)


def test_pytorchs_state_goes_on_under_a_wrapper_and_a_state_dict_resumes():
    theirs = BACKENDS["pytorch"]("sgd", START)
    theirs.opt = torch.optim.AdamW(theirs.params.values(), 0.1, weight_decay=0.5)
    theirs.run(GRADS[:2])
    first = BACKENDS["pytorch"](BOTH, theirs.weights())
    first.opt.load_state_dict(theirs.opt.state_dict())
    first.run(GRADS[2:4])
    second = BACKENDS["pytorch"](BOTH, first.weights())
    second.opt.load_state_dict(copy.deepcopy(first.opt.state_dict()))
    for driver in (first, second):
        driver.run(GRADS[4:])
    assert_same(evaluated(second), evaluated(first))
    assert float(second.opt.state[second.params["a"]]["step"]) == 6


@on(BACKENDS, "pytorch", "chainer", "numpy", "keras")
def test_nothing_takes_the_evaluation_weights_for_trainings(backend, tmp_path):
    driver = trained(backend, BOTH, GRADS[:2])
    of.save_state(driver.opt, tmp_path / "state")
    attempts = [
        lambda: driver.step(GRADS[2]),
        lambda: of.load_state(driver.opt, tmp_path / "state"),
    ]
    with pytest.raises(KeyError), of.eval_weights(driver.opt):
        with of.eval_weights(driver.opt):
            inside = driver.weights()
        assert_same(driver.weights(), inside)
        for attempt in attempts:
            with pytest.raises(StateError, match="inside eval_weights"):
                attempt()
        raise KeyError
    for grads in GRADS[2:]:
        driver.step(grads)
    assert_same(evaluated(driver), evaluated(trained(backend, BOTH)))


def test_jax_returns_the_weights_under_jit_and_inside_a_chain():
    import jax
    import optax

    driver = trained(BACKENDS["jax"], BOTH)
    nested = optax.EmptyState(), driver.state
    found = jax.jit(lambda s, p: of.eval_weights(driver.opt, state=s, params=p))(
        nested, driver.params
    )
    assert_close(found, evaluated(driver), 0, 1e-7)
    with pytest.raises(of.OptFactoryError, match="needs state= and params="):
        of.eval_weights(driver.opt).__enter__()
    with pytest.raises(of.OptFactoryError, match="pass the parameters"):
        tx = of.build({"optimizer": "sgd", "wrap": "ema"}, driver.params)
        tx.update(GRADS[0], tx.init(driver.params))


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        ("emma", "Unknown wrapper 'emma'.*ema"),
        (["ema", {"name": "EMA"}], r"wrap\[1\].*listed twice"),
        ([{"decay": 0.9}], "Expected a wrapper's name"),
        ({"name": "ema", "decay": 1}, "decay.*< 1"),
        ({"name": "ema", "decai": 0.5}, "Unknown key 'decai'"),
        ("os:getcwd", "would import a module"),
        (["ema"] * 17, "at most 16"),
    ],
)
def test_a_bad_section_is_refused(wrap, message):
    with pytest.raises(of.OptFactoryError, match=message):
        of.load_recipe({"optimizer": "sgd", "wrap": wrap})


def test_a_recipe_keeps_its_wrappers():
    recipe = of.load_recipe({"optimizer": "sgd", "Wrap": ["EMA"]}, overrides=["wrap.0.decay=5e-1"])
    assert [(x["name"], x["decay"]) for x in recipe.to_dict()["wrap"]] == [("ema", 0.5)]
    assert of.load_recipe(recipe.to_dict()) == recipe == pickle.loads(pickle.dumps(recipe))
    with pytest.raises(of.OptFactoryError, match="native optimizer, which cannot honour"):
        of.load_recipe({"optimizer": "torch.SGD", "wrap": "ema"})


@pytest.mark.parametrize(
    "check", wrapper_checks("cautious") + wrapper_checks("ema", options={"decay": 0.5}), ids=str
)
def test_conformance(check):
    check()


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda rule, o: None, "must return a Rule"),
        (lambda rule, o: replace(rule, state={"exp_avg": Slot()}), "replaces the rule's slot"),
    ],
)
def test_a_faulty_wrapper_is_named(wrap, message):
    of.register("faulty", Wrapper(wrap=wrap))
    with pytest.raises(ConformanceError, match=f"'faulty' {message}"):
        wrapper_checks("faulty", [])[0]()


def test_a_group_cannot_set_a_wrappers_option():
    with pytest.raises(of.OptFactoryError, match="'decay' is an option of the wrapper 'ema'"):
        of.build(BOTH, [{"params": [torch.nn.Parameter(torch.ones(1))], "decay": 0.5}])


@on(ENGINES, "numpy-array", "jax")
def test_a_wrappers_slot_starts_from_each_groups_own_option(backend):
    def wrap(rule, o):
        return replace(rule, state={**rule.state, "first_lr": Slot("lr")})

    of.register("first_lr", Wrapper(wrap=wrap))
    groups = [{"match": "b", "lr": 3}, {"match": "c", "lr_scale": 5}]
    recipe = {"optimizer": {"name": "sgd", "lr": 1}, "wrap": "first_lr", "groups": groups}
    slots = slots_of(trained(backend, recipe, GRADS[:1]))
    assert [slots[name]["first_lr"].max() for name in "abc"] == [1, 3, 5]
