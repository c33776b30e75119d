"""What each of three ranks runs for tests/test_int8_sharded.py: `int8_ranks.py RANK FOLDER`."""

import copy
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as api
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard

import optfactory as of

RULES = {
    "adamw": {"name": "adamw", "lr": 0.01},
    "centered": {"name": "rmsprop", "centered": True, "momentum": 0.5},
    "muon": {"name": "muon", "lr": 0.01},
}
# Shards that end on a block or inside one, are uneven or empty, or are cut by columns.
SHAPES = {"even": (6, 128), "uneven": (5, 256), "odd": (7, 75), "row": (1, 200), "bias": (9,)}
SHAPES["columns"] = 4, 300
FULL = api.StateDictOptions(full_state_dict=True)


def built(rule, mesh=None):
    torch.manual_seed(0)
    model = torch.nn.Module()
    for name, shape in SHAPES.items():
        model.register_parameter(name, torch.nn.Parameter(torch.randn(shape)))
    if mesh is not None:
        placements = {model.columns: Shard(1)} if mesh.size() == 2 else {}
        fully_shard(model, mesh=mesh, shard_placement_fn=placements.get)
    return model, of.build({"optimizer": RULES[rule], "state_dtype": "int8"}, model)


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone()


def train(model, opt, steps):
    for step in steps:
        torch.manual_seed(step)
        for param in model.parameters():
            # Each row has its own scale, so that a block read with another's range would show.
            scale = 3.0 ** torch.arange(len(param)).reshape(-1, *[1] * (param.ndim - 1))
            grad = (torch.randn(param.shape) + 1) * scale
            if isinstance(param, DTensor):
                grad = torch.distributed.tensor.distribute_tensor(
                    grad, param.device_mesh, param.placements, src_data_rank=None
                )
            param.grad = grad
        opt.step()
        opt.zero_grad()
    return {name: whole(param) for name, param in model.named_parameters()}


def checkpoint(action, model, opt, folder, group=None):
    weights, state = api.get_state_dict(model, opt)
    action({"model": weights, "opt": state}, checkpoint_id=folder, process_group=group)
    if action is dcp.load:
        api.set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=state)


def on_two(rule, folder, mesh):
    model, opt = built(rule, mesh)
    train(model, opt, range(3))
    checkpoint(dcp.save, model, opt, folder / rule, mesh.get_group())
    of.save_state(opt, folder / f"{rule}.safetensors")
    full = api.get_optimizer_state_dict(model, opt, options=FULL)
    full = copy.deepcopy(full)
    torch.save(full, folder / f"{rule}-{dist.get_rank()}.pt")
    arrays = [getattr(x, "_local_tensor", x) for own in opt.state.values() for x in own.values()]
    results = {
        "unbroken": train(model, opt, range(3, 6)),
        "engines": {engine for engine, _ in of.engine_report(opt).values()},
        "bytes": sum(x.nbytes for x in arrays if x.ndim),
    }
    wide = of.build({"optimizer": RULES[rule]}, model)
    api.set_optimizer_state_dict(model, wide, full, options=FULL)
    of.save_state(wide, folder / f"{rule}-wide.safetensors")
    return results | {f"two {k}": x for k, x in resumed(rule, folder, mesh).items()}


def resumed(rule, folder, mesh=None):
    """The weights after going on from each kind of checkpoint. The first supplies the model's."""
    results = {}
    for kind in ("distributed", "full", "file"):
        model, opt = built(rule, mesh)
        checkpoint(dcp.load, model, opt, folder / rule, mesh and mesh.get_group())
        if kind != "distributed":
            opt = of.build({"optimizer": RULES[rule], "state_dtype": "int8"}, model)
        if kind == "full":
            full = torch.load(folder / f"{rule}-0.pt")
            api.set_optimizer_state_dict(model, opt, full, options=FULL)
        elif kind == "file":
            of.load_state(opt, folder / f"{rule}.safetensors")
        results[kind] = train(model, opt, range(3, 6))
    return results


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(70, 9, dtype=torch.bfloat16)


def stepped(model, opt):
    model(torch.randn(2, 70).bfloat16()).square().sum().backward()
    opt.step()
    return opt


def through_fsdp1(use_orig_params):
    """This rank's moments and codes, before and after FSDP1 has gathered and scattered them."""
    fsdp1, cpu = FullyShardedDataParallel, torch.device("cpu")
    model = fsdp1(linear(), device_id=cpu, use_orig_params=use_orig_params)
    # Offloading from a CPU leaves all slots in one buffer.
    config = torch.distributed.fsdp.FullOptimStateDictConfig(offload_to_cpu=False)
    fsdp1.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config)
    first, second = (of.build("adamw", model, state_dtype="int8") for _ in "ab")
    gathered = copy.deepcopy(fsdp1.optim_state_dict(model, stepped(model, first)))
    second.load_state_dict(fsdp1.optim_state_dict_to_load(model, second, gathered))
    params, slots = [x for x in model.parameters() if x.numel()], ("exp_avg", "compensation")
    return [[of.get_slot(opt, x, k) for x in params for k in slots] for opt in (first, second)]


def torch_optim_on_a_zero_state():
    cls, model = of.optimizer_class({"optimizer": "adamw", "state_dtype": "int8"}), linear()
    opt = stepped(model, ZeroRedundancyOptimizer(model.parameters(), cls))
    opt.consolidate_state_dict()
    if dist.get_rank() == 0:
        opt.load_state_dict(saved := opt.state_dict())
        try:
            torch.optim.AdamW(model.parameters()).load_state_dict(saved)
        except of.OptFactoryError as error:
            return str(error)


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3, timeout=timedelta(0, 200))
    two, three = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [0, 1, 2])
    results = {"fsdp1": [through_fsdp1(original) for original in (False, True)]}
    results["zero"] = torch_optim_on_a_zero_state()
    for rule in RULES:
        results[rule] = on_two(rule, folder, two) if rank < 2 else {}
        dist.barrier()
        results[rule] |= {f"three {k}": x for k, x in resumed(rule, folder, three).items()}
        model, opt = built(rule, three)
        checkpoint(dcp.load, model, opt, folder / f"{rule}-alone")
        results[rule]["from one"] = train(model, opt, range(3, 6))
    torch.save(results, folder / f"rank-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
