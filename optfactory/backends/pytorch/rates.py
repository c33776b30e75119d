"""Keep a recipe's groups right under code that knows only torch.optim's.

A scheduler of absolute rates gives all groups one rate, which would undo `lr_scale`. And a rate
given as a tensor may be changed in place, though groups that differ cannot all hold that tensor.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from optfactory.backends.pytorch.groups import OURS, read, write
from optfactory.options import spelled
from optfactory.rules import Rule


def given_tensors(rule: Rule, keys: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """The numbers among these hyperparameters that are tensors, by their options' names."""
    found: dict[str, Any] = {}
    for key, value in keys.items():
        if spelled(key) == "betas" and rule.betas:
            found.update(zip(rule.betas, value, strict=False))
        elif (name := rule.spellings.get(spelled(key))) in rule.numbers:
            found[name] = value
    return {name: x for name, x in found.items() if torch.is_tensor(x) and x.is_floating_point()}


@dataclass
class _Follower:
    """A group's option that is `factor` times a tensor, whose value was `seen` at the last look."""

    group: dict[str, Any]
    name: str
    tensor: torch.Tensor
    factor: float
    seen: float


class Rates:
    """What must be remembered between steps for those two jobs."""

    def __init__(self) -> None:
        self.followers: list[_Follower] = []
        self.scaled = False
        self._accepted: list[float] = []
        self._floor = -1.0

    def link(self, rule: Rule, group: dict[str, Any], tensors: Mapping[str, Any]) -> None:
        """Make a change to one of these tensors, in place, take effect in the group."""
        ours = group[OURS]
        for name, tensor in tensors.items():
            # A scheduler writes into a tensor rate, so groups that the recipe made share none.
            apart = name == "lr" and (ours["scale"] != 1 or ours["split"])
            if apart or name in ours["scheduled"]:
                factor = ours["scale"] if name == "lr" else 1.0
                self.followers.append(_Follower(group, name, tensor, factor, float(tensor)))
            else:
                write(rule, group, name, tensor)

    def follow_tensors(self, rules: Mapping[int, Rule]) -> None:
        """Pass on each change, unless a scheduler has taken the group over. `rules` go by id."""
        for follower in self.followers:
            group, name, value = follower.group, follower.name, float(follower.tensor)
            if value != follower.seen and (rule := rules.get(id(group[OURS]))):
                ours = math.isclose(read(rule, group, name), follower.seen * follower.factor)
                # A write to a scheduled value is then refused, like any other.
                if ours or name in group[OURS]["scheduled"]:
                    write(rule, group, name, value * follower.factor)
                follower.seen = value

    def restore_scales(self, groups: Sequence[dict[str, Any]], rates: list[float]) -> bool:
        """Scale the rates again if they were levelled, and say whether they were.

        Rates that have drifted together, as they do towards a scheduler's floor, are left alone.
        """
        if rates == self._accepted:
            return False
        factors = _factors(groups)
        if _proportional(rates, factors):
            self._accepted, self._floor = rates, -1.0
            return False
        scales = _scales(groups)
        unscaled = [factor / (scale or 1) for factor, scale in zip(factors, scales, strict=True)]
        levelled = min(rates) == max(rates) or _proportional(rates, unscaled)
        if levelled := levelled and max(rates) > self._floor:
            rates = [rate * scale for rate, scale in zip(rates, scales, strict=True)]
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
        self.accept(groups, rates)
        return levelled

    def accept(self, groups: Sequence[dict[str, Any]], rates: list[float]) -> None:
        """Take these rates as meant."""
        in_step = _proportional(rates, _factors(groups)) or _proportional(rates, _scales(groups))
        self._accepted, self._floor = rates, -1.0 if in_step else max(rates)


def _factors(groups: Sequence[Mapping[str, Any]]) -> list[float]:
    return [group[OURS]["lr_factor"] for group in groups]


def _scales(groups: Sequence[Mapping[str, Any]]) -> list[float]:
    return [group[OURS].get("scale", 1.0) for group in groups]


def _proportional(rates: Sequence[float], weights: Sequence[float]) -> bool:
    most, its_rate = max(zip(weights, rates, strict=True))
    for rate, weight in zip(rates, weights, strict=True):
        if not math.isclose(rate * most, its_rate * weight, rel_tol=1e-6):
            return False
    return True
