"""Recipes read from args.yaml, against timm's factories in the order of its train.py."""

from types import SimpleNamespace

import pytest
import torch
from dialects.toy import EPOCHS, METRICS, STEPS_PER_EPOCH, Toy, Trace, assert_same, load, train

ARGS = {
    **{"opt": "sgd", "opt_eps": None, "opt_betas": None, "momentum": 0.9, "weight_decay": 0.01},
    **{"lr": 0.02, "sched": "cosine", "epochs": EPOCHS, "warmup_epochs": 2, "warmup_lr": 1e-4},
    **{"min_lr": 1e-3, "decay_epochs": 2, "decay_rate": 0.5, "lr_cycle_decay": 0.5},
    **{"clip_grad": None, "clip_mode": "norm", "grad_accum_steps": 1, "patience_epochs": 0},
}
OPTIMIZERS = "sgd momentum sgdw adam adamw adamwlegacy adamax adadelta adagrad nadam radam radamw"
CHANGES = [
    *({"opt": name} for name in f"{OPTIMIZERS} rmsprop rmsproptf lion lamb".split()),
    {"opt": "AdamW", "opt_eps": 1e-3, "opt_betas": [0.8, 0.9], "opt_kwargs": {"amsgrad": True}},
    {"opt": "lamb", "weight_decay": 0.0, "clip_grad": 5.0},
    {"opt": "lamb", "clip_grad": 0.5},
    {"opt_eps": 1e-3, "opt_betas": [0.8, 0.9], "clip_grad": 1.0, "grad_accum_steps": 2},
    {"clip_grad": 0.1, "clip_mode": "value"},
    {"sched": "none"},
    {"sched": "plateau"},
    {"sched": "plateau", "warmup_epochs": 4, "patience_epochs": 0},
    {"sched": "plateau", "warmup_epochs": 0, "patience_epochs": 0},
    {"sched": "step", "decay_epochs": 2.4},
    {"sched": "wsd", "decay_epochs": 0.4, "lr_decay_fn": "cosine"},
    {"epochs": 2, "warmup_epochs": 1, "lr_cycle_limit": 2, "lr_cycle_mul": 1.5},
    {"epochs": 2, "lr_cycle_limit": 3, "sched_on_updates": True, "warmup_prefix": True},
    *(
        {"sched": name, "epochs": 5, "decay_milestones": [1, 4], **clock}
        for name in ("cosine", "step", "multistep", "poly", "tanh", "constant", "wsd")
        for clock in (
            {},
            {"warmup_epochs": 0},
            {"warmup_prefix": True},
            {"sched_on_updates": True},
        )
    ),
]


def run_timm(timm, config):
    args, model = SimpleNamespace(**config), Toy()
    extra = config.get("opt_kwargs", {})
    optimizer = timm.optim.create_optimizer_v2(model, **timm.optim.optimizer_kwargs(args), **extra)
    scheduler, _ = timm.scheduler.create_scheduler_v2(
        optimizer, **timm.scheduler.scheduler_kwargs(args), updates_per_epoch=STEPS_PER_EPOCH
    )
    trace, window = Trace(model).watch(optimizer), args.grad_accum_steps
    clip = {"norm": torch.nn.utils.clip_grad_norm_, "value": torch.nn.utils.clip_grad_value_}
    for epoch in range(EPOCHS):
        for update in range(epoch * STEPS_PER_EPOCH, (epoch + 1) * STEPS_PER_EPOCH):
            for batch in range(update * window, (update + 1) * window):
                (model(batch) / window).backward()
            if args.clip_grad is not None:
                clip[args.clip_mode](model.parameters(), args.clip_grad)
            optimizer.step()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step_update(update + 1)
        if scheduler:
            scheduler.step(epoch + 1, METRICS[epoch])
    return trace.to_dict()


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler")
@pytest.mark.parametrize("change", CHANGES, ids=lambda c: "-".join(map(str, c.values())))
def test_trains_as_timm_does(timm, change):
    config = ARGS | change
    ours = train(load(config))
    # PyTorch's NAdam keeps its product of momenta in float32.
    assert_same(ours, run_timm(timm, config), atol=1e-6 if config["opt"] == "nadam" else 1e-9)


@pytest.mark.parametrize(("opt", "lr"), [("sgd", 0.4), ("adamw", 0.2)])
def test_the_rate_is_scaled_from_lr_base_once_the_devices_are_known(opt, lr):
    config = ARGS | {"opt": opt, "lr": None, "batch_size": 128, "grad_accum_steps": 2}
    assert load(config, overrides=["world_size=4"]).optimizer.options["lr"] == lr
