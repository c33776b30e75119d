"""Convert one parameter's state between floats and codes, outside an update."""

from collections.abc import Mapping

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
from optfactory.errors import StateError
from optfactory.rules import Array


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
    work = "float32" if param is None else working_dtype(library.dtype(param))
    if library.dtype(held) == "bfloat16":
        return library.xp.astype(held, work)
    blocks = Blocks(library, [held], work)
    values = blocks.join([held])
    if library.dtype(held) == "int8":
        ranges = _ranges(library, name, held, state, key).values()
        top, bottom = (blocks.join([levels], 1) for levels in ranges)
        values = codes.from_int8(
            library.xp, blocks.bits, values, top, bottom, _has_mean(state, key)
        )
    return blocks.split(values, [held])[0]


def expanded(
    library: Library, name: str, param: Array, state: Mapping[str, Array]
) -> dict[str, Array]:
    """The whole state as floats. Encoding them again gives the same values."""
    floats = {
        key: as_floats(library, name, param, state, key) for key in state if not is_range(key)
    }
    if _has_mean(state, SQUARE) and library.dtype(state[SQUARE]) == "int8":
        # Only float64 keeps every bit of a small variance, and not every device has it.
        stored = library.to_numpy(_decoded(library, name, param, state, SQUARE))
        wide = library.from_numpy(stored.astype("float64"), param)
        floats[SQUARE] = _uncentered(library, wide, floats[MEAN])
    return floats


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
        arrays[other] = library.full(param, block_shape(shape), "float32", 0.0)
    if held is None and not initial:
        return arrays
    work = working_dtype(library.dtype(param))
    blocks = Blocks(library, [param], work)
    if held is None:
        floats = library.full(param, shape, work, initial)
    else:
        floats = library.conform(held, param, work, False)
    values = blocks.join([floats])
    no_top = blocks.join([arrays[range_names(key)[0]]], 1) if dtype == "int8" else None
    for part, new in codes.encode(library.xp, blocks.bits, spec, key, values, 0.5, no_top).items():
        blocks.store(new, [arrays[part]])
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
    model = library.full(like, shape, "float32", 0.0)
    dense = library.obstacle(model) is None
    return {r: library.conform(state[r], model, "float32", dense) for r in range_names(key)}
