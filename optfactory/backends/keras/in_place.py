"""Keras on PyTorch compiles nothing, so there the eager engines update its variables in place.

The variables stay as the traced engine lays them out, so a saved model loads on any framework.

Uses private interfaces: a tensor's `_version`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import torch

from optfactory.backends.eager import EagerRun
from optfactory.backends.keras.platform import PLATFORM
from optfactory.backends.pytorch.batch import fitted
from optfactory.backends.pytorch.device import accelerator_of, use_device
from optfactory.backends.pytorch.tensors import TorchTensors
from optfactory.backends.traced import TracedUpdate, as_float
from optfactory.core.hyperparameters import Settings
from optfactory.engines.in_place.device.vectors import wide_dtype
from optfactory.engines.in_place.part import GroupTensors
from optfactory.recipe.parameters import ParameterInfo


class InPlaceRun(EagerRun):
    """Sees the slots through views. Counters have a copy in double, which the engines need."""

    library = TorchTensors()

    def __init__(self, update: TracedUpdate, engine: str) -> None:
        super().__init__(update.recipe, engine)
        self._layout = update
        self._addresses: list[int] = []
        self._tensors: list[GroupTensors] = []
        self._lr = self._first_lr = float(self.recipe.optimizer.options["lr"])
        self._halves = [p for b in update.buckets if b.dtype == "float16" for p in b.positions]
        self._wide_grads = False
        self._scalars: dict[str, torch.Tensor] = {}
        self._left: dict[str, object] = {}
        """What told each variable's value when the last step ended."""
        self.progress = dict(update.progress)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def apply(
        self,
        grads: Sequence[Any],
        params: Sequence[Any],
        arrays: Mapping[str, Any],
        numbers: Mapping[str, Any],
        flush: bool,
    ) -> bool:
        """Do what `TracedUpdate` does, to these tensors themselves.

        Return whether the micro-batch belongs to a window that is being discarded.
        """
        self._layout.check_gradients(grads)
        if any(getattr(grads[i], "dtype", None) is torch.float32 for i in self._halves):
            # Gradients that were unscaled in float32 would underflow in float16.
            self._halves, self._wide_grads = [], True
            self.catch_up()
            self.executor = self.host_executor(wide_grads=True)
        self.bind(params, arrays)
        self._read_changes(arrays, numbers["lr"])
        main = {**numbers, "lr": self._lr, **self.scheduled()}
        discards = self.progress["micro_batches"] < 0
        for index, bucket in enumerate(self._layout.buckets):
            group, options = self._tensors[index], bucket.group.options(main, self._first_lr)
            own = [self._turned(grads[position], position) for position in bucket.positions]
            self._tensors[index] = group._replace(
                settings=group.settings.with_options(options), grads=own
            )
        self._norm = None
        try:
            self.flush(None, None) if flush else self.step(self._tensors)
        finally:
            self._tensors = [group._replace(grads=[]) for group in self._tensors]
            self._write_counters(arrays)
        return bool(discards)

    def _read_changes(self, arrays: Mapping[str, Any], lr: Any) -> None:
        """Read only what others have assigned to since the last step, since reading waits."""
        if "lr" not in self.recipe.schedules and self._left.get("lr") != (stamp := _stamp(lr)):
            self._lr, self._left["lr"] = as_float(torch.as_tensor(lr).detach().cpu()), stamp
            self._rate = lr  # Keeps its identity from reuse.
        if self._left.get("counters") != self._counter_stamps(arrays):
            for key, vector in self._scalars.items():
                vector.copy_(arrays[key])
            self.resume_at({name: arrays[name].item() for name in self._layout.progress}, False)

    def _write_counters(self, arrays: Mapping[str, Any]) -> None:
        """The run goes on from what the variables can hold, as a resumed run would."""
        exact = self.executor.progress.values if self.executor.progress else {}
        values = {**self.progress, **self._scalars, "grad_norm": exact.get("norm", self._norm)}
        for key, value in values.items():
            if torch.is_tensor(value := exact.get(key, value)):
                value.data.copy_(arrays[key].copy_(value))
            elif value is not None:
                arrays[key].fill_(fitted(value, arrays[key].dtype))
                if key in self.progress and isinstance(value, float):
                    self.progress[key] = arrays[key].item()
        self._left["counters"] = self._counter_stamps(arrays)

    def _counter_stamps(self, arrays: Mapping[str, Any]) -> object:
        return [_stamp(arrays[key]) for key in (*self._layout.progress, *self._scalars)]

    def bind(self, params: Sequence[Any], arrays: Mapping[str, Any]) -> None:
        """Make the views, unless every tensor is still where it was."""
        if device := accelerator_of([arrays["updates"]], False):
            use_device(self, device, True, self._wide_grads, pinned=True)
        addresses = [x.data_ptr() for x in (*params, *arrays.values()) if x is not None]
        if addresses == self._addresses:
            return
        self._addresses, self._tensors, self._left = addresses, [], {}
        home = device or torch.device("cpu")
        self._scalars = {
            key: torch.zeros(self._layout.specs[key].shape, dtype=wide_dtype(home), device=home)
            for key in self._layout.counts
        }
        for bucket in self._layout.buckets:
            states: dict[int, dict[str, Any]] = {position: {} for position in bucket.positions}
            for name, slot in bucket.slots.items():
                if slot.scalar:
                    vector = self._scalars[f"{bucket.key}:{name}"]
                    for state, number in zip(states.values(), vector, strict=True):
                        state[name] = number
                for pack in bucket.packs:
                    if (array := arrays.get(f"{pack.key}:{name}")) is not None:
                        parts = (
                            pack.split_ranges(array.detach())
                            if slot.scope == "block"
                            else pack.split(PLATFORM.functions, array.detach())
                        )
                        for position, part in zip(pack.positions, parts, strict=True):
                            states[position][name] = (
                                self._turned(part, position) if slot.scope == "element" else part
                            )
            names = [self._layout.infos[position].name for position in states]
            own = [
                self._turned(self._param(params[position], position, bucket.dtype), position)
                for position in states
            ]
            settings = Settings(
                self.recipe.with_policies(bucket.group.policies), bucket.group.optimizer
            )
            live = {
                name: (key, bucket.group.options({key: 1.0}, self._first_lr)[name])
                for name, key in bucket.group.scheduled(self.recipe).items()
            }
            infos = map(self._layout.infos.__getitem__, states)
            turned = {} if bucket.bound.rule.fusable else {"axes": None, "merged": None}
            layouts = {info.name: replace(info, **turned) for info in infos}  # type: ignore[arg-type]
            self._tensors.append(
                GroupTensors(settings, names, own, [], list(states.values()), layouts, {}, live)
            )

    def _param(self, param: Any, position: int, dtype: str) -> Any:
        """A variable that is absent gets no gradient, and zeros stand in for it."""
        if param is None:
            return keras.ops.zeros(self._layout.infos[position].shape, dtype)
        return param.detach()

    def _turned(self, tensor: Any, position: int) -> Any:
        """The tensor in PyTorch's layout, for a rule that can tell the difference."""
        group = self._layout.groups[position]
        rule = group and self.recipe.rule_of(group.optimizer)
        if tensor is None or not rule or rule.fusable:
            return tensor
        return self._layout.infos[position].to_canonical(PLATFORM.functions, tensor)

    def group_tensors(self) -> list[GroupTensors]:
        return self._tensors

    def infos(self) -> list[ParameterInfo]:
        pairs = zip(self._layout.infos, self._layout.groups, strict=True)
        return [info for info, group in pairs if group]

    def current_lr(self, state: Any) -> float:
        return self.scheduled().get("lr", self._lr)

    def write_scheduled(self, scheduled: Mapping[str, float]) -> None:
        """`KerasRun` writes the rate's variable."""


def _stamp(value: Any) -> object:
    """What changes when a variable is assigned to."""
    return (value.data_ptr(), value._version) if torch.is_tensor(value) else value
