"""The blocks of a DTensor's int8 state, and how a checkpoint holds them.

An elementwise rule forms its blocks within each shard, so that a step needs no communication. Such
ranges are plain tensors beside DTensor codes. Any other ranges are those of the whole tensor.

A checkpoint has one vector of ranges, as long as the whole tensor's, so that any number of ranks
can read it. That vector is the shards' own, end to end. Where those are not the whole tensor's
blocks, it starts with a mark that points to a note: how the tensor was cut, and what did not fit.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch import Tensor

from optfactory.backends.pytorch.exchange import gathering_order
from optfactory.core.slots import BLOCK, block_shape, coded_name, is_range, range_names
from optfactory.engines.in_place.compact_state import expanded
from optfactory.engines.in_place.library import Library
from optfactory.errors import StateError

Cuts: TypeAlias = Sequence[Sequence[int]]
"""Each dimension that is cut, with the number of pieces, from the first cut to the last."""

Box: TypeAlias = tuple[slice, ...]


def has_own_blocks(codes: Any, ranges: Any) -> bool:
    """Whether these ranges are those of this rank's shard."""
    return hasattr(codes, "placements") and not hasattr(ranges, "placements")


def is_per_shard(state: Mapping[Any, Any]) -> bool:
    """The same, of a running optimizer's state for one parameter."""
    keys, codes = _ranges_and_codes(state)
    return bool(keys and codes.ndim) and has_own_blocks(codes, state[keys[0]])


def spread(vector: Tensor, like: Any) -> Any:
    """A vector that every rank holds, shared out over the mesh of the DTensor `like`."""
    module, last = sys.modules["torch.distributed.tensor"], _cutting_axes(like)[-1:]
    axes = range(like.device_mesh.ndim)
    placements = [module.Shard(0) if axis in last else module.Replicate() for axis in axes]
    return module.distribute_tensor(vector, like.device_mesh, placements, src_data_rank=None)


@torch.inference_mode(False)
def to_save(state: dict[Any, Any], notes: list[Any]) -> dict[Any, Any]:
    """One parameter's state for a checkpoint. Every rank calls this, and gets the same `notes`."""
    keys, codes = _ranges_and_codes(state)
    if not is_per_shard(state):
        return state
    ranges, (length,) = _gathered([state[key] for key in keys], codes), block_shape(codes.shape)
    if cuts := _telling(codes.shape, _cuts(codes)):
        rest = torch.cat([ranges[:, :1], ranges[:, length:]], 1).tolist()
        ranges[:, 0] = len(notes) + 0.5  # No level has a fraction.
        notes.append({"cuts": cuts, "rest": dict(zip(keys, rest, strict=True))})
    # Copies, since later steps would change the codes and leave these ranges behind.
    copies = {key: x.clone() if torch.is_tensor(x) else x for key, x in state.items()}
    return copies | {k: spread(x[:length], codes) for k, x in zip(keys, ranges, strict=True)}


def from_saved(
    library: Library, name: str, state: dict[str, Any], notes: Sequence[Any], like: Any
) -> dict[str, Any]:
    """The state with the blocks of `like`'s own shard or, if it had others, as floats.

    If the DTensor `like` is None, the blocks that are wanted are the whole tensor's.
    """
    keys, codes = _ranges_and_codes(state)
    shape = tuple(getattr(codes, "shape", ()))
    if not keys or codes.is_meta:
        return state
    fits = all(getattr(state[key], "shape", None) == block_shape(shape) for key in keys)
    if not fits or (like is not None and like.shape != shape):
        return state  # Fitting it finds what is wrong.
    ranges = {key: library.pack_one([state[key]]) for key in keys}
    cuts: Cuts = []
    if (first := float(ranges[keys[0]][:1].sum())) % 1 == 0.5:
        if not 0 < first < len(notes) or not ranges.keys() <= notes[int(first)]["rest"].keys():
            raise StateError(
                f"The int8 state of {name!r} was saved in shards, and the param_groups that say "
                "how are not with it."
            )
        cuts, rest = notes[int(first)]["cuts"], notes[int(first)]["rest"]
        for key, x in ranges.items():
            ranges[key] = torch.cat(
                [x.new_tensor(rest[key][:1]), x[1:], x.new_tensor(rest[key][1:])]
            )
    if cuts != (_telling(shape, _cuts(like)) if like is not None else []):
        return _as_floats(library, name, {**state, **ranges}, _boxes(shape, cuts))
    if like is None:
        sharded = hasattr(codes, "placements")
        return state | {key: spread(x, codes) if sharded else x for key, x in ranges.items()}
    here, index = like.device_mesh.get_coordinate(), 0
    for axis in _cutting_axes(like):
        index = index * like.device_mesh.size(axis) + here[axis]
    own = _block_spans(_boxes(shape, _cuts(like)))[index]
    placed = {k: library.conform(state[k], like, "int8", False) for k in _coded_names(keys)}
    return {**state, **placed, **{key: x[own].clone() for key, x in ranges.items()}}


