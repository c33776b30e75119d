"""Two gloo ranks step DTensors the device's way, never read a value, and equal one process."""

import math
import sys

import torch
import torch.distributed as dist
from device_checks import COSINE, RULES, give, parameters, values
from test_device import no_reads
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from trajectories import error, problem

import optfactory as of
from optfactory.backends.pytorch import run

dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
mesh = init_device_mesh("cpu", (2,))
weights, grads = problem([(5, 3), (1, 4), (7,)], 12, dtype="float32")
grads[6][0][4, 0] = math.nan  # Only the second rank sees it.


def sharded(array):
    return distribute_tensor(torch.tensor(array), mesh, [Shard(0)])


for rule in RULES[0], *RULES[7:]:
    for more in {"clip": {"norm": 1}, "accumulate": 2}, {"clip": {"tensor_norm": 0.5}}:
        recipe = {"optimizer": rule, "schedule": COSINE, "wrap": ["cautious"], **more}
        run.accelerator_of = lambda *_: None
        alone = of.build(recipe, whole := parameters(weights, "cpu"))
        for each in grads:
            give(whole, each)
            alone.step()

        run.accelerator_of = lambda *_: torch.device("cpu")
        # Otherwise a window's counters are the host's, which here look like the device's.
        params = [sharded(w).requires_grad_() for w in weights]
        opt = of.build(recipe, params, capturable="accumulate" in more)
        for index, each in enumerate(grads):
            for param, grad in zip(params, each, strict=True):
                param.grad = sharded(grad)
            with no_reads(index >= 4):
                opt.step()
        found = values(param.full_tensor() for param in params)
        assert error(found, values(whole), weights) < 2e-5, recipe
        assert of.current_lr(opt) == of.current_lr(alone), recipe
dist.destroy_process_group()
