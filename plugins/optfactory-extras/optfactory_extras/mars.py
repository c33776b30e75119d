"""MARS."""

from typing import Any

from optfactory.errors import ArgumentError
from optfactory.rules import (
    Array,
    Choice,
    Convention,
    Fallback,
    Namespace,
    Number,
    Numbers,
    Option,
    Rule,
    Slot,
    Switch,
    Update,
    Values,
    before_decay,
    beta,
    bias_correction,
    epsilon,
    is_zero,
    learning_rate,
    weight_decay,
)


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    c = g + gamma * beta1 / (1 - beta1) * (g - previous g)      (previous g is 0 at first)
    c = c / max(norm(c), 1)
    m = beta1 * m + (1 - beta1) * c,  v = beta2 * v + (1 - beta2) * c^2
    w -= lr * (m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * w)
    Unless optimize_1d is on, vectors get AdamW with lr_1d, betas_1d and weight_decay_1d.
    """
    gamma = xp.where(h.t > 1, h.gamma, 0.0) if h.plain_first else h.gamma
    corrected = grad + gamma * h.beta1 / (1 - h.beta1) * (grad - state.last_grad)
    corrected = corrected * (1 / xp.maximum(xp.norm(corrected), 1.0))
    m = h.beta1 * state.exp_avg + (1 - h.beta1) * corrected
    v = h.beta2 * state.exp_avg_sq + (1 - h.beta2) * corrected**2
    new = {"exp_avg": m, "exp_avg_sq": v, "last_grad": grad}
    if h.amsgrad:
        v = new["max_exp_avg_sq"] = xp.maximum(state.max_exp_avg_sq, v)
    c1, c2 = (bias_correction(xp, decay, h.t) for decay in (h.beta1, h.beta2))
    step = before_decay(xp, -h.lr / c1 * m / (xp.sqrt(1 / c2 * v) + h.eps), grad, h)
    if not is_zero(h.weight_decay):
        step = step - h.lr * h.weight_decay * xp.where(h.weight_decay == 0, 0.0, param)
    return step, new


class Approximate(Option):
    def check(self, value: Any) -> bool:
        if not Switch(True).check(value):
            raise ArgumentError("Exact MARS needs two gradients of each batch, and a step has one.")
        return True


def is_vector(info: Any) -> bool:
    return len(info.layer_shape) < 2


mars = Rule(
    summary="AdamW on a clipped, variance-reduced gradient (Yuan et al., 2024).",
    update=update,
    options={
        "lr": learning_rate(3e-3),
        "beta1": beta(1, 0.95),
        "beta2": beta(2, 0.99),
        "eps": epsilon(1e-8),
        "weight_decay": weight_decay(0.0),
        "amsgrad": Switch(False, "Divide by the largest average of squares so far."),
        "gamma": Number(0.025, "Strength of the correction by the gradient's change."),
        "is_approx": Approximate(True, "Compare with the last batch's gradient. Always true."),
        "mars_type": Choice(
            "mars_adamw", "Two names for the AdamW form.", choices=("mars_adamw", "adamw")
        ),
        "optimize_1d": Switch(False, "Give vectors MARS too, with the matrices' settings."),
        "lr_1d": Number(3e-3, "The vectors' rate. A schedule moves it in proportion to lr."),
        "betas_1d": Numbers((0.9, 0.95), "The vectors' betas.", items=(beta(1, 0), beta(2, 0))),
        "weight_decay_1d": Number(0.1, "The vectors' weight decay.", none_is_zero=True),
    },
    state={
        "exp_avg": Slot(decay="beta1"),
        "exp_avg_sq": Slot(),
        "last_grad": Slot(),
        "max_exp_avg_sq": Slot(when="amsgrad"),
    },
    norms_only=True,
    fallback=Fallback(
        "adamw",
        is_vector,
        arguments={"lr": "lr_1d", "betas": "betas_1d", "weight_decay": "weight_decay_1d"},
        unless="optimize_1d",
        options=("eps", "amsgrad", "maximize"),
    ),
    constants={"plain_first": False},
    conventions={
        "timm": Convention(
            {"beta1": 0.9},
            {"plain_first": True, "lr_1d": None, "betas_1d": None, "weight_decay_1d": None},
            note="The first gradient is not corrected. Vectors share the matrices' settings.",
            fallback=Fallback(
                "adamw",
                is_vector,
                unless="optimize_1d",
                options=("lr", "beta1", "beta2", "eps", "weight_decay", "amsgrad", "maximize"),
            ),
        )
    },
    interface=1,
)
