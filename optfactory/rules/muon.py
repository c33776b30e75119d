"""Muon."""

import math
from typing import Any

from optfactory.options import Choice, Count, Number, Numbers, Switch
from optfactory.rules.common import before_decay, is_zero, learning_rate, weight_decay
from optfactory.rules.declaration import Convention, Fallback, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values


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
    rows, columns = math.prod(shape[h.stack :][:1]), math.prod(shape[h.stack + 1 :])
    stack = (math.prod(shape[: h.stack]),) if h.stack else ()
    buffer = xp.lerp(state.momentum_buffer, grad, 1 - h.momentum)
    x = xp.lerp(grad, buffer, h.momentum) if h.nesterov else buffer
    x = xp.reshape(x, (*stack, rows, columns))
    norm = xp.sqrt(xp.mean(xp.mean(x * x, -1), -2) * (rows * columns)) if stack else xp.norm(x)
    step = xp.reshape(orthogonalised(xp, x / xp.maximum(norm, h.eps), h), shape)
    if h.adjust_lr_fn == "match_rms_adamw":
        step *= -h.lr * 0.2 * math.sqrt(max(rows, columns))
    else:
        step *= -h.lr * math.sqrt(max(1, rows / columns))
    step = before_decay(xp, step, grad, h)
    if not is_zero(h.weight_decay):
        step = xp.add_scaled(step, param, -h.lr * h.weight_decay)
    return step, {"momentum_buffer": buffer}


def orthogonalised(xp: Namespace, x: Array, h: Values) -> Array:
    """The Newton-Schulz iteration, on the smaller of the matrix's two Gram matrices."""
    a, b, c = h.ns_coefficients
    is_fast = xp.is_accelerated(x) and xp.resolution(x) > 2.0**-52
    narrows = is_fast if h.ns_dtype == "auto" else h.ns_dtype == "bfloat16"

    def rounded(x: Array) -> Array:
        return xp.narrowed(x) if narrows else x

    x = rounded(x)
    tall = x.shape[-2] > x.shape[-1]
    for _ in range(h.ns_steps):
        flipped = xp.permute_dims(x, (1, 0) if x.ndim == 2 else (0, 2, 1))
        gram = rounded(flipped @ x if tall else x @ flipped)
        polynomial = rounded(xp.add_product(gram, gram, gram, b, c))
        left, right = (x, polynomial) if tall else (polynomial, x)
        x = rounded(xp.add_product(x, left, right, a))
    return xp.widened(x)


def is_not_hidden_matrix(info: Any) -> bool:
    return len(info.layer_shape) < 2 or info.kind == "embedding" or info.role is not None


muon = Rule(
    summary="Orthogonalised momentum for hidden matrices, AdamW elsewhere (Jordan et al., 2024).",
    update=update,
    options={
        "lr": learning_rate(1e-3),
        "weight_decay": weight_decay(0.1),
        "momentum": Number(0.95, "Decay of the gradients' average.", high=1, aliases=("beta",)),
        "nesterov": Switch(True, "Use Nesterov momentum."),
        "ns_coefficients": Numbers(
            (3.4445, -4.775, 2.0315),
            "The Newton-Schulz polynomial's a, b and c.",
            items=(Number(0.0, low=-math.inf),) * 3,
            aliases=("ns_coeffs",),
        ),
        "eps": Number(1e-7, "Floor of the momentum's norm.", aliases=("epsilon",)),
        "ns_steps": Count(5, "Number of Newton-Schulz iterations.", high=99),
        "adjust_lr_fn": Choice(
            None,
            "How the step scales with the matrix's shape. None is original.",
            choices=("original", "match_rms_adamw"),
        ),
        "ns_dtype": Choice(
            "auto",
            "The iteration's precision. auto is bfloat16 on a GPU under PyTorch, else float32. "
            "float64 weights iterate in float64 unless this is bfloat16.",
            choices=("auto", "bfloat16", "float32"),
        ),
    },
    added_options=("ns_dtype",),
    state={"momentum_buffer": Slot()},
    elementwise=False,
    fallback=Fallback("adamw", is_not_hidden_matrix),
    conventions={
        "torch": Convention(note="PyTorch iterates in bfloat16 on a CPU too: see ns_dtype.")
    },
)
