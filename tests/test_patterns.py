"""A `regex` selector cannot hang a build."""

import numpy as np
import pytest

import optfactory as of
from optfactory.recipe import patterns

NAME = "encoder.layers.11.self_attention.output_projection.weight"


def moved(regex):
    weights = {NAME: np.zeros(1), "head.bias": np.zeros(1)}
    opt = of.build({"optimizer": "sgd", "groups": [{"regex": regex, "frozen": True}]}, weights)
    opt.step({name: np.ones(1) for name in weights})
    return [name for name, weight in weights.items() if weight[0]]


@pytest.mark.parametrize(
    "regex", ["(.*)*!", "(?x)(.+) #\n +!", "(.|.)" * 50 + "!", ".?" * 50 + "!", ".*" * 30 + "!"]
)
def test_endless_backtracking_is_an_error(regex, monkeypatch):
    monkeypatch.setattr(patterns, "SECONDS", 0.2)
    with pytest.raises(of.OptFactoryError, match=r"groups\[0\].regex: .* backtracking"):
        moved(regex)


@pytest.mark.parametrize("regex", [r"^(?!.*bias)", r"layers(\.\d+)+", r"(\d)\1"])
def test_every_kind_of_expression_still_selects(regex):
    assert moved(regex) == ["head.bias"]
