"""An eager optimizer that shows one set of hyperparameters, which its groups follow."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import is_
from typing import Any

from optfactory.backends.declaration import Snapshot
from optfactory.backends.eager import EagerRun, check_one_rate_each
from optfactory.core.hyperparameters import Settings, refuse_departures, restored
from optfactory.core.progress import initial_progress
from optfactory.engines.in_place.roster import FlatGroups, Roster
from optfactory.errors import OptFactoryError, unknown
from optfactory.recipe.former import former_reading
from optfactory.recipe.groups import Group, assign_groups, members
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.stacks import with_structure


class NoSuchOption(OptFactoryError, AttributeError):
    """An attribute that looks like a hyperparameter, and is none of this optimizer's."""


class GroupedRun(EagerRun):
    """`options` holds the main optimizer's values, which users read and write between steps."""

    transient = (*EagerRun.transient, "_settled", "_roster", "order")
    _described: Sequence[ParameterInfo] = ()

    def __init__(self, recipe: Recipe, engine: str) -> None:
        super().__init__(recipe, engine)
        self.progress = initial_progress(recipe)
        self.options: dict[str, Any] = dict(recipe.optimizer.options) | self.scheduled()
        self.all_infos: list[ParameterInfo] = []
        self.groups: dict[Group, list[int]] = {}

    def _start_engines(self) -> None:
        super()._start_engines()
        self._settled: tuple[dict[str, Any], list[Settings]] = {}, []
        self._roster: Roster | None = None

    def assign(self, infos: Sequence[ParameterInfo]) -> None:
        """Sort these parameters into the recipe's groups."""
        self._described = infos = with_structure(self.recipe, infos)
        groups = assign_groups(self.recipe, infos)
        reading = former_reading(self.recipe, infos, groups) if self.former else None
        infos, groups = reading or (infos, groups)
        check_one_rate_each(groups)
        self.groups, self.former = members(groups), reading is not None
        self.all_infos, self._settled = list(infos), ({}, [])
        vars(self).pop("layouts", None)
        vars(self).pop("order", None)
        self.places, self._roster = {}, None

    def regroup(self, former: bool, state: Any) -> None:
        if former != self.former and self._described:
            self.former = former
            self.assign(self._described)

    @cached_property
    def layouts(self) -> dict[str, ParameterInfo]:
        return {info.name: info for info in self.all_infos}

    @cached_property
    def order(self) -> list[int]:
        """The positions of the parameters that are not frozen, group by group."""
        return [position for own in self.groups.values() for position in own]

    def names_by_group(self) -> dict[Group, list[str]]:
        return {group: [self.all_infos[i].name for i in own] for group, own in self.groups.items()}

    def set_option(self, spelling: str, value: Any) -> None:
        """Check and set one of the main optimizer's values."""
        rule = self.recipe.optimizer.rule
        if spelling not in rule.spellings and spelling != "betas":
            raise NoSuchOption(str(unknown("hyperparameter", spelling, rule.options)))
        self.options.update(self.recipe.optimizer.normalise({spelling: value}))

    def settings(self) -> list[Settings]:
        """Each group's settings, in the order of `groups`."""
        options, (seen, settings) = self.options, self._settled
        if self.recipe.all_schedules:
            for name, expected in self.scheduled().items():
                if options[name] != expected:
                    self.check_owner(name, options[name], expected)
        if seen == options:
            return settings
        base_lr, self._settled = self.recipe.optimizer.options["lr"], ({}, settings)
        seen["lr"] = options["lr"]
        if seen == options and settings:
            for own, group in zip(settings, self.groups, strict=True):
                if not own.take_rate(group.rate(options, base_lr)):
                    break
            else:
                self._settled = seen, settings
                return settings
        earlier = settings or [
            Settings(self.recipe.with_policies(group.policies), group.optimizer)
            for group in self.groups
        ]
        settings = [
            own.revised([*group.options(options, base_lr).values()])
            for own, group in zip(earlier, self.groups, strict=True)
        ]
        self._settled = dict(options), settings
        return settings

    def flat_groups(self, params: list[Any], states: list[Any], grads: list[Any]) -> FlatGroups:
        """The lists go by `order`."""
        roster = self._roster
        if not (
            roster and all(map(is_, params, roster.params)) and all(map(is_, states, roster.states))
        ):
            names = roster.names if roster else self.names_by_group().values()
            roster = self._roster = Roster(names, params, states, self.layouts)
        return FlatGroups(roster, self.settings(), grads)

    def infos(self) -> list[ParameterInfo]:
        return [self.all_infos[i] for i in sorted(i for own in self.groups.values() for i in own)]

    def given_infos(self) -> Sequence[ParameterInfo]:
        return self.all_infos

    def write_scheduled(self, scheduled: Mapping[str, float]) -> None:
        self.options.update(scheduled)

    def current_lr(self, state: Any) -> float:
        return float(self.options["lr"])

    def staged_options(
        self, snapshot: Snapshot, scheduled: Mapping[str, float]
    ) -> Callable[[], None]:
        groups = self.names_by_group()
        fitted, departures = restored(
            self.recipe, groups, snapshot.options, self.options, scheduled
        )
        refuse_departures(departures)
        return lambda: self.options.update(fitted, **scheduled)
