"""Let `SWALR` and Lightning's rate finder take the rate from a recipe's schedule.

Each is meant to replace a scheduler, so neither counts as a second owner.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from optfactory.backends.pytorch.membership import Membership
from optfactory.backends.pytorch.trainers import is_averaging, is_finding_rate
from optfactory.engines.in_place.device.executor import DeviceExecutor
from optfactory.engines.in_place.part import GroupTensors


class RateHandover(Membership):
    _swa_seen = False
    """Whether Lightning has been asked about the `SWALR` that marked the groups."""
    _searched = False
    """True from the rate finder's search until the next step of training."""

    def _yield_to_swa(self) -> None:
        """`SWALR` may be made long before it is used, so it gets the rate when it first moves it.

        Lightning makes one just when it would drop its own scheduler.
        """
        if self.rate_yielded:
            return
        self.rate_yielded = self._rates_were_written() or (not self._swa_seen and is_averaging())
        self._swa_seen = True

    def _rates_were_written(self) -> bool:
        """Whether a scheduled rate is not the schedule's."""
        scheduled = self.scheduled()
        return any(
            not math.isclose(group["lr"], scheduled[key] * factor, rel_tol=1e-12)
            for reader, group in zip(self.readers(), self.param_groups, strict=True)
            for name, key, factor in reader.driven[False]
            if name == "lr"
        )

    def _follow_rate_finder(self) -> bool:
        """Say whether Lightning's rate finder wrote the rates, and if so, go along with it.

        It owns them for its search, and then loads the run's earlier state. The rate that it writes
        after that is the one that it found, from which the schedule then starts.
        """
        if is_finding_rate():
            self.rate_yielded = self._searched = True
            return True
        rates = {float(group["lr"]) for group in self.param_groups}
        if not self._searched or len(rates) > 1 or not self._rates_were_written():
            return False
        self._searched, self.defaults["lr"] = False, rates.pop()
        optimizer = self.recipe.optimizer.with_options({"lr": self.defaults["lr"]})
        self.recipe = replace(self.recipe, optimizer=optimizer)
        self._last_scheduled = None, {}
        if isinstance(self.executor, DeviceExecutor):  # It has compiled the schedule in.
            self._leave_device()
        self.write_scheduled(self.scheduled())
        return True

    def catch_up(self, groups: Sequence[GroupTensors] | None = None, wait: bool = True) -> None:
        if groups is None and self.recipe.all_schedules:
            if any("swa_lr" in group for group in self.param_groups[:1]):
                self._yield_to_swa()  # Before a schedule's value is written over its rate.
        super().catch_up(groups, wait)

    def _leave_device(self) -> None:
        self.catch_up()
        idle, self.executor = self.executor.idle_states, self.host_executor()
        self.executor.idle_states = idle
