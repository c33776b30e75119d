"""AdaBelief."""

from optfactory.options import Number
from optfactory.rules.adam import CHAINER_NAMES, NESTEROV, adam_options, looked_ahead
from optfactory.rules.common import bias_correction, decay_options, with_weight_decay
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    m = beta1 * m + (1 - beta1) * g
    s = beta2 * s + (1 - beta2) * (g - m)^2 + eps_root
    w -= lr * m / (1 - beta1^t) / (sqrt(s / (1 - beta2^t)) + eps)
    """
    m = h.beta1 * state.exp_avg + (1 - h.beta1) * grad
    s = h.beta2 * state.exp_avg_var + (1 - h.beta2) * (grad - m) ** 2 + h.eps_root
    root = xp.sqrt(bias_correction(xp, h.beta2, h.t))
    rate = h.lr * root / bias_correction(xp, h.beta1, h.t)
    ahead = looked_ahead(xp, m, grad, h) if h.nesterov else m
    return -rate * ahead / (xp.sqrt(s) + h.eps * root), {"exp_avg": m, "exp_avg_var": s}


adabelief = Rule(
    summary="Adam on the gradient's variance around its average (Zhuang et al., 2020).",
    update=update,
    options={
        **adam_options(eps=1e-16),
        "eps_root": Number(1e-16, "Added to the stored variance on every update."),
        **decay_options(decoupled=True),
    },
    state={"exp_avg": Slot(decay="beta1"), "exp_avg_var": Slot()},
    native_names=CHAINER_NAMES,
    constants={"nesterov": False},
    conventions={"optax": Convention(options={"nesterov": NESTEROV})},
)
