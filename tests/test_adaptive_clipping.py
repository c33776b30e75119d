"""`clip: {adaptive: ...}`, against timm's and Optax's."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from arrays import assert_close, assert_same, draw
from drivers import BACKENDS, ENGINES, on
from test_wrappers import evaluated, trained

import optfactory as of

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation", "ignore:Gradients do not exist"
)

# Importing timm's package would need torchvision.
AGC = runpy.run_path(str(Path(find_spec("timm").origin).parent / "utils" / "agc.py"))
SHAPES = {"a.kernel": (6, 4), "b.kernel": (3, 2, 4, 5), "c": (7,), "d": (), "zero": (3,)}
START = draw(SHAPES, 0, "float32") | {"zero": np.zeros(3, "float32")}
GRADS = [draw(SHAPES, seed, "float32", 0.05 * seed) for seed in range(1, 5)]
SGD = {"name": "sgd", "lr": 1.0}
CLIPPED = {"optimizer": SGD, "clip": {"adaptive": 0.1}}


def by_timm(weights, grads, limit=0.1, eps=1e-3):
    params = {name: torch.tensor(weights[name], dtype=torch.float64) for name in grads}
    for name, param in params.items():
        param.grad = torch.tensor(grads[name], dtype=torch.float64)
    AGC["adaptive_clip_grad"](params.values(), limit, eps)
    return {name: param.grad.numpy() for name, param in params.items()}


def clipped_by_hand(recipe, weights, stream, **limits):
    """A run that does not clip, on gradients that timm has clipped."""
    driver = BACKENDS["numpy"](
        recipe | {"clip": None}, {k: np.array(x, "float64", order="C") for k, x in weights.items()}
    )
    for grads in stream:
        driver.step(by_timm(driver.weights(), grads, **limits))
    return driver


@on(ENGINES)
def test_equals_timm_in_each_frameworks_layout(backend):
    stream = [GRADS[0], {k: x for k, x in GRADS[1].items() if k != "c"}, *GRADS[2:]]
    driver = trained(backend, CLIPPED, stream, START)
    expected = clipped_by_hand(CLIPPED, backend.as_torch(START), map(backend.as_torch, stream))
    assert_close(backend.as_torch(driver.weights()), expected.weights(), 1e-6, 1e-6)
    norm = np.sqrt(sum((x**2).sum() for x in GRADS[-1].values()))
    assert driver.read(of.grad_norm) == pytest.approx(norm, 1e-5)


def test_equals_optax():
    import optax

    tx, params = optax.chain(optax.adaptive_grad_clip(0.2, 0.1), optax.adam(0.1)), START
    state = tx.init(params)
    for grads in GRADS:
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    recipe = {"optimizer": {"name": "adam", "lr": 0.1}, "clip": {"adaptive": 0.2, "eps": 0.1}}
    assert_close(trained(BACKENDS["jax"], recipe, GRADS, START).weights(), params, 0, 1e-5)


@on(ENGINES, "pytorch-fused", "numpy-array", "jax")
@pytest.mark.parametrize("name", ["adamw", "muon", "prodigy", "schedule_free_adamw"])
def test_any_rule_and_wrappers_see_the_clipped_mean_of_a_window(backend, name):
    optimizer = {"name": name, "lr": 0.1} | ({"d0": 0.1} if name == "prodigy" else {})
    recipe = {"optimizer": optimizer, "wrap": ["cautious", {"name": "lookahead", "k": 2}, "ema"]}
    stream = [{k: x * share for k, x in each.items()} for each in GRADS for share in (0.5, 1.5)]
    driver = trained(backend, CLIPPED | recipe | {"accumulate": 2}, stream, START)
    named = lambda x: {k.removesuffix("kernel"): y for k, y in backend.as_torch(x).items()}  # noqa: E731
    expected = clipped_by_hand(recipe, named(START), map(named, GRADS))
    assert_close(named(driver.weights()), expected.weights(), 0, 1e-5)
    assert_close(named(evaluated(driver)), evaluated(expected), 0, 1e-5)


@on(ENGINES, "pytorch-fused", "pytorch-array", "jax")
def test_each_layer_of_a_stack_has_its_own_units(backend):
    shapes = {"s.kernel": (2, 5, 3), "s.bias": (2, 3), "s.gate": (2,)}
    weights, grads = draw(shapes, 0, "float32"), draw(shapes, 1, "float32")
    recipe = CLIPPED | {"groups": [{"match": "s.*", "stack": "layers"}]}
    moved = trained(backend, recipe, [grads], weights).weights()
    for layer in range(2):
        one = [
            backend.as_torch({k: x[layer] for k, x in y.items()}) for y in (weights, grads, moved)
        ]
        assert_close(one[2], clipped_by_hand(CLIPPED, one[0], [one[1]]).weights(), 0, 1e-6)


@pytest.mark.parametrize("capturable", [False, True])
def test_units_of_any_length_and_memory_order_and_the_gradients_stay(capturable):
    shapes = {"long": (3, 40_001), "short": (9001, 7), "vector": (50_000,), "empty": (0, 2)}
    shapes |= {"last": (4, 3, 2, 2), "transposed": (5, 6), "column": (4, 1)}
    weights, grads = draw(shapes, 0, "float32"), draw(shapes, 1, "float32", 0.1)
    tensors = {name: torch.tensor(x) for name, x in weights.items()}
    tensors["last"] = tensors["last"].contiguous(memory_format=torch.channels_last)
    tensors["transposed"] = tensors["transposed"].T.contiguous().T
    params = {name: torch.nn.Parameter(x) for name, x in tensors.items()}
    opt = of.build(CLIPPED, list(params.items()), capturable=capturable)
    for name, param in params.items():
        param.grad = torch.tensor(grads[name])
    opt.step(), opt.step()
    expected = clipped_by_hand(CLIPPED, weights, [grads] * 2).weights()
    assert_close({name: x.detach().numpy() for name, x in params.items()}, expected, 0, 1e-6)
    assert_same({name: x.grad.numpy() for name, x in params.items()}, grads)


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
def test_adamw_stays_in_its_kernel_and_copies_no_gradient(state_dtype, monkeypatch):
    monkeypatch.delattr("optfactory.core.units.UnitClip.clipped")
    recipe = CLIPPED | {"optimizer": {"name": "adamw", "lr": 0.01}}
    driver = trained(BACKENDS["pytorch"], recipe, GRADS, START, state_dtype=state_dtype)
    assert {engine for engine, _ in of.engine_report(driver.opt).values()} == {"cpu"}
    assert_close(driver.weights(), clipped_by_hand(recipe, START, GRADS).weights(), 0, 2e-3)


@pytest.mark.parametrize("engine", ["fused", "array"])
def test_16_bit_weights_under_a_loss_scale(engine):
    param = torch.nn.Parameter(torch.tensor([[3.0, 4.0], [6.0, 8.0]], dtype=torch.float16))
    opt = of.build(CLIPPED | {"clip": {"adaptive": 0.25}}, [param], engine=engine)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    scaler.scale((param * torch.tensor([[0.0, 5.0], [2.0, 0.0]])).sum()).backward()
    scaler.step(opt)
    assert param.tolist() == [[3, 2.75], [4, 8]]


@on(ENGINES, "pytorch-fused", "numpy-array", "jax")
@pytest.mark.filterwarnings("ignore:.*skipped")
def test_nan_skips_the_update_and_an_infinite_weight_sets_no_limit(backend):
    stream = [{"w": np.array(x, "float32")} for x in ([np.nan, 1], [2, 0])]
    driver = trained(backend, CLIPPED, stream, {"w": np.array([1, -np.inf], "float32")})
    assert driver.weights()["w"].tolist() == [-1, -np.inf]


def test_the_section_is_checked_and_kept():
    recipe = of.load_recipe(CLIPPED)
    assert recipe.to_dict()["clip"] == {"adaptive": 0.1, "eps": 1e-3}
    assert of.load_recipe(recipe.to_dict()) == recipe
    for other, message in [({"norm": 1}, "exactly one of"), ({"p": 1}, "no other p")]:
        with pytest.raises(of.OptFactoryError, match=message):
            of.load_recipe(CLIPPED | {"clip": {"adaptive": 0.1, **other}})


def test_jax_needs_the_parameters():
    tx = of.build(CLIPPED, START, backend="jax")
    with pytest.raises(of.OptFactoryError, match="Adaptive clipping reads the parameters"):
        tx.update(GRADS[0], tx.init(START))
