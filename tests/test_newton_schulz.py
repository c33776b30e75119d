"""Muon's iteration on the Gram matrix, and coefficients for each iteration."""

import copy
import json
import pickle

import jsonschema
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from arrays import assert_same, draw
from drivers import BACKENDS, on
from torch.utils.flop_counter import FlopCounterMode

import optfactory as of
from optfactory.errors import ArgumentError
from optfactory.recipe.schema import recipe_schema

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DEFAULT = (3.4445, -4.775, 2.0315)
# Jiacheng You's coefficients. They leave little room for a singular value to overshoot.
STEEP = (
    (4.0848, -6.8946, 2.927),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
BARE = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.0}


def by_svd(grad, rows):
    """The iteration acts on each singular value alone."""
    u, s, vh = np.linalg.svd(np.float64(grad), full_matrices=False)
    s = s / np.linalg.norm(s)
    for a, b, c in rows:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh * max(1, grad.shape[0] / grad.shape[1]) ** 0.5


def textbook(grad, rows, dtype):
    """The iteration on the matrix itself, for a wide one."""
    x = torch.tensor(grad / np.linalg.norm(grad)).to(getattr(torch, dtype))
    for a, b, c in rows:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.double().numpy()


def step_of(grads, backend=BACKENDS["pytorch"], **options):
    driver = backend("muon", {k: np.zeros_like(x) for k, x in grads.items()}, **BARE, **options)
    driver.step(grads)
    return {name: -x for name, x in driver.weights().items()}


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def hard():
    """Gradients of 80 by 320, one of them a language model's."""
    rng = np.random.default_rng(0)
    u, _, vh = np.linalg.svd(noise := rng.normal(size=(80, 320)), full_matrices=False)
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(80, 4, 320, dropout=0.0)
    model = torch.nn.Sequential(torch.nn.Embedding(128, 80), layer, torch.nn.Linear(80, 128))
    text = torch.tensor(list(json.__doc__.encode()[:257]))
    torch.nn.functional.cross_entropy(model(text[:-1]), text[1:]).backward()
    grads = {
        "real": layer.linear2.weight.grad.numpy(),
        "power_law": u / np.arange(1, 81) @ vh,
        "ill_conditioned": u * np.logspace(0, -7, 80) @ vh,
        "uneven_rows": noise * np.logspace(0, -4, 80)[:, None],
        **{f"rank_{k}": u[:, :k] @ vh[:k] for k in (1, 4)},
        **{
            f"blocks_{k}": np.kron(np.diag(rng.random(k)), np.ones((80 // k, 320 // k)))
            for k in (1, 5, 8)
        },
    }
    return {name: np.float32(x) for name, x in grads.items()}


@on(BACKENDS)
@pytest.mark.parametrize(("ns_dtype", "tolerance"), [("float32", 4e-6), ("bfloat16", 0.03)])
def test_wide_and_tall_matrices_on_every_backend(backend, ns_dtype, tolerance):
    grads = draw({"wide": (64, 256), "twin": (64, 256), "tall": (256, 64)}, 0, "f4")
    for name, step in step_of(grads, backend, ns_dtype=ns_dtype).items():
        assert distance(step, by_svd(grads[name], [DEFAULT] * 5)) < tolerance


def test_large_matrices_are_multiplied_in_strips():
    grads = draw({"a": (259, 600), "b": (259, 600), "tall": (801, 515), "square": (256, 256)}, 0)
    for name, step in step_of(grads).items():
        assert distance(step, by_svd(grads[name], [DEFAULT] * 5)) < 1e-13


def test_a_transformers_matrices_take_under_two_thirds_of_the_multiplications():
    params = {"qkv": (768, 256), "out": (256, 256), "up": (1024, 256), "down": (256, 1024)}
    with FlopCounterMode(display=False) as counter:
        step_of(draw(params, 0, "f4"))
    plain = sum(5 * 2 * (2 * max(shape) + 256) * 256**2 for shape in params.values())
    assert counter.get_total_flops() < plain / 1.6


@pytest.mark.parametrize("rows", [[DEFAULT] * 5, [DEFAULT] * 8, STEEP], ids=["5", "8", "steep"])
def test_float32_is_about_as_exact_as_the_textbook_iteration(hard, rows):
    for name, step in step_of(hard, ns_coefficients=rows, ns_steps=len(rows)).items():
        exact = by_svd(hard[name], rows)
        usual = distance(textbook(hard[name], rows, "float32"), exact)
        assert distance(step, exact) < 3 * usual + 5e-5, name


def test_bfloat16_is_about_as_exact_as_the_textbook_iteration(hard):
    for name, step in step_of(hard, ns_dtype="bfloat16").items():
        exact = by_svd(hard[name], [DEFAULT] * 5)
        usual = distance(textbook(hard[name], [DEFAULT] * 5, "bfloat16"), exact)
        assert distance(step, exact) < 1.5 * usual + 0.05, name


@pytest.mark.parametrize("ns_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("ns_steps", [5, 12, 99])
@pytest.mark.parametrize(
    "rows", [DEFAULT, STEEP, (1.5, -0.5, 0)], ids=["default", "steep", "cubic"]
)
def test_no_singular_value_runs_away(hard, rows, ns_steps, ns_dtype):
    steps = step_of(hard, ns_coefficients=rows, ns_steps=ns_steps, ns_dtype=ns_dtype)
    assert all(0.6 < np.linalg.norm(step, 2) < 1.22 for step in steps.values())


@pytest.mark.parametrize("ns_steps", [0, 2, 5, 7])
def test_ns_steps_takes_the_first_rows_and_repeats_the_last(ns_steps):
    grads = draw({"small": (5, 7), "wide": (64, 256)}, 0)
    rows = (*STEEP, *STEEP[-1:] * 2)[:ns_steps]
    for name, step in step_of(grads, ns_coefficients=STEEP, ns_steps=ns_steps).items():
        assert distance(step, by_svd(grads[name], rows)) < 1e-13


@pytest.mark.parametrize(
    "given", [STEEP, [*map(list, STEEP)], np.array(STEEP), [*np.array(STEEP)], str(STEEP)]
)
def test_rows_in_any_container(given):
    opt = of.build("muon", {"w": torch.ones(2, 2, requires_grad=True)}, ns_coeffs=given)
    assert opt.param_groups[0]["ns_coefficients"] == STEEP


@pytest.mark.parametrize(
    "given", [[], [[]], [DEFAULT, (1, 2)], [DEFAULT, 1], [[DEFAULT]], [[1, 2, "x"]]]
)
def test_bad_rows_are_refused_as_the_schema_refuses_them(given):
    recipe = {"optimizer": {"name": "muon", "ns_coefficients": json.loads(json.dumps(given))}}
    with pytest.raises(ArgumentError, match="ns_coefficients.*Expected"):
        of.load_recipe(recipe)
    assert not jsonschema.Draft202012Validator(recipe_schema(plugins=False)).is_valid(recipe)


@on(BACKENDS)
def test_rows_go_through_a_recipe_file_and_a_state_file(backend, tmp_path):
    text = json.dumps({"optimizer": {"name": "muon", "ns_coefficients": STEEP, **BARE}})
    jsonschema.Draft202012Validator(recipe_schema(plugins=False)).validate(json.loads(text))
    (tmp_path / "muon.yaml").write_text(text)
    recipe, grads = of.load_recipe(tmp_path / "muon.yaml"), draw({"w": (4, 6)}, 0, "f4")
    first = backend(recipe, {"w": np.zeros((4, 6), "f4")})
    first.step(grads)
    assert distance(-first.weights()["w"], by_svd(grads["w"], STEEP)) < 1e-5
    first.read(of.save_state, tmp_path / "state")
    second = backend(recipe, first.weights())
    second.write(of.load_state, tmp_path / "state")
    for driver in first, second:
        driver.step(grads)
    assert_same(first.weights(), second.weights())


@pytest.mark.parametrize("way", ["state_dict", "json", "distributed", "pickle"])
def test_pytorchs_checkpoints_bring_the_rows(way, tmp_path):
    params = {"w": torch.zeros(4, 6, requires_grad=True)}
    first, opt = of.build("muon", params, ns_coefficients=STEEP, **BARE), of.build("muon", params)
    saved = copy.deepcopy(first.state_dict())
    if way == "json":
        saved["param_groups"] = json.loads(json.dumps(saved["param_groups"]))
    elif way == "distributed":
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(saved := opt.state_dict(), checkpoint_id=tmp_path)
    opt.load_state_dict(saved)
    opt = pickle.loads(pickle.dumps(first)) if way == "pickle" else opt
    (weight,) = opt.param_groups[0]["params"]
    weight.grad = torch.tensor(draw({"w": (4, 6)}, 0, "f4")["w"])
    opt.step()
    assert distance(-weight.detach().numpy(), by_svd(weight.grad.numpy(), STEEP)) < 1e-5
