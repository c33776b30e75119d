"""What each rank of tests/test_distributed.py runs, and the single process that it must equal.

`distributed_ranks.py RANK FOLDER` runs every case, and saves what each returns or raises.
"""

import os
import sys
import traceback
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import sharded_matrices
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import optfactory as of
from optfactory.rules import Rule, learning_rate

FULL = {
    "optimizer": {"name": "adamw", "lr": 0.02},
    "schedule": {"name": "cosine", "warmup_steps": 2, "total_steps": 6},
    "groups": [{"max_ndim": 1, "weight_decay": 0}],
    "clip": {"norm": 0.1},
    "accumulate": 2,
}
SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9}
RECIPES = {
    "adamw": FULL,
    "bfloat16": FULL | {"state_dtype": "bfloat16"},
    "largest": {"optimizer": SGD, "clip": {"norm": 0.05, "p": "inf"}},
    "each": {"optimizer": SGD, "clip": {"tensor_norm": 0.05}},
    **{n: FULL | {"optimizer": {"name": n, "lr": 0.02}} for n in ("muon", "adafactor", "lamb")},
}
EMA = {"name": "ema", "decay": 0.5}
RECIPES |= {
    "prodigy": FULL | {"optimizer": {"name": "prodigy", "d0": 1e-2, "d_coef": 10}, "accumulate": 1},
    "wrapped": FULL | {"wrap": ["cautious", EMA]},
    "wrapped muon": RECIPES["muon"] | {"wrap": ["cautious", EMA]},
}
RECIPES |= {name: FULL | {"optimizer": {"name": name, "lr": 0.02}} for name in ("mars", "normuon")}
RESHARDED = ("muon", "normuon", "adamw", "adafactor", "bfloat16", "prodigy", "wrapped")


def make_model():
    """Over two ranks, 5 rows split unevenly, and the last layer's 1 row leaves a shard empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1))


def train(model, opt, steps, split=False):
    for step in steps:
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        batch = batch.chunk(2)[dist.get_rank()] if split else batch
        (model(batch[:, :3]) - batch[:, 3:]).square().mean().backward()
        opt.step()
        opt.zero_grad()
    return [whole(param).detach().clone() for param in model.parameters()]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def mesh(*shape):
    names = ("replicas", "shards")[-len(shape) :]
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def tensor_parallel(model):
    return parallelize_module(model, mesh(2), {"0": ColwiseParallel(), "2": RowwiseParallel()})


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp": lambda model: fully_shard(model, mesh=mesh(2)),
    "hybrid": lambda model: fully_shard(model, mesh=mesh(2, 1)),
    "tensor": tensor_parallel,
}
RUNS = [("fsdp", name, "auto") for name in RECIPES if name != "bfloat16"] + [
    ("fsdp", "adamw", "array"),
    *[("fsdp", name, "array") for name in ("largest", "lamb", "prodigy", "wrapped")],
    *[
        (wrapper, name, "auto")
        for wrapper in ("ddp", "hybrid", "tensor")
        for name in ("adamw", "muon", "prodigy")
    ],
]


def run(wrapper, recipe, engine):
    model = WRAPPERS[wrapper](make_model())
    opt = of.build(RECIPES[recipe], model, engine=engine)
    return train(model, opt, range(6), split=wrapper != "tensor"), of.grad_norm(opt)


def evaluated(name, wrapper=None):
    """Evaluate in mid-run. FSDP2's root keeps its gathered weights after a forward pass."""
    model = WRAPPERS[wrapper](make_model()) if wrapper else make_model()
    opt = of.build(RECIPES[name], model)
    train(model, opt, range(4), split=bool(wrapper))
    with torch.no_grad():
        outputs = [model(torch.ones(1, 3))]
        with of.eval_weights(opt):
            outputs.append(model(torch.ones(1, 3)))
    return outputs + train(model, opt, range(4, 6), split=bool(wrapper))


