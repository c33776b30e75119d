"""Averaged SGD."""

import math

from optfactory.options import Number
from optfactory.rules.common import before_decay, decaying, is_zero, learning_rate, weight_decay
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    w -= eta * (g + (weight_decay + lambd) * w)     (eta = lr and mu = 1 on the first update)
    ax += mu * (w - ax)
    eta = lr / (1 + lambd * lr * t)^alpha,  mu = 1 / max(1, t - t0)
    The model keeps w. The average, ax, is in the optimizer's state.
    """
    if not is_zero(h.weight_decay):
        grad = grad + h.weight_decay * decaying(xp, param, h)
    eta = xp.where(h.t > 1, state.eta, h.lr)
    step = before_decay(xp, -eta * grad, grad, h) - eta * h.lambd * param
    return step, {
        "ax": (1 - state.mu) * state.ax + state.mu * (param + step),
        "eta": h.lr / (1 + h.lambd * h.lr * h.t) ** h.alpha,
        "mu": 1 / xp.maximum(h.t - h.t0, 1.0),
    }


asgd = Rule(
    summary="SGD that also averages its iterates (Polyak and Juditsky, 1992).",
    update=update,
    options={
        "lr": learning_rate(0.01),
        "lambd": Number(1e-4, "Decay of the weights, and of the rate."),
        "alpha": Number(0.75, "The power by which the rate falls."),
        "t0": Number(1e6, "The update after which averaging starts.", low=-math.inf),
        "weight_decay": weight_decay(0.0),
    },
    state={"eta": Slot("lr", scalar=True), "mu": Slot(1.0, scalar=True), "ax": Slot(exact=True)},
    conventions={"torch": Convention()},
)
