"""What an eager backend hands to the executor, and what an engine must do with it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import BoundRule
from optfactory.core.contract import outline
from optfactory.core.hyperparameters import Settings
from optfactory.core.program import SIZE, first_sum
from optfactory.core.units import UnitClip
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array

Scale: TypeAlias = float | NDArray[np.float64]
"""The factor on every gradient, or on each."""


class GroupTensors(NamedTuple):
    """One parameter group's tensors for one step.

    If `grads[i]` is None, parameter `i` and its state are left unchanged. `layouts` describes, by
    name, at least the parameters that are transposed or stacked. `whole_sizes` has, by name, the
    size of each parameter of which these tensors are one shard. `live` has the numbers that the
    device knows better than `settings`: each is a factor on a tensor, or on a schedule's key.
    """

    settings: Settings
    names: Sequence[str]
    params: Sequence[Array]
    grads: Sequence[Array | None]
    states: Sequence[dict[str, Array]]
    layouts: Mapping[str, ParameterInfo] = {}
    whole_sizes: Mapping[str, int] = {}
    live: Mapping[str, tuple[Array | str, float]] = {}


class Member(NamedTuple):
    """One parameter of a part. `group` is the position of its `GroupTensors`."""

    name: str
    group: int
    param: Array
    state: dict[str, Array]
    layout: ParameterInfo | None
    whole_size: int | None


class Part(ABC):
    """Parameters of one bound rule, dtype and device, which one engine updates together.

    `sums` has a row for each, laid out as `program.SIZE` says. The executor fills in the shared
    slots, and completes the sums that reach beyond this part.
    """

    engine: str
    counts_on_device = False
    when: Array = True
    """On a device, the condition on which `update` changes anything. The executor sets it."""

    def __init__(
        self, library: Any, bound: BoundRule, members: list[Member], dtype: str, grad_dtype: str
    ) -> None:
        self.library, self.bound, self.members = library, bound, members
        self.dtype, self.grad_dtype = dtype, grad_dtype
        self.params = [member.param for member in members]
        self.slots, self.outline = bound.slots(dtype), outline(bound)
        self.sizes = [math.prod(param.shape) for param in self.params]
        self.sums = np.zeros((len(members), first_sum(bound) + len(self.outline.reductions)))
        self.shards = [row for row, member in enumerate(members) if member.whole_size is not None]
        self.sums[:, SIZE] = [
            max(member.whole_size or size, 1)
            for member, size in zip(members, self.sizes, strict=True)
        ]
        counters = [name for name, spec in self.slots.items() if spec.scalar]
        for member in members:
            library.place_counters(member.state, counters, member.param, self.counts_on_device)
        held = [(m.state, name) for name in self.slots for m in members if name in m.state]
        self._holders = [state for state, _ in held]
        self._keys = [name for _, name in held]

    def arrays(self) -> list[Array]:
        """The parameters, then each slot's arrays in turn, as the states hold them now."""
        return [*self.params, *map(dict.get, self._holders, self._keys)]

    @abstractmethod
    def is_current(self) -> bool:
        """Whether the parameters and state are still as they were when the part was made."""

    def follow(self) -> list[int] | None:
        """Become current if the arrays have only moved, and list the members whose parameter did.

        None means that more has changed, and the part must be made again.
        """
        return None

    @abstractmethod
    def bind_grads(self, grads: Sequence[Array | None]) -> None:
        """Check this step's gradients, and hold them in `held` until the step ends."""

    held: Sequence[Array | None] = ()

    def grad_powers(self, p: float) -> NDArray[np.float64]:
        """Each gradient's sum of `|g|**p`, or its largest `|g|` when `p` is infinite."""
        return self.plain_powers(p)

    def plain_powers(self, p: float) -> NDArray[np.float64]:
        """The same, without a kernel."""
        powers, grads = np.zeros(len(self.members)), self.held
        if rows := [row for row, x in enumerate(grads) if x is not None and self.sizes[row]]:
            powers[rows] = self.library.powers([grads[row] for row in rows], p)
        return powers

    def rows_to_clip(self) -> Sequence[int]:
        """The members whose gradients must come clipped by unit, as `clip_units` leaves them."""
        return range(len(self.members))

    def clip_units(self, clip: UnitClip) -> None:  # noqa: B027
        """Clip the other members' gradients as this step's passes read them."""

    @abstractmethod
    def reduce(self, level: int, settings: Sequence[Settings], scale: Scale) -> None:
        """Put this reading pass's sums in `sums`, with 0 where there is no gradient."""

    @abstractmethod
    def update(self, settings: Sequence[Settings], scale: Scale) -> None:
        """Update the parameters that have a gradient. `settings` goes by `Member.group`."""
