"""The `torch.optim.Optimizer` that every portable rule gets.

Uses private interfaces: the hook tables and `_set_grad_enabled`, on tested releases only. On a
later one, the base class wraps `step` as it does any optimizer's.
"""

from collections.abc import Callable
from inspect import signature
from time import perf_counter
from typing import Any, overload

import torch
from torch.optim import optimizer as base

from optfactory.backends.pytorch.callbacks import join_trainer
from optfactory.backends.pytorch.frozen import OPTIMIZERS
from optfactory.backends.pytorch.groups import METADATA, native_values, params_of
from optfactory.backends.pytorch.guard import guarded
from optfactory.backends.pytorch.loading import Staged, stage
from optfactory.backends.pytorch.membership import is_untouched
from optfactory.backends.pytorch.run import TorchRun
from optfactory.backends.pytorch.saving import finish
from optfactory.backends.pytorch.targets import read_target
from optfactory.backends.pytorch.tensors import VERSION
from optfactory.backends.pytorch.trainers import (
    check_owners,
    fit_scheduler_state,
    has_torch_scheduler,
    report_overflow,
)
from optfactory.control import run_of
from optfactory.errors import StateError, TargetError
from optfactory.recipe.model import Recipe

_TESTED = VERSION <= (2, 13)
_set_grad_enabled = torch._C._set_grad_enabled if _TESTED else torch.set_grad_enabled