def _coded_names(keys: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(coded_name, keys)))


def _ranges_and_codes(state: Mapping[Any, Any]) -> tuple[list[str], Any]:
    """The names of the ranges, in an order that all ranks share, and one slot's codes."""
    codes = {key: state.get(coded_name(key)) for key in state if is_range(key)}
    keys = sorted(key for key, x in codes.items() if getattr(x, "dtype", None) == torch.int8)
    return keys, codes[keys[0]] if keys else None


def _cutting_axes(tensor: Any) -> list[int]:
    order = reversed(gathering_order(tensor) or ())
    return [axis for axis in order if not tensor.placements[axis].is_replicate()]


def _cuts(tensor: Any) -> Cuts:
    return [[tensor.placements[i].dim, tensor.device_mesh.size(i)] for i in _cutting_axes(tensor)]


def _boxes(shape: Sequence[int], cuts: Cuts) -> list[Box]:
    """Each shard's place in the tensor. As in `torch.chunk`, the last may be short or empty."""
    boxes = [tuple(slice(0, length) for length in shape)]
    for dim, count in cuts:
        whole, boxes = boxes, []
        for box in whole:
            start, stop = box[dim].start, box[dim].stop
            edges = [min(start + i * -((start - stop) // count), stop) for i in range(count + 1)]
            boxes += [(*box[:dim], x, *box[dim + 1 :]) for x in map(slice, edges, edges[1:])]
    return boxes


def _size(box: Box) -> int:
    return math.prod(side.stop - side.start for side in box)


def _block_spans(boxes: Sequence[Box]) -> list[slice]:
    edges = [0, *accumulate(-(-_size(box) // BLOCK) for box in boxes)]
    return list(map(slice, edges, edges[1:]))


def _telling(shape: Sequence[int], cuts: Cuts) -> Cuts:
    """The cuts, or none if the shards' blocks, end to end, are the whole tensor's."""
    sizes = [size for box in _boxes(shape, cuts) if (size := _size(box))]
    in_order = all(dim == 0 for dim, _ in cuts) or len(sizes) < 2
    return [] if in_order and not any(size % BLOCK for size in sizes[:-1]) else cuts


def _gathered(own: Sequence[Tensor], codes: Any) -> Tensor:
    """A row for each of this rank's vectors: every shard's, end to end."""
    module, axes = sys.modules["torch.distributed.tensor"], _cutting_axes(codes)
    counts = [x.stop - x.start for x in _block_spans(_boxes(codes.shape, _cuts(codes)))]
    padded = torch.nn.functional.pad(torch.stack(list(own)), (0, max(counts) - len(own[0])))
    placements = [
        module.Shard(axes.index(axis)) if axis in axes else module.Replicate()
        for axis in range(codes.device_mesh.ndim)
    ]
    every = module.DTensor.from_local(padded[(None,) * len(axes)], codes.device_mesh, placements)
    shards = every.full_tensor().reshape(len(counts), *padded.shape)
    return torch.cat([x[:, :count] for x, count in zip(shards, counts, strict=True)], 1)


def _as_floats(
    library: Library, name: str, state: Mapping[str, Any], boxes: Sequence[Box]
) -> dict[str, Any]:
    """The state, with whole tensors of floats for codes whose blocks lie within these boxes."""
    coded = _coded_names(_ranges_and_codes(state)[0])
    codes = {key: library.pack_one([state[key]]) for key in coded}
    floats: dict[str, Tensor] = {}
    for box, span in zip(boxes, _block_spans(boxes), strict=True):
        shard = {key: x[box] for key, x in codes.items()}
        shard |= {r: state[r][span] for key in coded for r in range_names(key) if r in state}
        for key, values in expanded(library, name, None, shard).items():
            if key not in floats:
                floats[key] = values.new_empty(codes[key].shape)
            floats[key][box] = values
    return {key: x for key, x in state.items() if not is_range(key)} | floats
