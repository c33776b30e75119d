"""Check a file's state against a running optimizer's, and put it under the model's names."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optfactory.backends.declaration import Snapshot
from optfactory.backends.deferred import rearranged
from optfactory.backends.evaluation import SAVED_KEYS
from optfactory.backends.saved_windows import check_window
from optfactory.core.slots import STEP, needed_names, slot_names
from optfactory.engines.functional.functions import NUMPY
from optfactory.errors import OptFactoryWarning, StateError, at, shown
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo, kernel_axes
from optfactory.rules import Rule
from optfactory.rules.declaration import RESERVED_SLOTS
from optfactory.state.matching import SKIP_ADVICE, Pair, listed

_RECURRENT_NAME = re.compile(r"\b(weight|bias)_[ih]h|(lstm|gru|rnn)_?cell", re.I)


def check_gates(saved: Snapshot, running: Snapshot, pairs: Sequence[Pair]) -> None:
    """Refuse another framework's recurrent state, in which only the shapes may agree."""
    moved = [
        (old.name, new.name)
        for old, new in pairs
        if any(x.ndim for x in saved.slots.get(old.name, {}).values()) and new.name in running.slots
        if _is_recurrent(old) or _is_recurrent(new)
    ]
    # No two frameworks name these alike, so equal names are those of a copy of the same layer.
    if any(old != new for old, new in moved):
        names = [old for old, _ in moved]
        raise StateError(
            f"The file's {listed(names)} cannot move: another framework saved it, and each lays "
            f"out a recurrent layer's gates in its own way. {SKIP_ADVICE}"
        )


def _is_recurrent(info: ParameterInfo) -> bool:
    """Where the target shows no layers, the names that frameworks give may still tell."""
    return info.kind == "recurrent" if info.kind else bool(_RECURRENT_NAME.search(info.name))


def fitted(
    saved: Snapshot, running: Snapshot, recipe: Recipe, pairs: Sequence[Pair], rewrapped: bool
) -> Snapshot:
    """Return what `Run.restore` should take over. A parameter in no pair starts afresh.

    A run that is `rewrapped` has other wrappers than the file, whose slots are dropped.
    """
    check_window(saved.progress["micro_batches"], recipe.accumulate)
    progress = {key: saved.progress.get(key, value) for key, value in running.progress.items()}
    result = Snapshot(progress, running.infos, {info.name: {} for info in running.infos}, {})
    result.former, result.overflowed = running.former, saved.overflowed
    result.framework, result.shared_extras = saved.framework, saved.shared_extras
    renamed = {old.name: new.name for old, new in pairs}
    result.extras = {renamed[name]: x for name, x in saved.extras.items() if name in renamed}
    result.groups = [
        ([renamed[x] for x in own if x in renamed], keys) for own, keys in saved.groups
    ]
    rules = [recipe.rule_of(spec) for spec in recipe.optimizers()]
    by_shape = any(rule.fallback for rule in rules) or any(
        entry.selects_by_shape for entry in recipe.groups
    )
    for old, new in pairs:
        old = _in_running_layout(saved, running, old, new)
        if None not in (old.shape, new.shape) and old.shape != new.canonical_shape:
            raise StateError(
                f"{new.name!r} has shape {new.canonical_shape}, and the file's {old.name!r} has "
                f"{old.shape} (both in PyTorch's layout). To leave it out, pass skip=."
            )
        if old.name not in saved.slots or new.name not in result.slots:  # One of them is frozen.
            continue
        # A lazy parameter is not yet in the group that its shape will put it in.
        unsettled = by_shape and (old.shape is None) != (new.shape is None)
        if not unsettled:
            switches = saved.switches.get(old.name, {}), running.switches.get(new.name, {})
            _check_switches(new.name, *switches)
        own = dict(saved.slots[old.name])
        weights = {key: own.pop(key) for key in SAVED_KEYS if key in own}
        result.slots[new.name] = weights | _slots(
            new.name, own, running.slots.get(new.name, {}), rules, rewrapped
        )
        result.options[new.name] = {} if unsettled else saved.options.get(old.name, {})
        _check_options(new.name, result.options[new.name], running.options.get(new.name, {}), rules)
    return result