class Optimizer(torch.optim.Optimizer):
    """Runs a recipe on PyTorch parameters.

    `add_param_group`, `zero_grad` and `step` do not call the base class, whose versions import
    `torch._dynamo`, which takes seconds.
    """

    def __init__(self, recipe: Recipe, target: Any, engine: str = "auto") -> None:
        groups = read_target(target)
        if not groups:
            raise TargetError("The target holds no parameters. Was its generator already used up?")
        self._run = TorchRun(recipe, engine)
        OPTIMIZERS.add(self)
        # The base class's constructor insists on adding a group, which no subclass should see.
        vars(self)["add_param_group"] = lambda _: None
        super().__init__(
            [{"params": []}], native_values(recipe.optimizer.rule, recipe.optimizer.options)
        )
        del self.add_param_group
        self.optfactory_run.add_groups(groups)
        if not self.param_groups:
            raise TargetError("The recipe freezes every parameter.")
        self.optfactory_run.check_engine()

    @property
    def optfactory_run(self) -> TorchRun:
        run = self._run
        run.param_groups, run.state, run.defaults = self.param_groups, self.state, self.defaults
        if not run.has_torch_scheduler and run.may_be_keyed:
            run.has_torch_scheduler = has_torch_scheduler(self)
        return run

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # GradScaler does the work where it can: trainers see an overflow by the step that it skips.
        # But a window must count that micro-batch, and it refuses to unscale float16.
        recipe = self._run.recipe
        params = (param for group in self.param_groups for param in group["params"])
        return recipe.accumulate > 1 or (
            recipe.clip is not None and any(param.dtype == torch.float16 for param in params)
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TargetError("add_param_group needs a dict with 'params'.")
        self.optfactory_run.add_groups(read_target([param_group]))

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._run.evaluating == "loaded":  # The model's checkpoint may have followed.
            self.optfactory_run.put_back_due(self._run.kept)
        if self._run.in_backward:
            self._run.in_backward.discard(set_to_none)
        frozen = self._run.frozen and self._run.orphans.among(self._run.frozen)
        for params in (frozen, *[group["params"] for group in self.param_groups]):
            for param in params:
                if set_to_none:
                    param.grad = None
                elif (grad := param.grad) is not None:
                    if grad.requires_grad:
                        grad.detach_() if grad.grad_fn else grad.requires_grad_(False)
                    grad.zero_()

    def eval(self) -> None:
        """Enter `eval_weights` until `train`. Without such weights, this does nothing."""
        self.optfactory_run.start_evaluating("eval")

    def train(self) -> None:
        """Leave `eval_weights`."""
        if self._run.evaluating:
            self.optfactory_run.resume_training()
            join_trainer(self.optfactory_run)

    @overload
    def step(self, closure: None = None) -> Any: ...
    @overload
    def step(self, closure: Callable[[], Any]) -> Any: ...
    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Take one step. A closure is run once, with gradients enabled, and its loss returned."""
        if torch.compiler.is_dynamo_compiling():  # The kernels write through addresses.
            return torch.compiler.disable(_hooked_step)(self, *args, **kwargs)
        if _TESTED and (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or base._global_optimizer_pre_hooks
            or base._global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        ):
            # Hooks see the arguments as they were given. A subclass's `step` has run them already.
            if getattr(type(self).step, "__code__", None) is not _hooked_step.__code__:
                return _hooked_step(self, *args, **kwargs)
        return _step(self, *args, **kwargs) if args or kwargs else _step(self)

    # The base class's wrapper costs as much as a small model's update, so it runs only when needed.
    step.hooked = _TESTED  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, Any]:
        run = self.optfactory_run
        run.settle_state()
        # The base class fails on the state of a parameter that has left the groups.
        held = set(params_of(self.param_groups))
        left = {p: self.state.pop(p) for p in self.state.keys() - held if torch.is_tensor(p)}
        try:
            with self.register_state_dict_post_hook(lambda _, x: finish(run, x), prepend=True):
                return guarded(super().state_dict())
        finally:
            self.state.update(left)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's state, or the matching torch.optim optimizer's."""
        if self._run.in_backward:
            self._run.in_backward.check_closed("load")
        staged: list[Staged] = []

        # The base class would cast float32 state to 16-bit parameters' dtype, so it gets none.
        def before(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            staged.append(stage(self.optfactory_run, saved))
            return {"state": {}, "param_groups": staged[0].param_groups}

        def after(_: Any) -> None:
            run = self.optfactory_run
            run.state.update(staged[0].state)
            for group, uncopied in zip(self.param_groups, staged[0].param_groups, strict=True):
                group[METADATA] = uncopied[METADATA]
            run.followers.clear()
            run.floor, run.rate_yielded = staged[0].floor, staged[0].rate_yielded
            run.resume_at(staged[0].progress, staged[0].overflowed)
            run.load_kept(staged[0].kept)
            join_trainer(run)
            fit_scheduler_state(staged[0].sources, staged[0].saved_groups)

        with (
            self.register_load_state_dict_pre_hook(before),
            self.register_load_state_dict_post_hook(after, prepend=True),
        ):
            super().load_state_dict(
                dict(state_dict) if isinstance(state_dict, dict) else state_dict
            )

    def __getstate__(self) -> dict[str, Any]:
        self.optfactory_run.catch_up()  # The groups show the progress, and come first.
        return super().__getstate__() | {"_run": self.optfactory_run}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_run" in state and self._run.evaluating == "loaded":
            self.optfactory_run.put_back_due(self._run.kept)


def use_former_groups(opt: Any) -> None:
    """Give a fresh optimizer the groups and rules that release 0.1.0 gave its model.

    Call it before loading a distributed checkpoint of that release, or making a scheduler whose
    saved state is of those groups. `load_state_dict` and `load_state` do it themselves.
    """
    run = run_of(opt)
    if not isinstance(run, TorchRun) or not all(map(is_untouched, run.parameter_states())):
        raise StateError("use_former_groups needs a PyTorch optimizer that has not stepped yet.")
    run.regroup(True, None)
    for state in run.parameter_states():
        state.clear()
    run.settle_state()


def _step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    loss = None
    if not optimizer._run.owners_checked:
        check_owners(optimizer._run.recipe, optimizer)
        optimizer._run.owners_checked = True
        join_trainer(optimizer.optfactory_run)
    if optimizer._run.evaluating:  # Ahead of the closure, whose gradients are training's.
        optimizer.optfactory_run.check_training("step")
        join_trainer(optimizer.optfactory_run)
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    run = optimizer.optfactory_run
    run.orphans.stepped = perf_counter()
    # GradScaler sets these two for the length of a step.
    found_inf, grad_scale = (
        getattr(optimizer, "found_inf", None),
        getattr(optimizer, "grad_scale", None),
    )
    scale, run.under_loss_scaler = 1.0, found_inf is not None
    if grad_scale is not None:  # Each read waits for the device, so both come in one.
        flag = torch.as_tensor(0.0 if found_inf is None else found_inf)
        factor, overflowed = torch.stack(
            [grad_scale.reshape(()), flag.reshape(()).to(grad_scale)]
        ).tolist()
        scale, found_inf = 1 / factor, None if found_inf is None else overflowed
    recording = torch.is_grad_enabled()
    _set_grad_enabled(False)  # `no_grad` costs a tenth of a small model's step.
    try:
        per_group = run.group_tensors(stepping=True)
        if run.in_backward:
            run.in_backward.close(optimizer, list(per_group))
        found_inf = None if found_inf is None else bool(found_inf)
        run.step(per_group, scale, found_inf)
        if scale != 1:  # As GradScaler leaves them, for whoever logs them.
            if grads := [
                grad for tensors in per_group for grad in tensors.grads if grad is not None
            ]:
                torch._foreach_mul_([x._values() if x.is_sparse else x for x in grads], scale)
        if found_inf:
            report_overflow()
    finally:
        _set_grad_enabled(recording)
    return loss


_hooked_step = torch.optim.Optimizer.profile_hook_step(_step) if _TESTED else _step
Optimizer.step.__signature__ = signature(_step)  # type: ignore[attr-defined]
