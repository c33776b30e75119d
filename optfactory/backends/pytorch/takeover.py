"""Go on from a `state_dict` that torch.optim, or another recipe, may have written."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from optfactory import lookup
from optfactory.backends.pytorch.groups import METADATA, PLAIN, native_key, params_of, read
from optfactory.backends.pytorch.pairing import Match, SavedGroup
from optfactory.backends.pytorch.run import TorchRun
from optfactory.backends.pytorch.saving import muon_sample
from optfactory.backends.saved_windows import check_window
from optfactory.core.progress import initial_progress
from optfactory.core.slots import COMPENSATION, MICRO_BATCHES, STEP
from optfactory.errors import OptFactoryWarning, StateError
from optfactory.rules.declaration import Rule

_SIXTEEN_BIT = (torch.float16, torch.bfloat16)
_UNCOUNTED = ("sgd", "muon")
"""The optimizers for which torch.optim counts no steps."""


def check_formula(rule: Rule, metadata: Mapping[str, Any], saved: SavedGroup) -> None:
    """Raise if a group was saved by another optimizer, whose state means something else."""
    name, convention = metadata["optimizer"], metadata["convention"] or "torch"
    if METADATA in saved:
        theirs = saved[METADATA]["optimizer"], saved[METADATA]["convention"] or "torch"
        # torch.optim's Adam and AdamW load each other's state.
        alike = PLAIN in metadata and {theirs[0], name} == {"adam", "adamw"}
        if (name if alike else theirs[0], theirs[1]) != (name, convention):
            raise StateError(
                f"The state is {theirs[0]}'s, not {name}'s."
                if theirs[0] != name
                else f"The state follows the {theirs[1]} convention, not the {convention} one."
            )
        return
    declared = lookup.find_rule(name)
    if declared and "torch" in declared.conventions:
        native = declared.under(convention if convention == "torch_sparse" else "torch")
        if absent := {native_key(native, own) for own in native.numbers} - saved.keys():
            raise StateError(f"The saved groups have no {min(absent)!r}, so they are not {name}'s.")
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


def keep_differences(
    run: TorchRun, name: str, groups: Sequence[dict[str, Any]], matches: Sequence[Match]
) -> None:
    """Let saved groups differ in a scheduled option as they did."""
    rows = [
        (reader, group[METADATA], match.group)
        for reader, group, match in zip(run.readers(), groups, matches, strict=True)
        if match.group is not None and name in reader.rule.numbers
    ]
    if any(name in saved.get(METADATA, {}).get("scheduled", ()) for _, _, saved in rows):
        for _, metadata, saved in rows:
            _set_scheduled(metadata, name, name in saved.get(METADATA, metadata)["scheduled"])
        return
    # That run had no such schedule, so its groups' values tell how they differed.
    rows = [row for row in rows if name in row[1]["scheduled"]]
    wanted = run.recipe.optimizer.options[name]
    if name != "lr":
        values = [float(read(reader.rule, saved, name)) for reader, _, saved in rows]
        base = wanted if wanted in values else max(values, default=wanted)
        for (_, metadata, _), value in zip(rows, values, strict=True):
            _set_scheduled(metadata, name, value == base)
        return
    key = "initial_lr" if all("initial_lr" in saved for _, _, saved in rows) else "lr"
    rates = [float(saved[key]) for _, _, saved in rows]
    factors = [reader.metadata["lr_factor"] for reader, _, _ in rows]
    bases = [rate / factor for rate, factor in zip(rates, factors, strict=True) if rate and factor]
    base = next((x for x in bases if math.isclose(x, wanted)), max(bases, default=0.0))
    for (_, metadata, _), rate, factor in zip(rows, rates, factors, strict=True):
        metadata["lr_factor"] = (
            rate / base if base and not math.isclose(rate, factor * base) else factor
        )
    if base and not math.isclose(base, wanted):
        message = (
            f"The state's base rate is {base:g}. The recipe's schedule applies, from {wanted:g}."
        )
        warnings.warn(message, OptFactoryWarning, stacklevel=8)


def _set_scheduled(metadata: dict[str, Any], name: str, follows: bool) -> None:
    others = set(metadata["scheduled"]) - {name}
    metadata["scheduled"] = sorted(others | {name} if follows else others)


def of_parameters(saved: Mapping[str, Any]) -> list[Any]:
    """The saved states, less those under keys of a user's own."""
    keys = params_of(saved["param_groups"])
    return [saved["state"][key] for key in keys if key in saved["state"]]


def _steps(saved: Mapping[str, Any]) -> list[int]:
    return [int(x[STEP]) for x in of_parameters(saved) if x.get(STEP) is not None]


def torch_may_have_trained(saved: Mapping[str, Any], notes: Mapping[str, Any]) -> bool:
    """Whether torch.optim saved this, unless it shows that the state was only passed on."""
    group = saved["param_groups"][0]
    if METADATA not in group:
        return True
    steps, updates = _steps(saved), group[METADATA]["progress"]["updates"]
    counted = group[METADATA]["optimizer"] not in _UNCOUNTED
    before, now = notes.get("muon"), muon_sample(saved)
    if before and now and before != now:
        return True
    # Loading into torch.optim adds that key, and casts float64 counters to the weights' dtype.
    counters = [state.get(MICRO_BATCHES) for state in of_parameters(saved)]
    loaded = "differentiable" in group
    if notes.get("hinted"):  # The groups of `optfactory.optim` have that key from the start.
        leftovers = [state.get(COMPENSATION) for state in of_parameters(saved)]
        loaded = any(getattr(x, "dtype", None) in _SIXTEEN_BIT for x in leftovers)
    if loaded or any(
        torch.is_tensor(counter) and counter.dtype != torch.float64 for counter in counters
    ):
        return not counted or any(step != updates for step in steps)
    return counted and any(step > updates for step in steps)


def saved_progress(run: TorchRun, saved: Mapping[str, Any], taken_over: bool) -> dict[str, Any]:
    metadata = saved["param_groups"][0].get(METADATA, {})
    specs = [reader.spec for reader in run.readers()]
    # A wrapper's slots may start afresh.
    rules = map(run.recipe.rule_of, specs)
    has_shared = any(x.shared and not x.optional for rule in rules for x in rule.state.values())
    if has_shared and not metadata and _steps(saved):
        raise StateError("The state is another package's, and lacks this rule's shared slots.")
    fresh, counted = initial_progress(run.recipe, specs), metadata.get("progress", {})
    progress = {key: counted.get(key, value) for key, value in fresh.items()}
    if not taken_over:
        check_window(progress["micro_batches"], run.recipe.accumulate)
        return progress
    steps = [] if metadata.get("optimizer") in _UNCOUNTED else _steps(saved)
    groups = zip(run.readers(), run.param_groups, strict=True)
    stateless = not any(reader.read(group).bound.present for reader, group in groups)
    if run.recipe.all_schedules and not steps and (of_parameters(saved) or stateless):
        raise StateError(
            "This state counts no steps, so the recipe's schedule cannot tell where to go on. "
            "Build without the schedule, and keep the run's own scheduler."
        )
    return progress | {"updates": max([progress["updates"], *steps]), "micro_batches": 0}
