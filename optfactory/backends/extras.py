"""What users and wrappers keep beside the slots, as plain data that a state file can hold."""

from typing import Any

import numpy as np

from optfactory.engines.in_place.library import Library
from optfactory.errors import StateError
from optfactory.rules import Array


def is_plain(value: Any) -> bool:
    """Whether `packed` turns all of this value into data."""
    if isinstance(value, dict):
        return all(map(is_plain, value.items()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, int | float | str | None) or _is_array(value)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def packed(library: Library, value: Any) -> Any:
    """JSON's types, and arrays of bytes. Anything else is passed on, for the file to refuse."""
    if isinstance(value, dict):
        return {"dict": [[packed(library, x) for x in item] for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [packed(library, item) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, np.generic):
        return value.item()
    if not _is_array(value):
        return value
    dtype = None if isinstance(value, np.ndarray) else library.dtype(value)
    if dtype:  # NumPy has no bfloat16.
        wide = library.xp.astype(value, "float32") if dtype == "bfloat16" else value
        value = library.to_numpy(wide)
    if value.dtype.kind not in "biufc":
        return value
    return {
        "bytes": np.ascontiguousarray(value).reshape(-1).view(np.uint8),
        "stored": value.dtype.str,
        "shape": value.shape,
        "dtype": dtype,
    }


def unpacked(library: Library, data: Any, like: Array) -> Any:
    """The reverse of `packed`. An array of the shape of `like` is placed as that is."""
    try:
        if isinstance(data, list):
            return [unpacked(library, item, like) for item in data]
        if not isinstance(data, dict):
            return data
        if "dict" in data:
            return dict(unpacked(library, data["dict"], like))
        if "tuple" in data:
            return tuple(unpacked(library, data["tuple"], like))
        values = data["bytes"].view(data["stored"]).reshape(data["shape"])
        if data["dtype"] is None:
            return values
        array = library.from_numpy(values, like)
        if like is not None and values.shape == tuple(like.shape):
            return library.conform(array, like, data["dtype"], False)
        return library.xp.astype(array, data["dtype"])
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise StateError(f"The file's extra state is damaged: {error!r}.") from None
