"""LARS."""

from optfactory.options import Number, Switch
from optfactory.rules.common import (
    before_decay,
    decaying,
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
    if h.lr_outside_momentum:
        return timm_update(xp, grad, param, state, h)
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


def timm_update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    size, slope = xp.norm(param), xp.norm(grad)
    ratio = trust_ratio(xp, size, slope, h.trust_coefficient, h.weight_decay * size + h.eps)
    if h.trust_clip:
        ratio = xp.minimum(ratio / xp.maximum(h.lr, 1e-30), 1.0)
    if not h.always_adapt:
        ratio = xp.where(h.weight_decay == 0, 1.0, ratio)
    direction, new = (grad + h.weight_decay * decaying(xp, param, h)) * ratio, {}
    if state.momentum_buffer is not None:
        buffer = new["momentum_buffer"] = h.momentum * state.momentum_buffer + direction
        direction = direction + h.momentum * buffer if h.nesterov else buffer
    return before_decay(xp, -h.lr * direction, grad, h), new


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
    norms_only=True,
    constants={"lr_outside_momentum": False},
    conventions={
        "optax": Convention(unsupported=LARS_MASKS),
        "timm": Convention(
            {"momentum": 0.0, "eps": 1e-8},
            {"lr_outside_momentum": True},
            {
                "trust_clip": Switch(False, "timm's LARC uses min(r / lr, 1) for r."),
                "always_adapt": Switch(False, "timm can apply r to a tensor without decay too."),
            },
            note="r divides by norm(g) + weight_decay * norm(w), and is 1 without decay. lr is "
            "outside the momentum buffer.",
        ),
    },
)
