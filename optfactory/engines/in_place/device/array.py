"""The array engine, where counters and the decision to skip are on the device.

Uses private interfaces: a tensor's `_version`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from optfactory.core.bound_rule import Named
from optfactory.core.hyperparameters import Settings
from optfactory.engines.in_place.array import ArrayPart
from optfactory.engines.in_place.compact_part import CompactArrayPart
from optfactory.engines.in_place.device.part import DevicePart
from optfactory.engines.in_place.device.vectors import indices, is_capturing, scalar
from optfactory.errors import EngineError
from optfactory.rules import Array, Namespace, Update


class DeviceArrayPart(DevicePart, ArrayPart):
    """The host cannot read the counters, but knows which are equal: those with one history.

    Parameters that have had their gradients on the same steps are still updated together.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        narrow = self.xp.astype

        def astype(x: Array, dtype: str) -> Array:
            """A choice between two numbers stays in double, as it would on the host."""
            stays = dtype == "float32" and x.ndim == 0 and x.dtype == torch.float64
            return x if stays else narrow(x, dtype)

        self.xp = self.xp.with_functions(astype=astype, cond=_cond)
        self._stamps: list[tuple[int, int]] = []
        # A rule's own scalar slot may depend on its tensor.
        own = set(self._counters) & self.bound.rule.state.keys()
        self._never_alike = bool(own) and not self.outline.pointwise

    def _scalar_slots(self) -> list[Any]:
        return [member.state[name] for member in self.members for name in self._counters]

    def _stamp(self) -> list[tuple[int, int]]:
        return [(id(slot), slot._version) for slot in self._scalar_slots()]

    def accept_counters(self) -> None:
        """Say that counters which were equal still are, so that they need not be read."""
        self._stamps = self._stamp()

    def _alike(self, settings: Sequence[Settings], scale: Array) -> Iterator[tuple[Any, ...]]:
        if self._stamp() != self._stamps:  # They are new, or someone else has written to them.
            counts = torch.stack(self._scalar_slots()).reshape(len(self.members), -1).tolist()
            self._histories = _numbered(map(tuple, counts))
            self.accept_counters()
        apart, scale = self._never_alike or _is_vector(scale), self.here(scale)
        alike: dict[tuple[Any, ...], list[int]] = {}
        for row, member in enumerate(self.members):
            if self.held[row] is not None:
                key = self._kinds[row], member.group, self._histories[row], row if apart else None
                alike.setdefault(key, []).append(row)
        shared = dict(zip(self.bound.shared, self.sums[0, 1:].clone(), strict=False))
        for (_, group, *_), rows in alike.items():
            # Copies, since the first batch overwrites the counters that later ones need.
            state = self.members[rows[0]].state
            scalars = {name: state[name].clone() for name in self._counters} | shared
            numbers = {k: self.here(x) for k, x in settings[group].named_numbers().items()}
            yield rows, numbers, scalars, scale[rows[0]] if _is_vector(scale) else scale

    def update(self, settings: Sequence[Settings], scale: Array) -> None:
        super().update(settings, scale)
        stepped = (grad is not None for grad in self.held)
        self._histories = _numbered(zip(self._histories, stepped, strict=True))
        self.accept_counters()

    def _numbers(self, row: int, xp: Namespace) -> list[Any]:
        return list(self.sums[row].clone())

    def set_sums(self, rows: list[int], column: int, values: Array) -> None:
        self.sums[indices(rows, self.device), column] = scalar(values, self.device)

    def gated(self, update: Update, state: Named) -> Update:
        if self.when is True:
            return update
        (increment, changed), when, where = update, self.here(self.when), self.xp.where
        # Adding -0.0 changes no bit of any weight.
        return where(when, increment, -0.0), {
            k: where(when, x, state[k]) for k, x in changed.items()
        }

    def grad_powers(self, p: float) -> Any:
        powers = self.sums.new_zeros(len(self.members))
        if rows := [row for row, x in enumerate(self.held) if x is not None and self.sizes[row]]:
            norms = self.library.norms([self.held[row] for row in rows], p)
            powers[indices(rows, self.device)] = norms if math.isinf(p) else norms**p
        return powers


class JoinedPart(DeviceArrayPart, CompactArrayPart):
    """`_foreach` calls take no condition, so a batch is joined into one tensor."""


def _cond(condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if is_capturing():
        raise EngineError("The rule does other work on some steps, which a CUDA graph cannot.")
    return if_true() if condition else if_false()


def _is_vector(x: Array) -> bool:
    return torch.is_tensor(x) and x.ndim > 0


def _numbered(keys: Any) -> list[int]:
    """Equal numbers for equal keys."""
    numbers: dict[Any, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
