"""RMSprop."""

from optfactory.options import Number, Switch
from optfactory.rules.adam import NESTEROV
from optfactory.rules.common import (
    PAUSES,
    bias_correction,
    decay_options,
    epsilon,
    learning_rate,
    momentum,
    with_pauses,
    with_weight_decay,
)
from optfactory.rules.declaration import Convention, MeanSquare, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    v = rho * v + (1 - rho) * g^2
    a = rho * a + (1 - rho) * g                 (centered only: v - a^2 is used for v)
    b = momentum * b + g / (sqrt(v) + eps)
    w -= lr * b
    """
    v = h.rho * state.square_avg + (1 - h.rho) * grad**2
    new = {"square_avg": v}
    if h.bias_correction:
        correction = bias_correction(xp, h.rho, h.t)
        v = v / correction
    if h.centered:
        mean = new["grad_avg"] = h.rho * state.grad_avg + (1 - h.rho) * grad
        # Rounding can take the variance of a steady gradient below zero.
        floor = 0.0
        if h.bias_correction:
            mean = mean / correction
            if h.state_error:  # The correction cancels most of the stored variance, at first.
                floor = xp.where(h.t > 1, h.state_error * (1 - correction), 0.0) * mean**2
        v = xp.maximum(v - mean**2, floor)
    move = grad / (xp.sqrt(v + h.eps) if h.eps_in_sqrt else xp.sqrt(v) + h.eps)
    if state.momentum_buffer is None:
        return -h.lr * move, new
    rate = h.lr
    if h.lr_in_momentum:
        move, rate = h.lr * move, 1.0
    buffer = h.momentum * state.momentum_buffer + move
    new["momentum_buffer"], buffer = with_pauses(xp, state.momentum_buffer, buffer, move, h)
    return -rate * (move + h.momentum * buffer if h.nesterov else buffer), new


_EPS_IN_SQRT = Switch(False, "It moves eps inside the square root.", aliases=("eps_inside_sqrt",))
_INSIDE = "eps is inside the square root, and lr inside the momentum buffer."

rmsprop = Rule(
    summary="RMSprop (Tieleman and Hinton, 2012), with optional momentum and centering.",
    update=update,
    options={
        "lr": learning_rate(0.01),
        "rho": Number(0.99, "Decay of the running averages.", high=1, aliases=("alpha", "decay")),
        "eps": epsilon(1e-8),
        "momentum": momentum(0.0),
        "centered": Switch(False, "Divide by the gradient's deviation, not its magnitude."),
        **decay_options(),
    },
    state={
        "square_avg": MeanSquare(initial="initial_scale"),
        "momentum_buffer": Slot(when="momentum", decay="momentum", pauses=("pauses",)),
        "grad_avg": Slot(when="centered", decay="rho"),
    },
    native_names={"pytorch": {"rho": "alpha"}, "chainer": {"rho": "alpha"}},
    constants={
        "eps_in_sqrt": False,
        "lr_in_momentum": False,
        "nesterov": False,
        "pauses": False,
        "bias_correction": False,
        "initial_scale": 0.0,
    },
    conventions={
        "torch": Convention(constants={"pauses": True}, note=PAUSES),
        "chainer": Convention(
            constants={"lr_in_momentum": True},
            options={"eps_in_sqrt": _EPS_IN_SQRT},
            note="With centered, momentum and eps_inside_sqrt, this is RMSpropGraves.",
        ),
        "optax": Convention(
            {"rho": 0.9, "eps_in_sqrt": True},
            {"lr_in_momentum": True},
            {
                "eps_in_sqrt": _EPS_IN_SQRT,
                "nesterov": NESTEROV,
                "bias_correction": Switch(False, "Optax can divide the averages by 1 - rho^t."),
                "initial_scale": Number(0.0, "Optax starts the average of squares there."),
            },
            note=_INSIDE,
        ),
        "keras": Convention(
            {"lr": 1e-3, "rho": 0.9, "eps": 1e-7, "decoupled_weight_decay": True},
            {"eps_in_sqrt": True, "lr_in_momentum": True},
            note=_INSIDE,
        ),
        "mlx": Convention(),
    },
)
