"""What the functional executor needs from a framework."""

import operator
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from optfactory.rules import Array

Offset: TypeAlias = Callable[[int], Array]


class ArrayFunctions:
    """A framework's functions under NumPy's names: those in `overrides`, else in `module`.

    Needed are the elementwise ones of `Namespace`, `astype`, `asarray(values, dtype)`, `mean`,
    `reshape`, `permute_dims`, `sum`, `max`, `matmul`, `zeros_like`, `concatenate` and `take`.
    Dtypes are given by name. The operands of one call are always arrays of one dtype, apart from
    conditions and indices. Some matrix rules also need `argsort`, `take_along_axis`, and
    `linalg`'s `eigh`, `qr` and `svd`.
    """

    flushes_denormals = False
    gates_slots = False
    """Whether `gating.py` pays. It leaves dead operations, which an eager framework would run."""

    def __init__(self, module: Any, **overrides: Any) -> None:
        self._module = module
        self.__dict__.update(overrides)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._module, name)

    def sign(self, x: Array) -> Array:
        """Some frameworks' sign of NaN is 0, which would hide a spoilt gradient."""
        return self._module.where(x != x, x, self._module.sign(x))

    def as_real(self, x: Array) -> Array:
        """A complex array with a last axis for the real and the imaginary part."""
        return self.stack([self.real(x), self.imag(x)], -1)

    def as_complex(self, x: Array) -> Array:
        """The reverse of `as_real`."""
        return x[..., 0] + x[..., 1] * 1j

    def view(self, x: Array, dtype: str) -> Array:
        """The same bits as another dtype, which 16-bit weights and compact state need."""
        return self._module.view(x, dtype) if hasattr(self._module, "view") else x.view(dtype)

    def right_shift(self, x: Array, count: int) -> Array:
        """TensorFlow has only the function, and PyTorch only the operator."""
        return getattr(self._module, "right_shift", operator.rshift)(x, count)

    def unless_differentiated(self, usual: Array, otherwise: Array) -> Array:
        """`usual`, but `otherwise` in a derivative through the update."""
        return usual

    def is_accelerated(self) -> bool:
        """Whether updates run on a GPU or TPU. A traced array cannot say where it will be."""
        return False

    def prefers_loops(self, grad: Array) -> bool:
        """Whether `chunks.py` pays. It needs a function `map`, like `jax.lax.map`."""
        return False

    def offsets(self, values: Sequence[int], counter: Array) -> Offset:
        """What turns these integers into offsets for `rows`. `counter` is never negative."""
        return int

    def variables(self, values: Sequence[float], dtype: str, counter: Array) -> Sequence[Array]:
        """These numbers, or scalars for them, if kernels that differ in no more can then be one."""
        return values

    def computed_once(self, x: Array) -> Array:
        """The same array, with a hint not to merge its computation into what reads it."""
        return x

    def only_if(self, condition: Array, compute: Callable[[], Any], usual: Any) -> Any:
        """`compute()`. It equals `usual` unless the condition holds, so a framework may branch."""
        return compute()

    def cond(
        self, condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        """The list of arrays that one of two functions gives. Override it to branch."""
        pairs = zip(if_true(), if_false(), strict=True)
        return [self.where(condition, one, other) for one, other in pairs]

    def rows(self, x: Array, offset: Array, count: int) -> Array:
        return x[offset : offset + count]


def branch(condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`ArrayFunctions.cond` for arrays whose values are known."""
    return if_true() if condition else if_false()


NUMPY = ArrayFunctions(
    np,
    cond=branch,
    argsort=partial(np.argsort, kind="stable"),
    astype=np.asarray,
    permute_dims=np.transpose,
)


def dtype_name(array: Array) -> str:
    """The name of an array's dtype, which every framework prints with its own decoration."""
    return bare_name(array.dtype)


@lru_cache(maxsize=None, typed=True)
def bare_name(dtype: Any) -> str:
    found = re.search(r"bool|(b?float|u?int|complex)\d+\w*", str(dtype))
    return found[0] if found else str(dtype)
