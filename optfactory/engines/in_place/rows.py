"""Parts that update only the rows which a sparse gradient lists."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.core.hyperparameters import Settings
from optfactory.core.slots import STEP, started_name, working_dtype
from optfactory.core.units import UnitClip
from optfactory.engines.in_place.library import Library, Rows
from optfactory.engines.in_place.part import Part, Scale
from optfactory.rules import Array


class RowsPart(Part):
    """One parameter, under a rule that takes no sums. `held` has its gradient's `Rows`."""

    library: Library
    held: Sequence[Rows]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._late = [name for name, spec in self.slots.items() if spec.weights]

    def coalesced(self, rows: Rows) -> Rows:
        """Each row once, in the dtype that the engine reads."""
        rows = self.library.coalesced(rows)
        values = self.library.conform(rows.values, rows.values, self.grad_dtype, False)
        return rows._replace(values=values)

    def plain_powers(self, p: float) -> NDArray[np.float64]:
        values = self.coalesced(self.held[0]).values
        return np.zeros(1) if 0 in values.shape else np.array(self.library.powers([values], p))

    def rows_to_clip(self) -> Sequence[int]:
        return ()

    def clip_units(self, clip: UnitClip) -> None:
        xp, dtype, rows = self.library.xp, working_dtype(self.dtype), self.coalesced(self.held[0])
        grad, weights = (xp.astype(x, dtype) for x in (rows.values, self.params[0][rows.selector]))
        clipped = clip.clipped(xp, self.members[0].layout, grad, weights, sum_over)
        self.bind_grads([self.library.as_rows(rows._replace(values=clipped))])

    def reduce(self, level: int, settings: Sequence[Settings], scale: Scale) -> None:
        """There is no reading pass."""

    def update(self, settings: Sequence[Settings], scale: Scale) -> None:
        state = self.members[0].state
        for name in self._late:  # The first update starts such a slot in all rows.
            if not float(state[started_name(name)]):
                self.library.assign([state[name]], self.params[0])
        self.update_rows(settings, scale)

    @abstractmethod
    def update_rows(self, settings: Sequence[Settings], scale: Scale) -> None:
        """Update the listed rows, and the parameter's counters."""


class GatheredPart(RowsPart):
    """Copies the rows out, lets an ordinary part of some `kind` update them, and puts them back."""

    def __init__(self, kind: type[Part], *arguments: Any) -> None:
        self._kind, self.engine, self.counts_on_device = kind, kind.engine, kind.counts_on_device
        super().__init__(*arguments)
        self._described = self.library.describe(self.arrays())

    def is_current(self) -> bool:
        try:
            return bool(self.library.describe(self.arrays()) == self._described)
        except AttributeError:  # A slot was removed, or holds something else.
            return False

    def bind_grads(self, grads: Sequence[Any]) -> None:
        self.held = [self.coalesced(grads[0])]

    def update_rows(self, settings: Sequence[Settings], scale: Scale) -> None:
        (member,), (rows,) = self.members, self.held
        index, leading = rows.selector, rows.shape[: len(rows.indices)]
        tables: dict[str, Array] = {}
        for name, spec in self.slots.items():
            if spec.scope == "element":
                tables[name] = member.state[name]
            elif spec.scope == "block":  # Each row has blocks of its own.
                tables[name] = member.state[name].reshape(*leading, -1)
        copies = {name: table[index] for name, table in tables.items()}
        blocks = {k: x.reshape(-1) for k, x in copies.items() if self.slots[k].scope == "block"}
        own = member._replace(param=member.param[index], state=member.state | copies | blocks)
        part = self._kind(self.library, self.bound, [own], self.dtype, self.grad_dtype)
        part.when = self.when
        part.bind_grads([rows.values])
        part.update(settings, scale)
        for name, table in tables.items():
            table[index] = copies[name]
        if self.bound.counter == STEP:  # A window's sum leaves the parameter alone.
            member.param[index] = own.param


def sum_over(x: Array, axes: tuple[int, ...]) -> Array:
    return x.sum(axes, keepdims=True)
