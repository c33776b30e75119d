"""One step of a whole recipe. This is the only place that knows the order of its operations.

Its scalars are Python numbers, or a framework's traced values, so it never branches on one. A test
for `True` or `False` itself only leaves out work whose result is known.
"""

import math
from collections.abc import Sequence
from typing import Protocol, TypeAlias

from optfactory.core.bound_rule import scaled
from optfactory.core.progress import Progress
from optfactory.core.report import OUT_OF_RANGE, StepReport
from optfactory.core.units import UnitClip
from optfactory.recipe.model import Clip, Recipe
from optfactory.rules import Array, Namespace

Scale: TypeAlias = Array | list[Array]
"""The factor on every gradient, or on each of those that `gradient_norms` lists."""


class Executor(Protocol):
    """Holds one step's parameters, gradients and state, and does the work on arrays."""

    xp: Namespace
    """For the step's scalars."""

    @property
    def reading_passes(self) -> int:
        """How many passes the bound rules' reductions need, once `bind` has been called."""

    def accumulate(self, scale: Array, must_be_finite: bool) -> None:
        """Add the gradients, times `scale`, to the window's sums."""

    def bind(self, progress: Progress) -> Array:
        """Take the gradients or the window's sums, and say if the hyperparameters are in range."""

    def gradient_norms(self, p: float, each: bool) -> tuple[Array, Sequence[Array]]:
        """The norm of all gradients and, if asked for, that of each."""

    def clip_units(self, clip: UnitClip) -> None:
        """Let the passes that follow read gradients that are clipped unit by unit."""

    def reduce(self, level: int, scale: Scale) -> None:
        """Run one reading pass, and add up its sums over parameters and ranks."""

    def update(self, scale: Scale, when: Array, in_range: Array) -> None:
        """Write the slots and, if the hyperparameters are `in_range`, the weights."""

    def shared_slots(self) -> Progress:
        """The shared slots that `update` has changed."""

    def close_window(self, when: Array) -> None:
        """Let the next gradients start new sums."""


def step(
    recipe: Recipe,
    ex: Executor,
    progress: dict[str, Array],
    scale: Array = 1.0,
    flush: bool = False,
    measure: bool = False,
    loss_scaled: bool = False,
) -> StepReport:
    """Take one micro-batch, whose gradients are multiplied by `scale`, and advance `progress`.

    `flush` adds no gradients, and closes the open window. `measure` asks for the gradient norm in
    any case. In a run that is `loss_scaled`, an overflow discards its window and counts as no skip.
    """
    closes: Array = True
    if recipe.accumulate > 1:
        if not flush:
            ex.accumulate(scale, recipe.nonfinite == "raise" and not loss_scaled)
            progress["micro_batches"] = progress["micro_batches"] + 1
        closes = progress["micro_batches"] >= (1 if flush else recipe.accumulate)
        if closes is False:
            return StepReport(False, False, None)
        scale = 1 / ex.xp.maximum(progress["micro_batches"] * 1.0, 1.0)
    in_range = ex.bind(progress)
    norm, when = None, closes
    if measure or loss_scaled or recipe.checks_gradients:
        norm, scale = _clipped(ex, recipe.clip, scale)
        if loss_scaled or recipe.nonfinite != "allow":
            when = both(closes, ex.xp.isfinite(norm))
    report = StepReport(closes, when if in_range is True else both(when, in_range), norm)
    if when is not False:
        if recipe.clip and recipe.clip.kind == "adaptive":
            ex.clip_units(UnitClip(recipe.clip, scale))
        for level in range(ex.reading_passes):
            ex.reduce(level, scale)
        try:
            ex.update(scale, when, in_range)
        except KeyboardInterrupt:  # Python raises it once a kernel has done its work.
            _count(recipe, ex, progress, report, in_range, loss_scaled)
            raise
    _count(recipe, ex, progress, report, in_range, loss_scaled)
    return report


def _clipped(ex: Executor, clip: Clip | None, scale: Array) -> tuple[Array, Scale]:
    """The norm of the scaled gradients, and the factor that also clips them."""
    norm, each = ex.gradient_norms(
        clip.p if clip else 2.0, bool(clip and clip.kind == "tensor_norm")
    )
    norm = scaled(norm, scale)
    if clip is None or clip.kind in ("value", "adaptive"):
        return norm, scale

    if clip.kind == "norm":
        return norm, scaled(_clip_factor(ex.xp, clip, norm), scale)
    return norm, [scaled(_clip_factor(ex.xp, clip, scaled(own, scale)), scale) for own in each]


def _clip_factor(xp: Namespace, clip: Clip, norm: Array) -> Array:
    return clip.limit / xp.maximum(norm + clip.eps, clip.limit)


def _count(
    recipe: Recipe,
    ex: Executor,
    progress: dict[str, Array],
    report: StepReport,
    in_range: Array,
    loss_scaled: bool,
) -> None:
    """Advance the counters. A fault stays on record in `skips`, until the host has raised it."""
    xp, before, closed, applied = ex.xp, progress["skips"], report.closed, report.applied
    if shared := ex.shared_slots():
        progress.update(shared)
    updates = progress["updates"]
    if applied is True:  # Then no fault can be waiting for the host.
        progress["updates"], progress["skips"] = updates + 1, before * 0
    else:
        skips = xp.where(applied, before * 0, before)
        if recipe.nonfinite == "skip" and not loss_scaled:
            is_past = before > min(recipe.max_skips, 2**31 - 1)
            skips = xp.where(is_past, before, xp.where(applied, skips, before + 1))
        if in_range is not True:
            skips = xp.where(in_range & (before != OUT_OF_RANGE), skips, before * 0 + OUT_OF_RANGE)
        progress["updates"] = xp.where(applied, updates + 1, updates)
        progress["skips"] = xp.where(closed, skips, before)
    if recipe.accumulate > 1:
        seen = progress["micro_batches"]
        progress["micro_batches"] = xp.where(closed, seen * 0, seen)
        ex.close_window(closed)


def norm_from_powers(powers: Array, p: float) -> Array:
    """The norm, from the sum of `|g|**p`, or from the largest `|g|` when `p` is infinite."""
    return powers if math.isinf(p) else powers ** (1 / p)


def both(a: Array, b: Array) -> Array:
    """`a & b`, without the work when one is known to be true."""
    return b if a is True else a if b is True else a & b
