"""The in-place executor, with the step's scalars on the device.

Uses private interfaces: `torch._foreach_*`, on which torch.optim is built too.
"""

import math
from collections.abc import Iterable, Sequence
from copy import copy
from functools import reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from optfactory.core.hyperparameters import Settings
from optfactory.core.program import first_sum
from optfactory.core.progress import Progress, scheduled
from optfactory.core.report import StepReport
from optfactory.core.slots import GRAD_SUM, MICRO_BATCHES
from optfactory.core.step import both, norm_from_powers, step
from optfactory.engines.in_place.device.array import DeviceArrayPart
from optfactory.engines.in_place.device.progress import DeviceProgress
from optfactory.engines.in_place.device.vectors import indices, is_capturing, scalar, wide_dtype
from optfactory.engines.in_place.dispatch import Dispatcher
from optfactory.engines.in_place.executor import InPlaceExecutor
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import GroupTensors
from optfactory.engines.in_place.planning import Engines
from optfactory.errors import EngineError
from optfactory.recipe.model import Recipe
from optfactory.recipe.schedules.ranges import in_range, may_leave_range
from optfactory.rules import Array


class DeviceExecutor(InPlaceExecutor):
    """Nothing that it computes comes back to the host during a step.

    It is `resident` if only the device knows whether an update is applied, or with which numbers.
    The run's progress, and so its schedules, then live there too.
    """

    def __init__(
        self,
        library: Library,
        engines: Engines,
        window_engines: Engines,
        recipe: Recipe,
        device: torch.device,
        resident: bool,
        dispatcher: type[Dispatcher] = Dispatcher,
        wide_grads: bool = False,
    ) -> None:
        accumulates = recipe.accumulate > 1
        super().__init__(library, engines, accumulates, dispatcher, wide_grads, window_engines)
        self.recipe, self.device = recipe, device
        self.in_graphs = recipe.capturable and device.type != "cpu"
        self.xp = library.xp.working_in(str(wide_dtype(device)).removeprefix("torch."))
        self.progress = DeviceProgress(recipe, device) if resident else None
        self._in_graphs: list[object] = []
        """The parts whose tables a graph reads, which must outlive any new plan."""
        self._summed: set[int] = set()
        """The ids of the states that hold a sum of this window."""
        self._read: set[int] = set()
        """The ids of those whose counters have been read, since a load may have changed them."""

    def step(self, recipe: Recipe, progress: dict[str, Any], *arguments: Any) -> StepReport:
        """As `core.step.step`. If it is resident, the report takes each update to be applied."""
        if self.progress is None:
            return step(recipe, self, progress, *arguments)
        own = self.progress.for_step(progress)
        report, loss_scaled = step(recipe, self, own, *arguments), arguments[-1]
        may_skip = report.grad_norm is not None and recipe.nonfinite != "allow" and not loss_scaled
        if is_capturing():
            self._in_graphs += [self.updates.busy, self._window.busy]
        self.progress.keep(progress, own, report, self._powers if may_skip else None)
        return StepReport(report.closed is True, report.closed is True, None)

    def forget_window(self) -> None:
        self._summed, self._read = set(), set()

    def accumulate(self, scale: float, must_be_finite: bool) -> None:
        given = {
            id(state)
            for group in self.groups
            for state, grad in zip(group.states, group.grads, strict=True)
            if grad is not None
        }
        if self.recipe.capturable and self._summed and self._summed != given:
            if is_capturing() or self.progress.values["micro_batches"].item():
                raise EngineError(
                    "With capturable=True and accumulate, every step of a window needs gradients "
                    "for the same parameters."
                )
            self._summed = set()
        summed = self._with_sums(chain(*(group.states for group in self.groups)))
        super().accumulate(scale, must_be_finite)
        summed |= given

    def _with_sums(self, states: Iterable[dict[str, Array]]) -> set[int]:
        for state in (state for state in states if id(state) not in self._read):
            self._read.add(id(state))
            if float(state.get(MICRO_BATCHES, 0)):
                self._summed.add(id(state))
        return self._summed

    def window_sums(self, states: Sequence[dict[str, Array]]) -> list[Array | None]:
        summed = self._with_sums(states)
        return [state[GRAD_SUM] if id(state) in summed else None for state in states]

    def close_window(self, when: Array) -> None:
        states = chain(self.idle_states, *(group.states for group in self.groups))
        by_device: dict[torch.device, list[Tensor]] = {}
        for counter in (state[MICRO_BATCHES] for state in states if MICRO_BATCHES in state):
            by_device.setdefault(counter.device, []).append(counter)
        for device, counters in by_device.items():
            if when is True:
                torch._foreach_zero_(counters)
            elif device.type != "cpu" or self.device.type == "cpu":  # The rest never had a sum.
                torch._foreach_mul_(counters, scalar(~when, device))
        for part, _, _ in self._window.busy:
            if isinstance(part, DeviceArrayPart):
                part.accept_counters()
        if when is True:
            self._summed = set()

    def bind(self, progress: Progress) -> Array:
        super().bind(progress)
        if self.progress is None:
            return True
        recipe, values = self.recipe, scheduled(self.xp, self.recipe, progress)
        products: dict[tuple[int, float], Array] = {}

        def live(group: GroupTensors) -> Settings:
            settings = copy(group.settings)
            numbers = settings.named_numbers()
            for name, (source, factor) in group.live.items():
                value = values[source] if isinstance(source, str) else source
                if (id(value), factor) not in products:
                    products[id(value), factor] = value if factor == 1 else value * factor
                numbers[name] = products[id(value), factor]
            settings.numbers = list(numbers.values())
            return settings

        self._settings = [live(group) if group.live else group.settings for group in self.groups]
        # The host checks the schedules' ranges, except while a graph replays without it.
        tests = [
            in_range(own.option, values[name], own.base)
            for name, own in recipe.all_schedules.items()
            if recipe.capturable and may_leave_range(own.option, own.spec)
        ]
        return reduce(both, tests, True)

    def gradient_norms(self, p: float, each: bool) -> tuple[Array, Sequence[Array]]:
        """Each gradient's norm comes in one vector, and so does its factor."""
        powers = self._grad_powers(self.updates, p)
        total = powers.max() if math.isinf(p) and len(powers) else powers.sum()
        return norm_from_powers(total, p), [norm_from_powers(powers, p)] if each else ()

    def update(self, scale: Array, when: Array = True, in_range: Array = True) -> None:
        when = both(when, in_range)
        for part, _, _ in self.updates.busy:
            part.when = when
        self._when = when
        super().update(scale)

    def shared_slots(self) -> Progress:
        new: dict[str, Tensor] = {}
        for part in self._sharing:
            shared = part.bound.shared
            values = self.vector(part.sums[:, 1 + len(shared) : first_sum(part.bound)]).amax(0)
            for key, value in zip(map(part.bound.shared_key, shared), values, strict=True):
                new[key] = torch.maximum(value, new[key]) if key in new else value
        old = self._bound_progress
        return {k: torch.where(both(self._when, x != -math.inf), x, old[k]) for k, x in new.items()}

    # The host's vectors, as tensors.

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=wide_dtype(self.device), device=self.device)

    def at(self, positions: Sequence[int]) -> Any:
        return indices(positions, self.device)

    def vector(self, values: Array) -> Tensor:
        return torch.as_tensor(values).to(self.device, wide_dtype(self.device))

    def joined_sum(self, columns: list[tuple[Array, list[int]]]) -> Tensor:
        """By position, so that the sum does not depend on how the parameters lie in parts."""
        values = self.zeros(len(self.updates.params))
        for column, positions in columns:
            values[self.at(positions)] = self.vector(column)
        return values.sum()

    def share(self, scale: Array, positions: list[int]) -> Array:
        return scale[0][self.at(positions)] if isinstance(scale, list) else scale
