"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from typing import Any

from optfactory.rules.base import Number, Rule


def _corrections(h: Any, t: int) -> dict[str, float]:
    return {"correction1": 1 - h.beta1**t, "correction2": 1 - h.beta2**t}


def _move(xp: Any, grad: Any, state: Any, h: Any) -> tuple[Any, dict[str, Any]]:
    mean = h.beta1 * state.exp_avg + (1 - h.beta1) * grad
    square = h.beta2 * state.exp_avg_sq + (1 - h.beta2) * grad**2
    move = mean / h.correction1 / (xp.sqrt(square / h.correction2) + h.eps)
    return move, {"exp_avg": mean, "exp_avg_sq": square}


def _adam(xp: Any, grad: Any, param: Any, state: Any, h: Any) -> tuple[Any, dict[str, Any]]:
    move, new = _move(xp, grad + h.weight_decay * param, state, h)
    return -h.lr * move, new


def _adamw(xp: Any, grad: Any, param: Any, state: Any, h: Any) -> tuple[Any, dict[str, Any]]:
    move, new = _move(xp, grad, state, h)
    return -h.lr * (move + h.weight_decay * param), new


_ARGUMENTS = {
    "lr": Number(1e-3, ("learning_rate", "alpha")),
    "beta1": Number(0.9, ("b1", "beta_1"), below=1),
    "beta2": Number(0.999, ("b2", "beta_2"), below=1),
    "eps": Number(1e-8, ("epsilon",)),
}
_STATE = ("exp_avg", "exp_avg_sq")

adam = Rule({**_ARGUMENTS, "weight_decay": Number(0.0)}, _STATE, _adam, _corrections)
adamw = Rule({**_ARGUMENTS, "weight_decay": Number(0.01)}, _STATE, _adamw, _corrections)
