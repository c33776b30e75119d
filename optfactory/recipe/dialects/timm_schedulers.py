"""timm's schedules. Each is counted in epochs, unless `sched_on_updates` is on."""

import math
from collections.abc import Callable
from typing import NamedTuple

from optfactory.options import Count
from optfactory.recipe.dialects import Config
from optfactory.recipe.dialects.common import SHAPES, Section, epoch_length, factor, held, sequence
from optfactory.recipe.dialects.torch_schedulers import lowest_plateau, stretched
from optfactory.recipe.schedules.spec import RunLength, parse_schedule
from optfactory.rules.namespace import NUMBERS

_KEYS = (
    "sched_on_updates epochs warmup_epochs warmup_lr warmup_prefix min_lr cooldown_epochs "
    "decay_epochs decay_milestones decay_rate patience_epochs lr_cycle_mul lr_cycle_decay "
    "lr_cycle_limit lr_k_decay lr_noise_pct lr_noise_std lr_decay_fn lr_stable_timescale"
).split()


class _Clock(NamedTuple):
    """The schedule's steps in one epoch and in the warm-up, and the warm-up's options."""

    epoch: int
    warmup: int
    ramp: Section


def read_schedule(config: Config, lr: float, run: RunLength) -> Section | None:
    """Return the schedule of the rate, if there is one."""
    if config.states("sched") and "sched" not in config:
        raise config.refusal("sched", "timm refuses null here. For no schedule, write none.")
    reader = config.pick("sched", _SCHEDULERS, "cosine")
    schedule = None
    if reader:
        config.refuse_if_on("lr_noise", why="Random noise on the rate cannot be honoured.")
        updates = epoch_length(config, "sched", run)
        epoch = updates if config.flag("sched_on_updates") else 1
        warmup = _steps(config, "warmup_epochs", 5, epoch)
        ramp = {"warmup_steps": warmup, "warmup_from": config.number("warmup_lr", 1e-5)}
        schedule = stretched(reader(config, _Clock(epoch, warmup, ramp), lr), updates // epoch)
    config.ignore(*_KEYS, why="the schedule does not depend on it")
    return schedule


def _steps(config: Config, key: str, default: float, epoch: int) -> int:
    steps = config.number(key, default) * epoch
    if steps % 1:
        raise config.refusal(key, f"This makes {steps:g} steps, and only whole ones are honoured.")
    return int(steps)


def _after_warmup(config: Config, clock: _Clock, curve: Section, end: int | None = None) -> Section:
    """The warm-up replaces the start of the curve or, with `warmup_prefix`, comes before it.

    From its step `end` on, the curve gives way to its `min_lr`.
    """
    # With no warm-up, the first step has the base rate, whatever the curve says.
    rise = max(clock.warmup, 1)
    skipped = rise - clock.warmup if config.flag("warmup_prefix") else rise
    phases = [{"name": "constant", **clock.ramp, "steps": rise}, curve | {"offset": skipped}]
    if end is not None:
        phases[1]["steps"] = max(end - skipped, 0)
        phases.append(held(curve["min_lr"]))
    return sequence(*phases)


def _span(config: Config, clock: _Clock) -> Section:
    total = config.count("epochs", 300, low=1) * clock.epoch
    return {"total_steps": total, "min_lr": config.number("min_lr", 0.0)}


def _cosine(config: Config, clock: _Clock, lr: float) -> Section:
    config.require("lr_k_decay", 1)
    span, cycles = _span(config, clock), config.count("lr_cycle_limit", 1, low=1, high=1000)
    if cycles == 1:
        return _after_warmup(config, clock, {"name": "cosine", **span})
    first, growth = span["total_steps"], config.number("lr_cycle_mul", 1.0, low=1, high=100)
    curve = {"name": "cosine_restarts", "cycle_steps": first, "cycle_growth": growth}
    curve |= {"cycle_decay": config.get("lr_cycle_decay", factor(0.5)), "min_lr": span["min_lr"]}
    end = 0.0
    for _ in range(cycles):
        end = min(end * growth + first, 2**50)
    return _after_warmup(config, clock, curve, math.ceil(end))


def _poly(config: Config, clock: _Clock, lr: float) -> Section:
    config.require("lr_k_decay", 1)
    config.require("lr_cycle_limit", 1)
    power = config.number("decay_rate", 0.1, above=True)
    curve = {"name": "polynomial", **_span(config, clock), "power": power}
    return _after_warmup(config, clock, curve)


def _tanh(config: Config, clock: _Clock, lr: float) -> Section:
    config.require("lr_cycle_limit", 1)
    curve = {"name": "tanh", **_span(config, clock)}
    schedule = _after_warmup(config, clock, curve)
    if clock.warmup and not config.flag("warmup_prefix"):
        # Only this warm-up aims at the curve, not at the base rate.
        target = parse_schedule(curve, RunLength()).at(NUMBERS, clock.warmup, lr)
        schedule["phases"][0]["start_value"] = target
    return schedule


def _step(config: Config, clock: _Clock, lr: float) -> Section:
    # A period such as 2.4 epochs is whole when counted in hundredths of a step.
    period = config.number("decay_epochs", 90, above=True) * clock.epoch
    stride = 1 if period % 1 == 0 else 100
    if abs(period * stride - round(period * stride)) > 1e-6:
        raise config.refusal("decay_epochs", "Only two decimal places can be honoured.")
    drops = {"step_size": round(period * stride), "gamma": config.get("decay_rate", factor(0.1))}
    schedule = _after_warmup(config, clock, {"name": "step", **drops, "stride": stride})
    schedule["phases"][1]["offset"] *= stride
    return schedule


def _multistep(config: Config, clock: _Clock, lr: float) -> Section:
    epochs = config.values("decay_milestones", Count(0), [90, 180, 270])
    # timm drops the rate one step before each milestone.
    milestones = [max(epoch * clock.epoch - 1, 0) for epoch in epochs]
    drops = {"milestones": milestones, "gamma": config.get("decay_rate", factor(0.1))}
    return _after_warmup(config, clock, {"name": "multi_step", **drops})


def _warmup_stable_decay(config: Config, clock: _Clock, lr: float) -> Section:
    span = _span(config, clock)
    span["total_steps"] += clock.warmup if config.flag("warmup_prefix") else 0
    length = config.number("decay_epochs", 0.2, above=True)
    unit = span["total_steps"] - clock.warmup if length < 1 else clock.epoch
    shape = config.pick("lr_decay_fn", SHAPES, "1-sqrt")
    decay = {"decay_steps": round(length * unit), "shape": shape}
    return {"name": "warmup_stable_decay", **clock.ramp, **span, **decay}


def _plateau(config: Config, clock: _Clock, lr: float) -> Section:
    config.refuse_if_on("sched_on_updates", why="timm's plateau runs once per epoch.")
    drop = config.number("decay_rate", 0.1, above=True, high=1, below=True)
    return {
        "name": "plateau",
        **clock.ramp,
        "mode": "min" if "loss" in str(config.value("eval_metric", "top1")) else "max",
        "factor": drop,
        "patience": config.count("patience_epochs", 10),
        "ignore_steps": clock.warmup + 1 if clock.warmup else 0,
        "min_lr": lowest_plateau(lr, drop, config.number("min_lr", 0.0)),
    }


_SCHEDULERS: dict[str, Callable[[Config, _Clock, float], Section] | None] = {
    "cosine": _cosine,
    "poly": _poly,
    "tanh": _tanh,
    "step": _step,
    "multistep": _multistep,
    "constant": lambda config, clock, lr: {"name": "constant", **clock.ramp},
    "wsd": _warmup_stable_decay,
    "plateau": _plateau,
    "none": None,
}
