"""LAMB."""

from optfactory.options import Number, Switch
from optfactory.rules.adam import CHAINER_NAMES, EPS_ROOT, MOMENT_SLOTS, adam_options
from optfactory.rules.common import (
    before_decay,
    bias_correction,
    is_zero,
    trust_ratio,
    weight_decay,
)
from optfactory.rules.declaration import Convention, Rule, Update
from optfactory.rules.namespace import Array, Namespace, Values


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    m, v as in Adam
    u = m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * w
    w -= lr * norm(w) / norm(u) * u             (the ratio is 1 if either norm is 0)
    """
    m = xp.lerp(state.exp_avg, grad, 1 - h.beta1)
    v = xp.lerp(state.exp_avg_sq, grad * grad, 1 - h.beta2)
    c2 = bias_correction(xp, h.beta2, h.t)
    root = xp.sqrt(v if is_zero(h.eps_root) else v + h.eps_root * c2)
    root += h.eps if h.correct_rate else h.eps * xp.sqrt(c2)
    # u is `scale * step`. The factor joins the last product, which saves a pass.
    step = before_decay(xp, m / root, grad, h, sign=-1)
    scale = xp.sqrt(c2) / bias_correction(xp, h.beta1, h.t)
    rate = h.lr
    if h.correct_rate:
        rate, scale = h.lr * scale if h.bias_correction else h.lr, 1.0
    shrink = h.lr * h.weight_decay if h.decay_first else 0.0
    if not (h.decay_first or is_zero(h.weight_decay)):
        step += h.weight_decay / scale * param
    size, length = xp.abs(1 - shrink) * xp.norm(param), scale * xp.norm(step)
    ratio = trust_ratio(xp, size, length)
    if h.trust_clip:
        ratio = xp.minimum(ratio, 1.0)
    if h.correct_rate:
        bounded = xp.maximum(xp.minimum(ratio, h.max_coeff), h.min_coeff)
        ratio = xp.where((size > 0) & (length > 0), bounded, 1.0)
    step *= -rate * scale * ratio
    if not is_zero(shrink):
        step -= shrink * param
    return step, {"exp_avg": m, "exp_avg_sq": v}


lamb = Rule(
    summary="Adam with a trust ratio for each tensor (You et al., 2020).",
    update=update,
    options={**adam_options(eps=1e-6), "weight_decay": weight_decay(0.0)},
    state=MOMENT_SLOTS,
    native_names=CHAINER_NAMES,
    norms_only=True,
    constants={"eps_root": 0.0, "decay_first": False, "trust_clip": False, "correct_rate": False},
    conventions={
        "optax": Convention(options={"eps_root": EPS_ROOT}),
        "keras": Convention(
            {"eps": 1e-7},
            {"decay_first": True},
            note="The weights decay first, outside the trust ratio.",
        ),
        "timm": Convention(
            {"weight_decay": 0.01},
            options={
                "trust_clip": Switch(False, "timm can limit the trust ratio to 1."),
                "decay_first": Switch(
                    False, "timm can decay outside the trust ratio.", aliases=("decoupled_decay",)
                ),
            },
            note="timm also clips the norm to 1, and gives Adam to tensors without decay. A recipe "
            "does so with clip and groups.",
        ),
        "deepspeed": Convention(
            {"eps": 1e-8},
            {"correct_rate": True},
            {
                "bias_correction": Switch(True, "DeepSpeed can leave the rate uncorrected."),
                "max_coeff": Number(10.0, "DeepSpeed's largest trust ratio."),
                "min_coeff": Number(0.01, "DeepSpeed's smallest trust ratio."),
            },
            note="Bias correction scales the rate, and not u.",
        ),
    },
)
