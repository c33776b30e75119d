"""The eager engines' state, to and from a `Snapshot`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from optfactory.backends.declaration import Snapshot
from optfactory.backends.extras import is_slot, packed, unpacked
from optfactory.engines.functional.operands import NUMPY
from optfactory.engines.in_place.compact_state import expanded
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import GroupTensors
from optfactory.errors import StateError
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array


def add_states(snapshot: Snapshot, library: Library, works: Sequence[GroupTensors]) -> None:
    """Fill in each parameter's slots and hyperparameters, and what others keep beside them."""
    for work in works:
        rule, bound = work.settings.rule, work.settings.bound
        numbers = {name: work.settings.options[name] for name in rule.numbers}
        for name, param, held in zip(work.names, work.params, work.states, strict=True):
            library.check_state(name, held)
            own = {key: value for key, value in held.items() if is_slot(rule, key)}
            if others := {key: value for key, value in held.items() if key not in own}:
                snapshot.extras[name] = packed(library, others)
            if bound.state_dtype != "float32":
                own = expanded(library, name, param, own)
            arrays = {key: library.to_numpy(array) for key, array in own.items()}
            snapshot.slots[name] = _turned(arrays, work, name, ParameterInfo.to_canonical)
            snapshot.options[name], snapshot.switches[name] = numbers, dict(bound.switches)
    as_stored = {name for work in works if not _turns(work) for name in work.names}
    snapshot.infos = [
        replace(info, axes=None) if info.axes and info.name in as_stored else info
        for info in snapshot.infos
    ]


def saved_slots(
    snapshot: Snapshot, library: Library, work: GroupTensors, name: str, param: Array
) -> dict[str, Array]:
    """One parameter's slots, as the library's arrays in the parameter's layout."""
    saved = _turned(snapshot.slots.get(name, {}), work, name, ParameterInfo.to_stored)
    return {key: library.from_numpy(values, param) for key, values in saved.items()}


def saved_extras(snapshot: Snapshot, library: Library, name: str, like: Array) -> dict[Any, Any]:
    """What others kept in one parameter's state."""
    return unpacked(library, snapshot.extras.get(name), like) or {}


def cannot_hold(name: str, values: Mapping[str, float]) -> StateError:
    """The error for saved hyperparameters that would not be those of the resumed run."""
    return StateError(
        f"{name!r} was saved with {dict(values)}, which its group here cannot hold. Build the "
        "optimizer on the same groups or, to go on with this one's values, pass new_recipe=True."
    )


def _turns(work: GroupTensors) -> bool:
    """Whether state is saved in PyTorch's layout. Slots of other shapes cannot be transposed."""
    return not any(slot.shape for slot in work.settings.rule.state.values())


def _turned(
    arrays: dict[str, Any], work: GroupTensors, name: str, turn: Callable[..., Any]
) -> dict[str, Any]:
    """A transposed parameter's slots, on their way to or from PyTorch's layout."""
    info = work.layouts.get(name)
    if info is None or not info.axes or not _turns(work):
        return arrays
    return {key: turn(info, NUMPY, x) if x.ndim else x for key, x in arrays.items()}
