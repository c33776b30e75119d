"""Stochastic gradient descent, with momentum."""

from optfactory.options import Number, Switch
from optfactory.rules.common import (
    decay_options,
    is_zero,
    learning_rate,
    momentum,
    with_weight_decay,
)
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    b = momentum * b + (1 - dampening) * g      (b = g on the first update)
    w -= lr * b                                 (Nesterov: lr * (g + momentum * b))
    """
    if state.momentum_buffer is None:
        return -h.lr * grad, {}
    rate = h.lr
    if h.lr_in_momentum:
        grad, rate = h.lr * grad, 1.0
    always = h.dampen_first or is_zero(h.dampening)
    weight = 1 - h.dampening if always else xp.where(h.t > 1, 1 - h.dampening, 1.0)
    buffer = h.momentum * state.momentum_buffer + weight * grad
    direction = buffer
    if h.nesterov and h.look_twice:
        direction = (1 + h.momentum) * grad + h.momentum**2 * buffer
    elif h.nesterov:
        direction = grad + h.momentum * buffer
    return -rate * direction, {"momentum_buffer": buffer}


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
    state={"momentum_buffer": Slot(when="momentum")},
    constants={"lr_in_momentum": False, "dampen_first": False, "look_twice": False},
    conventions={
        "torch": Convention(
            {"lr": 1e-3},
            note="If momentum leaves zero mid-run, PyTorch does not dampen that update, and we do.",
        ),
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
            constants={"dampen_first": True}, note="Dampening applies from the first update."
        ),
    },
)
