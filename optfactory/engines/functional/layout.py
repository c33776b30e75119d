"""How parameters are packed, and which arrays hold their state."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import ACCUMULATION, BoundRule, bind_rule
from optfactory.core.contract import check_totals, outline
from optfactory.core.progress import COUNTERS, initial_progress
from optfactory.core.slots import BLOCK, COUNTS, DTYPES, SIXTEEN_BIT, SlotSpec
from optfactory.core.two_reals import REAL_DTYPES, TwoReals, check_complex
from optfactory.engines.codes.arrays import row_lengths
from optfactory.engines.functional.compact import int8_filling
from optfactory.engines.functional.functions import ArrayFunctions, Offset, dtype_name
from optfactory.errors import TargetError
from optfactory.recipe.groups import Group, assign_groups, members
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.schedules.ranges import may_leave_range
from optfactory.recipe.stacks import with_structure
from optfactory.rules import Array

SMALL = 16384
"""Up to this many values, copying a tensor into a pack costs less than its own kernels."""
MANY, MANY_SHAPES = 16, 4
"""The fewest small tensors worth packing, to run fewer kernels, or shapes, to compile fewer."""
MANY_RATES = 8
"""The fewest different rates that are worth keeping out of the kernels, to compile fewer."""
ROW = 32
"""The least width of a pack. Narrower rows would not fill a processor's vectors."""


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
    """What a rule runs on: one parameter, or small ones packed into the rows of one matrix.

    Zeros fill a packed parameter's last row, so that each row is one parameter's. `positions`
    index the model's parameters, and `indices` their bucket's vectors.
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
        """Where each packed parameter begins in the flattened pack; for one alone, its index."""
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

    def row_lengths(self) -> NDArray[np.float32]:
        """A column of how many values each row of a pack holds."""
        return row_lengths([math.prod(shape) for shape in self.shapes], self._width)

    def first_rows(self) -> NDArray[np.bool_]:
        """A column that marks each packed parameter's first row."""
        return np.isin(np.arange(self.shape[0]) * self._width, self.starts)[:, None]

    def split_ranges(self, array: Array) -> list[Array]:
        """Each parameter's share of an array with one value for each block of compact state."""
        if not self.packed:
            return [array]
        ends = accumulate(self._rows)
        return [array[end - rows : end, 0] for end, rows in zip(ends, self._rows, strict=True)]

    def pick(self, functions: ArrayFunctions, offset: Offset, vector: Array) -> Array:
        """This pack's elements of a bucket's vector, shaped to broadcast against it."""
        if not self.packed:
            return functions.reshape(functions.rows(vector, offset(self.starts[0]), 1), ())
        indices = functions.asarray(np.repeat(self.indices, self._rows), "int32")
        return functions.reshape(functions.take(vector, indices), (self.shape[0], 1))


@dataclass(frozen=True)
class Bucket:
    """Parameters of one group and dtype. Each scalar slot is one vector, with a value for each."""

    key: str
    group: Group
    bound: BoundRule
    dtype: str
    positions: tuple[int, ...]
    packs: tuple[Pack, ...]
    slots: dict[str, SlotSpec]

    def specs(self, infos: Sequence[ParameterInfo], wide: str) -> Iterator[tuple[str, StateSpec]]:
        options = self.group.options({}, 0.0)  # With the group's `lr_scale`.
        fillings = {name: self.bound.initial_value(x, options) for name, x in self.slots.items()}
        for name, slot in self.slots.items():
            if slot.dtype == "int8" and slot.coded:
                fillings |= int8_filling(name, fillings[name])
            if slot.scalar:
                dtype, shape = "int32" if name in COUNTS else wide, (len(self.positions),)
                yield f"{self.key}:{name}", StateSpec(shape, dtype, fillings[name], name)
                continue
            for pack in self.packs:
                first, like_param = pack.positions[0], slot.scope == "element"
                info = infos[first]
                own = (
                    pack.shape if like_param else slot.shape(info.canonical_shape or (), info.stack)
                )
                own = (pack.shape[0], 1) if pack.packed and slot.scope == "block" else own
                like = first if like_param and not pack.packed else None
                if own is not None:
                    yield (
                        f"{pack.key}:{name}",
                        StateSpec(own, slot.dtype, fillings[name], name, like),
                    )


