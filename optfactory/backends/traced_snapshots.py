"""The traced engine's state, as NumPy arrays, to and from a `Snapshot`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from optfactory.backends.declaration import Snapshot, is_saved_value
from optfactory.core.bound_rule import is_range
from optfactory.engines.functional.compact import Coder
from optfactory.engines.functional.layout import Bucket
from optfactory.engines.functional.operands import NUMPY, Trace
from optfactory.engines.functional.update import TracedUpdate
from optfactory.errors import StateError
from optfactory.rules import Array


def to_snapshot(
    update: TracedUpdate, arrays: Mapping[str, Array], main: Mapping[str, float]
) -> Snapshot:
    """Unpack and decode the state. `main` holds the main optimizer's numbers as they stand."""
    arrays, options = dict(arrays), _options(update, main)
    for coder, keys in _coders(update):
        stored = {name: arrays.pop(key) for name, key in keys.items()}
        arrays |= {keys[name]: x.array for name, x in coder.decoded(stored).items()}
    slots: dict[str, dict[str, Any]] = {name: {} for name in options}
    switches: dict[str, dict[str, Any]] = {}
    for bucket in update.buckets:
        switches |= {update.infos[p].name: dict(bucket.bound.switches) for p in bucket.positions}
        for name, slot in bucket.slots.items():
            for position, part in _parts(bucket, name, arrays):
                info = update.infos[position]
                own_shape = slot.scalar or slot.shape
                slots[info.name][name] = np.asarray(
                    part if own_shape else info.to_canonical(NUMPY, part)
                )
    infos = [info for info in update.infos if info.name in options]
    progress = {name: arrays[name].item() for name in update.progress}
    progress["skips"] = max(progress["skips"], 0)  # Below zero, it records a fault.
    frozen = {i: info for i, info in enumerate(update.infos) if info.name not in options}
    return Snapshot(progress, infos, slots, options, switches, frozen=frozen)


def _parts(bucket: Bucket, name: str, arrays: Mapping[str, Array]) -> Iterator[tuple[int, Array]]:
    """The position of each parameter that has this slot, with its share of it."""
    if bucket.slots[name].scalar:
        yield from zip(bucket.positions, arrays[f"{bucket.key}:{name}"].astype(float), strict=True)
    for pack in bucket.packs:
        if (key := f"{pack.key}:{name}") in arrays:
            yield from zip(pack.positions, pack.split(NUMPY, arrays[key]), strict=True)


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
        if array is None or (spoilt and name in ("grad_sum", "micro_batches")):
            shape = info.canonical_shape or ()
            shape = () if slot.scalar else (slot.shape(shape) or ()) if slot.shape else shape
            array = np.full(shape, bucket.bound.initial_value(slot, bucket.group.optimizer.options))
        return array if slot.scalar or slot.shape else info.to_stored(NUMPY, array)

    for bucket in update.buckets:
        for name, slot in bucket.slots.items():
            if slot.scalar:
                arrays[f"{bucket.key}:{name}"] = [saved(bucket, p, name) for p in bucket.positions]
            for pack in bucket.packs:
                if (key := f"{pack.key}:{name}") in update.specs and not is_range(name):
                    arrays[key] = pack.join(NUMPY, [saved(bucket, p, name) for p in pack.positions])
    for coder, keys in _coders(update):
        specs = {name: update.specs[key] for name, key in keys.items()}
        blank = {name: np.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}
        values = {name: arrays[key] for name, key in keys.items() if key in arrays}
        arrays |= {keys[name]: x.array for name, x in coder.encoded(values, blank).items()}
    return {key: np.array(x, update.specs[key].dtype) for key, x in arrays.items()}


def _coders(update: TracedUpdate) -> Iterator[tuple[Coder, dict[str, str]]]:
    """For each block with compact state: its coder on the host, and its arrays' keys by slot."""
    for bucket in update.buckets:
        compact = bucket.bound.compact_slots(bucket.dtype)
        names = [name for name in bucket.slots if name in compact or is_range(name)]
        for pack in bucket.packs if compact else ():
            trace = Trace(NUMPY, update.wide)
            coder = Coder(NUMPY, trace, bucket.bound, bucket.dtype, pack.shapes)
            yield coder, {name: f"{pack.key}:{name}" for name in names}


def _options(update: TracedUpdate, main: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Each parameter's numbers, given the main optimizer's."""
    found = {}
    for info, group in zip(update.infos, update.groups, strict=True):
        if group:
            values = group.options(main, update.recipe.optimizer.options["lr"])
            found[info.name] = {name: values[name] for name in group.optimizer.rule.numbers}
    return found


def main_options(
    update: TracedUpdate,
    now: Mapping[str, float],
    scheduled: Mapping[str, float],
    saved: Mapping[str, Mapping[str, float]],
) -> dict[str, float]:
    """The main optimizer's numbers that give each parameter its saved ones, or a refusal.

    `scheduled` holds the schedules' values at the saved update. The result leaves those out.
    """
    main = {name: value for name, value in now.items() if name not in scheduled}
    per_unit = _options(update, dict.fromkeys(main, 1.0))
    at_zero = _options(update, dict.fromkeys(main, 0.0))
    for option in main:
        for name, values in saved.items():
            unit = per_unit.get(name, {}).get(option)
            if unit and option in values and not at_zero[name][option]:
                main[option] = values[option] / unit
                break
    first = _options(update, {})
    for name, values in _options(update, {**main, **scheduled}).items():
        for option, value in values.items():
            wanted = saved.get(name, {}).get(option, value)
            base = first[name][option] if option in scheduled else 0.0
            if not is_saved_value(wanted, value, base):
                raise StateError(
                    f"{name!r} was saved with {option}={wanted:g}, and would go on with {value:g}: "
                    "on this backend the recipe fixes how groups differ. Give the recipe such a "
                    "group. Then, or to take the recipe's values, load with new_recipe=True."
                )
    return main
