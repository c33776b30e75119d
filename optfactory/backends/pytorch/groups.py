"""`param_groups`: write a recipe's groups in PyTorch's spelling, and read them back each step."""

from collections.abc import Mapping
from difflib import get_close_matches
from operator import itemgetter
from typing import Any

import torch

from optfactory.engines.work import Settings
from optfactory.errors import ArgumentError, at, shown, unknown
from optfactory.options import spelled
from optfactory.recipe.groups import Group
from optfactory.recipe.model import Recipe
from optfactory.recipe.optimizer import OptimizerSpec, parse_optimizer
from optfactory.rules import Rule
from optfactory.rules.declaration import EXECUTION_HINTS

OURS = "optfactory"
"""The key of what a group holds beside hyperparameters. Its values are plain, so they save."""


def native_key(rule: Rule, name: str) -> str:
    """The key that holds an option."""
    return "betas" if name in rule.betas else rule.native_names.get("pytorch", {}).get(name, name)


def native_values(rule: Rule, options: Mapping[str, Any]) -> dict[str, Any]:
    """All of a rule's options, under PyTorch's keys."""
    betas = tuple(options[name] for name in rule.betas)
    return {
        native_key(rule, name): betas if name in rule.betas else options[name]
        for name in rule.options
    }


def write(rule: Rule, group: dict[str, Any], name: str, value: float) -> None:
    """Set one option in a group."""
    if name in rule.betas:
        pairs = zip(rule.betas, group["betas"], strict=True)
        group["betas"] = tuple(value if own == name else old for own, old in pairs)
    else:
        group[native_key(rule, name)] = value


def share_lr(group: dict[str, Any], given: Any) -> None:
    """Keep a rate that was given as a tensor, so that changing it in place takes effect."""
    is_rate = torch.is_tensor(given) and given.is_floating_point()
    if is_rate and "lr" not in group[OURS]["scheduled"]:
        group["lr"] = given


def split_given(
    spec: OptimizerSpec, keys: Mapping[Any, Any]
) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Split a user's group dict into checked options, and keys of their own, such as a label."""
    known = {*spec.rule.spellings, *EXECUTION_HINTS, *["betas"] * bool(spec.rule.betas)}
    foreign = {
        name
        for convention in (spec.declared or spec.rule).conventions.values()
        for name in convention.options
    }
    extras = {key: value for key, value in keys.items() if spelled(key) not in known | foreign}
    for key in extras:
        if get_close_matches(spelled(key), known, cutoff=0.82):
            raise unknown("hyperparameter", key, spec.rule.options)
    return spec.normalise({key: keys[key] for key in keys if key not in extras}), extras


def make_group(recipe: Recipe, group: Group, given: Mapping[Any, Any]) -> dict[str, Any]:
    """A group's dict without its parameters. The user's keys win over the recipe's."""
    own, extras = split_given(group.optimizer, given)
    base_lr = recipe.optimizer.options["lr"]
    options = group.options({}, base_lr) | own
    if "lr" in own:
        options["lr"] *= group.lr_scale
    factor: float | None
    if "lr" in group.follows - own.keys():
        factor = group.lr_scale
    else:
        factor = options["lr"] / base_lr if base_lr else None
    follows = (group.follows - own.keys()) | ({"lr"} if factor is not None else set())
    ours = {
        "optimizer": group.optimizer.name,
        "convention": group.optimizer.convention,
        "scheduled": sorted(follows & recipe.schedules.keys()),
        "lr_factor": factor or 0.0,
    }
    return {**extras, **native_values(group.optimizer.rule, options), OURS: ours}


class GroupReader:
    """Reads one group's values. Schedulers and users write them, so this runs on every step."""

    def __init__(self, recipe: Recipe, group: Mapping[str, Any]) -> None:
        if OURS not in group:
            raise ArgumentError("Add a group with add_param_group, not by changing param_groups.")
        self.ours = group[OURS]
        head = {"name": self.ours["optimizer"], "convention": self.ours["convention"]}
        spec, _ = parse_optimizer(head, allow_imports=True)
        self.rule = spec.rule
        self._keys = [native_key(self.rule, name) for name in self.rule.options]
        self._get = itemgetter(*self._keys)
        self._betas = [list(self.rule.options).index(name) for name in self.rule.betas]
        self._size = 0
        self._settings = Settings(self.rule, spec.options, recipe)

    def is_for(self, group: Mapping[str, Any]) -> bool:
        """Whether this reader was made for this group."""
        return self.ours is group.get(OURS)

    def read(self, group: Mapping[str, Any]) -> Settings:
        """Return the group's settings as they stand."""
        if len(group) != self._size:
            self._check_keys(group)
        values = list(self._get(group))
        if self._betas:
            betas = group["betas"]
            if not isinstance(betas, tuple | list) or len(betas) != len(self._betas):
                betas = list(self.rule.normalise({"betas": betas}).values())
                if len(betas) != len(self._betas):
                    raise ArgumentError(f"betas needs {len(self._betas)} values: {shown(betas)}.")
            for position, beta in zip(self._betas, betas, strict=True):
                values[position] = beta
        self._settings = self._settings.revised(values)
        return self._settings

    def _check_keys(self, group: Mapping[str, Any]) -> None:
        with at("param_groups"):
            for key in set(self._keys) - group.keys():
                raise ArgumentError(f"A group has lost its {key!r}.")
            for key in group.keys() & self.rule.spellings.keys() - set(self._keys):
                native = native_key(self.rule, self.rule.spellings[key])
                raise ArgumentError(
                    f"Writing {key!r} has no effect. The group's key is {native!r}."
                )
        self._size = len(group)