def totals(kind):
    """The ranks use different engines, and one parameter is whole on both."""

    def update(xp, grad, param, state, h):
        return xp.mean(grad) + 10 * xp.total(xp.norm(grad) ** 2) + 1000 * xp.total(grad), {}

    declared = {"norms_only": kind == "fused", "elementwise": False}
    of.register("planted", Rule(update=update, options={"lr": learning_rate(1.0)}, **declared))
    params = [nn.Parameter(halves(0.0, 0.0, 0.0)), nn.Parameter(torch.zeros(1))]
    opt = of.build("planted", params, engine=["auto", "array"][dist.get_rank()])
    params[0].grad, params[1].grad = halves(1.0, 2.0, 6.0), torch.tensor([3.0])
    opt.step()
    return [whole(param).tolist() for param in params], of.engine_report(opt)["0"][0]


def halves(*values):
    return distribute_tensor(torch.tensor(values), mesh(2), [Shard(0)])


def one_value_each():
    param = nn.Parameter(halves(0.0, 0.0))
    opt = of.build({"optimizer": "sgd", "clip": {"norm": 1}}, [param])
    param.grad, version = halves(3.0, 4.0), param._version
    opt.step()
    return param.full_tensor().tolist(), of.engine_report(opt)["0"][0], param._version > version


def partial_gradient():
    param = nn.Parameter(distribute_tensor(torch.zeros(2), mesh(2), [Replicate()]))
    opt = of.build({"optimizer": "sgd", "clip": {"norm": 1}}, [param])
    share = torch.tensor([[3.0, 0.0], [0.0, 4.0]])[dist.get_rank()]
    param.grad = DTensor.from_local(share, mesh(2), [Partial()])
    opt.step()
    return param.to_local().tolist()


def nan_on_one_rank(p):
    param = nn.Parameter(halves(0.0, 0.0))
    opt = of.build({"optimizer": "adam", "clip": {"norm": 1, "p": p}}, [param])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for values in [(1.0, torch.nan), (torch.nan, 1.0)]:
            param.grad = halves(*values)
            opt.step()
    skips = sum("skipped" in str(warning.message) for warning in caught)
    return param.to_local().tolist(), float(opt.state[param]["step"]), skips


def overflow_on_one_rank():
    param = nn.Parameter(halves(0.0, 0.0))
    opt = of.build({"optimizer": "sgd", "clip": {"norm": 1}}, [param])
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    for values in [(1.0, torch.inf), (3.0, 4.0)]:
        scale = float(scaler.scale(torch.tensor(1.0)))
        param.grad = halves(*values) * scale
        scaler.step(opt)
        scaler.update()
    return param.full_tensor().tolist(), scaler.get_scale()


def sharded_after_building():
    model = make_model()
    opt = of.build(FULL, model)
    WRAPPERS["fsdp"](model)
    for group in opt.param_groups:
        group["params"] = [model.get_parameter(name) for name in group["param_names"]]
    return train(model, opt, range(6), split=True), len(opt.state)


def checkpoint(model, opt, folder, load, **options):
    options = StateDictOptions(**options)
    saved = dict(zip(("model", "opt"), get_state_dict(model, opt, options=options), strict=True))
    (dcp.load if load else dcp.save)(saved, checkpoint_id=folder)
    if load:
        set_model_state_dict(model, saved["model"], options=options)
        set_optimizer_state_dict(model, opt, saved["opt"], options=options)


def resharded(folder, name):
    """Go on from one process's checkpoint, and leave one for it, both inside a window."""
    model = WRAPPERS["fsdp"](make_model())
    opt = of.build(RECIPES[name], model)
    checkpoint(model, opt, folder / f"{name}-3", load=True)
    train(model, opt, range(3, 5), split=True)
    checkpoint(model, opt, folder / f"{name}-5", load=False)
    of.save_state(opt, folder / f"{name}-5.safetensors")
    unbroken = train(model, opt, range(5, 8), split=True)
    checkpoint(model, of.build(RECIPES[name], model), folder / f"{name}-5", load=True)
    of.load_state(opt := of.build(RECIPES[name], model), folder / f"{name}-5.safetensors")
    return unbroken, train(model, opt, range(5, 8), split=True)


def broadcast_from_rank_0():
    """One rank holds a whole state, and hands out the shards."""
    model = make_model()
    opt = of.build(FULL, model)
    train(model, opt, range(3))
    weights, state = get_state_dict(model, opt) if dist.get_rank() == 0 else ({}, {})
    model = WRAPPERS["fsdp"](make_model())
    opt = of.build(FULL, model)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, weights, options=options)
    set_optimizer_state_dict(model, opt, state, options=options)
    return train(model, opt, range(3, 6), split=True)


