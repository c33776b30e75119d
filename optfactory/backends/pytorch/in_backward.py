"""Update each parameter, and free its gradient, as soon as the backward pass has completed that.

Uses private interfaces: the autograd engine's `queue_callback`, as DDP and FSDP2 do.
"""

import gc
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optfactory.backends.pytorch import backward_checks
from optfactory.backends.pytorch.groups import params_of
from optfactory.backends.pytorch.run import TorchRun
from optfactory.engines.in_place.dispatch import Dispatcher
from optfactory.engines.in_place.part import GroupTensors
from optfactory.errors import ArgumentError, StateError

BUCKET_SIZES = 2**18, 2**22
"""How many values wait for each other, on a CPU and elsewhere, so that small tensors stay cheap."""

_ALL: "weakref.WeakSet[InBackward]" = weakref.WeakSet()


@dataclass(eq=False)
class _Bucket:
    """Parameters whose gradients came in turn at their first step. It keeps its own plan."""

    params: list[Tensor] = field(default_factory=list)
    size: int = 0
    dispatchers: list[Dispatcher] = field(default_factory=list)


class InBackward:
    """The hooks of one optimizer. An update opens at its first gradient, and `close` ends it."""

    def __init__(self, optimizer: Any) -> None:
        backward_checks.check_run(optimizer.optfactory_run)
        backward_checks.watch_loss_scalers()
        self._optimizer = weakref.ref(optimizer)  # The model must not keep it training.
        self._handles: dict[Tensor, Any] = {}
        self._buckets: dict[Tensor, _Bucket] = {}
        self._filling = _Bucket()
        self._executor: object = None
        self._uses: Counter[Tensor] | None = None
        """How often each gradient arrives in one update, once that is known."""
        self._reset()
        self.attach(optimizer)

    def _reset(self) -> None:
        self._groups: list[GroupTensors] = []
        self._arrivals: Counter[Tensor] = Counter()
        self._waiting: dict[_Bucket, list[Tensor]] = {}
        self._done: set[Tensor] = set()
        self._flush_is_queued = False

    def attach(self, optimizer: Any) -> None:
        """Hook each parameter that can have a gradient. The others wait for `step`."""
        new = [
            x
            for x in params_of(optimizer.param_groups)
            if x not in self._handles and x.requires_grad
        ]
        if _are_taken(new):
            raise ArgumentError(
                "Another optimizer steps these parameters in the backward pass, and would leave "
                "no gradients. Call remove() on what step_in_backward returned for it."
            )
        for param in (x for x in new if not torch.nn.parameter.is_lazy(x)):
            self._handles[param] = param.register_post_accumulate_grad_hook(self._arrive)
        _ALL.add(self)

    def remove(self) -> None:
        """Go back to ordinary steps."""
        self.check_closed("remove step_in_backward")
        for handle in self._handles.values():
            handle.remove()
        self._handles.clear()
        if optimizer := self._optimizer():
            optimizer.optfactory_run.in_backward = None

    def check_closed(self, action: str) -> None:
        if self._done:
            raise StateError(f"An update is under way. Call step() before you {action}.")

    def discard(self, set_to_none: bool) -> None:
        """`zero_grad` drops what a pass that failed early, or used no gradient, has left."""
        if not set_to_none:
            raise ArgumentError("step_in_backward frees gradients, so it needs set_to_none=True.")
        self.check_closed("zero the gradients")
        self._reset()

    def _arrive(self, param: Tensor) -> None:
        if torch.compiler.is_compiling():  # As in `Optimizer.step`, there is nothing to trace.
            return torch.compiler.disable(self._arrive)(param)  # type: ignore[no-any-return]
        if (optimizer := self._optimizer()) is None or param.grad is None:
            return
        run = optimizer.optfactory_run
        backward_checks.check_loss_is_unscaled()
        with run.lock:  # Each device has its own backward thread.
            if not self._groups:
                self._open(run, optimizer)
            if param in self._done and run.recipe.accumulate == 1:
                raise StateError(
                    "A parameter got a second gradient after step_in_backward had updated it. Call "
                    "step() after each backward pass. The recipe's accumulate adds up several. "
                    "Checkpoint with use_reentrant=False, and remove() a replaced optimizer."
                )
            self._arrivals[param] += 1
            uses = 0 if self._uses is None else self._uses[param] or 1
            if param in self._places and (
                self._arrivals[param] == uses or run.recipe.accumulate > 1
            ):
                self._add(run, param)

    def _open(self, run: TorchRun, optimizer: Any) -> None:
        run.check_training("run a backward pass that steps")
        backward_checks.check_run(run)
        backward_checks.check_hooks(optimizer)
        if self._executor is None:
            backward_checks.check_trainer(optimizer)
            # There a tied weight's gradient arrives in parts, which the first update counts.
            self._uses = None if backward_checks.has_reentrant_checkpoints() else Counter()
        with torch.no_grad():
            groups = [x._replace(grads=()) for x in run.group_tensors(stepping=True)]
        if run.executor is not self._executor:
            self._executor, self._buckets, self._filling = run.executor, {}, _Bucket()
        self._places = {p: (i, row) for i, x in enumerate(groups) for row, p in enumerate(x.params)}
        self._groups = groups

    def _add(self, run: TorchRun, param: Tensor) -> None:
        if (bucket := self._buckets.get(param)) is None:
            bucket = self._buckets[param] = self._filling
            bucket.params.append(param)
            bucket.size += param.numel()
            if bucket.size >= BUCKET_SIZES[not param.is_cpu]:
                self._filling = _Bucket()
        waiting = self._waiting.setdefault(bucket, [])
        if all(param is not other for other in waiting if self._arrivals[param] > 1):
            waiting.append(param)
        if len(waiting) == len(bucket.params) and bucket is not self._filling:
            self._update(run, bucket)
        elif not self._flush_is_queued:
            self._flush_is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(partial(self._flush, run))

    def _flush(self, run: TorchRun) -> None:
        """At the end of the backward pass, some buckets are not full, or have unused weights."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._flush)(run)  # type: ignore[no-any-return]
        with run.lock:
            self._flush_is_queued = False
            self._filling = _Bucket() if self._filling.params else self._filling
            for bucket in list(self._waiting):
                self._update(run, bucket)

    @torch.no_grad()
    def _update(self, run: TorchRun, bucket: _Bucket) -> None:
        ready = set(self._waiting.pop(bucket))
        rows: dict[int, list[int]] = {}
        for group, row in filter(None, map(self._places.get, bucket.params)):
            rows.setdefault(group, []).append(row)
        groups = [_rows_of(self._groups[group], own, ready) for group, own in rows.items()]
        run.executor.step_early(run.recipe, run.progress, groups, bucket.dispatchers)
        self._done |= ready
        for param in ready:
            param.grad = None

    def close(self, optimizer: Any, groups: list[GroupTensors]) -> None:
        """The ordinary step, on these `groups`, then takes what is left and counts the update."""
        run = optimizer.optfactory_run
        began, is_early = self._groups, bool(self._done) and run.recipe.accumulate == 1
        if self._uses is None and self._arrivals:
            self._uses = self._arrivals
        given_again = any(param.grad is not None for param in self._done)
        self._reset()
        self.attach(optimizer)
        if is_early and given_again:
            raise StateError("A gradient was set after step_in_backward had updated its parameter.")
        if is_early and [x.settings.options for x in began] != [x.settings.options for x in groups]:
            raise StateError(
                "A hyperparameter changed after the backward pass, which has already updated the "
                "weights with its old value. With step_in_backward, change it after step()."
            )


def _are_taken(params: list[Tensor]) -> bool:
    def found() -> bool:
        return any(x._optimizer() and not x._handles.keys().isdisjoint(params) for x in _ALL)

    if not (params and found()):
        return False
    gc.collect()  # That optimizer may be garbage.
    return found()


def _rows_of(group: GroupTensors, rows: list[int], ready: set[Tensor]) -> GroupTensors:
    """These rows of the group, with a gradient for each parameter that is `ready`."""
    params = [group.params[row] for row in rows]
    return group._replace(
        names=[group.names[row] for row in rows],
        params=params,
        grads=[param.grad if param in ready else None for param in params],
        states=[group.states[row] for row in rows],
    )