def _relaid(
    saved: Snapshot, old: ParameterInfo, new: ParameterInfo, earlier: ParameterInfo
) -> ParameterInfo:
    """If the file took the parameter to be laid out as `earlier`, put its slots in `new`'s."""
    if old.shape != earlier.canonical_shape or old.name not in saved.slots:
        return old

    def turn(x: Any) -> Any:
        return new.to_canonical(NUMPY, earlier.to_stored(NUMPY, x))

    saved.slots[old.name] = {
        key: rearranged(x, turn) if x.shape == old.shape else x
        for key, x in saved.slots[old.name].items()
    }
    return replace(old, shape=new.canonical_shape)


def _in_running_layout(
    saved: Snapshot, running: Snapshot, old: ParameterInfo, new: ParameterInfo
) -> ParameterInfo:
    """Release 0.1.0 knew fewer layouts, and a file may hold attention's heads unmerged."""
    before = old
    if new.former and saved.former and saved.framework in (None, running.framework):
        old = _relaid(saved, old, new, new.former)
    elif new.merged and old.shape != new.canonical_shape:
        split = replace(new, merged=None, axes=new.axes and kernel_axes(len(new.shape or ())))
        old = _relaid(saved, old, new, split)
    if old is not before:
        own, needed = _shapes(saved.slots[old.name]), _shapes(running.slots.get(new.name, {}))
        if own and needed and not (own.items() <= needed.items() or needed.items() <= own.items()):
            message = f"{new.name!r} was saved for another layout or rule, so it starts afresh."
            warnings.warn(message, OptFactoryWarning, stacklevel=4)
            saved.slots[old.name], saved.options[old.name], saved.switches[old.name] = {}, {}, {}
    return old


def _shapes(slots: Mapping[str, Any]) -> dict[str, Any]:
    return {key: np.shape(x) for key, x in slots.items() if key not in RESERVED_SLOTS}


def _slots(
    name: str, saved: Mapping[str, Any], running: Mapping[str, Any], rules: list[Rule], drop: bool
) -> dict[str, Any]:
    """A parameter that is lazy or has had no gradient has no slots, on either side."""
    if not (saved and STEP in running):
        return dict(saved)
    # These come and go with an option's value, the weights' dtype, accumulation or a wrapper.
    switched = {key for rule in rules for key, slot in rule.state.items() if slot.when}
    optional = {key for rule in rules for key in slot_names(rule) - needed_names(rule)} - {STEP}
    # Until its first update, a parameter may have only its share of an open window.
    if saved.keys() - optional and (lacking := running.keys() - saved.keys() - optional):
        raise StateError(f"The saved state of {name!r} lacks {min(lacking)!r}.")
    if not drop and (alien := saved.keys() - running.keys() - optional):
        raise StateError(
            f"The saved state of {name!r} has {min(alien)!r}: it is another optimizer's."
        )
    for key in sorted(saved.keys() & running.keys()):
        if saved[key].shape != np.shape(running[key]):
            raise StateError(
                f"The saved {key!r} of {name!r} has shape {saved[key].shape}, "
                f"not {np.shape(running[key])}."
            )
    return {key: array for key, array in saved.items() if key in running or key in switched}


def _check_switches(name: str, saved: Mapping[str, Any], running: Mapping[str, Any]) -> None:
    """The recipes can agree where a group's dict, or a `state_dict` taken over, set one."""
    for key in sorted(saved.keys() & running.keys()):
        if json.dumps(saved[key]) != json.dumps(running[key]):
            raise StateError(
                f"{name!r} was saved with {key}={shown(saved[key])}, and has {shown(running[key])} "
                "here. Set that as it was or, to go on under this recipe, pass new_recipe=True."
            )


def _check_options(
    name: str, saved: Mapping[str, float], running: Mapping[str, float], rules: list[Rule]
) -> None:
    rule = next((rule for rule in rules if set(rule.numbers) == running.keys()), None)
    for key in running.keys() & saved.keys():
        if rule and saved[key] != running[key]:
            with at(name, key):
                rule.options[key].check(saved[key])
