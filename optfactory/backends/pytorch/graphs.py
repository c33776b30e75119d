"""What a CUDA graph needs of a run: that a step reads no value, and that its state stays put."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from optfactory.backends.pytorch.membership import Membership
from optfactory.errors import EngineError

States = Mapping[Any, dict[Any, Any]]


def check_capture(run: Membership, unread: Collection[int]) -> None:
    """Raise unless a graph can hold the step. `unread` are the groups whose rates it can follow."""
    if not run.recipe.capturable or run.waits_each_step:
        raise EngineError(
            "A CUDA graph would replay this step's count and hyperparameters for ever. Build "
            "with capturable=True, and without observers or nonfinite: raise."
        )
    if any("initial_lr" in follower.group for follower in run.followers):
        raise EngineError(
            "The recipe has split the groups, so a scheduler writes plain numbers to them, which a "
            "CUDA graph cannot see. Use the recipe's schedule."
        )
    read = [(x.name, x.group) for x in run.followers] + [
        (key, group)
        for reader, group in zip(run.readers(), run.param_groups, strict=True)
        for key in reader.keys
        if any(map(torch.is_tensor, group[key] if key == "betas" else [group.get(key)]))
    ]
    for key, group in read:
        if key != "lr" or id(group) not in unread:
            raise EngineError(
                f"A CUDA graph cannot follow this tensor for {key!r}. It follows only a rate that "
                "is on its device, in a group without an lr_scale key."
            )


@torch.no_grad()
def keep_in_place(captured: States, loaded: States) -> None:
    """Move a loaded state into the tensors that a graph updates."""
    for param, tensors in captured.items():
        for name, new in loaded.get(param, {}).items():
            old = tensors.get(name)
            if torch.is_tensor(old) and torch.is_tensor(new) and old.shape == new.shape:
                loaded[param][name] = old.copy_(new)
