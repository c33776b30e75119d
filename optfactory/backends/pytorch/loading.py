"""Check a `state_dict`, of optfactory or torch.optim, and fit it before anything changes."""

import copy
import math
import warnings
from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch

from optfactory.backends.evaluation import FINGERPRINT, SAVED_KEYS, TRAINING, Kept
from optfactory.backends.pytorch.compensation import as_saved
from optfactory.backends.pytorch.groups import (
    METADATA,
    NAMED,
    ONLY_WHEN_ADDED,
    GroupReader,
    params_of,
    scheduled_value,
    write,
)
from optfactory.backends.pytorch.guard import check_codes
from optfactory.backends.pytorch.pairing import Match, pair
from optfactory.backends.pytorch.run import TorchRun
from optfactory.backends.pytorch.saving import loop_settings, read_notes
from optfactory.backends.pytorch.scales import next_floor
from optfactory.backends.pytorch.shard_blocks import from_saved
from optfactory.backends.pytorch.sharding import is_distributed, is_dtensor
from optfactory.backends.pytorch.takeover import (
    check_formula,
    keep_differences,
    of_parameters,
    saved_progress,
    torch_may_have_trained,
)
from optfactory.backends.saved_windows import sums_hold_nan
from optfactory.core.contract import outline
from optfactory.core.hyperparameters import Settings
from optfactory.core.slots import COMPENSATION, COUNTS, STEP, is_range, needed_names, slot_names
from optfactory.errors import OptFactoryWarning, StateError, shown
from optfactory.recipe.differences import differences, summary
from optfactory.rules.declaration import EXECUTION_HINTS, RESERVED_SLOTS, Rule

_NOT_KEPT_BY_TORCH = set(RESERVED_SLOTS) - {STEP}
"""The slots that torch.optim carries along, and does not keep up."""
_TORCH_SLOTS = set(
    "acc_delta col_var exp_avg exp_avg_sq exp_inf grad_avg max_exp_avg_sq momentum_buffer "
    "mu_product row_var square_avg".split()
)
"""One of these that a rule lacks shows another optimizer. Any other key is a user's."""


class Staged(NamedTuple):
    """What loading will install."""

    param_groups: list[dict[str, Any]]
    state: dict[Any, Any]
    progress: dict[str, Any]
    overflowed: bool
    floor: float
    kept: dict[str, Kept]
    rate_yielded: bool
    sources: list[int]
    """For each group, the position of the saved group that it takes after."""
    saved_groups: int


@torch.inference_mode(False)
@torch.no_grad()
def stage(run: TorchRun, saved: Mapping[str, Any]) -> Staged:
    """Return the groups, state and counters that `saved` stands for, as copies."""
    _check_outline(saved)
    run.follow_names()
    notes, groups = read_notes(saved), saved["param_groups"]
    # A distributed checkpoint has already been fitted to the groups as they are.
    fitted = any(isinstance(key, str) for key in params_of(groups))
    with run.reading(run.former if fitted else notes.get("former", False)):
        return _staged(run, saved, notes)


