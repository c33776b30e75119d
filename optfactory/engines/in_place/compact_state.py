"""Convert one parameter's state between floats and codes, outside an update."""

import math
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter

from optfactory.core.slots import (
    COMPENSATION,
    SlotSpec,
    block_shape,
    is_range,
    range_names,
    working_dtype,
)
from optfactory.core.variance import MEAN, SQUARE, to_variance
from optfactory.engines.codes import codes
from optfactory.engines.in_place.blocks import Blocks
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.pieces import cut
from optfactory.errors import StateError
from optfactory.rules import Array

_PIECE = 2**18


def as_floats(
    library: Library, name: str, param: Array, state: Mapping[str, Array], key: str
) -> Array:
    """The values of `state[key]`, which is returned itself unless it holds compact state."""
    if key == COMPENSATION or not _is_coded(library, state[key]):
        return state[key]
    values = _decoded(library, name, param, state, key)
    if not _has_mean(state, key):
        return values
    return _uncentered(library, values, as_floats(library, name, param, state, MEAN))


def _is_coded(library: Library, held: Array) -> bool:
    return hasattr(held, "dtype") and library.dtype(held) in ("int8", library.bfloat16)


def _has_mean(state: Mapping[str, Array], key: str) -> bool:
    """Whether the slot may be stored as a variance."""
    own, means = (getattr(state.get(name), "shape", None) for name in (key, MEAN))
    return key == SQUARE and own is not None and own == means


def _uncentered(library: Library, stored: Array, mean: Array) -> Array:
    """With no formula to ask, only the sign, even of a zero, tells a variance."""
    mean = library.conform(mean, stored, library.dtype(stored), False)
    is_variance = library.copysign(library.xp.abs(stored) + 1, stored) < 0
    return library.xp.where(is_variance, mean * mean - stored, stored)


def _decoded(
    library: Library, name: str, param: Array, state: Mapping[str, Array], key: str
) -> Array:
    held = state[key]
    ranges = {r: state[r] for r in range_names(key) if r in state}
    if any(library.has_own_blocks(held, x) for x in ranges.values()):
        needed = {k: state[k] for k in (key, MEAN) if k in state} | ranges
        return library.on_shards(
            lambda _, own: {key: _decoded(library, name, param, own, key)}, held, needed
        )[key]
    work = _working_dtype(library, param)
    if library.dtype(held) == "bfloat16":
        return library.xp.astype(held, work)
    ranges = _ranges(library, name, held, state, key) if library.dtype(held) == "int8" else {}
    floats = library.full(held, tuple(held.shape), work, 0.0)
    for (own, out), span in _pieces(library, held, floats):
        blocks = Blocks(library, own, work, True)
        values = blocks.join(own)
        if ranges:
            top, bottom = (blocks.join([span(levels)], 1) for levels in ranges.values())
            values = codes.from_int8(
                library.xp, blocks.bits, values, top, bottom, _has_mean(state, key)
            )
        blocks.store(values, out)
    return floats


def _pieces(
    library: Library, *arrays: Array
) -> Iterator[tuple[list[list[Array]], Callable[[Array], Array]]]:
    """Views of each piece of arrays of one shape, and what takes its share of some ranges.

    The codes need about ten temporaries, which pieces keep small.
    """
    if math.prod(arrays[0].shape) <= _PIECE or not all(map(library.can_slice, arrays)):
        yield [[x] for x in arrays], lambda ranges: ranges
        return
    for piece in cut(arrays[0].shape, all(map(library.is_row_major, arrays)), _PIECE):
        yield [piece.views(library, x) for x in arrays], itemgetter(piece.blocks)


def expanded(
    library: Library, name: str, param: Array, state: Mapping[str, Array]
) -> dict[str, Array]:
    """The whole state as floats. Encoding them again gives the same values."""
    keys = (key for key in state if not is_range(key))
    return {key: expanded_slot(library, name, param, state, key) for key in keys}


