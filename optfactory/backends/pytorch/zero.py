"""Run as the local optimizer of a `ZeroRedundancyOptimizer`.

That wrapper hands each rank a share of every group, and then copies keys between its groups and the
local ones, by position. So a recipe divides the wrapper's own groups, alike on every rank.

Uses private interfaces: the call stack, and the wrapper's partition and consolidated states.
"""

import copy
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from weakref import ref

from optfactory.backends.pytorch.groups import METADATA, PLAIN, params_of
from optfactory.backends.pytorch.guard import guarded
from optfactory.backends.pytorch.targets import GivenGroup, read_target
from optfactory.backends.pytorch.trainers import caller
from optfactory.errors import StateError

_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"


def calling_wrapper() -> Any:
    """The wrapper that is building its local optimizer or adding a group to it, or None."""
    return caller(_MODULE, "_init_local_optimizer") or caller(_MODULE, "add_param_group")


def whole_groups(zero: Any, start: int, given: Sequence[GivenGroup]) -> list[GivenGroup] | None:
    """The wrapper's groups from `start` on, if `given` is this rank's share, or describes them all.

    None if there is nothing for a recipe to divide.
    """
    if any(PLAIN in group.keys for group in given):
        return None
    whole = read_target(zero.param_groups[start:])
    shares = zero._partition_parameters()[zero.rank][start:]
    if [_ids(x.params) for x in given] == [_ids(x["params"]) for x in shares]:
        whole = [x._replace(keys=own.keys) for x, own in zip(whole, given, strict=True)]
    else:
        infos = {id(p): info for x in given for p, info in zip(x.params, x.infos, strict=True)}
        if not all(id(param) in infos for group in whole for param in group.params):
            return None
        whole = [x._replace(infos=[infos[id(param)] for param in x.params]) for x in whole]
    return [x._replace(keys=_without(x.keys, zero._optim_defaults)) for x in whole]


def _ids(params: Sequence[Any]) -> list[int]:
    return [*map(id, params)]


def _without(keys: Mapping[Any, Any], defaults: Mapping[str, Any]) -> dict[Any, Any]:
    """The wrapper writes its keywords into every dict, where they would beat a recipe's entries."""
    return {key: x for key, x in keys.items() if key not in defaults or x is not defaults[key]}


def keep_share(zero: Any, start: int, groups: Sequence[dict[str, Any]]) -> None:
    """Make these the wrapper's groups from `start` on, and cut each down to this rank's share."""
    zero.param_groups[start:] = map(copy.copy, groups)
    zero._clear_cache()
    for group, share in zip(groups, zero._partition_parameters()[zero.rank][start:], strict=True):
        group["params"] = list(share["params"])


def join(zero: Any, freezes: bool) -> None:
    """Have the wrapper save and load through its local optimizer, whose counters it knows not."""
    zero.register_state_dict_post_hook(_finish)
    zero.load_state_dict = partial(_load, ref(zero))  # A cycle would keep its memory.
    if freezes:
        zero.zero_grad = partial(_zero_grad, ref(zero))


def _zero_grad(reference: Any, set_to_none: bool = True) -> None:
    """Only the local optimizer knows the parameters that the recipe freezes."""
    zero = reference()
    type(zero).zero_grad(zero, set_to_none)
    zero.optim.zero_grad(set_to_none)


def _finish(zero: Any, saved: dict[str, Any]) -> dict[str, Any]:
    local = zero._all_state_dicts[0]["param_groups"]
    for group, own in zip(saved["param_groups"], local, strict=True):
        *scheduled, noted = own[METADATA]["scheduled"]
        # The names and the sample of Muon's state are of one rank's parameters.
        noted = json.dumps(json.loads(noted) | {"muon": None})
        group[METADATA] = own[METADATA] | {"scheduled": [*scheduled, noted]}
        group.pop("param_names", None)
    return guarded(saved, zero._all_state_dicts)  # The wrapper has yet to fill in the state.


def _load(reference: Any, saved: dict[str, Any]) -> None:
    """Left to itself, the wrapper puts the saved state and groups in place unchecked."""
    zero = reference()
    groups, local = saved["param_groups"], zero.optim
    sizes = [[len(group["params"]) for group in side] for side in (groups, zero.param_groups)]
    if sizes[0] != sizes[1]:
        raise StateError(
            f"The saved groups hold {sizes[0]} parameters, and this optimizer's hold {sizes[1]}. "
            "Build it on the same groups."
        )
    keys = dict(zip(_ids(params_of(zero.param_groups)), params_of(groups), strict=True))
    shares = [
        {key: x for key, x in group.items() if key != "param_names"}
        | {"params": [keys[id(param)] for param in own["params"]]}
        for group, own in zip(groups, local.param_groups, strict=True)
    ]
    state = {key: saved["state"][key] for key in params_of(shares) if key in saved["state"]}
    local.load_state_dict({"state": state, "param_groups": shares})
    loaded = [copy.copy(group) for group in local.param_groups]
    for group, own in zip(loaded, groups, strict=True):
        group["params"] = own["params"]
    type(zero).load_state_dict(zero, saved | {"state": {}, "param_groups": loaded})
