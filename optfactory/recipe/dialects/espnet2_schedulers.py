"""The schedulers that ESPnet 2 offers: its own, and some of PyTorch's."""

from itertools import pairwise

from optfactory.options import Count, Number
from optfactory.recipe.dialects import Config, RunLength
from optfactory.recipe.dialects.common import Section, factor, held, section_from, sequence
from optfactory.recipe.dialects.torch_schedulers import TORCH_SCHEDULERS, Schedules, direct, plateau

PER_EPOCH = ("steplr", "multisteplr", "exponentiallr", "cosineannealinglr")
# These multiply each group's rate by the same factor.
SCALING = ("warmuplr", "noamlr", "warmupsteplr", "steplr", "multisteplr", "exponentiallr")
_WARMUP = Count(25000, low=1)


def _piecewise(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    steps = args.values("warmup_steps_list", Count(0), [0, 25000])
    rates = args.values("warmup_lr_list", Number(0.0), [0.0, 0.001])
    if len(steps) != len(rates) or steps != sorted(set(steps)) or not any(steps):
        raise args.refusal("warmup_steps_list", "Expected rising steps, one for each rate.")
    lines = [
        {"name": "linear", "steps": end - start, "start_value": first, "min_lr": last}
        for (start, first), (end, last) in pairwise(zip(steps, rates, strict=True))
    ]
    tail = {"name": "inverse_sqrt", "warmup_steps": steps[-1], "offset": steps[-1]}
    # ESPnet numbers the first update 1.
    phases = held(rates[0], steps[0]), *lines, held(rates[-1], 1), tail
    return {"lr": sequence(*phases) | {"offset": 1}}


def _warmup_step(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    warmup, epoch = args.get("warmup_steps", _WARMUP), args.count("steps_per_epoch", 10000, low=1)
    size = args.count("step_size", 1, low=1) * epoch
    # Drops count from the start of the epoch in which the warm-up ends.
    drops = section_from(args, "step", step_size=size, gamma=factor(0.1), offset=warmup % epoch + 1)
    return {"lr": sequence({"name": "constant", "warmup_steps": warmup, "steps": warmup}, drops)}


def _warmup_plateau(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    # The constructor sets no rate, so the first update has the full one.
    warmup = args.get("warmup_steps", _WARMUP)
    # Each later step of the warm-up overwrites a drop.
    ramp = {"warmup_steps": warmup, "offset": -1, "hold_steps": warmup - 1}
    return {"lr": plateau(args, optimizer, run)["lr"] | ramp}


def _warmup_restarts(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    warmup = args.count("warmup_steps", 0)
    optimizer["lr"] = args.number("max_lr", 0.1)
    cycles = {
        "name": "cosine_warmup_restarts",
        "warmup_steps": warmup,
        "decay_steps": args.count("first_cycle_steps", low=warmup + 1) - warmup,
        "cycle_growth": args.number("cycle_mult", 1.0, low=1),
        "cycle_decay": args.get("gamma", factor(1.0)),
        "min_lr": args.number("min_lr", 0.001),
    }
    if warmup:
        return {"lr": cycles}
    # The constructor leaves the rate at min_lr, even where no warm-up starts from there.
    return {"lr": sequence(held(cycles["min_lr"], 1), cycles | {"offset": 1})}


_PER_UPDATE = ("cycliclr", "onecyclelr", "cosineannealingwarmrestarts")
SCHEDULERS = {
    **{name: TORCH_SCHEDULERS[name] for name in (*PER_EPOCH, *_PER_UPDATE, "reducelronplateau")},
    "warmuplr": direct("inverse_sqrt", warmup_steps=_WARMUP),
    "noamlr": direct("noam", model_size=Count(320, low=1), warmup_steps=_WARMUP),
    "piecewiselinearwarmuplr": _piecewise,
    "warmupsteplr": _warmup_step,
    "warmupreducelronplateau": _warmup_plateau,
    "cosineannealingwarmuprestarts": _warmup_restarts,
}
