"""A PyTorch optimizer's groups and state, as the eager pipeline needs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch

from optfactory.backends.declaration import Snapshot
from optfactory.backends.eager import EagerRun, check_one_rate_each
from optfactory.backends.pytorch import fragments, snapshots
from optfactory.backends.pytorch.group_dicts import all_optional, make_groups
from optfactory.backends.pytorch.groups import (
    OURS,
    GroupReader,
    scheduled_value,
    write,
)
from optfactory.backends.pytorch.names import follow_names, unused
from optfactory.backends.pytorch.rates import Rates, given_tensors
from optfactory.backends.pytorch.sharding import (
    ShardableTensors,
    ShardRunner,
    combined_powers,
    is_distributed,
)
from optfactory.backends.pytorch.targets import GivenGroup
from optfactory.engines.planning import check_dtype
from optfactory.engines.work import Settings, Work
from optfactory.errors import EngineError, StateError, TargetError
from optfactory.recipe import pipeline
from optfactory.recipe.former import former_reading
from optfactory.recipe.groups import Group, assign_groups
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.stacks import with_stacks
from optfactory.rules import Rule

_GRAD = attrgetter("grad")


class _Target(NamedTuple):
    """What the optimizer was built on: each dict's keys and size, and what the recipe made."""

    dicts: list[tuple[dict[Any, Any], int]]
    infos: list[ParameterInfo]
    assigned: list[Group | None]
    group_count: int


