"""Take over a `compensation` that was loaded in another form.

Floats are remainders, as release 0.1.0 stored them. Their codes depend on the weights, which may be
loaded later, so they stay floats until an update is planned.
"""

from collections.abc import Mapping, MutableMapping

import numpy as np

from optfactory.core import compensation
from optfactory.core.slots import COMPENSATION
from optfactory.engines.in_place.library import Library
from optfactory.rules import Array


def holds_remainder(library: Library, state: Mapping[str, Array]) -> bool:
    held = state.get(COMPENSATION)
    return hasattr(held, "dtype") and "float" in library.dtype(held)


def as_code(library: Library, mode: str, param: Array, held: Array) -> Array:
    """A remainder or a code, as a code of this width: `held` itself if it is one."""
    if (dtype := library.dtype(held)) == mode:
        return held
    xp, code = library.xp, library.full(param, tuple(param.shape), mode, 0)
    values = library.pack_one([library.conform(held, param, "float32", False)])
    with np.errstate(all="ignore"):
        if dtype in compensation.CODE_BITS:
            new = compensation.from_code(xp, mode, values, dtype)
        else:
            weights = library.pack_one([param])
            new = compensation.from_remainder(xp, library.dtype(param), mode, weights, values)
    library.assign([code], new)
    return code


def unpack_remainder(state: MutableMapping[str, Array]) -> None:
    """Beside compact NumPy state, release 0.1.0 kept the remainder as bfloat16's bits in int16."""
    if getattr(state.get(COMPENSATION), "dtype", None) == "int16":
        wide = state[COMPENSATION].astype("int32").reshape(-1) << 16
        state[COMPENSATION] = wide.view("float32").reshape(state[COMPENSATION].shape)
