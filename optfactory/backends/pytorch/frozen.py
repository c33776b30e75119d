"""Find the frozen parameters whose gradients `zero_grad` must clear.

Left alone, those add up, and spoil a norm that the user takes over the whole model. But another
optimizer may train such a parameter, and need its gradient still. PyTorch keeps no list of
optimizers, so the garbage collector is asked, and again whenever a parameter has a new holder.
"""

import gc
import sys
import weakref
from collections.abc import Sequence

import torch


class Orphans:
    """The frozen parameters that no optimizer trains."""

    def __init__(self) -> None:
        self._counts: set[int] = set()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def among(self, frozen: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Those of these parameters that have a gradient, and are in no optimizer's groups."""
        count = sum(map(sys.getrefcount, frozen))
        waiting = [param for param in frozen if param.grad is not None]
        if not waiting:
            return []
        if count not in self._counts:
            self._counts.add(count)
            found = (x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer))
            self._optimizers = weakref.WeakSet(found)
        groups = (group for x in self._optimizers for group in vars(x).get("param_groups", ()))
        trained = {id(param) for group in groups for param in group["params"]}
        return [param for param in waiting if id(param) not in trained]
