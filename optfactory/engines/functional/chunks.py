"""Update a large tensor with int8 state in a loop, one chunk at a time.

XLA's CPU compiler stores several full-size float32 arrays to find each block's range, and loses its
vector instructions between a parameter's shape and the blocks'. A chunk's arrays stay in the cache.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from optfactory.core.contract import outline
from optfactory.core.slots import BLOCK, SIXTEEN_BIT, is_range
from optfactory.engines.functional.functions import ArrayFunctions
from optfactory.engines.functional.layout import SMALL, Bucket, Pack
from optfactory.rules import Array

CHUNK = 512
"""The most blocks in one chunk."""

Arrays: TypeAlias = dict[str, Array]


def may_chunk(bucket: Bucket, pack: Pack) -> bool:
    """Whether the pack is such a tensor, and each value's update is its own, wherever it lies."""
    if pack.packed or math.prod(pack.shape) <= SMALL or bucket.group.layer_scales:
        return False
    bound = bucket.bound
    by_place = bucket.dtype in SIXTEEN_BIT and bound.compensation != "int16"
    return any(map(is_range, bucket.slots)) and outline(bound).pointwise and not by_place


def in_chunks(
    functions: ArrayFunctions,
    size: int,
    arrays: Mapping[str, Array],
    update: Callable[[tuple[int, ...], Arrays], Arrays],
) -> Arrays:
    """Update arrays that have `size` values, or are the ranges of those. Return what changed.

    `update` gets a chunk's shape and its share of each array, and returns those that change.
    """
    blocks = size // BLOCK
    fewest = max(2, -(-blocks // CHUNK))
    # What the chunks leave over has to be compiled too.
    count = next((n for n in range(fewest, 4 * fewest) if blocks % n == 0), fewest)
    rows = blocks // count
    heads, tails = {}, {}
    for key, x in arrays.items():
        shape = (count, rows) if is_range(key) else (count, rows, BLOCK)
        flat, end = functions.reshape(x, (-1,)), math.prod(shape)
        heads[key], tails[key] = functions.reshape(flat[:end], shape), flat[end:]
    new = functions.map(partial(update, (rows, BLOCK)), heads)
    if rest := size - count * rows * BLOCK:
        last = update((rest,), tails)
        new = {k: functions.concatenate([functions.reshape(new[k], (-1,)), last[k]]) for k in new}
    return {key: functions.reshape(x, tuple(arrays[key].shape)) for key, x in new.items()}
