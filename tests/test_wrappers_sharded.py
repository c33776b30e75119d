"""Schedule-Free, Lookahead and adaptive clipping on two gloo ranks equal one process.

`test_wrappers_sharded.py RANK FOLDER` is what each rank runs.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from distributed_ranks import EMA, FULL, SGD, WRAPPERS, make_model, train, whole
from ranks import run_ranks

import optfactory as of

ADAPTIVE = {"clip": {"adaptive": 0.05}}
RECIPES = {
    "schedule_free": FULL | {"optimizer": {"name": "schedule_free_adamw", "lr": 0.02}},
    "adaptive": ADAPTIVE | {"optimizer": SGD, "accumulate": 2},
    "all": ADAPTIVE | {"optimizer": SGD, "wrap": ["cautious", {"name": "lookahead", "k": 2}, EMA]},
    "muon": ADAPTIVE | {"optimizer": "muon", "wrap": {"name": "lookahead", "k": 2}},
}
RUNS = [(wrapper, name, "auto") for wrapper in ("fsdp", "tensor") for name in RECIPES]
RUNS += [("hybrid", "all", "array")]


def run(wrapper, name, engine):
    """The training weights, those to evaluate, and the last norm."""
    model = WRAPPERS[wrapper](make_model()) if wrapper else make_model()
    opt = of.build(RECIPES[name], model, engine=engine)
    weights = train(model, opt, range(7), split=wrapper in ("fsdp", "hybrid"))
    with of.eval_weights(opt):
        return weights, [whole(x).detach().clone() for x in model.parameters()], of.grad_norm(opt)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks([__file__], 2, folder, seconds=400)
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(("wrapper", "name", "engine"), RUNS)
def test_two_ranks_equal_one_process(results, wrapper, name, engine):
    first, second = (own[wrapper, name, engine] for own in results)
    torch.testing.assert_close(first, run(None, name, engine), rtol=0, atol=2e-6)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 40))
    torch.save({case: run(*case) for case in RUNS}, folder / f"rank-{rank}.pt")
    dist.destroy_process_group()
