"""Adamax."""

from optfactory.rules.adam import CHAINER_NAMES, adam_options
from optfactory.rules.common import bias_correction, decay_options, with_weight_decay
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    m = beta1 * m + (1 - beta1) * g
    u = max(beta2 * u, |g| + eps)
    w -= lr / (1 - beta1^t) * m / u
    """
    m = h.beta1 * state.exp_avg + (1 - h.beta1) * grad
    if h.eps_after_max:
        peak = xp.maximum(h.beta2 * state.exp_inf, xp.abs(grad))
        denominator = peak + h.eps
    else:
        denominator = peak = xp.maximum(h.beta2 * state.exp_inf, xp.abs(grad) + h.eps)
    c1 = bias_correction(xp, h.beta1, h.t) if h.bias_correction else 1.0
    return -h.lr / c1 * m / denominator, {"exp_avg": m, "exp_inf": peak}


adamax = Rule(
    summary="Adam with the infinity norm (Kingma and Ba, 2015).",
    update=update,
    options={**adam_options(lr=2e-3), **decay_options()},
    state={"exp_avg": Slot(decay="beta1"), "exp_inf": Slot()},
    native_names=CHAINER_NAMES,
    constants={"eps_after_max": False, "bias_correction": True},
    conventions={
        "torch": Convention(),
        "optax": Convention({"decoupled_weight_decay": True}),
        "keras": Convention(
            {"lr": 1e-3, "eps": 1e-7, "decoupled_weight_decay": True},
            {"eps_after_max": True},
            note="eps is added after the maximum.",
        ),
        "mlx": Convention(
            constants={"eps_after_max": True, "bias_correction": False},
            note="eps is added after the maximum, and there is no bias correction.",
        ),
    },
)
