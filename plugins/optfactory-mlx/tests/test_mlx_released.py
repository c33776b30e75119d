"""Runs that release 0.1.0 saved after three steps, of a model that it read in another way.

With that release on the path, running this file wrote the files in `released`.
Never write them again.
"""

import copy
import warnings
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import optfactory as of
from optfactory.control import run_of

FOLDER = Path(__file__).parent / "released"
RECIPES = {
    "layer-decay": {"optimizer": {"name": "adamw", "lr": 0.05}, "groups": [{"layer_decay": 0.5}]},
    "muon-head": {"optimizer": {"name": "muon", "lr": 0.05}},
}


def build(name):
    model = nn.Module()
    model.embed = nn.Embedding(9, 4)
    model.blocks = [nn.Linear(4, 4) for _ in range(2)]
    model.lm_head = nn.Linear(4, 7, bias=False)
    return model, of.build(RECIPES[name], model)


def train(model, opt, steps):
    for rng in map(np.random.default_rng, steps):
        draw = rng.standard_normal
        opt.update(
            model, tree_map(lambda w, draw=draw: mx.array(draw(w.shape)), model.parameters())
        )
    return np.concatenate([np.ravel(x) for _, x in tree_flatten(model.parameters())])


def read(name):
    """The optimizer's state and the weights when it was saved, and the weights after six steps."""
    saved = tree_unflatten(list(mx.load(FOLDER / f"{name}.npz").items()))
    return saved["state"], saved["weights"], np.array(saved["ended"])


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_of_the_first_release_keeps_its_reading(name, tmp_path):
    entries, weights, ended = read(name)
    model, opt = build(name)
    new = dict(opt.state)
    with pytest.raises(of.OptFactoryError, match="does not fit"):
        opt.state = {"step": mx.array(0)}
    assert list(opt.state) == list(new) and all(opt.state[key] is new[key] for key in new)
    model.update(weights)
    with pytest.warns(of.OptFactoryWarning, match="began with optfactory 0.1.0") as caught:
        opt.state = entries
        model, opt = copy.deepcopy((model, opt))
    assert len(caught) == 2 and run_of(opt).snapshot(None).former
    of.save_state(opt, tmp_path / "state")
    opt = of.build(RECIPES[name], model)
    with pytest.warns(of.OptFactoryWarning, match="began with optfactory 0.1.0"):
        of.load_state(opt, tmp_path / "state")
    np.testing.assert_allclose(train(model, opt, range(3, 6)), ended, atol=1e-5)
    with warnings.catch_warnings(action="error"):
        opt.state = new
    fresh = build(name)
    fresh[0].update(model.parameters())
    assert (train(model, opt, [0]) == train(*fresh, [0])).all()


if __name__ == "__main__":
    for name in RECIPES:
        model, opt = build(name)
        train(model, opt, range(3))
        saved = dict(tree_flatten({"state": opt.state, "weights": model.parameters()}))
        mx.savez(FOLDER / name, **saved, ended=mx.array(train(model, opt, range(3, 6))))
