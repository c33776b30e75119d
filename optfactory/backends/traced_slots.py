"""One parameter's slots, in the arrays of a traced update."""

import math
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from optfactory.backends.slots import Owner, Slots, no_such_parameter
from optfactory.core.slots import is_range, working_dtype
from optfactory.engines.functional.compact import PackCoder
from optfactory.engines.functional.functions import NUMPY, dtype_name
from optfactory.engines.functional.layout import Bucket, Pack
from optfactory.engines.functional.operands import Trace
from optfactory.engines.functional.update import TracedUpdate
from optfactory.errors import StateError
from optfactory.rules import Array

_PLACES: WeakKeyDictionary[TracedUpdate, dict[str, tuple[Bucket, Pack, int]]] = WeakKeyDictionary()
"""By name, each parameter's bucket and pack, and its index in that pack."""


def places(update: TracedUpdate) -> dict[str, tuple[Bucket, Pack, int]]:
    if update not in _PLACES:
        _PLACES[update] = {
            name: (bucket, pack, index)
            for bucket in update.buckets
            for pack in bucket.packs
            for index, info in enumerate(map(update.infos.__getitem__, pack.positions))
            for name in (info.name, *info.other_names)
        }
    return _PLACES[update]


class TracedSlots(Slots):
    """`array(key)` gives one array of the state, and `store` replaces some.

    `weights(position)` gives a parameter, where the optimizer can see its model.
    """

    def __init__(
        self,
        update: TracedUpdate,
        array: Callable[[str], Array],
        store: Callable[[Mapping[str, Array]], Any],
        weights: Callable[[int], Array] | None = None,
    ) -> None:
        self._update, self._array, self._store, self._weights = update, array, store, weights
        self._functions = update.functions
        self.accumulates, self.progress = update.recipe.accumulate > 1, update.progress

    def number(self, scalar: Array) -> Any:
        return float(scalar)

    def to_numpy(self, array: Array) -> Any:
        return np.asarray(array)

    def copy(self, array: Array) -> Array:
        """An array that outlives a step which donates or overwrites the state."""
        return array * 1

    def find(self, param: Any) -> Owner:
        if not isinstance(param, str) or param not in places(self._update):
            raise no_such_parameter(param, [info.name for info in self._update.infos])
        bucket, self._pack, self._index = places(self._update)[param]
        self._bucket, self._position = bucket, self._pack.positions[self._index]
        info, self._shape = self._update.infos[self._position], self._pack.shapes[self._index]
        keys = [key for key in bucket.slots if f"{self._pack.key}:{key}" in self._update.specs]
        shapes = {key: self._span(key)[2] for key in keys}
        is_complex = self._position in self._update.complex_dtypes
        return Owner(info.name, bucket.bound, bucket.dtype, shapes, is_complex)

    def as_complex(self, array: Array) -> Array:
        return self._functions.as_complex(array)

    def as_real(self, value: Any) -> Array:
        functions, dtype = self._functions, self._update.complex_dtypes[self._position]
        zeros = functions.asarray(np.zeros(self._shape[:-1], dtype), dtype)
        return functions.as_real(zeros + functions.asarray(value, dtype))

    def _span(self, key: str) -> tuple[str, int, tuple[int, ...]]:
        """The array that holds the slot, and the start and shape of the parameter's share."""
        pack, spec = self._pack, self._bucket.slots[key]
        if spec.scalar:
            return f"{self._bucket.key}:{key}", pack.indices[self._index], ()
        name = f"{pack.key}:{key}"
        if not pack.packed:
            return name, 0, self._update.specs[name].shape
        start = pack.starts[self._index]
        return (
            name,
            start // pack.shape[1] if is_range(key) else start,
            spec.shape(self._shape) or (),
        )

    def _stored(self, key: str) -> Array:
        (name, start, shape), reshape = self._span(key), self._functions.reshape
        array = self._array(name)
        if tuple(array.shape) == shape:
            return array
        if not self._bucket.slots[key].scalar:  # Whole rows, so that the pack is not copied.
            width = array.shape[1]
            array, start = array[start // width : -(-(start + math.prod(shape)) // width)], 0
        flat = reshape(array, (math.prod(array.shape),))
        return reshape(flat[start : start + math.prod(shape)], shape)

    def _codes(self, trace: Trace) -> tuple[PackCoder, dict[str, Array]]:
        bucket = self._bucket
        keys = [key for key, spec in bucket.slots.items() if spec.coded or spec.scope == "block"]
        coder = PackCoder(trace, bucket.bound, bucket.dtype, [self._shape])
        return coder, {key: self._stored(key) for key in keys}

    def read(self, key: str) -> Any:
        spec = self._bucket.slots[key]
        if spec.coded:
            coder, stored = self._codes(Trace(self._functions, self._update.wide))
            return coder.decoded(stored)[key].array
        return self.number(self._stored(key)) if spec.scalar else self.copy(self._stored(key))

    def read_weights(self) -> Array:
        if self._weights is None:
            raise StateError("This slot starts as the weights, which its first update will see.")
        work = working_dtype(self._bucket.dtype)
        weights = self._update.as_real(self._position, self._weights(self._position))
        return self.copy(self._functions.astype(weights, work))

    def write(self, values: Mapping[str, Any]) -> Any:
        functions, specs, new = self._functions, self._bucket.slots, {}
        for key, value in values.items():
            name, _, shape = self._span(key)
            dtype = self._update.specs[name].dtype
            dtype = working_dtype(self._bucket.dtype) if specs[key].coded else dtype
            new[key] = functions.asarray(np.zeros(shape), dtype) + functions.asarray(value, dtype)
        if any(specs[key].coded for key in new):  # The host keeps every bit of the other codes.
            coder, stored = self._codes(Trace(NUMPY, self._update.wide))
            stored = {key: self.to_numpy(array) for key, array in stored.items()}
            floats = {key: x.array for key, x in coder.decoded(stored).items()}
            floats |= {key: self.to_numpy(x) for key, x in new.items()}
            blank = {key: np.zeros_like(array) for key, array in stored.items()}
            codes = coder.encoded(floats, blank, None)
            new = {k: functions.asarray(x.array, dtype_name(stored[k])) for k, x in codes.items()}
        return self._store(dict(self._merged(key, array) for key, array in new.items()))

    def _merged(self, key: str, own: Array) -> tuple[str, Array]:
        (name, start, shape), functions = self._span(key), self._functions
        array, size = self._array(name), math.prod(shape)
        if tuple(array.shape) == shape:
            return name, own
        flat = functions.reshape(array, (math.prod(array.shape),))
        pieces = [flat[:start], functions.reshape(own, (size,)), flat[start + size :]]
        return name, functions.reshape(functions.concatenate(pieces), tuple(array.shape))

    def read_shared(self, key: str) -> Any:
        return self.number(self._array(key))

    def write_shared(self, values: Mapping[str, Any]) -> Any:
        wide = self._update.wide
        return self._store({key: self._functions.asarray(x, wide) for key, x in values.items()})
