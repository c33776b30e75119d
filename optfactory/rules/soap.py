"""SOAP."""

import math
from functools import partial

from optfactory.options import Choice, Count, Number, Switch
from optfactory.rules.bases import CORRECT_BIAS, is_due, significant, step_size
from optfactory.rules.common import (
    before_decay,
    beta,
    epsilon,
    is_zero,
    learning_rate,
    weight_decay,
)
from optfactory.rules.declaration import Rule, Shape, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values

AXES = 5
"""As many as a 3-D convolution has. Any further axes join the last."""

_SHAPING = "max_precond_dim", "merge_dims", "precondition_1d"


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    r = Q' g P                                  (Q and P: eigenvectors of L and R)
    m = beta1 * m + (1 - beta1) * r,  v = beta2 * v + (1 - beta2) * r^2
    w -= lr * sqrt(1 - beta2^n) / (1 - beta1^n) * Q (m / (sqrt(v) + eps)) P',  n = t - 1
    w -= lr * weight_decay * w
    L = b * L + (1 - b) * g g',  R likewise from g' g,  b = shampoo_beta
    Q = qr(L Q),  P = qr(R P)                   (every precondition_frequency updates)
    The first update only finds Q and P, and moves no weight.
    A convolution has a basis for each axis. In a stack, each layer or expert has its own.
    """
    if 0 in grad.shape:
        return grad, {}
    axes = Axes(xp, tuple(grad.shape), h)
    grams, bases = (
        {i: getattr(state, f"{k}_{i}") for i in axes.rotated} for k in ("gram", "basis")
    )
    moves = xp.where(h.t > 1, 1.0, 0.0)
    rotated = axes.in_bases(grad, bases)
    if bases:
        rotated = xp.cond(h.t == 2, partial(denoised, xp, axes, rotated), lambda: rotated)
    m = xp.lerp(state.exp_avg, rotated, moves * (1 - h.beta1))
    v = xp.lerp(state.exp_avg_sq, rotated * rotated, moves * (1 - h.beta2))
    root = xp.sqrt(v)
    root += xp.where(h.t > 1, h.eps, 1.0)
    step = axes.out_of_bases(m / root, bases)
    if h.normalize_grads:
        rows = xp.reshape(step, (*axes.stack, -1))
        step = xp.reshape(rows / (xp.sqrt(xp.mean(rows * rows, -1)) + 1e-30), axes.shape)
    decay = moves * h.lr * h.weight_decay
    step *= (decay - 1) * step_size(xp, xp.maximum(h.t - 1, 1.0), h)
    step = before_decay(xp, step, grad, h)
    if not is_zero(h.weight_decay):
        step = xp.add_scaled(step, param, -decay)
    share = 1 - xp.where(h.shampoo_beta < 0, h.beta2, h.shampoo_beta)
    for i, gram in grams.items():
        x = axes.unfolded(grad, i)
        product = xp.symmetric_product(share * x, xp.matrix_transpose(x))
        grams[i] = xp.add_scaled(product, gram, 1 - share)
    kept = m, v, *bases.values()
    if bases:
        renew = partial(renewed, xp, axes, m, v, grams, bases, h.t)
        kept = xp.cond(is_due(xp, h.t, h.precondition_frequency), renew, lambda: kept)
    names = "exp_avg", "exp_avg_sq", *(f"basis_{i}" for i in bases)
    return step, dict(zip(names, kept, strict=True)) | {f"gram_{i}": x for i, x in grams.items()}


def denoised(xp: Namespace, axes: "Axes", rotated: Array) -> Array:
    """Drop rounding errors, which Adam would scale up to whole steps.

    The first update moves nothing, so on one batch the second gradient is the first again. In its
    own bases it is then mostly zeros, and its first value is the largest.
    """
    rows = xp.reshape(rotated, (*axes.stack, -1))
    floor = 32 * xp.resolution(rows) * xp.abs(rows[..., :1])
    return xp.reshape(xp.where(xp.abs(rows) < floor, 0.0, rows), axes.shape)


def renewed(
    xp: Namespace,
    axes: "Axes",
    m: Array,
    v: Array,
    grams: dict[int, Array],
    bases: dict[int, Array],
    t: Array,
) -> tuple[Array, ...]:
    """`m`, `v` and each basis, after one round of power iteration."""
    new = {}
    for i, gram in grams.items():
        basis = xp.cond(t == 1, partial(eigenvectors, xp, gram), partial(bases.get, i))
        product = gram @ basis
        order = xp.argsort(xp.mean(basis * product, -2), descending=True)
        # Past the rank that `t` gradients can give, `qr` would follow rounding errors.
        length = axes.lengths[i]
        rank = xp.minimum(t * (math.prod(axes.lengths) // length), length)
        product *= xp.where(xp.argsort(order) < rank, 1.0, 0.0)
        new[i] = xp.qr(xp.take_along_axis(product, order))[0]
        v = axes.reordered(v, i, order)
    return axes.in_bases(axes.out_of_bases(m, bases), new), v, *new.values()


def eigenvectors(xp: Namespace, gram: Array) -> Array:
    values, vectors = xp.eigh(gram)
    return significant(xp, vectors, values, 8 * xp.resolution(gram) * values[..., -1:])


class Axes:
    """A weight's axes, as the preconditioner sees them. `rotated` lists those with a basis."""

    def __init__(self, xp: Namespace, shape: Shape, h: Values) -> None:
        self.xp, self.shape, self.stack = xp, shape, shape[: h.stack]
        self.lengths, self.rotated = factored(shape[h.stack :], *(getattr(h, k) for k in _SHAPING))

    def _around(self, x: Array, i: int) -> Array:
        before, after = math.prod(self.lengths[:i]), math.prod(self.lengths[i + 1 :])
        return self.xp.reshape(x, (*self.stack, before, self.lengths[i], after))

    def in_bases(self, x: Array, bases: dict[int, Array]) -> Array:
        """Each product takes the first axis, and leaves it last."""
        for i, length in enumerate(self.lengths if bases else ()):
            x = self.xp.matrix_transpose(self.xp.reshape(x, (*self.stack, length, -1)))
            x = x @ bases[i] if i in bases else x
        return self.xp.reshape(x, self.shape)

    def out_of_bases(self, x: Array, bases: dict[int, Array]) -> Array:
        return self.in_bases(x, {i: self.xp.matrix_transpose(q) for i, q in bases.items()})

    def unfolded(self, x: Array, i: int) -> Array:
        """A matrix with a row for each index along this axis."""
        xp, before = self.xp, math.prod(self.lengths[:i])
        if i:
            x = xp.matrix_transpose(xp.reshape(x, (*self.stack, before, -1)))
        return xp.reshape(x, (*self.stack, self.lengths[i], -1))

    def reordered(self, x: Array, i: int, order: Array) -> Array:
        order = self.xp.reshape(order, (*self.stack, 1, self.lengths[i], 1))
        return self.xp.reshape(self.xp.take_along_axis(self._around(x, i), order, -2), self.shape)


