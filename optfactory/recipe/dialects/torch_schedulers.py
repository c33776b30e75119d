"""The classes of `torch.optim.lr_scheduler`, which many tools name in their configs.

A reader takes the constructor's arguments and the optimizer section, whose values it may replace
as the class does. It returns a schedule for each hyperparameter, counted in calls of `step()`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from optfactory.options import Choice, Count, Number
from optfactory.recipe.dialects import Config, RunLength
from optfactory.recipe.dialects.common import (
    STEPS,
    Section,
    factor,
    held,
    run_total,
    section_from,
    sequence,
)

Schedules: TypeAlias = dict[str, Section]
Reader: TypeAlias = Callable[[Config, Section, RunLength], Schedules]

_ITERATIONS, _FLOOR = ("total_iters", Count(5, low=1)), ("eta_min", Number(0.0))
_PLATEAU = {
    "mode": Choice("min", choices=("min", "max")),
    "factor": Number(0.1, above=True, high=1, below=True),
    "patience": Count(10),
    "threshold": Number(1e-4, high=1, below=True),
    "threshold_mode": Choice("rel", choices=("rel", "abs")),
    "cooldown": Count(0),
}


def read_scheduler(
    reader: Reader, arguments: Config, optimizer: Section, run: RunLength, period: int = 1
) -> Schedules:
    """Return the schedules of a scheduler that is stepped once in `period` updates."""
    schedules = reader(arguments, optimizer, run)
    arguments.require("last_epoch", -1)
    arguments.ignore("verbose", why="only prints")
    arguments.refuse_unread()
    return {name: stretched(schedule, period) for name, schedule in schedules.items()}


def stretched(schedule: Section, period: int) -> Section:
    """Return a schedule whose every step lasts for `period` updates."""
    return schedule if period == 1 else schedule | {"step_length": period}


def direct(name: str, **options: Any) -> Reader:
    """Return the reader of a scheduler whose arguments are the options of one schedule."""
    return lambda args, optimizer, run: {"lr": section_from(args, name, **options)}


def _multi_step(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    milestones = args.values("milestones", Count(0))
    return {"lr": section_from(args, "multi_step", milestones=milestones, gamma=factor(0.1))}


def _linear(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    first = optimizer["lr"] * args.get("start_factor", factor(1 / 3))
    last = optimizer["lr"] * args.number("end_factor", 1.0, high=1)
    line = section_from(args, "linear", total_steps=_ITERATIONS, start_value=first, min_lr=last)
    return {"lr": sequence(line)}


def _constant(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    first = held(optimizer["lr"] * args.get("factor", factor(1 / 3)), args.count("total_iters", 5))
    return {"lr": sequence(first, {"name": "constant"})}


def plateau(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    """`ReduceLROnPlateau`."""
    rule = section_from(args, "plateau", **_PLATEAU)
    limits = args.number("min_lr", 0.0), args.number("eps", 1e-8)
    return {"lr": rule | {"min_lr": lowest_plateau(optimizer["lr"], rule["factor"], *limits)}}


def lowest_plateau(lr: float, drop: float, min_lr: float, eps: float = 1e-8) -> float:
    """Where `ReduceLROnPlateau` stops: it leaves out any drop of `eps` or less."""
    for _ in range(100_000):
        lower = max(lr * drop, min_lr)
        if lr - lower <= eps:
            return lr
        lr = lower
    return min_lr


def _momentum_name(args: Config, optimizer: Section) -> str | None:
    """The hyperparameter that `cycle_momentum` moves against the rate, if it is on."""
    if not args.flag("cycle_momentum", True):
        args.ignore("base_momentum", "max_momentum", why="cycle_momentum is off")
        return None
    for name in ("beta1", "momentum"):
        if name in optimizer:
            return name
    raise args.refusal("cycle_momentum", f"{optimizer['name']} has no momentum. Set it to false.")


def _one_cycle(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    args.refuse_if_on("three_phase", why="Only the cycle of two phases can be honoured.")
    if "total_steps" in args:
        total = args.count("total_steps", low=1)
    elif "epochs" in args and ("steps_per_epoch" in args or run.steps_per_epoch):
        total = args.count("epochs", low=1) * args.count("steps_per_epoch", run.steps_per_epoch)
    else:
        total = run_total(args, "total_steps", run)
    args.ignore("total_steps", "epochs", "steps_per_epoch")
    shape = args.pick("anneal_strategy", {"cos": "cosine", "linear": "linear"}, "cos")
    cycle = section_from(args, "one_cycle", total_steps=total, pct_start=Number(0.3, high=1))
    cycle["shape"], optimizer["lr"] = shape, args.number("max_lr")
    divisors = {"div_factor": 25.0, "final_div_factor": 1e4}
    schedules = {"lr": cycle | {k: args.number(k, v, above=True) for k, v in divisors.items()}}
    if name := _momentum_name(args, optimizer):
        optimizer[name] = args.get("base_momentum", factor(0.85))
        ratio = optimizer[name] / args.get("max_momentum", factor(0.95))
        schedules[name] = cycle | {"div_factor": ratio, "final_div_factor": 1.0}
    return schedules


def _cyclic(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    modes = ("triangular", "triangular2", "exp_range")
    mode = args.get("mode", Choice("triangular", choices=modes))
    cycle = {
        "name": "cyclic",
        "up_steps": args.count("step_size_up", 2000, low=1),
        "down_steps": args.count("step_size_down", None, low=1),
        "cycle_decay": 0.5 if mode == "triangular2" else 1.0,
        "gamma": args.get("gamma", factor(1.0)) if mode == "exp_range" else 1.0,
    }
    args.ignore("gamma", "scale_mode", why="the mode does not read it")
    optimizer["lr"] = args.number("base_lr")
    schedules = {"lr": cycle | {"peak": args.number("max_lr")}}
    if name := _momentum_name(args, optimizer):
        optimizer[name] = args.get("max_momentum", factor(0.9))
        schedules[name] = cycle | {"peak": args.number("base_momentum", 0.8)}
    return schedules


TORCH_SCHEDULERS: dict[str, Reader] = {
    "constantlr": _constant,
    "cosineannealinglr": direct("cosine", total_steps=("T_max", STEPS), min_lr=_FLOOR, cycles=0.5),
    "cosineannealingwarmrestarts": direct(
        "cosine_restarts",
        cycle_steps=("T_0", STEPS),
        cycle_growth=("T_mult", Count(1, low=1)),
        min_lr=_FLOOR,
    ),
    "cycliclr": _cyclic,
    "exponentiallr": direct("exponential", gamma=factor()),
    "linearlr": _linear,
    "multisteplr": _multi_step,
    "onecyclelr": _one_cycle,
    "polynomiallr": direct("polynomial", total_steps=_ITERATIONS, power=Number(1.0, above=True)),
    "reducelronplateau": plateau,
    "steplr": direct("step", step_size=STEPS, gamma=factor(0.1)),
}
