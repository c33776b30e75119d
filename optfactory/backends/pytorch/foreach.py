"""Run a recorded formula in few `_foreach` calls: in place, and with products folded into sums.

Each call is a pass over memory, and each new tensor costs about as much again.

Uses private interfaces: `torch._foreach_*`, on which torch.optim is built too.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optfactory.backends.pytorch.batch import Batch, cast, fitted

Tensors = Sequence[Tensor]
_LARGEST_FACTOR = 1e30
"""PyTorch refuses a folded factor that overflows the tensors' dtype."""
_LEAST_DECAY = 4
"""In machine epsilons. Added to the weights by itself, a smaller decay would be rounded away."""


def write(params: Tensors, increment: Batch | None, slots: Sequence[tuple[Tensors, Batch]]) -> None:
    """As `Library.write`, for the results that are batches."""
    evaluation = _Evaluation([increment, *(new for _, new in slots)], slots, _working(params))
    if increment is not None:
        increment, decay = evaluation.without_decay(increment, params)
        name, operands, factor = evaluation.term(increment)
        addends = list(map(evaluation.number, operands))
    results = [(stored, evaluation.value(new)) for stored, new in slots]
    if increment is not None and params[0].element_size() == 2:
        # On a GPU, only a copy mixes dtypes in one kernel.
        wide = cast(params, torch.float32)
        _add(name + "_", wide, addends, factor)
        torch._foreach_copy_(list(params), wide)
    elif increment is not None:
        if decay:  # Not a product with `1 + decay`, whose rounding would bias every weight alike.
            _add("add_", params, [params], decay)
        _add(name + "_", params, addends, factor)
    for stored, new in results:
        if new is not stored:
            torch._foreach_copy_(list(stored), new)


def evaluated(batch: Batch) -> Tensors:
    """The batch's tensors. Nothing that it reads is overwritten."""
    leaf = batch
    while leaf.operands:
        leaf = next(operand for operand in leaf.operands if isinstance(operand, Batch))
    return list(_Evaluation([batch], [], _working(leaf.tensors)).number(batch))


def _working(tensors: Tensors) -> torch.dtype:
    return torch.float64 if tensors[0].dtype == torch.float64 else torch.float32


def _add(name: str, base: Tensors, addends: list[Any], factor: float) -> Any:
    keyword = "alpha" if len(addends) == 1 else "value"
    return getattr(torch, f"_foreach_{name}")(base, *addends, **{keyword: factor})


