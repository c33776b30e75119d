"""Adafactor."""

import math

from optfactory.options import Number, Numbers
from optfactory.rules.common import before_decay, is_zero, learning_rate, weight_decay
from optfactory.rules.declaration import Convention, Rule, Shape, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    b = 1 - t^beta2_decay,  (eps1, eps2) = eps
    r = b * r + (1 - b) * (mean of g^2 in each row),  c likewise in each column
    v = r * c / max(mean(r), eps1)              (under 2 dimensions: b * v + (1 - b) * g^2)
    u = g / max(sqrt(v), eps1)
    w -= min(lr, 1 / sqrt(t)) * max(rms(w), eps2) * u / max(1, rms(u) / d) + lr * weight_decay * w
    Rows and columns are the last two axes. Each rms covers a whole tensor, even a stack of layers.
    """
    root_size = math.sqrt(math.prod(grad.shape))
    if not root_size:
        return grad, {}
    eps1 = xp.resolution(grad) if h.eps[0] is None else h.eps[0]
    step, new = normalised(xp, grad, state, h.t**h.beta2_decay, eps1)
    # Both root mean squares are left as norms, since the tensor's size cancels.
    size = xp.maximum(xp.norm(param), h.eps[1] * root_size)
    step *= size / xp.maximum(xp.norm(step), h.d * root_size) * (-h.d * xp.minimum(h.lr, h.t**-0.5))
    step = before_decay(xp, step, grad, h)
    if not is_zero(h.weight_decay):
        step = xp.add_scaled(step, param, -h.lr * h.weight_decay)
    return step, new


def normalised(xp: Namespace, grad: Array, state: Values, share: Array, floor: float) -> Update:
    """The gradient over its running root mean square, with one large temporary at a time."""
    if grad.ndim < 2:
        variance = xp.lerp(state.variance, grad * grad, share)
        return xp.divide_floored(grad, xp.sqrt(variance), floor), {"variance": variance}
    rows, columns = xp.mean_squares(grad, -1, -2)
    rows, columns = xp.lerp(state.row_var, rows, share), xp.lerp(state.col_var, columns, share)
    root = xp.sqrt(rows / xp.maximum(xp.mean(rows, -2), floor)) * xp.sqrt(columns)
    return xp.divide_floored(grad, root, floor), {"row_var": rows, "col_var": columns}


def row_shape(shape: Shape) -> Shape | None:
    return (*shape[:-1], 1) if len(shape) > 1 else None


def column_shape(shape: Shape) -> Shape | None:
    return (*shape[:-2], 1, shape[-1]) if len(shape) > 1 else None


def unfactored_shape(shape: Shape) -> Shape | None:
    return None if len(shape) > 1 else shape


adafactor = Rule(
    summary="Relative steps with a factored second moment (Shazeer and Stern, 2018).",
    update=update,
    options={
        "lr": learning_rate(0.01),
        "beta2_decay": Number(
            -0.8,
            "The averages take t^beta2_decay of each new square.",
            low=-math.inf,
            high=0,
            aliases=("beta_2_decay",),
        ),
        "eps": Numbers(
            (None, 1e-3),
            "Floors of the gradient's scale (None: the dtype's epsilon) and of the weights' scale.",
            items=(Number(None), Number(1e-3)),
        ),
        "d": Number(
            1.0,
            "The update's root mean square is clipped to it.",
            low=1,
            aliases=("clip_threshold", "clipping_threshold"),
        ),
        "weight_decay": weight_decay(0.0),
    },
    state={
        "row_var": Slot(shape=row_shape),
        "col_var": Slot(shape=column_shape),
        "variance": Slot(shape=unfactored_shape),
    },
    elementwise=False,
    keeps_layout=True,
    conventions={"torch": Convention()},
)
