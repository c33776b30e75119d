"""The schedules of `deepspeed.runtime.lr_schedules`, which step once per update."""

from optfactory.options import REQUIRED, Choice
from optfactory.recipe.dialects import Config, RunLength
from optfactory.recipe.dialects.common import Section, held, sequence
from optfactory.recipe.dialects.torch_schedulers import TORCH_SCHEDULERS, Reader, Schedules


def _ramp(params: Config, start: float) -> Section:
    return {
        "warmup_steps": max(params.count("warmup_num_steps", 1000, low=1), 2),
        "warmup_from": start,
        "warmup_shape": params.get("warmup_type", Choice("log", choices=("log", "linear"))),
    }


def _late(first: float, *phases: Section) -> Schedules:
    """A scheduler is at step -1 during the first update, and at step 0 during the second."""
    return {"lr": sequence(held(first, 1), *phases)}


def _warmup(params: Config, optimizer: Section, run: RunLength) -> Schedules:
    start = params.number("warmup_min_lr", 0.0)
    optimizer["lr"] = params.number("warmup_max_lr", optimizer["lr"])
    return _late(start, {"name": "constant", **_ramp(params, start)})


def _total(params: Config, run: RunLength, ramp: Section) -> int:
    total = params.count("total_num_steps", run.total_steps or REQUIRED, low=1)
    return int(max(total, ramp["warmup_steps"]))


def _warmup_decay(params: Config, optimizer: Section, run: RunLength) -> Schedules:
    start = params.number("warmup_min_lr", 0.0)
    optimizer["lr"] = params.number("warmup_max_lr", 0.001)
    ramp = _ramp(params, start)
    decay = {"name": "linear", "total_steps": _total(params, run, ramp), "min_lr": start}
    return _late(start, decay | ramp)


def _warmup_cosine(params: Config, optimizer: Section, run: RunLength) -> Schedules:
    ramp = _ramp(params, optimizer["lr"] * params.number("warmup_min_ratio", 0.0))
    steps = max(_total(params, run, ramp) - ramp["warmup_steps"], 1)
    floor = optimizer["lr"] * params.number("cos_min_ratio", 1e-4)
    fall = {"name": "cosine", "total_steps": steps, "min_lr": floor, "offset": 1}
    return _late(0.0, {"name": "constant", **ramp, "steps": ramp["warmup_steps"]}, fall)


def _one_cycle(params: Config, optimizer: Section, run: RunLength) -> Schedules:
    up = params.count("cycle_first_step_size", 2000, low=1)
    down = params.count("cycle_second_step_size", up, low=1)
    stairs = params.count("cycle_first_stair_count", 0)
    rise = _stairs(params, "cycle_first_stair_count", up, 0)
    fall = _stairs(params, "cycle_second_stair_count", down, stairs) | {"offset": 1}

    def cycle(rest: float, top: float, after: Section) -> Section:
        there = rise | {"start_value": rest, "min_lr": top}
        return sequence(there, held(top, 1), fall | {"start_value": top, "min_lr": rest}, after)

    low, optimizer["lr"] = params.number("cycle_min_lr"), params.number("cycle_max_lr")
    period, rate = params.count("decay_step_size", 0), params.number("decay_lr_rate", 0.0)
    decay = {"name": "inverse_time", "rate": rate / period if period else 0.0, "offset": 1}
    schedules = {"lr": cycle(low, optimizer["lr"], decay | {"start_value": low})}
    if params.flag("cycle_momentum", True) and "beta1" in optimizer:
        if period:
            params.require("decay_mom_rate", 0)
        least = params.number("cycle_min_mom", 0.8, high=1, below=True)
        most = params.number("cycle_max_mom", 0.9, high=1, below=True)
        # It replaces both betas, and the first update has the least momentum.
        optimizer["beta1"], optimizer["beta2"] = most, 0.99
        later = cycle(most, least, held(most)) | {"offset": 1}
        schedules["beta1"] = sequence(held(least, 1), later)
    params.ignore("cycle_min_mom", "cycle_max_mom", "decay_mom_rate", why="no momentum follows it")
    return schedules


def _stairs(params: Config, key: str, steps: int, default: int) -> Section:
    count = params.count(key, default) or steps
    if steps % count:
        raise params.refusal(key, f"Only a count that divides the {steps} steps can be honoured.")
    return {"name": "linear", "steps": steps, "total_steps": count, "step_length": steps // count}


SCHEDULERS: dict[str, Reader] = {
    "onecycle": _one_cycle,
    "warmuplr": _warmup,
    "warmupdecaylr": _warmup_decay,
    "warmupcosinelr": _warmup_cosine,
    **{name: reader for name, reader in TORCH_SCHEDULERS.items() if name != "reducelronplateau"},
}
