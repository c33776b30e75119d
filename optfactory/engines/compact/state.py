"""Convert one parameter's state between floats and codes, outside an update."""

from collections.abc import Mapping

from optfactory.engines.compact import codes
from optfactory.engines.compact.arrays import Blocks
from optfactory.engines.formula import block_shape, is_range, range_names, working_dtype
from optfactory.engines.library import Library
from optfactory.errors import StateError
from optfactory.rules import Array


def as_floats(
    library: Library, name: str, param: Array, state: Mapping[str, Array], key: str
) -> Array:
    """The values of `state[key]`, which is returned itself unless it holds a code."""
    held = state[key]
    if not hasattr(held, "dtype") or library.dtype(held) not in ("int8", library.bfloat16):
        return held
    work = "float32" if param is None else working_dtype(library.dtype(param))
    if library.dtype(held) == "bfloat16":
        return library.xp.astype(held, work)
    blocks = Blocks(library, [held], work)
    values = blocks.join([held])
    if library.dtype(held) == "int8":
        ranges = [blocks.join([r], 1) for r in _ranges(library, name, held, state, key).values()]
        values = codes.from_int8(library.xp, blocks.bits, values, *ranges)
    return blocks.split(values, [held])[0]


def expanded(
    library: Library, name: str, param: Array, state: Mapping[str, Array]
) -> dict[str, Array]:
    """The whole state as floats. Encoding them again gives the same values."""
    return {key: as_floats(library, name, param, state, key) for key in state if not is_range(key)}


def encoded(
    library: Library,
    code: str,
    name: str,
    param: Array,
    state: Mapping[str, Array],
    key: str,
    initial: float,
) -> dict[str, Array]:
    """The arrays that hold one slot in this code: those in `state` if they do, else new ones."""
    held, shape = state.get(key), tuple(param.shape)
    dtype = "int8" if code == "int8" else library.bfloat16
    if held is not None and library.dtype(held) != dtype:
        held = as_floats(library, name, param, state, key)
    if held is not None and dtype in (library.dtype(held), "bfloat16"):
        kept = library.conform(held, param, dtype, library.obstacle(param) is None)
        return {key: kept} | (_ranges(library, name, param, state, key) if code == "int8" else {})
    if dtype == "bfloat16":
        return {key: library.full(param, shape, dtype, initial)}
    arrays = {key: library.full(param, shape, dtype, 0)}
    for other in range_names(key) if code == "int8" else ():
        arrays[other] = library.full(param, block_shape(shape), "float32", 0.0)
    if held is None and not initial:
        return arrays
    work = working_dtype(library.dtype(param))
    blocks = Blocks(library, [param], work)
    if held is None:
        floats = library.full(param, shape, work, initial)
    else:
        floats = library.conform(held, param, work, False)
    if code == "int8":
        no_top = blocks.join([arrays[range_names(key)[0]]], 1)
        results = list(codes.to_int8(library.xp, blocks.bits, blocks.join([floats]), 0.5, no_top))
    else:
        results = [codes.to_bfloat16(blocks.bits, blocks.join([floats]), 0.5)]
    for array, values in zip(arrays.values(), results, strict=True):
        blocks.store(values, [array])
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
