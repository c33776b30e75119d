"""NorMuon."""

import math
from typing import Any

from optfactory.rules import (
    Array,
    Fallback,
    Namespace,
    Number,
    Numbers,
    Rule,
    Slot,
    Switch,
    Update,
    Values,
    before_decay,
    beta,
    is_zero,
    learning_rate,
    newton_schulz_options,
    orthogonalised,
    weight_decay,
)


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    m = momentum * m + (1 - momentum) * g
    X = m as [out, rest], orthogonalised as in Muon     (Nesterov: as in Muon too)
    v = beta2 * v + (1 - beta2) * (mean of X^2 in each row)
    Y = X / (sqrt(v) + eps)
    w -= lr * (sqrt(max(1, out / rest)) * Y * norm(X) / (norm(Y) + eps) + weight_decay * w)
    In a stack of layers or experts, each matrix is its own X.
    Embeddings, output heads, biases and gains get AdamW with the adamw_ settings.
    """
    if 0 in grad.shape:
        return grad, {}
    buffer = xp.lerp(state.momentum_buffer, grad, 1 - h.momentum)
    x = orthogonalised(xp, xp.lerp(grad, buffer, h.momentum) if h.nesterov else buffer, h, 1e-7)
    rows, columns = x.shape[-2:]
    (squares,) = xp.mean_squares(x, -1)
    old = state.second_momentum_buffer
    v = xp.lerp(xp.reshape(old, squares.shape), squares, 1 - h.beta2)
    # Both norms follow from the rows' mean squares, so the matrix is scaled only once.
    root = xp.sqrt(v) + h.eps
    before, after = (
        xp.sqrt(xp.mean(each, -2) * (rows * columns)) for each in (squares, squares / root / root)
    )
    size = -h.lr * math.sqrt(max(1, rows / columns)) * before / (after + h.eps)
    step = before_decay(xp, xp.reshape(x * (size / root), grad.shape), grad, h)
    if not is_zero(h.weight_decay):
        step = xp.add_scaled(step, param, -h.lr * h.weight_decay)
    return step, {"momentum_buffer": buffer, "second_momentum_buffer": xp.reshape(v, old.shape)}


def is_not_hidden_matrix(info: Any) -> bool:
    return len(info.layer_shape) < 2 or info.kind == "embedding" or info.role is not None


normuon = Rule(
    summary="Muon whose step is balanced between neurons (Li et al., 2025).",
    update=update,
    options={
        "lr": learning_rate(0.02),
        "weight_decay": weight_decay(0.0),
        "momentum": Number(0.95, "Decay of the gradients' average.", high=1, aliases=("beta",)),
        "beta2": beta(2, 0.95, "Decay of each row's running mean square."),
        "nesterov": Switch(True, "Use Nesterov momentum."),
        "eps": Number(1e-10, "Keeps the denominators away from zero.", above=True),
        **newton_schulz_options(),
        "adamw_lr": Number(3e-4, "AdamW's rate. A schedule moves it in proportion to lr."),
        "adamw_betas": Numbers((0.9, 0.95), "AdamW's betas.", items=(beta(1, 0), beta(2, 0))),
        "adamw_eps": Number(1e-10, "AdamW's eps."),
        "adamw_wd": Number(0.0, "AdamW's weight decay.", none_is_zero=True),
    },
    state={
        "momentum_buffer": Slot(),
        "second_momentum_buffer": Slot(
            shape=lambda layer: (math.prod(layer[:1]), 1), per_layer=True
        ),
    },
    elementwise=False,
    fallback=Fallback(
        "adamw",
        is_not_hidden_matrix,
        {"lr": "adamw_lr", "betas": "adamw_betas", "eps": "adamw_eps", "weight_decay": "adamw_wd"},
        options=("maximize",),
    ),
    interface=1,
)
