"""Apply a recipe's group entries to a model's parameters."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from optfactory.errors import ArgumentError, OptFactoryWarning, at
from optfactory.recipe.entries import GROUP_POLICIES, GroupEntry, group_key
from optfactory.recipe.model import Recipe
from optfactory.recipe.optimizer import OptimizerSpec, fallback_spec
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.selection import (
    Scale,
    Selector,
    added_layer_scales,
    lacks_declared_layers,
    nothing_selected,
    select,
    unused_layers,
)
from optfactory.rules.namespace import Array


@dataclass(frozen=True)
class Group:
    """How some parameters are updated.

    `optimizer` holds their starting values. The options in `follows` track the main optimizer's,
    as a schedule or the user changes them. A rate of the group's own moves in proportion.
    If the parameters are stacks of layers, `layer_scales` holds a further factor on the rate for
    each index of their first axis. `own_schedules` lists the options that follow an entry's
    schedule, each with its key in the recipe's `all_schedules` and a factor on its values.
    `policies` are the group's own, for `Recipe.with_policies`. `name` is for logs.
    """

    optimizer: OptimizerSpec
    follows: frozenset[str]
    lr_scale: float = 1.0
    layer_scales: tuple[float, ...] = ()
    own_schedules: tuple[tuple[str, str, float], ...] = ()
    policies: tuple[tuple[str, Any], ...] = ()
    name: str | None = None

    def options(self, main: Mapping[str, Array], base_lr: float) -> dict[str, Array]:
        """Return every option's value, given the main optimizer's current ones and first rate."""
        values = self.optimizer.options.copy()
        values.update({name: main[name] for name in self.follows if name in main})
        for name, key, factor in self.own_schedules:
            if name != "lr":
                values[name] = main[key] * factor if key in main else self.optimizer.options[name]
        values["lr"] = self.rate(main, base_lr)
        return values

    def rate(self, main: Mapping[str, Array], base_lr: float) -> Array:
        """The `lr` of `options`."""
        if "lr" in self.follows and "lr" in main:
            rate = main["lr"]
        else:
            rate = self.optimizer.options["lr"]
            if base_lr and "lr" not in self.follows:
                rate = rate * (main.get("lr", base_lr) / base_lr)
        for name, key, factor in self.own_schedules:
            if name == "lr":
                rate = main[key] * factor if key in main else self.optimizer.options["lr"]
        return rate if self.lr_scale == 1 else rate * self.lr_scale

    def scheduled(self, recipe: Recipe) -> dict[str, str]:
        """The options that a schedule drives, each with that schedule's key."""
        follows = self.follows | ({"lr"} if recipe.optimizer.options["lr"] else set())
        main = {name: name for name in follows & recipe.schedules.keys()}
        return main | {name: key for name, key, _ in self.own_schedules}


def assign_groups(
    recipe: Recipe, infos: Sequence[ParameterInfo], earlier: Collection[ParameterInfo] = ()
) -> list[Group | None]:
    """Return each parameter's group, or None if it is frozen. Equal groups are one object.

    `earlier` are the parameters that the optimizer already has, whose layers `layer_decay` counts.
    """
    matched: list[list[int]] = [[] for _ in infos]
    depth_scales: list[Scale] = [1.0] * len(infos)
    selector, cautions = Selector(infos), []
    complete = all(info.shape is not None for info in infos)
    with at("groups", source=recipe.source):
        for index, entry in enumerate(recipe.groups):
            with at(index):
                chosen = selector.select(entry)
                waiting = not complete and entry.selects_by_shape
                if not (chosen or waiting or entry.effects.get("optional")):
                    raise nothing_selected(entry, infos)
                for position in chosen:
                    matched[position].append(index)
                own = [infos[position] for position in chosen]
                cautions += [f"groups[{index}].{x}" for x in _cautions(entry, selector, own)]
                if "layer_decay" in entry.effects:
                    known = list(earlier)
                    known = [known[position] for position in select(entry, known)]
                    scales = added_layer_scales(entry, known, own)
                    for position, scale in zip(chosen, scales, strict=True):
                        depth_scales[position] = depth_scales[position] if scale is None else scale
        resolver = _Resolver(recipe)
        groups = [
            resolver.group(tuple(indices), info, scale)
            for indices, info, scale in zip(matched, infos, depth_scales, strict=True)
        ]
        if complete:
            resolver.check_every_option_applies()
    if resolver.splits_by_shape_alone():
        cautions.append(
            "These parameters have no names, so their kinds are unknown: embeddings and output "
            "heads are updated as hidden matrices. Pass the model, or its named parameters."
        )
    for caution in cautions:
        warnings.warn(caution, OptFactoryWarning, stacklevel=2)
    return groups


def _cautions(entry: GroupEntry, selector: Selector, chosen: list[ParameterInfo]) -> list[str]:
    """What a user should know about the way that an entry was applied, each after its key."""
    if lacks_declared_layers(entry, chosen):
        return [
            "layers: This target has no group_matcher(), so its numbered blocks are the layers."
        ]
    if entry.effects.get("optional"):
        if "kind" not in entry.selectors or selector.shows_layers:
            return []
        return [
            "kind: This target shows no layers, so kinds are told by names and shapes, which "
            f"selects {len(chosen)} parameters. Pass the model to be sure."
        ]
    unused = selector.unused(entry) + [
        ("layers", x) for x in unused_layers(entry, chosen) if chosen
    ]
    return [
        f"{key}: {item!r} fits no parameter. Correct it, remove it, or add `optional: true`."
        for key, item in unused
    ]


