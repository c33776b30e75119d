"""Read each of MMEngine's schedulers into the pieces of curve that it follows."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import optfactory as of
from optfactory.errors import unknown
from optfactory.recipe.dialects import Config, RunLength
from optfactory_dialects.chain import Clock, Piece, Section, chained

_ENDLESS = 10**9


class _Span(NamedTuple):
    """A scheduler's steps from `begin` up to `end`. Its own lengths are multiplied by `unit`."""

    clock: Clock
    begin: int
    end: int
    unit: int
    base: float

    def piece(self, shape: Section, **more: Any) -> Piece:
        return Piece(self.clock, self.begin, self.end, shape, **more)

    def jump(self, step: int, factor: float) -> list[Piece]:
        at = self.begin + step
        return [Piece(self.clock, at, at + 1, start=factor)] if at < self.end else []

    @property
    def last(self) -> int:
        return self.end - self.begin - 1


def _linear(args: Config, span: _Span) -> list[Piece]:
    start = args.number("start_factor", 1 / 3, above=True, high=1)
    shape = {"name": "linear", "total_steps": max(span.last, 1)}
    return [span.piece(shape, start=start, final=args.number("end_factor", 1.0, high=1))]


def _constant(args: Config, span: _Span) -> list[Piece]:
    factor = args.number("factor", 1 / 3, above=True, high=1)
    return span.jump(0, factor) + (span.jump(span.last, 1 / factor) if span.last else [])


def _multi_step(args: Config, span: _Span) -> list[Piece]:
    gamma, listed = args.number("gamma", 0.1, above=True), args.value("milestones")
    if not isinstance(listed, list):
        raise args.refusal("milestones", "Expected a list.")
    marks = Config(dict(enumerate(listed)), (*args.path, "milestones"))
    steps = [marks.count(index) * span.unit for index in list(marks.unread())]
    return [piece for step in steps for piece in span.jump(step, gamma)]


def _step(args: Config, span: _Span) -> list[Piece]:
    size = args.count("step_size", low=1) * span.unit
    gamma = args.number("gamma", 0.1, above=True, high=1)
    return [span.piece({"name": "step", "step_size": size, "gamma": gamma}, every=size)]


def _exponential(args: Config, span: _Span) -> list[Piece]:
    return [span.piece({"name": "exponential", "gamma": args.number("gamma", above=True, high=1)})]


def _floor(args: Config, span: _Span) -> Section:
    """`eta_min` is the same for every group, and `eta_min_ratio` goes with the group's value."""
    if "eta_min_ratio" in args:
        args.require("eta_min", 0)
        return {"floor": span.base * args.number("eta_min_ratio"), "final": 0.0}
    return {"floor": args.number("eta_min", 0.0), "final": 0.0}


def _poly(args: Config, span: _Span) -> list[Piece]:
    power = args.number("power", 1.0, above=True)
    shape = {"name": "polynomial", "total_steps": max(span.last, 1), "power": power}
    return [span.piece(shape, **_floor(args, span))]


def _cosine(args: Config, span: _Span) -> list[Piece]:
    half = args.count("T_max", 0) * span.unit or span.last + 1
    piece = span.piece({"name": "cosine", "total_steps": half, "cycles": 0.5}, **_floor(args, span))
    if span.last <= half:
        return [piece]
    # From the bottom, it rises towards the base value wherever it began.
    rise = piece.shape | {"offset": half}
    turn = span.begin + half
    return [replace(piece, end=turn), replace(piece, begin=turn, shape=rise, restart=span.base)]


def _cosine_restart(args: Config, span: _Span) -> list[Piece]:
    periods, weights = args.value("periods"), args.value("restart_weights", [1])
    are_lists = isinstance(periods, list) and isinstance(weights, list)
    if not are_lists or len(periods) != len(weights):
        raise args.refusal("periods", "Expected a list as long as restart_weights.")
    pieces, begin, floor = [], span.begin, _floor(args, span)
    for period, weight in zip(periods, weights, strict=True):
        cycle = Config({"periods": period, "restart_weights": weight}, args.path)
        steps, peak = cycle.count("periods", low=1) * span.unit, cycle.number("restart_weights")
        shape, end = {"name": "cosine", "total_steps": steps}, min(begin + steps, span.end)
        if begin < end:
            pieces.append(Piece(span.clock, begin, end, shape, restart=span.base * peak, **floor))
        begin = end
    return pieces


