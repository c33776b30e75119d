"""What rounding a weight to 16 bits loses is kept, and rejoins the weight on the next update.

That remainder is at most half the weight's spacing. A larger one belongs to a weight that has
since been overwritten, as by pruning, and is dropped.
"""

from optfactory.rules import Array, Namespace

_LARGEST = {"float16": 65504.0, "bfloat16": 255 * 2.0**120}
_FINER = {"float16": 2.0**-13, "bfloat16": 2.0**-16}
"""float32's spacing, as a share of the dtype's."""


def widened(xp: Namespace, dtype: str, param: Array, remainder: Array) -> tuple[Array, Array]:
    """The parameter in float32, without and with its remainder.

    An infinite weight, as in a mask, counts as the largest one. Its increment is then finite, and
    adding that leaves it infinite.
    """
    param = _finite(xp, dtype, xp.astype(param, "float32"))
    # Scaled down like this, a remainder is rounded away just if it is within half the spacing.
    moved = xp.abs(param + _FINER[dtype] * remainder - param)
    # Near zero, float16's spacing stops shrinking.
    slack = 2.0**-25 * _FINER[dtype] if dtype == "float16" else 0.0
    return param, xp.add_unless(param, remainder, moved, slack)


def rounded(xp: Namespace, dtype: str, param: Array, exact: Array) -> tuple[Array, Array]:
    """The increment that takes a widened parameter to its new value, and the new remainder."""
    nearest = xp.astype(xp.astype(exact, dtype), "float32")
    remainder = exact - nearest
    # Only float16 overflows in a run that has not diverged.
    return nearest - param, _finite(xp, dtype, remainder) if dtype == "float16" else remainder


def _finite(xp: Namespace, dtype: str, x: Array) -> Array:
    # With the number first, each is one instruction in a kernel.
    return xp.minimum(_LARGEST[dtype], xp.maximum(-_LARGEST[dtype], x))
