"""RAdam."""

from optfactory.rules.adam import CHAINER_NAMES, MOMENT_SLOTS, adam_options, moments
from optfactory.rules.common import bias_correction, decay_options, with_weight_decay
from optfactory.rules.declaration import Convention, Rule, Update
from optfactory.rules.namespace import Array, Namespace, Values


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    m, v as in Adam
    L = 2 / (1 - beta2) - 1,  n = L - 2 * t * beta2^t / (1 - beta2^t)
    r = sqrt((n - 4) * (n - 2) * L / ((L - 4) * (L - 2) * n))
    w -= lr * m / (1 - beta1^t) * (r * sqrt(1 - beta2^t) / (sqrt(v) + eps) if n > 5 else 1)
    """
    m, v = moments(grad, state, h)
    c2 = bias_correction(xp, h.beta2, h.t)
    limit = 2 / (1 - h.beta2) - 1
    length = limit - 2 * h.t * (1 - c2) / c2
    adaptive = length > 5
    # The floors only keep the unused side of the `where` finite.
    length, limit = xp.maximum(length, 5.0), xp.maximum(limit, 5.0)
    rectifier = xp.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    scale = xp.where(adaptive, rectifier * xp.sqrt(c2) / (xp.sqrt(v) + h.eps), 1.0)
    increment = -h.lr / bias_correction(xp, h.beta1, h.t) * m * scale
    return increment, {"exp_avg": m, "exp_avg_sq": v}


radam = Rule(
    summary="Rectified Adam (Liu et al., 2020).",
    update=update,
    options={**adam_options(), **decay_options()},
    state=MOMENT_SLOTS,
    native_names=CHAINER_NAMES,
    conventions={"torch": Convention()},
)