def expanded_slot(
    library: Library, name: str, param: Array, state: Mapping[str, Array], key: str
) -> Array:
    """One array of `expanded`."""
    if not _is_wide(library, state, key):
        return as_floats(library, name, param, state, key)
    stored = library.to_numpy(_decoded(library, name, param, state, key))
    wide = library.from_numpy(stored.astype("float64"), param)
    return _uncentered(library, wide, as_floats(library, name, param, state, MEAN))


def expanded_dtype(library: Library, param: Array, state: Mapping[str, Array], key: str) -> str:
    """The dtype of `expanded_slot`."""
    if key == COMPENSATION or not _is_coded(library, state[key]):
        return library.dtype(state[key])
    return "float64" if _is_wide(library, state, key) else _working_dtype(library, param)


def _working_dtype(library: Library, param: Array) -> str:
    return "float32" if param is None else working_dtype(library.dtype(param))


def _is_wide(library: Library, state: Mapping[str, Array], key: str) -> bool:
    """Only float64 keeps every bit of a small variance in int8, and not every device has it."""
    return _has_mean(state, key) and library.dtype(state[key]) == "int8"


def encoded(
    library: Library,
    spec: SlotSpec,
    name: str,
    param: Array,
    state: Mapping[str, Array],
    key: str,
    initial: float,
) -> dict[str, Array]:
    """The arrays that hold one slot in this code: those in `state` if they do, else new ones."""
    held, shape = state.get(key), tuple(param.shape)
    dtype = "int8" if spec.dtype == "int8" else library.bfloat16
    # A mean beside a code that holds no variance is left from when the formula was centered.
    was_centered = _has_mean(state, key) and not spec.variance
    if held is not None and library.dtype(held) == dtype and not was_centered:
        kept = library.conform(held, param, dtype, library.obstacle(param) is None)
        return {key: kept} | (_ranges(library, name, param, state, key) if dtype == "int8" else {})
    if held is not None:
        held = as_floats(library, name, param, state, key)
    if spec.variance and _has_mean(state, key):
        mean = as_floats(library, name, param, state, MEAN)
        mean = library.conform(mean, held, library.dtype(held), False)
        held = to_variance(library.xp, held, mean)
    if dtype == "bfloat16" and held is None:
        return {key: library.full(param, shape, dtype, initial)}
    if dtype == "bfloat16":
        held = -library.xp.abs(held) if spec.variance else held
        return {key: library.conform(held, param, dtype, library.obstacle(param) is None)}
    arrays = {key: library.full(param, shape, dtype, 0)}
    for other in range_names(key) if dtype == "int8" else ():
        arrays[other] = library.ranges(param)
    if held is None and not initial:
        return arrays
    work = working_dtype(library.dtype(param))
    if held is None:
        floats = library.full(param, shape, work, initial)
    else:
        floats = library.conform(held, param, work, False)
    for (own, out), span in _pieces(library, floats, arrays[key]):
        blocks = Blocks(library, own, work, True)
        no_top = blocks.join([span(arrays[range_names(key)[0]])], 1) if dtype == "int8" else None
        new = codes.encode(library.xp, blocks.bits, spec, key, blocks.join(own), 0.5, no_top)
        for part, x in new.items():
            blocks.store(x, out if part == key else [span(arrays[part])])
    return arrays


def _ranges(
    library: Library, name: str, like: Array, state: Mapping[str, Array], key: str
) -> dict[str, Array]:
    shape = block_shape(tuple(like.shape))
    for other in range_names(key):
        if getattr(state.get(other), "shape", None) != shape:
            raise StateError(
                f"The int8 state {key!r} of {name!r} needs {other!r}, of shape {shape}."
            )
    model = library.ranges(like)
    dense = library.obstacle(model) is None
    return {r: library.conform(state[r], model, "float32", dense) for r in range_names(key)}
