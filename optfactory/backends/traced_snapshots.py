"""The traced engine's state, as NumPy arrays, to and from a `Snapshot`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from optfactory.backends.declaration import Snapshot
from optfactory.backends.deferred import deferred, rearranged
from optfactory.core.compensation import from_code
from optfactory.core.slots import COMPENSATION, GRAD_SUM, MICRO_BATCHES, working_dtype
from optfactory.engines.functional.compact import PackCoder
from optfactory.engines.functional.functions import NUMPY, dtype_name
from optfactory.engines.functional.layout import Bucket, Pack
from optfactory.engines.functional.operands import Trace
from optfactory.engines.functional.update import TracedUpdate
from optfactory.rules import Array, Namespace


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

    def decode() -> Array:
        coder = PackCoder(Trace(NUMPY, update.wide), bucket.bound, bucket.dtype, [shape])
        if not bucket.bound.stores_variance:  # Each slot stands alone.
            coder.specs = {name: coder.specs[name]}
        needed = {k: np.asarray(x) for k, x in stored.items() if k.partition(":")[0] in coder.specs}
        return np.asarray(coder.decoded(needed)[name].array)

    shape, spec = stored[name].shape, bucket.slots[name]
    is_wide = spec.variance and spec.dtype == "int8"
    return deferred(shape, "float64" if is_wide else working_dtype(bucket.dtype), decode)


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
    coder = PackCoder(Trace(NUMPY, update.wide), bucket.bound, bucket.dtype, pack.shapes)
    specs = {name: update.specs[f"{pack.key}:{name}"] for name in names}
    blank = {name: np.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}
    coded = {name: x for name, x in values.items() if name in specs}
    return {name: x.array for name, x in coder.encoded(coded, blank, None).items()}


def _options(update: TracedUpdate, main: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Each parameter's numbers, given the main optimizer's."""
    found = {}
    for info, group in zip(update.infos, update.groups, strict=True):
        if group:
            values = group.options(main, update.recipe.optimizer.options["lr"])
            found[info.name] = {name: values[name] for name in group.optimizer.rule.numbers}
    return found
