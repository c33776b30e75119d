"""Which parameters a PyTorch optimizer has, in which groups and under which names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import ref

import torch

from optfactory.backends.eager import EagerRun, check_one_rate_each
from optfactory.backends.pytorch import fragments, zero
from optfactory.backends.pytorch.frozen import Orphans
from optfactory.backends.pytorch.group_dicts import all_optional, make_groups, without_choices
from optfactory.backends.pytorch.group_names import number_namesakes
from optfactory.backends.pytorch.groups import (
    METADATA,
    ONLY_WHEN_ADDED,
    PLAIN,
    GroupReader,
    params_of,
    write,
)
from optfactory.backends.pytorch.names import follow_names, unused
from optfactory.backends.pytorch.sharding import is_distributed
from optfactory.backends.pytorch.shared_numbers import Follower, given_tensors, linked
from optfactory.backends.pytorch.targets import GivenGroup
from optfactory.core.progress import initial_progress
from optfactory.core.slots import MICRO_BATCHES, STEP
from optfactory.core.two_reals import real_dtype
from optfactory.engines.in_place.planning import check_dtype
from optfactory.errors import StateError, TargetError
from optfactory.recipe.former import former_reading
from optfactory.recipe.groups import Group, assign_groups
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.stacks import with_structure
from optfactory.rules import Rule


class _Reading(NamedTuple):
    """The first groups of an optimizer, under one reading of the model."""

    groups: list[dict[str, Any]]
    described: dict[str, ParameterInfo]


class _Target(NamedTuple):
    """What the optimizer was built on: each dict's keys and size, and what the recipe made."""

    dicts: list[tuple[dict[Any, Any], int]]
    infos: list[ParameterInfo]
    assigned: list[Group | None]
    group_count: int


