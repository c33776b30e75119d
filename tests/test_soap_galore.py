"""SOAP against pytorch-optimizer, GaLore against its authors' package, and both on hard cases."""

import sys
from importlib import import_module, util

import numpy as np
import pytest
import pytorch_optimizer
import torch
from arrays import assert_close, assert_same, draw
from drivers import BACKENDS, on, slots_of
from state_models import Chainer, Jax, Keras, NumPy, PyTorch
from state_models import draw as draw_model
from test_state import renaming

import optfactory as of
from optfactory.errors import ArgumentError

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation", "ignore::optfactory.OptFactoryWarning"
)

SOAP = {"name": "soap", "lr": 0.01, "precondition_frequency": 3, "precondition_1d": True}
GALORE = {"name": "galore", "lr": 0.01, "rank": 3, "update_proj_gap": 3, "weight_decay": 0.1}
both = pytest.mark.parametrize("rule", [SOAP, GALORE], ids=["soap", "galore"])


def problem(shapes, steps=8, dtype="float64"):
    return draw(shapes, 0, dtype, 0.1), [draw(shapes, 1 + step, dtype) for step in range(steps)]


def trained(driver, stream):
    for grads in stream:
        driver.step(grads)
    return driver.weights()


def peer(make, start, **options):
    driver = BACKENDS["pytorch"]("sgd", start)
    driver.opt = make(list(driver.params.values()), **options)
    return driver


def assert_moved_alike(found, expected, start, limit):
    for name, first in start.items():
        gap, moved = (np.linalg.norm(expected[name] - x) for x in (found[name], first))
        assert gap <= limit * moved, f"{name}: {gap:.2g} of {moved:.2g}"


# Each first Gram matrix here has at most one zero eigenvalue, so the peer's basis is unique too.
UNIQUE = {"a": (6, 6), "b": (7, 6), "conv": (5, 4, 3, 3), "long": (40, 4), "bias": (5,), "one": ()}


@on(BACKENDS, "numpy", "pytorch")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"merge_dims": True},
        {"normalize_gradient": True, "correct_bias": False, "precondition_frequency": 1},
        {"lr": 0.02, "betas": (0.8, 0.9), "shampoo_beta": 0.5, "weight_decay": 0.5, "eps": 1e-2},
    ],
    ids=str,
)
def test_soap_equals_pytorch_optimizer(backend, options):
    start, stream = problem(UNIQUE, 23)
    options = {"max_precondition_dim": 9, **options}
    expected = trained(peer(pytorch_optimizer.SOAP, start, **options), stream)
    # The peer renews its bases in float32.
    assert_moved_alike(trained(backend("soap", start, **options), stream), expected, start, 1e-5)


def test_soap_chooses_one_of_the_bases_that_the_peer_might():
    start, stream = problem({"tall": (12, 3), "vector": (5,)}, 23)
    ours = BACKENDS["pytorch"]("soap", start, precondition_1d=True)
    theirs = peer(pytorch_optimizer.SOAP, start, precondition_1d=True)
    for driver in ours, theirs:
        driver.step(stream[0])
    for name, slots in slots_of(ours).items():
        state = theirs.opt.state[theirs.params[name]]
        state["Q"] = [torch.tensor(slots[f"basis_{axis}"]) for axis in range(start[name].ndim)]
        for basis, gram in zip(state["Q"], state["GG"], strict=True):
            torch.testing.assert_close(basis.T @ basis, torch.eye(len(gram)).double())
            spectrum = torch.linalg.eigvalsh(gram).flip(0).diag()
            torch.testing.assert_close(basis.T @ gram @ basis, spectrum)
    assert_moved_alike(trained(ours, stream[1:]), trained(theirs, stream[1:]), start, 1e-5)


def galore_authors(params, rank=128, update_proj_gap=200, scale=0.25, proj_type="std", **options):
    # The package's `__init__` needs bitsandbytes.
    sys.modules.setdefault("galore_torch", util.module_from_spec(util.find_spec("galore_torch")))
    own = {"rank": rank, "update_proj_gap": update_proj_gap, "scale": scale, "proj_type": proj_type}
    groups = [{"params": [p], **(own if p.ndim == 2 else {})} for p in params]
    return import_module("galore_torch.adamw").AdamW(groups, no_deprecation_warning=True, **options)


MATRICES = {"tall": (9, 5), "wide": (4, 7), "square": (6, 6), "bias": (5,)}


