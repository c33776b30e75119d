"""The traced engine's state, as NumPy arrays, to and from a `Snapshot`."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from optfactory.backends.declaration import Snapshot
from optfactory.backends.deferred import deferred, rearranged
from optfactory.core.compensation import from_code
from optfactory.core.slots import (
    BLOCK,
    COMPENSATION,
    GRAD_SUM,
    MICRO_BATCHES,
    block_shape,
    is_range,
    working_dtype,
)
from optfactory.engines.functional.compact import PackCoder
from optfactory.engines.functional.functions import NUMPY, dtype_name
from optfactory.engines.functional.layout import Bucket, Pack
from optfactory.engines.functional.operands import Trace
from optfactory.engines.functional.update import TracedUpdate
from optfactory.rules import Array, Namespace
from optfactory.rules.declaration import Shape

Arrays: TypeAlias = dict[str, Array]

_PIECE = 1024 * BLOCK


def to_snapshot(
    update: TracedUpdate,
    arrays: Mapping[str, Array],
    main: Mapping[str, float],
    to_numpy: Callable[[Array], Array],
) -> Snapshot:
    """Unpack and decode the state. `main` holds the main optimizer's numbers as they stand."""
    options = _options(update, main)
    slots: dict[str, dict[str, Any]] = {name: {} for name in options}
    switches: dict[str, dict[str, Any]] = {}
    for bucket in update.buckets:
        switches |= {update.infos[p].name: dict(bucket.bound.switches) for p in bucket.positions}
        stored: dict[int, dict[str, Array]] = {position: {} for position in bucket.positions}
        for name in bucket.slots:
            for position, part in _parts(bucket, name, arrays, to_numpy):
                stored[position][name] = part
        for position, own in stored.items():
            info = update.infos[position]
            for name in (name for name in own if bucket.slots[name].scope != "block"):
                x = _decoded(update, bucket, own, name) if bucket.slots[name].coded else own[name]
                if bucket.slots[name].scope == "element":
                    x = rearranged(x, partial(info.to_canonical, NUMPY))
                slots[info.name][name] = x
    infos = [info for info in update.original_infos if info.name in options]
    progress = {name: to_numpy(arrays[name]).item() for name in update.progress}
    progress["skips"] = max(progress["skips"], 0)  # Below zero, it records a fault.
    frozen = {i: info for i, info in enumerate(update.infos) if info.name not in options}
    return Snapshot(progress, infos, slots, options, switches, frozen=frozen)


def _parts(
    bucket: Bucket, name: str, arrays: Mapping[str, Array], to_numpy: Callable[[Array], Array]
) -> Iterator[tuple[int, Array]]:
    """The position of each parameter that has this slot, with its share of it."""
    if bucket.slots[name].scalar:
        numbers = to_numpy(arrays[f"{bucket.key}:{name}"]).astype(float)
        yield from zip(bucket.positions, map(np.asarray, numbers), strict=True)
    for pack in bucket.packs:
        if (x := arrays.get(f"{pack.key}:{name}")) is None:
            continue
        if pack.packed:
            is_range = bucket.slots[name].scope == "block"
            split = pack.split_ranges if is_range else partial(pack.split, NUMPY)
            yield from zip(pack.positions, split(to_numpy(x)), strict=True)
        else:
            yield pack.positions[0], deferred(tuple(x.shape), dtype_name(x), partial(to_numpy, x))


def _decoded(update: TracedUpdate, bucket: Bucket, stored: Mapping[str, Array], name: str) -> Array:
    """One compact slot of one parameter, as floats."""

    # But for a variance, each slot stands alone.
    names = list(bucket.bound.coded(bucket.dtype)) if bucket.bound.stores_variance else [name]

    def decode(shape: Shape, codes: Arrays) -> Arrays:
        coder = PackCoder(Trace(NUMPY, update.wide), bucket.bound, bucket.dtype, [shape])
        coder.specs = {key: coder.specs[key] for key in names}
        return {name: coder.decoded(codes)[name].array}

    def whole() -> Array:
        codes = {k: np.asarray(x) for k, x in stored.items() if k.partition(":")[0] in names}
        return np.asarray(_in_pieces(decode, stored[name].shape, codes)[name])

    is_wide = bucket.slots[name].variance and bucket.slots[name].dtype == "int8"
    return deferred(
        stored[name].shape, "float64" if is_wide else working_dtype(bucket.dtype), whole
    )


