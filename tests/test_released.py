"""What the first release stored still opens, and goes on as its own run did."""

import json

import numpy as np
import pytest
from released.runs import ENDED, FOLDER, RUNS, SAVED, recipe_facts

import optfactory as of


@pytest.mark.parametrize("path", sorted(FOLDER.glob("recipes/*.loaded")), ids=lambda p: p.stem)
def test_a_recipe_means_what_it_meant(path):
    stored, now = json.loads(path.read_text()), recipe_facts(path.with_suffix(""))
    assert now["rates"] == pytest.approx(stored["rates"], rel=1e-12)
    assert of.load_recipe(stored["recipe"]).to_dict() == now["recipe"]


@pytest.mark.parametrize(
    ("name", "suffix"), [(name, suffix) for name, (_, kinds) in RUNS.items() for suffix in kinds]
)
def test_a_run_resumes(name, suffix):
    weights, run = np.load(FOLDER / name / "weights.npz"), RUNS[name][0]()
    run.assign({key: both[0] for key, both in weights.items()})
    run.load(FOLDER / name / f"saved{suffix}")
    run.train(range(SAVED, ENDED))
    # Another processor may round a 16-bit weight, or a code, the other way.
    share = 0.02 if "16" in name or "int8" in name else 1e-4
    for key, ended in run.arrays().items():
        saved, expected = weights[key]
        assert np.linalg.norm(ended - expected) <= share * np.linalg.norm(expected - saved), key
