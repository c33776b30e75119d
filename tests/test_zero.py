"""`ZeroRedundancyOptimizer` on two gloo ranks equals one process, and resumes."""

import pytest
import torch
import zero_ranks
from ranks import run_ranks


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    run_ranks([zero_ranks.__file__], 2, folder, seconds=300)
    return [torch.load(folder / f"rank-{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize(
    "case", zero_ranks.CASES, ids=lambda x: "-".join(map(str, [x[0].__name__, *x[1:]]))
)
def test_both_ranks_end_with_the_expected_weights(results, case):
    for rank in results:
        pairs = rank[zero_ranks.CASES.index(case)]
        assert not isinstance(pairs, str), pairs
        for found, expected in pairs:
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
