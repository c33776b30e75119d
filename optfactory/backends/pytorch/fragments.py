"""Refuse sharding that leaves this process fragments, with no way to reach the rest."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from optfactory.backends.pytorch.exchange import gathering_order
from optfactory.backends.pytorch.sharding import is_dtensor
from optfactory.backends.pytorch.tensors import VERSION
from optfactory.backends.pytorch.trainers import caller
from optfactory.core.bound_rule import BoundRule
from optfactory.core.contract import outline
from optfactory.errors import TargetError
from optfactory.recipe.model import Recipe

# The attributes that these libraries set on the parameters that they cut up.
_MARKS = {
    "_is_flat_param": "FSDP1",
    "_fsdp_flattened": "FSDP1",
    "ds_tensor": "DeepSpeed ZeRO-3",
    "tensor_model_parallel": "Megatron",
}
_ADVICE = "Shard with fully_shard (FSDP2), or leave that to the library that shards."


def cut_by(param: Any) -> str | None:
    """The library that has made this parameter a fragment of one or more tensors."""
    found = {mark: getattr(param, mark, None) for mark in _MARKS}
    return next((_MARKS[k] for k, x in found.items() if x is not None and x is not False), None)


def check_parameter(recipe: Recipe, bound: BoundRule, name: str, param: Any) -> None:
    """Raise if the recipe needs more of this parameter than can be had."""
    if VERSION < (2, 7) and type(param).__name__ == "DTensor":
        raise TargetError(f"The parameter {name!r} is a DTensor, which needs PyTorch 2.7 or later.")
    if is_dtensor(param):
        if param.is_complex():
            raise TargetError(
                f"The parameter {name!r} is a complex DTensor. Shard it as a real tensor with a "
                "last axis of two, and call torch.view_as_complex in the forward pass."
            )
        if any(how.is_partial() for how in param.placements):
            raise TargetError(f"The parameter {name!r} is a partial sum. Redistribute it first.")
        if param.device_mesh.get_coordinate() is None:
            raise TargetError(f"The parameter {name!r} is on a mesh that lacks this rank.")
        if bound.state_dtype == "int8" and gathering_order(param) is None:
            raise TargetError(
                f"The parameter {name!r} is sharded in a way for which a checkpoint could not "
                "reshard the blocks of int8 state. Use state_dtype='bfloat16'."
            )
    elif library := cut_by(param):
        needs = {
            "clipping by norm or checking for NaN": recipe.checks_gradients,
            "this rule": not bound.rule.elementwise,
        }
        if need := next(filter(needs.get, needs), None):
            raise TargetError(
                f"{library} leaves each rank a fragment of {name!r}, and {need} needs whole "
                f"tensors. {_ADVICE}"
            )


def check_shapes_are_whole(params: Sequence[Any]) -> None:
    """Raise if a recipe that selects by shape would see flattened fragments."""
    if library := next(filter(None, map(cut_by, params)), None):
        raise TargetError(
            f"{library} has changed the parameters' shapes, and this recipe goes by shape. "
            "Select by name, or shard with fully_shard (FSDP2)."
        )


def check_model_is_whole(
    recipe: Recipe, params: Sequence[Any], bounds: Sequence[BoundRule]
) -> None:
    """Raise if other ranks hold other parameters, and the recipe decides on all at once."""
    summing = next((bound.family for bound in bounds if outline(bound).totals), None)
    if not (summing or recipe.nonfinite != "allow" or (recipe.clip and recipe.clip.kind == "norm")):
        return
    meshes = {param.device_mesh.size() for param in params if is_dtensor(param)}
    if caller("torch.distributed.optim.zero_redundancy_optimizer", "_init_local_optimizer"):
        cause = "ZeroRedundancyOptimizer gives each rank some of the parameters"
    elif meshes and max(meshes) < dist.get_world_size():
        cause = "The parameters' mesh leaves out some ranks, as a pipeline stage's does"
    else:
        return
    if summing:
        raise TargetError(f"{cause}, and {summing} sums over all of them. {_ADVICE}")
    raise TargetError(
        f"{cause}, and the recipe's global norm or NaN check needs every gradient. Remove `clip` "
        "and `nonfinite` from the recipe, and do that before step()."
    )
