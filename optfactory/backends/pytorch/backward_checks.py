"""What cannot step in the backward pass, found before a weight changes.

Uses private interfaces: the autograd engine's `queue_callback`, and the table of step hooks. It
wraps `GradScaler.scale`, since an optimizer would otherwise first hear of a scaler at `step`.
"""

import gc
from functools import cache, wraps
from typing import Any

import torch

from optfactory.backends.pytorch.groups import params_of
from optfactory.backends.pytorch.run import TorchRun
from optfactory.backends.pytorch.sharding import is_distributed, is_dtensor
from optfactory.backends.pytorch.trainers import caller, trainers_jobs
from optfactory.core.contract import outline
from optfactory.core.report import needs_grad_norm
from optfactory.errors import ArgumentError

_scaled: list[None] = []
"""Not empty during the backward pass of a scaled loss."""


def check_run(run: TorchRun) -> None:
    """Refuse a run that needs all gradients before it changes a weight."""
    recipe = run.recipe
    if is_distributed() and not all(map(is_dtensor, params_of(run.param_groups))):
        _refuse("DDP or FSDP1, which synchronise gradients later", "Use FSDP2's fully_shard")
    if recipe.capturable:
        _refuse("capturable=True", "Remove that")
    if recipe.nonfinite == "raise":
        _refuse("nonfinite: raise, which needs all gradients first", "Set nonfinite: allow")
    if recipe.accumulate > 1:  # The backward pass only adds to sums, so `step` sees all gradients.
        return
    if recipe.clip and recipe.clip.kind == "norm":
        _refuse("clipping by the global norm", "Clip by tensor_norm, value or adaptive")
    if recipe.nonfinite == "skip":
        _refuse("skipping, which needs all gradients first", "Set nonfinite: allow")
    if needs_grad_norm(run.observers):
        _refuse("an observer of the gradient norm", "Remove it")
    for reader in run.readers():
        if (bound := reader.settings.bound).shared or outline(bound).totals:
            _refuse(f"{reader.spec.name}, which sums over the whole model", "Use another rule")


def check_trainer(optimizer: torch.optim.Optimizer) -> None:
    """A trainer would find no gradients to clip, and would run several passes before a step."""
    accelerator = caller("accelerate.accelerator", "backward")
    if accelerator and accelerator.gradient_accumulation_steps > 1:
        _refuse("accelerate's gradient_accumulation_steps", "Use the recipe's accumulate")
    for job, theirs, remedy in trainers_jobs(optimizer):
        if job != "schedule":
            _refuse(theirs, remedy[0].upper() + remedy[1:])


def check_hooks(optimizer: torch.optim.Optimizer) -> None:
    if optimizer._optimizer_step_pre_hooks:
        _refuse("a step pre-hook, which would run after the update", "Remove the hook")


@cache
def watch_loss_scalers() -> None:
    scale = torch.amp.GradScaler.scale

    def mark(_: object) -> None:
        _scaled.append(None)
        torch.autograd.Variable._execution_engine.queue_callback(_scaled.clear)

    @wraps(scale)
    def watched(scaler: Any, outputs: Any) -> Any:
        result = scale(scaler, outputs)
        for loss in result if isinstance(result, list | tuple) else [result]:
            if scaler.is_enabled() and getattr(loss, "requires_grad", False):
                loss.register_hook(mark)
        return result

    torch.amp.GradScaler.scale = watched  # type: ignore[method-assign, assignment]


def check_loss_is_unscaled() -> None:
    if _scaled:
        _scaled.clear()  # A pass that raises runs no callback.
        _refuse("a GradScaler, which needs all gradients first", "Train in bfloat16")


def has_reentrant_checkpoints() -> bool:
    """Whether a graph has a node that runs a backward pass of its own."""
    node = torch.autograd.function.BackwardCFunction
    kinds = {type(x) for x in gc.get_objects() if issubclass(type(x), node)}
    return any("checkpoint" in kind.__name__.lower() for kind in kinds)


def _refuse(what: str, remedy: str) -> None:
    raise ArgumentError(f"step_in_backward cannot work with {what}. {remedy}, or step as usual.")
