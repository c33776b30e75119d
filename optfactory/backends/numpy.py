"""Optimizers for a dict of NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optfactory.engines import array
from optfactory.errors import OptFactoryError
from optfactory.rules.base import Rule


class Optimizer:
    """Updates named arrays in place. `hyperparams` may be changed between steps."""

    def __init__(self, rule: Rule, target: Any, hyperparams: dict[str, float]) -> None:
        if not isinstance(target, Mapping):
            raise OptFactoryError(f"Pass a dict of name to array, not {type(target).__name__}.")
        for name, param in target.items():
            usable = isinstance(param, np.ndarray) and param.flags.writeable
            if not usable or param.dtype not in (np.float32, np.float64):
                raise OptFactoryError(f"{name!r} must be a writable float32 or float64 array.")
        if len({id(param) for param in target.values()}) < len(target):
            raise OptFactoryError("One array has two names. List it once and sum its gradients.")
        self.rule, self.params, self.hyperparams = rule, dict(target), hyperparams
        self.state = {name: array.initial_state(np, rule, p) for name, p in target.items()}

    def step(self, grads: Mapping[str, Any]) -> None:
        """Apply one update. A parameter whose gradient is absent or None is left alone."""
        values = self.rule.resolve(self.hyperparams)
        # Check every gradient first, so that a bad one changes nothing.
        checked = {name: self._check(name, g) for name, g in grads.items() if g is not None}
        for name, grad in checked.items():
            array.apply(np, self.rule, values, self.params[name], grad, self.state[name])

    def _check(self, name: str, grad: Any) -> Any:
        if name not in self.params:
            raise OptFactoryError(f"There is a gradient for {name!r}, but no such parameter.")
        param, grad = self.params[name], np.asarray(grad)
        if grad.shape != param.shape or grad.dtype.kind not in "fiu":
            raise OptFactoryError(f"The gradient of {name!r} must be real, of shape {param.shape}.")
        return grad.astype(param.dtype, copy=False)
