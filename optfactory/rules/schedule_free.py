"""Schedule-Free AdamW."""

from dataclasses import replace

from optfactory import rules
from optfactory.rules import Array, Namespace, Number, Rule, Slot, Update, Values


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    rate = lr * min(1, t / warmup_steps),  v = beta2 * v + (1 - beta2) * g^2
    z -= rate * (g / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * w)    (z starts as w)
    x = the mean of every z so far, each weighted by t^r * (largest rate yet)^weight_lr_power
    w = beta1 * x + (1 - beta1) * z
    Training takes its gradients at w. The weights to evaluate are x, which w and z imply.
    """
    rate = h.lr * xp.minimum(h.t / xp.maximum(h.warmup_steps, 1.0), 1.0)
    lr_max = xp.maximum(state.lr_max, rate)
    weight = h.t**h.r * lr_max**h.weight_lr_power
    weight_sum = state.weight_sum + weight
    share = weight / xp.where(weight_sum > 0, weight_sum, 1.0)
    follows = 1 - h.beta1 * (1 - share)  # How much of z's step w takes at once.

    v = h.beta2 * state.exp_avg_sq + (1 - h.beta2) * grad**2
    root = xp.sqrt(rules.bias_correction(xp, h.beta2, h.t))
    z_step = -rate * root * grad / (xp.sqrt(v) + h.eps * root)
    decays = not rules.is_zero(h.weight_decay)
    decay = rate * h.weight_decay * xp.finite(param) if decays else 0.0
    z = state.z + (z_step - decay if decays else z_step)

    # From the new z, since XLA would copy an old one that both z and w read.
    step = share * xp.finite(z - param) + (follows - share) * z_step
    step = rules.before_decay(xp, step + share * decay if decays else step, grad, h)
    new = {"z": z, "exp_avg_sq": v, "lr_max": lr_max, "weight_sum": weight_sum}
    return step - follows * decay if decays else step, new


def average(xp: Namespace, param: Array, state: Values, h: Values) -> Array:
    return param + (1 - 1 / h.beta1) * (state.z - param)


schedule_free_adamw = Rule(
    summary="AdamW that averages its weights in place of a schedule (Defazio et al., 2024).",
    update=update,
    options={
        "lr": rules.learning_rate(0.0025),
        "beta1": replace(rules.beta(1, 0.9, "The average's share of the weights."), above=True),
        "beta2": rules.beta(2, 0.999),
        "eps": rules.epsilon(1e-8),
        "weight_decay": rules.weight_decay(0.0),
        "warmup_steps": Number(0.0, "Updates over which the rate rises to lr.", none_is_zero=True),
        "r": Number(0.0, "The average weights each update by its number to this power."),
        "weight_lr_power": Number(2.0, "And by the largest rate so far, to this power."),
    },
    state={
        "z": Slot(weights=True),
        "exp_avg_sq": Slot(),
        **dict.fromkeys(("lr_max", "weight_sum"), Slot(scalar=True)),
    },
    eval_weights=average,
)
