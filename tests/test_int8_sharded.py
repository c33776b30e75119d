"""int8 state under FSDP2, and its checkpoints on one, two and three ranks."""

import math

import int8_ranks
import pytest
import torch
import torch.distributed.checkpoint as dcp
from int8_ranks import RULES, SHAPES, built, checkpoint, resumed, train
from ranks import run_ranks
from safetensors.torch import load_file

from optfactory.errors import StateError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
KINDS = "distributed", "full", "file"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    for rule in RULES:
        train(*(run := built(rule)), range(3))
        checkpoint(dcp.save, *run, folder / f"{rule}-alone")
    run_ranks([int8_ranks.__file__], 3, folder, seconds=400)
    return torch.load(folder / "rank-0.pt")


def assert_near(found, expected, rule):
    """Within int8's 5% of the distance moved."""
    for name, start in built(rule)[0].named_parameters():
        assert (found[name] - expected[name]).norm() < 0.05 * (expected[name] - start).norm(), name


@pytest.mark.parametrize("rule", RULES)
def test_shards_train_as_one_process_does(results, rule):
    alone = train(*built(rule), range(6))
    assert_near(results[rule]["unbroken"], alone, rule)
    assert_near(results[rule]["from one"], alone, rule)


def test_each_rank_runs_the_kernel_on_its_share_of_the_codes(results):
    assert results["adamw"]["engines"] == {"cpu"}
    share = sum(math.prod(shape) for shape in SHAPES.values()) * 0.6
    assert results["adamw"]["bytes"] < 2.125 * share


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rule", RULES)
def test_the_same_ranks_resume_exactly(results, rule, kind):
    own = results[rule]
    torch.testing.assert_close(own[f"two {kind}"], own["unbroken"], rtol=0, atol=0)


@pytest.mark.parametrize("rule", RULES)
def test_one_rank_or_three_go_on_from_two(results, folder, rule):
    own, alone = results[rule], resumed(rule, folder)
    for kind in KINDS:
        assert_near(own[f"three {kind}"], own["unbroken"], rule)
        assert_near(alone[kind], own["unbroken"], rule)


@pytest.mark.parametrize("rule", RULES)
def test_float32_state_takes_over_the_values(results, folder, rule):
    found, expected = (load_file(folder / f"{rule}{x}.safetensors") for x in ("-wide", ""))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, check_dtype=False)


def test_a_shards_codes_are_refused_without_their_groups(results, folder):
    _, opt = built("adamw")
    saved = opt.state_dict()
    saved["state"] = dict(enumerate(torch.load(folder / "adamw-0.pt")["state"].values()))
    with pytest.raises(StateError, match="saved in shards"):
        opt.load_state_dict(saved)


def test_fsdp1_gathers_and_scatters_compact_state(results):
    for saved, loaded in results["fsdp1"]:
        assert saved and all(x.any() for x in saved)
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def test_torch_optim_refuses_what_zero_redundancy_has_consolidated(results):
    assert "torch.optim cannot read" in results["zero"]
