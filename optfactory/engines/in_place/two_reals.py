"""Show the engines real views of complex parameters and of their state."""

from collections.abc import Collection, Sequence
from typing import Any

from optfactory.core.hyperparameters import Settings
from optfactory.core.slots import slot_names, working_dtype
from optfactory.core.two_reals import COMPLEX_DTYPES, TwoReals, check_complex, real_dtype
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import GroupTensors
from optfactory.errors import UnsupportedError
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array

_AS_STORED = ParameterInfo("", None)


def is_complex(library: Library, array: Any) -> bool:
    """A lazy parameter is not, until it has values."""
    has_values = hasattr(array, "dtype") and not hasattr(array, "materialize")
    return has_values and library.dtype(array).startswith("complex")


def check_settings(settings: Settings, name: str) -> None:
    """Refuse what cannot update this complex parameter."""
    check_complex(settings.spec.name, settings.rule, name)
    if settings.bound.lazy_rows:
        raise UnsupportedError(
            f"lazy_rows does not support complex parameters, such as {name!r}. Set it only in a "
            "group of real ones."
        )


def as_real(library: Library, array: Array) -> Array:
    return library.as_real(array) if is_complex(library, array) else array


def as_complex(library: Library, array: Array, param: Array) -> Array:
    """The reverse, for values of the parameter's real form. Codes have no complex dtype."""
    fits = is_complex(library, param) and tuple(array.shape) == (*param.shape, 2)
    return library.as_complex(array) if fits and library.dtype(array) in COMPLEX_DTYPES else array


class RealView:
    """One parameter and its slots. Plans go by identity, so a view is kept while it holds."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._views: dict[str, tuple[object, Array]] = {}
        self._layout = TwoReals.of(_AS_STORED)
        self.state: dict[str, Array] = {}

    def show(self, param: Array, state: dict[str, Array], slots: Collection[str]) -> "RealView":
        """Bring `param` and `state` up to date."""
        self._param, self._state, self.param = param, state, self._view("", param)
        self._shown = {key: self._view(key, x) for key, x in state.items() if key in slots}
        self.state.clear()
        self.state.update(self._shown)
        return self

    def layout(self, info: ParameterInfo) -> ParameterInfo:
        if self._layout.original is not info:
            self._layout = TwoReals.of(info)
        return self._layout

    def _view(self, key: str, array: Array) -> Array:
        if not is_complex(self._library, array):
            return array
        place = self._library.placement(array)
        if key not in self._views or self._views[key][0] != place:
            self._views[key] = place, self._library.as_real(array)
        return self._views[key][1]

    def store(self) -> None:
        """Hand the owner what is new in `state`, or was loaded as two reals while it was lazy."""
        for key in self._shown.keys() - self.state.keys():
            del self._state[key]
        for key, array in self.state.items():
            if array is not self._shown.get(key) or array is self._state[key]:
                self._state[key] = as_complex(self._library, array, self._param)
        self._shown = dict(self.state)


class RealViews:
    """The same for whole groups. With `wide_grads`, gradients are in the working dtype."""

    def __init__(self, library: Library, wide_grads: bool = False) -> None:
        self._library, self._wide_grads = library, wide_grads
        self._views: dict[str, RealView] = {}
        self._layouts: dict[int, dict[str, ParameterInfo]] = {}
        """By group. A plan goes by their identity too."""

    def show(self, groups: Sequence[GroupTensors]) -> list[GroupTensors]:
        names = {name for group in groups for name in group.names}
        self._views = {name: view for name, view in self._views.items() if name in names}
        return [self._group(index, group) for index, group in enumerate(groups)]

    def _group(self, index: int, group: GroupTensors) -> GroupTensors:
        library, settings = self._library, group.settings
        rows = [row for row, param in enumerate(group.params) if is_complex(library, param)]
        if not rows:
            return group
        params, grads, states = list(group.params), list(group.grads), list(group.states)
        slots, layouts = slot_names(settings.rule), self._layouts.setdefault(index, {})
        layouts.clear()
        layouts.update({name: group.layouts[name] for name in group.names if name in group.layouts})
        for row in rows:
            name, param = group.names[row], params[row]
            if grads[row] is not None:
                check_settings(settings, name)
                grads[row] = self._gradient(name, grads[row], param)
            elif any(map(library.is_freed, (param, *states[row].values()))):
                continue  # The plan lets it wait.
            if name not in self._views:
                self._views[name] = RealView(library)
            view = self._views[name].show(param, states[row], slots)
            params[row], states[row] = view.param, view.state
            layouts[name] = view.layout(group.layouts.get(name, _AS_STORED))
        return group._replace(params=params, grads=grads, states=states, layouts=layouts)

    def _gradient(self, name: str, grad: Array, param: Array) -> Array:
        library, dtype = self._library, self._library.dtype(param)
        if self._wide_grads:
            dtype = COMPLEX_DTYPES[working_dtype(real_dtype(dtype))]
        return library.as_real(library.resolved(library.gradient(name, grad, param, dtype, False)))

    def store(self) -> None:
        for view in self._views.values():
            view.store()
