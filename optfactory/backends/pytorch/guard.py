"""Keep torch.optim from training on int8 codes or a variance, which it would take for values.

It loads any keys and dtypes, and a distributed checkpoint needs every key and shape as it is.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from optfactory.backends.pytorch.trainers import is_called_by
from optfactory.core.slots import is_range


def guarded(saved: dict[str, Any]) -> dict[str, Any]:
    """The same items, in a dict that torch.optim's `load_state_dict` raises on.

    Loading starts by calling the dict's `copy`. An attribute that hides the method survives
    `deepcopy` and `torch.load`, as the `_metadata` of a model's `state_dict` does.
    """
    if not any(_is_coded(saved, group) for group in saved["param_groups"]):
        return saved
    hidden = OrderedDict(saved)
    vars(hidden)["copy"] = "torch.optim cannot read this state. To copy it, call dict()."
    return hidden


def guard_groups(saved: Mapping[str, Any]) -> None:
    """`get_state_dict` builds a new dict, so set two hints that torch.optim refuses together.

    Groups without hints need nothing: torch.optim loads no distributed checkpoint that lacks them.
    """
    for group in saved["param_groups"]:
        if "foreach" in group and _is_coded(saved, group):
            if is_called_by("torch.distributed.checkpoint"):
                group.update(foreach=True, differentiable=True)


def _is_coded(saved: Mapping[str, Any], group: Mapping[str, Any]) -> bool:
    states = [saved["state"].get(key, {}) for key in group["params"]]
    if any(map(is_range, set().union(*states))):
        return True
    squares = [state["square_avg"] for state in states if "square_avg" in state]
    return bool(group.get("centered")) and any(x.dtype == torch.bfloat16 for x in squares)
