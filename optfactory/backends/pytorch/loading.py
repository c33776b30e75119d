"""Check a `state_dict`, ours or torch.optim's, and fit it before anything changes."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import torch

from optfactory import lookup
from optfactory.backends.pytorch.groups import OURS, native_key
from optfactory.backends.pytorch.run import TorchRun
from optfactory.backends.pytorch.sharding import is_distributed
from optfactory.engines.formula import is_range
from optfactory.engines.work import Settings
from optfactory.errors import StateError, shown
from optfactory.recipe.pipeline import initial_progress
from optfactory.rules.declaration import EXECUTION_HINTS, RESERVED_SLOTS, Rule

Group: TypeAlias = Mapping[str, Any]

_COUNTS = {"step", "micro_batches"}
_ONLY_OURS = set(RESERVED_SLOTS) - {"step"}
"""The slots that torch.optim carries along, and does not keep up."""
_UNCOUNTED = ("sgd", "muon")
"""The optimizers for which torch.optim counts no steps."""


class Staged(NamedTuple):
    """What loading will install."""

    param_groups: list[dict[str, Any]]
    state: dict[torch.Tensor, dict[str, Any]]
    progress: dict[str, Any]


def bar_from_torch_optim(saved: Mapping[str, Any]) -> None:
    """Make torch.optim raise on loading int8 codes, which it would take for values.

    It loads any keys and dtypes, and distributed checkpoints need ours as they are. But before it
    changes anything, it asks whether each group is `capturable`: two values have no answer.
    """
    for group in saved["param_groups"]:
        states = (saved["state"].get(key, {}) for key in group["params"])
        ranges = (array for state in states for key, array in state.items() if is_range(key))
        if (first := next(ranges, None)) is not None:
            group["capturable"] = first.new_zeros(2)


@torch.inference_mode(False)
@torch.no_grad()
def stage(run: TorchRun, saved: Mapping[str, Any]) -> Staged:
    """Return the groups, state and counters that `saved` stands for, as copies."""
    _check_outline(saved)
    run.follow_names()
    saved_groups = _in_our_order(run.param_groups, saved["param_groups"])
    sizes = [[len(group["params"]) for group in of] for of in (saved_groups, run.param_groups)]
    if sizes[0] != sizes[1]:
        raise StateError(
            f"The saved groups hold {sizes[0]} parameters, and this optimizer's hold {sizes[1]}. "
            "Build it on the same groups."
        )
    groups, states = [], {}
    taken_over = _torch_may_have_trained(saved)
    stale = _ONLY_OURS if taken_over else ()
    for old, new, reader in zip(run.param_groups, saved_groups, run.readers(), strict=True):
        _check_formula(reader.rule, old[OURS], new)
        kept = {key: value for key, value in new.items() if key not in EXECUTION_HINTS}
        groups.append(old | kept | {key: old[key] for key in (OURS, "param_names")})
        settings = reader.read(groups[-1])
        for name, param, key in zip(old["param_names"], old["params"], new["params"], strict=True):
            slots = saved["state"].get(key, {}).items()
            held = {slot: x for slot, x in slots if x is not None and slot not in stale}
            if held or run.state.get(param):
                states[param] = _state(run, settings, name, param, held)
    return Staged(groups, states, _progress(run, saved, taken_over))


def _check_outline(saved: Any) -> None:
    if not (
        isinstance(saved, Mapping)
        and isinstance(saved.get("state"), Mapping)
        and isinstance(saved.get("param_groups"), list | tuple)
        and all(isinstance(group, Mapping) and "params" in group for group in saved["param_groups"])
        and all(isinstance(state, Mapping) for state in saved["state"].values())
    ):
        raise StateError("This is no optimizer's state_dict, with 'state' and 'param_groups'.")


def _in_our_order(ours: Sequence[Group], saved: Sequence[Group]) -> Sequence[Group]:
    """The saved groups and their keys, in our order where both sides have the same names."""
    keys = [key for group in saved for key in group["params"]]
    # Distributed checkpoints use names as keys, and have put them in our order already.
    if any(isinstance(key, str) for key in keys):
        return saved
    names = [name for group in saved for name in group.get("param_names", ())]
    own_names = [name for group in ours for name in group["param_names"]]
    if len(names) != len(keys) or names == own_names or sorted(names) != sorted(own_names):
        return saved
    by_name = dict(zip(names, keys, strict=True))
    by_members = {frozenset(group.get("param_names", ())): group for group in saved}
    ordered = []
    for own in [group["param_names"] for group in ours]:
        if (match := by_members.get(frozenset(own))) is None:
            raise StateError(
                "The saved groups divide the parameters in another way: none holds just "
                f"{shown(own)}. Build the optimizer on the same groups."
            )
        ordered.append({**match, "params": [by_name[name] for name in own]})
    return ordered


def _check_formula(rule: Rule, ours: Mapping[str, Any], saved: Group) -> None:
    """Raise if a group was saved by another optimizer, whose state means something else."""
    name, convention = ours["optimizer"], ours["convention"] or "torch"
    if OURS in saved:
        theirs = saved[OURS]["optimizer"], saved[OURS]["convention"] or "torch"
        if theirs != (name, convention):
            raise StateError(
                f"The state is {theirs[0]}'s, not {name}'s."
                if theirs[0] != name
                else f"The state follows the {theirs[1]} convention, not the {convention} one."
            )
        return
    declared = lookup.find_rule(name)
    if declared and "torch" in declared.conventions:
        native = declared.under("torch")
        for key in sorted({native_key(native, own) for own in native.numbers} - saved.keys()):
            raise StateError(f"The saved groups have no {key!r}, so they are not {name}'s.")
        # RAdam's state has the same slots as Adam's.
        is_adams = "amsgrad" in saved
        is_radams = "decoupled_weight_decay" in saved and not is_adams
        if (is_adams and name == "radam") or (is_radams and name in ("adam", "adamw")):
            raise StateError(f"The saved groups are another optimizer's, not {name}'s.")
    if rule.constants.get("lr_in_momentum") and saved.get("momentum"):
        raise StateError(
            f"The {convention} convention keeps the rate inside the momentum, and torch.optim does "
            "not. Build without the convention."
        )


def _state(
    run: TorchRun, settings: Settings, name: str, param: torch.Tensor, held: Mapping[str, Any]
) -> dict[str, Any]:
    own = run.state.get(param, {})
    if own and not is_distributed() and _kinds(held) == _kinds(own):  # Nothing to convert.
        for key in held.keys() & _COUNTS:
            _check_slot(settings.rule, name, key, held[key])
        return {key: value.clone() for key, value in held.items()}
    for key, value in held.items():
        _check_slot(settings.rule, name, key, value)
    state = {key: value.clone() if torch.is_tensor(value) else value for key, value in held.items()}
    # torch.optim.SGD counts no steps. All that matters to it is whether it has taken one.
    state.setdefault("step", int(bool(held)))
    if torch.nn.parameter.is_lazy(param):  # It is fitted when the parameter first has a gradient.
        return state
    run.allocate(settings, name, param, state)
    for key in state.keys() - held.keys() - set(RESERVED_SLOTS) if held else ():
        if not is_range(key) and settings.rule.state[key].when is None:
            raise StateError(f"The saved state of {name!r} lacks {key!r}.")
    return state


def _kinds(state: Mapping[str, Any]) -> dict[str, object]:
    """Equal for two states only if both hold plain tensors, of the same kinds."""
    return {
        key: (x.shape, x.dtype, x.device, x.layout) if type(x) is torch.Tensor else object()
        for key, x in state.items()
    }


def _check_slot(rule: Rule, name: str, key: str, value: Any) -> None:
    if key in _COUNTS or (key in rule.state and rule.state[key].scalar):
        fault = _number_fault(key, value)
    elif key in rule.state or key in RESERVED_SLOTS or is_range(str(key)):
        fault = None if torch.is_tensor(value) else "no tensor"
    else:
        raise StateError(f"The saved state of {name!r} has {key!r}: it is another optimizer's.")
    if fault:
        raise StateError(f"The saved {key!r} of {name!r} is {fault}: {shown(value)}.")


def _number_fault(key: str, value: Any) -> str | None:
    if not (value.numel() == 1 if torch.is_tensor(value) else isinstance(value, Real)):
        return "not one number"
    return "no count" if key in _COUNTS and not 0 <= float(value) < math.inf else None


def _steps(saved: Mapping[str, Any]) -> list[int]:
    steps = (state.get("step") for state in saved["state"].values())
    return [int(step) for step in steps if not _number_fault("step", step)]


def _torch_may_have_trained(saved: Mapping[str, Any]) -> bool:
    """Whether torch.optim saved this, unless it shows that our own state was only passed on."""
    group = saved["param_groups"][0]
    if OURS not in group:
        return True
    steps, updates = _steps(saved), group[OURS]["progress"]["updates"]
    counted = group[OURS]["optimizer"] not in _UNCOUNTED
    # Loading into torch.optim adds that key, and casts our float64 counters to the weights' dtype.
    counters = [state.get("micro_batches") for state in saved["state"].values()]
    if "differentiable" in group or any(
        torch.is_tensor(counter) and counter.dtype != torch.float64 for counter in counters
    ):
        return not counted or any(step != updates for step in steps)
    return counted and any(step > updates for step in steps)


def _progress(run: TorchRun, saved: Mapping[str, Any], taken_over: bool) -> dict[str, Any]:
    ours = saved["param_groups"][0].get(OURS, {})
    fresh = initial_progress(run.recipe)
    progress = {key: ours.get("progress", fresh).get(key, value) for key, value in fresh.items()}
    if not taken_over:
        if progress["micro_batches"] >= run.recipe.accumulate:
            raise StateError("The state was saved inside a longer accumulation window than ours.")
        return progress
    steps = [] if ours.get("optimizer") in _UNCOUNTED else _steps(saved)
    groups = zip(run.readers(), run.param_groups, strict=True)
    stateless = not any(reader.read(group).formula.present for reader, group in groups)
    if run.recipe.schedules and not steps and (saved["state"] or stateless):
        raise StateError(
            "This state counts no steps, so the recipe's schedule cannot tell where to go on. "
            "Build without the schedule, and keep the run's own scheduler."
        )
    return progress | {"updates": max([progress["updates"], *steps]), "micro_batches": 0}
