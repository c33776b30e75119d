"""Give each parameter its state, and choose the engine that runs it."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from optfactory.engines.array import ArrayPart
from optfactory.engines.compact.state import as_floats, encoded
from optfactory.engines.formula import DTYPES, Formula, is_range, working_dtype
from optfactory.engines.library import Library
from optfactory.engines.trace import trace
from optfactory.engines.work import Part
from optfactory.errors import EngineError, OptFactoryWarning, StateError, TargetError
from optfactory.rules import Array

KERNELS = {"cpu": ("cpu", "CpuPart", "numba"), "cuda": ("cuda", "CudaPart", "triton")}
"""By type of device: the engine, its kind of part, and the compiler that it needs."""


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
    formula: Formula,
    options: Mapping[str, Any],
    name: str,
    param: Array,
    state: Mapping[str, Array],
) -> dict[str, Array]:
    """Return the formula's slots for this parameter: those in `state`, conformed, or new ones."""
    check_dtype(name, dtype := library.dtype(param))
    fusable = (formula.elementwise or formula.rule.norms_only) and library.obstacle(param) is None
    fitted, compact = {}, formula.compact_slots(dtype)
    for key, slot in formula.slots(dtype).items():
        held, initial = state.get(key), formula.initial_value(slot, options)
        shape = slot.shape(tuple(param.shape)) if slot.shape else tuple(param.shape)
        if slot.scalar:
            fitted[key] = library.counter(initial if held is None else held)
        elif shape is None or is_range(key):  # A range is fitted along with its codes.
            continue
        elif held is not None and (found := getattr(held, "shape", None)) != shape:
            raise StateError(
                f"The state {key!r} of {name!r} has shape {found and tuple(found)}, "
                f"and the parameter needs {shape}."
            )
        elif key in compact:
            fitted |= encoded(library, compact[key], name, param, state, key, initial)
        elif held is None:
            fitted[key] = library.full(param, shape, working_dtype(dtype), initial)
        else:
            held = as_floats(library, name, param, state, key)
            fitted[key] = library.conform(held, param, working_dtype(dtype), fusable)
    return {key: library.writeable(array) for key, array in fitted.items()}


def overlapping(library: Library, arrays: Sequence[Array]) -> set[int]:
    """The positions of the arrays that share memory with another of them."""
    spans = sorted((*library.span(array), position) for position, array in enumerate(arrays))
    found, reach, holder = set(), 0, 0
    for start, stop, position in spans:
        if start < min(reach, stop):
            found |= {holder, position}
        if stop > reach:
            reach, holder = stop, position
    return found


def choose_engine(
    library: Library, formula: Formula, param: Array, engine: str
) -> tuple[type[Part], str]:
    """Return the kind of part that updates this parameter, and why."""
    if engine == "array":
        return ArrayPart, "engine='array' was asked for"
    if not (formula.elementwise or (formula.rule.norms_only and library.device(param) == "cpu")):
        return ArrayPart, "the rule works on whole tensors"
    if obstacle := library.obstacle(param):
        return ArrayPart, obstacle
    in_blocks = "int8" in formula.compact_slots(library.dtype(param)).values()
    if in_blocks and not library.is_row_major(param):
        return ArrayPart, "int8 state is in row-major blocks, and its memory is in another order"
    kind, reason = _fused_kind(
        formula, library.dtype(param), library.device(param).split(":")[0], engine
    )
    if kind is None and engine == "fused":
        raise EngineError(f"engine='fused' cannot run, because {reason}.")
    return kind or ArrayPart, reason


@cache
def _fused_kind(formula: Formula, dtype: str, device: str, engine: str) -> tuple[Any, str]:
    if device not in KERNELS:
        return None, f"there is no kernel for {device}"
    if device == "cuda" and engine == "auto":
        return None, "the Triton kernels have not passed on a real GPU; engine='fused' uses them"
    package, part, compiler = KERNELS[device]
    try:
        if trace(formula, dtype).norms:
            kind = import_module("optfactory.engines.cpu.two_pass").TwoPassPart
        else:
            kind = getattr(import_module(f"optfactory.engines.{package}"), part)
        reason = kind.obstacle(dtype)
    except EngineError as error:
        reason = str(error)
    except Exception as error:  # Numba can fail in many ways beside a NumPy too new for it.
        advice = f"pip install 'optfactory[{compiler}]'"
        reason = f"{compiler.title()} cannot be imported ({error}); {advice}"
    if reason is None:
        return kind, "one kernel updates all such parameters"
    if engine == "auto":
        _say_slower(reason)
    return None, reason


@cache
def _say_slower(reason: str) -> None:
    message = f"The optimizer runs unfused, which is slower, because {reason}."
    warnings.warn(message, OptFactoryWarning, stacklevel=2)
