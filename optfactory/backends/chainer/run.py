"""A link's parameters and update rules, as the eager pipeline needs them.

Uses private interfaces: a parameter's `_data` and `_loss_scale`, and a rule's `_state` and hooks.
Chainer's last release is pinned.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from optfactory.backends.chainer.targets import find_parameters
from optfactory.backends.chainer.update_rule import Hyperparameter, UpdateRule
from optfactory.backends.declaration import Snapshot
from optfactory.backends.eager_slots import GroupedSlots
from optfactory.backends.grouped import GroupedRun
from optfactory.backends.numpy.arrays import ARRAYS
from optfactory.core.contract import outline
from optfactory.core.hyperparameters import Settings, refuse_departures, restored
from optfactory.core.progress import initial_progress
from optfactory.core.step import step
from optfactory.engines.in_place.part import GroupTensors
from optfactory.engines.in_place.planning import check_dtype
from optfactory.engines.in_place.roster import FlatGroups
from optfactory.errors import ArgumentError, TargetError
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo


class ChainerRun(GroupedRun):
    """`params`, `rules` and `all_infos` list the link's parameters in one order."""

    framework = "chainer"
    library = ARRAYS
    transient = (*GroupedRun.transient, "_last_settings", "_ordered")
    _last_settings: Sequence[Settings] = ()
    _lazy: Sequence[Any] = ()
    _shown: Sequence[dict[str, Any]] = ()
    _shown_rate = None
    calls = 0
    """The optimizer's `t`, which counts micro-batches."""

    def __init__(self, recipe: Recipe, engine: str) -> None:
        super().__init__(recipe, engine)
        self.params = []
        self.rules: list[UpdateRule] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state.get("params"):
            self._copied = vars(self).pop("params")

    @cached_property
    def params(self) -> list[Any]:
        """A copy's parameters, once its link is whole.

        `deepcopy` makes a parameter twice if it reaches this run through that parameter's rule.
        """
        by_rule = {id(param.update_rule): param for param in self.link.params()}
        twins = {id(p): by_rule.get(id(p.update_rule), p) for p in self._copied if p.update_rule}
        self._lazy = [twins.get(id(param), param) for param in self._lazy]
        return [twins.get(id(param), param) for param in vars(self).pop("_copied")]

    def slots(self, state: Any) -> GroupedSlots:
        self.notice_new_arrays()
        return _Slots(self)

    @cached_property
    def foreign_spellings(self) -> frozenset[str]:
        """Hyperparameters that Chainer's users may expect, and this formula lacks."""
        spec = self.recipe.optimizer
        declared = spec.declared or spec.rule
        native = declared.under("chainer") if "chainer" in declared.conventions else declared
        return frozenset({*declared.spellings, *native.spellings} - spec.rule.spellings.keys())

    def set_up(self, link: Any) -> None:
        """Start afresh on this link."""
        params, infos = find_parameters(link)
        if not params:
            raise TargetError("The link has no parameters. Are they made inside init_scope()?")
        for param, info in zip(params, infos, strict=True):
            if info.shape is not None:
                check_dtype(info.name, param.dtype.name)
        self.resume_training(keep_changes=True)
        self.former = False
        self.assign(infos)
        self.link, self.params = link, params
        self.progress.update(initial_progress(self.recipe))
        self.write_scheduled(self.scheduled())
        spec = self.recipe.optimizer
        self.rules = [
            UpdateRule(self, info.name, Hyperparameter(spec, self.options)) for info in infos
        ]
        self._adopt()
        for position, (param, rule) in enumerate(zip(params, self.rules, strict=True)):
            # Another optimizer may be training what this one freezes.
            if position not in self.frozen or param.update_rule is None:
                param.update_rule = rule

    def check_set_up(self) -> None:
        if not self.rules:
            raise TargetError("This optimizer has no link yet. Call optimizer.setup(link) first.")

    @property
    def frozen(self) -> set[int]:
        """The positions of the parameters that the recipe freezes."""
        return set(range(len(self.params))).difference(*self.groups.values())

    def _adopt(self, allocate: bool = True) -> None:
        """Tie each rule to its group, and give state to each parameter that has an array."""
        self._lazy = [
            p for p, i in zip(self.params, self.all_infos, strict=True) if i.shape is None
        ]
        self._last_settings = ()
        vars(self).pop("_ordered", None)
        self._shown = [dict(group.optimizer.options) for group in self.groups]
        for (group, own), shown, settings in zip(
            self.groups.items(), self._shown, self.settings(), strict=True
        ):
            for position in own:
                rule, array = self.rules[position], self.params[position].array
                rule.hyperparam.__dict__.update(_spec=group.optimizer, _inherited=shown)
                if allocate and array is not None and rule.enabled:
                    self.allocate(settings, rule.name, array, rule.state, self.all_infos[position])

    def settings(self) -> list[Settings]:
        settings = super().settings()
        if settings is not self._last_settings:
            self._last_settings = settings
            for shown, own in zip(self._shown, settings, strict=True):
                shown.update(own.options)
        elif self._shown_rate is not self.options["lr"]:
            for shown, own in zip(self._shown, settings, strict=False):
                shown["lr"] = own.rate
        self._shown_rate = self.options["lr"]
        return settings

    def set_option(self, spelling: str, value: Any) -> None:
        super().set_option(spelling, value)
        if self.recipe.optimizer.rule.spellings.get(spelling) not in self.recipe.schedules:
            self.refresh()

    def refresh(self) -> None:
        """Bring what the update rules show up to date."""
        if all(self.options[name] == value for name, value in self.scheduled().items()):
            self.settings()

    def notice_new_arrays(self) -> None:
        """Group the parameters again if a lazy one now has a shape."""
        self.check_set_up()
        if self.params and self._lazy and any(param.array is not None for param in self._lazy):
            params, infos = find_parameters(self.link)
            described = dict(zip(map(id, params), infos, strict=True))
            known = self._described or self.all_infos
            self.assign([described.get(id(p), i) for p, i in zip(self.params, known, strict=True)])
            self._adopt()

    def infos(self) -> list[ParameterInfo]:
        self.notice_new_arrays()
        return super().infos()

    def usual_groups(self) -> FlatGroups | None:
        """The groups with their gradients, if all parameters are treated alike.

        Each then has its own enabled rule, with no hook or override, and all have one loss scale.
        One loop reads it all, since each visit to a parameter costs as much as a small update.
        """
        if self._lazy:
            self.notice_new_arrays()
        arrays, states, grads, scale = [], [], [], self.params[0]._loss_scale
        for param, rule in self._ordered:
            hooks = rule._hookable
            if param.update_rule is not rule or not rule.enabled or param._loss_scale != scale:
                return None
            if hooks._pre_update_hooks or hooks._post_update_hooks or rule.hyperparam.overrides:
                return None
            arrays.append(param._data[0])
            states.append(rule._state)
            grads.append(param._grad if (held := param._grad_var) is None else held._data[0])
        if (trained := len(self.order)) < len(arrays):
            del arrays[trained:], states[trained:], grads[trained:]
        return self.flat_groups(arrays, states, grads)

    @cached_property
    def _ordered(self) -> list[tuple[Any, UpdateRule]]:
        """Each parameter with its rule: by `order`, and then the frozen ones."""
        return [(self.params[i], self.rules[i]) for i in (*self.order, *self.frozen)]

    def group_tensors(self, grads: list[Any] | None = None) -> Sequence[GroupTensors]:
        """`grads` goes by the order of `params`."""
        self.notice_new_arrays()
        params, rules, order = self.params, self.rules, self.order
        groups = self.flat_groups(
            [params[i]._data[0] for i in order],
            [rules[i]._state for i in order],
            [grads[i] for i in order] if grads else [None] * len(order),
        )
        if not any([rule.hyperparam.overrides for rule in self.rules]):
            return groups
        pairs = zip(groups, self.groups.values(), strict=True)
        return [split for group, own in pairs for split in self._split(group, own)]

    def _split(self, group: GroupTensors, own: Sequence[int]) -> Iterator[GroupTensors]:
        """One group for each distinct set of per-parameter overrides."""
        keys = [tuple(self.rules[position].hyperparam.overrides.items()) for position in own]
        for key in dict.fromkeys(keys):
            options = group.settings.options | dict(key)
            settings = group.settings.with_options(options)
            rows = [row for row, other in enumerate(keys) if other == key]
            names, arrays, grads, states = _picked(group[1:5], rows)
            yield GroupTensors(settings, names, arrays, grads, states, group.layouts)

    def snapshot(self, state: Any) -> Snapshot:
        overridden = [([rule.name], [*rule.hyperparam.overrides]) for rule in self.rules]
        return replace(super().snapshot(state), groups=overridden, shared_extras=self.calls)

    def restore(self, snapshot: Snapshot, state: Any) -> None:
        super().restore(snapshot, state)
        counted = self.progress["updates"] * self.recipe.accumulate + self.progress["micro_batches"]
        self.calls = int(snapshot.shared_extras or counted)
        self.refresh()

    def regroup(self, former: bool, state: Any) -> None:
        self.notice_new_arrays()
        super().regroup(former, state)
        self._adopt(allocate=False)

    def staged_options(
        self, snapshot: Snapshot, scheduled: Mapping[str, float]
    ) -> Callable[[], None]:
        # A value that a parameter overrode says nothing about its group's. Where the file does not
        # list those, they are taken to be the ones that it overrides here.
        listed = {name: own for names, own in snapshot.groups for name in names}
        options = {name: dict(own) for name, own in snapshot.options.items()}
        overrides = []
        for rule in self.rules:
            saved, own = options.get(rule.name, {}), rule.hyperparam.overrides
            names = listed.get(rule.name, own)
            kept = {name: value for name, value in own.items() if name not in saved}
            overrides.append(kept | {name: saved.pop(name) for name in names if name in saved})
        groups = self.names_by_group()
        fitted, departures = restored(self.recipe, groups, options, self.options, scheduled)
        # Another framework's own rate moves with the schedule, and an override would not.
        if "lr" in self.recipe.schedules and snapshot.framework != self.framework:
            refuse_departures({name: x for name, x in departures.items() if "lr" in x})

        def commit() -> None:
            self.options.update(fitted, **scheduled)
            for rule, own in zip(self.rules, overrides, strict=True):
                rule.hyperparam.overrides.clear()
                rule.hyperparam.overrides.update(own | departures.get(rule.name, {}))

        return commit

    def is_lazy(self, rule: UpdateRule) -> bool:
        """Whether this rule's parameter has no array yet."""
        return any(param.update_rule is rule for param in self._lazy)

    def check_snapshot(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        """Raise if some parameter's saved state does not fit it."""
        for group in self.group_tensors():
            for name, array in zip(group.names, group.params, strict=True):
                if array is not None and states.get(name):
                    self.allocate(
                        group.settings, name, array, dict(states[name]), group.layouts[name]
                    )

    def update_alone(self, rule: UpdateRule, param: Any) -> None:
        """Update one parameter, outside the optimizer's update."""
        recipe = self.recipe
        couples = any(x.bound.shared or outline(x.bound).totals for x in self.settings())
        if couples or recipe.clip or recipe.accumulate > 1 or recipe.nonfinite != "allow":
            raise ArgumentError("This recipe needs all gradients at once. Call optimizer.update().")
        self.check_training("step")
        rule._hookable.call_hooks("pre", (rule, param))
        grads = [param.grad if own is rule else None for own in self.rules]
        executor = self.host_executor()
        executor.groups = self.group_tensors(grads)
        step(recipe, executor, dict(self.progress), 1 / float(param._loss_scale or 1.0))
        rule._hookable.call_hooks("post", (rule, param))


class _Slots(GroupedSlots):
    _run: ChainerRun

    def at(self, position: int) -> tuple[Any, Any, dict[str, Any]]:
        param = self._run.params[position]
        return param, param.array, self._run.rules[position].state


def _picked(columns: Sequence[Sequence[Any]], positions: Sequence[int]) -> list[Any]:
    return [[column[position] for position in positions] for column in columns]
