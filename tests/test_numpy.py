import numpy as np
import pytest
import torch

import optfactory as of

REFERENCES = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adadelta": lambda params, **kw: torch.optim.Adadelta(params, rho=0.95, eps=1e-8, **kw),
}


@pytest.mark.parametrize("name", of.list_optimizers())
@pytest.mark.parametrize("scale", [1, 1e-3, 1e-6])
@pytest.mark.parametrize("decay", [0, 0.1])
def test_rule_matches_torch(name, scale, decay):
    rng = np.random.default_rng(0)
    start = rng.normal(scale=0.1, size=(4, 3))
    ours, theirs = start.copy(), torch.tensor(start)
    opt = of.build(name, {"w": ours}, backend="numpy", weight_decay=decay)
    reference = REFERENCES[name]([theirs], weight_decay=decay)
    for grad in rng.normal(scale=scale, size=(200, 4, 3)):
        opt.step({"w": grad})
        theirs.grad = torch.tensor(grad)
        reference.step()
    assert np.linalg.norm(ours - theirs.numpy()) < 1e-9 * np.linalg.norm(theirs.numpy() - start)


@pytest.mark.parametrize("bad", [{"lr": -1}, {"lr": np.nan}, {"lr": 1, "alpha": 1}, {"rl": 1}])
def test_bad_arguments_are_refused(bad):
    with pytest.raises(of.OptFactoryError, match=next(iter(bad))):
        of.build("Adam", {"w": np.ones(1)}, backend="numpy", **bad)


def test_bad_gradient_changes_nothing():
    params = {"a": np.ones(2), "b": np.ones(2)}
    with pytest.raises(of.OptFactoryError, match="shape"):
        of.build("adam", params, backend="numpy").step({"a": np.ones(2), "b": np.ones(3)})
    assert (params["a"] == 1).all()
