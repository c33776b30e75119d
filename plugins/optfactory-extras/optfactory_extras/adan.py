"""Adan."""

from optfactory.rules import (
    Array,
    Convention,
    Namespace,
    Number,
    Rule,
    Slot,
    Switch,
    Update,
    Values,
    before_decay,
    beta,
    bias_correction,
    epsilon,
    is_zero,
    learning_rate,
    weight_decay,
)


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    d = g - previous g                          (0 at first)
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * d
    n = beta3 * n + (1 - beta3) * (g + beta2 * d)^2
    w -= lr * (m / (1 - beta1^t) + beta2 * v / (1 - beta2^t)) / (sqrt(n / (1 - beta3^t)) + eps)
    w /= 1 + lr * weight_decay                  (no_prox: subtract lr * weight_decay * old w)
    """
    change = xp.where(h.t > 1, 1.0, 0.0) * (grad - state.previous_grad)
    ahead = 1 - h.beta2 if h.complement_beta2 else h.beta2
    m = h.beta1 * state.exp_avg + (1 - h.beta1) * grad
    v = h.beta2 * state.exp_avg_diff + (1 - h.beta2) * change
    n = h.beta3 * state.exp_avg_sq + (1 - h.beta3) * (grad + ahead * change) ** 2
    c1, c2, c3 = (bias_correction(xp, decay, h.t) for decay in (h.beta1, h.beta2, h.beta3))
    direction = 1 / c1 * m + ahead / c2 * v
    increment = -h.lr * direction / (xp.sqrt(1 / c3 * n + h.eps_root) + h.eps)
    increment = before_decay(xp, increment, grad, h)
    if not is_zero(h.weight_decay):
        decay = h.lr * h.weight_decay
        increment = (increment - decay * param) * (1.0 if h.no_prox else 1 / (1 + decay))
    return increment, {"exp_avg": m, "exp_avg_diff": v, "exp_avg_sq": n, "previous_grad": grad}


adan = Rule(
    summary="Adaptive Nesterov momentum (Xie et al., 2022).",
    update=update,
    options={
        "lr": learning_rate(1e-3),
        "beta1": beta(1, 0.98),
        "beta2": beta(2, 0.92, "Decay of the running average of gradient differences."),
        "beta3": beta(3, 0.99, "Decay of the running average of squares."),
        "eps": epsilon(1e-8),
        "weight_decay": weight_decay(0.0),
        "no_prox": Switch(False, "Decay as AdamW does, instead of dividing the new weight."),
    },
    state={
        "exp_avg": Slot(decay="beta1"),
        "exp_avg_diff": Slot(decay="beta2"),
        "exp_avg_sq": Slot(),
        "previous_grad": Slot(),
    },
    constants={"complement_beta2": False, "eps_root": 0.0},
    conventions={
        "optax": Convention(
            constants={"complement_beta2": True, "no_prox": True},
            options={"eps_root": Number(1e-8, "Optax adds it inside the root.")},
            note="The differences are weighted by 1 - beta2, and the decay is AdamW's.",
        )
    },
    interface=1,
)
