"""Two gloo ranks on loopback equal one process. distributed_ranks.py holds what they run."""

import math
from collections import Counter

import distributed_ranks
import pytest
import sharded_matrices
import torch
from distributed_ranks import FULL, RECIPES, RESHARDED, RUNS, SGD, checkpoint, make_model, train
from ranks import run_ranks

import optfactory as of
from optfactory.backends.pytorch.owners import rounds

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def alone(recipe, steps):
    model = make_model()
    opt = of.build(recipe, model)
    train(model, opt, range(steps))
    return model, opt


def assert_equals_one_process(weights, recipe, steps):
    expected = list(alone(recipe, steps)[0].parameters())
    # bfloat16 state is rounded at random, by position in the shard: 2^-8 of each update's size.
    tolerance = steps / 2 * 0.02 * 2**-8 if "state_dtype" in recipe else 2e-6
    torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    """Returns what a case gave on each rank."""
    for name in RESHARDED:
        checkpoint(*alone(RECIPES[name], 3), folder / f"{name}-3", load=False)
    for name in sharded_matrices.RESUMED:
        run = sharded_matrices.built(name, None)
        sharded_matrices.train(*run, range(2), None)
        sharded_matrices.checkpoint(*run, folder / f"matrices-{name}-2", load=False)
    run_ranks([distributed_ranks.__file__], 2, folder, seconds=400)
    saved = [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]

    def of_case(*key):
        for result in (found := [own[key] for own in saved]):
            assert not str(result).startswith("Traceback"), result
        return found

    return of_case


@pytest.mark.parametrize(("wrapper", "recipe", "engine"), RUNS)
def test_training_equals_one_process(results, wrapper, recipe, engine):
    (weights, norm), (others, other_norm) = results("run", wrapper, recipe, engine)
    assert_equals_one_process(weights, RECIPES[recipe], 6)
    assert all(map(torch.equal, weights, others))
    assert norm == other_norm == pytest.approx(of.grad_norm(alone(RECIPES[recipe], 6)[1]), 1e-5)


@pytest.mark.parametrize("case", distributed_ranks.SIXTEEN_BIT, ids="-".join)
def test_sixteen_bit_weights_resume_exactly_and_alike_on_both_ranks(results, case):
    own, others = results("sixteen_bit", *case)
    assert all(torch.equal(own[0], weights) for weights in own + others)


def test_ranks_that_hold_3_and_4_clip_to_norm_1_in_the_fused_kernel(results):
    assert results("one_value_each") == [(pytest.approx([-0.6, -0.8]), "cpu", True)] * 2


@pytest.mark.parametrize("name", ["wrapped", "wrapped muon"])
def test_evaluation_weights_come_and_go_under_fsdp2(results, name):
    expected = distributed_ranks.evaluated(name)
    assert not torch.allclose(*expected[:2], atol=1e-3)
    for found in results("evaluated", name, "fsdp"):
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize(("kind", "engine"), [("fused", "cpu"), ("matrix", "array")])
def test_sums_count_each_value_and_each_tensor_once(results, kind, engine):
    expected = [[3 + 10 * 50 + 1000 * 12] * 3, [3 + 10 * 50 + 1000 * 12]]
    assert results("totals", kind) == [(expected, engine), (expected, "array")]


def test_a_gradient_that_is_a_partial_sum_is_summed_first(results):
    assert results("partial_gradient") == [pytest.approx([-0.6, -0.8])] * 2


@pytest.mark.parametrize("p", [2, "inf"])
def test_a_nan_on_one_rank_makes_both_skip(results, p):
    assert results("nan_on_one_rank", p) == [([0.0], 0.0, 2)] * 2


def test_a_loss_scalers_overflow_on_one_rank_makes_both_skip(results):
    assert results("overflow_on_one_rank") == [(pytest.approx([-0.6, -0.8]), 4.0)] * 2


def test_parameters_swapped_for_sharded_ones_after_building(results):
    for weights, states in results("sharded_after_building"):
        assert_equals_one_process(weights, FULL, 6)
        assert states == len(weights)


def test_a_whole_state_is_broadcast_into_shards(results):
    for weights in results("broadcast_from_rank_0"):
        assert_equals_one_process(weights, FULL, 6)


