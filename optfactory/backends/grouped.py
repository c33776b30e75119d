"""An eager optimizer that shows one set of hyperparameters, which its groups follow."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import mode
from typing import Any

from optfactory.backends.eager import EagerRun, check_one_rate_each
from optfactory.engines.work import Settings, checked_value
from optfactory.errors import OptFactoryError, OptFactoryWarning, unknown
from optfactory.recipe import pipeline
from optfactory.recipe.groups import Group, assign_groups, members
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.stacks import with_stacks


class NoSuchOption(OptFactoryError, AttributeError):
    """An attribute that looks like a hyperparameter, and is none of this optimizer's."""


class GroupedRun(EagerRun):
    """`options` holds the main optimizer's values, which users read and write between steps."""

    transient = (*EagerRun.transient, "_settled")

    def __init__(self, recipe: Recipe, engine: str) -> None:
        super().__init__(recipe, engine)
        self.progress = pipeline.initial_progress(recipe)
        self.options: dict[str, Any] = dict(recipe.optimizer.options) | self.scheduled()
        self.all_infos: list[ParameterInfo] = []
        self.groups: dict[Group, list[int]] = {}

    def _start_engines(self) -> None:
        super()._start_engines()
        self._settled: tuple[dict[str, Any], list[Settings]] = {}, []

    def assign(self, infos: Sequence[ParameterInfo]) -> None:
        """Sort these parameters into the recipe's groups."""
        infos = with_stacks(self.recipe, infos)
        check_one_rate_each(groups := assign_groups(self.recipe, infos))
        self.groups = members(groups)
        self.all_infos, self._settled = list(infos), ({}, [])
        vars(self).pop("layouts", None)

    @cached_property
    def layouts(self) -> dict[str, ParameterInfo]:
        return {info.name: info for info in self.all_infos}

    def option_name(self, spelling: str) -> str | None:
        """The canonical name of an option, if this is any spelling of one."""
        return self.recipe.optimizer.rule.spellings.get(spelling)

    def get_option(self, spelling: str) -> Any:
        """One of the main optimizer's values, for an optimizer's `__getattr__`."""
        rule = self.recipe.optimizer.rule
        if spelling == "betas" and rule.betas:
            return tuple(self.options[name] for name in rule.betas)
        if spelling not in rule.spellings:
            raise AttributeError(f"This optimizer has no attribute {spelling!r}.")
        return self.options[rule.spellings[spelling]]

    def set_option(self, spelling: str, value: Any) -> None:
        """Check and set one of the main optimizer's values."""
        rule = self.recipe.optimizer.rule
        if spelling not in rule.spellings and spelling != "betas":
            raise NoSuchOption(str(unknown("hyperparameter", spelling, rule.options)))
        self.options.update(self.recipe.optimizer.normalise({spelling: value}))

    def settings(self) -> list[Settings]:
        """Each group's settings, in the order of `groups`."""
        for name, expected in self.scheduled().items():
            self.check_owner(name, self.options[name], expected)
        if self._settled[0] != self.options:
            for name in self.recipe.schedules:
                if name != "lr":  # A schedule does not know the range of what it drives.
                    checked_value(self.recipe.optimizer.rule, name, self.options[name])
            base_lr = self.recipe.optimizer.options["lr"]
            settings = [
                Settings(group.optimizer.rule, group.options(self.options, base_lr), self.recipe)
                for group in self.groups
            ]
            self._settled = dict(self.options), settings
        return self._settled[1]

    def infos(self) -> list[ParameterInfo]:
        return [self.all_infos[i] for i in sorted(i for own in self.groups.values() for i in own)]

    def given_infos(self) -> Sequence[ParameterInfo]:
        return self.all_infos

    def show(self, scheduled: Mapping[str, float]) -> None:
        self.options.update(scheduled)

    def current_lr(self, state: Any) -> float:
        return float(self.options["lr"])

    def set_options(self, options: Mapping[str, Mapping[str, float]]) -> None:
        main, base = {}, self.recipe.optimizer.options
        # Groups with a scaled rate go first, so that an unscaled one has the last word.
        pairs = zip(self.groups, self.settings(), strict=True)
        for group, settings in sorted(pairs, key=lambda pair: pair[0].lr_scale == 1):
            saved = [options.get(self.all_infos[i].name, {}) for i in self.groups[group]]
            for name in group.follows - self.recipe.schedules.keys():
                scale = group.lr_scale if name == "lr" else 1
                if scale and (values := [own[name] for own in saved if name in own]):
                    # Dividing rounds, so a value that already fits is left alone.
                    fits = (value := mode(values)) == settings.options[name]
                    main[name] = self.options[name] if fits else value / scale
        self.options.update(main)
        departures: dict[int, dict[str, float]] = {}
        for own, settings in zip(self.groups.values(), self.settings(), strict=True):
            for position in own:
                for name, value in options.get(self.all_infos[position].name, {}).items():
                    # A traced backend has evaluated its schedules in float32.
                    now = settings.options.get(name, value)
                    slack = 1e-6 * abs(base[name]) if name in self.recipe.schedules else 0.0
                    if not math.isclose(value, now, rel_tol=1e-5, abs_tol=slack):
                        departures.setdefault(position, {})[name] = value
        self.set_departures(departures)

    def set_departures(self, departures: Mapping[int, Mapping[str, float]]) -> None:
        """Take over, by position, the saved values that differ from a parameter's group's."""
        for position, values in list(departures.items())[:1]:
            warnings.warn(
                f"{self.all_infos[position].name!r} was saved with {dict(values)}, and goes on "
                "with its group's values: on this backend the recipe fixes how groups differ.",
                OptFactoryWarning,
                stacklevel=2,
            )