def _staged(run: TorchRun, saved: Mapping[str, Any], notes: Mapping[str, Any]) -> Staged:
    matches, readers = pair(run, saved), run.readers()
    for reader, (group, _) in zip(readers, matches, strict=True):
        if group is not None:
            check_formula(reader.rule, reader.metadata, group)
    groups = list(map(partial(_group, run), readers, run.param_groups, matches))
    settings = list(map(GroupReader.read, readers, groups))
    for name in run.recipe.schedules:
        keep_differences(run, name, groups, matches)
    for own, names, match in zip(settings, run.names, matches, strict=True):
        for name, key in zip(names, match.keys, strict=True):
            for count in COUNTS:
                if (value := saved["state"].get(key, {}).get(count)) is not None:
                    _check_slot(own.rule, name, count, value)
    live = _has_moved_on(run, saved)
    taken_over = not live and torch_may_have_trained(saved, notes)
    wrapped = set(notes.get("wrapped", ()))
    kept: dict[str, Kept] = {}
    stale = _NOT_KEPT_BY_TORCH | wrapped if taken_over else ()
    keys = set(params_of(saved["param_groups"]))
    modes: dict[Any, str | None] = {}
    for group in saved["param_groups"]:
        noted = read_notes({"param_groups": [group]})
        check_codes(saved, group, noted.get("codes", {}))
        modes |= dict.fromkeys(group["params"], noted.get("compensation"))
    states = {key: copy.deepcopy(x) for key, x in saved["state"].items() if key not in keys}
    for own, group, names, match in zip(
        settings, run.param_groups, run.names, matches, strict=True
    ):
        known, foreign = slot_names(own.rule), METADATA not in (match.group or ())
        ours, ranges = {*known, *wrapped, *SAVED_KEYS}, set(filter(is_range, known))
        for name, param, key in zip(names, group["params"], match.keys, strict=True):
            run.library.check_state(name, held := saved["state"].get(key, {}))
            users = {k: held[k] for k in held if k not in ours}
            others = users and _others(name, param, users, foreign)
            if notes.get("evaluating") and torch.is_tensor(held.get(TRAINING)):
                kept |= _training_weights(run, name, param, held)
            slots = {
                k: x for k, x in held.items() if k in known and k not in stale and x is not None
            }
            if COMPENSATION in slots:
                slots[COMPENSATION] = as_saved(slots[COMPENSATION], modes[key])
            if not ranges.isdisjoint(slots):
                like = param if is_dtensor(param) and outline(own.bound).local else None
                slots = from_saved(run.library, name, slots, notes.get("shards", ()), like)
            if slots or run.state.get(param):
                states[param] = _state(run, own, name, param, slots) | others
            elif others:
                states[param] = others
    if notes.get("evaluating") and not any(TRAINING in state for state in of_parameters(saved)):
        raise StateError(
            "The state was saved inside eval_weights, and has lost its training weights. Give a "
            "distributed checkpoint the state from get_state_dict, to save and to load."
        )
    progress = dict(run.progress) if live else saved_progress(run, saved, taken_over)
    overflowed = run.window_overflowed if live else notes.get("overflowed")
    if overflowed is None:
        overflowed = sums_hold_nan(states.get(key) or {} for key in run.state)
    _warn_of_differences(run, notes, live)
    # Another's rates are taken as they are, even if they are level.
    floor = notes.get("floor", next_floor(groups, [own.options["lr"] for own in settings]))
    places = {id(group): index for index, group in enumerate(saved["param_groups"])}
    sources = [places.get(id(match.group), 0) for match in matches]
    yielded = notes.get("rate_yielded", False)
    return Staged(groups, states, progress, overflowed, floor, kept, yielded, sources, len(places))


def _training_weights(
    run: TorchRun, name: str, param: torch.Tensor, held: Mapping[str, Any]
) -> dict[str, Kept]:
    weights, mark = held[TRAINING], int(held.get(FINGERPRINT, -1))
    if not torch.nn.parameter.is_lazy(param):
        if weights.shape != param.shape:
            raise StateError(f"The saved training weights of {name!r} have another shape.")
        weights = run.library.conform(weights, param, run.library.dtype(param), False)
    return {name: Kept(weights.clone(), mark)} if mark >= 0 else {}


def _group(run: TorchRun, reader: GroupReader, old: dict[str, Any], match: Match) -> dict[str, Any]:
    """As in torch.optim, the saved keys replace the group's. Options that it lacks stay."""
    saved = old if match.group is None else match.group
    left_out = (*EXECUTION_HINTS, *ONLY_WHEN_ADDED, "param_names")
    theirs = saved.get(METADATA, reader.metadata)
    metadata = reader.metadata | {"lr_factor": theirs["lr_factor"]}
    group = type(old)(
        {key: old[key] for key in (*reader.keys, "param_names") if key in old}
        | {key: value for key, value in saved.items() if key not in left_out}
        | ({"name": old["name"]} if NAMED in metadata and "name" in old else {})
        | {"params": range(len(match.keys)), METADATA: metadata}
    )
    # What a schedule of the saved run had reached is no setting of this one.
    for name in {*theirs["scheduled"]} & {*reader.rule.numbers} - run.recipe.schedules.keys():
        base = scheduled_value(metadata, name, run.recipe.optimizer.options)
        write(reader.rule, group, name, base)
    return group


