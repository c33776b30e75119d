"""Adafactor."""

import math
from typing import Any

from optfactory.options import Count, Number, Numbers, Switch
from optfactory.rules.common import before_decay, is_zero, learning_rate, weight_decay
from optfactory.rules.declaration import Convention, Rule, Shape, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values
from optfactory.rules.unsupported import Unsupported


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
    if h.eps_in_squares:
        return paper_update(xp, grad, param, state, h)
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


def paper_update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """The paper's form, which adds eps1 to each square, with the switches of those who use it."""
    eps1, eps2 = (h.epsilon_1, h.epsilon_2) if h.eps is None else h.eps
    eps1 = 0.0 if eps1 is None else eps1
    share, root_size = h.t**h.beta2_decay, math.sqrt(math.prod(grad.shape))
    if axes := factored_axes(tuple(grad.shape), h.factor_channels, h.min_dim_size_to_factor):
        rows, columns = xp.mean_squares(grad, *reversed(axes))
        rows = xp.lerp(state.row_var, rows + eps1, share)
        columns = xp.lerp(state.col_var, columns + eps1, share)
        root = xp.sqrt(rows / xp.mean(rows, axes[0])) * xp.sqrt(columns)
        new = {"row_var": rows, "col_var": columns}
    else:
        new = {"variance": xp.lerp(state.variance, grad * grad + eps1, share)}
        root = xp.sqrt(new["variance"])
    step = grad / root
    rate = xp.minimum(h.lr, h.t**-0.5) if h.relative_step else h.lr
    decay = h.lr * h.weight_decay
    if h.scale_parameter:
        shrunk = xp.abs(1 - decay) if h.decay_first else 1.0
        rate = rate * xp.maximum(shrunk * xp.norm(param) / root_size, eps2)
    decay = decay if h.decay_first else rate * h.weight_decay
    step *= -rate / xp.maximum(xp.norm(step) / (h.d * root_size), 1.0)
    if state.exp_avg is not None:
        new["exp_avg"] = xp.lerp(state.exp_avg, -step, 1 - h.beta1)
        step = -new["exp_avg"]
    step = before_decay(xp, step, grad, h)
    if not is_zero(h.weight_decay):
        step = xp.add_scaled(step, param, -decay)
    return step, new


def factored_axes(
    shape: Shape, factor_channels: bool, min_dim_size_to_factor: int
) -> tuple[int, int] | None:
    """The axes that count rows and columns, from the end. A kernel's may be its channels."""
    for first in (-len(shape), -2) if factor_channels else (-2,):
        if len(shape) > 1 and min(shape[first], shape[first + 1]) > min_dim_size_to_factor:
            return first, first + 1
    return None


def factor_slot(averaged: int | None) -> Slot:
    """The means along one of the factored axes or, for None, the squares of an unfactored shape."""

    def shape(whole: Shape, **options: Any) -> Shape | None:
        axes = factored_axes(whole, **options)
        if axes is None or averaged is None:
            return whole if axes is None and averaged is None else None
        return tuple(1 if i == axes[averaged] else n for i, n in enumerate(whole, -len(whole)))

    return Slot(shape=shape, options=("factor_channels", "min_dim_size_to_factor"))


_BETA1 = Number(0.0, "Decay of a running average of steps.", high=1, below=True, none_is_zero=True)
_DECAY_RATE = Number(
    -0.8, "As beta2_decay.", low=-math.inf, high=0, aliases=("decay_rate", "beta_2_decay")
)
_PAPER = {"eps_in_squares": True}
_ADDED = "eps1 is added to each square."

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
        "row_var": factor_slot(1),
        "col_var": factor_slot(0),
        "variance": factor_slot(None),
        "exp_avg": Slot(when="beta1"),
    },
    elementwise=False,
    keeps_layout=True,
    constants={
        **dict.fromkeys(("eps_in_squares", "factor_channels", "decay_first"), False),
        **dict.fromkeys(("relative_step", "scale_parameter"), True),
        "min_dim_size_to_factor": -1,
        "beta1": 0.0,
    },
    conventions={
        "torch": Convention(),
        "keras": Convention(
            {"lr": 1e-3},
            {**_PAPER, "eps": None, "factor_channels": True, "decay_first": True},
            {
                "epsilon_1": Number(1e-30, "Keras's name for eps1."),
                "epsilon_2": Number(1e-3, "Keras's name for eps2."),
            },
            note=f"{_ADDED} A kernel's rows and columns are its channels.",
            unsupported={"relative_step": Unsupported(True, "Keras limits the rate either way.")},
        ),
        "transformers": Convention(
            {"eps": (1e-30, 1e-3)},
            _PAPER,
            {
                "beta1": _BETA1,
                "beta2_decay": _DECAY_RATE,
                "relative_step": Switch(True, "Limit the rate to 1 / sqrt(t)."),
                "scale_parameter": Switch(True, "Scale the rate by max(rms(w), eps2)."),
            },
            note=f"{_ADDED} The decay uses the limited and scaled rate.",
        ),
        "timm": Convention(
            constants={
                **_PAPER,
                **{"eps": None, "epsilon_2": 0.0, "factor_channels": True},
                **{"relative_step": False, "scale_parameter": False},
            },
            options={
                "epsilon_1": Number(1e-30, "timm calls eps1 eps.", aliases=("eps",)),
                "beta1": _BETA1,
                "beta2_decay": _DECAY_RATE,
                "min_dim_size_to_factor": Count(16, "timm factors only longer axes."),
            },
            note=f"{_ADDED} The rate is lr itself. A kernel's rows and columns are its channels.",
        ),
    },
)
