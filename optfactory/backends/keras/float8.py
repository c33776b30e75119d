"""Keras's float8 layers pass their next scales off as gradients, which replace the variables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras import ops

from optfactory.backends.keras.platform import PLATFORM
from optfactory.backends.traced import TracedUpdate
from optfactory.core.slots import GRAD_SUM


def step(
    update: TracedUpdate,
    state: Mapping[str, Any],
    variables: Sequence[Any],
    scales: Mapping[int, Any],
    update_others: Callable[[], None],
) -> None:
    """Update the other variables and, if that closes a window and is not skipped, the scales."""
    next_update, is_open = state["updates"] + 1, state["micro_batches"] > 0
    update_others()
    applied = ops.equal(state["updates"], next_update)
    accumulates = update.recipe.accumulate > 1
    if accumulates:
        scales = _peaks(update, state, scales, is_open)
    for position, scale in scales.items():
        if scale is not None and update.groups[position]:
            when = applied & (scale >= 0) if accumulates else applied
            variables[position].assign(ops.where(when, scale, variables[position].value))


def _peaks(
    update: TracedUpdate, state: Mapping[str, Any], scales: Mapping[int, Any], is_open: Any
) -> dict[int, Any]:
    """Each scale's largest gradient in the window, which as in Keras is at least 0; or -1 for none.

    The rule never sees these gradients, so their `grad_sum` is free to hold it.
    """
    functions, peaks = PLATFORM.functions, {}
    for pack in (pack for bucket in update.buckets for pack in bucket.packs):
        if scales.keys().isdisjoint(pack.positions):
            continue
        sums = state[f"{pack.key}:{GRAD_SUM}"]
        split = pack.split(functions, PLATFORM.dense(sums.value))
        parts = dict(zip(pack.positions, split, strict=True))
        for position in sorted(scales.keys() & parts.keys()):
            peak = ops.where(is_open, parts[position], -ops.ones_like(parts[position]))
            if scales[position] is not None:
                peak = ops.maximum(peak, ops.relu(ops.cast(scales[position], peak.dtype)))
            peaks[position] = parts[position] = peak
        sums.assign(pack.join(functions, list(parts.values())))
    return peaks
