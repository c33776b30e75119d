"""How parameters are batched, and which arrays hold their state."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from optfactory.core.bound_rule import (
    ACCUMULATION,
    BLOCK,
    BoundRule,
    bind_rule,
    is_range,
    working_dtype,
)
from optfactory.engines.functional.compact import stored_as
from optfactory.engines.functional.operands import ArrayFunctions, Offset, dtype_name
from optfactory.recipe.groups import Group, members
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array, Slot

SMALL = 16384
"""Up to this many values, copying a tensor into a pack costs less than its own kernels."""
MANY, MANY_SHAPES = 16, 4
"""The fewest small tensors worth packing, to run fewer kernels, or shapes, to compile fewer."""
ROW = 32
"""The least width of a pack. Narrower rows would not fill a processor's vectors."""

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
class Pack:
    """What a formula runs on: one parameter, or small ones packed into the rows of one matrix.

    Zeros fill a packed parameter's last row, so that each row is one parameter's. `positions`
    index the model's parameters, and `seats` their batch's vectors.
    """

    key: str
    positions: tuple[int, ...]
    indices: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    compact: bool = False

    @property
    def packed(self) -> bool:
        return len(self.positions) > 1

    @cached_property
    def _width(self) -> int:
        return BLOCK if self.compact else max(ROW, math.gcd(*map(math.prod, self.shapes)))

    @cached_property
    def _rows(self) -> list[int]:
        return [-(-math.prod(shape) // self._width) for shape in self.shapes]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self._rows), self._width) if self.packed else self.shapes[0]

    def join(self, functions: ArrayFunctions, arrays: Sequence[Array]) -> Array:
        if not self.packed:
            return arrays[0]
        pieces = []
        for array, shape in zip(arrays, self.shapes, strict=True):
            pieces.append(functions.reshape(array, (math.prod(shape),)))
            if gap := -math.prod(shape) % self._width:
                pieces.append(functions.asarray(np.zeros(gap), dtype_name(array)))
        return functions.reshape(functions.concatenate(pieces), self.shape)

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Where each packed parameter begins in the flattened pack; for one alone, its seat."""
        if not self.packed:
            return self.indices
        return tuple(row * self._width for row in (0, *accumulate(self._rows[:-1])))

    def split(self, functions: ArrayFunctions, array: Array, offset: Offset = int) -> list[Array]:
        if not self.packed:
            return [array]
        flat = functions.reshape(array, (math.prod(self.shape),))
        return [
            functions.reshape(functions.rows(flat, offset(start), math.prod(shape)), shape)
            for start, shape in zip(self.starts, self.shapes, strict=True)
        ]

    def split_ranges(self, array: Array) -> list[Array]:
        """Each parameter's share of an array with one value for each block of compact state."""
        if not self.packed:
            return [array]
        ends = accumulate(self._rows)
        return [array[end - rows : end, 0] for end, rows in zip(ends, self._rows, strict=True)]

    def pick(self, functions: ArrayFunctions, offset: Offset, vector: Array) -> Array:
        """This block's elements of a batch's vector, shaped to broadcast against it."""
        if not self.packed:
            return functions.reshape(functions.rows(vector, offset(self.starts[0]), 1), ())
        indices = functions.asarray(np.repeat(self.indices, self._rows), "int32")
        return functions.reshape(functions.take(vector, indices), (self.shape[0], 1))


@dataclass(frozen=True)
class Bucket:
    """Parameters of one group and dtype. Each scalar slot is one vector, with a seat for each."""

    key: str
    group: Group
    bound: BoundRule
    dtype: str
    positions: tuple[int, ...]
    packs: tuple[Pack, ...]
    slots: dict[str, Slot]

    def specs(self, infos: Sequence[ParameterInfo], wide: str) -> Iterator[tuple[str, StateSpec]]:
        options, working = self.group.optimizer.options, working_dtype(self.dtype)
        fillings = {
            name: (working, self.bound.initial_value(slot, options))
            for name, slot in self.slots.items()
        }
        for name, code in self.bound.compact_slots(self.dtype).items():
            fillings |= stored_as(code, name, fillings[name][1])
        for name, slot in self.slots.items():
            dtype, initial = fillings[name]
            if slot.scalar:
                dtype = "int32" if name in COUNTERS else wide
                yield f"{self.key}:{name}", StateSpec((len(self.positions),), dtype, initial, name)
                continue
            for pack in self.packs:
                first = pack.positions[0]
                shape = slot.shape(infos[first].canonical_shape or ()) if slot.shape else pack.shape
                shape = (pack.shape[0], 1) if pack.packed and is_range(name) else shape
                like = None if slot.shape or pack.packed else first
                if shape is not None:
                    yield f"{pack.key}:{name}", StateSpec(shape, dtype, initial, name, like)


def make_buckets(
    recipe: Recipe,
    infos: Sequence[ParameterInfo],
    dtypes: Sequence[str],
    groups: Sequence[Group | None],
    apart: Collection[int],
) -> list[Bucket]:
    """Batch the parameters that are not frozen. Those at the positions `apart` are not packed."""
    kind = recipe.clip and recipe.clip.kind
    buckets: list[Bucket] = []
    for group, everyone in members(groups).items():
        scheduled = group.follows & recipe.schedules.keys()
        spec = group.optimizer
        bound = bind_rule(
            spec.rule, spec.options, scheduled, kind == "value", recipe.state_dtype, fixed=True
        )
        for dtype in dict.fromkeys(dtypes[position] for position in everyone):
            key = f"batch{len(buckets)}"
            positions = tuple(position for position in everyone if dtypes[position] == dtype)
            slots = bound.slots(dtype) | (
                ACCUMULATION.slots(dtype) if recipe.accumulate > 1 else {}
            )
            # Packing saves the kernels that write each tensor's slots, if there are any.
            stateful = any(not slot.scalar for slot in slots.values())
            packs = stateful and bound.elementwise and kind != "tensor_norm"
            packs = packs and not group.layer_scales
            packs = _packs(key, positions, infos, apart if packs else set(positions))
            if bound.compact_slots(dtype):
                packs = tuple(replace(pack, compact=True) for pack in packs)
            buckets.append(Bucket(key, group, bound, dtype, positions, packs, slots))
    return buckets


def _packs(
    key: str, positions: Sequence[int], infos: Sequence[ParameterInfo], apart: Collection[int]
) -> tuple[Pack, ...]:
    indices = {position: index for index, position in enumerate(positions)}

    def pack(name: str, chosen: Sequence[int]) -> Pack:
        shapes = tuple(infos[position].shape or () for position in chosen)
        return Pack(name, tuple(chosen), tuple(indices[position] for position in chosen), shapes)

    small = [
        p for p in positions if p not in apart and 0 < math.prod(infos[p].shape or ()) <= SMALL
    ]
    pays = len(small) >= MANY or len({infos[p].shape for p in small}) >= MANY_SHAPES
    packed = set(small) if pays else set()
    alone = [pack(f"{key}.{indices[p]}", [p]) for p in positions if p not in packed]
    return (*alone, pack(f"{key}.pack", small)) if packed else tuple(alone)