class Membership(EagerRun):
    """`param_groups`, `state` and `defaults` are the optimizer's own objects. Loading replaces
    them, so the optimizer hands them over again before each use.

    `names` holds each group's names, as of the last `follow_names`.
    """

    transient = (*EagerRun.transient, "_readers", "_left_reading", "orphans", "wrapper")
    param_groups: list[dict[str, Any]]
    state: dict[Any, Any]
    defaults: dict[str, Any]
    floor = -1.0
    stepped_groups = 0
    """This and `floor` are as `scales.lost_scales` takes them."""
    rate_yielded = False
    """Whether the recipe's schedules have left `lr` to another owner, such as `SWALR`."""
    adopts_groups = False
    """Whether a dict that is put in `param_groups` becomes a group, as in torch.optim."""
    wrapper: Any = None
    """A weak reference to the `ZeroRedundancyOptimizer` whose local optimizer this is."""
    _target: _Target | None = None

    def __init__(self, recipe: Recipe, engine: str) -> None:
        super().__init__(recipe, engine)
        self.progress = initial_progress(recipe)
        self.frozen: list[torch.Tensor] = []
        self.described: dict[str, ParameterInfo] = {}
        self.names: list[list[str]] = []
        self._names: dict[torch.Tensor, str] = {}
        self.followers: list[Follower] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"names": [], "followers": []} | state)
        for group in self.param_groups if self.former else ():  # To 0.1.0 these were labels.
            for key in ONLY_WHEN_ADDED:
                group.pop(key, None)

    def _start_engines(self) -> None:
        super()._start_engines()
        self._readers: list[GroupReader] = []
        self._left_reading: _Reading | None = None
        self.orphans = Orphans()

    def add_groups(self, given: Sequence[GivenGroup]) -> None:
        """Split the user's groups by the recipe's, and add them. On an error, none is added."""
        start, wrapper = len(self.param_groups), zero.calling_wrapper()
        whole = zero.whole_groups(wrapper, start, given) if wrapper else None
        given = whole or given
        params = [param for group in given for param in group.params]
        infos = [info for group in given for info in group.infos]
        self._check_new(params, infos)
        self.catch_up()  # The groups may add to the progress.
        first = not (self.described or start)
        recipe = self.recipe if first and params else all_optional(self.recipe)
        infos = with_structure(recipe, infos if first else self._named_among_others(params, infos))
        names = dict(zip(params, (info.name for info in infos), strict=True))
        layouts = dict(zip(params, infos, strict=True))
        dicts = [(group.keys, len(group.params)) for group in given]
        assigned = assign_groups(recipe, infos, self.described.values())
        made = self._made(dicts, params, infos, assigned)
        frozen = set(params).difference(*(group["params"] for group in made))
        if frozen and not frozen.isdisjoint(self.frozen):
            raise TargetError(
                "The recipe freezes these parameters. To train them from now on, add them with "
                "'frozen': False."
            )
        number_namesakes(made, self.param_groups)
        if whole:
            zero.keep_share(wrapper, start, made)
        states: dict[torch.Tensor, dict[str, Any]] = {}
        readers = [self._reader(group) for group in made]
        for reader, group in zip(readers, made, strict=True):
            reader.write_scheduled(group, self.scheduled(), self.rate_yielded)
            settings = reader.read(group)
            if is_distributed():
                fragments.check_model_is_whole(self.recipe, params, [settings.bound])
            for param in group["params"]:
                if is_distributed():
                    fragments.check_parameter(self.recipe, settings.bound, names[param], param)
                if needs_state(param, self.state.get(param, {})):
                    states[param] = dict(self.state.get(param, {}))
                    self.allocate(settings, names[param], param, states[param], layouts[param])
        if first and wrapper:
            zero.join(wrapper, bool(frozen))
            self.wrapper = ref(wrapper)
        elif first:
            self._target = _Target(dicts, infos, assigned, len(made))
        listed = [[names[param] for param in group["params"]] for group in made]
        had_names = any("param_names" in group for group in self.param_groups[:1])
        self.param_groups += made
        self._readers += readers
        others = [x.spec for x in readers if any(slot.shared for slot in x.rule.state.values())]
        if others:
            self.progress.update(initial_progress(self.recipe, others) | self.progress)
        self.names += listed
        self.state.update(states)
        self.frozen += [param for param in params if param in frozen]
        self.described.update({info.name: info for info in infos})
        self._names.update(names)
        if had_names:
            for group, own in zip(made, listed, strict=True):
                group["param_names"] = own
        elif any(info.named for info in infos):
            self.follow_names()
        if whole and not first:  # The wrapper has the new groups' first values.
            self.write_scheduled(self.scheduled())

    def _made(
        self,
        dicts: Sequence[tuple[dict[Any, Any], int]],
        params: Sequence[torch.Tensor],
        infos: Sequence[ParameterInfo],
        assigned: Sequence[Group | None],
    ) -> list[dict[str, Any]]:
        check_one_rate_each(assigned)
        groups = []
        parts = make_groups(self.recipe, self.defaults, dicts, infos, assigned)
        for keys, rule, rows, made in parts:
            made[METADATA]["progress"] = self.progress
            made["params"] = [params[row] for row in rows]
            self._link(rule, made, keys)
            groups.append(made)
        return groups

    def _link(self, rule: Rule, group: dict[str, Any], keys: Mapping[Any, Any]) -> None:
        defaults = given_tensors(self.recipe.optimizer.rule, self.defaults)
        inherited = {k: x for k, x in defaults.items() if k in group[METADATA]["from_defaults"]}
        self.followers += linked(rule, group, inherited | given_tensors(rule, keys))

    def follow(self, hyperparameters: Mapping[str, Any]) -> None:
        rule = self.recipe.optimizer.rule
        if tensors := given_tensors(rule, hyperparameters):
            for name, tensor in tensors.items():
                write(rule, self.defaults, name, tensor)
            for reader, group in zip(self.readers(), self.param_groups, strict=True):
                self._link(reader.rule, group, {})

    def _named_among_others(
        self, params: Sequence[torch.Tensor], infos: Sequence[ParameterInfo]
    ) -> list[ParameterInfo]:
        """One that comes back keeps its name, and a new one may take a name that has left."""
        in_use: Any = self.described
        if any(info.name in in_use for info in infos if info.named):
            self.follow_names()
            in_use = set(self._names.values())
        named = []
        for position, (param, info) in enumerate(zip(params, infos, strict=True), len(in_use)):
            if (name := self._names.get(param)) is not None:
                info = self.described.get(name) or replace(info, name=name)
            elif not info.named or info.name in in_use:
                name = f"{info.name}#{position}" if info.named else str(position)
                info = replace(info, name=unused(name, self.described))
            named.append(info)
        return named

    def regroup(self, former: bool, state: Any) -> None:
        if former == self.former or (target := self._target) is None:
            return
        if reading := self._left_reading or self._reading(target, former):
            count = target.group_count
            self._left_reading = _Reading(self.param_groups[:count], self.described)
            self.param_groups[:count], self.described = reading
            self._target, self.former = target._replace(group_count=len(reading.groups)), former
            self.follow_names()
            self.write_scheduled(self.scheduled())

    def _reading(self, target: _Target, former: bool) -> _Reading | None:
        """None if release 0.1.0 is asked for, and made the same groups."""
        dicts, infos, assigned = target.dicts, target.infos, target.assigned
        if former:
            dicts = [(without_choices(keys), size) for keys, size in dicts]
            changed = former_reading(self.recipe, infos, assigned)
            pairs = zip(dicts, target.dicts, strict=True)
            if not changed and all(a[0] is b[0] and "lr_scale" not in a[0] for a, b in pairs):
                return None
            infos, assigned = changed or (infos, assigned)
        self.follow_names()
        by_name = {name: param for param, name in self._names.items()}
        if not all(info.name in by_name for info in infos):
            raise StateError("The state is of a run that has other groups.")
        groups = self._made(dicts, [by_name[info.name] for info in infos], infos, assigned)
        number_namesakes(groups, ())
        return _Reading(groups, self.described | {info.name: info for info in infos})

    def resume_at(self, progress: Mapping[str, Any], overflowed: bool) -> None:
        super().resume_at(progress, overflowed)
        self._left_reading = None

    def parameter_states(self) -> list[dict[str, Any]]:
        """The states, less what others keep in `state` under keys of their own."""
        return [state for key, state in self.state.items() if torch.is_tensor(key)]

    def is_named(self, name: str) -> bool:
        """Whether this is a name that the user gave, and not a position."""
        return name in self.described and self.described[name].named

    def follow_names(self) -> None:
        """Bring the names up to date, and drop the unused state of parameters that have left."""
        held = set(params_of(self.param_groups))
        for key in self.state.keys() - held:
            if torch.is_tensor(key) and is_untouched(self.state[key]):
                del self.state[key]
        kept = {*self.state, *self.frozen}
        self._names = follow_names(self.param_groups, self.names, self._names, kept)
        self.names = [[self._names[p] for p in group["params"]] for group in self.param_groups]
        # As in torch.optim, all groups show names or none does.
        shown = any(info.named for info in self.described.values())
        for group, names in zip(self.param_groups, self.names, strict=True):
            if shown:
                group["param_names"] = names
            else:
                group.pop("param_names", None)

    def allocate(self, *arguments: Any) -> None:
        # Saving may happen in inference mode, whose tensors no later step could change.
        with torch.inference_mode(False), torch.no_grad():
            super().allocate(*arguments)

    def _check_new(self, params: Sequence[torch.Tensor], infos: Sequence[ParameterInfo]) -> None:
        seen = set(map(id, params_of(self.param_groups)))
        by_shape = any(entry.selects_by_shape for entry in self.recipe.groups)
        if is_distributed():
            fragments.check_shapes_are_whole(params if by_shape else ())
        for param, info in zip(params, infos, strict=True):
            if id(param) in seen:
                raise TargetError(f"The parameter {info.name!r} is in more than one group.")
            seen.add(id(param))
            if param.requires_grad:
                check_dtype(info.name, real_dtype(self.library.dtype(param)))
            if info.shape is None and (by_shape or self.recipe.optimizer.rule.fallback):
                raise TargetError(
                    f"The lazy parameter {info.name!r} has no shape yet, and this recipe goes by "
                    "shape. Run one forward pass before building the optimizer."
                )

    def readers(self) -> list[GroupReader]:
        """One reader per group."""
        readers, groups = self._readers, self.param_groups
        if len(readers) == len(groups):
            for index, group in enumerate(groups):
                if group.get(METADATA) is not readers[index].metadata:
                    break
            else:
                return readers
        known: dict[int, Any] = {id(reader.metadata): reader for reader in readers}
        # A copied group has its original's metadata, and needs its own reader all the same.
        self._readers = [known.pop(id(x.get(METADATA)), None) or self._reader(x) for x in groups]
        return self._readers

    def _reader(self, group: dict[str, Any]) -> GroupReader:
        if METADATA not in group and self.adopts_groups:
            (made,) = self._made([({PLAIN: True}, 0)], [], [], [])
            group.update(self.defaults | made | group)
        metadata = group.get(METADATA, {})
        if metadata.get("progress", self.progress) is not self.progress:
            # Some wrappers load a state by copying the saved groups' keys into these.
            self.progress.update(metadata["progress"])
            metadata["progress"] = self.progress
            metadata["scheduled"] = [
                name for name in metadata["scheduled"] if name in self.recipe.schedules
            ]
        return GroupReader(self.recipe, group)

    def write_scheduled(self, scheduled: Mapping[str, float]) -> None:
        if scheduled:
            groups = self.param_groups
            for index, reader in enumerate(self.readers()):
                reader.write_scheduled(groups[index], scheduled, self.rate_yielded)
            if wrapper := self.wrapper and self.wrapper():  # It copies its values over these.
                for reader, group in zip(self._readers, wrapper.param_groups, strict=False):
                    reader.write_scheduled(group, scheduled, self.rate_yielded)

    def infos(self) -> list[ParameterInfo]:
        def info(name: str, param: torch.Tensor) -> ParameterInfo:
            known = self.described.get(name, ParameterInfo(name, None, named=False))
            lazy = torch.nn.parameter.is_lazy(param)
            return replace(known, shape=None if lazy else tuple(param.shape))

        self.follow_names()
        infos = [
            info(name, param)
            for group, names in zip(self.param_groups, self.names, strict=True)
            for name, param in zip(names, group["params"], strict=True)
        ]
        order = {name: position for position, name in enumerate(self.described)}
        return sorted(infos, key=lambda info: order.get(info.name, len(order)))

    def given_infos(self) -> Sequence[ParameterInfo]:
        return list(self.described.values())


def is_untouched(state: Mapping[Any, Any]) -> bool:
    """Whether a parameter's state has seen no gradient, and so is still as it was made."""
    return not (float(state.get(STEP, 0)) or float(state.get(MICRO_BATCHES, 0)))


def needs_state(param: torch.Tensor, state: Mapping[Any, Any]) -> bool:
    """Whether a parameter lacks the state that its next update will need."""
    will_train = param.requires_grad or MICRO_BATCHES in state
    return STEP not in state and will_train and not torch.nn.parameter.is_lazy(param)
