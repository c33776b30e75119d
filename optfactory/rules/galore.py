"""GaLore."""

import math
from functools import partial
from typing import Any

from optfactory.options import Choice, Count, Number
from optfactory.rules.bases import CORRECT_BIAS, is_due, significant, step_size
from optfactory.rules.common import (
    before_decay,
    beta,
    epsilon,
    is_zero,
    learning_rate,
    weight_decay,
)
from optfactory.rules.declaration import Convention, Fallback, Rule, Shape, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values

SIDES = "left", "right"


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    P = the first rank singular vectors of g    (every update_proj_gap updates; g as [out, rest])
    r = P' g                                    (on the right, g P; std takes the shorter side)
    m = beta1 * m + (1 - beta1) * r,  v = beta2 * v + (1 - beta2) * r^2
    w -= lr * sqrt(1 - beta2^t) / (1 - beta1^t) * scale * P (m / (sqrt(v) + eps))
    w -= lr * weight_decay * w
    Vectors are neither projected nor scaled. In a stack, each layer or expert has its own P.
    Embeddings and output heads get AdamW with the same lr, betas, eps and weight_decay.
    """
    shape = tuple(grad.shape)
    if 0 in shape:
        return grad, {}
    bases = {
        k: getattr(state, k) for k in SIDES if k in shapes(shape[h.stack :], h.rank, h.proj_type)
    }
    low = grad
    if bases:
        matrix = xp.reshape(grad, (*shape[: h.stack], shape[h.stack], -1))
        low, *new = xp.cond(
            is_due(xp, h.t, h.update_proj_gap),
            partial(renewed, xp, matrix, list(bases), h.rank),
            lambda: (projected(xp, matrix, bases), *bases.values()),
        )
        bases = dict(zip(bases, new, strict=True))
    m = xp.lerp(state.exp_avg, low, 1 - h.beta1)
    v = xp.lerp(state.exp_avg_sq, low * low, 1 - h.beta2)
    back = {side: xp.matrix_transpose(basis) for side, basis in bases.items()}
    step = xp.reshape(projected(xp, m / (xp.sqrt(v) + h.eps), back), shape)
    decay = h.lr * h.weight_decay
    step *= (decay - 1) * step_size(xp, h.t, h) * (h.scale if bases else 1.0)
    step = before_decay(xp, step, grad, h)
    if not is_zero(h.weight_decay):
        step = xp.add_scaled(step, param, -decay)
    return step, {"exp_avg": m, "exp_avg_sq": v, **bases}


def projected(xp: Namespace, x: Array, bases: dict[str, Array]) -> Array:
    x = xp.matrix_transpose(bases["left"]) @ x if "left" in bases else x
    return x @ bases["right"] if "right" in bases else x


def renewed(xp: Namespace, g: Array, sides: list[str], rank: int) -> tuple[Array, ...]:
    """The gradient in its own singular vectors, and those of each side."""
    u, s, vh = xp.svd(g)
    s, bases = s[..., :rank], {}
    known = partial(significant, xp, values=s, floor=2.0**-20 * s[..., :1])
    for side in sides:
        # Found from the other side's, so that a row or column of zeros in `g` stays exact.
        x, others = (g, xp.matrix_transpose(vh)) if side == "left" else (xp.matrix_transpose(g), u)
        bases[side] = xp.qr(x @ known(others[..., :rank]))[0]
    # Adam would scale up the rounding errors in what should be zero.
    low = projected(xp, g, {side: known(basis) for side, basis in bases.items()})
    if len(sides) == 2:
        low = xp.where(s[..., None] == s[..., None, :], low, 0.0)
    return low, *bases.values()


def shapes(layer: Shape, rank: int, proj_type: str) -> dict[str, Shape]:
    """The shapes of one layer's averages, and of its basis on each side that has one."""
    if len(layer) < 2 or not rank or 0 in layer:
        return {"averages": layer}
    rows, columns = layer[0], math.prod(layer[1:])
    rank = min(rank, rows, columns)
    shorter, longer = SIDES if rows < columns else SIDES[::-1]
    side = {"std": shorter, "reverse_std": longer}.get(proj_type, proj_type)
    if side == "left":
        return {"averages": (rank, columns), "left": (rows, rank)}
    if side == "right":
        return {"averages": (rows, rank), "right": (columns, rank)}
    return {"averages": (rank, rank), "left": (rows, rank), "right": (columns, rank)}


def slot(name: str) -> Slot:
    return Slot(
        shape=lambda layer, **options: shapes(layer, **options).get(name),
        options=("rank", "proj_type"),
        per_layer=True,
    )


def is_table(info: Any) -> bool:
    return len(info.layer_shape) > 1 and (info.kind == "embedding" or info.role is not None)


galore = Rule(
    summary="AdamW on a low-rank projection of each gradient, to save memory (Zhao et al., 2024).",
    update=update,
    options={
        "lr": learning_rate(1e-3),
        "beta1": beta(1, 0.9),
        "beta2": beta(2, 0.999),
        "eps": epsilon(1e-6),
        "weight_decay": weight_decay(0.0),
        "rank": Count(128, "Singular vectors to keep. With 0, nothing is projected."),
        "update_proj_gap": Count(200, "Updates between renewals of the projection.", low=1),
        "scale": Number(0.25, "Factor of a projected matrix's step."),
        "proj_type": Choice(
            "std",
            "The side to project: std the shorter, reverse_std the longer, and full both.",
            choices=("std", "reverse_std", "left", "right", "full"),
            aliases=("projection_type",),
        ),
        "correct_bias": CORRECT_BIAS,
    },
    state={
        "exp_avg": slot("averages"),
        "exp_avg_sq": slot("averages"),
        "left": slot("left"),
        "right": slot("right"),
    },
    elementwise=False,
    where_unstated={"rank": 0},  # The authors project only in the groups that have a rank.
    fallback=Fallback("adamw", is_table, {name: name for name in ("beta1", "beta2", "eps")}),
    conventions={
        "transformers": Convention(
            note="Embeddings and output heads are projected too, unless their group has rank 0.",
            fallback=Fallback("adamw", lambda info: False),
        )
    },
)
