"""What each of two ranks runs for test_zero.py."""

import copy
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import optfactory as of
from optfactory import optim

SCHEDULE = {"name": "cosine", "warmup_steps": 2, "total_steps": 9}
GROUPS = [
    {"max_ndim": 1, "weight_decay": 0, "lr_scale": 2, "name": "vectors"},
    {"min_ndim": 2, "schedule": {"name": "linear", "total_steps": 7}},
]
RECIPES = {
    "schedule": {"optimizer": "adamw", "schedule": SCHEDULE},
    "groups": {"optimizer": "adamw", "schedule": SCHEDULE, "groups": GROUPS, "accumulate": 2},
    "muon": {"optimizer": "muon", "schedule": SCHEDULE, "wrap": ["cautious"]},
    "plateau": {"optimizer": "sgd", "schedule": {"name": "plateau", "patience": 0}},
    "names": {
        "optimizer": "muon",
        "groups": [{"match": "1.*", "lr_scale": 0.5}, {"match": "2.bias", "frozen": True}],
    },
}
SETTINGS = {"lr": 0.02, "weight_decay": 0.1}
CYCLED = {"optimizer": "adamw", "groups": [{"max_ndim": 1, "optimizer": "sgd"}]}


def make_model():
    torch.manual_seed(0)
    sizes = [(3, 4), (4, 6), (6, 2)]
    return torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))


def train(model, opt, steps, after=lambda: None):
    for step in steps:
        torch.manual_seed(step)
        model(torch.randn(5, 3)).square().mean().backward()
        opt.step()
        opt.zero_grad()
        after()
    return [param.detach().clone() for param in model.parameters()]


def alone(params, cls, **settings):
    return cls(params, **settings)


def saved(opt):
    """Every rank gets the whole state."""
    opt.consolidate_state_dict()
    found = [copy.deepcopy(opt.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(found)
    return found[0]


def resumed(name):
    def run(opt, steps, inner):
        report = (lambda: of.report_metric(inner, 1.0)) if name == "plateau" else lambda: None
        return train(model, opt, steps, report)

    def build(groups, **settings):
        return of.build(RECIPES[name], model if name == "names" else groups, **settings)

    def make():
        cls = build if name in ("names", "schedule") else of.optimizer_class(RECIPES[name])
        return ZeroRedundancyOptimizer(model.parameters(), cls, **SETTINGS)

    model = make_model()
    opt = build(list(model.parameters()), **SETTINGS)
    expected, model = run(opt, range(7), opt), make_model()
    run(opt := make(), range(3), opt.optim)
    assert all(param.grad is None for param in model.parameters())
    state, weights = saved(opt), copy.deepcopy(model.state_dict())
    ends = [run(opt, range(3, 7), opt.optim)]
    for again in (make(), opt):
        model.load_state_dict(weights)
        again.load_state_dict(state)
        ends.append(run(again, range(3, 7), again.optim))
    return [(end, expected) for end in ends]


def cycled_with_an_added_group():
    ends = []
    for make in (alone, ZeroRedundancyOptimizer):
        model = make_model()
        opt = make(model[:2].parameters(), of.optimizer_class(CYCLED), betas=(0.9, 0.99))
        train(model, opt, range(2))
        opt.add_param_group({"params": list(model[2].parameters())})
        scheduler = optim.lr_scheduler.OneCycleLR(opt, 0.1, 9)
        train(model, opt, range(2, 4), scheduler.step)
        opt.load_state_dict(saved(opt) if ends else copy.deepcopy(opt.state_dict()))
        ends.append(train(model, opt, range(4, 7), scheduler.step))
    return [ends]


def in_torchs_place(name, count):
    """With one parameter, a rank has none. The state passes from torch.optim and back."""
    ends = []
    for make in (alone, ZeroRedundancyOptimizer):
        model, state = make_model(), None
        for stage, module in enumerate([torch.optim, optim, optim, torch.optim]):
            params = [layer.weight for layer in model][:count]
            opt = make(params, getattr(module, name), lr=1e-3)
            if state:
                opt.load_state_dict(state)
            end = train(model, opt, range(2 * stage, 2 * stage + 2))
            state = saved(opt) if ends else copy.deepcopy(opt.state_dict())
        ends.append(end)
    return [ends]


CASES = [
    *[(resumed, name) for name in RECIPES],
    (cycled_with_an_added_group,),
    *[(in_torchs_place, name, count) for name in ("AdamW", "Muon") for count in (1, 3)],
]


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 40))
    results = []
    for case, *arguments in CASES:
        try:
            results.append(case(*arguments))
        except Exception:
            results.append(traceback.format_exc())
    torch.save(results, folder / f"rank-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
