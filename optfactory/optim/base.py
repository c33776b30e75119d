"""What the optimizer classes do beyond their signatures.

Uses private interfaces: `Optimizer.add_param_group` without its decorator, which imports
`torch._dynamo` and so takes seconds.
"""

import inspect
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from optfactory.backends.pytorch.groups import METADATA, PLAIN
from optfactory.backends.pytorch.optimizer import Optimizer
from optfactory.errors import ArgumentError
from optfactory.factory import Spec, resolve
from optfactory.recipe.model import POLICY_OPTIONS
from optfactory.rules.declaration import EXECUTION_HINTS

_add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)


class RuleOptimizer(Optimizer):
    """An optimizer whose class says which recipe it runs."""

    def _start(self, spec: Spec, params: Any, /, **settings: Any) -> None:
        recipe, engine, given = resolve(spec, **settings)
        Optimizer.__init__(self, recipe, params, engine)
        self.optfactory_run.follow(given)

    def __repr__(self) -> str:
        lines = super().__repr__().splitlines()
        return "\n".join(line for line in lines if not line.startswith(f"    {METADATA}: "))


class _SkipsNative(torch.optim.Optimizer):
    """Leads `super().__init__` past the PyTorch class, whose constructor has other arguments."""

    __init__ = torch.optim.Optimizer.__init__


class DropIn(RuleOptimizer, _SkipsNative):
    """Takes the place of the torch.optim class that follows it among a class's bases.

    That class checks the arguments and fills in the groups, so errors and keys are PyTorch's own.
    """

    def _replace(
        self, native: type[torch.optim.Optimizer], name: str, params: Any, /, **arguments: Any
    ) -> None:
        if not torch.is_tensor(params):
            params = [_unshared(item) for item in params]
        checked = _checked_by(native, params, arguments)
        recipe, engine, _ = resolve(name, convention="torch", **arguments)
        defaults = arguments | checked.defaults
        Optimizer.__init__(
            self, recipe, [_plain(x, defaults) for x in checked.param_groups], engine
        )
        self.defaults = defaults
        for index, group in enumerate(checked.param_groups):
            self._adopt(index, group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self._run.described:  # The base class's constructor passes a placeholder.
            return
        group, rule = _unshared(param_group), self._run.recipe.optimizer.rule
        before = SimpleNamespace(defaults=self.defaults, param_groups=list(self.param_groups))
        _add_param_group(before, group)
        if rule.fallback and any(param.ndim != 2 for param in group["params"]):
            raise ArgumentError(f"{type(self).__name__} only supports 2D parameters.")
        super().add_param_group(_plain(group, self.defaults))
        self._adopt(-1, group)

    def _adopt(self, index: int, given: dict[str, Any]) -> None:
        """As in torch.optim, the user's dict becomes the group, with its values as given."""
        made = self.param_groups[index]
        given |= self.defaults | made | {key: given[key] for key in self.defaults if key in given}
        self.param_groups[index] = given

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loading keeps this optimizer's hints, such as `capturable`."""
        for old, new in zip(
            vars(self).get("param_groups", ()), state["param_groups"], strict=False
        ):
            new.update({key: old[key] for key in EXECUTION_HINTS if key in old})
        super().__setstate__(state)


def _checked_by(native: Any, params: Any, arguments: dict[str, Any]) -> torch.optim.Optimizer:
    """A throwaway optimizer of PyTorch's, which gets the arguments that its release has."""
    checker = _checker(native)
    if native is torch.optim.Optimizer:
        return checker(params, arguments)
    known = inspect.signature(native).parameters
    return checker(params, **{key: x for key, x in arguments.items() if key in known})


@cache
def _checker(native: type) -> type[torch.optim.Optimizer]:
    return type(native.__name__, (native,), {"add_param_group": _add_param_group})


def _unshared(item: Any) -> Any:
    """Copy another optimizer's group, so that the other keeps its own."""
    return dict(item) if isinstance(item, dict) and METADATA in item else item


def _plain(group: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A group dict without its labels."""
    read = {*defaults, *POLICY_OPTIONS, "params", "param_names"} - {"capturable"}
    return {key: value for key, value in group.items() if key in read} | {PLAIN: True}