def _in_pieces(convert: Callable[[Shape, Arrays], Arrays], shape: Shape, arrays: Arrays) -> Arrays:
    """Convert a large parameter's arrays some blocks at a time, since that takes many copies."""
    if (size := math.prod(shape)) <= _PIECE:
        return convert(shape, arrays)

    def piece(key: str, flat: Array, start: int) -> Array:
        per_entry = BLOCK if is_range(key) else 1
        return flat[start // per_entry : (start + _PIECE) // per_entry]

    arrays, results = {key: x.reshape(-1) for key, x in arrays.items()}, {}
    for start in range(0, size, _PIECE):
        pieces = {key: piece(key, x, start) for key, x in arrays.items()}
        for key, x in convert((min(_PIECE, size - start),), pieces).items():
            if not start:
                results[key] = np.empty(block_shape(shape) if is_range(key) else shape, x.dtype)
            piece(key, results[key].reshape(-1), start)[:] = x
    return results


def to_arrays(update: TracedUpdate, snapshot: Snapshot) -> dict[str, Array]:
    """Pack and encode a snapshot's state."""
    arrays: dict[str, Array] = {
        name: snapshot.progress.get(name, first) for name, first in update.progress.items()
    }
    # A count past the limit is an error that is still to be raised, and a resumed run has none.
    arrays["skips"] = min(arrays["skips"], update.recipe.max_skips)
    # A loss scaler's overflow spoils a window with NaN, which nothing here would catch.
    spoilt = update.recipe.nonfinite == "allow" and snapshot.overflowed
    if spoilt:
        arrays["micro_batches"] = 0

    def saved(bucket: Bucket, position: int, name: str) -> Array:
        info, slot = update.infos[position], bucket.slots[name]
        array = snapshot.slots[info.name].get(name)
        if array is None or (spoilt and name in (GRAD_SUM, MICRO_BATCHES)):
            shape = slot.shape(info.canonical_shape or (), info.stack) or ()
            array = np.full(shape, bucket.bound.initial_value(slot, bucket.group.optimizer.options))
        array = np.asarray(array)
        return info.to_stored(NUMPY, array) if slot.scope == "element" else array

    for bucket in update.buckets:
        for name, slot in bucket.slots.items():
            if slot.scalar:
                arrays[f"{bucket.key}:{name}"] = [saved(bucket, p, name) for p in bucket.positions]
        for pack in bucket.packs:  # Each is encoded before the next is read.
            values = {}
            for name, slot in bucket.slots.items():
                if f"{pack.key}:{name}" in update.specs and slot.scope != "block":
                    parts = [saved(bucket, p, name) for p in pack.positions]
                    parts = _alike(parts, slot.dtype) if name == COMPENSATION else parts
                    values[name] = pack.join(NUMPY, parts)
            for name, x in (values | _encoded(update, bucket, pack, values)).items():
                arrays[f"{pack.key}:{name}"] = x
    for key, x in arrays.items():  # Each copy frees its original.
        arrays[key] = np.array(x, update.dtype_to_load(key, x))
    return arrays


def _alike(parts: list[Array], mode: str) -> list[Array]:
    """One pack's compensations: as remainders if a file of release 0.1.0 gave any, or as codes."""
    if any(x.dtype.kind == "f" and x.any() for x in parts):
        return [x if x.dtype.kind == "f" else np.zeros(x.shape, "float32") for x in parts]
    xp = Namespace(np, astype=np.asarray)
    return [
        x.astype(mode) if x.dtype.kind == "f" else from_code(xp, mode, x, x.dtype.name)
        for x in parts
    ]


def _encoded(
    update: TracedUpdate, bucket: Bucket, pack: Pack, values: Mapping[str, Array]
) -> dict[str, Array]:
    """The arrays that hold a pack's compact slots."""
    names = [name for name, x in bucket.slots.items() if x.coded or x.scope == "block"]
    if not names:
        return {}
    dtypes = {name: update.specs[f"{pack.key}:{name}"].dtype for name in names}

    def encode(shape: Shape, floats: Arrays) -> Arrays:
        shapes = pack.shapes if pack.packed else [shape]
        ranges = (shape[0], 1) if pack.packed else block_shape(shape)
        coder = PackCoder(Trace(NUMPY, update.wide), bucket.bound, bucket.dtype, shapes)
        blank = {k: np.zeros(ranges if is_range(k) else shape, x) for k, x in dtypes.items()}
        return {name: x.array for name, x in coder.encoded(floats, blank, None).items()}

    floats = {name: x for name, x in values.items() if name in dtypes}
    return encode(pack.shape, floats) if pack.packed else _in_pieces(encode, pack.shape, floats)


def _options(update: TracedUpdate, main: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Each parameter's numbers, given the main optimizer's."""
    found = {}
    for info, group in zip(update.infos, update.groups, strict=True):
        if group:
            values = group.options(main, update.recipe.optimizer.options["lr"])
            found[info.name] = {name: values[name] for name in group.optimizer.rule.numbers}
    return found
