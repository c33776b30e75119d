"""A PyTorch optimizer's groups and state, as the eager pipeline needs them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter, is_, mul
from typing import Any

import torch

from optfactory.backends.declaration import Snapshot
from optfactory.backends.evaluation import Kept, Mode, Weights
from optfactory.backends.pytorch import fragments, snapshots
from optfactory.backends.pytorch.device import accelerator_of, needs_resident, use_device
from optfactory.backends.pytorch.graphs import States, check_capture, keep_in_place
from optfactory.backends.pytorch.groups import (
    METADATA,
    GroupReader,
    drivers,
    params_of,
)
from optfactory.backends.pytorch.handover import RateHandover
from optfactory.backends.pytorch.membership import Membership, needs_state
from optfactory.backends.pytorch.scales import lost_scales, next_floor, pending_keys
from optfactory.backends.pytorch.sharding import (
    ShardableTensors,
    ShardDispatcher,
    is_distributed,
)
from optfactory.backends.pytorch.weights import (
    TorchSlots,
    await_model,
    reset_shared_if_cleared,
    stop_awaiting_model,
    writing_weights,
)
from optfactory.core.hyperparameters import Settings
from optfactory.engines.in_place.device.executor import DeviceExecutor
from optfactory.engines.in_place.device.vectors import is_capturing
from optfactory.engines.in_place.part import GroupTensors
from optfactory.engines.in_place.roster import FlatGroups, Roster
from optfactory.errors import StateError
from optfactory.recipe.model import Recipe

_GRAD, _RATE, _IS_SCALED, _IS_KEYED = map(attrgetter, ("grad", "rate", "is_scaled", "is_keyed"))


class TorchRun(RateHandover):
    framework = "pytorch"
    library, dispatcher = ShardableTensors(), ShardDispatcher
    transient = (
        *Membership.transient,
        "_looked_up",
        "_plain_rates",
        "_device",
        "_probe",
        "_captured",
        "in_backward",
    )
    has_torch_scheduler = under_loss_scaler = False
    in_backward: Any = None
    """The hooks of `step_in_backward`."""
    may_be_keyed = True
    """False while no group has an `lr_scale` key, so that nobody need look for a scheduler."""

    def __init__(self, recipe: Recipe, engine: str) -> None:
        super().__init__(recipe, engine)
        self._checked: list[torch.Tensor] = []
        self.owners_checked = False

    def _start_engines(self) -> None:
        super()._start_engines()
        self._looked_up: tuple[list[Any], Roster] = [], Roster([], [], [], {})
        self._plain_rates: list[float] = []
        self._key_scales: list[float] = []
        self._device: torch.device | None = None
        self._probe: torch.Tensor | None = None
        self._captured: States = {}

    def group_tensors(self, stepping: bool = False) -> Sequence[GroupTensors]:
        distributed, (seen, roster) = is_distributed(), self._looked_up
        now = self._roster_objects(distributed)
        if len(now) != len(seen) or not all(map(is_, now, seen)):
            roster = self._new_roster(distributed)
        if self._probe is None or self._probe.device != self._probed:
            self._find_device()
        rates = self._device_rates() if self._device and stepping else None
        if stepping and is_capturing():
            check_capture(self, rates or ())
            self._captured = {
                param: dict(state) for param, state in self.state.items() if torch.is_tensor(param)
            }
        settings = self._settings(stepping, rates)
        if self.in_backward:  # It holds them from its first gradient until the step.
            settings = [own.copy() for own in settings]
        groups = FlatGroups(roster, settings, [*map(_GRAD, roster.params)])
        if distributed and self._checked is not roster.params:
            self._check_sharding(groups)
        return self._on_device(groups.listed(), rates or {}) if self._device else groups

    def step_in_backward(self, optimizer: Any) -> Any:
        hooks = import_module("optfactory.backends.pytorch.in_backward")
        while not hasattr(optimizer, "_run"):  # A trainer's wrapper.
            optimizer = optimizer.optimizer
        self.in_backward = self.in_backward or hooks.InBackward(optimizer)
        return self.in_backward

    def grad_norm(self, state: Any) -> float | None:
        is_partial = self.in_backward and self.recipe.accumulate == 1
        return None if is_partial else super().grad_norm(state)

    def _find_device(self) -> None:
        """`model.to` changes tensors in place, so one of them is watched."""
        params = params_of(self.param_groups)
        self._device = accelerator_of(params, self.recipe.capturable)
        self._probe = next(
            (x for x in params if x.device == self._device), next(iter(params), None)
        )
        self._probed = None if self._probe is None else self._probe.device
        if self._device is None and isinstance(self.executor, DeviceExecutor):
            self._leave_device()

    def _device_rates(self) -> dict[int, tuple[torch.Tensor, float]]:
        """By group, each rate that is a factor on a tensor which the host need not read."""
        readers, groups, rates = self.readers(), self.param_groups, {}
        if not any(map(_IS_SCALED, readers)):
            rates = {id(x): (x["lr"], 1.0) for x in groups if torch.is_tensor(x["lr"])}
        if not any(map(_IS_KEYED, readers)):
            rates |= {id(x.group): (x.tensor, x.factor) for x in self.followers if x.gives_rate()}
        return {key: rate for key, rate in rates.items() if rate[0].device == self._device}

    def _on_device(
        self, per_group: list[GroupTensors], rates: Mapping[int, tuple[torch.Tensor, float]]
    ) -> list[GroupTensors]:
        """Say which numbers the device computes, and have an executor there."""
        assert self._device is not None
        for index, group in enumerate(self.param_groups):
            live: dict[str, Any] = drivers(group[METADATA], self.rate_yielded)
            if "lr" in live:
                scale = self._key_scales[index] if self.may_be_keyed and self._key_scales else 1.0
                live["lr"] = live["lr"][0], scale * live["lr"][1]
            elif id(group) in rates:
                live["lr"] = rates[id(group)][0].reshape(()), rates[id(group)][1]
            per_group[index] = per_group[index]._replace(live=live)
        loss_scaled = self.under_loss_scaler or self.window_overflowed
        use_device(self, self._device, loss_scaled or needs_resident(self, per_group))
        return per_group

    def _settings(self, stepping: bool, unread: Collection[int] | None) -> list[Settings]:
        """What each group's next update would use. Only a step writes scaled rates back.

        The groups with the ids `unread` have their rates on the device, so any rate will do.
        """
        readers, groups = self._readers, self.param_groups
        if self.followers:
            self._follow_tensors(unread or ())
        if unread:
            groups = [
                x | {"lr": 1.0} if torch.is_tensor(x["lr"]) and id(x) in unread else x
                for x in groups
            ]
        settings = [*map(GroupReader.read, readers, groups)]
        if self.recipe.all_schedules:
            scheduled = self.scheduled()
            if "swa_lr" in groups[0]:
                self._yield_to_swa()
            for index, own in enumerate(settings):
                for name, key, factor in readers[index].driven[self.rate_yielded]:
                    if own.options[name] != scheduled[key] * factor:
                        if name == "lr" and self._follow_rate_finder():
                            return self._settings(stepping, unread)
                        self.check_owner(key, own.options[name], scheduled[key] * factor)
            if self._searched and stepping and not self.rate_yielded:
                self._searched = False
        if not any(map(_IS_SCALED, readers)):
            self.may_be_keyed &= not stepping
            return settings
        return self._scaled(settings, groups, stepping)

    def _scaled(
        self, settings: list[Settings], groups: list[dict[str, Any]], stepping: bool
    ) -> list[Settings]:
        """The settings, with each group's scale applied exactly once."""
        readers, base = self._readers, self.recipe.optimizer.options["lr"]
        # To release 0.1.0 the key was a label.
        keyed = self.may_be_keyed = not self.former and any(map(_IS_KEYED, readers))
        has_schedule = any(own.name == "lr" for own in self.recipe.all_schedules.values())
        has_schedule &= not self.rate_yielded
        rates = given = [*map(_RATE, settings)]
        if not keyed and (has_schedule or given == self._plain_rates):
            return settings
        if not has_schedule:
            lost = lost_scales(groups, given, base, self.floor, self.stepped_groups)
            rates = [*map(mul, given, lost)]
            if stepping:
                self.stepped_groups = len(groups)
                self.floor, self._plain_rates = next_floor(groups, rates), rates
                for group, old, new in zip(groups, given, rates, strict=True):
                    if new != old:
                        group["lr"] = new
        if keyed:
            blind = self.has_torch_scheduler or has_schedule
            keys = self._key_scales = pending_keys(groups, rates, base, blind)
            rates = [*map(mul, rates, keys)]
        return settings if rates == given else [*map(GroupReader.at_rate, readers, rates)]

    def _follow_tensors(self, unread: Collection[int] = ()) -> None:
        rules = {id(reader.metadata): reader.rule for reader in self.readers()}
        for follower in self.followers:
            is_unread = follower.name == "lr" and id(follower.group) in unread
            if follower.name == "lr" and self._device and "initial_lr" in follower.group:
                is_unread |= not follower.gives_rate()  # A scheduler has taken over.
            if not is_unread and (rule := rules.get(id(follower.group[METADATA]))):
                follower.follow(rule)

    def _roster_objects(self, distributed: bool) -> list[Any]:
        """All that the roster depends on. A tensor's hash is slow, so no state is looked up."""
        objects = [distributed, self._readers, self.names, self.described, *self.state.values()]
        for group in self.param_groups:
            objects += group, group.get(METADATA)
            objects += group["params"]
        return objects

    def _new_roster(self, distributed: bool) -> Roster:
        reset_shared_if_cleared(self)
        groups = self.param_groups
        if [[*map(self._names.get, group["params"])] for group in groups] != self.names:
            self.follow_names()
        self.readers()
        params = params_of(groups)
        states = [self.state[param] for param in params]
        inside = set(map(id, states))
        self.executor.idle_states = [x for x in self.parameter_states() if id(x) not in inside]
        roster = Roster(self.names, params, states, self.described)
        self._looked_up, self._probe = (self._roster_objects(distributed), roster), None
        return roster

    def resume_at(self, progress: Mapping[str, Any], overflowed: bool) -> None:
        keep_in_place(self._captured, self.state)
        super().resume_at(progress, overflowed)
        self._plain_rates, self._swa_seen = [], False

    def _check_sharding(self, per_group: FlatGroups) -> None:
        """accelerate shards the model after the optimizer is built, and swaps the parameters."""
        params = per_group.roster.params
        if len(params) == len(self._checked) and all(map(is_, params, self._checked)):
            self._checked = params
            return
        fragments.check_model_is_whole(self.recipe, params, [x.settings.bound for x in per_group])
        for tensors in per_group:
            for name, param in zip(tensors.names, tensors.params, strict=True):
                fragments.check_parameter(self.recipe, tensors.settings.bound, name, param)
        self._checked = params

    def settle_state(self) -> None:
        """Give state to each parameter that will need it.

        A distributed checkpoint loads only what a fresh optimizer's `state_dict` holds.
        """
        reset_shared_if_cleared(self)
        if self.in_backward:
            self.in_backward.check_closed("save")
        self.catch_up()
        self.follow_names()
        self._follow_tensors()
        for reader, group, names in zip(self.readers(), self.param_groups, self.names, strict=True):
            for name, param in zip(names, group["params"], strict=True):
                self.library.check_state(name, held := self.state.get(param, {}))
                if needs_state(param, held):
                    layout = self.described.get(name)
                    self.allocate(reader.read(group), name, param, self.state[param], layout)

    @contextmanager
    def weights(self) -> Iterator[Weights]:
        with writing_weights(), super().weights() as weights:
            yield weights

    def slots(self, state: Any) -> TorchSlots:
        return TorchSlots(self)

    def keep(self, mode: Mode | None, kept: Mapping[str, Kept]) -> None:
        super().keep(mode, kept)
        stop_awaiting_model(self)

    def load_kept(self, kept: Mapping[str, Kept]) -> bool:
        was_evaluating, found = self.evaluating, super().load_kept(kept)
        if kept and (was_evaluating or not found):
            await_model(self)
        return found

    def snapshot(self, state: Any) -> Snapshot:
        if self.in_backward:
            self.in_backward.check_closed("save")
        params = params_of(self.param_groups)
        if is_distributed() and (
            library := next(filter(None, map(fragments.cut_by, params)), None)
        ):
            raise StateError(f"{library} leaves each rank fragments. Use its own checkpoints.")
        return snapshots.completed(self, super().snapshot(state))

    def staged_options(
        self, snapshot: Snapshot, scheduled: Mapping[str, float]
    ) -> Callable[[], None]:
        return snapshots.staged_groups(self, snapshot, scheduled)

    def current_lr(self, state: Any) -> float:
        if "lr" in self.recipe.schedules:
            self.catch_up()
            if self._searched:
                self._follow_rate_finder()
            if not self.rate_yielded:
                return self.scheduled()["lr"]
        self._follow_tensors()
        group = min(self.param_groups, key=_distance_from_base)
        return float(group["lr"]) / float(group[METADATA]["lr_factor"] or 1)

    def restore(self, snapshot: Any, state: Any) -> None:
        with torch.no_grad():
            super().restore(snapshot, state)

    def flush(self, state: Any, params: Any) -> None:
        with torch.no_grad():
            super().flush(state, params)


def _distance_from_base(group: Mapping[str, Any]) -> tuple[float, ...]:
    apart = "lr" in group[METADATA].get("own_schedules", ())
    return apart, abs(group[METADATA]["lr_factor"] - 1), abs((group.get("lr_scale") or 1) - 1)
