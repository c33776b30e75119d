"""Adadelta (Zeiler, 2012)."""

from typing import Any

from optfactory.rules.base import Number, Rule


def _update(xp: Any, grad: Any, param: Any, state: Any, h: Any) -> tuple[Any, dict[str, Any]]:
    grad = grad + h.weight_decay * param
    square = h.rho * state.square_avg + (1 - h.rho) * grad**2
    move = xp.sqrt(state.acc_delta + h.eps) / xp.sqrt(square + h.eps) * grad
    moved = h.rho * state.acc_delta + (1 - h.rho) * move**2
    return -h.lr * move, {"square_avg": square, "acc_delta": moved}


adadelta = Rule(
    {
        "lr": Number(1.0, ("learning_rate",)),
        "rho": Number(0.95, below=1),
        "eps": Number(1e-8, ("epsilon",)),
        "weight_decay": Number(0.0),
    },
    ("square_avg", "acc_delta"),
    _update,
)
