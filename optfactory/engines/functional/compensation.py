"""Take over a `compensation` that was loaded in another form.

Floats are remainders, as release 0.1.0 stored them. Their codes depend on the weights, which may be
loaded later, so they stay floats until an update sees those.
"""

from collections.abc import Sequence

from optfactory.core import compensation
from optfactory.core.slots import COMPENSATION
from optfactory.engines.functional.arrays import StateArrays
from optfactory.engines.functional.functions import dtype_name
from optfactory.rules import Array


def recoded(arrays: StateArrays, params: Sequence[Array]) -> dict[str, Array]:
    """By key, what replaces the arrays that do not have their slot's dtype."""
    new, xp = {}, arrays.xp
    for bucket in (bucket for bucket in arrays.layout.buckets if COMPENSATION in bucket.slots):
        mode = bucket.bound.compensation
        for pack in bucket.packs:
            key = f"{pack.key}:{COMPENSATION}"
            held, dtype = arrays.read(pack, key), dtype_name(arrays.state[key])
            if "float" in dtype:
                param, held = arrays.tensor(pack, params, bucket.dtype), xp.astype(held, "float32")
                new[key] = compensation.from_remainder(xp, bucket.dtype, mode, param, held).array
            elif dtype != mode:
                new[key] = compensation.from_code(xp, mode, held, dtype).array
    return new