def _one_cycle(args: Config, span: _Span) -> list[Piece]:
    args.require("three_phase", False)
    shape = {
        "name": "one_cycle",
        "total_steps": args.count("total_steps", 0) * span.unit or span.last + 1,
        "pct_start": args.number("pct_start", 0.3, high=1),
        "div_factor": args.number("div_factor", 25.0, above=True),
        "final_div_factor": args.number("final_div_factor", 1e4, above=True),
        "shape": args.pick("anneal_strategy", {"cos": "cosine", "linear": "linear"}, "cos"),
    }
    if span.last >= shape["total_steps"]:
        raise args.refusal("total_steps", "The cycle must last until the scheduler's end.")
    args.require("begin", 0)
    return [span.piece(shape, restart=args.number("eta_max"))]


def _quadratic(args: Config, span: _Span) -> list[Piece]:
    shape = {"name": "quadratic_rise", "total_steps": span.last + 1, "offset": 1}
    return [span.piece(shape, restart=span.base)]


_CURVES: dict[str, Callable[[Config, _Span], list[Piece]]] = {
    "linear": _linear,
    "constant": _constant,
    "multistep": _multi_step,
    "step": _step,
    "exponential": _exponential,
    "poly": _poly,
    "cosineannealing": _cosine,
    "cosinerestart": _cosine_restart,
    "quadraticwarmup": _quadratic,
}
_OPEN_ENDED = (_multi_step, _step, _exponential, _cosine_restart)
_SUFFIXES = {"lr": "lr", "momentum": "momentum", "paramscheduler": None}
# Each class's curve, and the hyperparameter that it drives.
_SCHEDULERS = {
    **{
        f"{a}{b}": (curve, drives)
        for a, curve in _CURVES.items()
        for b, drives in _SUFFIXES.items()
    },
    "onecyclelr": (_one_cycle, "lr"),
    "polylrratio": (_poly, "lr"),
    "cosineannealingweightdecay": (_cosine, "weight_decay"),
}


def class_name(section: Config, key: str, known: Collection[str], default: str = "") -> str:
    """Return a class's name in lower case. It may be the class itself, or have a scope."""
    value = section.value(key, default) if default else section.value(key)
    text = f"{value.__module__}.{value.__name__}" if isinstance(value, type) else str(value)
    name = re.sub(r"^(torch|mm\w+)\.(\w+\.)*", "", text).lower()
    if name not in known:
        with section.at(key):
            raise unknown("or unsupported class", text, known)
    return name


def sections(config: Config, key: str) -> list[Config]:
    """Return a list's mappings. A lone mapping counts as a list of one."""
    listed = config.section(key)
    if isinstance(config.peek(key), Mapping):
        return [listed]
    return [listed.section(str(index)) for index in listed.data]


def read_schedules(
    config: Config, optimizer: Section, groups: list[Section], accumulate: int, run: RunLength
) -> Section:
    """Return a schedule for each hyperparameter that `param_scheduler` drives."""
    values = of.load_recipe({"optimizer": optimizer}).optimizer.options
    pieces: dict[str, list[Piece]] = {}
    for args in sections(config, "param_scheduler"):
        kind = class_name(args, "type", _SCHEDULERS)
        curve, name = _SCHEDULERS[kind]
        if name == "momentum" and name not in values:
            name = "beta1"
        name = name or str(args.value("param_name"))
        if not isinstance(values.get(name), float):
            raise args.refusal("type", f"The optimizer has no number {name!r} to schedule.")
        span = _span(args, accumulate, run, values[name], curve in _OPEN_ENDED)
        pieces.setdefault(name, []).extend(curve(args, span))
        if len(pieces[name]) > 1 and any(x.shape["name"] == "one_cycle" for x in pieces[name]):
            raise args.refusal("type", "OneCycleLR must be the rate's only scheduler.")
        _check_groups(args, kind, name, groups)
        args.require("last_step", -1)
        args.ignore("verbose", "_scope_", "_delete_", "eta_min_ratio")
        args.refuse_unread()
    with config.at("param_scheduler"):
        return {name: chained(own, values[name]) for name, own in pieces.items()}


