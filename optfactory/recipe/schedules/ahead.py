"""Compute a schedule for many coming updates at once, with the very bits that `at` gives each."""

import math
import operator
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from optfactory.recipe.schedules.spec import ScheduleSpec
from optfactory.rules.namespace import NUMBERS, Array, Namespace


def _each(function: Callable[..., float], *operands: Array) -> Array:
    """NumPy's own `exp`, `cos` and powers may round otherwise than Python's."""
    columns = [x.tolist() if isinstance(x, np.ndarray) else repeat(x) for x in operands]
    return np.array([*map(function, *columns)], float).view(_Vector)


class _Vector(np.ndarray[Any, Any]):
    def __pow__(self, exponent: Any, modulus: None = None, /) -> Any:
        return _each(operator.pow, self, exponent)

    def __rpow__(self, base: Any, modulus: None = None, /) -> Any:
        return _each(operator.pow, base, self)


def _where(condition: Array, a: Array, b: Array) -> Array:
    return np.asarray(np.where(condition, a, b)).view(_Vector)


_VECTORS = Namespace(
    np,
    where=_where,
    maximum=lambda a, b: _where((a > b) | (a != a), a, b),
    minimum=lambda a, b: _where((a < b) | (a != a), a, b),
    **{name: partial(_each, getattr(math, name)) for name in ("cos", "exp", "log", "tanh")},
)


def values_ahead(spec: ScheduleSpec, first: int, count: int, base: float) -> list[float]:
    """The values of a built-in schedule without state, from update `first` on."""
    updates = np.arange(first, first + count, dtype=float)
    try:
        with np.errstate(all="ignore"):
            values = spec.curve(_VECTORS, updates.view(_Vector), base, None)
            return np.broadcast_to(values, count).astype(float).tolist()  # type: ignore[no-any-return]
    except (ArithmeticError, TypeError, ValueError):  # Python refuses what gives infinity or NaN.
        return [float(spec.at(NUMBERS, t, base)) for t in updates.tolist()]
