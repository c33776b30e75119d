"""PyTorch's own fused kernels, for the rules that they compute exactly.

Uses private interfaces: `torch._fused_*`, after each has passed its check on first use, and a
tensor's `_version`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from optfactory.core.bound_rule import BoundRule
from optfactory.core.hyperparameters import Settings
from optfactory.core.slots import STEP
from optfactory.engines.in_place.device.array import JoinedPart
from optfactory.engines.in_place.device.vectors import is_capturing, scalar
from optfactory.engines.in_place.part import Member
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


@cache
def native_kernel(bound: BoundRule) -> Callable[..., None] | None:
    """PyTorch's kernel for the rule's default formula, if that is all that this one does."""
    rule, switches = bound.rule, dict(bound.switches)
    for known, kernel in _KERNELS.items():
        # `pauses` matters only at a momentum of zero, where the array engine takes over.
        same = rule.update is known.update and rule.options.keys() == known.options.keys()
        constants = (k for k in known.constants if k != "pauses")
        if same and all(rule.constants[k] == known.constants[k] for k in constants):
            decays_alike = kernel is _adam or not switches["decoupled_weight_decay"]
            plain = bound.state_dtype == "float32" and not bound.clips_values
            return kernel if decays_alike and plain else None
    return None


class NativePart(JoinedPart):
    """For float32 parameters in row-major order. Skipping goes into the kernel's `found_inf`.

    Its `grad_scale` would overwrite the gradients, so a scaled copy is made instead.
    """

    engine = "torch"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A watch accepts the usual step far sooner than the array engine's checks do.
        self._watch, self._like_params = map(self.library.watch, (self.arrays(), self.params))
        self._all_rows = _by_group(range(len(self.members)), self.members)
        self._versions: list[int] = []
        self._counts = self.sums.new_zeros(len(self.members))
        self._narrow_counts = self._counts.float()
        self._steps = self._narrow_counts.unbind()

    def is_current(self) -> bool:
        return self._watch(arrays := self.arrays()) is not None or (
            super().is_current() and all(map(Tensor.is_contiguous, arrays))
        )

    def bind_grads(self, grads: Sequence[Array | None]) -> None:
        self.held, self._rows = grads, self._all_rows
        if self._like_params(grads) is None:
            super().bind_grads(grads)
            # Before 2.5 a kernel refuses another stride even on an axis of length 1.
            self.held = [
                x if x is None else x.contiguous().as_strided(param.shape, param.stride())
                for x, param in zip(self.held, self.params, strict=True)
            ]
            given = (row for row, grad in enumerate(grads) if grad is not None)
            self._rows = _by_group(given, self.members)

    def update(self, settings: Sequence[Settings], scale: Array) -> None:
        values = {group: self._values(settings[group]) for group in self._rows}
        if not all(values.values()):
            super().update(settings, scale)
            return
        when, scale, kernel = self.here(self.when), self.here(scale), native_kernel(self.bound)
        assert kernel is not None
        found_inf = None if when is True else (~when).float()
        arrays, count = self.arrays(), len(self.members)
        params, *slots = (arrays[i : i + count] for i in range(0, len(arrays), count))
        by_name = dict(zip(self.slots, slots, strict=True))
        self._count(by_name[STEP], when)
        columns = [params, self.held, *(by_name[name] for name in self.bound.present)]
        for group, rows in self._rows.items():
            h: Any = values[group]
            lr = scalar(h.lr, self.device, torch.float32) if torch.is_tensor(h.lr) else h.lr
            common = {"lr": lr, "weight_decay": h.weight_decay, "maximize": h.maximize}
            for own, (weights, grads, *moments) in self._lots(rows, columns, scale):
                named = dict(zip(self.bound.present, moments, strict=True))
                steps = _picked(self._steps, own)
                kernel(
                    h, weights, grads, named, steps, **common, grad_scale=None, found_inf=found_inf
                )
            self.library.written(_picked(params, rows))

    def _values(self, settings: Settings) -> Values | None:
        """A group's options, unless the kernel cannot take them."""
        h = Values(**settings.options | settings.named_numbers())
        if any(torch.is_tensor(x) for name, x in vars(h).items() if name != "lr"):
            return None
        if self.bound.present and not getattr(h, "momentum", 1):
            return None
        return None if getattr(h, "dampening", 0) else h

    def _count(self, counters: list[Tensor], when: Array) -> None:
        """Count this update, also in `_steps`: the kernels take their counts in float32."""
        rows = [row for own in self._rows.values() for row in own]
        added = 1 if when is True else when.to(self._counts.dtype)
        in_step = self._rows is self._all_rows and _versions(counters) == self._versions
        in_step &= not is_capturing()  # A replay cannot notice that they were written to.
        torch._foreach_add_(_picked(counters, rows), added if when is True else [added] * len(rows))
        if in_step:
            self._counts.add_(added)
        else:
            self._counts.copy_(torch.stack(counters))
        self._narrow_counts.copy_(self._counts)
        self._versions = _versions(counters)

    def _lots(
        self, rows: list[int], columns: list[Any], scale: Array
    ) -> Iterator[tuple[list[int], list[Any]]]:
        """Each call's rows, and their parameters, scaled gradients and slots."""
        rows = [row for row in rows if self.sizes[row]] if 0 in self.sizes else rows
        if not torch.is_tensor(scale) and scale == 1:
            if rows:
                yield rows, [_picked(column, rows) for column in columns]
            return
        factor = scale.float() if torch.is_tensor(scale) else scale
        for lot in self._within_scratch(rows, columns):
            own, params, grads, *slots = map(list, zip(*lot, strict=True))
            each = [factor[row] for row in own] if getattr(factor, "ndim", 0) else factor
            yield own, [params, list(torch._foreach_mul(grads, each)), *slots]

    def _within_scratch(self, rows: list[int], columns: list[Any]) -> Iterator[list[Any]]:
        """Lists of `(row, param, grad, *slots)`, in which a large tensor comes in pieces."""
        lot: list[Any] = []
        size = 0
        for row in rows:
            whole = [column[row] for column in columns]
            split = (x.view(-1).split(SCRATCH) for x in whole)
            for piece in zip(*split, strict=True) if self.sizes[row] > SCRATCH else [whole]:
                if lot and size + piece[0].numel() > SCRATCH:
                    yield lot
                    lot, size = [], 0
                lot.append((row, *piece))
                size += piece[0].numel()
        if lot:
            yield lot


def _by_group(rows: Iterable[int], members: Sequence[Member]) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for row in rows:
        found.setdefault(members[row].group, []).append(row)
    return found


def _picked(column: Sequence[Any], rows: list[int]) -> list[Any]:
    return [*map(column.__getitem__, rows)]


def _versions(counters: list[Tensor]) -> list[int]:
    """What changes when a counter is written to or replaced."""
    return [*map(id, counters), *map(attrgetter("_version"), counters)]
