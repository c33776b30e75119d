"""A PyTorch optimizer's groups and state, as the eager pipeline needs them."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter, is_
from statistics import mode
from typing import Any

import torch

from optfactory.backends.declaration import Snapshot
from optfactory.backends.eager import EagerRun, check_one_rate_each
from optfactory.backends.pytorch import fragments
from optfactory.backends.pytorch.groups import OURS, GroupReader, make_group, share_lr, write
from optfactory.backends.pytorch.sharding import (
    ShardableTensors,
    ShardRunner,
    combined_powers,
    is_distributed,
)
from optfactory.backends.pytorch.targets import GivenGroup
from optfactory.engines.planning import check_dtype
from optfactory.engines.work import Settings, Work
from optfactory.errors import EngineError, OptFactoryWarning, StateError, TargetError, at
from optfactory.options import Frozen
from optfactory.recipe import pipeline
from optfactory.recipe.groups import Group, assign_groups, members
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.stacks import with_stacks

_GRAD = attrgetter("grad")


class TorchRun(EagerRun):
    """`param_groups` and `state` are the optimizer's own objects. Loading replaces them, so the
    optimizer hands them over again before each use.
    """

    library, runner = ShardableTensors(), ShardRunner
    transient = (*EagerRun.transient, "_readers", "_looked_up")
    param_groups: list[dict[str, Any]]
    state: dict[torch.Tensor, dict[str, Any]]
    _has_scales = False
    _given_lr: Any = None

    def __init__(self, recipe: Recipe, engine: str) -> None:
        super().__init__(recipe, engine)
        self.progress = pipeline.initial_progress(recipe)
        self.frozen: list[torch.Tensor] = []
        self._checked: list[torch.Tensor] = []
        self.owners_checked = False
        self.described: dict[str, ParameterInfo] = {}
        self._names: dict[torch.Tensor, str] = {}

    def _start_engines(self) -> None:
        super()._start_engines()
        self._readers: list[GroupReader] = []
        self._looked_up: tuple[list[Any], list[list[dict[str, Any]]]] = [], []

    def add_groups(self, given: Sequence[GivenGroup]) -> None:
        """Split the user's groups by the recipe's, and add them. On an error, none is added."""
        params = [param for group in given for param in group.params]
        infos = [info for group in given for info in group.infos]
        self._check_new(params, infos)
        infos = with_stacks(recipe := self._recipe_for_new_groups(), infos)
        check_one_rate_each(assigned := assign_groups(recipe, infos))
        pending = iter(assigned)
        main = Group(self.recipe.optimizer, frozenset(self.recipe.optimizer.options))
        groups: list[dict[str, Any]] = []
        frozen, followers = [], []
        states: dict[torch.Tensor, dict[str, Any]] = {}
        for index, own in enumerate(given):
            chosen = [next(pending) for _ in own.params]
            frozen += [param for param, group in zip(own.params, chosen, strict=True) if not group]
            parts = members(chosen) if own.params else {main: []}
            for group, positions in parts.items():
                with at("param_groups", index):
                    made = make_group(self.recipe, group, own.keys)
                made[OURS]["progress"] = self.progress
                # A scheduler writes into a tensor rate, so groups that the recipe made share none.
                if len(parts) == 1 and group.lr_scale == 1:
                    share_lr(made, own.keys.get("lr"))
                    if "lr" in group.follows - own.keys.keys() and made[OURS]["lr_factor"] == 1:
                        followers.append(len(self.param_groups) + len(groups))
                made["params"] = [own.params[position] for position in positions]
                made["param_names"] = [own.infos[position].name for position in positions]
                groups.append(made)
                settings = GroupReader(self.recipe, made).read(made)
                for position in positions:
                    param, info = own.params[position], own.infos[position]
                    if is_distributed():
                        fragments.check_parameter(self.recipe, settings.formula, info.name, param)
                    if param.requires_grad and info.shape is not None:
                        self.allocate(settings, info.name, param, states.setdefault(param, {}))
        self.param_groups += groups
        self.state.update(states)
        self.frozen += frozen
        self.described.update({info.name: info for info in infos})
        self.follow_names()
        self.show(self.scheduled())
        self._lr_followers = followers
        self.share_lr(self._given_lr)
        self._has_scales |= any(group and group.lr_scale != 1 for group in assigned)

    def share_lr(self, given: Any) -> None:
        self._given_lr = given
        for index in self._lr_followers:
            share_lr(self.param_groups[index], given)

    def follow_names(self) -> None:
        """Keep `param_names` in step with `params`, which users and trainers rearrange.

        A parameter keeps its name wherever it goes. One that replaces another takes its name.
        """
        held = [param for group in self.param_groups for param in group["params"]]
        names = {param: self._names[param] for param in held if param in self._names}
        taken = set(names.values())
        for index, group in enumerate(self.param_groups):
            params, old = group["params"], group.get("param_names", ())
            for position, param in enumerate(params):
                if param not in names:
                    name = old[position] if len(old) == len(params) else f"{index}.{position}"
                    while name in taken:
                        name += "'"
                    names[param] = name
                    taken.add(name)
            group["param_names"] = [names[param] for param in params]
        self._names = names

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

    def _recipe_for_new_groups(self) -> Recipe:
        """An entry need not match anything in a group that is added later."""
        if not self.param_groups:
            return self.recipe
        entries = [
            replace(e, effects=Frozen({**e.effects, "optional": True})) for e in self.recipe.groups
        ]
        return replace(self.recipe, groups=tuple(entries))

    def readers(self) -> list[GroupReader]:
        """One reader per group."""
        readers, groups = self._readers, self.param_groups
        if len(readers) != len(groups) or not all(map(GroupReader.is_for, readers, groups)):
            readers = self._readers = [GroupReader(self.recipe, group) for group in groups]
        return readers

    def works(self) -> list[Work]:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise EngineError(
                "A CUDA graph would replay this step's count and hyperparameters for ever. Call "
                "step outside the graph, or build the framework's own optimizer, as 'torch.Adam'."
            )
        works: list[Work] = []
        scheduled, states = self.scheduled(), self._states()
        for reader, group in zip(self.readers(), self.param_groups, strict=True):
            settings = reader.read(group)
            for name in reader.ours["scheduled"]:
                self.check_owner(name, settings.options[name], _for_group(reader, name, scheduled))
            params, names = group["params"], group["param_names"]
            grads, own = [*map(_GRAD, params)], states[len(works)]
            works.append(Work(settings, names, params, grads, own, self.described))
        if is_distributed():
            self._check_sharding(works)
        if self._has_scales:
            self._notice_lost_scales(works)
        return works

    def _notice_lost_scales(self, works: Sequence[Work]) -> None:
        """Rates that drift together, as they do towards a scheduler's floor, are left alone."""
        factors = (group[OURS]["lr_factor"] for group in self.param_groups)
        pairs = sorted(zip(factors, (work.settings.options["lr"] for work in works), strict=True))
        (least, low), (most, rate) = pairs[0], pairs[-1]
        self._has_scales = math.isclose(low * most, rate * least, rel_tol=1e-6)
        if low == rate and not self._has_scales:
            warnings.warn(
                f"A scheduler, or your own code, gave every group the rate {rate:g}, which undoes "
                "the recipe's lr_scale or layer_decay. Give it one rate for each group, as in "
                "max_lr=[g['lr'] for g in opt.param_groups], or put the schedule in the recipe.",
                OptFactoryWarning,
                stacklevel=5,
            )

    def _states(self) -> list[list[dict[str, Any]]]:
        """Each group's states. A tensor's hash is slow, so they are looked up only on a change."""
        seen, states = self._looked_up
        if not _same_objects(self._state_objects(), seen):
            self.follow_names()
            states = [[self.state[p] for p in group["params"]] for group in self.param_groups]
            self._looked_up = self._state_objects(), states
        return states

    def _state_objects(self) -> list[Any]:
        objects = [*self.state, *self.state.values()]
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
        self._drop_stray_state()

    def _drop_stray_state(self) -> None:
        held = {param for group in self.param_groups for param in group["params"]}
        for param in self.state.keys() - held:
            del self.state[param]

    def settle_state(self) -> None:
        """Give state to each parameter that will need it, and to nothing else.

        A distributed checkpoint loads only what a fresh optimizer's `state_dict` holds.
        """
        self._drop_stray_state()
        self.follow_names()
        for reader, group in zip(self.readers(), self.param_groups, strict=True):
            for name, param in zip(group["param_names"], group["params"], strict=True):
                ready = param.requires_grad and not torch.nn.parameter.is_lazy(param)
                if ready and not self.state[param]:
                    self.allocate(reader.read(group), name, param, self.state[param])

    def whole_powers(self, powers: Any, works: Sequence[Work], p: float) -> Any:
        return combined_powers(powers, works, p) if is_distributed() else powers

    def snapshot(self, state: Any) -> Snapshot:
        params = [param for group in self.param_groups for param in group["params"]]
        for library in filter(None, map(fragments.cut_by, params if is_distributed() else ())):
            raise StateError(f"{library} leaves each rank fragments. Use its own checkpoints.")
        return replace(super().snapshot(state), ordered=True)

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
        for reader, group in (
            zip(self.readers(), self.param_groups, strict=True) if scheduled else ()
        ):
            for name in reader.ours["scheduled"]:
                write(reader.rule, group, name, _for_group(reader, name, scheduled))

    def set_options(self, options: Mapping[str, Mapping[str, float]]) -> None:
        for reader, group in zip(self.readers(), self.param_groups, strict=True):
            saved = [options.get(name, {}) for name in group["param_names"]]
            for name in set(reader.rule.numbers) - set(reader.ours["scheduled"]):
                if values := [own[name] for own in saved if name in own]:
                    write(reader.rule, group, name, value := mode(values))
                    if len(set(values)) > 1:
                        warnings.warn(
                            f"The parameters of one group were saved with {name} from "
                            f"{min(values)} to {max(values)}, and all continue with {value}. "
                            "Build the optimizer on the same groups.",
                            OptFactoryWarning,
                            stacklevel=5,
                        )

    def current_lr(self, state: Any) -> float:
        if "lr" in self.recipe.schedules:
            return self.scheduled()["lr"]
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


def _for_group(reader: GroupReader, name: str, scheduled: Mapping[str, float]) -> float:
    return scheduled[name] * float(reader.ours["lr_factor"]) if name == "lr" else scheduled[name]
