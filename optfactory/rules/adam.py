"""Adam and AdamW, with AMSGrad as a switch."""

from dataclasses import replace

from optfactory.options import Number, Option, Switch
from optfactory.rules.common import (
    before_decay,
    beta,
    bias_correction,
    decay_options,
    epsilon,
    is_zero,
    learning_rate,
    with_weight_decay,
)
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values
from optfactory.rules.unsupported import ADABOUND, PARTIAL_CORRECTION

MOMENT_SLOTS = {"exp_avg": Slot(decay="beta1"), "exp_avg_sq": Slot()}
CHAINER_NAMES = {"chainer": {"lr": "alpha"}}


def adam_options(lr: float = 1e-3, eps: float = 1e-8) -> dict[str, Option]:
    """The options of Adam's whole family."""
    return {
        "lr": learning_rate(lr, "alpha"),
        "beta1": beta(1, 0.9),
        "beta2": beta(2, 0.999),
        "eps": epsilon(eps),
    }


def moments(grad: Array, state: Values, h: Values) -> tuple[Array, Array]:
    """The new running averages of the gradient and of its square."""
    return (
        h.beta1 * state.exp_avg + (1 - h.beta1) * grad,
        h.beta2 * state.exp_avg_sq + (1 - h.beta2) * grad**2,
    )


def looked_ahead(xp: Namespace, m: Array, grad: Array, h: Values) -> Array:
    """Optax's Nesterov form of the first moment, still to be divided by `1 - beta1^t`."""
    shift = bias_correction(xp, h.beta1, h.t) / bias_correction(xp, h.beta1, h.t + 1)
    return h.beta1 * shift * m + (1 - h.beta1) * grad


@with_weight_decay
def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g^2           (amsgrad: the largest v so far is used)
    w -= lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
    """
    m, v = moments(grad, state, h)
    new = {"exp_avg": m, "exp_avg_sq": v}
    c1 = bias_correction(xp, h.beta1, h.t) if h.bias_correction else 1.0
    c2 = bias_correction(xp, h.beta2, h.t) if h.bias_correction else 1.0
    if h.nesterov:
        m = looked_ahead(xp, m, grad, h)
    if h.amsgrad:
        if h.max_after_correction:
            v, c2 = v / c2, 1.0
        v = new["max_exp_avg_sq"] = xp.maximum(state.max_exp_avg_sq, v)
    if not is_zero(h.eps_root):
        v = v + h.eps_root * c2
    # The fraction is multiplied through by sqrt(c2), which keeps c2 out of the array arithmetic.
    eps = h.eps if h.eps_before_correction else h.eps * xp.sqrt(c2)
    increment = -h.eta * h.lr * xp.sqrt(c2) / c1 * m / (xp.sqrt(v) + eps)
    if not is_zero(h.weight_decay_rate):
        increment = before_decay(xp, increment, grad, h) - h.eta * h.weight_decay_rate * param
    return increment, new


EPS_ROOT = Number(0.0, "Optax adds it inside the square root.")
NESTEROV = Switch(False, "Optax can use Nesterov momentum.")
_EARLY_EPS = "eps is added before bias correction, so it acts 32 times larger at first."
_ETA = Number(1.0, "Chainer multiplies both the step and the decay by it.")
_DECAY_RATE = Number(0.0, "Chainer takes it off the weight without scaling it by lr.")
_SPARSE_ADAM = Convention(
    constants={
        "eps_before_correction": True,
        "weight_decay": 0.0,
        "decoupled_weight_decay": False,
        "amsgrad": False,
    },
    note=f"With lazy_rows, this is torch.optim.SparseAdam. {_EARLY_EPS}",
)


def _chainer(decoupled: bool) -> Convention:
    """Chainer's decoupled decay is `weight_decay_rate`. Its coupled decay is a hook."""
    fixed: dict[str, float] = {"eps_before_correction": True, "decoupled_weight_decay": False}
    rate, note = _DECAY_RATE, _EARLY_EPS
    if decoupled:
        fixed["weight_decay"] = 0.0
        rate = replace(rate, none_is_zero=True, aliases=("weight_decay", "wd"))
        note += " The decay is not scaled by lr."
    options = {"eta": _ETA, "weight_decay_rate": rate}
    return Convention(constants=fixed, options=options, note=note, unsupported=ADABOUND)


def _declare(summary: str, decoupled: bool, decays: dict[str, float]) -> Rule:
    def decay(convention: str) -> dict[str, float]:
        return {"weight_decay": decays.get(convention, 0.0)}

    return Rule(
        summary=summary,
        update=update,
        options={
            **adam_options(),
            **decay_options(decays.get("torch", 0.0), decoupled=decoupled),
            "amsgrad": Switch(False, "Divide by the largest second moment so far."),
        },
        state={**MOMENT_SLOTS, "max_exp_avg_sq": Slot(when="amsgrad")},
        native_names=CHAINER_NAMES,
        constants={
            "bias_correction": True,
            "eps_before_correction": False,
            "max_after_correction": False,
            "nesterov": False,
            "eps_root": 0.0,
            "eta": 1.0,
            "weight_decay_rate": 0.0,
        },
        conventions={
            "torch": Convention(),
            **({} if decoupled else {"torch_sparse": _SPARSE_ADAM}),
            "chainer": _chainer(decoupled),
            "optax": Convention(
                decay("optax"),
                {"max_after_correction": True},
                {"eps_root": EPS_ROOT, "nesterov": NESTEROV},
                note="AMSGrad takes the maximum of the bias-corrected v.",
                unsupported=PARTIAL_CORRECTION,
            ),
            "keras": Convention(
                decay("keras") | {"eps": 1e-7, "decoupled_weight_decay": True},
                {"eps_before_correction": True},
                note=_EARLY_EPS,
            ),
            "mlx": Convention(
                decay("mlx"),
                options={"bias_correction": Switch(False, "MLX corrects only on request.")},
                note="No bias correction by default.",
            ),
        },
    )


adam = _declare("Adam (Kingma and Ba, 2015).", False, {})
adamw = _declare(
    "Adam with decoupled weight decay (Loshchilov and Hutter, 2019).",
    True,
    {"torch": 0.01, "optax": 1e-4, "keras": 0.004, "mlx": 0.01},
)
