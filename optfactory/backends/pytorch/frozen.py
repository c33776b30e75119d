"""Find the frozen parameters whose gradients `zero_grad` must clear.

Left alone, those add up, and spoil a norm that the user takes over the whole model. But another
optimizer may train such a parameter, and need its gradient still. PyTorch keeps no list of
optimizers, so the garbage collector is asked, and again whenever a parameter has a new holder.

Uses private interfaces: CPython's list of objects, and its reference counts.
"""

import gc
import math
import sys
import weakref
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch

from optfactory.backends.pytorch.groups import params_of

OPTIMIZERS: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
"""The optimizers that have been built or found. `gc.freeze` would hide them from a search."""


class Orphans:
    """The frozen parameters that no optimizer trains."""

    def __init__(self) -> None:
        self._built, self.stepped = perf_counter(), math.inf
        self._counts: set[int] = set()

    def among(self, frozen: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Those of these parameters that have a gradient, and are in no optimizer's groups."""
        count = sum(map(sys.getrefcount, frozen))
        waiting = [param for param in frozen if param.grad is not None]
        if not waiting:
            return []
        if count not in self._counts:
            self._counts.add(count)
            found = (x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer))
            OPTIMIZERS.update(found)
        groups = (group for x in OPTIMIZERS if self._is_in_use(x) for group in _groups(x))
        trained = set(map(id, params_of(groups)))
        return [param for param in waiting if id(param) not in trained]

    def _is_in_use(self, optimizer: torch.optim.Optimizer) -> bool:
        """A run that last stepped before this one was built belongs to an earlier stage."""
        run = vars(optimizer).get("_run")
        return bool(getattr(run, "orphans", self).stepped > self._built)


def _groups(optimizer: torch.optim.Optimizer) -> Any:
    return vars(optimizer).get("param_groups", ())
