"""The classes of `torch.optim.lr_scheduler`, which many tools name in their configs.

A reader takes the constructor's arguments and the optimizer section, whose values it may replace
as the class does. It returns a schedule for each hyperparameter, counted in calls of `step()`.
"""

from collections.abc import Callable
from typing import TypeAlias

from optfactory.options import Choice, Count
from optfactory.recipe.dialects.common import Section, factor, held, run_total, sequence
from optfactory.recipe.dialects.config import Config
from optfactory.recipe.schedules.spec import RunLength

Schedules: TypeAlias = dict[str, Section]
Reader: TypeAlias = Callable[[Config, Section, RunLength], Schedules]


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
    if period == 1:
        return schedule
    return schedule | {"step_length": period}


def _step(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    size = args.count("step_size", low=1)
    return {"lr": {"name": "step", "step_size": size, "gamma": factor(args, "gamma", 0.1)}}


def _multi_step(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    drops = {"milestones": args.values("milestones", Count(0)), "gamma": factor(args, "gamma", 0.1)}
    return {"lr": {"name": "multi_step", **drops}}


def _exponential(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    return {"lr": {"name": "exponential", "gamma": factor(args, "gamma")}}


def _cosine(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    span = {"total_steps": args.count("T_max", low=1), "min_lr": args.number("eta_min", 0.0)}
    return {"lr": {"name": "cosine", **span, "cycles": 0.5}}


def _cosine_restarts(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    return {
        "lr": {
            "name": "cosine_restarts",
            "cycle_steps": args.count("T_0", low=1),
            "cycle_growth": args.count("T_mult", 1, low=1),
            "min_lr": args.number("eta_min", 0.0),
        }
    }


def _linear(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    return {
        "lr": sequence(
            {
                "name": "linear",
                "start_value": optimizer["lr"] * factor(args, "start_factor", 1 / 3),
                "min_lr": optimizer["lr"] * args.number("end_factor", 1.0, high=1),
                "total_steps": args.count("total_iters", 5, low=1),
            }
        )
    }


def _constant(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    first = held(optimizer["lr"] * factor(args, "factor", 1 / 3), args.count("total_iters", 5))
    return {"lr": sequence(first, {"name": "constant"})}


def _polynomial(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    total, power = args.count("total_iters", 5, low=1), args.number("power", 1.0, above=True)
    return {"lr": {"name": "polynomial", "total_steps": total, "power": power}}


def plateau(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    """`ReduceLROnPlateau`."""
    drop = args.number("factor", 0.1, above=True, high=1, below=True)
    floor = lowest_plateau(
        optimizer["lr"], drop, args.number("min_lr", 0.0), args.number("eps", 1e-8)
    )
    return {
        "lr": {
            "name": "plateau",
            "mode": args.get("mode", Choice("min", choices=("min", "max"))),
            "factor": drop,
            "patience": args.count("patience", 10),
            "threshold": args.number("threshold", 1e-4, high=1, below=True),
            "threshold_mode": args.get("threshold_mode", Choice("rel", choices=("rel", "abs"))),
            "cooldown": args.count("cooldown", 0),
            "min_lr": floor,
        }
    }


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
    cycle = {
        "name": "one_cycle",
        "total_steps": total,
        "pct_start": args.number("pct_start", 0.3, high=1),
        "shape": args.pick("anneal_strategy", {"cos": "cosine", "linear": "linear"}, "cos"),
    }
    optimizer["lr"] = args.number("max_lr")
    divisors = {
        "div_factor": args.number("div_factor", 25.0, above=True),
        "final_div_factor": args.number("final_div_factor", 1e4, above=True),
    }
    schedules = {"lr": cycle | divisors}
    if name := _momentum_name(args, optimizer):
        optimizer[name] = factor(args, "base_momentum", 0.85)
        ratio = optimizer[name] / factor(args, "max_momentum", 0.95)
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
        "gamma": factor(args, "gamma", 1.0) if mode == "exp_range" else 1.0,
    }
    args.ignore("gamma", "scale_mode", why="the mode does not read it")
    optimizer["lr"] = args.number("base_lr")
    schedules = {"lr": cycle | {"peak": args.number("max_lr")}}
    if name := _momentum_name(args, optimizer):
        optimizer[name] = factor(args, "max_momentum", 0.9)
        schedules[name] = cycle | {"peak": args.number("base_momentum", 0.8)}
    return schedules


TORCH_SCHEDULERS: dict[str, Reader] = {
    "constantlr": _constant,
    "cosineannealinglr": _cosine,
    "cosineannealingwarmrestarts": _cosine_restarts,
    "cycliclr": _cyclic,
    "exponentiallr": _exponential,
    "linearlr": _linear,
    "multisteplr": _multi_step,
    "onecyclelr": _one_cycle,
    "polynomiallr": _polynomial,
    "reducelronplateau": plateau,
    "steplr": _step,
}
