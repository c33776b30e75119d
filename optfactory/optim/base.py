"""What the optimizer classes do beyond their signatures.

Uses private interfaces: `Optimizer.add_param_group` without its decorator, which imports
`torch._dynamo` and so takes seconds.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from optfactory.backends.pytorch.groups import METADATA, PLAIN
from optfactory.backends.pytorch.optimizer import Optimizer
from optfactory.errors import ArgumentError, OptFactoryWarning
from optfactory.factory import Spec, resolve
from optfactory.recipe.model import POLICY_OPTIONS
from optfactory.rules.declaration import EXECUTION_HINTS

_add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
_ACCUMULATOR = "initial_accumulator_value"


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

    _settings: ClassVar[dict[str, Any]] = {"convention": "torch"}

    def _replace(
        self, native: type[torch.optim.Optimizer], name: str, params: Any, /, **arguments: Any
    ) -> None:
        if not torch.is_tensor(params):
            params = [_unshared(item) for item in params]
        vars(self).pop("_run", None)
        checked = self._checked_by(native, params, arguments)
        recipe, engine, _ = resolve(name, **self._settings, **arguments)
        defaults = arguments | checked.defaults
        Optimizer.__init__(
            self, recipe, [_plain(x, defaults) for x in checked.param_groups], engine
        )
        self.defaults, self._run.adopts_groups = defaults, True
        for index, group in enumerate(checked.param_groups):
            self._adopt(index, group)

    def _checked_by(self, native: Any, params: Any, arguments: dict[str, Any]) -> Any:
        """A throwaway optimizer of PyTorch's, which gets the arguments that its release has."""
        checked: Any = object.__new__(_checker(native))

        def add(group: dict[str, Any]) -> None:  # A subclass may have its own way.
            self.defaults, self.param_groups = checked.defaults, checked.param_groups
            self.state = checked.state
            self.add_param_group(group)

        checked.add_param_group = add
        if native is torch.optim.Optimizer:
            checked.__init__(params, arguments)
        else:
            known = inspect.signature(native).parameters
            checked.__init__(params, **{key: x for key, x in arguments.items() if key in known})
        del checked.add_param_group  # The cycle would keep its state.
        return checked

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "_run" not in vars(self):  # PyTorch's constructor is adding the first groups.
            _add_param_group(self, param_group)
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


class SparseDropIn(DropIn):
    """Takes the place of `torch.optim.SparseAdam`, and like it refuses a dense gradient."""

    _settings = {"convention": "torch_sparse", "lazy_rows": True}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A closure is run once, with gradients enabled, and its loss returned."""

        def checked() -> Any:
            loss = None if closure is None else closure()
            for group in self.param_groups:
                if not all(x.grad is None or x.grad.is_sparse for x in group["params"]):
                    raise RuntimeError(
                        "SparseAdam does not support dense gradients. Make the embedding with "
                        "sparse=True, or give this parameter to Adam."
                    )
            return loss

        return super().step(checked() if closure is None else checked)

    step.hooked = DropIn.step.hooked  # type: ignore[attr-defined]


@cache
def _checker(native: type) -> type:
    """A subclass, since a constructor wraps its class's `step` for good."""
    return type(native.__name__, (native,), {})


def _unshared(item: Any) -> Any:
    """Copy another optimizer's group, so that the other keeps its own."""
    return dict(item) if isinstance(item, dict) and METADATA in item else item


def _plain(group: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A group dict without its labels."""
    read = {*defaults, *POLICY_OPTIONS, "params", "param_names"} - {"capturable", _ACCUMULATOR}
    if _ACCUMULATOR in defaults and group[_ACCUMULATOR] != defaults[_ACCUMULATOR]:
        message = f"As in torch.optim, a group's own {_ACCUMULATOR} has no effect."
        warnings.warn(f"{message} optfactory.build honours it.", OptFactoryWarning, stacklevel=4)
    return {key: value for key, value in group.items() if key in read} | {PLAIN: True}
