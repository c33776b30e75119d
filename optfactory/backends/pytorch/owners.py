"""Share out a matrix rule's DTensors, so that each is updated by one rank: its owner.

State stays sharded between steps, so checkpoints do not depend on who owned what.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optfactory.backends.pytorch.exchange import Exchange, buffer_bytes, gathering_order
from optfactory.core.bound_rule import BoundRule, Named
from optfactory.core.contract import outline
from optfactory.core.hyperparameters import Settings
from optfactory.engines.in_place.array import TEMPORARY_BYTES, ArrayPart, Portion
from optfactory.engines.in_place.device.array import DeviceArrayPart
from optfactory.engines.in_place.part import Part, Scale
from optfactory.engines.in_place.planning import Choice, Engines
from optfactory.rules import Array


def rounds(
    costs: Mapping[int, float], sizes: Mapping[int, int], ranks: int, limit: int
) -> Iterator[dict[int, int]]:
    """Give each job to the least busy rank, the costliest first. Yield each round's ranks by job.

    In one round, a rank gets one job, or jobs whose sizes stay within the limit.
    """
    owners: dict[int, int] = {}
    loads, held = np.zeros((2, ranks))
    for job in sorted(costs, key=lambda job: (-costs[job], job)):
        rank = int(loads.argmin())
        if held[rank] and held[rank] + sizes[job] > limit:
            yield owners
            owners, rank = {}, 0
            loads, held = np.zeros((2, ranks))
        owners[job] = rank
        loads[rank] += costs[job]
        held[rank] += sizes[job]
    if owners:
        yield owners


class OwnedPart(ArrayPart):
    """An owner gathers a parameter with its gradient and state, updates it, and sends it back."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._routes = {
            row: (param.device_mesh, order)
            for row, param in enumerate(self.params)
            if hasattr(param, "placements") and (order := gathering_order(param)) is not None
        }
        self._gathered: dict[int, tuple[list[Any], list[Any], dict[str, list[Any]]]] = {}

    def update(self, settings: Sequence[Settings], scale: Scale) -> None:
        jobs: dict[Any, dict[int, list[Any]]] = {}
        for rows, *arguments in self._alike(settings, scale) if self._routes else ():
            for row in filter(self._routes.__contains__, rows):
                jobs.setdefault(self._routes[row], {})[row] = arguments
        grads = self.held
        self.held = [None if row in self._routes else grad for row, grad in enumerate(grads)]
        try:
            super().update(settings, scale)
        finally:
            self.held = grads
        for (mesh, order), own in jobs.items():
            costs, sizes = ({row: f(row) for row in own} for f in (self._cost, self._size))
            for owners in rounds(costs, sizes, mesh.size(), TEMPORARY_BYTES):
                try:
                    self._update_round(mesh, order, owners, own)
                finally:
                    self._gathered = {}

    def _cost(self, row: int) -> int:
        """The multiplications in a product of the matrix with its transpose."""
        shape = self.params[row].shape[self._layouts[row].stack :]
        return self.sizes[row] * min(math.prod(shape[:1]), math.prod(shape[1:])) + 1

    def _size(self, row: int) -> int:
        grads, params, stored = super()._operands(Portion([row]))
        return sum(buffer_bytes(x) for (x,) in (grads, params, *stored.values()))

    def _update_round(
        self, mesh: Any, order: Sequence[int], owners: dict[int, int], jobs: dict[int, list[Any]]
    ) -> None:
        exchange = Exchange(mesh, order, self.params[min(owners)].device)
        for row, rank in owners.items():
            owner = [int(index) for index in np.unravel_index(rank, mesh.shape)]
            (grad,), (param,), stored = super()._operands(Portion([row]))
            # Counters are often on the host, where sending them would wait for the device.
            counted = self.bound.counted(scalars := jobs[row][1])
            grad, param = exchange.add(grad, owner, returns=False), exchange.add(param, owner)
            slots = {k: [exchange.add(x, owner)] for k, (x,) in stored.items() if k not in counted}
            if param is None:
                self._count(counted, scalars, stored)
            else:
                self._gathered[row] = [grad], [param], stored | slots
        exchange.gather()
        with np.errstate(all="ignore"):
            for row in self._gathered:
                self._in_floats_or_ieee(self._update, Portion([row]), *jobs[row])
        exchange.scatter()

    def _count(self, counted: dict[str, Array], scalars: Named, stored: Named) -> None:
        """Advance the counters of a parameter that another rank updates."""
        for name, new in self.gated((0.0, counted), scalars)[1].items():
            self.library.assign(stored[name], new)

    def _operands(self, portion: Portion) -> tuple[list[Any], list[Any], dict[str, list[Any]]]:
        return self._gathered.get(portion.rows[0]) or super()._operands(portion)


class DeviceOwnedPart(DeviceArrayPart, OwnedPart):
    """An `OwnedPart` with the counters and the decision to skip on the device."""


_OWNED: dict[type[Part], type[Part]] = {ArrayPart: OwnedPart, DeviceArrayPart: DeviceOwnedPart}


@dataclass(frozen=True)
class OwningEngines(Engines):
    """Chooses as the `usual` engines do, but shares out the work of a rule on whole tensors."""

    usual: Engines

    def choose(self, *arguments: Any) -> Choice:
        return self.usual.choose(*arguments)

    def array_kind(self, bound: BoundRule, dtype: str) -> type[Part]:
        kind = self.usual.array_kind(bound, dtype)
        # Every rank needs the new value of a shared slot, and only the rule can give it.
        return kind if outline(bound).local or bound.shared else _OWNED[kind]
