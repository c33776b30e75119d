"""Adagrad."""

from optfactory.options import Number
from optfactory.rules.common import decay_options, epsilon, learning_rate, with_weight_decay
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    s = s + g^2
    w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
    """
    total = state.sum + grad**2
    root = xp.sqrt(total + h.eps) if h.eps_in_sqrt else xp.sqrt(total) + h.eps
    return -h.lr / (1 + (h.t - 1) * h.lr_decay) * grad / root, {"sum": total}


_INSIDE = "eps is inside the square root."

adagrad = Rule(
    summary="Adagrad (Duchi, Hazan and Singer, 2011).",
    update=update,
    options={
        "lr": learning_rate(0.01),
        "lr_decay": Number(0.0, "The rate falls as 1 / (1 + (t - 1) * lr_decay)."),
        "initial_accumulator_value": Number(0.0, "Where the sum of squares starts."),
        "eps": epsilon(1e-10),
        **decay_options(),
    },
    state={"sum": Slot(initial="initial_accumulator_value")},
    constants={"eps_in_sqrt": False},
    conventions={
        "torch": Convention(),
        "chainer": Convention({"lr": 1e-3, "eps": 1e-8}),
        "optax": Convention(
            {"eps": 1e-7, "initial_accumulator_value": 0.1}, {"eps_in_sqrt": True}, note=_INSIDE
        ),
        "keras": Convention(
            {
                "lr": 1e-3,
                "eps": 1e-7,
                "initial_accumulator_value": 0.1,
                "decoupled_weight_decay": True,
            },
            {"eps_in_sqrt": True},
            note=_INSIDE,
        ),
        "mlx": Convention({"eps": 1e-8}),
    },
)
