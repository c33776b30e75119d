"""Lion."""

from optfactory.rules.common import beta, decay_options, learning_rate, with_weight_decay
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    w -= lr * sign(beta1 * m + (1 - beta1) * g)
    m = beta2 * m + (1 - beta2) * g
    """
    direction = xp.sign(h.beta1 * state.exp_avg + (1 - h.beta1) * grad)
    return -h.lr * direction, {"exp_avg": h.beta2 * state.exp_avg + (1 - h.beta2) * grad}


lion = Rule(
    summary="Evolved sign momentum (Chen et al., 2023).",
    update=update,
    options={
        "lr": learning_rate(1e-4),
        "beta1": beta(1, 0.9, "Weight of the average in the direction."),
        "beta2": beta(2, 0.99, "Decay of the running average of gradients."),
        **decay_options(decoupled=True),
    },
    state={"exp_avg": Slot(decay="beta2")},
    conventions={
        "optax": Convention({"weight_decay": 1e-3}),
        "keras": Convention({"lr": 1e-3}),
        "mlx": Convention(),
    },
)
