"""The accumulation window that a loss scaler's overflow has spoilt.

The whole window is discarded. `micro_batches` then counts up to 0 from below, so that no
engine closes the window, and what the rest of it adds to the sums is never counted.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from optfactory.backends.declaration import Snapshot
from optfactory.backends.traced import TracedUpdate
from optfactory.core.slots import GRAD_SUM, MICRO_BATCHES


def discarded(update: TracedUpdate, arrays: Mapping[str, Any], taken: Any) -> dict[str, Any]:
    """The counters that discard a window, of which `taken` micro-batches are over."""
    left = {"micro_batches": ops.convert_to_tensor(-(-taken % update.recipe.accumulate), "int32")}
    return left | without_discarded(update, {**arrays, **left})


def without_discarded(update: TracedUpdate, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Each variable's count of gradients, which is 0 outside a window that will be applied."""
    is_open = ops.cast(arrays["micro_batches"] > 0, "int32")
    keys = (f"{bucket.key}:{MICRO_BATCHES}" for bucket in update.buckets)
    return {key: arrays[key] * is_open for key in keys}


def make_portable(snapshot: Snapshot, accumulate: int) -> None:
    """A state file holds a discarded window as PyTorch does: open, with NaN in its sums."""
    if snapshot.progress["micro_batches"] < 0:
        snapshot.overflowed = True
        snapshot.progress["micro_batches"] += accumulate
        for slots in snapshot.slots.values():
            slots[GRAD_SUM] = np.full(slots[GRAD_SUM].shape, np.nan, slots[GRAD_SUM].dtype)
            slots[MICRO_BATCHES] = np.array(1.0)
