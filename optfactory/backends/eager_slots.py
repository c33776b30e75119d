"""One parameter's slots, on a backend whose arrays change in place."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optfactory.backends.eager import EagerRun
from optfactory.backends.grouped import GroupedRun
from optfactory.backends.slots import Owner, Slots, no_such_parameter
from optfactory.core.hyperparameters import Settings
from optfactory.core.slots import MICRO_BATCHES, slot_names, working_dtype
from optfactory.core.two_reals import COMPLEX_DTYPES
from optfactory.engines.in_place.compact_state import as_floats, expanded
from optfactory.engines.in_place.two_reals import RealView, check_settings, is_complex
from optfactory.errors import StateError
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array


class Located(NamedTuple):
    """A parameter and its state. A lazy one's `info` has no shape."""

    info: ParameterInfo
    param: Array
    state: dict[str, Array]
    settings: Settings


class EagerSlots(Slots):
    def __init__(self, run: EagerRun) -> None:
        run.catch_up()
        self._run, self._library = run, run.library
        self.accumulates, self.progress = run.recipe.accumulate > 1, run.progress

    @abstractmethod
    def locate(self, param: Any) -> Located: ...

    def find(self, param: Any) -> Owner:
        info, param, held, self._settings = self.locate(param)
        if info.shape is None:
            raise StateError(f"The lazy parameter {info.name!r} has no shape yet, and so no slots.")
        if has_parts := is_complex(self._library, param):
            check_settings(self._settings, info.name)
        self._view = RealView(self._library).show(param, held, slot_names(self._settings.rule))
        self._param = self._view.param
        self._name, dtype, bound = info.name, self._library.dtype(self._param), self._settings.bound
        self._work, self._coded = working_dtype(dtype), bound.coded(dtype)
        self._scalars = {key for key, spec in bound.slots(dtype).items() if spec.scalar}
        self._info = info
        self._state = self._fitted(self._view.state)
        shapes = {key: tuple(getattr(x, "shape", ())) for key, x in self._state.items()}
        return Owner(info.name, bound, dtype, shapes, has_parts)

    def _fitted(self, state: Mapping[str, Array]) -> dict[str, Array]:
        fitted = dict(state)
        self._run.allocate(self._settings, self._name, self._param, fitted, self._info)
        return fitted

    def read(self, key: str) -> Any:
        if key in self._scalars or key == MICRO_BATCHES:
            return float(self._state[key])
        return self._copy(as_floats(self._library, self._name, self._param, self._state, key))

    def read_weights(self) -> Array:
        return self._copy(self._param)

    def _copy(self, array: Array) -> Array:
        copy = self._library.full(array, tuple(array.shape), self._work, 0.0)
        self._library.assign([copy], self._library.pack_one([array]))
        return copy

    def write(self, values: Mapping[str, Any]) -> None:
        library, state, new = self._library, self._state, {}
        for key, value in values.items():
            if getattr(value, "shape", ()) == ():
                value = float(value)
            elif isinstance(value, np.ndarray):
                value = library.from_numpy(value.astype(self._work), self._param)
            new[key] = value if isinstance(value, float) else library.pack_one([value])
        if coded := new.keys() & self._coded.keys():  # One code may depend on another's values.
            floats = expanded(library, self._name, self._param, state)
            for key in coded:
                floats[key] = self._copy(floats[key])
                library.assign([floats[key]], new[key])
            codes = self._fitted(floats)
            new |= {k: library.pack_one([x]) for k, x in codes.items() if x is not state[k]}
        for key, value in new.items():  # In place, since kernels and CUDA graphs hold addresses.
            library.assign([state[key]], value)
        self._view.state.update(state)
        self._view.store()

    def as_complex(self, array: Array) -> Array:
        return self._library.as_complex(array)

    def as_real(self, value: Any) -> Array:
        library, pairs = self._library, self._copy(self._param)
        if getattr(value, "shape", ()) == ():
            value = complex(value)
        elif isinstance(value, np.ndarray):
            value = library.from_numpy(value.astype(COMPLEX_DTYPES[self._work]), self._param)
        library.assign([library.as_complex(pairs)], value)
        return pairs

    def read_shared(self, key: str) -> float:
        return float(self.progress[key])

    def write_shared(self, values: Mapping[str, Any]) -> None:
        run = self._run
        run.progress.update({key: float(value) for key, value in values.items()})
        if run.executor.progress:
            run.executor.progress.push(run.progress, True)


class GroupedSlots(EagerSlots):
    """A subclass says what is at each position of the run's `all_infos`."""

    _run: GroupedRun

    @abstractmethod
    def at(self, position: int) -> tuple[Any, Array, dict[str, Array]]:
        """The framework's parameter, its array and its state."""

    def locate(self, param: Any) -> Located:
        run, key = self._run, param if isinstance(param, str) else id(param)
        place = run.places.get(key)
        if place is None or not (isinstance(param, str) or self.at(place[1])[0] is param):
            run.places = {
                key: (index, position)
                for index, own in enumerate(run.groups.values())
                for position, info in zip(own, map(run.all_infos.__getitem__, own), strict=True)
                for key in (info.name, *info.other_names, id(self.at(position)[0]))
            }
        if (place := run.places.get(key)) is None:
            raise no_such_parameter(param, run.layouts)
        return Located(run.all_infos[place[1]], *self.at(place[1])[1:], run.settings()[place[0]])