@on(BACKENDS, "numpy", "pytorch")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rank": 2, "scale": 2.0, "betas": (0.5, 0.9), "weight_decay": 0.5, "lr": 0.1},
        {"rank": 2, "correct_bias": False, "eps": 0.1},
        *({"rank": 3, "proj_type": x} for x in ("reverse_std", "left", "right")),
        {"rank": 3, "proj_type": "full", "eps": 1e-2},
    ],
    ids=str,
)
@pytest.mark.parametrize("gap", [200, 3])
def test_galore_equals_its_authors(backend, options, gap, monkeypatch):
    """Across a renewal, their result depends on the signs that LAPACK happens to give."""
    svd = torch.linalg.svd

    def signed(x, **keywords):
        u, s, vh = svd(x, **keywords)
        return u * (u**3).sum(0).sign(), s, vh * (vh**3).sum(1, keepdim=True).sign()

    start, stream = problem(MATRICES, 10)
    found = trained(backend("galore", start, update_proj_gap=gap, **options), stream)
    if gap < len(stream):
        monkeypatch.setattr(torch.linalg, "svd", signed)
    expected = trained(peer(galore_authors, start, update_proj_gap=gap, **options), stream)
    assert_moved_alike(found, expected, start, 2e-5)  # They decompose in float32.


@on(BACKENDS)
@both
def test_backends_agree_where_rounding_could_choose_the_basis(backend, rule):
    shapes = {"tall": (30, 2), "low rank": (8, 8), "idle rows": (10, 6), "late": (4, 3), "v": (12,)}
    start, stream = problem(shapes, 8, "float32")
    random = np.random.default_rng(0)
    for grads in stream:
        grads["low rank"] = grads["low rank"][:, :2] @ random.standard_normal((2, 8), "float32")
    stream[0]["idle rows"][[0, 1, 2, 4, 5, 7, 8, 9]] = stream[0]["late"][...] = 0
    rule = rule | {"precondition_frequency": 6} if rule is SOAP else rule
    expected = trained(BACKENDS["numpy"]({"optimizer": rule}, start, "float64"), stream)
    driver = backend({"optimizer": rule}, start)
    driver.run(stream)
    assert_moved_alike(driver.weights(), expected, start, 1e-4)


def test_soap_on_an_embedding_of_which_few_rows_are_used():
    start, stream = problem({"w": (400, 16)}, 3, "float32")
    for step, grads in enumerate(stream):
        grads["w"] *= np.random.default_rng(step).random((400, 1)) < 0.1
    found, expected = (trained(BACKENDS[x]("soap", start), stream) for x in ("pytorch", "numpy"))
    assert_moved_alike(found, expected, start, 1e-3)


def test_soap_follows_a_repeated_gradient_and_not_its_rounding_errors():
    grad = np.outer(*draw({"u": 5, "v": 7}, 0, "float32").values())
    driver = BACKENDS["pytorch"]("soap", {"w": 0 * grad}, lr=1)
    assert not trained(driver, [{"w": grad}])["w"].any()
    expected = -0.99 * grad / np.linalg.norm(grad)
    assert_close(trained(driver, [{"w": grad}]), {"w": expected}, 0, 1e-6)


@on(BACKENDS, "numpy", "pytorch", "jax", "mlx")
@both
def test_each_layer_of_a_stack_trains_as_it_would_alone(backend, rule):
    rule = rule | {"normalize_grads": True} if rule is SOAP else rule
    start, stream = problem({"w": (2, 2, 6, 4), "b": (2, 2, 4)}, 5, backend.dtype)
    recipe = {"optimizer": rule, "groups": [{"match": "*", "stack": ["layers", "experts"]}]}

    def apart(arrays):
        return {f"{k}{i}{j}": x[i, j] for k, x in arrays.items() for i, j in np.ndindex(2, 2)}

    expected = trained(BACKENDS["numpy"]({"optimizer": rule}, apart(start)), map(apart, stream))
    assert_moved_alike(apart(trained(backend(recipe, start), stream)), expected, apart(start), 1e-4)


@both
@pytest.mark.parametrize("capturable", [False, True])
def test_tensors_of_one_shape_with_wrappers_and_a_skipped_step(rule, capturable):
    shapes = {"a": (6, 4), "b": (6, 4), "c": (3, 2, 2), "v": (3,), "w": (3,), "s": (), "e": (0, 2)}
    start, stream = problem(shapes)
    recipe = {"optimizer": rule, "wrap": ["cautious", "ema"], "nonfinite": "skip"}
    expected = BACKENDS["numpy"](recipe, start)
    trained(expected, stream)
    spoilt = stream[0] | {"b": np.full((6, 4), np.nan), "v": np.full(3, np.inf)}
    driver = BACKENDS["pytorch"](recipe, start, capturable=capturable)
    found = trained(driver, [spoilt, *stream[:3], spoilt, *stream[3:]])
    assert_close(found, expected.weights())
    with of.eval_weights(driver.opt), of.eval_weights(expected.opt):
        assert_close(driver.weights(), expected.weights())


