"""LARS."""

from optfactory.options import Number, Switch
from optfactory.rules.common import (
    before_decay,
    epsilon,
    is_zero,
    learning_rate,
    momentum,
    trust_ratio,
    weight_decay,
)
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values
from optfactory.rules.unsupported import LARS_MASKS


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    u = g + weight_decay * w
    r = trust_coefficient * norm(w) / (norm(u) + eps)       (1 if either norm is 0)
    b = momentum * b + lr * r * u
    w -= b                                                  (Nesterov: lr * r * u + momentum * b)
    """
    if not is_zero(h.weight_decay):
        grad = grad + h.weight_decay * param
    ratio = trust_ratio(xp, xp.norm(param), xp.norm(grad), h.trust_coefficient, h.eps)
    step = grad * (-h.lr * ratio)
    if state.momentum_buffer is None:
        return before_decay(xp, step, grad, h), {}
    buffer = h.momentum * state.momentum_buffer
    buffer -= step
    step = step - h.momentum * buffer if h.nesterov else -buffer
    return before_decay(xp, step, grad, h), {"momentum_buffer": buffer}


lars = Rule(
    summary="Momentum with a trust ratio for each tensor (You, Gitman and Ginsburg, 2017).",
    update=update,
    options={
        "lr": learning_rate(1.0),
        "momentum": momentum(0.9),
        "trust_coefficient": Number(
            1e-3, "A step's size relative to the weights, at lr 1.", aliases=("trust_coeff",)
        ),
        "eps": epsilon(0.0),
        "nesterov": Switch(False, "Use Nesterov momentum."),
        "weight_decay": weight_decay(0.0),
    },
    state={"momentum_buffer": Slot(when="momentum")},
    elementwise=False,
    norms_only=True,
    conventions={"optax": Convention(unsupported=LARS_MASKS)},
)
