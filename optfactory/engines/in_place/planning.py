"""Give each parameter its state, and choose the engine that runs it."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import BoundRule
from optfactory.core.program import trace
from optfactory.core.slots import DTYPES
from optfactory.engines.in_place.array import ArrayPart
from optfactory.engines.in_place.compact_state import as_floats, encoded
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.notices import no_kernel
from optfactory.engines.in_place.part import Part
from optfactory.errors import EngineError, StateError, TargetError
from optfactory.rules import Array

KERNELS = {"cpu": ("cpu", "CpuPart", "numba"), "cuda": ("cuda", "CudaPart", "triton")}
"""By type of device: the engine, its kind of part, and the compiler that it needs."""

_UNTRIED = "the Triton kernels have not passed on a real GPU; engine='fused' uses them"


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
) -> dict[str, Array]:
    """Return the bound rule's slots for this parameter: those in `state`, conformed, or new."""
    check_dtype(name, dtype := library.dtype(param))
    fusable = bound.rule.fusable and library.obstacle(param) is None
    fitted, slots = {}, bound.slots(dtype)
    library.check_state(name, {key: state.get(key) for key in slots})
    for key, spec in slots.items():
        held, initial = state.get(key), bound.initial_value(spec, options)
        shape = spec.shape(tuple(param.shape))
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


def choose_engine(
    library: Library, bound: BoundRule, param: Array, engine: str
) -> tuple[type[Part], str]:
    """Return the kind of part that updates this parameter, and why."""
    if engine == "array":
        return ArrayPart, "engine='array' was asked for"
    if not bound.rule.fusable:
        return ArrayPart, "the rule works on whole tensors"
    if obstacle := library.obstacle(param):
        return ArrayPart, obstacle
    in_blocks = any(spec.scope == "block" for spec in bound.slots(library.dtype(param)).values())
    if in_blocks and not library.is_row_major(param):
        return ArrayPart, "int8 state is in row-major blocks, and its memory is in another order"
    device = library.device(param).split(":")[0]
    if engine == "auto" and device == "cuda":
        return ArrayPart, _UNTRIED
    kind, reason = _fused_kind(bound, library.dtype(param), device)
    if kind is None and (engine == "fused" or device in KERNELS):
        no_kernel(engine, reason)
    return kind or ArrayPart, reason


@cache
def _fused_kind(bound: BoundRule, dtype: str, device: str) -> tuple[Any, str]:
    if device not in KERNELS:
        return None, f"there is no kernel for {device}"
    package, part, compiler = KERNELS[device]
    try:
        trace(bound, dtype)
        kind = getattr(import_module(f"optfactory.engines.in_place.{package}"), part)
        reason = kind.obstacle(dtype)
    except EngineError as error:
        reason = str(error)
    except Exception as error:  # Numba can fail in many ways beside a NumPy too new for it.
        advice = f"pip install 'optfactory[{compiler}]'"
        reason = f"{compiler.title()} cannot be imported ({error}); {advice}"
    return (None, reason) if reason else (kind, "one kernel updates all such parameters")