def refusal(attempt):
    try:
        attempt()
    except of.OptFactoryError as error:
        return str(error)


def fsdp1(folder, use_orig_params):
    cpu = torch.device("cpu")
    model = FullyShardedDataParallel(make_model(), device_id=cpu, use_orig_params=use_orig_params)
    by_shape = {"optimizer": "adamw", "groups": FULL["groups"]}
    specs = [RECIPES["largest"], RECIPES["each"], "lamb", "adafactor", by_shape]
    refusals = [refusal(partial(of.build, spec, model)) for spec in specs]
    opt = of.build({"optimizer": SGD}, model)
    train(model, opt, range(3), split=True)
    refusals.append(refusal(lambda: of.save_state(opt, folder / "fragments")))
    with FullyShardedDataParallel.summon_full_params(model):
        return refusals, [param.detach().clone() for param in model.parameters()]


def zero_redundancy():
    def wrapped(recipe):
        return ZeroRedundancyOptimizer(model.parameters(), lambda own: of.build(recipe, own))

    model = WRAPPERS["ddp"](make_model())
    refused = [refusal(partial(wrapped, recipe)) for recipe in (RECIPES["largest"], "prodigy")]
    return refused, train(model, wrapped({"optimizer": SGD}), range(3), split=True)


def pipeline_stage():
    stage = DeviceMesh("cpu", [[0], [1]], mesh_dim_names=("stages", "shards"))["shards"]
    return refusal(lambda: of.build(FULL, fully_shard(make_model(), mesh=stage)))


def sixteen_bit(folder, wrapper, name, mode):
    """Resume through each kind of checkpoint. Collectives cannot send the default int16 codes."""

    def built():
        model = WRAPPERS[wrapper](make_model().bfloat16())
        return model, of.build(name, model, compensation=mode)

    def ended(model, opt, steps):
        for step in steps:
            generator = torch.Generator().manual_seed(2 * step + dist.get_rank())
            model(torch.randn(4, 3, generator=generator).bfloat16()).square().mean().backward()
            opt.step()
            opt.zero_grad()
        return torch.cat([whole(param).detach().flatten() for param in model.parameters()])

    first, *others = runs = [built() for _ in range(4)]
    ended(*first, range(3))
    checkpoint(*first, place := folder / f"{wrapper}-{name}-{mode}", load=False)
    of.save_state(first[1], place / "state")
    dist.barrier()
    for model, _ in others:
        model.load_state_dict(first[0].state_dict())
    checkpoint(*others[0], place, load=True)
    of.load_state(others[1][1], place / "state")
    full = StateDictOptions(full_state_dict=True)
    set_optimizer_state_dict(*others[2], get_state_dict(*first, options=full)[1], options=full)
    return [ended(*run, range(3, 8)) for run in runs]


SIXTEEN_BIT = [("fsdp", "muon", "int16"), ("fsdp", "adamw", "int8"), ("ddp", "adamw", "stochastic")]


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 40))
    cases = [
        *[(run, *arguments) for arguments in RUNS],
        *[(case,) for case in (one_value_each, partial_gradient, overflow_on_one_rank)],
        *[(case,) for case in (sharded_after_building, broadcast_from_rank_0)],
        *[(case,) for case in (zero_redundancy, pipeline_stage)],
        *[(evaluated, name, "fsdp") for name in ("wrapped", "wrapped muon")],
        *[(sharded_matrices.trained, *arguments) for arguments in sharded_matrices.CASES],
        *[(sharded_matrices.resumed, folder, name) for name in sharded_matrices.RESUMED],
        *[(totals, kind) for kind in ("fused", "matrix")],
        *[(nan_on_one_rank, p) for p in (2, "inf")],
        *[(resharded, folder, name) for name in RESHARDED],
        *[(sixteen_bit, folder, *arguments) for arguments in SIXTEEN_BIT],
        *[(fsdp1, folder, original) for original in (False, True)],
    ]
    results = {}
    for case, *arguments in cases:
        key = case.__name__, *[argument for argument in arguments if argument != folder]
        try:
            results[key] = case(*arguments)
        except Exception:
            results[key] = traceback.format_exc()
    torch.save(results, folder / f"rank-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