class _Evaluation:
    """Computes each batch once. It goes by `id`, since comparing batches records a comparison."""

    def __init__(
        self, results: list[Any], slots: Sequence[tuple[Tensors, Batch]], dtype: torch.dtype
    ) -> None:
        self._dtype = dtype
        self._values: dict[int, Tensors] = {}
        self._uses: Counter[int] = Counter()
        pending = list(results)
        while pending:
            if isinstance(batch := pending.pop(), Batch):
                self._uses[id(batch)] += 1
                pending += batch.operands if self._uses[id(batch)] == 1 else ()
        self._waiting = dict(self._uses)
        self._homes = {id(new): stored for stored, new in slots}
        self._temporaries: set[int] = set()

    def without_decay(self, increment: Batch, params: Tensors) -> tuple[Batch, float]:
        """Split off a multiple of the weights, if that can be added to them first, in place."""
        if self._is_private(increment) and increment.op == "add" and params[0].element_size() > 2:
            step, last = increment.operands
            if isinstance(last, Batch):
                weights, decay = self._unscaled(last)
                registers = abs(decay) >= _LEAST_DECAY * torch.finfo(self._dtype).eps
                reads_weights = any(x.tensors is params for x in self.term(step)[1])
                if weights.tensors is params and registers and not reads_weights:
                    return step, decay
        return increment, 0.0

    def term(self, batch: Batch) -> tuple[str, list[Batch], float]:
        """The call that adds this batch to another, with its operands and factor."""
        batch, factor = self._unscaled(batch)
        name, operands = "add", [batch]
        if self._is_private(batch) and batch.op in ("mul", "div"):
            if all(isinstance(operand, Batch) for operand in batch.operands):
                first, own = self._unscaled(batch.operands[0])
                if abs(factor * own) < _LARGEST_FACTOR:
                    name, operands = f"addc{batch.op}", [first, batch.operands[1]]
                    factor *= own
        return name, operands, factor

    def _unscaled(self, batch: Batch) -> tuple[Batch, float]:
        factor = 1.0
        while self._is_private(batch) and batch.op == "mul":
            operand, number = batch.operands
            if isinstance(number, Batch) or not abs(factor * number) < _LARGEST_FACTOR:
                break
            batch, factor = operand, factor * number
        return batch, factor

    def _is_private(self, batch: Batch) -> bool:
        return self._uses[id(batch)] == 1

    def value(self, batch: Any, home: Tensors | None = None) -> Any:
        """The batch's tensors. `home` is the slot that it leads to, which it may overwrite."""
        if not isinstance(batch, Batch):
            return batch
        if not batch.operands:
            return batch.tensors
        if id(batch) not in self._values:
            home = self._homes.get(id(batch), home if self._is_private(batch) else None)
            self._values[id(batch)] = self._compute(batch, home)
        return self._values[id(batch)]

    def number(self, batch: Any, home: Tensors | None = None) -> Any:
        """The `value` as an operand of arithmetic: a comparison's is 1 or 0."""
        value = self.value(batch, home)
        if not isinstance(batch, Batch):
            return fitted(value, self._dtype)
        return cast(value, self._dtype) if value[0].dtype == torch.bool else value

    def _compute(self, batch: Batch, home: Tensors | None) -> Any:
        if callable(batch.op):  # Its result may be its operand, so neither is ever overwritten.
            return batch.op(*map(self.value, batch.operands))
        name, (base, *others), factor = batch.op, batch.operands, None
        if name == "add" and isinstance(others[0], Batch):
            base, addend = sorted(batch.operands, key=lambda x: self._merit_as_addend(x, home))
            name, others, factor = self.term(addend)
            if name == "add" and self._is_average(base, others[0], factor):
                return self._average(batch, self._unscaled(base)[0], others[0], factor, home)
        elif name == "mul" and not isinstance(others[0], Batch):
            inner, own = self._unscaled(base)
            if 1 / _LARGEST_FACTOR < abs(own * others[0]) < _LARGEST_FACTOR:
                base, others = inner, [own * others[0]]
        # The others go first: they may still need what the base is about to overwrite.
        arguments = [self.number(operand) for operand in others]
        tensors = self.number(base, home)
        in_place = self._may_overwrite(base, tensors, home, arguments)
        name = f"{name}_" if in_place else name
        if factor is None:
            result = getattr(torch, f"_foreach_{name}")(tensors, *arguments)
        else:
            result = _add(name, tensors, arguments, factor)
        return self._settled(batch, (base, *others), tensors if in_place else result, home)

    def _is_average(self, base: Batch, end: Batch, share: float) -> bool:
        """Whether `base + share * end` is a `lerp`.

        An average of powers is left as it is. Those overflow, and `lerp` turns infinity into NaN.
        """
        is_power = end.op == "pow" or (end.op == "mul" and isinstance(end.operands[1], Batch))
        return 0 < share < 1 and abs(self._unscaled(base)[1] + share - 1) < 1e-15 and not is_power

    def _average(
        self, batch: Batch, start: Batch, end: Batch, share: float, home: Tensors | None
    ) -> Any:
        ends, starts = self.number(end), self.number(start, home)
        if starts[0].dtype != ends[0].dtype:
            result = _add("add", torch._foreach_mul(starts, 1 - share), [ends], share)
        elif self._may_overwrite(start, starts, home, [ends]):
            torch._foreach_lerp_(result := starts, ends, share)
        else:
            result = torch._foreach_lerp(starts, ends, share)
        return self._settled(batch, (start, end), result, home)

    def _settled(self, batch: Batch, operands: Sequence[Any], result: Any, home: Any) -> Any:
        for operand in operands:
            self._release(operand)
        if result is not home:
            self._temporaries.add(id(batch))
        return result

    def _merit_as_addend(self, batch: Batch, home: Tensors | None) -> int:
        """The calls that folding it would save. What can be updated in place is the better base."""
        _, operands, factor = self.term(batch)
        while batch.operands and isinstance(batch.operands[0], Batch) and self._is_private(batch):
            batch = batch.operands[0]
        return 0 if batch.tensors is home else len(operands) + (factor != 1)

    def _may_overwrite(self, base: Batch, tensors: Any, home: Any, arguments: list[Any]) -> bool:
        dtypes = {x[0].dtype for x in (tensors, *arguments) if isinstance(x, list | tuple)}
        is_writable = tensors is home or id(base) in self._temporaries
        return is_writable and len(dtypes) == 1 and self._waiting[id(base)] == 1

    def _release(self, batch: Any) -> None:
        if isinstance(batch, Batch):
            self._waiting[id(batch)] -= 1
            if not self._waiting[id(batch)]:
                self._values.pop(id(batch), None)