def _has_moved_on(run: TorchRun, saved: Mapping[str, Any]) -> bool:
    """Whether this `state_dict` shares the optimizer's own state, which has changed since."""
    progress = saved["param_groups"][0].get(METADATA, {}).get("progress")
    own = set(map(id, run.state.values()))
    return progress != run.progress and not own.isdisjoint(map(id, of_parameters(saved)))


def _warn_of_differences(run: TorchRun, notes: Mapping[str, Any], live: bool) -> None:
    if live:
        message = (
            "As with torch.optim, this state_dict shares its tensors with the optimizer, and steps "
            "have changed them since. To come back to a state, keep copy.deepcopy of it."
        )
        warnings.warn(message, OptFactoryWarning, stacklevel=8)
    found = differences(notes["recipe"], loop_settings(run.recipe)) if "recipe" in notes else []
    found = [x for x in found if not x.place.startswith(".optimizer") or None not in x[1:]]
    if found:
        message = f"The state was saved under another recipe: {summary(found)}."
        warnings.warn(f"{message} This optimizer's applies.", OptFactoryWarning, stacklevel=8)


def _others(
    name: str, param: torch.Tensor, others: Mapping[Any, Any], foreign: bool
) -> dict[Any, Any]:
    """Copies of what users and wrappers keep in a parameter's state."""
    if foreign and (alien := others.keys() & _TORCH_SLOTS):
        raise StateError(
            f"The saved state of {name!r} has {min(alien)!r}: it is another optimizer's."
        )
    return {
        key: x.detach().to(param.device, copy=True) if torch.is_tensor(x) else copy.deepcopy(x)
        for key, x in others.items()
    }


def _check_outline(saved: Any) -> None:
    if not (
        isinstance(saved, Mapping)
        and isinstance(saved.get("state"), Mapping)
        and isinstance(saved.get("param_groups"), list | tuple)
        and all(isinstance(group, Mapping) and "params" in group for group in saved["param_groups"])
        and saved["param_groups"]
        and all(isinstance(state, Mapping) for state in of_parameters(saved))
    ):
        raise StateError("This is no optimizer's state_dict, with 'state' and 'param_groups'.")


def _state(
    run: TorchRun, settings: Settings, name: str, param: torch.Tensor, held: Mapping[str, Any]
) -> dict[str, Any]:
    own = run.state.get(param, {})
    if STEP in own and not is_distributed() and _kinds(held) == _kinds(own):
        return {key: value.clone() for key, value in held.items()}  # There is nothing to convert.
    for key, value in held.items():
        _check_slot(settings.rule, name, key, value)
    state = {key: value.clone() if torch.is_tensor(value) else value for key, value in held.items()}
    # torch.optim.SGD counts no steps. All that matters to it is whether it has taken one.
    state.setdefault(STEP, int(bool(held.keys() - _NOT_KEPT_BY_TORCH)))
    if torch.nn.parameter.is_lazy(param):  # It is fitted when the parameter first has a gradient.
        return state
    run.allocate(settings, name, param, state, run.described.get(name))
    lacking = (state.keys() & needed_names(settings.rule)) - held.keys()
    if lacking and float(state[STEP]):
        raise StateError(f"The saved state of {name!r} lacks {min(lacking)!r}.")
    return state


def _kinds(state: Mapping[str, Any]) -> dict[str, object]:
    """Equal for two states only if both hold plain tensors, of the same kinds."""
    return {
        key: (x.shape, x.dtype, x.device, x.layout) if type(x) is torch.Tensor else object()
        for key, x in state.items()
    }


def _check_slot(rule: Rule, name: str, key: str, value: Any) -> None:
    if key in COUNTS or (key in rule.state and rule.state[key].scalar):
        fault = _number_fault(key, value)
    else:
        fault = None if torch.is_tensor(value) else "no tensor"
    if fault:
        raise StateError(f"The saved {key!r} of {name!r} is {fault}: {shown(value)}.")


def _number_fault(key: str, value: Any) -> str | None:
    if not (value.numel() == 1 if torch.is_tensor(value) else isinstance(value, Real)):
        return "not one number"
    return "no count" if key in COUNTS and not 0 <= float(value) < math.inf else None