def members(groups: Sequence[Group | None]) -> dict[Group, list[int]]:
    """Return the positions of each group's parameters, in order of first appearance."""
    by_identity: dict[int, tuple[Group, list[int]]] = {}
    for position, group in enumerate(groups):
        if group is not None:
            by_identity.setdefault(id(group), (group, []))[1].append(position)
    return dict(by_identity.values())


def _check_shared_rate(main: OptimizerSpec, own: OptimizerSpec) -> None:
    if main.rule.estimates_lr != own.rule.estimates_lr:
        estimator = main if main.rule.estimates_lr else own
        raise ArgumentError(
            f"A group with {own.name} cannot take the lr of {main.name}, since for "
            f"{estimator.name} that is a factor on an estimated rate. State the group's lr."
        )


class _Resolver:
    """Works out each distinct combination of entries once."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._distinct: dict[Group, Group] = {}
        self._reached: set[int] = set()
        self._applied: set[tuple[int, str]] = set()
        self._nameless_fall_back: set[bool] = set()
        self._switch = cache(self._last_switch)
        self._combined = cache(self._combine)

    def group(self, indices: tuple[int, ...], info: ParameterInfo, scale: Scale) -> Group | None:
        fallback = self._switch(indices)[0].rule.fallback
        if fallback and fallback.unless and self._fallback_options(indices)[fallback.unless]:
            fallback = None
        falls_back = fallback is not None and info.shape is not None and fallback.when(info)
        group = self._combined(indices, falls_back, scale)
        if group and fallback and not info.named:
            # A fallback that goes by shape alone needs no names.
            if info.shape is None or fallback.when(replace(info, kind="embedding")):
                self._nameless_fall_back.add(falls_back)
        return group

    def splits_by_shape_alone(self) -> bool:
        """Whether nameless parameters went both to a rule and to its fallback."""
        return len(self._nameless_fall_back) == 2

    def _last_switch(self, indices: tuple[int, ...]) -> tuple[OptimizerSpec, set[str]]:
        """The optimizer that these entries leave in charge, and what it takes from the main one."""
        for entry in [self._recipe.groups[index] for index in reversed(indices)]:
            if entry.optimizer:
                return entry.optimizer, {"lr"} - set(entry.stated)
        return self._recipe.optimizer, set(self._recipe.optimizer.options)

    def _fallback_options(self, indices: tuple[int, ...]) -> dict[str, Any]:
        """The options that concern only the fallback, as these entries leave them."""
        spec = self._switch(indices)[0]
        own = spec.rule.fallback.own_options if spec.rule.fallback else set()
        options = {name: spec.options[name] for name in own}
        for index in indices:
            given = self._recipe.groups[index].options
            for name in own & given.keys():
                with at(index, name):
                    options[name] = spec.rule.options[name].check(given[name])
                self._applied.add((index, name))
        return options

    def _combine(self, indices: tuple[int, ...], falls_back: bool, scale: Scale) -> Group | None:
        entries = {index: self._recipe.groups[index] for index in indices}
        effects = {key: value for entry in entries.values() for key, value in entry.effects.items()}
        if effects.get("frozen"):
            return None
        switch, follows = self._switch(indices)
        spec = switch
        if "lr" in follows and not any("lr" in entry.options for entry in entries.values()):
            _check_shared_rate(self._recipe.optimizer, switch)
        values: dict[str, Any] = {name: self._recipe.optimizer.options[name] for name in follows}
        if falls_back and (fallback := spec.rule.fallback):
            options = switch.options.copy() | values | self._fallback_options(indices)
            spec = fallback_spec(fallback)
            sources = {k: k for k in fallback.options if k in options and k in spec.options}
            sources |= fallback.arguments
            values = spec.normalise({key: options[name] for key, name in sources.items()})
            follows = {name for name in follows if sources.get(name) == name}
        self._reached.update(indices)
        keys: dict[str, str] = {}
        for index, entry in entries.items():
            if entry.optimizer is switch:  # What it states wins over earlier entries.
                values.update({name: switch.options[name] for name in entry.stated & values.keys()})
                keys = {k: key for k, key in keys.items() if k == "lr" or k not in entry.stated}
            for name in entry.options.keys() & spec.options.keys():
                with at(index, name):
                    values[name] = spec.rule.options[name].check(entry.options[name])
                follows = follows - {name}
                self._applied.add((index, name))
                if name != "lr":  # As under the main schedule, a rate moves in proportion.
                    keys.pop(name, None)
            for own in entry.schedules:
                if own.name in spec.rule.numbers:
                    keys[own.name], follows = group_key(index, own.name), follows - {own.name}
                    values |= {} if own.name == "lr" else {own.name: own.base}
                    self._applied.add((index, own.name))
        spec, bases = spec.with_options(values), self._recipe.bases
        own_schedules = tuple(
            (name, key, spec.options[name] / bases[key] if bases[key] else 1.0)
            for name, key in sorted(keys.items())
        )
        factor, per_layer = (1.0, scale) if isinstance(scale, tuple) else (scale, ())
        lr_scale = effects.get("lr_scale", 1) * factor
        policies = tuple((name, effects[name]) for name in GROUP_POLICIES if name in effects)
        label = effects.get("name")
        group = Group(spec, frozenset(follows), lr_scale, per_layer, own_schedules, policies, label)
        return self._distinct.setdefault(group, group)

    def check_every_option_applies(self) -> None:
        for index in sorted(self._reached):
            entry = self._recipe.groups[index]
            for name in (*entry.options, *(own.name for own in entry.schedules)):
                if (index, name) not in self._applied:
                    with at(index, name):
                        raise ArgumentError(
                            f"No parameter that this entry selects has an optimizer with {name!r}."
                        )
