"""AdEMAMix."""

from optfactory.rules import (
    Array,
    Convention,
    Namespace,
    Number,
    Rule,
    Slot,
    Update,
    Values,
    beta,
    bias_correction,
    decay_options,
    epsilon,
    learning_rate,
    with_weight_decay,
)


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    m = beta1 * m + (1 - beta1) * g
    s = beta3 * s + (1 - beta3) * g
    v = beta2 * v + (1 - beta2) * g^2
    w -= lr * (m / (1 - beta1^t) + alpha * s) / (sqrt(v / (1 - beta2^t)) + eps)
    """
    fast = h.beta1 * state.exp_avg + (1 - h.beta1) * grad
    slow = h.beta3 * state.exp_avg_slow + (1 - h.beta3) * grad
    v = h.beta2 * state.exp_avg_sq + (1 - h.beta2) * grad**2
    c1, c2 = bias_correction(xp, h.beta1, h.t), bias_correction(xp, h.beta2, h.t)
    mixed = 1 / c1 * fast + h.alpha * slow
    increment = -h.lr * mixed / (xp.sqrt(1 / c2 * v + h.eps_root) + h.eps)
    return increment, {"exp_avg": fast, "exp_avg_slow": slow, "exp_avg_sq": v}


ademamix = Rule(
    summary="Adam with a second, much slower average of gradients (Pagliardini et al., 2024).",
    update=update,
    options={
        "lr": learning_rate(1e-3),
        "beta1": beta(1, 0.9),
        "beta2": beta(2, 0.999),
        "beta3": beta(3, 0.9999, "Decay of the slow average of gradients."),
        "alpha": Number(5.0, "Weight of the slow average."),
        "eps": epsilon(1e-8),
        **decay_options(decoupled=True),
    },
    state={
        "exp_avg": Slot(decay="beta1"),
        "exp_avg_slow": Slot(decay="beta3"),
        "exp_avg_sq": Slot(),
    },
    constants={"eps_root": 0.0},
    conventions={
        "optax": Convention(options={"eps_root": Number(0.0, "Optax adds it inside the root.")})
    },
    interface=1,
)
