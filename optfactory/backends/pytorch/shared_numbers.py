"""Follow a hyperparameter that was given as a tensor, and is then changed in place."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from optfactory.backends.pytorch.groups import METADATA, read, write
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
class Follower:
    """A group's option that is `factor` times a tensor, whose value was `seen` at the last look."""

    group: dict[str, Any]
    name: str
    tensor: torch.Tensor
    factor: float
    seen: float

    def gives_rate(self) -> bool:
        """Whether the group's rate is still the tensor's, which neither schedule has taken over."""
        if self.name != "lr" or "lr" in self.group[METADATA]["scheduled"]:
            return False
        rate = self.group["lr"]
        return not torch.is_tensor(rate) and math.isclose(rate, self.seen * self.factor)

    def follow(self, rule: Rule) -> None:
        """Pass on a change, unless a scheduler has taken the group over."""
        group, name, value = self.group, self.name, float(self.tensor)
        if value != self.seen:
            untouched = math.isclose(read(rule, group, name), self.seen * self.factor)
            # A write to a scheduled value is then refused, like any other.
            if untouched or name in group[METADATA]["scheduled"]:
                write(rule, group, name, value * self.factor)
            self.seen = value


def linked(rule: Rule, group: dict[str, Any], tensors: Mapping[str, Any]) -> Iterator[Follower]:
    """Put these tensors in the group, as torch.optim does, or yield what follows them."""
    metadata = group[METADATA]
    for name, tensor in tensors.items():
        # A scheduler writes into a tensor rate, so groups that the recipe made share none.
        apart = name == "lr" and (metadata["scale"] != 1 or metadata["split"])
        if apart or name in metadata["scheduled"]:
            factor = metadata["scale"] if name == "lr" else 1.0
            yield Follower(group, name, tensor, factor, float(tensor))
        else:
            write(rule, group, name, tensor)
