"""Which state a parameter has. Every engine, snapshot and loader asks here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from optfactory.rules import Rule, Slot
from optfactory.rules.declaration import RESERVED_SLOTS, Shape

SIXTEEN_BIT = ("float16", "bfloat16")
DTYPES = ("float32", "float64", *SIXTEEN_BIT)

BLOCK = 128
"""How many values of int8 state share one range."""

STEP, COMPENSATION, GRAD_SUM, MICRO_BATCHES = RESERVED_SLOTS
COUNTS = (STEP, MICRO_BATCHES)


@dataclass(frozen=True)
class SlotSpec:
    """One array of a parameter's state, as it is stored.

    Attributes:
        scope: `element` has the parameter's shape, `block` one value for each block of an int8
            slot, `own` the shape that its rule gives it, and `tensor` and `model` one number.
        dtype: The working dtype, or a code's. A number's dtype is the executor's choice.
        start: The first value, the option that holds it, or a function of the options.
        per_layer: Whether `own_shape` is for one layer of a stack.
        weights: Whether the values start as the parameter's.
        coded: Whether `dtype` is a code, which `engines.codes` reads and writes.
        variance: Whether the code holds a mean square as a variance: see `core.variance`.
        slow: Whether the code holds a slow average, for which int8's grid must stay in place.
        signed: Whether a value may be negative. If not, int8's same codes take less arithmetic.
    """

    scope: Literal["element", "block", "own", "tensor", "model"]
    dtype: str = "number"
    start: float | str | Callable[[Mapping[str, Any]], float] = 0.0
    own_shape: Callable[[Shape], Shape | None] | None = None
    weights: bool = False
    coded: bool = False
    variance: bool = False
    slow: bool = False
    signed: bool = True
    per_layer: bool = False

    @property
    def scalar(self) -> bool:
        return self.scope in ("tensor", "model")

    def shape(self, param: Shape, stack: int = 0) -> Shape | None:
        """The shape for a parameter of this shape and `stack`, or None if that has no such slot."""
        if self.own_shape:
            layers = param[:stack] if self.per_layer else ()
            own = self.own_shape(param[len(layers) :])
            return None if own is None else (*layers, *own)
        return () if self.scalar else block_shape(param) if self.scope == "block" else param


def working_dtype(dtype: str) -> str:
    """The dtype of the arithmetic and state for parameters of this dtype."""
    return "float32" if dtype in SIXTEEN_BIT else dtype


def block_shape(shape: Shape) -> Shape:
    """The shape of the ranges for a parameter of this shape."""
    return (-(-math.prod(shape) // BLOCK),)


# No rule can use a name with a colon.


def range_names(name: str) -> tuple[str, str]:
    """The slots that hold the range of each block of an int8 slot."""
    return f"{name}:top", f"{name}:bottom"


_RANGE_ENDINGS = range_names("")


def is_range(name: Any) -> bool:
    """Whether this is one of the `range_names`."""
    return isinstance(name, str) and name.endswith(_RANGE_ENDINGS)


def coded_name(name: str) -> str:
    """The slot that has this among its `range_names`."""
    return name.rpartition(":")[0]


def started_name(name: str) -> str:
    """The slot that turns from 0 to 1 when a slot that `starts_late` gets its first value."""
    return f"{name}:started"


def starts_late(slot: Slot) -> bool:
    """Whether the first value is taken at the first update.

    State may be allocated before the weights are loaded, and before groups have their options.
    """
    return slot.weights or (slot.shared and isinstance(slot.initial, str))


def slot_names(rule: Rule) -> set[str]:
    """Every name that a parameter's state can have under this rule, in any recipe."""
    own = {name for name, slot in rule.state.items() if not slot.shared}
    marks = {started_name(name) for name in own if rule.state[name].weights}
    return {*own, *marks, *RESERVED_SLOTS, *(key for name in own for key in range_names(name))}


def needed_names(rule: Rule) -> set[str]:
    """The slots that a saved state must have, if their shape exists. Others may start afresh."""
    return {k for k, slot in rule.state.items() if not (slot.when or slot.optional or slot.shared)}