class TorchRun(EagerRun):
    """`param_groups`, `state` and `defaults` are the optimizer's own objects. Loading replaces
    them, so the optimizer hands them over again before each use.
    """

    library, runner = ShardableTensors(), ShardRunner
    transient = (*EagerRun.transient, "_readers", "_looked_up", "_other_reading")
    param_groups: list[dict[str, Any]]
    state: dict[Any, Any]
    defaults: dict[str, Any]
    _target: _Target | None = None

    def __init__(self, recipe: Recipe, engine: str) -> None:
        super().__init__(recipe, engine)
        self.progress = pipeline.initial_progress(recipe)
        self.frozen: list[torch.Tensor] = []
        self._checked: list[torch.Tensor] = []
        self.owners_checked = False
        self.described: dict[str, ParameterInfo] = {}
        self._names: dict[torch.Tensor, str] = {}
        self.rates = Rates()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"rates": Rates()} | state)

    def _start_engines(self) -> None:
        super()._start_engines()
        self._readers: list[GroupReader] = []
        self._looked_up: tuple[list[Any], list[list[dict[str, Any]]]] = [], []
        self._other_reading: Any = None

    def add_groups(self, given: Sequence[GivenGroup]) -> None:
        """Split the user's groups by the recipe's, and add them. On an error, none is added."""
        params = [param for group in given for param in group.params]
        infos = [info for group in given for info in group.infos]
        self._check_new(params, infos)
        first = not self.described
        recipe = self.recipe if first else all_optional(self.recipe)
        infos = with_stacks(recipe, infos if first else self._named_among_others(params, infos))
        dicts = [(group.keys, len(group.params)) for group in given]
        assigned = assign_groups(recipe, infos, self.described.values())
        made = self._made(dicts, params, infos, assigned)
        frozen = set(params).difference(*(group["params"] for group in made))
        if not first and frozen and not frozen.isdisjoint(self.frozen):
            raise TargetError(
                "The recipe freezes these parameters. To train them from now on, add them with "
                "'frozen': False."
            )
        states: dict[torch.Tensor, dict[str, Any]] = {}
        readers = [GroupReader(self.recipe, group) for group in made]
        for reader, group in zip(readers, made, strict=True):
            settings = reader.read(group)
            for name, param in zip(group["param_names"], group["params"], strict=True):
                if is_distributed():
                    fragments.check_parameter(self.recipe, settings.formula, name, param)
                if _needs_state(param, self.state.get(param, {})):
                    states[param] = dict(self.state.get(param, {}))
                    self.allocate(settings, name, param, states[param])
        self._show(readers, made, self.scheduled())
        if first:
            self._target = _Target(dicts, infos, assigned, len(made))
        self.param_groups += made
        self._readers += readers
        self.state.update(states)
        self.frozen += [param for param in params if param in frozen]
        self.described.update({info.name: info for info in infos})
        self._names.update(zip(params, (info.name for info in infos), strict=True))

    def _made(
        self,
        dicts: Sequence[tuple[dict[Any, Any], int]],
        params: Sequence[torch.Tensor],
        infos: Sequence[ParameterInfo],
        assigned: Sequence[Group | None],
    ) -> list[dict[str, Any]]:
        check_one_rate_each(assigned)
        groups = []
        for keys, rule, rows, made in make_groups(
            self.recipe, self.defaults, dicts, infos, assigned
        ):
            made[OURS]["progress"] = self.progress
            made["params"] = [params[row] for row in rows]
            made["param_names"] = [infos[row].name for row in rows]
            self._link(rule, made, keys)
            self.rates.scaled |= made[OURS]["scale"] != 1
            groups.append(made)
        return groups

    def _link(self, rule: Rule, group: dict[str, Any], keys: Mapping[Any, Any]) -> None:
        defaults = given_tensors(self.recipe.optimizer.rule, self.defaults)
        inherited = {k: x for k, x in defaults.items() if k in group[OURS]["from_defaults"]}
        self.rates.link(rule, group, inherited | given_tensors(rule, keys))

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
        other = self._other_reading
        if not other or other[0] is not self.param_groups:
            reading = target.infos, target.assigned
            if former and not (reading := former_reading(self.recipe, *reading)):  # type: ignore[assignment]
                return
            self.follow_names()
            by_name = {name: param for param, name in self._names.items()}
            if not all(info.name in by_name for info in target.infos):
                raise StateError("The state is of a run that has other groups.")
            params = [by_name[info.name] for info in target.infos]
            made = self._made(target.dicts, params, *reading)
            other = None, made, self.described | {info.name: info for info in reading[0]}
        count = target.group_count
        self._other_reading = self.param_groups, self.param_groups[:count], self.described
        _, self.param_groups[:count], self.described = other
        self._target, self.former = target._replace(group_count=len(other[1])), former
        self.show(self.scheduled())

    def is_named(self, name: str) -> bool:
        """Whether this is a name that the user gave, and not a position."""
        return name in self.described and self.described[name].named

    def follow_names(self) -> None:
        """Bring the names up to date, and drop the unused state of parameters that have left."""
        held = {param for group in self.param_groups for param in group["params"]}
        for key in self.state.keys() - held:
            if torch.is_tensor(key) and is_untouched(self.state[key]):
                del self.state[key]
        self._names = follow_names(self.param_groups, self._names, {*self.state, *self.frozen})

    def allocate(self, settings: Settings, name: str, param: Any, state: dict[str, Any]) -> None:
        # Saving may happen in inference mode, whose tensors no later step could change.
        with torch.inference_mode(False), torch.no_grad():
            super().allocate(settings, name, param, state)

    def _check_new(self, params: Sequence[torch.Tensor], infos: Sequence[ParameterInfo]) -> None:
        seen = {id(param) for group in self.param_groups for param in group["params"]}
        by_shape = any({"min_ndim", "max_ndim"} & e.selectors.keys() for e in self.recipe.groups)
        if is_distributed():
            fragments.check_model_is_whole(self.recipe, params)
            fragments.check_shapes_are_whole(params if by_shape else ())
        for param, info in zip(params, infos, strict=True):
            if id(param) in seen:
                raise TargetError(f"The parameter {info.name!r} is in more than one group.")
            seen.add(id(param))
            if param.requires_grad:
                check_dtype(info.name, self.library.dtype(param))
            if info.shape is None and (by_shape or self.recipe.optimizer.rule.fallback):
                raise TargetError(
                    f"The lazy parameter {info.name!r} has no shape yet, and this recipe goes by "
                    "shape. Run one forward pass before building the optimizer."
                )

    def readers(self) -> list[GroupReader]:
        """One reader per group."""
        readers, groups = self._readers, self.param_groups
        if len(readers) != len(groups) or not all(map(GroupReader.is_for, readers, groups)):
            known = {id(reader.ours): reader for reader in readers}
            readers = self._readers = [
                known.get(id(group.get(OURS))) or GroupReader(self.recipe, group)
                for group in groups
            ]
        return readers

    def works(self) -> list[Work]:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise EngineError(
                "A CUDA graph would replay this step's count and hyperparameters for ever. Call "
                "step outside the graph, or build the framework's own optimizer, as 'torch.Adam'."
            )
        works: list[Work] = []
        scheduled, states = self.scheduled(), self._states()
        for settings, group in zip(self.settings(), self.param_groups, strict=True):
            for name in (ours := group[OURS])["scheduled"]:
                self.check_owner(
                    name, settings.options[name], scheduled_value(ours, name, scheduled)
                )
            params, names = group["params"], group["param_names"]
            grads, own = [*map(_GRAD, params)], states[len(works)]
            works.append(Work(settings, names, params, grads, own, self.described))
        if is_distributed():
            self._check_sharding(works)
        return works

    def settings(self) -> list[Settings]:
        """Each group's settings as they stand, once `Rates` has done its work."""
        readers, groups, rates = self.readers(), self.param_groups, self.rates
        if rates.followers:
            rates.follow_tensors({id(reader.ours): reader.rule for reader in readers})
        settings = [*map(GroupReader.read, readers, groups)]
        if rates.scaled and "lr" not in self.recipe.schedules:
            if rates.restore_scales(groups, [own.options["lr"] for own in settings]):
                settings = [*map(GroupReader.read, readers, groups)]
        return settings

    def resume_at(self, progress: Mapping[str, Any], overflowed: bool) -> None:
        super().resume_at(progress, overflowed)
        self._other_reading = None
        self.rates.accept(self.param_groups, [float(group["lr"]) for group in self.param_groups])

    def _states(self) -> list[list[dict[str, Any]]]:
        """Each group's states. A tensor's hash is slow, so they are looked up only on a change."""
        seen, states = self._looked_up
        if not _same_objects(self._state_objects(), seen):
            groups = self.param_groups
            if any([*map(self._names.get, g["params"])] != g.get("param_names") for g in groups):
                self.follow_names()
            states = [[self.state[p] for p in group["params"]] for group in groups]
            self._looked_up = self._state_objects(), states
        return states

    def _state_objects(self) -> list[Any]:
        objects = [*self.state.values()]
        for group in self.param_groups:
            objects.append(group)
            objects += group["params"]
        return objects

    def _check_sharding(self, works: Sequence[Work]) -> None:
        """accelerate shards the model after the optimizer is built, and swaps the parameters."""
        params = [param for work in works for param in work.params]
        if _same_objects(params, self._checked):
            return
        fragments.check_model_is_whole(self.recipe, params)
        for work in works:
            for name, param in zip(work.names, work.params, strict=True):
                fragments.check_parameter(self.recipe, work.settings.formula, name, param)
        self._checked = params

    def settle_state(self) -> None:
        """Give state to each parameter that will need it.

        A distributed checkpoint loads only what a fresh optimizer's `state_dict` holds.
        """
        self.follow_names()
        for settings, group in zip(self.settings(), self.param_groups, strict=True):
            for name, param in zip(group["param_names"], group["params"], strict=True):
                self.library.check_state(name, held := self.state.get(param, {}))
                if _needs_state(param, held):
                    self.allocate(settings, name, param, self.state[param])

    def whole_powers(self, powers: Any, works: Sequence[Work], p: float) -> Any:
        return combined_powers(powers, works, p) if is_distributed() else powers

    def snapshot(self, state: Any) -> Snapshot:
        params = [param for group in self.param_groups for param in group["params"]]
        for library in filter(None, map(fragments.cut_by, params if is_distributed() else ())):
            raise StateError(f"{library} leaves each rank fragments. Use its own checkpoints.")
        return snapshots.completed(self, super().snapshot(state))

    def infos(self) -> list[ParameterInfo]:
        def info(name: str, param: torch.Tensor) -> ParameterInfo:
            known = self.described.get(name, ParameterInfo(name, None, named=False))
            lazy = torch.nn.parameter.is_lazy(param)
            return replace(known, shape=None if lazy else tuple(param.shape))

        self.follow_names()
        infos = [
            info(name, param)
            for group in self.param_groups
            for name, param in zip(group["param_names"], group["params"], strict=True)
        ]
        order = {name: position for position, name in enumerate(self.described)}
        return sorted(infos, key=lambda info: order.get(info.name, len(order)))

    def given_infos(self) -> Sequence[ParameterInfo]:
        return list(self.described.values())

    def show(self, scheduled: Mapping[str, float]) -> None:
        if scheduled:
            self._show(self.readers(), self.param_groups, scheduled)

    @staticmethod
    def _show(
        readers: Sequence[GroupReader], groups: Sequence[Any], scheduled: Mapping[str, float]
    ) -> None:
        for reader, group in zip(readers, groups, strict=True):
            for name in reader.ours["scheduled"]:
                write(reader.rule, group, name, scheduled_value(reader.ours, name, scheduled))

    def staged_options(
        self, snapshot: Snapshot, scheduled: Mapping[str, float]
    ) -> Callable[[], None]:
        return snapshots.staged_groups(self, snapshot, scheduled)

    def current_lr(self, state: Any) -> float:
        if "lr" in self.recipe.schedules:
            return self.scheduled()["lr"]
        self.settings()
        group = min(self.param_groups, key=lambda group: abs(group[OURS]["lr_factor"] - 1))
        return float(group["lr"]) / float(group[OURS]["lr_factor"] or 1)

    def restore(self, snapshot: Any, state: Any) -> None:
        with torch.no_grad():
            super().restore(snapshot, state)

    def flush(self, state: Any, params: Any) -> None:
        with torch.no_grad():
            super().flush(state, params)


def _same_objects(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def is_untouched(state: Mapping[Any, Any]) -> bool:
    """Whether a parameter's state has seen no gradient, and so is still as it was made."""
    return not (float(state.get("step", 0)) or float(state.get("micro_batches", 0)))


def _needs_state(param: torch.Tensor, state: Mapping[Any, Any]) -> bool:
    will_train = param.requires_grad or "micro_batches" in state
    return "step" not in state and will_train and not torch.nn.parameter.is_lazy(param)
