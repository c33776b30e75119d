"""Adadelta."""

from optfactory.options import Number
from optfactory.rules.common import decay_options, epsilon, learning_rate, with_weight_decay
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    v = rho * v + (1 - rho) * g^2
    d = sqrt(u + eps) / sqrt(v + eps) * g
    u = rho * u + (1 - rho) * d^2
    w -= lr * d
    """
    square = h.rho * state.square_avg + (1 - h.rho) * grad**2
    move = xp.sqrt((state.acc_delta + h.eps) / (square + h.eps)) * grad
    moved = h.rho * state.acc_delta + (1 - h.rho) * move**2
    return -h.lr * move, {"square_avg": square, "acc_delta": moved}


adadelta = Rule(
    summary="Adadelta (Zeiler, 2012).",
    update=update,
    options={
        "lr": learning_rate(1.0),
        "rho": Number(0.95, "Decay of both running averages.", high=1),
        "eps": epsilon(1e-8),
        **decay_options(),
    },
    state={"square_avg": Slot(), "acc_delta": Slot()},
    conventions={
        "torch": Convention({"rho": 0.9, "eps": 1e-6}),
        "chainer": Convention({"eps": 1e-6}),
        "optax": Convention({"rho": 0.9, "eps": 1e-6}),
        "keras": Convention({"lr": 1e-3, "eps": 1e-7, "decoupled_weight_decay": True}),
        "mlx": Convention({"rho": 0.9, "eps": 1e-6}),
    },
)
