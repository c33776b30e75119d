"""The gradients' norms in a traced update."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from optfactory.core.step import norm_from_powers
from optfactory.core.units import UnitClip
from optfactory.engines.functional.arrays import StateArrays
from optfactory.engines.functional.layout import Pack
from optfactory.engines.functional.operands import Operand, Trace
from optfactory.rules import Array

_UNIT = 2.0**84
"""In this unit, the squares of float32 values that are too large to square have a finite sum."""


def gradient_norms(trace: Trace, grads: Sequence[Operand], p: float, apart: bool) -> list[Array]:
    """The norm of all these tensors, which are not empty, and then with `apart` each one's own.

    Where finite values overflow their dtype in `|g|**p`, they are measured again in a larger unit.
    """
    norms = _norms(trace, grads, p, apart)
    if not grads or p <= 1 or math.isinf(p):
        return norms
    xp, overflows = trace.xp, norms[0] == math.inf

    def again() -> list[Array]:
        # A compiler would move a constant unit out of the square.
        unit = xp.where(overflows, _UNIT, 1.0) if p == 2 else _norms(trace, grads, math.inf)[0]
        in_units = _norms(trace, [grad / unit for grad in grads], p, apart)
        return [
            xp.where((norm == math.inf) & (own > 0), unit * own, norm).array
            for norm, own in zip(norms, in_units, strict=True)
        ]

    measured = trace.functions.only_if(overflows.array, again, [norm.array for norm in norms])
    return [trace.number(norm) for norm in measured]


def clipped_by_unit(
    arrays: StateArrays, pack: Pack, grad: Operand, params: Sequence[Array], clip: UnitClip
) -> Operand:
    """A pack's gradient after adaptive clipping. `params` are the model's."""
    functions, trace, clipped = arrays.functions, arrays.trace, []

    def sum_over(x: Operand, axes: tuple[int, ...]) -> Operand:
        return arrays.operand(pack, functions.sum(x.array, axis=axes, keepdims=True))

    for position, own in zip(pack.positions, pack.split(functions, grad.array), strict=True):
        weights = trace.number(params[position], grad.dtype).array
        # If XLA saw that the global norm needs the same squares, it would store them.
        pair = arrays.operand(pack, functions.computed_once(own)), arrays.operand(pack, weights)
        clipped.append(clip.clipped(trace.xp, arrays.layout.infos[position], *pair, sum_over).array)
    return arrays.operand(pack, pack.join(functions, clipped))


def _norms(trace: Trace, grads: Sequence[Operand], p: float, apart: bool = False) -> list[Array]:
    powers = [_powers(trace, grad, p) for grad in grads]
    total = reduce(trace.xp.maximum if math.isinf(p) else operator.add, powers, 0.0)
    return [norm_from_powers(x, p) for x in ([total, *powers] if apart else [total])]


def _powers(trace: Trace, grad: Operand, p: float) -> Array:
    functions = trace.functions
    if not math.isinf(p):
        sizes = grad * grad if p == 2 else abs(grad) ** p
        return trace.number(functions.sum(sizes.array), trace.wide)
    sizes = abs(grad).array
    # Not every framework's reduction by maximum passes NaN on.
    return trace.number(functions.max(sizes) + functions.sum(sizes * 0), trace.wide)
