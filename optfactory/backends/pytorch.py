"""Optimizers for PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from optfactory.engines import array
from optfactory.errors import OptFactoryError
from optfactory.rules.base import Rule


def _native(values: dict[str, Any]) -> dict[str, Any]:
    group = dict(values)
    if "beta1" in group:
        group["betas"] = (group.pop("beta1"), group.pop("beta2"))
    return group


class Optimizer(torch.optim.Optimizer):
    """A rule as a `torch.optim.Optimizer`."""

    def __init__(self, rule: Rule, target: Any, hyperparams: dict[str, float]) -> None:
        self.rule = rule
        params = target.parameters() if isinstance(target, torch.nn.Module) else target
        try:
            super().__init__(params, _native(hyperparams))
        except (TypeError, ValueError) as error:
            raise OptFactoryError(f"Pass a module, its parameters or groups: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "rule": self.rule}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply one update, and return the closure's loss."""
        with torch.enable_grad():
            loss = closure() if closure else None
        # Check every group first, so that a bad one changes nothing.
        work = [(self._values(group), self._active(group)) for group in self.param_groups]
        with torch.no_grad():
            for values, params in work:
                for p in params:
                    if not self.state[p]:
                        self.state[p] = array.initial_state(torch, self.rule, p)
                    array.apply(torch, self.rule, values, p, p.grad.to_dense(), self.state[p])
        return loss

    def _values(self, group: dict[str, Any]) -> dict[str, float]:
        given = dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False)) | group
        return self.rule.resolve({name: float(given[name]) for name in self.rule.arguments})

    @staticmethod
    def _active(group: dict[str, Any]) -> list[Any]:
        params = list(dict.fromkeys(p for p in group["params"] if p.grad is not None))
        for p in params:
            if p.dtype not in (torch.float32, torch.float64):
                raise OptFactoryError(f"Parameters must be float32 or float64, not {p.dtype}.")
        return params
