"""Finish the `state_dict` that the base class has begun."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from optfactory.backends.evaluation import FINGERPRINT, SAVED_KEYS, TRAINING
from optfactory.backends.pytorch import compensation, shard_blocks
from optfactory.backends.pytorch.groups import METADATA, params_of
from optfactory.backends.pytorch.guard import codes_in, guard_group
from optfactory.backends.pytorch.membership import is_untouched
from optfactory.backends.pytorch.run import TorchRun
from optfactory.backends.pytorch.sharding import is_distributed, is_dtensor
from optfactory.backends.pytorch.trainers import is_called_by
from optfactory.core.slots import slot_names
from optfactory.recipe.model import Recipe
from optfactory.rules.sgd import UNSTARTED

_SAVED = ("optimizer", "convention", "scheduled", "lr_factor")


def finish(run: TorchRun, saved: dict[Any, Any]) -> None:
    """Add the counters and notes, and leave out what torch.optim would not have."""
    shards: list[Any] = []
    for key in params_of(saved["param_groups"]):
        if state := saved["state"].get(key):
            state = shard_blocks.to_save(state, shards) if is_distributed() else state
            saved["state"][key] = _shared_or_copied(state)
        else:
            saved["state"].pop(key, None)
    _start_at_current_rates(run, saved)
    kept = _add_training_weights(run, saved)
    notes = {
        "former": run.former,
        "overflowed": run.window_overflowed,
        "floor": run.floor,
        "recipe": loop_settings(run.recipe),
        "muon": muon_sample(saved),
        "hinted": "differentiable" in saved["param_groups"][0],
    }
    notes |= {"evaluating": True} if kept else {}
    notes |= {"rate_yielded": True} if run.rate_yielded else {}
    notes |= {"wrapped": sorted(names)} if (names := wrappers_slots(run)) else {}
    compensation.prepare(run, saved)
    for group, reader in zip(saved["param_groups"], run.readers(), strict=True):
        own: dict[str, Any] = {}
        if codes := codes_in(saved, group):
            own["codes"] = codes
            guard_group(group)
        own |= {"shards": shards} if shards and group is saved["param_groups"][0] else {}
        noted = json.dumps(notes | own | {"compensation": reader.compensation})
        metadata = group[METADATA] = {key: group[METADATA][key] for key in _SAVED}
        metadata["progress"] = dict(run.progress)
        # A distributed checkpoint fails on a key that it lacks, so no key can ever be added.
        metadata["scheduled"] = [*metadata["scheduled"], noted]
        if group.get("dampening") and not is_distributed():
            _drop_unstarted_buffers(saved["state"], group["params"])


def wrappers_slots(run: TorchRun) -> set[str]:
    """The names of the slots that the recipe's wrappers add to its rules."""
    return {
        name
        for x in run.readers()
        for name in slot_names(run.recipe.rule_of(x.spec)) - slot_names(x.spec.rule)
    }


def _add_training_weights(run: TorchRun, saved: dict[Any, Any]) -> bool:
    """Add what the model lacks while it holds its weights to evaluate, and say if there is any.

    A distributed checkpoint loads only the keys that the loading optimizer's `state_dict` has, and
    fails on one that the files lack. So for it the keys always exist: 0 stands for no weights, and
    an optimizer that may be loading offers a tensor, which either replaces.
    """
    if not (run.evaluating or run.has_eval_weights):
        return False
    kept, for_shards = run.kept_to_save(), is_called_by("torch.distributed.checkpoint")
    names = [name for own in run.names for name in own]
    params, keys = params_of(run.param_groups), params_of(saved["param_groups"])
    loading = is_called_by("torch.distributed.checkpoint.state_dict_loader")
    offers = loading or run.evaluating or all(map(is_untouched, run.parameter_states()))
    for name, param, key in zip(names, params, keys, strict=True):
        if key not in saved["state"]:
            continue
        state = saved["state"][key]
        added: dict[str, Any] = dict(zip(SAVED_KEYS, kept.get(name, ()), strict=False))
        if for_shards or is_dtensor(param):
            # Reading a flattened checkpoint goes by the keys of the optimizer's own state.
            run.state[param].update(dict.fromkeys(SAVED_KEYS, 0))
            if not added:
                added = {TRAINING: torch.zeros_like(param) if offers else 0, FINGERPRINT: -1}
        if added or TRAINING in state:
            saved["state"][key] = {k: x for k, x in state.items() if k not in SAVED_KEYS} | added
    return bool(kept)


def _start_at_current_rates(run: TorchRun, saved: Mapping[str, Any]) -> None:
    """Unlike the rules, torch.optim's Rprop and ASGD do not take the rate at their first step."""
    for reader, group in zip(run.readers(), saved["param_groups"], strict=True):
        for name in (name for name, slot in reader.rule.state.items() if slot.initial == "lr"):
            for state in filter(None, map(saved["state"].get, group["params"])):
                if name in state and is_untouched(state):  # Such a state is a copy.
                    both_parts = 1 + 1j if state[name].is_complex() else 1
                    state[name] = torch.full_like(state[name], float(group["lr"]) * both_parts)


def _drop_unstarted_buffers(states: dict[Any, Any], keys: list[Any]) -> None:
    """torch.optim's SGD leaves an update undampened only if it finds no buffer."""
    for key in keys:
        buffer = states.get(key, {}).get("momentum_buffer")
        if buffer is not None and buffer.is_complex():
            buffer = torch.view_as_real(buffer)
        if buffer is not None and buffer.numel() and bool((buffer == UNSTARTED).all()):
            states[key] = {k: x for k, x in states[key].items() if k != "momentum_buffer"}


def read_notes(saved: Mapping[str, Any]) -> dict[str, Any]:
    """What `finish` noted. Release 0.1.0 and torch.optim note nothing."""
    metadata = saved["param_groups"][0].get(METADATA)
    if metadata is None:
        return {}
    noted = [text for text in metadata["scheduled"] if text.startswith("{")]
    return json.loads(noted[0]) if noted else {"former": True}


def loop_settings(recipe: Recipe) -> dict[str, Any]:
    """The parts of a recipe that loading cannot restore, since no group holds them."""
    plain = recipe.to_dict()
    bases = {name: recipe.optimizer.options[name] for name in recipe.schedules}
    sections = ("schedule", "schedules", "wrap", "clip", "accumulate")
    own = {k: x.spec.to_dict() for k, x in recipe.all_schedules.items() if k not in bases}
    return {"optimizer": bases} | own | {key: plain.get(key) for key in sections}


def muon_sample(saved: Mapping[str, Any]) -> str | None:
    """A few values of a momentum. They are the only sign that torch.optim.Muon has trained on."""
    if any(group[METADATA]["optimizer"] != "muon" for group in saved["param_groups"]):
        return None
    for key in params_of(saved["param_groups"]):
        buffer = saved["state"].get(key, {}).get("momentum_buffer")
        if type(buffer) is torch.Tensor and not buffer.is_meta:
            return str(buffer.flatten()[:4].bfloat16().tolist())
    return None


def _shared_or_copied(state: dict[Any, Any]) -> dict[Any, Any]:
    """Share state as torch.optim does, but where it has none yet, so that loading resets it."""
    has_arrays = any(getattr(value, "ndim", 0) for value in state.values())
    if has_arrays and not is_untouched(state):
        return state
    with torch.inference_mode(False):
        return {key: x.clone() if torch.is_tensor(x) else x for key, x in state.items()}
