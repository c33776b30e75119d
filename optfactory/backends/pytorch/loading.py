"""Check a `state_dict`, ours or torch.optim's, and fit it before anything changes."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import torch

from optfactory import lookup
from optfactory.backends.pytorch.groups import OURS, GroupReader, native_key
from optfactory.backends.pytorch.run import TorchRun
from optfactory.engines.formula import is_range
from optfactory.engines.work import Settings
from optfactory.errors import StateError, shown
from optfactory.recipe.pipeline import initial_progress
from optfactory.rules.declaration import EXECUTION_HINTS, RESERVED_SLOTS, Rule

Group: TypeAlias = Mapping[str, Any]


class Staged(NamedTuple):
    """What loading will install."""

    param_groups: list[dict[str, Any]]
    state: dict[torch.Tensor, dict[str, Any]]
    progress: dict[str, Any]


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
    for old, new, reader in zip(run.param_groups, saved_groups, run.readers(), strict=True):
        _check_formula(reader.rule, old[OURS], new)
        kept = {key: value for key, value in new.items() if key not in EXECUTION_HINTS}
        groups.append(old | kept | {key: old[key] for key in (OURS, "param_names")})
        settings = GroupReader(run.recipe, groups[-1]).read(groups[-1])
        for name, param, key in zip(old["param_names"], old["params"], new["params"], strict=True):
            held = saved["state"].get(key) or {}
            if held or run.state.get(param):
                states[param] = _state(run, settings, name, param, held)
    return Staged(groups, states, _progress(run, saved))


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
    if rule.constants.get("lr_in_momentum") and saved.get("momentum"):
        raise StateError(
            f"The {convention} convention keeps the rate inside the momentum, and torch.optim does "
            "not. Build without the convention."
        )


def _state(
    run: TorchRun, settings: Settings, name: str, param: torch.Tensor, held: Mapping[str, Any]
) -> dict[str, Any]:
    held = {key: value for key, value in held.items() if value is not None}
    for key, value in held.items():
        if not (key in settings.rule.state or key in RESERVED_SLOTS or is_range(str(key))):
            raise StateError(f"The saved state of {name!r} has {key!r}: it is another optimizer's.")
        if fault := _fault(settings.rule, key, value):
            raise StateError(f"The saved {key!r} of {name!r} is {fault}: {shown(value)}.")
    state = {k: v.detach().clone() if torch.is_tensor(v) else v for k, v in held.items()}
    # torch.optim.SGD counts no steps. All that matters to it is whether it has taken one.
    state.setdefault("step", int(bool(held)))
    if torch.nn.parameter.is_lazy(param):  # It is fitted when the parameter first has a gradient.
        return state
    run.allocate(settings, name, param, state)
    for key in state.keys() - held.keys() - set(RESERVED_SLOTS) if held else ():
        if not is_range(key) and settings.rule.state[key].when is None:
            raise StateError(f"The saved state of {name!r} lacks {key!r}.")
    return state


def _fault(rule: Rule, key: str, value: Any) -> str | None:
    counts = key in ("step", "micro_batches")
    if not (counts or (key in rule.state and rule.state[key].scalar)):
        return None if torch.is_tensor(value) else "no tensor"
    if not (value.numel() == 1 if torch.is_tensor(value) else isinstance(value, Real)):
        return "not one number"
    return "no count" if counts and not 0 <= float(value) < math.inf else None


def _progress(run: TorchRun, saved: Mapping[str, Any]) -> dict[str, Any]:
    fresh = initial_progress(run.recipe)
    steps = [int(state["step"]) for state in saved["state"].values() if "step" in state]
    if ours := saved["param_groups"][0].get(OURS):
        progress = {key: ours["progress"].get(key, value) for key, value in fresh.items()}
        if progress["micro_batches"] >= run.recipe.accumulate:
            raise StateError("The state was saved inside a longer accumulation window than ours.")
        # A torch.optim optimizer that has had the run since keeps our counters without counting.
        return progress | {"updates": max([progress["updates"], *steps])}
    groups = zip(run.readers(), run.param_groups, strict=True)
    stateless = not any(reader.read(group).formula.present for reader, group in groups)
    if run.recipe.schedules and not steps and (saved["state"] or stateless):
        raise StateError(
            "This state counts no steps, so the recipe's schedule cannot tell where to go on. "
            "Build without the schedule, and keep the run's own scheduler."
        )
    return fresh | {"updates": max(steps, default=0)}
