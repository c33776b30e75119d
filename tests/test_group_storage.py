"""`state_dtype` and `compensation` in groups, and compact state under matrix rules."""

import copy

import numpy as np
import pytest
import torch
from arrays import chainer
from drivers import ENGINES, on, slots_of

import optfactory as of
from optfactory.errors import ArgumentError

RECIPE = {
    "optimizer": {"name": "adamw", "lr": 0.01},
    "state_dtype": "int8",
    "compensation": "stochastic",
    "groups": [{"match": "embed.*", "state_dtype": "float32", "compensation": "int16"}],
}


def draw(shapes, seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}


def dtypes(opt, param):
    return {key: x.dtype for key, x in opt.state[param].items() if x.shape == param.shape}


@on(ENGINES, "pytorch-array", "numpy-array", "chainer-array", "jax", "keras")
def test_a_group_trains_as_a_recipe_with_its_settings(backend):
    shapes, ends = {"embed.w": (20, 8), "body.w": (20, 8)}, []
    for recipe in (RECIPE, {"optimizer": RECIPE["optimizer"]}, RECIPE | {"groups": []}):
        driver = backend(recipe, draw(shapes, 0), "float16")
        for seed in (1, 2, 3):
            driver.step(draw(shapes, seed))
        ends.append({name: (x, slots_of(driver)[name]) for name, x in driver.weights().items()})
    np.testing.assert_equal(ends[0], {"embed.w": ends[1]["embed.w"], "body.w": ends[2]["body.w"]})


def test_a_group_dict_sets_them_and_resumes():
    def made():
        a, b = (torch.ones(200, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
        own = {"params": [a], "state_dtype": torch.int8, "compensation": "int8"}
        a.grad, b.grad = torch.ones_like(a), torch.ones_like(b)
        return a, b, of.build("adamw", [own, {"params": [b]}], engine="array")

    (a, b, opt), (c, d, resumed) = made(), made()
    opt.step()
    assert set(dtypes(opt, a).values()) == {torch.int8}
    assert set(dtypes(opt, b).values()) == {torch.float32, torch.int16}
    resumed.load_state_dict(copy.deepcopy(opt.state_dict()))
    torch.testing.assert_close([resumed.state[c], resumed.state[d]], [opt.state[a], opt.state[b]])
    with pytest.raises(of.OptFactoryError, match="torch.optim cannot read"):
        torch.optim.AdamW([{"params": [c]}, {"params": [d]}]).load_state_dict(opt.state_dict())


def test_bad_settings_are_refused():
    params = [torch.ones(2, requires_grad=True)]
    with pytest.raises(ArgumentError, match=r"compensation.*stochastic"):
        of.build("adamw", params, compensation="kahan")
    with pytest.raises(ArgumentError, match="native"):
        of.build("torch.LBFGS", params, compensation="int8")
    with pytest.raises(ArgumentError, match="state_dtype"):
        ENGINES["mlx"](
            {"optimizer": "adam", "groups": [{"state_dtype": "int8"}]}, draw({"w": 2}, 0)
        )
    assert of.load_recipe(of.load_recipe(RECIPE).to_dict()) == of.load_recipe(RECIPE)


@on(ENGINES, "pytorch-array", "numpy-array", "jax")
@pytest.mark.parametrize(
    ("name", "state_dtype", "share"),
    [("muon", "int8", 0.05), ("muon", "bfloat16", 0.01), ("soap", "int8", 0.08)],
)
def test_a_matrix_rule_keeps_compact_moments(backend, name, state_dtype, share, tmp_path):
    shapes = {"layer.kernel": (24, 24), "layer.bias": (24,)}
    start = draw(shapes, 0)
    plain, compact = (backend(name, start, state_dtype=x) for x in ("float32", state_dtype))
    for seed in range(1, 13):
        plain.step(draw(shapes, seed))
        compact.step(draw(shapes, seed))
    for key, wanted in plain.weights().items():
        gap = np.linalg.norm(compact.weights()[key] - wanted)
        assert 0 < gap < share * np.linalg.norm(wanted - start[key])
    compact.read(of.save_state, tmp_path / "state")
    resumed = backend(name, compact.weights(), state_dtype=state_dtype)
    resumed.write(of.load_state, tmp_path / "state")
    for driver in (compact, resumed):
        driver.step(draw(shapes, 13))
    np.testing.assert_equal(resumed.weights(), compact.weights())


@pytest.mark.parametrize("capturable", [False, True])
def test_muon_in_the_fewest_bytes(capturable):
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(3)))
    settings = {"state_dtype": "int8", "compensation": "stochastic", "capturable": capturable}
    opt = of.build({"optimizer": "muon", "clip": 1}, model.bfloat16(), lr=0.02, **settings)
    weight = model[1].weight
    before, weight.grad = weight.detach().clone(), torch.eye(128, dtype=torch.bfloat16)
    opt.step()
    assert sum(x.nbytes for x in opt.state[weight].values()) == 1.0625 * 128**2 + 8
    assert ((weight - before).diagonal() < -0.01).all()


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_a_lazy_link_passes_compact_state_on(state_dtype, tmp_path):
    def built(link=None):
        link = link or chainer.links.Linear(None, 2, initialW=0.5)
        return link, of.build("rmsprop", link, centered=True, state_dtype=state_dtype)

    link, opt = built()
    opt.update(lambda: chainer.functions.sum(link(np.float32([[1, 2, 3]])) ** 2))
    chainer.serializers.save_npz(tmp_path / "opt.npz", opt)
    chainer.serializers.load_npz(tmp_path / "opt.npz", lazy := built()[1])
    of.save_state(lazy, tmp_path / "state")
    of.load_state(resumed := built(link)[1], tmp_path / "state")
    for slot in ("square_avg", "grad_avg"):
        found, expected = (of.get_slot(x, link.W, slot) for x in (resumed, opt))
        np.testing.assert_allclose(found, expected, 1e-6)
