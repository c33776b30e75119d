"""PyTorch's own fused kernels, for the rules that they compute exactly.

Uses private interfaces: `torch._fused_*`, after each has passed its check on first use.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optfactory.core.bound_rule import BoundRule
from optfactory.core.hyperparameters import Settings
from optfactory.core.slots import STEP
from optfactory.engines.in_place.device.array import JoinedPart
from optfactory.engines.in_place.device.vectors import scalar
from optfactory.rules import Array, Values
from optfactory.rules.adagrad import adagrad
from optfactory.rules.adam import adam
from optfactory.rules.sgd import sgd

SCRATCH = 2**25
"""How many values of scaled gradients exist at a time."""


def _adam(h: Values, params: Any, grads: Any, slots: Any, steps: Any, **common: Any) -> None:
    kernel: Any = torch._fused_adamw_ if h.decoupled_weight_decay else torch._fused_adam_
    moments = slots["exp_avg"], slots["exp_avg_sq"], slots.get("max_exp_avg_sq", [])
    own = {"beta1": h.beta1, "beta2": h.beta2, "eps": h.eps, "amsgrad": h.amsgrad}
    kernel(params, grads, *moments, steps, **own, **common)


def _sgd(h: Values, params: Any, grads: Any, slots: Any, steps: Any, **common: Any) -> None:
    buffers = slots.get("momentum_buffer", [])
    own = {"momentum": h.momentum, "nesterov": h.nesterov and bool(buffers), "dampening": 0.0}
    torch._fused_sgd_(params, grads, buffers, is_first_step=False, **own, **common)


def _adagrad(h: Values, params: Any, grads: Any, slots: Any, steps: Any, **common: Any) -> None:
    torch._fused_adagrad_(
        params, grads, slots["sum"], steps, lr_decay=h.lr_decay, eps=h.eps, **common
    )


_KERNELS: dict[Any, Callable[..., None]] = {adam: _adam, sgd: _sgd, adagrad: _adagrad}


def native_kernel(bound: BoundRule) -> Callable[..., None] | None:
    """PyTorch's kernel for the rule's default formula, if that is all that this one does."""
    rule, switches = bound.rule, dict(bound.switches)
    for known, kernel in _KERNELS.items():
        # `pauses` matters only at a momentum of zero, where the array engine takes over.
        same = rule.update is known.update and rule.options.keys() == known.options.keys()
        if same and all(
            rule.constants[k] == x for k, x in known.constants.items() if k != "pauses"
        ):
            decays_alike = kernel is _adam or not switches["decoupled_weight_decay"]
            plain = bound.state_dtype == "float32" and not bound.clips_values
            return kernel if decays_alike and plain else None
    return None


class NativePart(JoinedPart):
    """For float32 parameters in row-major order. Skipping goes into the kernel's `found_inf`.

    Its `grad_scale` would overwrite the gradients, so a scaled copy is made instead.
    """

    engine = "torch"

    def is_current(self) -> bool:
        return super().is_current() and all(map(Tensor.is_contiguous, self.arrays()))

    def update(self, settings: Sequence[Settings], scale: Array) -> None:
        by_group: dict[int, list[int]] = {}
        for row, member in enumerate(self.members):
            if self.held[row] is not None:
                by_group.setdefault(member.group, []).append(row)
        values = {group: self._values(settings[group]) for group in by_group}
        if not all(values.values()):
            super().update(settings, scale)
            return
        when, kernel = self.here(self.when), native_kernel(self.bound)
        assert kernel is not None
        found_inf = None if when is True else (~when).float()
        for group, rows in by_group.items():
            h: Any = values[group]
            lr = scalar(h.lr, self.device, torch.float32) if torch.is_tensor(h.lr) else h.lr
            common = {"lr": lr, "weight_decay": h.weight_decay, "maximize": h.maximize}
            run = partial(kernel, h, **common, grad_scale=None, found_inf=found_inf)
            steps = dict(zip(rows, self._counted(rows, when), strict=True))
            for pieces in self._lots(rows, self.here(scale)):
                own, params, grads, *arrays = map(list, zip(*pieces, strict=True))
                if torch.is_tensor(scale) or scale != 1:
                    factor = self.here(scale).float() if torch.is_tensor(scale) else scale
                    each = [factor[row] for row in own] if getattr(factor, "ndim", 0) else factor
                    grads = list(torch._foreach_mul(grads, each))
                slots = dict(zip(self.bound.present, arrays, strict=True))
                run(params, grads, slots, [steps[row] for row in own])
            self.library.written([self.params[row] for row in rows])

    def _values(self, settings: Settings) -> Values | None:
        """A group's options, unless the kernel cannot take them."""
        h = Values(**settings.options | settings.named_numbers())
        if any(torch.is_tensor(x) for name, x in vars(h).items() if name != "lr"):
            return None
        if (
            "dampening" in settings.options
            and self.bound.present
            and (h.dampening or not h.momentum)
        ):
            return None
        return None if getattr(h, "dampening", 0) else h

    def _counted(self, rows: list[int], when: Array) -> list[Tensor]:
        """Count this update, and return the counts in float32, which the kernels take."""
        counters = [self.members[row].state[STEP] for row in rows]
        added = 1 if when is True else [when.to(counters[0].dtype)] * len(rows)
        torch._foreach_add_(counters, added)
        return list(torch.stack(counters).float().unbind())

    def _lots(self, rows: list[int], scale: Array) -> Iterator[list[tuple[Any, ...]]]:
        """Lots of `(row, param, grad, *slots)`, whose gradients fit the scratch space if scaled."""
        limit = SCRATCH if torch.is_tensor(scale) or scale != 1 else math.inf
        lot: list[tuple[Any, ...]] = []
        size = 0
        for row in (row for row in rows if self.sizes[row]):
            grad, state = self.held[row], self.members[row].state
            assert grad is not None
            whole = [self.params[row], grad.contiguous(), *(state[k] for k in self.bound.present)]
            split = (x.view(-1).split(SCRATCH) for x in whole)
            for piece in zip(*split, strict=True) if self.sizes[row] > limit else [whole]:
                if lot and size + piece[0].numel() > limit:
                    yield lot
                    lot, size = [], 0
                lot.append((row, *piece))
                size += piece[0].numel()
        if lot:
            yield lot
