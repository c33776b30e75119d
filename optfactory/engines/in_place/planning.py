"""Give each parameter its state, and choose the engine that runs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import BoundRule
from optfactory.core.contract import outline
from optfactory.core.hyperparameters import Settings
from optfactory.core.program import trace
from optfactory.core.slots import COMPENSATION, DTYPES, slot_names
from optfactory.engines.in_place.array import ArrayPart, seen_layout
from optfactory.engines.in_place.compact_part import CompactArrayPart
from optfactory.engines.in_place.compact_state import as_floats, encoded
from optfactory.engines.in_place.compensation import as_code, holds_remainder
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.notices import no_kernel
from optfactory.engines.in_place.part import Part
from optfactory.errors import EngineError, StateError, TargetError
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array

Choice: TypeAlias = tuple[type[Part] | None, str]
"""A kind of part, or None for the array engine, and the reason."""


def check_dtype(name: str, dtype: str) -> None:
    """Refuse a parameter that no engine can update."""
    if dtype not in DTYPES:
        advice = " Store it as two real numbers." if dtype.startswith("complex") else ""
        raise TargetError(
            f"The parameter {name!r} is {dtype}; it must be {', '.join(DTYPES[:-1])} or "
            f"{DTYPES[-1]}.{advice}"
        )


def fitted_state(
    library: Library,
    bound: BoundRule,
    options: Mapping[str, Any],
    name: str,
    param: Array,
    state: Mapping[str, Array],
    layout: ParameterInfo | None = None,
    keeps_remainder: bool = False,
) -> dict[str, Array]:
    """Return the bound rule's slots for this parameter: those in `state`, conformed, or new.

    `keeps_remainder` is for loading, when the weights may not be the saved ones yet.
    """
    check_dtype(name, library.dtype(param))
    fit = partial(_fitted, library, bound, options, name, layout, keeps_remainder)
    if bound.state_dtype == "int8" and outline(bound).local:  # Each shard has blocks of its own.
        names = slot_names(bound.rule)
        return library.on_shards(fit, param, {k: x for k, x in state.items() if k in names})
    return fit(param, state)


def _fitted(
    library: Library,
    bound: BoundRule,
    options: Mapping[str, Any],
    name: str,
    layout: ParameterInfo | None,
    keeps_remainder: bool,
    param: Array,
    state: Mapping[str, Array],
) -> dict[str, Array]:
    dtype = library.dtype(param)
    fusable = bound.rule.fusable and library.obstacle(param) is None
    fitted, slots = {}, bound.slots(dtype)
    library.check_state(name, {key: state.get(key) for key in slots})
    seen, stored = seen_layout(bound, layout), tuple(param.shape)
    turned = tuple(stored[axis] for axis in seen.axes) if seen.axes else stored
    for key, spec in slots.items():
        held, initial = state.get(key), bound.initial_value(spec, options)
        shape = spec.shape(turned if spec.scope == "own" else stored, seen.stack)
        if spec.scalar:
            fitted[key] = library.counter(initial if held is None else held)
        elif shape is None or spec.scope == "block":  # A range is fitted along with its codes.
            continue
        elif held is not None and (found := getattr(held, "shape", None)) != shape:
            raise StateError(
                f"The state {key!r} of {name!r} has shape {found and tuple(found)}, "
                f"and the parameter needs {shape}."
            )
        elif spec.coded:
            fitted |= encoded(library, spec, name, param, state, key, initial)
        elif held is None:
            fitted[key] = library.full(param, shape, spec.dtype, initial)
            if spec.weights:
                library.assign([fitted[key]], library.pack_one([param]))
        elif key == COMPENSATION and keeps_remainder and holds_remainder(library, state):
            fitted[key] = library.conform(held, param, "float32", fusable)
        elif key == COMPENSATION:
            held = as_code(library, spec.dtype, param, held)
            fitted[key] = library.conform(held, param, spec.dtype, fusable)
        else:
            held = as_floats(library, name, param, state, key)
            fitted[key] = library.conform(held, param, spec.dtype, fusable)
    return {key: library.writeable(array) for key, array in fitted.items()}


def overlapping(spans: NDArray[np.int64]) -> set[int]:
    """The rows, each a first address and the one past the last, that share memory with another."""
    rows = (spans[:, 1] > spans[:, 0]).nonzero()[0]
    if len(rows) < 2:
        return set()
    rows = rows[np.argsort(spans[rows, 0])]
    starts, stops = spans[rows].T
    with_earlier = rows[1:][starts[1:] < np.maximum.accumulate(stops)[:-1]]
    with_later = rows[:-1][stops[:-1] > starts[1:]]
    return {*with_earlier.tolist(), *with_later.tolist()}


@dataclass(frozen=True)
class Engines:
    """Chooses each parameter's engine on the host. `name` is what the user asked for."""

    name: str

    def choose(
        self, library: Library, bound: BoundRule, settings: Settings, param: Array, grad_dtype: str
    ) -> Choice:
        if self.name == "array":
            return None, "engine='array' was asked for"
        if not bound.rule.fusable:
            return None, "the rule works on whole tensors"
        if obstacle := library.obstacle(param):
            return None, obstacle
        in_blocks = any(x.scope == "block" for x in bound.slots(library.dtype(param)).values())
        if in_blocks and not library.is_row_major(param):
            return None, "int8 state is in row-major blocks, and its memory is in another order"
        return self.kernel(library, bound, settings, param, grad_dtype)

    def kernel(
        self, library: Library, bound: BoundRule, settings: Settings, param: Array, grad_dtype: str
    ) -> Choice:
        """The choice for a parameter that a kernel could update."""
        device = library.device(param).split(":")[0]
        kind, reason = None, f"there is no kernel for {device}"
        if device == "cpu":
            kind, reason = _cpu_kernel(bound, library.dtype(param))
        if kind is None and (self.name == "fused" or device == "cpu"):
            no_kernel(self.name, reason)
        return kind, reason

    def array_kind(self, bound: BoundRule, dtype: str) -> type[Part]:
        return (
            CompactArrayPart if bound.works_in_blocks(dtype) and outline(bound).local else ArrayPart
        )


@cache
def _cpu_kernel(bound: BoundRule, dtype: str) -> Choice:
    try:
        trace(bound, dtype)
        kind = import_module("optfactory.engines.in_place.cpu").CpuPart
        reason = kind.obstacle(dtype)
    except EngineError as error:
        reason = str(error)
    except Exception as error:  # Numba can fail in many ways beside a NumPy too new for it.
        reason = f"Numba cannot be imported ({error}); pip install 'optfactory[numba]'"
    return (None, reason) if reason else (kind, "one kernel updates all such parameters")
