"""What SOAP and GaLore share: Adam in a basis that is renewed from time to time."""

from optfactory.options import Switch
from optfactory.rules.common import bias_correction
from optfactory.rules.namespace import Array, Namespace, Values

CORRECT_BIAS = Switch(True, "Correct the averages for starting at zero.")


def is_due(xp: Namespace, t: Array, period: int) -> Array:
    """True at the first update, and then once in each period."""
    # The half keeps a rounded quotient on the right side of a whole number.
    return t - 1 == period * xp.floor((t - 0.5) / period)


def significant(xp: Namespace, vectors: Array, values: Array, floor: Array) -> Array:
    """The columns whose eigenvalue or singular value is above the floor, and else zeros.

    Rounding chooses those others, so they differ between backends. For a column of zeros, `xp.qr`
    gives a direction that depends only on the columns before it.
    """
    return xp.where((values > floor)[..., None, :], vectors, 0.0)


def step_size(xp: Namespace, t: Array, h: Values) -> Array:
    """The factor of `m / (sqrt(v) + eps)`, after `t` gradients."""
    if not h.correct_bias:
        return h.lr
    return h.lr * (xp.sqrt(bias_correction(xp, h.beta2, t)) / bias_correction(xp, h.beta1, t))
