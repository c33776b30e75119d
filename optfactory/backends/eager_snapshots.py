"""The eager engines' state, to and from a `Snapshot`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from optfactory.backends.declaration import Snapshot
from optfactory.backends.deferred import deferred, rearranged
from optfactory.backends.extras import packed, unpacked
from optfactory.core.slots import is_range, slot_names
from optfactory.engines.functional.functions import NUMPY
from optfactory.engines.in_place.compact_state import expanded_dtype, expanded_slot
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import GroupTensors
from optfactory.engines.in_place.two_reals import as_real, is_complex
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array


def add_states(snapshot: Snapshot, library: Library, groups: Sequence[GroupTensors]) -> None:
    """Fill in each parameter's slots and hyperparameters, and what others keep beside them."""
    for group in groups:
        rule, bound = group.settings.rule, group.settings.bound
        names = slot_names(rule)
        numbers = {name: group.settings.options[name] for name in rule.numbers}
        for name, param, held in zip(group.names, group.params, group.states, strict=True):
            library.check_state(name, held)
            own = {key: value for key, value in held.items() if key in names}
            if others := {key: value for key, value in held.items() if key not in own}:
                snapshot.extras[name] = packed(library, others)
            if is_complex(library, param):
                param = library.as_real(param)
                own = {key: as_real(library, x) for key, x in own.items()}
            if bound.state_dtype == "float32" and _is_plain(library, param):  # Views cost nothing.
                arrays = {key: library.to_numpy(array) for key, array in own.items()}
            else:
                arrays = {k: _on_host(library, name, param, own, k) for k in own if not is_range(k)}
            snapshot.slots[name] = _turned(arrays, group, name, ParameterInfo.to_canonical)
            snapshot.options[name], snapshot.switches[name] = numbers, dict(bound.switches)
    as_stored = {name for group in groups if not _turns(group) for name in group.names}
    snapshot.infos = [
        replace(info, axes=None) if info.axes and info.name in as_stored else info
        for info in snapshot.infos
    ]


def _is_plain(library: Library, param: Array) -> bool:
    """Whether the parameter is whole and on the host. A lazy one may be None."""
    return param is not None and library.device(param) == "cpu" and library.can_slice(param)


def _on_host(library: Library, name: str, param: Array, own: dict[str, Array], key: str) -> Any:
    def make() -> Any:
        return library.to_numpy(expanded_slot(library, name, param, own, key))

    shape = tuple(getattr(own[key], "shape", ()))
    return deferred(shape, expanded_dtype(library, param, own, key), make) if shape else make()


def saved_slots(
    snapshot: Snapshot, library: Library, group: GroupTensors, name: str, param: Array
) -> dict[str, Array]:
    """One parameter's slots, as the library's arrays in the parameter's layout."""
    saved = _turned(snapshot.slots.get(name, {}), group, name, ParameterInfo.to_stored)
    return {key: library.from_numpy(np.asarray(values), param) for key, values in saved.items()}


def saved_extras(snapshot: Snapshot, library: Library, name: str, like: Array) -> dict[Any, Any]:
    """What others kept in one parameter's state."""
    return unpacked(library, snapshot.extras.get(name), like) or {}


def _turns(group: GroupTensors) -> bool:
    """Whether state is saved in PyTorch's layout."""
    return not group.settings.rule.keeps_layout


def _turned(
    arrays: dict[str, Any], group: GroupTensors, name: str, turn: Callable[..., Any]
) -> dict[str, Any]:
    """A transposed parameter's slots, on their way to or from PyTorch's layout."""
    info = group.layouts.get(name)
    if info is None or not info.axes or not _turns(group):
        return arrays
    # A slot with a shape of its own is in PyTorch's layout already.
    own = {key for key, slot in group.settings.rule.state.items() if slot.shape}
    turn = partial(turn, info, NUMPY)
    return {k: rearranged(x, turn) if x.ndim and k not in own else x for k, x in arrays.items()}