class StateLayout:
    """A recipe's state on a list of parameters: a flat dict, with one array for each of `specs`.

    A complex parameter is in `complex_dtypes`, and its `infos` and state are those of two reals.
    `groups` defaults to what the recipe assigns. Many small parameters share their state arrays,
    except for those at the positions `apart`. `wide` is the dtype of scalar arithmetic.

    The arrays named in `counts` have one element per parameter. While those are equal, one scalar
    may stand for them, which saves picking each out; it becomes a vector when they first differ.
    """

    def __init__(
        self,
        recipe: Recipe,
        infos: Sequence[ParameterInfo],
        dtypes: Sequence[str],
        functions: ArrayFunctions,
        *,
        groups: Sequence[Group | None] | None = None,
        apart: Collection[int] = (),
    ) -> None:
        infos = with_structure(recipe, infos) if groups is None else infos
        self.recipe, self.original_infos, self.functions = recipe, list(infos), functions
        self.groups = list(assign_groups(recipe, infos) if groups is None else groups)
        self.complex_dtypes: dict[int, str] = {}
        infos, dtypes = list(infos), list(dtypes)
        for position, (info, dtype, group) in enumerate(
            zip(infos, dtypes, self.groups, strict=True)
        ):
            if group and dtype in REAL_DTYPES:
                check_complex(group.optimizer.name, recipe.rule_of(group.optimizer), info.name)
                self.complex_dtypes[position] = dtype
                infos[position], dtypes[position] = TwoReals.of(info), REAL_DTYPES[dtype]
            elif group and dtype not in DTYPES:
                raise TargetError(
                    f"{info.name!r} is {dtype}, and only {', '.join(DTYPES)} can be optimized. "
                    "Freeze it, or leave it out."
                )
        self.infos = infos
        self.wide = "float64" if "float64" in dtypes else "float32"
        self.buckets = _buckets(recipe, infos, dtypes, self.groups, apart)
        check_totals(bucket.bound for bucket in self.buckets)
        self.progress = initial_progress(recipe)
        self.specs = {
            name: StateSpec((), "int32" if name in COUNTERS else self.wide, value, name)
            for name, value in {**self.progress, "grad_norm": -1.0}.items()
        }
        for bucket in self.buckets:
            self.specs.update(bucket.specs(infos, self.wide))
        self.counts = [f"{b.key}:{n}" for b in self.buckets for n, s in b.slots.items() if s.scalar]
        self.guarded = [
            name
            for name, own in recipe.all_schedules.items()
            if may_leave_range(own.option, own.spec)
        ]
        self.may_skip = recipe.nonfinite == "skip" or bool(self.guarded)

    @cached_property
    def varied(self) -> list[float]:
        """The groups' factors on the rate, own rates and own decays, if there are many."""
        groups = [bucket.group for bucket in self.buckets]
        found = {x for group in groups for x in (group.lr_scale, *own_rates(group).values())}
        return sorted(found - {0.0}) if len(found) >= MANY_RATES else []

    @property
    def calls_cond(self) -> bool:
        """Whether a rule calls `xp.cond`."""
        return any(outline(bucket.bound).calls_cond for bucket in self.buckets)

    def as_real(self, position: int, array: Array) -> Array:
        """A parameter or its gradient, as the executor takes it."""
        if array is None or position not in self.complex_dtypes:
            return array
        return self.functions.as_real(self.functions.astype(array, self.complex_dtypes[position]))

    def as_complex(self, position: int, array: Array) -> Array:
        """The reverse of `as_real`."""
        if array is None or position not in self.complex_dtypes:
            return array
        return self.functions.as_complex(array)


def own_rates(group: Group) -> dict[str, float]:
    """Of the numbers that often differ from layer to layer, those that the group sets itself."""
    names = {"lr", "weight_decay"} & group.optimizer.options.keys() - group.follows
    return {name: group.optimizer.options[name] for name in names}


def _buckets(
    recipe: Recipe,
    infos: Sequence[ParameterInfo],
    dtypes: Sequence[str],
    groups: Sequence[Group | None],
    apart: Collection[int],
) -> list[Bucket]:
    """Sort into buckets the parameters that are not frozen. Those at `apart` are not packed."""
    kind = recipe.clip and recipe.clip.kind
    buckets: list[Bucket] = []
    for group, everyone in members(groups).items():
        bound = bind_rule(
            recipe.with_policies(group.policies),
            group.optimizer,
            scheduled=group.scheduled(recipe),
            fixed=True,
        )
        for dtype in dict.fromkeys(dtypes[position] for position in everyone):
            key = f"batch{len(buckets)}"
            positions = tuple(position for position in everyone if dtypes[position] == dtype)
            slots = bound.slots(dtype) | (
                ACCUMULATION.slots(dtype) if recipe.accumulate > 1 else {}
            )
            # Packing saves the kernels that write each tensor's slots, if there are any.
            stateful = any(not slot.scalar for slot in slots.values())
            joins = bound.rule.elementwise or (outline(bound).pointwise and outline(bound).totals)
            may_pack = stateful and joins and kind != "tensor_norm"
            may_pack = may_pack and not group.layer_scales
            packs = _packs(key, positions, infos, apart if may_pack else set(positions))
            # Release 0.1.0 packed so even where the compensation was the only slot.
            if bound.coded(dtype) or (dtype in SIXTEEN_BIT and bound.state_dtype != "float32"):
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
