"""Prodigy."""

from optfactory import rules
from optfactory.rules import Array, Namespace, Number, Rule, Slot, Switch, Update, Values


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    m = beta1 * m + (1 - beta1) * d * g,  v = beta2 * v + (1 - beta2) * (d * g)^2
    s = beta3 * s + d / d0 * d * lr * g
    r = beta3 * r + total(d / d0 * d * lr * g * (p0 - w))       (p0 is the first w)
    D = max(d, d_coef * r / total(|s|))
    w -= d * lr * (m / (sqrt(v) + D * eps) + weight_decay * w),  and then d = D
    d and r are shared by all parameters. At a rate of 0, or while s is 0, nothing is learnt.
    """
    if not (h.decouple or rules.is_zero(h.weight_decay)):
        grad = grad + h.weight_decay * xp.finite(param)
    d, rate = state.d, state.d * h.lr
    if h.use_bias_correction:
        first, second = (rules.bias_correction(xp, b, state.k + 1) for b in (h.beta1, h.beta2))
        rate = rate * xp.sqrt(second) / first
    beta3 = xp.sqrt(h.beta2) if h.beta3 is None else h.beta3
    on = xp.where(h.lr > 0, 1.0, 0.0)
    b1, b2, b3 = (xp.where(h.lr > 0, beta, 1.0) for beta in (h.beta1, h.beta2, beta3))
    m = b1 * state.exp_avg + (1 - b1) * d * grad
    v = b2 * state.exp_avg_sq + (1 - b2) * d * d * grad**2
    s = b3 * state.s + d / h.d0 * (on * d if h.safeguard_warmup else rate) * grad

    r = beta3 * state.d_numerator + xp.total(grad * xp.finite(state.p0 - param) * (d / h.d0 * rate))
    spread = xp.total(xp.abs(s) * on)
    learns = spread != 0
    d_max = xp.maximum(state.d_max, xp.where(learns, h.d_coef * r / spread, 0.0))
    if h.growth_rate is not None:  # The first rise from d0 has no limit.
        d = xp.where(d > h.d0 * (1 + 1e-6), xp.minimum(d_max, d * h.growth_rate), d_max)
    d = xp.where(learns, d_max if h.growth_rate is None else d, state.d)

    rate = xp.where(learns, rate, 0.0)
    renewed = xp.where(h.beta1 == 0, d / state.d, 1.0)  # With no momentum, the new d applies.
    step = rules.before_decay(xp, -rate * renewed * m / (xp.sqrt(v) + d * h.eps), grad, h)
    if h.decouple and not rules.is_zero(h.weight_decay):
        step = step - rate * h.weight_decay * xp.finite(param)
    shared = {"d": d, "d_max": d_max, "d_numerator": xp.where(learns, r, state.d_numerator)}
    shared["k"] = state.k + xp.where(learns, 1.0, 0.0)
    return step, {"exp_avg": m, "exp_avg_sq": v, "s": s, **shared}


prodigy = Rule(
    summary="Adam that estimates its own rate, d (Mishchenko and Defazio, 2024).",
    update=update,
    options={
        "lr": Number(1.0, "Factor on the estimated rate.", aliases=("learning_rate",)),
        "beta1": rules.beta(1, 0.9),
        "beta2": rules.beta(2, 0.999),
        "beta3": Number(None, "Decay of the sums behind d. None is sqrt(beta2).", high=1),
        "eps": rules.epsilon(1e-8),
        "weight_decay": rules.weight_decay(0.0),
        "decouple": Switch(True, "Take the decay off the weights, and leave the gradient alone."),
        "use_bias_correction": Switch(False, "Apply Adam's bias correction."),
        "safeguard_warmup": Switch(False, "Keep lr out of s, so that a warm-up cannot inflate d."),
        "d0": Number(1e-6, "The first d.", above=True),
        "d_coef": Number(1.0, "Factor on the estimate of d.", above=True),
        "growth_rate": Number(None, "Limit on d's growth in one update.", low=1, infinite=True),
    },
    state={
        "exp_avg": Slot(decay="beta1"),
        "exp_avg_sq": Slot(),
        "s": Slot(decay="beta2"),
        "p0": Slot(weights=True),
        **dict.fromkeys(("d", "d_max"), Slot("d0", scalar=True, shared=True)),
        **dict.fromkeys(("d_numerator", "k"), Slot(scalar=True, shared=True)),
    },
    norms_only=True,
    estimates_lr=True,
    only_at_default={
        "slice_p": rules.Unsupported(1, "Save memory with state_dtype."),
        "fsdp_in_use": rules.Unsupported(False, "Sharded parameters are summed without it."),
    },
)
