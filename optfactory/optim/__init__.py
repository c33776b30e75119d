# Written by docs/generate.py. Change the declarations, then run it.
# ruff: noqa: E501, I001
# mypy: disable-error-code="override"
"""A replacement for `torch.optim`, with a class for every built-in rule."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from optfactory.optim import base, lr_scheduler, native, swa_utils

if TYPE_CHECKING:  # Older releases of PyTorch lack these.
    from torch.optim import swap_in_optimizer_params_and_state as swap_in_optimizer_params_and_state

__all__ = [
    "ASGD",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "GaLore",
    "LARS",
    "LBFGS",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
    "SOAP",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "lr_scheduler",
    "swa_utils",
]

Params: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]


class AdaBelief(base.RuleOptimizer):
    """Adam on the gradient's variance around its average (Zhuang et al., 2020).

    Formula:
        g += weight_decay * w                       (unless decoupled_weight_decay)
        m = beta1 * m + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * (g - m)^2 + eps_root
        w -= lr * m / (1 - beta1^t) / (sqrt(s / (1 - beta2^t)) + eps)
        w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: Decay of the running average of gradients. beta2: Decay of the running average
            of squared gradients.
        eps: Keeps the denominator away from zero.
        eps_root: Added to the stored variance on every update.
        weight_decay: Weight decay.
        decoupled_weight_decay: Subtract lr * weight_decay * w, instead of adding to the gradient.
        maximize: Ascend the objective instead of descending it.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.AdaBelief([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-16,
        eps_root: float = 1e-16,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
        *,
        maximize: bool = False,
    ) -> None:
        self._start(
            "adabelief",
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            eps_root=eps_root,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
        )


class Adadelta(base.DropIn, native.classes.Adadelta):
    """Adadelta (Zeiler, 2012).

    Formula:
        g += weight_decay * w                       (unless decoupled_weight_decay)
        v = rho * v + (1 - rho) * g^2
        d = sqrt(u + eps) / sqrt(v + eps) * g
        u = rho * u + (1 - rho) * d^2
        w -= lr * d
        w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        rho: Decay of both running averages.
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        capturable: Keep counters on the device, so that a CUDA graph can replay the step.
        maximize: Ascend the objective instead of descending it.
        differentiable: Only False is supported.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.Adadelta([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-06,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        self._replace(
            native.classes.Adadelta,
            "adadelta",
            params,
            lr=lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            capturable=capturable,
            maximize=maximize,
            differentiable=differentiable,
        )


class Adafactor(base.DropIn, native.classes.Adafactor):
    """Relative steps with a factored second moment (Shazeer and Stern, 2018).

    Formula:
        b = 1 - t^beta2_decay,  (eps1, eps2) = eps
        r = b * r + (1 - b) * (mean of g^2 in each row),  c likewise in each column
        v = r * c / max(mean(r), eps1)              (under 2 dimensions: b * v + (1 - b) * g^2)
        u = g / max(sqrt(v), eps1)
        w -= min(lr, 1 / sqrt(t)) * max(rms(w), eps2) * u / max(1, rms(u) / d) + lr * weight_decay * w
        Rows and columns are the last two axes. Each rms covers a whole tensor, even a stack of layers.

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        beta2_decay: The averages take t^beta2_decay of each new square.
        eps: Floors of the gradient's scale (None: the dtype's epsilon) and of the weights' scale.
        d: The update's root mean square is clipped to it.
        weight_decay: Weight decay.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        maximize: Ascend the objective instead of descending it.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.Adafactor([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 0.001),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        self._replace(
            native.classes.Adafactor,
            "adafactor",
            params,
            lr=lr,
            beta2_decay=beta2_decay,
            eps=eps,
            d=d,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
        )


class Adagrad(base.DropIn, native.classes.Adagrad):
    """Adagrad (Duchi, Hazan and Singer, 2011).

    Formula:
        g += weight_decay * w                       (unless decoupled_weight_decay)
        s = s + g^2
        w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
        w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        lr_decay: The rate falls as 1 / (1 + (t - 1) * lr_decay).
        weight_decay: Weight decay.
        initial_accumulator_value: Where the sum of squares starts.
        eps: Keeps the denominator away from zero.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        maximize: Ascend the objective instead of descending it.
        differentiable: Only False is supported.
        fused: Accepted for PyTorch's sake. The fastest engine is chosen either way.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.Adagrad([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        self._replace(
            native.classes.Adagrad,
            "adagrad",
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )


class Adam(base.DropIn, native.classes.Adam):
    """Adam (Kingma and Ba, 2015).

    Formula:
        g += weight_decay * w                       (unless decoupled_weight_decay)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2           (amsgrad: the largest v so far is used)
        w -= lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
        w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: Decay of the running average of gradients. beta2: Decay of the running average
            of squared gradients.
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        amsgrad: Divide by the largest second moment so far.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        maximize: Ascend the objective instead of descending it.
        capturable: Keep counters on the device, so that a CUDA graph can replay the step.
        differentiable: Only False is supported.
        fused: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        decoupled_weight_decay: Subtract lr * weight_decay * w, instead of adding to the gradient.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.Adam([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        self._replace(
            native.classes.Adam,
            "adam",
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )


class Adamax(base.DropIn, native.classes.Adamax):
    """Adam with the infinity norm (Kingma and Ba, 2015).

    Formula:
        g += weight_decay * w                       (unless decoupled_weight_decay)
        m = beta1 * m + (1 - beta1) * g
        u = max(beta2 * u, |g| + eps)
        w -= lr / (1 - beta1^t) * m / u
        w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: Decay of the running average of gradients. beta2: Decay of the running average
            of squared gradients.
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        maximize: Ascend the objective instead of descending it.
        differentiable: Only False is supported.
        capturable: Keep counters on the device, so that a CUDA graph can replay the step.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.Adamax([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        self._replace(
            native.classes.Adamax,
            "adamax",
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
        )


class AdamW(Adam, native.classes.AdamW):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Formula:
        g += weight_decay * w                       (unless decoupled_weight_decay)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2           (amsgrad: the largest v so far is used)
        w -= lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
        w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: Decay of the running average of gradients. beta2: Decay of the running average
            of squared gradients.
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        amsgrad: Divide by the largest second moment so far.
        maximize: Ascend the objective instead of descending it.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        capturable: Keep counters on the device, so that a CUDA graph can replay the step.
        differentiable: Only False is supported.
        fused: Accepted for PyTorch's sake. The fastest engine is chosen either way.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.AdamW([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        self._replace(
            native.classes.AdamW,
            "adamw",
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )


class ASGD(base.DropIn, native.classes.ASGD):
    """SGD that also averages its iterates (Polyak and Juditsky, 1992).

    Formula:
        w -= eta * (g + (weight_decay + lambd) * w)     (eta = lr and mu = 1 on the first update)
        ax += mu * (w - ax)
        eta = lr / (1 + lambd * lr * t)^alpha,  mu = 1 / max(1, t - t0)
        The model keeps w. The average, ax, is in the optimizer's state.

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        lambd: Decay of the weights, and of the rate.
        alpha: The power by which the rate falls.
        t0: The update after which averaging starts.
        weight_decay: Weight decay.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        maximize: Ascend the objective instead of descending it.
        differentiable: Only False is supported.
        capturable: Keep counters on the device, so that a CUDA graph can replay the step.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.ASGD([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        lambd: float = 0.0001,
        alpha: float = 0.75,
        t0: float = 1000000.0,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        self._replace(
            native.classes.ASGD,
            "asgd",
            params,
            lr=lr,
            lambd=lambd,
            alpha=alpha,
            t0=t0,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
        )


class GaLore(base.RuleOptimizer):
    """AdamW on a low-rank projection of each gradient, to save memory (Zhao et al., 2024).

    Formula:
        P = the first rank singular vectors of g    (every update_proj_gap updates; g as [out, rest])
        r = P' g                                    (on the right, g P; std takes the shorter side)
        m = beta1 * m + (1 - beta1) * r,  v = beta2 * v + (1 - beta2) * r^2
        w -= lr * sqrt(1 - beta2^t) / (1 - beta1^t) * scale * P (m / (sqrt(v) + eps))
        w -= lr * weight_decay * w
        Vectors are neither projected nor scaled. In a stack, each layer or expert has its own P.
        Embeddings and output heads get AdamW with the same lr, betas, eps and weight_decay.

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: Decay of the running average of gradients. beta2: Decay of the running average
            of squared gradients.
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        rank: Singular vectors to keep. With 0, nothing is projected.
        update_proj_gap: Updates between renewals of the projection.
        scale: Factor of a projected matrix's step.
        proj_type: The side to project: std the shorter, reverse_std the longer, and full both.
        correct_bias: Correct the averages for starting at zero.
        maximize: Ascend the objective instead of descending it.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.GaLore([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-06,
        weight_decay: float = 0.0,
        rank: int = 128,
        update_proj_gap: int = 200,
        scale: float = 0.25,
        proj_type: str = "std",
        correct_bias: bool = True,
        *,
        maximize: bool = False,
    ) -> None:
        self._start(
            "galore",
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            rank=rank,
            update_proj_gap=update_proj_gap,
            scale=scale,
            proj_type=proj_type,
            correct_bias=correct_bias,
            maximize=maximize,
        )


class Lamb(base.RuleOptimizer):
    """Adam with a trust ratio for each tensor (You et al., 2020).

    Formula:
        m, v as in Adam
        u = m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * w
        w -= lr * norm(w) / norm(u) * u             (the ratio is 1 if either norm is 0)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: Decay of the running average of gradients. beta2: Decay of the running average
            of squared gradients.
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        maximize: Ascend the objective instead of descending it.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.Lamb([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-06,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        self._start(
            "lamb",
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
        )


class LARS(base.RuleOptimizer):
    """Momentum with a trust ratio for each tensor (You, Gitman and Ginsburg, 2017).

    Formula:
        u = g + weight_decay * w
        r = trust_coefficient * norm(w) / (norm(u) + eps)       (1 if either norm is 0)
        b = momentum * b + lr * r * u
        w -= b                                                  (Nesterov: lr * r * u + momentum * b)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        momentum: Momentum factor.
        trust_coefficient: A step's size relative to the weights, at lr 1.
        eps: Keeps the denominator away from zero.
        nesterov: Use Nesterov momentum.
        weight_decay: Weight decay.
        maximize: Ascend the objective instead of descending it.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.LARS([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        trust_coefficient: float = 0.001,
        eps: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        self._start(
            "lars",
            params,
            lr=lr,
            momentum=momentum,
            trust_coefficient=trust_coefficient,
            eps=eps,
            nesterov=nesterov,
            weight_decay=weight_decay,
            maximize=maximize,
        )


class Lion(base.RuleOptimizer):
    """Evolved sign momentum (Chen et al., 2023).

    Formula:
        g += weight_decay * w                       (unless decoupled_weight_decay)
        w -= lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g
        w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: Weight of the average in the direction. beta2: Decay of the running average of
            gradients.
        weight_decay: Weight decay.
        decoupled_weight_decay: Subtract lr * weight_decay * w, instead of adding to the gradient.
        maximize: Ascend the objective instead of descending it.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.Lion([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0001,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
        *,
        maximize: bool = False,
    ) -> None:
        self._start(
            "lion",
            params,
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
        )


class Muon(base.DropIn, native.classes.Muon):
    """As `torch.optim.Muon`, for 2D parameters alone.

    Formula:
        m = momentum * m + (1 - momentum) * g
        X = m as [out, rest]                        (Nesterov: momentum * m + (1 - momentum) * g)
        X = X / max(norm(X), eps),  (a, b, c) = ns_coefficients
        X = a * X + (b * X X' + c * (X X')^2) X     (ns_steps times)
        w -= lr * (sqrt(max(1, out / rest)) * X + weight_decay * w)
        match_rms_adamw scales X by 0.2 * sqrt(max(out, rest)) instead.
        In a stack of layers or experts, each matrix is its own X.

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        weight_decay: Weight decay.
        momentum: Decay of the gradients' average.
        nesterov: Use Nesterov momentum.
        ns_coefficients: The Newton-Schulz polynomial's a, b and c, or a list with those of each
            iteration. The first ns_steps are used, and the last repeats.
        eps: Floor of the momentum's norm.
        ns_steps: Number of Newton-Schulz iterations.
        adjust_lr_fn: How the step scales with the matrix's shape. None is original.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.Muon([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float = 0.001,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-07,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        self._replace(
            native.classes.Muon,
            "muon",
            params,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )


class NAdam(base.DropIn, native.classes.NAdam):
    """Adam with Nesterov momentum (Dozat, 2016).

    Formula:
        g += weight_decay * w                       (unless decoupled_weight_decay)
        m, v as in Adam
        mu(t) = beta1 * (1 - 0.96^(t * momentum_decay) / 2),  P = mu(1) * ... * mu(t)
        n = (1 - mu(t)) / (1 - P) * g + mu(t + 1) / (1 - P * mu(t + 1)) * m
        w -= lr * n / (sqrt(v / (1 - beta2^t)) + eps)
        w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: Decay of the running average of gradients. beta2: Decay of the running average
            of squared gradients.
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        momentum_decay: How fast the momentum ramps up to beta1.
        decoupled_weight_decay: Subtract lr * weight_decay * w, instead of adding to the gradient.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        maximize: Ascend the objective instead of descending it.
        capturable: Keep counters on the device, so that a CUDA graph can replay the step.
        differentiable: Only False is supported.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.NAdam([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        self._replace(
            native.classes.NAdam,
            "nadam",
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )


class Prodigy(base.RuleOptimizer):
    """Adam that estimates its own rate, d (Mishchenko and Defazio, 2024).

    Formula:
        m = beta1 * m + (1 - beta1) * d * g,  v = beta2 * v + (1 - beta2) * (d * g)^2
        s = beta3 * s + d / d0 * d * lr * g
        r = beta3 * r + total(d / d0 * d * lr * g * (p0 - w))       (p0 is the first w)
        D = max(d, d_coef * r / total(|s|))
        w -= d * lr * (m / (sqrt(v) + D * eps) + weight_decay * w),  and then d = D
        d and r are shared by all parameters. At a rate of 0, or while s is 0, nothing is learnt.

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Factor on the estimated rate.
        betas: beta1: Decay of the running average of gradients. beta2: Decay of the running average
            of squared gradients.
        beta3: Decay of the sums behind d. None is sqrt(beta2).
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        decouple: Take the decay off the weights, and leave the gradient alone.
        use_bias_correction: Apply Adam's bias correction.
        safeguard_warmup: Keep lr out of s, so that a warm-up cannot inflate d.
        d0: The first d.
        d_coef: Factor on the estimate of d.
        growth_rate: Limit on d's growth in one update.
        maximize: Ascend the objective instead of descending it.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.Prodigy([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-06,
        d_coef: float = 1.0,
        growth_rate: float | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        self._start(
            "prodigy",
            params,
            lr=lr,
            betas=betas,
            beta3=beta3,
            eps=eps,
            weight_decay=weight_decay,
            decouple=decouple,
            use_bias_correction=use_bias_correction,
            safeguard_warmup=safeguard_warmup,
            d0=d0,
            d_coef=d_coef,
            growth_rate=growth_rate,
            maximize=maximize,
        )


class RAdam(base.DropIn, native.classes.RAdam):
    """Rectified Adam (Liu et al., 2020).

    Formula:
        g += weight_decay * w                       (unless decoupled_weight_decay)
        m, v as in Adam
        L = 2 / (1 - beta2) - 1,  n = L - 2 * t * beta2^t / (1 - beta2^t)
        r = sqrt((n - 4) * (n - 2) * L / ((L - 4) * (L - 2) * n))
        w -= lr * m / (1 - beta1^t) * (r * sqrt(1 - beta2^t) / (sqrt(v) + eps) if n > 5 else 1)
        w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: Decay of the running average of gradients. beta2: Decay of the running average
            of squared gradients.
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        decoupled_weight_decay: Subtract lr * weight_decay * w, instead of adding to the gradient.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        maximize: Ascend the objective instead of descending it.
        capturable: Keep counters on the device, so that a CUDA graph can replay the step.
        differentiable: Only False is supported.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.RAdam([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        self._replace(
            native.classes.RAdam,
            "radam",
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )


class RMSprop(base.DropIn, native.classes.RMSprop):
    """RMSprop (Tieleman and Hinton, 2012), with optional momentum and centering.

    Formula:
        g += weight_decay * w                       (unless decoupled_weight_decay)
        v = rho * v + (1 - rho) * g^2
        a = rho * a + (1 - rho) * g                 (centered only: v - a^2 is used for v)
        b = momentum * b + g / (sqrt(v) + eps)
        w -= lr * b
        w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        alpha: Decay of the running averages.
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        momentum: Momentum factor.
        centered: Divide by the gradient's deviation, not its magnitude.
        capturable: Keep counters on the device, so that a CUDA graph can replay the step.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        maximize: Ascend the objective instead of descending it.
        differentiable: Only False is supported.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.RMSprop([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-08,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        self._replace(
            native.classes.RMSprop,
            "rmsprop",
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )


class Rprop(base.DropIn, native.classes.Rprop):
    """Steps that follow only the gradient's sign (Riedmiller and Braun, 1993).

    Formula:
        s = s * (etas[1] if g * p > 0, etas[0] if g * p < 0, else 1)    (s = lr on the first update)
        s = clip(s, *step_sizes)
        p = 0 if g * p < 0, else g
        w -= s * sign(p)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: The first step size. It is read once.
        etas: Factors on a step size, for a gradient that flips its sign and one that keeps it.
        step_sizes: The smallest and largest step size.
        capturable: Keep counters on the device, so that a CUDA graph can replay the step.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        maximize: Ascend the objective instead of descending it.
        differentiable: Only False is supported.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.Rprop([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-06, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        self._replace(
            native.classes.Rprop,
            "rprop",
            params,
            lr=lr,
            etas=etas,
            step_sizes=step_sizes,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )


class ScheduleFreeAdamW(base.RuleOptimizer):
    """AdamW that averages its weights in place of a schedule (Defazio et al., 2024).

    Formula:
        rate = lr * min(1, t / warmup_steps),  v = beta2 * v + (1 - beta2) * g^2
        z -= rate * (g / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * w)    (z starts as w)
        x = the mean of every z so far, each weighted by t^r * (largest rate yet)^weight_lr_power
        w = beta1 * x + (1 - beta1) * z
        Training takes its gradients at w. The weights to evaluate are x, which w and z imply.

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: The average's share of the weights. beta2: Decay of the running average of
            squared gradients.
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        warmup_steps: Updates over which the rate rises to lr.
        r: The average weights each update by its number to this power.
        weight_lr_power: And by the largest rate so far, to this power.
        maximize: Ascend the objective instead of descending it.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.ScheduleFreeAdamW([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        warmup_steps: float = 0.0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        *,
        maximize: bool = False,
    ) -> None:
        self._start(
            "schedule_free_adamw",
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
            maximize=maximize,
        )


class SGD(base.DropIn, native.classes.SGD):
    """Stochastic gradient descent, with optional momentum.

    Formula:
        g += weight_decay * w                       (unless decoupled_weight_decay)
        b = momentum * b + (1 - dampening) * g      (b = g on the first update with momentum)
        w -= lr * b                                 (Nesterov: lr * (g + momentum * b))
        w -= lr * weight_decay * w                  (with decoupled_weight_decay; w as it was before)

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        momentum: Momentum factor.
        dampening: Share of each gradient kept out of the momentum.
        weight_decay: Weight decay.
        nesterov: Use Nesterov momentum.
        maximize: Ascend the objective instead of descending it.
        foreach: Accepted for PyTorch's sake. The fastest engine is chosen either way.
        differentiable: Only False is supported.
        fused: Accepted for PyTorch's sake. The fastest engine is chosen either way.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.SGD([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        self._replace(
            native.classes.SGD,
            "sgd",
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )


class SOAP(base.RuleOptimizer):
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2024).

    Formula:
        r = Q' g P                                  (Q and P: eigenvectors of L and R)
        m = beta1 * m + (1 - beta1) * r,  v = beta2 * v + (1 - beta2) * r^2
        w -= lr * sqrt(1 - beta2^n) / (1 - beta1^n) * Q (m / (sqrt(v) + eps)) P',  n = t - 1
        w -= lr * weight_decay * w
        L = b * L + (1 - b) * g g',  R likewise from g' g,  b = shampoo_beta
        Q = qr(L Q),  P = qr(R P)                   (every precondition_frequency updates)
        The first update only finds Q and P, and moves no weight.
        A convolution has a basis for each axis. In a stack, each layer or expert has its own.

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: Decay of the running average of gradients. beta2: Decay of the running average
            of squared gradients.
        shampoo_beta: Decay of L and R. Below zero, it is beta2.
        eps: Keeps the denominator away from zero.
        weight_decay: Weight decay.
        precondition_frequency: Updates between renewals of the bases.
        max_precond_dim: A longer axis gets no basis.
        merge_dims: Join neighbouring axes, up to max_precond_dim.
        precondition_1d: Give vectors a basis too.
        normalize_grads: Scale each layer's step to a root mean square of 1.
        data_format: The rule sees a kernel as [out, in, *kernel], however the framework stores it.
        correct_bias: Correct the averages for starting at zero.
        maximize: Ascend the objective instead of descending it.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.SOAP([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.003,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float = -1.0,
        eps: float = 1e-08,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        normalize_grads: bool = False,
        data_format: str = "channels_first",
        correct_bias: bool = True,
        *,
        maximize: bool = False,
    ) -> None:
        self._start(
            "soap",
            params,
            lr=lr,
            betas=betas,
            shampoo_beta=shampoo_beta,
            eps=eps,
            weight_decay=weight_decay,
            precondition_frequency=precondition_frequency,
            max_precond_dim=max_precond_dim,
            merge_dims=merge_dims,
            precondition_1d=precondition_1d,
            normalize_grads=normalize_grads,
            data_format=data_format,
            correct_bias=correct_bias,
            maximize=maximize,
        )


class SparseAdam(base.SparseDropIn, native.classes.SparseAdam):
    """Adam on the rows that a sparse gradient lists, as `torch.optim.SparseAdam`.

    The other rows and their moments are left alone. `eps` is added before bias correction.

    Args:
        params: Parameters, named parameters or group dicts.
        lr: Learning rate.
        betas: beta1: Decay of the running average of gradients. beta2: Decay of the running average
            of squared gradients.
        eps: Keeps the denominator away from zero.
        maximize: Ascend the objective instead of descending it.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `params` is not an iterable of tensors or dicts.

    Example:
        >>> opt = optim.SparseAdam([model.weight], lr=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        maximize: bool = False,
    ) -> None:
        self._replace(
            native.classes.SparseAdam,
            "adam",
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            maximize=maximize,
        )


native.add_the_rest(globals())