@on(BACKENDS, "numpy", "pytorch")
@both
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("when", [0, 3])
def test_an_allowed_nan_spoils_only_its_own_weight(backend, rule, value, when):
    start, stream = problem({"a": (4, 4), "b": (4, 4)})
    recipe = {"optimizer": rule, "nonfinite": "allow"}
    expected = trained(backend(recipe, start), stream)
    stream[when]["a"][1, 2] = value
    found = trained(backend(recipe, start), stream)
    assert np.isnan(found["a"]).all()
    np.testing.assert_array_equal(found["b"], expected["b"])


@on(BACKENDS, "pytorch", "jax")
@both
def test_bfloat16_weights_follow_float32(backend, rule):
    def rounded(arrays):
        return {k: torch.tensor(x).bfloat16().float().numpy() for k, x in arrays.items()}

    start, stream = problem({"w": (6, 4)})
    start, stream = rounded(start), list(map(rounded, stream))
    expected = trained(BACKENDS["numpy"]({"optimizer": rule}, start), stream)
    found = trained(backend({"optimizer": rule}, start, "bfloat16"), stream)
    # On JAX an update has 16 bits too, which cannot hold all of a step across zero.
    crossing = 2**-8 * of.load_recipe({"optimizer": rule}).lr_at(0) if backend.name == "jax" else 0
    assert_close(found, expected, 2**-8, 1e-6 + crossing)


@both
def test_a_run_passes_through_every_backend(rule, tmp_path):
    recipe, path = {"optimizer": rule}, tmp_path / "state.safetensors"
    model = PyTorch(recipe, draw_model(0)).train(range(2))
    for step, kind in enumerate((Jax, Chainer, NumPy, Keras, PyTorch), 2):
        model.save(path)
        following = kind(recipe, model.weights())
        model = following.load(path, rename=renaming(model, following)).train([step])
    assert_close(model.weights(), PyTorch(recipe, draw_model(0)).train(range(7)).weights(), 0, 2e-6)


@both
def test_a_state_dict_resumes_exactly(rule):
    start, stream = problem({"w": (6, 4), "conv": (3, 2, 2), "v": (3,)}, dtype="float32")
    first = BACKENDS["pytorch"]({"optimizer": rule}, start)
    second = BACKENDS["pytorch"]({"optimizer": rule}, trained(first, stream[:2]))
    second.opt.load_state_dict(first.opt.state_dict())
    assert_same(trained(second, stream[2:]), trained(first, stream[2:]))


def test_galore_keeps_little_state_and_leaves_tables_to_adamw():
    model = torch.nn.Sequential(torch.nn.Embedding(10, 64), torch.nn.Linear(64, 256))
    opt = of.build("galore", model, rank=4, betas=(0.5, 0.6))
    model(torch.arange(10)).sum().backward()
    opt.step()
    table, matrix, bias = (
        {key: x.untyped_storage().nbytes() // 4 for key, x in opt.state[p].items() if x.ndim}
        for p in model.parameters()
    )
    assert matrix == {"exp_avg": 256 * 4, "exp_avg_sq": 256 * 4, "right": 64 * 4}
    assert (table, bias) == tuple({"exp_avg": n, "exp_avg_sq": n} for n in (640, 256))
    assert {(group["betas"], group["eps"]) for group in opt.param_groups} == {((0.5, 0.6), 1e-6)}


def test_galore_flattens_a_convolution_and_at_rank_zero_projects_nothing():
    start, stream = problem({"w": (4, 3, 2, 2)})

    def run(shape, **options):
        first, *rest = ({"w": x["w"].reshape(shape)} for x in (start, *stream))
        return {"w": trained(BACKENDS["numpy"]("galore", first, **options), rest)["w"].ravel()}

    assert_close(run((4, 3, 2, 2), rank=2), run((4, 12), rank=2))
    assert_close(run((4, 12), rank=0), run(48))


def test_soap_joins_axes_past_the_fifth():
    start, stream = problem({"w": (2, 2, 2, 2, 2, 3)})
    driver = BACKENDS["numpy"]("soap", start)
    trained(driver, stream)
    assert slots_of(driver)["w"]["basis_4"].shape == (6, 6)


def test_soap_refuses_a_layout_that_it_would_not_honour():
    with pytest.raises(ArgumentError, match="channels_first"):
        of.build("soap", {"w": np.zeros(2)}, data_format="channels_last")


def test_galore_projects_only_in_the_dicts_that_have_a_rank():
    plain, projected = (torch.ones(6, 4, requires_grad=True) for _ in range(2))
    opt = of.build("galore", [{"params": [plain]}, {"params": [projected], "rank": 2}])
    assert [opt.state[x]["exp_avg"].shape for x in (plain, projected)] == [(6, 4), (6, 2)]
