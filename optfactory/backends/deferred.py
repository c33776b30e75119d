"""Arrays that are made when they are needed, so that state passes a file one tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

_DEFERRING = ContextVar("deferring", default=False)


@dataclass(frozen=True)
class Deferred:
    """Stands for a NumPy array. `np.asarray` makes it, and makes it again each time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    make: Callable[[], Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.make(), dtype or self.dtype)


@contextmanager
def deferring() -> Iterator[None]:
    """A snapshot taken in here may hold `Deferred` arrays. Read them before the state changes."""
    token = _DEFERRING.set(True)
    try:
        yield
    finally:
        _DEFERRING.reset(token)


def deferred(shape: tuple[int, ...], dtype: Any, make: Callable[[], Any]) -> Any:
    """What `make` returns or, inside `deferring`, a stand-in for it. A counter is made at once."""
    return Deferred(shape, np.dtype(dtype), make) if shape and _DEFERRING.get() else make()


def rearranged(array: Any, rearrange: Callable[[Any], Any]) -> Any:
    """Apply a function that only transposes and reshapes, without making a deferred array."""
    if not isinstance(array, Deferred):
        return rearrange(array)
    shape = rearrange(np.broadcast_to(False, array.shape)).shape
    return Deferred(shape, array.dtype, lambda: rearrange(np.asarray(array)))
