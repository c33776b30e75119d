"""Compact state holds a mean square as the variance around its mean.

Centered RMSprop subtracts one slot's square from another slot. For a steady gradient, rounding
errors would outweigh that difference, so the difference is what a code stores. The rule, float
state and state files all see the mean square.

A variance is stored negated: in int8, by the sign of its block's bottom. A positive value is a
plain mean square, which a checkpoint may hold.
"""

from optfactory.rules import Array, Namespace
from optfactory.rules.declaration import MeanSquare

SQUARE, MEAN = MeanSquare.name, MeanSquare.mean


def to_variance(xp: Namespace, square: Array, mean: Array) -> Array:
    return xp.maximum(square - mean * mean, 0.0)


def to_mean_square(xp: Namespace, stored: Array, mean: Array) -> Array:
    """From a negated variance, or from a mean square that rounding may have left too small."""
    return xp.maximum(stored, mean * mean - xp.minimum(stored, 0.0))
