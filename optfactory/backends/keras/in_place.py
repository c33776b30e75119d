"""Keras on PyTorch compiles nothing, so there the eager engines update its variables in place.

The variables stay as the traced engine lays them out, so a saved model loads on any framework.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import torch

from optfactory.backends.eager import EagerRun
from optfactory.backends.keras.platform import PLATFORM
from optfactory.backends.pytorch.tensors import TorchTensors
from optfactory.backends.traced import TracedUpdate, as_float
from optfactory.core.hyperparameters import Settings
from optfactory.engines.in_place.executor import InPlaceExecutor
from optfactory.engines.in_place.part import GroupTensors
from optfactory.recipe.parameters import ParameterInfo


class InPlaceRun(EagerRun):
    """Sees the slots through views. Counters are copied to the host for the length of a step."""

    library = TorchTensors()

    def __init__(self, update: TracedUpdate, engine: str) -> None:
        super().__init__(update.recipe, engine)
        self._layout = update
        self._addresses: list[int] = []
        self._tensors: list[GroupTensors] = []
        self._lr = self._first_lr = float(self.recipe.optimizer.options["lr"])
        self._halves = [p for b in update.buckets if b.dtype == "float16" for p in b.positions]
        self._scalars = {
            f"{bucket.key}:{name}": torch.from_numpy(np.zeros(len(bucket.positions)))
            for bucket in update.buckets
            for name, slot in bucket.slots.items()
            if slot.scalar
        }

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def apply(
        self,
        grads: Sequence[Any],
        params: Sequence[Any],
        arrays: Mapping[str, Any],
        numbers: Mapping[str, Any],
        flush: bool,
    ) -> None:
        """Do what `TracedUpdate` does, to these tensors themselves."""
        self._layout.check_gradients(grads)
        self.bind(params, arrays)
        if any(
            getattr(grads[position], "dtype", None) is torch.float32 for position in self._halves
        ):
            self._take_wide_grads()
        self.progress = {name: arrays[name].item() for name in self._layout.progress}
        self._lr = as_float(torch.as_tensor(numbers["lr"]).detach().cpu())
        main = {**numbers, "lr": self._lr, **self.scheduled()}
        for key, vector in self._scalars.items():
            vector.copy_(arrays[key])
        for index, bucket in enumerate(self._layout.buckets):
            tensors, options = self._tensors[index], bucket.group.options(main, self._first_lr)
            settings = tensors.settings.with_options(options)
            own = [self._turned(grads[position], position) for position in bucket.positions]
            self._tensors[index] = tensors._replace(settings=settings, grads=own)
        self._norm = None
        try:
            self.flush(None, None) if flush else self.step(self._tensors)
        finally:
            self._tensors = [tensors._replace(grads=[]) for tensors in self._tensors]
            for key, vector in self._scalars.items():
                arrays[key].copy_(vector)
            measured: dict[str, float] = {} if self._norm is None else {"grad_norm": self._norm}
            for key, value in (self.progress | measured).items():
                arrays[key].copy_(torch.tensor(value, dtype=torch.float64, device="cpu"))

    def _take_wide_grads(self) -> None:
        """Gradients that were unscaled in float32 would underflow in their variables' float16."""
        self._halves = []
        accumulates = self.recipe.accumulate > 1
        self.executor = InPlaceExecutor(self.library, self.engine, accumulates, wide_grads=True)

    def bind(self, params: Sequence[Any], arrays: Mapping[str, Any]) -> None:
        """Make the views, unless every tensor is still where it was."""
        addresses = [x.data_ptr() for x in (*params, *arrays.values()) if x is not None]
        if addresses == self._addresses:
            return
        self._addresses, self._tensors = addresses, []
        for bucket in self._layout.buckets:
            states: dict[int, dict[str, Any]] = {position: {} for position in bucket.positions}
            for name, slot in bucket.slots.items():
                if slot.scalar:
                    for position, index in zip(
                        states, self._scalars[f"{bucket.key}:{name}"], strict=True
                    ):
                        states[position][name] = index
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
            settings = Settings(self.recipe, bucket.group.optimizer)
            infos = map(self._layout.infos.__getitem__, states)
            stacks = {info.name: replace(info, axes=None) for info in infos if info.stack}
            self._tensors.append(
                GroupTensors(settings, names, own, [], list(states.values()), stacks)
            )

    def _param(self, param: Any, position: int, dtype: str) -> Any:
        """A variable that is absent gets no gradient, and zeros stand in for it."""
        if param is None:
            return keras.ops.zeros(self._layout.infos[position].shape, dtype)
        return param.detach()

    def _turned(self, tensor: Any, position: int) -> Any:
        """The tensor in PyTorch's layout, for a rule that can tell the difference."""
        group = self._layout.groups[position]
        rule = group and group.optimizer.rule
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
