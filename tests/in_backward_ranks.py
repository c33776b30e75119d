"""What each of two gloo ranks runs for test_in_backward.py."""

import sys

import pytest
import torch
import torch.distributed as dist
from test_in_backward import RECIPES, weights
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import optfactory as of
from optfactory.backends.pytorch import in_backward

in_backward.BUCKET_SIZES = 40, 40
RANK = int(sys.argv[1])
CASES = [RECIPES[name] for name in ("groups", "each norm", "window", "muon")] + ["lamb"]


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))


def train(model, opt, rows):
    for batch in torch.randn(6, 2, 8, 4, generator=torch.Generator().manual_seed(1)):
        opt.zero_grad()
        model(batch[rows]).square().mean().backward()
        assert rows != RANK or all(param.grad is None for param in model.parameters())
        opt.step()


expected = []
for recipe in CASES:
    train(model := make_model(), of.build(recipe, model), slice(None))
    expected.append(weights(model))

dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=RANK, world_size=2)
mesh = init_device_mesh("cpu", (2,))
for recipe, wanted in zip(CASES, expected, strict=True):
    model = make_model()
    for module in model[2], model[4], model:
        fully_shard(module, mesh=mesh)
    of.step_in_backward(opt := of.build(recipe, model))
    train(model, opt, RANK)
    found = [param.full_tensor() for param in model.parameters()]
    torch.testing.assert_close(found, wanted, rtol=0, atol=5e-6)

with pytest.raises(of.OptFactoryError, match="DDP"):
    of.step_in_backward(of.build("adam", nn.parallel.DistributedDataParallel(make_model())))
dist.destroy_process_group()
