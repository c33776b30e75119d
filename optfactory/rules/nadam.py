"""NAdam."""

from optfactory.options import Number
from optfactory.rules.adam import CHAINER_NAMES, EPS_ROOT, MOMENT_SLOTS, adam_options, moments
from optfactory.rules.common import bias_correction, decay_options, is_zero, with_weight_decay
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values
from optfactory.rules.unsupported import Unsupported


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    m, v as in Adam
    mu(t) = beta1 * (1 - 0.96^(t * momentum_decay) / 2),  P = mu(1) * ... * mu(t)
    n = (1 - mu(t)) / (1 - P) * g + mu(t + 1) / (1 - P * mu(t + 1)) * m
    w -= lr * n / (sqrt(v / (1 - beta2^t)) + eps)
    """
    m, v = moments(grad, state, h)
    mu = h.beta1 * (1 - h.ramp * 0.96 ** (h.t * h.momentum_decay))
    mu_next = h.beta1 * (1 - h.ramp * 0.96 ** ((h.t + 1) * h.momentum_decay))
    product = state.mu_product * mu
    later = product if h.one_correction else product * mu_next
    ahead = (1 - mu) / (1 - product) * grad + mu_next / (1 - later) * m
    root = xp.sqrt(bias_correction(xp, h.beta2, h.t))
    padded = v if is_zero(h.eps_root) else v + h.eps_root * root**2
    increment = -h.lr * root * ahead / (xp.sqrt(padded) + h.eps * root)
    return increment, {"exp_avg": m, "exp_avg_sq": v, "mu_product": product}


nadam = Rule(
    summary="Adam with Nesterov momentum (Dozat, 2016).",
    update=update,
    options={
        **adam_options(lr=2e-3),
        "momentum_decay": Number(4e-3, "How fast the momentum ramps up to beta1."),
        **decay_options(),
    },
    state={**MOMENT_SLOTS, "mu_product": Slot(initial=1.0, scalar=True)},
    native_names=CHAINER_NAMES,
    constants={"ramp": 0.5, "eps_root": 0.0, "one_correction": False},
    conventions={
        "torch": Convention(),
        "optax": Convention(
            {"decoupled_weight_decay": True},
            {"ramp": 0.0, "momentum_decay": 0.0},
            {"eps_root": EPS_ROOT},
            note="The momentum does not ramp up.",
            unsupported={"nesterov": Unsupported(True, "Without it, the rule is adam.")},
        ),
        "timm": Convention(
            {"lr": 1e-3, "weight_decay": 0.01, "decoupled_weight_decay": True},
            {"ramp": 0.0, "momentum_decay": 0.0, "one_correction": True},
            note="timm's NAdamW. The momentum does not ramp up, and g and m share one correction.",
        ),
        "keras": Convention(
            {"lr": 1e-3, "eps": 1e-7, "momentum_decay": 1.0, "decoupled_weight_decay": True}
        ),
    },
)
