"""Matrix rules on given gradients, in one process or on DTensors, with their work counted."""

import warnings
from collections import Counter
from functools import cache

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import optfactory as of
from optfactory.control import run_of
from optfactory.rules import Count, Rule, Slot, learning_rate

# Over two ranks, odd lengths split unevenly, and a length of 1 leaves a shard empty.
SHAPES = {
    "a": (9, 7),
    "b": (7, 10),
    "square": (6, 6),
    "conv": (5, 3, 2, 2),
    "row": (1, 5),
    "column": (5, 1),
    "empty": (0, 3),
    "bias": (3,),
}
LAYOUTS = {
    "rows": ((2,), [Shard(0)]),
    "columns": ((2,), [Shard(1)]),
    "copies": ((2,), [Replicate()]),
    "hybrid": ((2, 1), [Replicate(), Shard(0)]),
}


def whitened(xp, grad, param, state, h):
    """It has a matrix of its own, and a number that depends on the tensor and steers a branch."""
    if 0 in grad.shape:
        return grad, {}
    x, seen = xp.reshape(grad, (grad.shape[0], -1)), state.seen + xp.norm(grad)
    gram = xp.cond(seen > h.after, lambda: state.gram + x @ x.T, lambda: state.gram + 1)
    return -h.lr * xp.reshape(gram @ x, grad.shape) / (1 + seen), {"gram": gram, "seen": seen}


WHITENED = Rule(
    update=whitened,
    options={"lr": learning_rate(1e-3), "after": Count(8)},
    state={"gram": Slot(shape=lambda shape: (shape[0],) * 2), "seen": Slot(scalar=True)},
    elementwise=False,
)
MUON = {"name": "muon", "lr": 0.02}
SOAP = {"name": "soap", "precondition_frequency": 2, "precondition_1d": True}
WRAP = ["cautious", {"name": "ema", "decay": 0.5}]
RECIPES = {
    "muon": {"optimizer": MUON},
    "clipped": {"optimizer": MUON, "clip": {"tensor_norm": 2.0}, "wrap": WRAP},
    "capturable": {"optimizer": MUON | {"capturable": True}, "clip": {"norm": 5.0}, "wrap": WRAP},
    "adafactor": {"optimizer": "adafactor"},
    "normuon": {"optimizer": "normuon"},
    "soap": {"optimizer": SOAP, "clip": {"tensor_norm": 2.0}},
    "soap capturable": {"optimizer": SOAP | {"capturable": True}, "wrap": WRAP},
    "galore": {"optimizer": {"name": "galore", "rank": 3, "update_proj_gap": 2}},
    "whitened": {"optimizer": "whitened"},
    "whitened capturable": {"optimizer": {"name": "whitened", "capturable": True}},
}
CASES = [
    *[(name, "rows", "float32") for name in RECIPES],
    *[(name, layout, "float32") for name in ("muon", "soap") for layout in list(LAYOUTS)[1:]],
    *[("muon", "rows", dtype) for dtype in ("bfloat16", "float16", "float64")],
    ("capturable", "columns", "bfloat16"),
    ("galore", "rows", "bfloat16"),
]
RESUMED = ("soap", "galore")


class Work(TorchDispatchMode):
    """Counts collectives, and matrix products by their shapes."""

    def __init__(self):
        super().__init__()
        self.products, self.collectives = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.collectives += "c10d" in function.namespace
        if function is torch.ops.aten.mm.default:
            self.products[*args[0].shape, args[1].shape[1]] += 1
        return function(*args, **(kwargs or {}))


def drawn(seed, layout, dtype):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in SHAPES.items():
        tensors[name] = torch.randn(shape, generator=generator).to(getattr(torch, dtype))
        if layout:
            sizes, placements = LAYOUTS[layout]
            placements = placements if len(shape) > 1 else [Replicate()] * len(sizes)
            tensors[name] = distribute_tensor(tensors[name], mesh(sizes), placements)
    return tensors


@cache
def mesh(sizes):
    return init_device_mesh("cpu", sizes)


def built(name, layout, dtype="float32"):
    of.register("whitened", WHITENED)
    params = {key: torch.nn.Parameter(x) for key, x in drawn(0, layout, dtype).items()}
    return params, of.build(RECIPES[name], list(params.items()))


def train(params, opt, steps, layout, dtype="float32"):
    """Some gradients are missing, and in a clipped run one step is skipped."""
    work = Work()
    for step in steps:
        for index, (key, grad) in enumerate(drawn(1 + step, layout, dtype).items()):
            is_spoilt = step == 2 and key == "b" and run_of(opt).recipe.clip
            params[key].grad = grad * torch.nan if is_spoilt else grad
            if step == index % 4 and index < 5:
                params[key].grad = None
        with warnings.catch_warnings(action="ignore"), work:
            opt.step()
    return work


def everything(params, opt):
    """The weights and the state, whole."""
    found = {(key, slot): x for key, p in params.items() for slot, x in opt.state[p].items()}
    found |= {(key, "weights"): p.detach() for key, p in params.items()}
    found = {k: x.int() if x.dtype == torch.int16 else x for k, x in found.items()}  # For Gloo.
    return {k: x.full_tensor() if isinstance(x, DTensor) else x.clone() for k, x in found.items()}


def trained(name, layout, dtype):
    params, opt = built(name, layout, dtype)
    work = train(params, opt, range(6), layout, dtype)
    return everything(params, opt), dict(work.products), work.collectives


def checkpoint(params, opt, path, load):
    saved = {"weights": {key: p.detach() for key, p in params.items()}, "opt": opt.state_dict()}
    (dcp.load if load else dcp.save)(saved, checkpoint_id=path)
    if load:
        opt.load_state_dict(saved["opt"])


def resumed(folder, name):
    """Go on from one process's checkpoint, leave one for it, and resume that in each way."""
    params, opt = built(name, "rows")
    checkpoint(params, opt, folder / f"matrices-{name}-2", load=True)
    train(params, opt, range(2, 4), "rows")
    checkpoint(params, opt, path := folder / f"matrices-{name}-4", load=False)
    of.save_state(opt, f"{path}.safetensors")
    train(params, opt, range(4, 6), "rows")
    slots = [x for state in opt.state.values() for x in state.values() if x.ndim]
    share = sum(getattr(x, "_local_tensor", x).numel() for x in slots) / sum(
        map(torch.numel, slots)
    )
    ends = [everything(params, opt)]
    for layout, portable in ("rows", False), ("rows", True), ("columns", False):
        params, opt = built(name, layout)
        checkpoint(params, opt, path, load=True)
        if portable:
            opt = of.build(RECIPES[name], list(params.items()))
            of.load_state(opt, f"{path}.safetensors")
        train(params, opt, range(4, 6), layout)
        ends.append(everything(params, opt))
    dist.barrier()
    return ends, share
