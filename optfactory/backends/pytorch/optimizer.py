"""The `torch.optim.Optimizer` that every portable rule gets."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as base

from optfactory.backends.pytorch.groups import OURS, native_values
from optfactory.backends.pytorch.loading import Staged, bar_from_torch_optim, stage
from optfactory.backends.pytorch.run import TorchRun
from optfactory.backends.pytorch.targets import read_target
from optfactory.backends.pytorch.trainers import check_owners
from optfactory.errors import TargetError
from optfactory.recipe.model import Recipe


class Optimizer(torch.optim.Optimizer):
    """Runs a recipe on PyTorch parameters.

    `add_param_group`, `zero_grad` and `step` do not call the base class, whose versions import
    `torch._dynamo`, which takes seconds.
    """

    def __init__(self, recipe: Recipe, target: Any, engine: str = "auto") -> None:
        groups = read_target(target)
        if not any(group.params for group in groups):
            raise TargetError("The target holds no parameters. Was its generator already used up?")
        self._run = TorchRun(recipe, engine)
        super().__init__(
            [{"params": []}], native_values(recipe.optimizer.rule, recipe.optimizer.options)
        )
        self.optfactory_run.add_groups(groups)
        if not self.param_groups:
            raise TargetError("The recipe freezes every parameter.")
        self.optfactory_run.check_engine()

    @property
    def optfactory_run(self) -> TorchRun:
        run = self._run
        run.param_groups, run.state = self.param_groups, self.state
        return run

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Otherwise GradScaler does the work itself, and trainers may do their own clipping.
        return self._run.recipe.clip is not None or self._run.recipe.accumulate > 1

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TargetError("add_param_group needs a dict with 'params'.")
        if self._run.described:  # The base class's constructor passes a placeholder.
            self.optfactory_run.add_groups(read_target([param_group], self._run.described))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for params in (self._run.frozen, *[group["params"] for group in self.param_groups]):
            for param in params:
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    param.grad = param.grad.detach().zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A closure is run once, with gradients enabled, and its loss returned."""
        if torch.compiler.is_compiling():  # The kernels write through addresses: nothing to trace.
            return torch.compiler.disable(_watched_step)(self, closure)
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or base._global_optimizer_pre_hooks
            or base._global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        ):
            return _watched_step(self) if closure is None else _watched_step(self, closure)
        return _step(self, closure)

    # The base class's wrapper costs as much as a small model's update, so it runs only when needed.
    step.hooked = True  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, Any]:
        def detach(_: Any, saved: dict[str, Any]) -> None:
            saved["state"] = {key: state for key, state in saved["state"].items() if state}
            for group in saved["param_groups"]:
                group[OURS] = group[OURS] | {"progress": dict(self._run.progress)}
            if self._run.recipe.state_dtype == "int8":
                bar_from_torch_optim(saved)

        self.optfactory_run.settle_state()
        with self.register_state_dict_post_hook(detach, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our own state, or the matching torch.optim optimizer's."""
        staged: list[Staged] = []

        # The base class would cast float32 state to 16-bit parameters' dtype, so it gets none.
        def before(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            staged.append(stage(self.optfactory_run, saved))
            return {"state": {}, "param_groups": staged[0].param_groups}

        def after(_: Any) -> None:
            run = self.optfactory_run
            run.state.update(staged[0].state)
            run.progress.update(staged[0].progress)
            run.window_was_loaded = run.progress["micro_batches"] > 0
            for group, uncopied in zip(self.param_groups, staged[0].param_groups, strict=True):
                group[OURS] = uncopied[OURS]
            run.show(run.scheduled())

        with (
            self.register_load_state_dict_pre_hook(before),
            self.register_load_state_dict_post_hook(after, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_run": self.optfactory_run}


def _step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    loss = None
    if not optimizer._run.owners_checked:
        check_owners(optimizer._run.recipe, optimizer)
        optimizer._run.owners_checked = True
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    run = optimizer.optfactory_run
    # GradScaler sets these two for the length of a step.
    found_inf, grad_scale = (
        getattr(optimizer, "found_inf", None),
        getattr(optimizer, "grad_scale", None),
    )
    scale = 1.0 if grad_scale is None else 1 / float(grad_scale)
    recording = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)  # `no_grad` costs a tenth of a small model's step.
    try:
        # NaN spoils this micro-batch's whole window, which is then skipped.
        run.step(run.works(), math.nan if found_inf else scale, found_inf is not None)
    finally:
        torch._C._set_grad_enabled(recording)
    return loss


_watched_step = torch.optim.Optimizer.profile_hook_step(_step)
