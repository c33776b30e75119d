"""ADOPT."""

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
    beta,
    decay_options,
    learning_rate,
    with_weight_decay,
)


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    g += weight_decay * w                       (unless decoupled_weight_decay)
    u = clip(g / max(sqrt(v), eps), +-(t - 1)^(1/4))
    m = beta1 * m + (1 - beta1) * u
    w -= lr * m
    w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)
    v = beta2 * v + (1 - beta2) * g^2
    The first update only decays the weights, if that is decoupled, and sets v = g^2.
    """
    if not h.decays_first:
        moves = xp.where(h.t > 1, 1.0, 0.0)
        h = Values(**vars(h) | {"lr": h.lr * moves})
    return decayed_update(xp, grad, param, state, h)


@with_weight_decay
def decayed_update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    beta1, beta2 = xp.where(h.t > 1, h.beta1, 1.0), xp.where(h.t > 1, h.beta2, 0.0)
    normalised = grad / xp.maximum(xp.sqrt(state.exp_avg_sq), h.eps)
    if h.use_clipping:
        limit = xp.sqrt(xp.sqrt(h.t - 1)) if h.clip_exp is None else (h.t - 1) ** h.clip_exp
        normalised = xp.clip(normalised, -limit, limit)
    m = beta1 * state.exp_avg + (1 - beta1) * normalised
    v = beta2 * state.exp_avg_sq + (1 - beta2) * grad**2
    direction = beta1 * m + (1 - beta1) * normalised if h.nesterov else m
    return -h.lr * direction, {"exp_avg": m, "exp_avg_sq": v}


adopt = Rule(
    summary="Adam that normalises by the previous second moment (Taniguchi et al., 2024).",
    update=update,
    options={
        "lr": learning_rate(1e-3),
        "beta1": beta(1, 0.9, "Decay of the running average of normalised gradients."),
        "beta2": beta(2, 0.9999),
        "eps": Number(1e-6, "Floor of the denominator.", above=True, aliases=("epsilon",)),
        "use_clipping": Switch(True, "Limit the normalised gradient, which steadies the start."),
        **decay_options(),
    },
    state={"exp_avg": Slot(decay="beta1"), "exp_avg_sq": Slot()},
    constants={"nesterov": False, "clip_exp": None, "decays_first": True},
    conventions={
        "optax": Convention(options={"nesterov": Switch(False, "Optax can look one step ahead.")}),
        "timm": Convention(
            constants={"decays_first": False},
            options={"clip_exp": Number(0.333, "timm limits u to (t - 1) to this power.")},
            note="The first update does not decay the weights.",
        ),
    },
    interface=1,
)
