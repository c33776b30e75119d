"""The state file's format, which docs/state-format.md specifies."""

import json
import math
import os
import re
from contextlib import ExitStack
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from optfactory.backends.declaration import Snapshot
from optfactory.backends.deferred import Deferred
from optfactory.backends.evaluation import FINGERPRINT, SAVED_KEYS, TRAINING
from optfactory.backends.saved_windows import sums_hold_nan
from optfactory.core.compensation import CODE_BITS
from optfactory.core.progress import COUNTERS
from optfactory.core.slots import COMPENSATION, COUNTS, GRAD_SUM, MICRO_BATCHES
from optfactory.errors import ArgumentError, StateError, shown
from optfactory.recipe.parameters import ParameterInfo
from optfactory.state import checksum, tensors

FORMAT, VERSION = "optfactory-state", 1
MAX_HEADER_BYTES = 100_000_000


def checked_path(path: Any) -> str:
    """The path as text."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"Expected a file's path, got {shown(path)}.")
    return os.fsdecode(path)


def write(path: str, recipe: dict[str, Any], snapshot: Snapshot) -> None:
    """Replace the file at `path` in one step."""
    arrays: dict[str, Any] = {
        f"progress/{key}": np.array(x, np.float64) for key, x in snapshot.progress.items()
    }
    parameters = []
    for info in snapshot.infos:
        slots = snapshot.slots.get(info.name, {})
        for slot, x in slots.items():
            arrays[_key(info.name, slot)] = x if isinstance(x, Deferred) else np.asarray(x)
        parameters.append(
            {
                **_entry(info),
                "slots": list(slots),
                "options": {k: float(v) for k, v in snapshot.options.get(info.name, {}).items()},
                "switches": snapshot.switches.get(info.name, {}),
            }
        )
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "recipe": json.dumps(recipe),
        "parameters": json.dumps(parameters),
        "ordered": json.dumps(snapshot.ordered),
        "frozen": json.dumps([{**_entry(x), "position": i} for i, x in snapshot.frozen.items()]),
        "framework": snapshot.framework or "",
        "former": json.dumps(snapshot.former),
        "overflowed": json.dumps(snapshot.overflowed),
        "extras": _extras_as_text(snapshot, arrays),
    }
    try:
        tensors.write(path, arrays, metadata, MAX_HEADER_BYTES)
    except OSError as error:
        raise StateError(f"The state cannot be written: {error.strerror or error}.") from error


def _extras_as_text(snapshot: Snapshot, arrays: dict[str, Any]) -> str:
    """JSON, in which an array of bytes is the key under which it has joined `arrays`."""

    def stored(value: Any) -> dict[str, str]:
        if not (isinstance(value, np.ndarray) and value.dtype == np.uint8):
            raise StateError(
                f"The optimizer's state holds {shown(value)}, which is no number, text or array."
            )
        arrays[key := f"extras/{len(arrays)}"] = value
        return {"tensor": key}

    return json.dumps([snapshot.groups, snapshot.extras, snapshot.shared_extras], default=stored)


def _entry(info: ParameterInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "named": info.named,
        "other_names": info.other_names,
        "shape": info.canonical_shape,
        "kind": info.kind,
    }


def _info(entry: Any) -> ParameterInfo:
    """The reverse of `_entry`."""
    shape = entry["shape"]
    return ParameterInfo(
        _typed(entry["name"], str),
        None if shape is None else tuple(_typed(n, int) for n in shape),
        kind=entry.get("kind"),
        named=_typed(entry["named"], bool),
        other_names=tuple(_typed(other, str) for other in entry["other_names"]),
    )


def read(path: str, files: ExitStack) -> tuple[dict[str, Any], Snapshot, bool]:
    """Return the recipe as plain data, the state, and whether it has its checksum's contents.

    The arrays are new or deferred, and `files` keeps the file open for the latter.
    """
    try:
        file = files.enter_context(open(path, "rb"))
        with safe_open(path, framework="numpy") as opened:
            _check_version(opened.metadata() or {})
        # All from the open file, since another process may have put a new one at the path.
        metadata, arrays, digests = tensors.read(file)
        recipe = _typed(json.loads(metadata["recipe"]), dict)
        return recipe, _snapshot(metadata, arrays), checksum.holds(digests, metadata)
    except StateError:
        raise
    except OSError as error:
        raise StateError(f"The state cannot be read: {error.strerror or error}.") from error
    except KeyError as error:
        raise StateError(f"The file is damaged: it lacks {error}.") from None
    except (SafetensorError, TypeError, ValueError, OverflowError, RecursionError) as error:
        from zipfile import is_zipfile

        if is_zipfile(path):
            raise StateError(
                "This is a framework's own checkpoint. Load it into the optimizer as that "
                "framework does, such as with load_npz or load_state_dict."
            ) from None
        raise StateError(f"The file is damaged, cut short, or no state file: {error}.") from None


def _check_version(metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise StateError("save_state did not write this safetensors file. Does it hold weights?")
    if metadata["version"] != str(VERSION):
        raise StateError(
            f"The file's format has version {shown(metadata['version'])}, and this release reads "
            f"version {VERSION}. Upgrade optfactory."
        )


def _is_code(key: str, array: Any) -> bool:
    return key.endswith(f"/{COMPENSATION}") and array.dtype.name in CODE_BITS


def _snapshot(metadata: dict[str, str], arrays: dict[str, Any]) -> Snapshot:
    for key, array in arrays.items():
        if array.dtype.kind != "f" and not (key.startswith("extras/") or _is_code(key, array)):
            raise ValueError(f"{shown(key)} is {array.dtype}, not floating-point")
    progress = {
        key.removeprefix("progress/"): np.asarray(array).item()
        for key, array in arrays.items()
        if key.startswith("progress/")
    }
    snapshot = Snapshot(progress, [], {}, {})
    for key in COUNTERS:
        progress[key] = _count(key, progress[key])
    for entry in _typed(json.loads(metadata["parameters"]), list):
        name = (info := _info(entry)).name
        if name in snapshot.slots:
            raise ValueError(f"it lists {shown(name)} twice")
        snapshot.infos.append(info)
        slots = snapshot.slots[name] = {slot: arrays[_key(name, slot)] for slot in entry["slots"]}
        for counter in slots.keys() & COUNTS:
            _count(_key(name, counter), np.asarray(slots[counter]).item())
        if (GRAD_SUM in slots) != (MICRO_BATCHES in slots):
            raise ValueError(f"{shown(name)} has only half of an accumulation window")
        if slots.keys() & SAVED_KEYS:
            _count(_key(name, FINGERPRINT), np.asarray(slots[FINGERPRINT]).item())
            if slots[TRAINING].shape not in (info.shape, (*(info.shape or ()), 2)):  # Or complex.
                raise ValueError(f"the training weights of {shown(name)} have another shape")
        snapshot.switches[name] = _typed(entry.get("switches", {}), dict)
        options = snapshot.options[name] = _typed(entry["options"], dict)
        if any(math.isnan(value) for value in options.values()):
            raise ValueError(f"a hyperparameter of {shown(name)} is NaN")
    for entry in _typed(json.loads(metadata.get("frozen", "[]")), list):
        position, info = _typed(entry["position"], int), _info(entry)
        if info.name in snapshot.slots or not 0 <= position < 2**31:
            raise ValueError(f"the frozen {shown(info.name)} is out of place")
        snapshot.frozen[position] = info
    snapshot.ordered = _ordered(metadata, snapshot.infos)
    snapshot.framework = metadata.get("framework")
    snapshot.former = metadata.get("former") != "false"
    snapshot.overflowed = _overflowed(metadata, snapshot)
    groups, extras, snapshot.shared_extras = json.loads(
        metadata.get("extras", "[[], {}, null]"),
        object_hook=lambda x: arrays[x["tensor"]] if isinstance(x.get("tensor"), str) else x,
    )
    snapshot.groups = [([_typed(name, str) for name in names], keys) for names, keys in groups]
    snapshot.extras = _typed(extras, dict)
    return snapshot


def _overflowed(metadata: dict[str, str], snapshot: Snapshot) -> bool:
    if "overflowed" in metadata:
        return metadata["overflowed"] == "true"
    windows = (
        {key: np.asarray(slots[key]) for key in (GRAD_SUM, MICRO_BATCHES) if key in slots}
        for slots in snapshot.slots.values()
    )
    return snapshot.framework == "pytorch" and sums_hold_nan(windows)


def _ordered(metadata: dict[str, str], infos: list[ParameterInfo]) -> bool | None:
    if "ordered" in metadata:
        return {"true": True, "false": False}.get(metadata["ordered"])
    names = "".join(f"{info.name}\n" for info in infos)
    # These are PyTorch's names. With no long numbers, sorting has not put `l10` before `l2`.
    if ".weight\n" in names and not re.search(r"\d\d", names):
        return True
    return None


def _key(name: str, slot: str) -> str:
    return f"parameters/{name}/{slot}"


def _count(key: str, value: float) -> int:
    if not (value >= 0 and value.is_integer()):
        raise ValueError(f"the counter {shown(key)} is {value}")
    return int(value)


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{shown(value)} is no {kind.__name__}")
    return value
