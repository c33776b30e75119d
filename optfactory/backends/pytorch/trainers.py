"""Give schedule, clipping and accumulation one owner each: the recipe or the trainer.

A trainer never tells an optimizer what it does itself, so the first step finds the trainer among
its callers, and reads its settings.

Uses private interfaces: the call stack, the marks that schedulers leave on an optimizer, and
accelerate's `_accelerate_step_called`. A trainer that is not found counts as a plain loop.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim.swa_utils import SWALR

from optfactory.errors import ArgumentError
from optfactory.recipe.model import Recipe

LIGHTNING = "lightning.pytorch", "pytorch_lightning"
_RATE_FINDERS = [f"{package}.tuner.lr_finder" for package in LIGHTNING]


class PassiveScheduler(torch.optim.lr_scheduler.LRScheduler):
    """Reports the optimizer's rates and changes none, for a trainer that insists on a scheduler."""

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]


def caller(module: str, method: str) -> Any:
    """The object whose method of this name, defined in this module, is running now, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") == module:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def is_called_by(package: str) -> bool:
    """Whether a function of this package is running now."""
    frame = inspect.currentframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(package):
        frame = frame.f_back
    return frame is not None


def lightning_trainers() -> Iterator[tuple[str, Any]]:
    """The Lightning trainer that is fitting now, if there is one, after its package's name."""
    for package in LIGHTNING:
        if trainer := caller(f"{package}.trainer.trainer", "fit"):
            yield package, trainer


def is_finding_rate() -> bool:
    """Whether Lightning's rate finder has put its scheduler in place."""
    return any(type(x).__module__ in _RATE_FINDERS for x in _lightning_schedulers())


def is_averaging() -> bool:
    """Whether Lightning's stochastic weight averaging has begun."""
    return any(isinstance(x, SWALR) for x in _lightning_schedulers())


def monitors_rates() -> bool:
    """Whether Lightning logs the groups' rates."""
    callbacks = (x for _, trainer in lightning_trainers() for x in trainer.callbacks)
    return any(cls.__name__ == "LearningRateMonitor" for x in callbacks for cls in type(x).__mro__)


def _lightning_schedulers() -> list[Any]:
    return [x.scheduler for _, own in lightning_trainers() for x in own.lr_scheduler_configs]


def fit_scheduler_state(sources: Sequence[int], saved_groups: int) -> None:
    """Have the `Trainer`'s scheduler, which loads next, take each group's entry from its source.

    Its state has lists by saved group, and one of this optimizer's groups may stand for several.
    """
    trainer = caller("transformers.trainer", "_load_optimizer_and_scheduler")
    if trainer is None or sources == [*range(saved_groups)]:
        return
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)

    def load(saved: dict[str, Any]) -> None:
        del scheduler.load_state_dict
        lists = {k: x for k, x in saved.items() if isinstance(x, list) and len(x) == saved_groups}
        scheduler.load_state_dict(saved | {k: [x[i] for i in sources] for k, x in lists.items()})

    scheduler.load_state_dict = load


def check_owners(recipe: Recipe, optimizer: torch.optim.Optimizer) -> None:
    """Raise if the trainer that is stepping this optimizer does a job of the recipe's."""
    in_recipe = {
        "schedule": any(own.name == "lr" for own in recipe.all_schedules.values()),
        "clip": recipe.clip is not None,
        "accumulate": recipe.accumulate > 1,
    }
    faults = [
        f"The recipe's `{job}` and {theirs} both do one job. Remove `{job}`, or {remedy}."
        for job, theirs, remedy in trainers_jobs(optimizer)
        if in_recipe[job]
    ]
    if faults:
        raise ArgumentError(" ".join(faults))


def has_torch_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a torch.optim scheduler has wrapped the step of this optimizer, or of accelerate."""
    holders = (vars(x) for x in (optimizer, caller("accelerate.optimizer", "step")) if x)
    return any(
        "_opt_called" in own
        or "_step_count" in own
        or hasattr(own.get("step"), "_wrapped_by_lr_sched")
        for own in holders
    )


def report_overflow() -> None:
    """accelerate takes a step for skipped only if it was not called, so say that it was not."""
    if wrapper := caller("accelerate.optimizer", "step"):
        wrapper._accelerate_step_called = False


def trainers_jobs(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, str, str]]:
    """Each job that the trainer has taken, the setting that says so, and how to undo that."""
    if trainer := caller("transformers.trainer", "train"):
        if (trainer.args.max_grad_norm or 0) > 0:
            yield "clip", "the Trainer's max_grad_norm", "set max_grad_norm=0"
        if trainer.args.gradient_accumulation_steps > 1:
            yield "accumulate", "the Trainer's gradient_accumulation_steps", "set that to 1"
        if _writes_rates(trainer.lr_scheduler, optimizer):
            remedy = "pass optimizers=(opt, optfactory.backends.pytorch.PassiveScheduler(opt))"
            yield "schedule", "the Trainer's scheduler", remedy
    elif wrapper := caller("accelerate.optimizer", "step"):
        if wrapper.gradient_state.num_steps > 1:
            yield "accumulate", "accelerate's gradient_accumulation_steps", "set that to 1"
    for _, trainer in lightning_trainers():
        if trainer.gradient_clip_val:
            yield "clip", "Lightning's gradient_clip_val", "leave that unset"
        if trainer.accumulate_grad_batches > 1:
            yield "accumulate", "Lightning's accumulate_grad_batches", "set that to 1"
    if any(_writes_rates(x, optimizer) for x in _lightning_schedulers()):
        if not (is_finding_rate() or is_averaging()):
            yield "schedule", "Lightning's lr_scheduler", "return the optimizer alone"


def _writes_rates(scheduler: Any, optimizer: torch.optim.Optimizer) -> bool:
    scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate wraps both.
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    return groups is optimizer.param_groups and not isinstance(scheduler, PassiveScheduler)
