"""`param_groups`: write a recipe's groups in PyTorch's spelling, and read them back each step."""

from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any

from optfactory.core.hyperparameters import Settings
from optfactory.errors import ArgumentError, at, shown
from optfactory.recipe.entries import GROUP_POLICIES
from optfactory.recipe.model import Recipe
from optfactory.recipe.optimizer import parse_optimizer
from optfactory.rules import Rule
from optfactory.rules.declaration import EXECUTION_HINTS

METADATA = "optfactory"
"""The key of what a group holds beside hyperparameters. Its values are plain, so they save."""

PLAIN = "optfactory_plain"
"""Marks a group dict, and then its metadata, that is read as torch.optim reads it: the main
optimizer takes all its parameters, and a key that is not one of that optimizer's is a label."""

NAMED = "named"
"""Marks the metadata of a group whose `name` optfactory made, which loading then leaves alone."""

ONLY_WHEN_ADDED = ("frozen", "optimizer")
"""The keys of a group dict that decide which groups are made."""


def params_of(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    """All these groups' parameters or, in a `state_dict`, their keys."""
    return [param for group in groups for param in group["params"]]


def native_key(rule: Rule, name: str) -> str:
    """The key that holds an option."""
    return "betas" if name in rule.betas else rule.native_names.get("pytorch", {}).get(name, name)


def native_values(rule: Rule, options: Mapping[str, Any]) -> dict[str, Any]:
    """A rule's options under PyTorch's keys, less the `implied` ones that have their defaults."""
    betas, defaults = tuple(options[name] for name in rule.betas), implied(rule)
    values = {
        native_key(rule, name): betas if name in rule.betas else options[name]
        for name in rule.options
    }
    return {key: x for key, x in values.items() if key not in defaults or x != defaults[key]}


def implied(rule: Rule) -> dict[str, Any]:
    """The keys that a group may lack, with the values that they then have."""
    return {native_key(rule, name): rule.options[name].default for name in rule.added_options}


def read(rule: Rule, group: Mapping[str, Any], name: str) -> Any:
    """One option of a group, unchecked."""
    key = native_key(rule, name)
    value = group.get(key, implied(rule)[key]) if name in rule.added_options else group[key]
    return value[rule.betas.index(name)] if name in rule.betas else value


def write(rule: Rule, group: dict[str, Any], name: str, value: Any) -> None:
    """Set one option in a group."""
    if name in rule.betas:
        pairs = zip(rule.betas, group["betas"], strict=True)
        group["betas"] = tuple(value if own == name else old for own, old in pairs)
    else:
        group[native_key(rule, name)] = value


def scheduled_value(
    metadata: Mapping[str, Any], name: str, scheduled: Mapping[str, float]
) -> float:
    """What a schedule gives one group."""
    return scheduled[name] * float(metadata["lr_factor"]) if name == "lr" else scheduled[name]


def drivers(metadata: Mapping[str, Any], but_rate: bool) -> dict[str, tuple[str, float]]:
    """Each scheduled option of a group, with its schedule's key and the factor on those values."""
    main = {
        k: (k, float(metadata["lr_factor"]) if k == "lr" else 1.0) for k in metadata["scheduled"]
    }
    if "own_schedules" in metadata:
        main |= metadata["own_schedules"]
    if but_rate:
        main.pop("lr", None)
    return main


class GroupReader:
    """Reads one group's values. Schedulers and users write them, so this runs on every step."""

    def __init__(self, recipe: Recipe, group: Mapping[str, Any]) -> None:
        if METADATA not in group:
            raise ArgumentError("Add a group with add_param_group, not by changing param_groups.")
        self.metadata = group[METADATA]
        head = {"name": self.metadata["optimizer"], "convention": self.metadata["convention"]}
        spec, _ = parse_optimizer(head, allow_imports=True)
        self.spec, self.rule = spec, recipe.rule_of(spec)
        self.keys = [native_key(self.rule, name) for name in self.rule.options]
        self._get = itemgetter(*self.keys)
        self._implied = implied(self.rule)
        self._betas = [list(self.rule.options).index(name) for name in self.rule.betas]
        self._size = 0
        rest = {key: at for at, key in enumerate(self.keys) if key != "lr"}
        rest |= {"betas": len(self.keys)} if self._betas else {}
        self._get_rest, self._pick_rest = itemgetter(*rest), itemgetter(*rest.values())
        self._rest: object = None
        """What `_get_rest` gives while the group has changed in nothing but its rate."""
        recipe = recipe.with_policies(self.metadata.get("policies", {}).items())
        self._settings = self._scaled = Settings(recipe, spec)
        self._scaled_from: Settings | None = None
        self.is_scaled = self.is_keyed = False
        tables = (drivers(self.metadata, but_rate) for but_rate in (False, True))
        self.driven = [[(name, *own[name]) for name in own] for own in tables]
        """By `but_rate`, the group's `drivers` as rows, which are faster to walk."""

    @property
    def settings(self) -> Settings:
        """Those that were last read."""
        return self._settings

    @property
    def compensation(self) -> str:
        return self._settings.bound.compensation

    def others(self, group: Mapping[Any, Any]) -> dict[Any, Any]:
        """The keys that users, schedulers and wrappers have put in the group."""
        known = {*self.keys, METADATA, "params", "param_names"}
        known.update(EXECUTION_HINTS if self.metadata.get(PLAIN) else ())
        known.update(["name"] if self.metadata.get(NAMED) else ())
        return {key: value for key, value in group.items() if key not in known}

    def read(self, group: Mapping[str, Any]) -> Settings:
        """Return the group's settings as they stand."""
        settings = self._settings
        known = {**self._implied, **group} if self._implied else group
        try:
            if len(group) == self._size and self._get_rest(known) == self._rest:
                if (rate := group["lr"]) is settings.rate or settings.take_rate(rate):
                    return settings
        except (KeyError, ValueError, RuntimeError):  # A key is lost, or holds many values.
            pass
        self._rest = None
        if len(group) != self._size:
            self._check_keys(group)
        values = list(self._get(known))
        if self._betas:
            betas = group["betas"]
            if not isinstance(betas, tuple | list) or len(betas) != len(self._betas):
                betas = list(self.rule.normalise({"betas": betas}).values())
                if len(betas) != len(self._betas):
                    raise ArgumentError(f"betas needs {len(self._betas)} values: {shown(betas)}.")
            for position, beta in zip(self._betas, betas, strict=True):
                values[position] = beta
        self._settings = self._settings.revised(values)
        self._rest = self._expected()
        return self._settings

    def _expected(self) -> object:
        """The checked values, since those in the group may be tensors or lists that change."""
        values: list[Any] = self._settings.values
        if self._betas:
            values = [*values, tuple(map(values.__getitem__, self._betas))]
        return self._pick_rest(values)

    def at_rate(self, rate: float) -> Settings:
        """The settings that were last read, with another rate."""
        if self._scaled_from is not self._settings or not self._scaled.take_rate(rate):
            self._scaled = self._settings.copy().with_options({"lr": rate})
            self._scaled_from = self._settings
        return self._scaled

    def write_scheduled(
        self, group: dict[str, Any], scheduled: Mapping[str, float], but_rate: bool
    ) -> None:
        """Write the schedules' values into the group."""
        for name, key, factor in self.driven[but_rate]:
            if name == "lr":
                group[name] = scheduled[key] * factor
            else:
                write(self.rule, group, name, scheduled[key] * factor)

    def _check_keys(self, group: Mapping[str, Any]) -> None:
        with at("param_groups"):
            if lost := set(self.keys) - group.keys() - self._implied.keys():
                raise ArgumentError(f"A group has lost its {min(lost)!r}.")
            others = {} if self.metadata.get(PLAIN) else self.others(group)
            for key in others:
                if key in self.rule.spellings:
                    native = native_key(self.rule, self.rule.spellings[key])
                    raise ArgumentError(
                        f"Writing {key!r} has no effect. The group's key is {native!r}."
                    )
                if key in ONLY_WHEN_ADDED or key in GROUP_POLICIES:
                    raise ArgumentError(
                        f"Writing {key!r} has no effect. Give it when the group is added."
                    )
        self._size = len(group)
        self.is_keyed = "lr_scale" in others
        self.is_scaled = self.is_keyed or self.metadata.get("scale", 1) != 1
