"""Check a `state_dict`, ours or torch.optim's, and fit it before anything changes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from optfactory.backends.pytorch.groups import OURS, GroupReader
from optfactory.backends.pytorch.run import TorchRun
from optfactory.engines.formula import is_range
from optfactory.engines.work import Settings
from optfactory.errors import StateError
from optfactory.recipe.pipeline import initial_progress
from optfactory.rules.declaration import EXECUTION_HINTS, RESERVED_SLOTS


class Staged(NamedTuple):
    """What loading will install."""

    param_groups: list[dict[str, Any]]
    state: dict[torch.Tensor, dict[str, Any]]
    progress: dict[str, Any]


def stage(run: TorchRun, saved: Mapping[str, Any]) -> Staged:
    """Return the groups, state and counters that `saved` stands for, as copies."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise StateError("An optimizer's state_dict has the keys 'state' and 'param_groups'.")
    sizes = [
        [len(group["params"]) for group in of] for of in (saved["param_groups"], run.param_groups)
    ]
    if sizes[0] != sizes[1]:
        raise StateError(
            f"The saved groups hold {sizes[0]} parameters, and this optimizer's hold {sizes[1]}."
        )
    groups, states = [], {}
    for old, new in zip(run.param_groups, saved["param_groups"], strict=True):
        saved_name = new.get(OURS, old[OURS])["optimizer"]
        if saved_name != old[OURS]["optimizer"]:
            raise StateError(f"The state is {saved_name}'s, not {old[OURS]['optimizer']}'s.")
        kept = {key: value for key, value in new.items() if key not in EXECUTION_HINTS}
        groups.append(
            old
            | kept
            | {key: old[key] for key in (OURS, "param_names")}
            | {"params": new["params"]}
        )
        settings = GroupReader(run.recipe, groups[-1]).read(groups[-1])
        keys = _keys_by_position(old["param_names"], new)
        for name, param, key in zip(old["param_names"], old["params"], keys, strict=True):
            held = saved["state"].get(key) or {}
            if held or run.state.get(param):
                states[param] = _state(run, settings, name, param, held)
    return Staged(groups, states, _progress(run, saved))


def _keys_by_position(names: list[str], saved_group: Mapping[str, Any]) -> list[Any]:
    """The saved keys in our order: by name where both sides have the same names."""
    by_name = dict(zip(saved_group.get("param_names", ()), saved_group["params"], strict=False))
    same = by_name.keys() == set(names)
    return [by_name[name] for name in names] if same else list(saved_group["params"])


def _state(
    run: TorchRun, settings: Settings, name: str, param: torch.Tensor, held: Mapping[str, Any]
) -> dict[str, Any]:
    held = {key: value for key, value in held.items() if value is not None}
    for key in held.keys() - settings.rule.state.keys() - set(RESERVED_SLOTS):
        if not is_range(key):
            raise StateError(f"The saved state of {name!r} has {key!r}: it is another optimizer's.")
    state = {k: v.detach().clone() if torch.is_tensor(v) else v for k, v in held.items()}
    # torch.optim.SGD counts no steps. All that matters to it is whether it has taken one.
    state.setdefault("step", int(bool(held)))
    run.allocate(settings, name, param, state)
    for key in state.keys() - held.keys() - set(RESERVED_SLOTS) if held else ():
        if not is_range(key) and settings.rule.state[key].when is None:
            raise StateError(f"The saved state of {name!r} lacks {key!r}.")
    return state


def _progress(run: TorchRun, saved: Mapping[str, Any]) -> dict[str, Any]:
    fresh = initial_progress(run.recipe)
    if ours := saved["param_groups"][0].get(OURS):
        progress = {key: ours["progress"].get(key, value) for key, value in fresh.items()}
        if progress["micro_batches"] >= run.recipe.accumulate:
            raise StateError("The state was saved inside a longer accumulation window than ours.")
        return progress
    steps = [int(state["step"]) for state in saved["state"].values() if "step" in state]
    if run.recipe.schedules and saved["state"] and not steps:
        raise StateError(
            "This state counts no steps, so the recipe's schedule cannot tell where to go on. "
            "Build without the schedule, and keep the run's own scheduler."
        )
    return fresh | {"updates": max(steps, default=0)}
