"""The parameters of an in-place backend, for an `Evaluator`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from optfactory.backends.deferred import deferred, rearranged
from optfactory.backends.evaluation import Weights, fingerprint
from optfactory.core.progress import Progress
from optfactory.core.slots import STEP, started_name, working_dtype
from optfactory.engines.functional.functions import NUMPY
from optfactory.engines.in_place.evaluation import evaluated
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import GroupTensors
from optfactory.engines.in_place.two_reals import RealViews, as_complex, as_real
from optfactory.rules import Array


class EagerWeights(Weights):
    def __init__(self, library: Library, groups: Sequence[GroupTensors], progress: Progress):
        self._library, self._groups, self._progress = library, groups, progress
        self._params = {
            name: param
            for group in groups
            for name, param in zip(group.names, group.params, strict=True)
        }
        turned = [group for group in groups if not group.settings.rule.keeps_layout]
        self._layouts = {name: group.layouts.get(name) for group in turned for name in group.names}

    def __contains__(self, name: str) -> bool:
        return name in self._params and not self.is_lazy(name)

    def is_lazy(self, name: str) -> bool:
        param = self._params.get(name, False)  # Chainer's is None, and PyTorch's a placeholder.
        return param is None or hasattr(param, "materialize")

    def to_evaluate(self) -> Iterator[tuple[str, Array]]:
        own = [group for group in self._groups if group.settings.rule.eval_weights]
        without_grads = [group._replace(grads=[None] * len(group.params)) for group in own]
        for group in RealViews(self._library).show(without_grads):
            for row, name in enumerate(group.names):
                state, late = group.states[row], group.settings.rule.state
                if any(float(state.get(key, 0)) for key in (STEP, *map(started_name, late))):
                    yield name, evaluated(self._library, group, row, self._progress)

    def copy(self, name: str) -> Array:
        library, param = self._library, self._params[name]
        copy = library.full(param, tuple(param.shape), library.dtype(param), 0.0)
        library.assign([copy], library.pack_one([param]))
        return copy

    def assign(self, name: str, values: Array) -> None:
        library, param = self._library, self._params[name]
        library.assign([as_real(library, param)], library.pack_one([as_real(library, values)]))

    def fingerprint(self, name: str) -> int:
        library, param = self._library, as_real(self._library, self._params[name])
        values = library.xp.astype(library.pack_one([param]), "float32")
        return fingerprint(library.reinterpret(values, "int32"))

    def to_host(self, name: str, values: Array) -> Any:
        library, info = self._library, self._layouts.get(name)
        values = as_real(library, values)
        shape, work = tuple(values.shape), working_dtype(library.dtype(values))
        wide = deferred(shape, work, lambda: library.to_numpy(library.xp.astype(values, work)))
        return rearranged(wide, partial(info.to_canonical, NUMPY)) if info and info.axes else wide

    def from_host(self, name: str, values: Any) -> Array:
        library, param, info = self._library, self._params[name], self._layouts.get(name)
        stored = info.to_stored(NUMPY, values) if info and info.axes else values
        array = as_complex(library, library.from_numpy(stored, param), param)
        if self.is_lazy(name):
            return array
        return library.conform(array, param, library.dtype(param), False)
