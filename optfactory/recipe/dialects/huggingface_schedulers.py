"""The schedules of `transformers.optimization`. Their warm-ups start at 0."""

from collections.abc import Callable
from typing import NamedTuple

from optfactory.recipe.dialects import Config
from optfactory.recipe.dialects.common import SHAPES, Section, held, sequence


class Timing(NamedTuple):
    """What every schedule is given. `total` is a function, as not all of them need one."""

    lr: float
    warmup: int
    total: Callable[[], int]

    @property
    def ramp(self) -> Section:
        return {"warmup_steps": self.warmup, "warmup_from": 0.0} if self.warmup else {}

    def decay(self, name: str, **options: float) -> Section:
        """A schedule that decays from the end of the warm-up to the end of the run."""
        return {"name": name, **self.ramp, "total_steps": self.decay_end(), **options}

    def decay_end(self) -> int:
        return max(self.total(), self.warmup + 1)


def _cosine(args: Config, timing: Timing) -> Section:
    return timing.decay("cosine", cycles=args.number("num_cycles", 0.5))


def _min_lr(args: Config, timing: Timing) -> float:
    if ("min_lr" in args) == ("min_lr_rate" in args):
        raise args.refusal("min_lr", "This scheduler needs exactly one of min_lr and min_lr_rate.")
    key, unit = ("min_lr", 1.0) if "min_lr" in args else ("min_lr_rate", timing.lr)
    return float(unit * args.number(key))


def _cosine_warmup_with_min_lr(args: Config, timing: Timing) -> Section:
    """Unlike its siblings, this one numbers the first update 1."""
    rise: Section = {"name": "constant", "warmup_steps": timing.warmup, "steps": timing.warmup}
    if (start := args.number("warmup_lr_rate", None)) is not None:
        rise |= {"warmup_steps": max(timing.warmup - 1, 1), "warmup_from": start * timing.lr}
    fall = {"name": "cosine", "total_steps": timing.decay_end() - timing.warmup, "offset": 1}
    fall |= {"cycles": args.number("num_cycles", 0.5), "min_lr": _min_lr(args, timing)}
    return sequence(rise, fall)


def _cosine_with_restarts(args: Config, timing: Timing) -> Section:
    cycles, end = args.count("num_cycles", 1, low=1), timing.decay_end()
    rise = {"name": "constant", **timing.ramp, "steps": timing.warmup}
    # A cycle need not be a whole number of updates, so count in smaller steps.
    waves = {"name": "cosine_restarts", "cycle_steps": end - timing.warmup, "stride": cycles}
    return sequence(rise, waves | {"steps": end - timing.warmup}, held(0.0))


def _polynomial(args: Config, timing: Timing) -> Section:
    power = args.number("power", 1.0, above=True)
    return timing.decay("polynomial", min_lr=args.number("lr_end", 1e-7), power=power)


def _inverse_sqrt(args: Config, timing: Timing) -> Section:
    timescale = args.count("timescale", timing.warmup or 10_000, low=1)
    rise = {"name": "constant", **timing.ramp, "steps": timing.warmup}
    return sequence(rise, {"name": "inverse_sqrt", "warmup_steps": 1, "timescale": timescale})


def _warmup_stable_decay(args: Config, timing: Timing) -> Section:
    decay, stable = args.count("num_decay_steps"), args.count("num_stable_steps", None)
    floor = timing.lr * args.number("min_lr_ratio", 0.0)
    args.require("num_cycles", 0.5)
    ramps = {"linear": None, "cosine": "cosine"}
    return {
        "name": "warmup_stable_decay",
        "warmup_steps": timing.warmup,
        "warmup_from": floor,
        "warmup_shape": args.pick("warmup_type", ramps, "linear"),
        "total_steps": timing.total() if stable is None else timing.warmup + stable + decay,
        "decay_steps": decay,
        "shape": args.pick("decay_type", SHAPES, "cosine"),
        "min_lr": floor,
    }


WARMED_SCHEDULERS: dict[str, Callable[[Config, Timing], Section]] = {
    "linear": lambda args, t: t.decay("linear") | {"total_steps": max(t.total(), t.warmup)},
    "cosine": _cosine,
    "cosine_with_restarts": _cosine_with_restarts,
    "cosine_with_min_lr": lambda args, t: _cosine(args, t) | {"min_lr": _min_lr(args, t)},
    "cosine_warmup_with_min_lr": _cosine_warmup_with_min_lr,
    "polynomial": _polynomial,
    "constant_with_warmup": lambda args, t: {"name": "constant", **t.ramp},
    "inverse_sqrt": _inverse_sqrt,
    "warmup_stable_decay": _warmup_stable_decay,
}
