"""A safetensors file's tensors, one at a time. That library holds them all, or maps the file."""

import json
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from optfactory.backends.deferred import Deferred
from optfactory.errors import StateError
from optfactory.state import checksum
from optfactory.state.writing import write_atomically

_SMALL, _PIECE = 2**12, 2**20
"""In bytes: a tensor that is read at once, and a piece of a larger one for the checksum."""


def write(path: str, arrays: dict[str, Any], metadata: dict[str, str], max_header: int) -> None:
    """Write the arrays, which may be deferred, and the metadata with their checksum."""
    entries: dict[str, Any] = {}
    end = 0
    for key in sorted(arrays, key=lambda key: -arrays[key].dtype.itemsize):  # So each is aligned.
        shape, dtype = arrays[key].shape, arrays[key].dtype
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        kind = f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        entries[key] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
    listed = json.dumps(entries, separators=(",", ":"))[1:]

    def header(mark: str) -> bytes:
        own = json.dumps(metadata | {"checksum": mark}, separators=(",", ":"))
        return f'{{"__metadata__":{own},{listed}'.encode()

    room = -(-len(header(checksum.LONGEST)) // 8) * 8
    if room > max_header:
        raise StateError(
            f"The names and descriptions of {len(arrays):,} tensors take {room:,} bytes, and "
            f"safetensors reads at most {max_header:,}. Use the framework's own checkpoint."
        )
    digests, keys = {}, iter(entries)

    def pieces() -> Iterator[memoryview]:
        yield memoryview(bytes(8 + room))
        for key in keys:
            data = np.asarray(arrays[key], arrays[key].dtype.newbyteorder("<"), order="C")
            data = data.reshape(-1).view(np.uint8)
            digests[key] = checksum.digest(key, arrays[key], [data])
            yield data.data

    def head() -> bytes:
        return room.to_bytes(8, "little") + header(checksum.of(digests, metadata)).ljust(room)

    try:
        write_atomically(path, pieces(), head)
    except (OSError, StateError):
        for key in keys:  # Other ranks wait for this one to gather each sharded tensor.
            np.asarray(arrays[key])
        raise


def read(file: BinaryIO) -> tuple[dict[str, str], dict[str, Any], dict[str, bytes]]:
    """The metadata and tensors of a file that safetensors has checked, and the tensors' digests.

    All but the small ones and the `extras` are deferred, and need the file to stay open.
    """
    start = 8 + int.from_bytes(file.read(8), "little")
    entries = json.loads(file.read(start - 8))
    metadata = entries.pop("__metadata__")
    arrays, digests, buffer = {}, {}, np.empty(_PIECE, np.uint8)
    for key, entry in entries.items():
        kind, (first, stop) = entry["dtype"], entry["data_offsets"]
        dtype = np.dtype(f"<{kind[0].lower()}{int(kind[1:]) // 8}")
        shape, size = tuple(entry["shape"]), stop - first
        if size <= _SMALL or key.startswith("extras/"):
            array = _array(file, start + first, shape, dtype)
            pieces: Any = [array.reshape(-1).view(np.uint8)]
        else:
            array = Deferred(shape, dtype, partial(_array, file, start + first, shape, dtype))
            places = range(start + first, start + stop, _PIECE)
            pieces = (_filled(file, at, buffer[: start + stop - at]) for at in places)
        arrays[key], digests[key] = array, checksum.digest(key, array, pieces)
    return metadata, arrays, digests


def _array(file: BinaryIO, at: int, shape: tuple[int, ...], dtype: Any) -> Any:
    array = np.empty(shape, dtype)
    _filled(file, at, array.reshape(-1).view(np.uint8))
    return array


def _filled(file: Any, at: int, data: Any) -> Any:
    try:
        file.seek(at)
        is_whole = file.readinto(data) == len(data)
    except OSError as error:
        raise StateError(f"The state cannot be read: {error.strerror or error}.") from error
    if not is_whole:
        raise StateError("The file was cut short while it was being read.")
    return data
