"""NumPy's arrays, as the engines need them. Chainer's are these too, or CuPy's."""

import math
import os
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from optfactory.backends.numpy import native
from optfactory.engines.in_place.library import Library, Rows, Watch, dense_order
from optfactory.engines.in_place.watch import PlainWatch
from optfactory.errors import TargetError
from optfactory.rules import Array, Namespace

_RAW = SimpleNamespace(
    view=lambda x, dtype: x.view(dtype),
    astype=lambda x, dtype: x.astype(dtype),
    clip=np.clip,
    right_shift=np.right_shift,
)


class NumpyArrays(Library):
    """NumPy's functions hand CuPy's arrays on to CuPy, so one library serves both."""

    xp = Namespace(
        np,
        astype=lambda x, dtype: x.astype(dtype),
        on_bits=lambda function, *operands: function(_RAW, *operands),
        positions=lambda x: np.cumsum(np.ones_like(x, "int32"), dtype="int32").reshape(x.shape) - 1,
        norm=lambda x: np.sqrt(np.vdot(x, x)),
        permute_dims=np.transpose,
        eye_like=lambda x: np.eye(x.shape[-2], dtype=x.dtype, like=x),
        argsort=lambda x, axis: np.argsort(x, axis, kind="stable"),
    )

    def dtype(self, array: Array) -> str:
        return _dtype_name(array.dtype)

    def device(self, array: Array) -> str:
        return "cpu" if isinstance(array, np.ndarray | np.generic) else f"cupy:{array.device.id}"

    def describe(self, arrays: Sequence[Array]) -> object:
        return [(array.shape, array.dtype, _is_writeable(array)) for array in arrays]

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, value: float) -> Array:
        return np.full_like(like, value, dtype, shape=shape)

    def counter(self, value: Any) -> Array:
        ready = type(value) is np.ndarray and value.shape == () and value.dtype == np.float64
        return value if ready and value.flags.behaved else np.array(float(value))

    def conform(self, array: Array, like: Array, dtype: str, layout: bool) -> Array:
        if self.device(array) != self.device(like):
            array = self.from_numpy(self.to_numpy(array), like)
        usable = type(array) is np.ndarray and array.flags.aligned
        if array.dtype == dtype and (not layout or (usable and _order(array) == _order(like))):
            return array
        copy = np.empty_like(like, dtype, shape=array.shape, subok=False)
        with np.errstate(all="ignore"):
            copy[...] = array
        return copy

    def gradient(self, name: str, grad: Array, param: Array, dtype: str, layout: bool) -> Array:
        check_writeable(name, param)
        grad = as_array(name, grad) if self.as_rows(grad) is None else grad
        return super().gradient(name, grad, param, dtype, layout)

    def check_writeable(self, name: str, param: Array) -> None:
        check_writeable(name, param)

    def as_rows(self, grad: Any) -> Rows | None:
        if type(grad) is Rows:
            indices, values = (np.require(x, requirements=["C", "A"]) for x in grad[:2])
            return grad._replace(indices=indices, values=values)
        if type(grad) is np.ndarray or not type(grad).__module__.startswith("scipy.sparse"):
            return None
        coo = grad.tocoo()
        indices = np.array(getattr(coo, "coords", None) or (coo.row, coo.col), np.int64)
        return self.as_rows(Rows(indices, coo.data, coo.shape, grad))

    def densified(self, grad: Array) -> Array:
        return as_array("", grad)

    def coalesced(self, rows: Rows) -> Rows:
        if rows.distinct:
            return rows
        flat = np.ravel_multi_index(rows.selector, rows.shape[: len(rows.indices)])
        _, first, places = np.unique(flat, return_index=True, return_inverse=True)
        values = np.zeros((len(first), *rows.values.shape[1:]), rows.values.dtype)
        np.add.at(values, places, rows.values)
        return rows._replace(indices=rows.indices[:, first], values=values, distinct=True)

    def writeable(self, array: Array) -> Array:
        return array if _is_writeable(array) else np.array(array)

    def pack_one(self, arrays: Sequence[Array]) -> Array:
        # A matrix takes `*` and `**` for matrix products.
        return np.asarray(arrays[0]) if isinstance(arrays[0], np.matrix) else arrays[0]

    def to_numpy(self, array: Array) -> Any:
        return array if self.device(array) == "cpu" else array.get()

    def from_numpy(self, values: Any, like: Array) -> Array:
        on_host = like is None or self.device(like) == "cpu" or not np.ndim(values)
        return (
            np.require(values, requirements=["A", "W"]) if on_host else np.array(values, like=like)
        )

    def add_to(self, arrays: Sequence[Array], operand: Array) -> None:
        np.add(arrays[0], operand, out=arrays[0], casting="unsafe")

    def assign(self, arrays: Sequence[Array], operand: Array) -> None:
        for array in arrays:
            array[...] = operand

    def powers(self, arrays: Sequence[Array], p: float) -> list[float]:
        with np.errstate(all="ignore"):
            if math.isinf(p):
                return [float(np.abs(array).max()) for array in arrays]
            return [float((np.abs(array, dtype=np.float64) ** p).sum()) for array in arrays]

    def reinterpret(self, array: Array, dtype: str) -> Array:
        return array.view(dtype)

    def copysign(self, sizes: Array, signs: Array) -> Array:
        return np.copysign(sizes, signs)

    def row_max(self, matrix: Array) -> Array:
        return matrix.max(axis=1, keepdims=True)

    def is_row_major(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def obstacle(self, array: Array) -> str | None:
        if type(array) is not np.ndarray:
            return f"it is a {type(array).__module__}.{type(array).__name__}, not a plain ndarray"
        if not (array.flags.behaved and array.dtype.isnative):
            return "it is read-only, unaligned or in a foreign byte order"
        return None if _order(array) is not None else "its values are not one run of memory"

    def span(self, array: Array) -> tuple[int, int]:
        if not isinstance(array, np.ndarray) or not array.size:
            return 0, 0
        start = _address(array)
        reach = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        ahead = sum(step for step in reach if step > 0)
        return start + sum(reach) - ahead, start + ahead + array.itemsize

    def watch(self, arrays: Sequence[Array]) -> Watch:
        compiled = native.compiled_watch()
        return compiled(arrays) if compiled else PlainWatch(_layout, _address, arrays)

    def threads(self) -> int:
        # OpenMP takes a list, with a count for each level of nesting.
        limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        available = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        )
        return int(limit) if limit.isdecimal() and int(limit) else available or 1

    def written(self, arrays: Sequence[Array]) -> None:
        pass


def check_writeable(name: str, param: Array) -> None:
    """Refuse a read-only parameter."""
    if isinstance(param, np.generic):
        raise TargetError(f"{name!r} is now a scalar, which cannot change. Keep it a 0-d array.")
    if not _is_writeable(param):
        raise TargetError(f"The array {name!r} is read-only, so it cannot be updated.")


def as_array(name: str, grad: Any) -> Any:
    """Make a sparse gradient, or another library's, a plain array. The rest passes through."""
    if type(grad) is np.ndarray or not hasattr(grad, "shape"):
        return grad
    if hasattr(grad, "toarray"):
        return grad.toarray()
    if type(grad).__module__.startswith("cupy"):
        return grad
    try:
        return np.asarray(grad)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TargetError(f"NumPy cannot read the gradient of {name!r}: {error}") from None


def _is_writeable(array: Array) -> bool:
    return bool(getattr(array.flags, "writeable", True))  # CuPy has no such flag.


@cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype.name)


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _layout(x: Any) -> object:
    return type(x) is np.ndarray and (x.shape, x.strides, x.dtype, x.flags.behaved)


def _order(array: Array) -> list[int] | None:
    return dense_order(array.shape, array.strides, array.itemsize)


ARRAYS = NumpyArrays()
