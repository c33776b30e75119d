"""Stochastic gradient descent, with momentum."""

from collections.abc import Mapping
from typing import Any

from optfactory.options import Number, Switch
from optfactory.rules.common import (
    PAUSES,
    decay_options,
    is_zero,
    learning_rate,
    momentum,
    with_pauses,
    with_weight_decay,
)
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values

UNSTARTED = 225 * 2.0**-107
"""Fills a dampened buffer until its first update with momentum, as None does in torch.optim.

No count could tell that update, since momentum may start late. Every state dtype holds this number
exactly, and it is too small to matter to a reader that takes it for a momentum.
"""


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    b = momentum * b + (1 - dampening) * g      (b = g on the first update with momentum)
    w -= lr * b                                 (Nesterov: lr * (g + momentum * b))
    """
    if (old := state.momentum_buffer) is None:
        return -h.lr * grad, {}
    rate = h.lr
    if h.lr_in_momentum:
        grad, rate = h.lr * grad, 1.0
    if h.dampen_first or is_zero(h.dampening):
        buffer = h.momentum * old + (1 - h.dampening) * grad
    else:
        buffer = _dampened(xp, old, grad, h)
    stored, buffer = with_pauses(xp, old, buffer, grad, h)
    direction = buffer
    if h.nesterov and h.look_twice:
        direction = (1 + h.momentum) * grad + h.momentum**2 * buffer
    elif h.nesterov:
        direction = grad + h.momentum * buffer
    return -rate * direction, {"momentum_buffer": stored}


def _dampened(xp: Namespace, old: Array, grad: Array, h: Values) -> Array:
    dampening = xp.where(h.t > 1, h.dampening, 0.0)
    if isinstance(dampening, int | float):  # Untraced, `where` would cost calls for each tensor.
        started = xp.sign(xp.abs(old - UNSTARTED))
        return h.momentum * (started * old) + (1 - dampening * started) * grad
    return xp.where(old == UNSTARTED, grad, h.momentum * old + (1 - dampening) * grad)


def _first_buffer(options: Mapping[str, Any]) -> float:
    dampens = options["dampening"] or (options["pausing"] and not options["pauses"])
    return UNSTARTED if dampens and not options["dampen_first"] else 0.0


sgd = Rule(
    summary="Stochastic gradient descent, with optional momentum.",
    update=update,
    options={
        "lr": learning_rate(1.0),
        "momentum": momentum(0.0),
        "dampening": Number(0.0, "Share of each gradient kept out of the momentum.", high=1),
        "nesterov": Switch(False, "Use Nesterov momentum."),
        **decay_options(),
    },
    state={
        "momentum_buffer": Slot(
            _first_buffer, when="momentum", decay="momentum", pauses=("pauses", "dampening")
        )
    },
    constants={
        "lr_in_momentum": False,
        "dampen_first": False,
        "look_twice": False,
        "pauses": False,
    },
    conventions={
        "torch": Convention({"lr": 1e-3}, {"pauses": True}, note=PAUSES),
        "chainer": Convention(
            {"lr": 0.01},
            {"lr_in_momentum": True, "look_twice": True},
            note="MomentumSGD keeps lr inside the buffer; nesterov gives NesterovAG's recurrence.",
        ),
        "optax": Convention(),
        "keras": Convention(
            {"lr": 0.01, "decoupled_weight_decay": True},
            {"lr_in_momentum": True},
            note="lr is inside the momentum buffer.",
        ),
        "mlx": Convention(
            constants={"dampen_first": True, "pauses": True},
            note=f"Dampening applies from the first update. {PAUSES}",
        ),
    },
)