def _span(args: Config, accumulate: int, run: RunLength, base: float, open_ended: bool) -> _Span:
    """A scheduler that goes by iteration steps with each micro-batch."""
    by_epoch, clock, unit = args.flag("by_epoch", True), Clock(1, accumulate), 1
    converted = "convert_to_iter_based" in args and args.flag("convert_to_iter_based")
    if converted and not by_epoch:
        raise args.refusal("convert_to_iter_based", "MMEngine needs by_epoch for this.")
    if by_epoch and not converted and "max_iters" in args.root.section("train_cfg"):
        raise args.refusal("by_epoch", "This loop is one long epoch, so the scheduler never steps.")
    if converted:
        unit = _epoch(args, "by_epoch", run) * accumulate
    elif by_epoch:
        clock = Clock(_epoch(args, "by_epoch", run) * accumulate, accumulate)
    length = args.number if converted else args.count
    begin, end = length("begin", 0), length("end", None)
    if end is None:
        end = _default_end(args, by_epoch, accumulate, run, open_ended)
    if int(end * unit) <= int(begin * unit):
        raise args.refusal("end", f"This is {end:g}, and must be after begin, {begin:g}.")
    return _Span(clock, int(begin * unit), min(int(end * unit), _ENDLESS), unit, base)


def _default_end(
    args: Config, by_epoch: bool, accumulate: int, run: RunLength, open_ended: bool
) -> int:
    """The runner ends a scheduler with the training loop."""
    loop = args.root.section("train_cfg")
    if "max_epochs" in loop:
        epochs = loop.count("max_epochs", low=1)
        return int(epochs if by_epoch else epochs * _epoch(loop, "max_epochs", run) * accumulate)
    if "max_iters" in loop:
        return 1 if by_epoch else int(loop.count("max_iters", low=1))
    if total := run.total_steps:
        return math.ceil(total / _epoch(args, "by_epoch", run)) if by_epoch else total * accumulate
    if open_ended:
        return _ENDLESS
    raise args.refusal("end", "This is missing. State it or train_cfg, or pass total_steps=.")


def _epoch(config: Config, key: str, run: RunLength) -> int:
    if run.steps_per_epoch is None:
        raise config.refusal(
            key,
            "This counts epochs, and the file does not say how long one is. Pass steps_per_epoch= "
            "(--steps-per-epoch), the number of updates in an epoch.",
        )
    return run.steps_per_epoch


def _check_groups(args: Config, kind: str, name: str, groups: list[Section]) -> None:
    """A recipe's schedule scales a group's whole rate, and leaves its own decay alone."""
    floor, scaled = args.is_on("eta_min"), any(entry.get("lr_scale", 1) != 1 for entry in groups)
    if kind == "onecyclelr" and scaled:
        raise args.refusal("eta_max", "MMEngine gives every group this rate. Remove each lr_mult.")
    if name == "lr" and floor and scaled:
        raise args.refusal(
            "eta_min",
            "MMEngine ends every group at this rate, and a recipe would multiply it by lr_mult. "
            "Set it to 0, or write eta_min_ratio.",
        )
    decays = [entry["weight_decay"] for entry in groups if "weight_decay" in entry]
    keeps_zero = not floor or kind == "cosineannealingweightdecay"
    if name == "weight_decay" and decays and (any(decays) or not keeps_zero):
        raise args.refusal("type", "A recipe cannot schedule the decay that paramwise_cfg sets.")