def factored(
    shape: Shape, max_precond_dim: int, merge_dims: bool, precondition_1d: bool
) -> tuple[Shape, list[int]]:
    """One layer's shape after merging, and the axes of it that get a basis."""
    lengths: list[int] = []
    for length in shape:
        fits = lengths and (lengths[-1] * length <= max_precond_dim or lengths[-1] == 1)
        if (merge_dims and fits) or len(lengths) == AXES:
            length *= lengths.pop()
        lengths.append(length)
    is_plain = 0 in shape or (len(shape) == 1 and not precondition_1d)
    rotated = [i for i, length in enumerate(lengths) if 1 < length <= max_precond_dim]
    return tuple(lengths), [] if is_plain else rotated


def square(axis: int) -> Slot:
    def shape(layer: Shape, **options: bool) -> Shape | None:
        lengths, rotated = factored(layer, **options)
        return (lengths[axis],) * 2 if axis in rotated else None

    return Slot(shape=shape, options=_SHAPING, per_layer=True)


soap = Rule(
    summary="Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2024).",
    update=update,
    options={
        "lr": learning_rate(3e-3),
        "beta1": beta(1, 0.95),
        "beta2": beta(2, 0.95),
        "shampoo_beta": Number(
            -1.0, "Decay of L and R. Below zero, it is beta2.", low=-1, high=1, below=True
        ),
        "eps": epsilon(1e-8),
        "weight_decay": weight_decay(0.01),
        "precondition_frequency": Count(10, "Updates between renewals of the bases.", low=1),
        "max_precond_dim": Count(
            10_000, "A longer axis gets no basis.", aliases=("max_precondition_dim",)
        ),
        "merge_dims": Switch(False, "Join neighbouring axes, up to max_precond_dim."),
        "precondition_1d": Switch(False, "Give vectors a basis too."),
        "normalize_grads": Switch(
            False,
            "Scale each layer's step to a root mean square of 1.",
            aliases=("normalize_gradient",),
        ),
        "data_format": Choice(
            "channels_first",
            "The rule sees a kernel as [out, in, *kernel], however the framework stores it.",
            choices=("channels_first",),
        ),
        "correct_bias": CORRECT_BIAS,
    },
    state={
        "exp_avg": Slot(),
        "exp_avg_sq": Slot(),
        **{f"{name}_{axis}": square(axis) for axis in range(AXES) for name in ("gram", "basis")},
    },
    elementwise=False,
)
