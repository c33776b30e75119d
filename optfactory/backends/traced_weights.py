"""The parameters of a traced backend, for an `Evaluator`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from optfactory.backends.deferred import deferred, rearranged
from optfactory.backends.evaluation import Weights, fingerprint
from optfactory.core.slots import working_dtype
from optfactory.core.two_reals import real_dtype
from optfactory.engines.functional.functions import NUMPY, dtype_name
from optfactory.engines.functional.update import TracedUpdate
from optfactory.rules import Array


class TracedWeights(Weights):
    """`params` are arrays that nothing will write to, and `changed` gets the new ones by position.

    `opened` is what `TracedRun.read` returns.
    """

    def __init__(
        self,
        opened: tuple[TracedUpdate, Mapping[str, Array], Mapping[str, Array]],
        params: Sequence[Array],
        to_numpy: Callable[[Array], Any],
    ) -> None:
        self._update, self._arrays, self._numbers = opened
        self._params, self._to_numpy = params, to_numpy
        self._positions = {info.name: i for i, info in enumerate(self._update.infos)}
        self.changed: dict[int, Array] = {}
        self.counts: list[int] = [
            int(to_numpy(self._arrays[key])) for key in ("updates", "micro_batches")
        ]

    def __contains__(self, name: str) -> bool:
        return name in self._positions

    def to_evaluate(self) -> Iterator[tuple[str, Array]]:
        update = self._update
        weights = update.eval_weights(self._params, self._arrays, self._numbers)
        for bucket in (bucket for bucket in update.buckets if bucket.bound.rule.eval_weights):
            yield from ((update.infos[i].name, weights[i]) for i in bucket.positions)

    def copy(self, name: str) -> Array:
        return self.changed.get(self._positions[name], self._params[self._positions[name]])

    def assign(self, name: str, values: Array) -> None:
        self.changed[self._positions[name]] = values

    def fingerprint(self, name: str) -> int:
        weights = self._update.as_real(self._positions[name], self.copy(name))
        values = self._to_numpy(self._update.functions.astype(weights, "float32"))
        return fingerprint(np.asarray(values).view("int32"))

    def to_host(self, name: str, values: Array) -> Any:
        values = self._update.as_real(self._positions[name], values)
        info, astype = self._update.infos[self._positions[name]], self._update.functions.astype
        work = working_dtype(dtype_name(values))
        wide = deferred(tuple(values.shape), work, lambda: self._to_numpy(astype(values, work)))
        return rearranged(wide, partial(info.to_canonical, NUMPY))

    def from_host(self, name: str, values: Any) -> Array:
        functions, dtype = self._update.functions, real_dtype(dtype_name(self.copy(name)))
        stored = np.array(self._update.infos[self._positions[name]].to_stored(NUMPY, values))
        array = functions.astype(functions.asarray(stored, working_dtype(dtype)), dtype)
        return self._update.as_complex(self._positions[name], array)
