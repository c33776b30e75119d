"""Options and formula pieces that several rules share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import TypeAlias

from optfactory.options import Number, Option, Switch
from optfactory.rules.declaration import Formula, Update
from optfactory.rules.namespace import Array, Namespace, Values

Adjustment: TypeAlias = Callable[[Namespace, Array, Array], Array]

PAUSES = "A momentum that is scheduled to zero leaves the buffer as it is."
_WITH_DECAY = """\
g += weight_decay * w                       (unless decoupled_weight_decay)
{}
w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)"""


def learning_rate(default: float, *aliases: str) -> Number:
    """The option `lr`."""
    return Number(default, "Learning rate.", aliases=("learning_rate", *aliases))


def beta(index: int, default: float, doc: str = "") -> Number:
    """The option `beta1`, `beta2`, ...: the decay of a running average."""
    doc = doc or f"Decay of the running average of {'squared ' if index == 2 else ''}gradients."
    return Number(default, doc, high=1, below=True, aliases=(f"b{index}", f"beta_{index}"))


def epsilon(default: float) -> Number:
    """The option `eps`."""
    return Number(default, "Keeps the denominator away from zero.", aliases=("epsilon",))


def momentum(default: float, *aliases: str) -> Number:
    """The option `momentum`."""
    return Number(default, "Momentum factor.", none_is_zero=True, aliases=aliases)


def weight_decay(default: float) -> Number:
    """The option `weight_decay`."""
    return Number(default, "Weight decay.", none_is_zero=True, aliases=("wd",))


def decay_options(default: float = 0.0, *, decoupled: bool = False) -> dict[str, Option]:
    """The options that `with_weight_decay` reads."""
    return {
        "weight_decay": weight_decay(default),
        "decoupled_weight_decay": Switch(
            decoupled, "Subtract lr * weight_decay * w, instead of adding to the gradient."
        ),
    }


def is_zero(number: Array) -> bool:
    """Whether a number is known to be zero. A traced one never is, so this is safe to branch on."""
    return isinstance(number, int | float) and number == 0


def bias_correction(xp: Namespace, decay: Array, t: Array) -> Array:
    """`1 - decay**t`, without the cancellation that it suffers in float32."""
    return -xp.expm1(t * xp.log(decay))


def trust_ratio(
    xp: Namespace, weight_norm: Array, step_norm: Array, trust: Array = 1.0, eps: Array = 0.0
) -> Array:
    """`trust * weight_norm / (step_norm + eps)`, or 1 if either norm is zero."""
    usable = (weight_norm > 0) & (step_norm > 0)
    return xp.where(usable, trust * weight_norm, 1.0) / xp.where(usable, step_norm + eps, 1.0)


def with_pauses(
    xp: Namespace, old: Array, new: Array, plain: Array, h: Values
) -> tuple[Array, Array]:
    """The momentum buffer to store, and the one to follow, which is `plain` at a momentum of zero.

    The stored one then stays as it was, if its slot `pauses`. Without a schedule, a formula has no
    buffer at that momentum.
    """
    if not h.pausing:
        return new, new
    stored = xp.where(h.momentum == 0, old, new)
    # XLA would copy the buffer if the step read the old one too.
    return stored, xp.where(h.momentum == 0, plain, stored)


def with_weight_decay(update: Formula) -> Formula:
    """Give a formula coupled and decoupled weight decay. Pair it with `decay_options`."""

    @wraps(update)
    def decayed(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
        decays = not is_zero(h.weight_decay)
        if decays and not h.decoupled_weight_decay:
            grad = grad + h.weight_decay * decaying(xp, param, h)
        step, new_state = update(xp, grad, param, state, h)
        step = before_decay(xp, step, grad, h)
        if decays and h.decoupled_weight_decay:
            step = step - h.lr * h.weight_decay * decaying(xp, param, h)
        return step, new_state

    decayed.__doc__ = update.__doc__ and _WITH_DECAY.format(inspect.getdoc(update))
    return decayed


def decaying(xp: Namespace, param: Array, h: Values) -> Array:
    """The weights that decay. A traced decay may be zero, and zero times infinity would be NaN."""
    return xp.where(h.weight_decay == 0, 0.0, param)


def before_decay(xp: Namespace, step: Array, grad: Array, h: Values, sign: int = 1) -> Array:
    """Let wrappers such as `cautious` adjust a step that decoupled decay is yet to join.

    A formula calls this once, unless it has no such decay or is `with_weight_decay`. `sign` is -1
    if the step is to be subtracted from the weights.
    """
    pending = getattr(h, "_adjustments", [])
    while pending:
        adjust = pending.pop(0)
        step = adjust(xp, step, grad) if sign > 0 else -adjust(xp, -step, grad)
    return step


def moved(xp: Namespace, param: Array, increment: Array, h: Values) -> Array:
    """The weights after this increment, in the form that lets a compiler compute them only once."""
    return param + xp.where(getattr(h, "_moves", True), increment, -0.0)


def with_adjusted_step(update: Formula, *adjustments: Adjustment) -> Formula:
    """Pass a formula's step through each `adjust(xp, step, grad)`, ahead of decoupled decay."""

    @wraps(update)
    def adjusted(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
        pending = getattr(h, "_adjustments", [])
        pending[:0] = adjustments
        h = Values(**vars(h) | {"_adjustments": pending})
        increment, new_state = update(xp, grad, param, state, h)
        return before_decay(xp, increment, grad, h), new_state

    return adjusted
