"""What the eager engines need to know about a framework's arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from optfactory.core.slots import block_shape
from optfactory.core.two_reals import REAL_DTYPES
from optfactory.errors import TargetError
from optfactory.rules import Array, Namespace

FREED = "its memory has been freed"
"""The one `Library.obstacle` that the array engine cannot get past either."""


class Rows(NamedTuple):
    """A sparse gradient. Column `i` of `indices` says which row gets `values[i]`.

    A row is what the leading `len(indices)` axes name, so it may be a single value. One that is
    listed twice gets the sum, unless all are known to be `distinct`. `whole` is the gradient as
    `Library.densified` takes it.
    """

    indices: Array
    values: Array
    shape: tuple[int, ...]
    whole: Array
    distinct: bool = False

    @property
    def selector(self) -> tuple[Array, ...]:
        """What selects the rows from an array of this shape."""
        return tuple(self.indices)


class SparseGradient(Exception):
    """Tells `sparse.SparseRouter` that a part for dense gradients was given a sparse one."""


class Watch(ABC):
    """Remembers the types, shapes and strides of a list of arrays, and reads their addresses."""

    addresses: NDArray[np.int64]
    """What was last read. Each call overwrites it."""
    counts_writes = False

    @abstractmethod
    def __call__(self, now: Sequence[Array]) -> NDArray[np.int64] | None:
        """The addresses, or None unless every array is laid out as remembered."""

    def with_items(
        self, now: list[Array], holders: list[dict[str, Array]], keys: list[str]
    ) -> NDArray[np.int64] | None:
        """The same, for the arrays `now` and then each holder's item. Their count must be right."""
        return self([*now, *map(dict.get, holders, keys)])

    @abstractmethod
    def next_changed(self, now: list[Array | None], first: int) -> int:
        """Read addresses from `first` on, and return where a layout differs, or else the length.

        None is no change, and its address is `table.ABSENT`.
        """

    @abstractmethod
    def remember(self, now: list[Array | None], index: int) -> None:
        """Accept one array's layout, and read its address. Its shape must be as before."""

    def count_writes(self, now: list[Array]) -> None:
        """If it `counts_writes`: `Library.written`, for the arrays whose address is not absent."""
        raise NotImplementedError

    @abstractmethod
    def forget(self) -> None:
        """Count every array as changed until it is remembered."""