@pytest.mark.parametrize("name", RESHARDED)
@pytest.mark.parametrize("portable", [False, True])
def test_a_run_goes_from_one_process_to_two_and_back(results, folder, name, portable):
    for unbroken, resumed in results("resharded", name):
        assert_equals_one_process(unbroken, RECIPES[name], 8)
        assert all(map(torch.equal, unbroken, resumed))
    model, opt = alone(RECIPES[name], 0)
    checkpoint(model, opt, folder / f"{name}-5", load=True)
    if portable:
        of.load_state(opt := of.build(RECIPES[name], model), folder / f"{name}-5.safetensors")
    assert_equals_one_process(train(model, opt, range(5, 8)), RECIPES[name], 8)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_runs_elementwise_rules_and_refuses_the_rest(results, use_orig_params):
    for refusals, weights in results("fsdp1", use_orig_params):
        assert all("FSDP1" in message for message in refusals)
        assert_equals_one_process(weights, {"optimizer": SGD}, 3)


def test_zero_redundancy_runs_but_refuses_global_clipping_and_totals(results):
    for refusals, weights in results("zero_redundancy"):
        assert all("ZeroRedundancyOptimizer gives each rank some" in x for x in refusals)
        assert_equals_one_process(weights, {"optimizer": SGD}, 3)


def test_a_pipeline_stage_refuses_global_clipping(results):
    assert all("leaves out some ranks" in message for message in results("pipeline_stage"))


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("saved_after", [0, 3])
def test_checkpointing_changes_nothing_even_before_the_first_step(tmp_path, flatten, saved_after):
    options = {"flatten_optimizer_state_dict": flatten}
    expected = list(alone(FULL, 6)[0].parameters())
    for load, run in [(False, alone(FULL, saved_after)), (True, alone(FULL, 0))]:
        checkpoint(*run, tmp_path, load, **options)
        assert all(map(torch.equal, train(*run, range(saved_after, 6)), expected))


def test_a_checkpoint_is_matched_by_name(tmp_path):
    checkpoint(*alone(FULL, 3), tmp_path, load=False)
    model = make_model()
    layers = [layer.named_parameters(name) for name, layer in model.named_children()]
    opt = of.build(FULL, [pair for layer in layers[::-1] for pair in layer])
    checkpoint(model, opt, tmp_path, load=True)
    assert_equals_one_process(train(model, opt, range(3, 6)), FULL, 6)


def assert_close(found, expected):
    """One process updates these matrices one by one too, so only a clipped norm's sum differs."""
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("recipe", "layout", "dtype"), sharded_matrices.CASES)
def test_each_matrix_is_worked_on_by_one_rank(results, recipe, layout, dtype):
    expected, products, _ = sharded_matrices.trained(recipe, None, dtype)
    ranks = results("trained", recipe, layout, dtype)
    for found, _, _ in ranks:
        assert_close(found, expected)
    assert sum((Counter(own) for _, own, _ in ranks), Counter()) == products
    assert products or recipe == "adafactor"


def test_the_work_is_balanced_and_takes_two_collectives_a_step(results):
    ranks = results("trained", "muon", "rows", "float32")
    loads = [sum(math.prod(shape) * n for shape, n in own.items()) for _, own, _ in ranks]
    assert max(loads) < 0.6 * sum(loads)
    assert [collectives for _, _, collectives in ranks] == [2 * 6] * 2


def test_rounds_are_balanced_and_keep_to_the_limit():
    costs = dict(enumerate([4, 1, 3, 4] * 8))
    found = list(rounds(costs, costs | {0: 99}, 4, 8))
    assert sorted(job for owners in found for job in owners) == list(costs)
    loads = [[[j for j in owners if owners[j] == rank] for rank in range(4)] for owners in found]
    assert [0] in loads[0]
    assert all(sum(map(costs.get, jobs)) <= 8 for ranks in loads for jobs in ranks)
    assert sum(max(sum(map(costs.get, jobs)) for jobs in ranks) for ranks in loads) <= 96 / 4 + 2


@pytest.mark.parametrize("name", sharded_matrices.RESUMED)
def test_slots_of_their_own_shapes_are_sharded_and_reshard(results, folder, name):
    expected = sharded_matrices.trained(name, None, "float32")[0]
    for (unbroken, *resumed), share in results("resumed", name):
        assert share < 0.7
        assert_close(unbroken, expected)
        for found in resumed:
            torch.testing.assert_close(found, unbroken, rtol=0, atol=0)
    params, opt = sharded_matrices.built(name, None)
    sharded_matrices.checkpoint(params, opt, folder / f"matrices-{name}-4", load=True)
    sharded_matrices.train(params, opt, range(4, 6), None)
    assert_close(sharded_matrices.everything(params, opt), expected)
