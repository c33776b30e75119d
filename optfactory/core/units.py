"""Adaptive gradient clipping (Brock et al., 2021), which limits each unit's gradient.

A unit is one output's weights: a row, in PyTorch's layout. A vector or a scalar is one unit, and
each layer of a stack has its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

from optfactory.core.bound_rule import scaled
from optfactory.core.two_reals import TwoReals
from optfactory.recipe.model import Clip
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array, Namespace


def axes_in_unit(info: ParameterInfo | None, ndim: int) -> tuple[int, ...]:
    """The axes that a unit spans, in a stored array of `ndim` axes, once that is `merged`."""
    if isinstance(info, TwoReals):
        return (*axes_in_unit(info.original, ndim - 1), ndim - 1)
    order, stack = (info.axes or range(ndim), info.stack) if info else (range(ndim), 0)
    return tuple(sorted(order[stack + 1 :] if ndim - stack > 1 else order[stack:]))


@dataclass(frozen=True)
class UnitClip:
    """One step's clipping, of gradients that are yet to be multiplied by `scale`."""

    clip: Clip
    scale: Array

    def factors(self, xp: Namespace, grad_squares: Array, weight_squares: Array) -> Array:
        """The factor on each unit's gradient, from each unit's sums of squares."""
        norm = scaled(xp.sqrt(grad_squares), self.scale)
        limit = self.clip.limit * xp.maximum(xp.sqrt(weight_squares), self.clip.eps)
        return xp.where(norm < limit, 1.0, limit / xp.maximum(norm, 1e-6))

    def clipped(
        self,
        xp: Namespace,
        info: ParameterInfo | None,
        grad: Array,
        param: Array,
        sum_over: Callable[[Array, tuple[int, ...]], Array],
    ) -> Array:
        """A new gradient. `sum_over(x, axes)` keeps those axes, with length 1."""
        shape = tuple(grad.shape)
        if merged := info and info.merged:
            grad, param = xp.reshape(grad, merged), xp.reshape(param, merged)
        axes = axes_in_unit(info, len(grad.shape))
        squares = [sum_over(x * x, axes) if axes else x * x for x in (grad, param)]
        grad = grad * self.factors(xp, *squares)
        return xp.reshape(grad, shape) if merged else grad
