"""Compute a schedule for many coming updates at once, with the very bits that `at` gives each."""

import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from optfactory.recipe.schedules.spec import ScheduleSpec
from optfactory.rules.namespace import NUMBERS, Array, Namespace

_WORTH_VECTORS = 16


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


def values_ahead(
    spec: ScheduleSpec, first: int, count: int, base: float, state: Mapping[str, float]
) -> list[float]:
    """The values of a built-in schedule from update `first` on, while its `state` stays."""
    if count >= _WORTH_VECTORS:
        updates = np.arange(first, first + count, dtype=float).view(_Vector)
        # Python refuses some of what gives infinity or NaN, which `at` gets past.
        with suppress(ArithmeticError, TypeError, ValueError), np.errstate(all="ignore"):
            values = np.broadcast_to(spec.curve(_VECTORS, updates, base, state), count)
            return list(values.astype(float).tolist())
    return [float(spec.at(NUMBERS, t * 1.0, base, state)) for t in range(first, first + count)]
