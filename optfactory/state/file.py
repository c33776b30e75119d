"""The state file's format, which docs/state.md specifies."""

import json
import math
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from optfactory.backends.declaration import Snapshot
from optfactory.errors import ArgumentError, StateError, shown
from optfactory.recipe.parameters import ParameterInfo

FORMAT, VERSION = "optfactory-state", 1
COUNTERS = ("updates", "micro_batches", "skips")


def checked_path(path: Any) -> str:
    """The path as text."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"Expected a file's path, got {shown(path)}.")
    return os.fsdecode(path)


def write(path: str, recipe: dict[str, Any], snapshot: Snapshot) -> None:
    """Replace the file at `path` in one step."""
    arrays = {f"progress/{key}": np.array(x, np.float64) for key, x in snapshot.progress.items()}
    parameters = []
    for info in snapshot.infos:
        slots = snapshot.slots.get(info.name, {})
        # safetensors writes an array's memory as it lies, whatever its strides.
        arrays |= {_key(info.name, slot): np.asarray(x, order="C") for slot, x in slots.items()}
        parameters.append(
            {
                "name": info.name,
                "named": info.named,
                "other_names": info.other_names,
                "shape": info.canonical_shape,
                "slots": list(slots),
                "options": {k: float(v) for k, v in snapshot.options.get(info.name, {}).items()},
            }
        )
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "recipe": json.dumps(recipe),
        "parameters": json.dumps(parameters),
    }
    try:
        with _replacing(path) as draft:
            save_file(arrays, draft, metadata)
    except (OSError, SafetensorError) as error:
        raise StateError(f"The state cannot be written: {_cause(error)}.") from error


@contextmanager
def _replacing(path: str) -> Iterator[str]:
    """Yield a new file's name, and move that file to `path` once it is complete."""
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise StateError("This is not a regular file, so it cannot be replaced by one.")
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{name[:50]}.{secrets.token_hex(4)}.tmp")
    open(draft, "x").close()
    try:
        mode = stat.S_IMODE(os.stat(path if os.path.exists(path) else draft).st_mode)
        yield draft
        if os.path.exists(path):  # A power cut must not leave unwritten blocks in its place.
            with open(draft, "rb+") as written:
                os.fsync(written.fileno())
        os.chmod(draft, mode)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(draft)


def read(path: str) -> tuple[dict[str, Any], Snapshot]:
    """Return the recipe, as plain data, and the state. Nothing else holds the arrays."""
    try:
        open(path, "rb").close()  # For the system's own account of a missing file.
        with safe_open(path, framework="numpy") as opened:
            metadata = opened.metadata() or {}
            _check_version(metadata)
            arrays = {key: opened.get_tensor(key) for key in opened.keys()}
        return _typed(json.loads(metadata["recipe"]), dict), _snapshot(metadata, arrays)
    except StateError:
        raise
    except OSError as error:
        raise StateError(f"The state cannot be read: {_cause(error)}.") from error
    except KeyError as error:
        raise StateError(f"The file is damaged: it lacks {error}.") from None
    except (SafetensorError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise StateError(f"The file is damaged, cut short, or no state file: {error}.") from None


def _check_version(metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise StateError("save_state did not write this safetensors file. Does it hold weights?")
    if metadata["version"] != str(VERSION):
        raise StateError(
            f"The file's format has version {shown(metadata['version'])}, and this release reads "
            f"version {VERSION}. Upgrade optfactory."
        )


def _snapshot(metadata: dict[str, str], arrays: dict[str, Any]) -> Snapshot:
    for key, array in arrays.items():
        if array.dtype.kind != "f":
            raise ValueError(f"{shown(key)} is {array.dtype}, not floating-point")
    progress = {
        key.removeprefix("progress/"): array.item()
        for key, array in arrays.items()
        if key.startswith("progress/")
    }
    snapshot = Snapshot(progress, [], {}, {})
    for key in COUNTERS:
        progress[key] = _count(key, progress[key])
    for entry in _typed(json.loads(metadata["parameters"]), list):
        name, shape = _typed(entry["name"], str), entry["shape"]
        if name in snapshot.slots:
            raise ValueError(f"it lists {shown(name)} twice")
        snapshot.infos.append(
            ParameterInfo(
                name,
                None if shape is None else tuple(_typed(n, int) for n in shape),
                named=_typed(entry["named"], bool),
                other_names=tuple(_typed(other, str) for other in entry["other_names"]),
            )
        )
        slots = snapshot.slots[name] = {slot: arrays[_key(name, slot)] for slot in entry["slots"]}
        for counter in slots.keys() & {"step", "micro_batches"}:
            _count(_key(name, counter), slots[counter].item())
        options = snapshot.options[name] = _typed(entry["options"], dict)
        if any(math.isnan(value) for value in options.values()):
            raise ValueError(f"a hyperparameter of {shown(name)} is NaN")
    return snapshot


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


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