class Library(ABC):
    """One kind of mutable array. `xp` works on its arrays, and on what `pack` returns."""

    xp: Namespace

    bfloat16 = "int16"
    """The dtype that holds bfloat16 state. Without one of that name, int16 holds the bits."""

    @abstractmethod
    def dtype(self, array: Array) -> str:
        """The dtype's name, such as `float32`."""

    @abstractmethod
    def device(self, array: Array) -> str:
        """The device's name, such as `cpu` or `cuda:0`."""

    @abstractmethod
    def describe(self, arrays: Sequence[Array]) -> object:
        """A value that changes when any array's shape, dtype or device does, or it is freed."""

    @abstractmethod
    def full(self, like: Array, shape: tuple[int, ...], dtype: str, value: float) -> Array:
        """A new array on the device of `like` and, if the shapes are equal, in its layout."""

    def ranges(self, codes: Array) -> Array:
        """Zeros, one for each block of these int8 codes."""
        return self.full(codes, block_shape(tuple(codes.shape)), "float32", 0.0)

    def has_own_blocks(self, codes: Array, ranges: Array) -> bool:
        """Whether the codes are sharded, and the ranges those of this process's shard."""
        return False

    def on_shards(
        self, function: Callable[..., dict[str, Array]], like: Array, state: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Apply `function(like, state)` to this process's shards, and return whole slots."""
        return function(like, state)

    @abstractmethod
    def counter(self, value: Any) -> Array:
        """A float64 scalar: `value` itself if it is one, and else one in host memory."""

    def place_counters(  # noqa: B027
        self, state: dict[str, Array], names: Sequence[str], param: Array, on_device: bool
    ) -> None:
        """Move these scalar slots to the parameter's device, or else to the host."""

    @abstractmethod
    def conform(self, array: Array, like: Array, dtype: str, layout: bool) -> Array:
        """A dense array of this dtype on the device of `like`: `array` itself if it is one.

        With `layout`, a kernel must also be able to walk it in step with `like`.
        """

    @abstractmethod
    def to_numpy(self, array: Array) -> Any:
        """The values as a NumPy array, which may share their memory."""

    @abstractmethod
    def from_numpy(self, values: Any, like: Array) -> Array:
        """An array of this library, for use with `like`, which may share the values' memory."""

    def gradient(self, name: str, grad: Array, param: Array, dtype: str, layout: bool) -> Array:
        """Check a gradient against its parameter, and conform it."""
        if self.as_rows(grad) is not None:
            raise SparseGradient
        shape = getattr(grad, "shape", None)
        if shape != param.shape:
            found = f"a {type(grad).__name__}" if shape is None else f"of shape {tuple(shape)}"
            raise TargetError(
                f"The gradient of {name!r} is {found}, not an array of shape {tuple(param.shape)}."
            )
        if not (self.is_real(grad) or (dtype in REAL_DTYPES and self.dtype(grad) in REAL_DTYPES)):
            raise TargetError(f"The gradient of {name!r} is {self.dtype(grad)}, not real numbers.")
        if self.is_freed(grad):
            raise TargetError(f"The gradient of {name!r} cannot be read: {FREED}.")
        return self.conform(grad, param, dtype, layout)

    def is_real(self, array: Array) -> bool:
        return self.dtype(array).startswith(("float", "bfloat", "int", "uint"))

    def check_writeable(self, name: str, param: Array) -> None:  # noqa: B027
        """Refuse a read-only parameter."""

    def without_autocast(self) -> AbstractContextManager[Any]:
        """A block in which a matrix product keeps its operands' dtype."""
        return nullcontext()

    def is_freed(self, array: Any) -> bool:
        """Whether this is an array whose memory was taken away, so that reading it would crash."""
        return False

    def check_state(self, name: str, state: Mapping[Any, Any]) -> None:
        """Refuse a parameter's state if any of it has been freed."""
        for key, array in state.items():
            if self.is_freed(array):
                raise TargetError(f"The state {key!r} of {name!r} cannot be read: {FREED}.")

    def writeable(self, array: Array) -> Array:
        """The array itself or, if it is read-only, a copy in the same layout."""
        return array

    # Complex parameters.

    def as_real(self, array: Array) -> Array:
        """A view of a complex array, with a last axis for the real and the imaginary part."""
        plain = np.asarray(array)
        return plain[..., None].view(plain.real.dtype)

    def as_complex(self, array: Array) -> Array:
        """The reverse of `as_real`."""
        return array.view(np.promote_types(array.dtype, "complex64"))[..., 0]

    def resolved(self, array: Array) -> Array:
        """The array, or a copy if its memory holds the conjugates of its values."""
        return array

    def placement(self, array: Array) -> object:
        """Equal for two arrays only if they view the same memory in the same way."""
        return array.__array_interface__

    # The array engine.

    def batch_size(self, device: str) -> int:
        """How many values `pack` should take at once. With 0 it gets one array at a time."""
        return 0

    def can_slice(self, array: Array) -> bool:
        """Whether a slice of the array is a view, through which it can be written."""
        return True

    def pack(self, arrays: Sequence[Array]) -> Array:
        """One operand that stands for all these arrays."""
        return self.pack_one(arrays)

    def for_packs(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Adapt a matrix rule's `function(grad, param, state)` to packs of one shape."""
        return function

    def pack_one(self, arrays: Sequence[Array]) -> Array:
        """The operand for a single array: all of it, even if it is sharded."""
        return arrays[0]

    def sums(self, operand: Array) -> Array:
        """The sum of an array, or a vector with that of each array in a pack."""
        return operand.sum()

    def write(
        self, params: Sequence[Array], increment: Array, slots: Sequence[tuple[Any, Array]]
    ) -> None:
        """Add a formula's increment, if any, and put each new value in its slot's arrays."""
        if increment is not None:
            self.add_to(params, increment)
        for stored, new in slots:
            self.assign(stored, new)

    @abstractmethod
    def add_to(self, arrays: Sequence[Array], operand: Array) -> None:
        """Add an operand to the arrays, in place."""

    @abstractmethod
    def assign(self, arrays: Sequence[Array], operand: Array) -> None:
        """Copy an operand, or a number, into the arrays."""

    @abstractmethod
    def powers(self, arrays: Sequence[Array], p: float) -> list[float]:
        """Each array's sum of `|x|**p`, or its largest `|x|` when `p` is infinite."""

    # Sparse gradients. A library that has none can leave these alone.

    def as_rows(self, grad: Any) -> Rows | None:
        """None, or for a sparse gradient or `Rows`: row-major arrays, with int64 indices."""
        return None

    def densified(self, grad: Array) -> Array:
        """A sparse gradient as a dense array. Any other passes through."""
        return grad

    def coalesced(self, rows: Rows) -> Rows:
        """The same gradient with each row once. Values are added in order, in their own dtype."""
        raise NotImplementedError

    def address(self, array: Array) -> int:
        """Where a row-major array's values start."""
        return self.span(array)[0]

    # Compact state.

    def arange(self, like: Array, count: int, dtype: str) -> Array:
        """0, 1, 2 and so on, made on the device of `like`."""
        return np.cumsum(self.full(like, (count,), dtype, 1.0)) - 1

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        """A new vector with the values of each array in turn, in row-major order."""
        return np.concatenate([np.ravel(array) for array in arrays])

    def add_each(self, arrays: Sequence[Array], values: Sequence[Array]) -> None:
        """Add to each array its own values, which have its shape."""
        for array, own in zip(arrays, values, strict=True):
            self.add_to([array], own)

    def assign_each(self, arrays: Sequence[Array], values: Sequence[Array]) -> None:
        """Copy into each array its own values, which have its shape."""
        for array, own in zip(arrays, values, strict=True):
            self.assign([array], own)

    @abstractmethod
    def reinterpret(self, array: Array, dtype: str) -> Array:
        """The same bits, as another dtype of the same width."""

    @abstractmethod
    def copysign(self, sizes: Array, signs: Array) -> Array:
        """The magnitudes of one array with the signs of another."""

    @abstractmethod
    def row_max(self, matrix: Array) -> Array:
        """Each row's largest value, as a column."""

    @abstractmethod
    def is_row_major(self, array: Array) -> bool:
        """Whether the values lie in memory in the order of their indices."""

    # The fused engines.

    @abstractmethod
    def obstacle(self, array: Array) -> str | None:
        """Why a kernel cannot write to this array as one run of memory, or None if it can."""

    @abstractmethod
    def span(self, array: Array) -> tuple[int, int]:
        """The first address that the array uses, and the one past its last."""

    @abstractmethod
    def watch(self, arrays: Sequence[Array]) -> Watch:
        """Remember how these arrays, which have no obstacle, are laid out."""

    @abstractmethod
    def threads(self) -> int:
        """How many threads the framework is set to use."""

    def parallel_for(self) -> Callable[..., Any] | None:
        """The framework's own thread pool, as `f(begin, end, grain, c_function, argument)`."""
        return None

    @abstractmethod
    def written(self, arrays: Sequence[Array]) -> None:
        """Tell the framework that a kernel changed these arrays."""


@lru_cache(4096)
def dense_order(shape: tuple[int, ...], strides: tuple[int, ...], step: int) -> list[int] | None:
    """The long axes, from fastest to slowest, if the values fill one run of memory."""
    if 0 in shape:
        return []
    axes = sorted((axis for axis, n in enumerate(shape) if n > 1), key=strides.__getitem__)
    for axis in axes:
        if strides[axis] != step:
            return None
        step *= shape[axis]
    return axes
