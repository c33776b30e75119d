"""How parameters are batched, and which arrays hold their state."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from optfactory.engines.formula import ACCUMULATION, Formula, formula_for, working_dtype
from optfactory.engines.traced.operands import ArrayFunctions
from optfactory.recipe.groups import Group, members
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array, Slot

SMALL = 16384
"""Up to this many values, copying a tensor into a pack costs less than its own kernels."""
MANY = 16
"""The fewest small tensors worth packing."""

COUNTERS = ("step", "micro_batches", "updates", "skips")


@dataclass(frozen=True)
class StateSpec:
    """One array of state. With a `position`, it is shaped and sharded like that parameter."""

    shape: tuple[int, ...]
    dtype: str
    initial: float
    slot: str
    position: int | None = None


@dataclass(frozen=True)
class Block:
    """What a formula runs on: one parameter, or small ones packed into the rows of one matrix.

    `positions` index the model's parameters, and `seats` their batch's vectors.
    """

    key: str
    positions: tuple[int, ...]
    seats: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]

    @property
    def packed(self) -> bool:
        return len(self.positions) > 1

    @cached_property
    def _width(self) -> int:
        return math.gcd(*map(math.prod, self.shapes))

    @cached_property
    def _rows(self) -> list[int]:
        return [math.prod(shape) // self._width for shape in self.shapes]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self._rows), self._width) if self.packed else self.shapes[0]

    def join(self, functions: ArrayFunctions, arrays: Sequence[Array]) -> Array:
        if not self.packed:
            return arrays[0]
        return functions.concatenate([functions.reshape(x, (-1, self._width)) for x in arrays])

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Each packed parameter's first row; for one alone, its seat."""
        return (0, *accumulate(self._rows[:-1])) if self.packed else self.seats

    def split(
        self, functions: ArrayFunctions, array: Array, starts: Sequence[Array]
    ) -> list[Array]:
        if not self.packed:
            return [array]
        return [
            functions.reshape(functions.rows(array, start, count), shape)
            for start, count, shape in zip(starts, self._rows, self.shapes, strict=True)
        ]

    def pick(self, functions: ArrayFunctions, starts: Sequence[Array], vector: Array) -> Array:
        """This block's elements of a batch's vector, shaped to broadcast against it."""
        if not self.packed:
            return functions.reshape(functions.rows(vector, starts[0], 1), ())
        seats = functions.asarray(np.repeat(self.seats, self._rows), "int32")
        return functions.reshape(functions.take(vector, seats), (-1, 1))


@dataclass(frozen=True)
class Batch:
    """Parameters of one group and dtype. Each scalar slot is one vector, with a seat for each."""

    key: str
    group: Group
    formula: Formula
    dtype: str
    positions: tuple[int, ...]
    blocks: tuple[Block, ...]
    slots: dict[str, Slot]

    def specs(self, infos: Sequence[ParameterInfo], wide: str) -> Iterator[tuple[str, StateSpec]]:
        working = working_dtype(self.dtype)
        for name, slot in self.slots.items():
            initial = self.formula.initial_value(slot, self.group.optimizer.options)
            if slot.scalar:
                dtype = "int32" if name in COUNTERS else wide
                yield f"{self.key}:{name}", StateSpec((len(self.positions),), dtype, initial, name)
                continue
            for block in self.blocks:
                first = block.positions[0]
                shape = (
                    slot.shape(infos[first].canonical_shape or ()) if slot.shape else block.shape
                )
                like = None if slot.shape or block.packed else first
                if shape is not None:
                    yield f"{block.key}:{name}", StateSpec(shape, working, initial, name, like)


def make_batches(
    recipe: Recipe,
    infos: Sequence[ParameterInfo],
    dtypes: Sequence[str],
    groups: Sequence[Group | None],
    apart: Collection[int],
) -> list[Batch]:
    """Batch the parameters that are not frozen. Those at the positions `apart` are not packed."""
    kind = recipe.clip and recipe.clip.kind
    limit = recipe.clip.limit if recipe.clip and kind == "value" else None
    batches: list[Batch] = []
    for group, everyone in members(groups).items():
        scheduled = group.follows & recipe.schedules.keys()
        formula = formula_for(group.optimizer.rule, group.optimizer.options, scheduled, limit)
        packs = formula.elementwise and kind != "tensor_norm"
        for dtype in dict.fromkeys(dtypes[position] for position in everyone):
            key = f"batch{len(batches)}"
            positions = tuple(position for position in everyone if dtypes[position] == dtype)
            blocks = _blocks(key, positions, infos, apart if packs else set(positions))
            slots = formula.slots(dtype) | (
                ACCUMULATION.slots(dtype) if recipe.accumulate > 1 else {}
            )
            batches.append(Batch(key, group, formula, dtype, positions, blocks, slots))
    return batches


def _blocks(
    key: str, positions: Sequence[int], infos: Sequence[ParameterInfo], apart: Collection[int]
) -> tuple[Block, ...]:
    seats = {position: seat for seat, position in enumerate(positions)}

    def block(name: str, chosen: Sequence[int]) -> Block:
        shapes = tuple(infos[position].shape or () for position in chosen)
        return Block(name, tuple(chosen), tuple(seats[position] for position in chosen), shapes)

    small = [
        p for p in positions if p not in apart and 0 < math.prod(infos[p].shape or ()) <= SMALL
    ]
    packed = set(small) if len(small) >= MANY else set()
    alone = [block(f"{key}.{seats[p]}", [p]) for p in positions if p not in packed]
    return (*alone, block(f"{key}.pack", small)) if packed else tuple(alone)
