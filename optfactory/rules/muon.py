"""Muon."""

import math
from dataclasses import replace
from typing import Any

from optfactory.options import Choice, Number, Numbers, Switch
from optfactory.rules.common import before_decay, beta, is_zero, learning_rate, weight_decay
from optfactory.rules.declaration import Convention, Fallback, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values
from optfactory.rules.newton_schulz import newton_schulz_options, orthogonalised
from optfactory.rules.unsupported import KERAS_MUON

_ITERATION = newton_schulz_options()


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    m = momentum * m + (1 - momentum) * g
    X = m as [out, rest]                        (Nesterov: momentum * m + (1 - momentum) * g)
    X = X / max(norm(X), eps),  (a, b, c) = ns_coefficients
    X = a * X + (b * X X' + c * (X X')^2) X     (ns_steps times)
    w -= lr * (sqrt(max(1, out / rest)) * X + weight_decay * w)
    match_rms_adamw scales X by 0.2 * sqrt(max(out, rest)) instead.
    In a stack of layers or experts, each matrix is its own X.
    Embeddings, output heads, biases and gains get AdamW with the same lr and weight_decay.
    """
    shape = tuple(grad.shape)
    if 0 in shape:
        return grad, {}
    buffer = xp.lerp(state.momentum_buffer, grad, 1 - h.momentum)
    x = xp.lerp(grad, buffer, h.momentum) if h.nesterov else buffer
    x = orthogonalised(xp, x, h, h.eps)
    step, (rows, columns) = xp.reshape(x, shape), x.shape[-2:]
    if h.adjust_lr_fn == "match_rms_adamw":
        step *= -h.lr * 0.2 * math.sqrt(max(rows, columns))
    else:
        step *= -h.lr * math.sqrt(max(1, rows / columns))
    step = before_decay(xp, step, grad, h)
    if not is_zero(h.weight_decay):
        step = xp.add_scaled(step, param, -h.lr * h.weight_decay)
    return step, {"momentum_buffer": buffer}


def is_not_hidden_matrix(info: Any) -> bool:
    return len(info.layer_shape) < 2 or info.kind == "embedding" or info.role is not None


def is_unfit_for_timm(info: Any) -> bool:
    shape = info.layer_shape
    if len(shape) < 2 or 1 in shape[:2]:
        return True
    short, long = sorted((shape[0], math.prod(shape[1:])))
    return bool(short < 4 or long > 128 * short)


def is_unfit_for_keras(info: Any) -> bool:
    return len(info.shape) != 2 or info.kind == "embedding" or "embedding" in info.name.lower()


_TIMM = Convention(
    {
        **{"lr": 0.02, "weight_decay": 0.0, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        "ns_coefficients": (
            (4.0848, -6.8946, 2.927),
            (3.9505, -6.3029, 2.6377),
            (3.7418, -5.5913, 2.3037),
            (2.8769, -3.1427, 1.2046),
            (2.8366, -3.0525, 1.2012),
        ),
    },
    options={
        "adamw_betas": Numbers(
            (0.9, 0.95), "AdamW's betas.", items=(beta(1, 0), beta(2, 0)), aliases=("betas",)
        )
    },
    note="Shape alone decides: AdamW gets vectors, thin matrices and depthwise kernels, and Muon "
    "gets embeddings and heads too. timm iterates in bfloat16 on a CPU too: see ns_dtype.",
    fallback=Fallback("adamw", is_unfit_for_timm, {"betas": "adamw_betas", "eps": "eps"}),
)
_KERAS_ADAMW = {
    "adam_beta_1": replace(beta(1, 0.9, "AdamW's beta1."), aliases=()),
    "adam_beta_2": replace(beta(2, 0.999, "AdamW's beta2."), aliases=()),
    "adam_eps": Number(1e-7, "AdamW's eps.", aliases=("epsilon",)),
    "adam_weight_decay": Number(0.004, "AdamW's weight decay.", none_is_zero=True),
}
_KERAS = Convention(
    {"weight_decay": 0.004, "adjust_lr_fn": "match_rms_adamw"},
    {"eps": 1e-7},
    _KERAS_ADAMW,
    note="Keras's AdamW gets embeddings and whatever has not two axes. Muon gets heads too.",
    unsupported=KERAS_MUON,
    fallback=Fallback(
        "adamw",
        is_unfit_for_keras,
        {name.removeprefix("adam_"): name for name in _KERAS_ADAMW},
        options=("lr", "maximize"),
        convention="keras",
    ),
)

muon = Rule(
    summary="Orthogonalised momentum for hidden matrices, AdamW elsewhere (Jordan et al., 2024).",
    update=update,
    options={
        "lr": learning_rate(1e-3),
        "weight_decay": weight_decay(0.1),
        "momentum": Number(0.95, "Decay of the gradients' average.", high=1, aliases=("beta",)),
        "nesterov": Switch(True, "Use Nesterov momentum."),
        "ns_coefficients": _ITERATION["ns_coefficients"],
        "eps": Number(1e-7, "Floor of the momentum's norm.", aliases=("epsilon",)),
        "ns_steps": _ITERATION["ns_steps"],
        "adjust_lr_fn": Choice(
            None,
            "How the step scales with the matrix's shape. None is original.",
            choices=("original", "match_rms_adamw"),
        ),
        "ns_dtype": _ITERATION["ns_dtype"],
    },
    added_options=("ns_dtype",),
    state={"momentum_buffer": Slot()},
    elementwise=False,
    fallback=Fallback("adamw", is_not_hidden_matrix),
    conventions={
        "torch": Convention(note="PyTorch iterates in bfloat16 on a CPU too: see ns_dtype."),
        "keras": _KERAS,
        "timm": _TIMM,
    },
)
