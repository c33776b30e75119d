"""A run's progress on the device, and the host's copy of it, which may be a few steps behind."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optfactory.core.report import StepReport
from optfactory.engines.in_place.device.vectors import is_capturing, scalar, wide_dtype
from optfactory.recipe.model import Recipe
from optfactory.rules import Array

_NOTES = ("norm", "skipped", "culprit", "skipped_at")
"""The last norm, the count of skipped updates, and the last one's worst gradient and number."""


class News(NamedTuple):
    """What the host has learnt: the last norm, and of any skips since it last looked, the last."""

    norm: float | None
    skips: int = 0
    culprit: int | None = None
    update: int = 0


class DeviceProgress:
    """The host's `progress` counts each update as applied, until the device's copy corrects it.

    Outside a CUDA graph the host also knows where the window stands, so that count is its own.
    """

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self._recipe, self._device = recipe, device
        self._known: dict[str, Any] | None = None
        self._keys: list[str] = []
        self._vector = torch.empty(0)
        self._copy: tuple[Tensor, Any, int] | None = None
        self._assumed = self._skipped = 0

    def push(self, progress: Mapping[str, Any], always: bool = False) -> None:
        """Give the device the host's values, if those were changed from outside."""
        if progress == self._known and not always:
            return
        keys = [key for key in progress if key != "micro_batches" or self._recipe.capturable]
        # A count past the limit is an error that has been raised.
        values = {**progress, "skips": min(max(progress["skips"], 0), self._recipe.max_skips)}
        host = torch.tensor([*map(values.get, keys), -1, 0, 0, 0], dtype=wide_dtype(self._device))
        if keys == self._keys:
            self._vector.copy_(host)  # A graph may hold its address.
        else:
            with torch.inference_mode(False):
                self._keys, self._vector = keys, host.to(self._device, copy=True)
            self._views = dict(zip([*keys, *_NOTES], self._vector.unbind(), strict=True))
        self._known, self._copy, self._assumed, self._skipped = dict(progress), None, 0, 0

    @property
    def values(self) -> Mapping[str, Tensor]:
        """The progress that is kept here, and `norm`, as they stand."""
        return self._views

    def for_step(self, progress: Mapping[str, Any]) -> dict[str, Array]:
        self.push(progress)
        return {**progress, **{key: self._views[key] for key in self._keys}}

    def keep(
        self,
        progress: dict[str, Any],
        new: Mapping[str, Array],
        report: StepReport,
        powers: Tensor | None,
    ) -> None:
        """Store a step's results. With the gradients' `powers`, a skip is noted."""
        old, results = self._views, {key: new[key] for key in self._keys}
        if report.grad_norm is not None:
            results["norm"] = _where(report.closed, report.grad_norm, old["norm"])
        if powers is not None and len(powers):
            skipped = ~report.applied if report.closed is True else report.closed & ~report.applied
            noted = {"culprit": powers.nan_to_num(math.inf).argmax(), "skipped_at": old["updates"]}
            results |= {key: torch.where(skipped, x, old[key]) for key, x in noted.items()}
            results["skipped"] = old["skipped"] + skipped
        if any(x is not old[key] for key, x in results.items()):
            values = [scalar(results.get(key, x), self._device) for key, x in old.items()]
            self._vector.copy_(torch.stack(values))
        if not self._recipe.capturable:
            progress["micro_batches"] = new["micro_batches"]
        if report.closed is True and not is_capturing():
            progress["updates"] += 1
            self._assumed += 1
        self._known = dict(progress)

    def poll(self, progress: dict[str, Any]) -> News | None:
        """Take any copy that has arrived, and ask for the next. This never waits."""
        if is_capturing():
            return None
        news = None
        if self._copy and (self._copy[1] is None or self._copy[1].query()):
            (host, _, assumed), self._copy = self._copy, None
            news = self._take(progress, host.tolist(), self._assumed - assumed)
        if self._copy is None and self._device.type == "cpu":
            self._copy = self._vector.clone(), None, self._assumed
        elif self._copy is None and (module := getattr(torch, self._device.type)).is_available():
            with _on(self._device):
                host, event = self._vector.to("cpu", non_blocking=True), module.Event()
                event.record()
            self._copy = host, event, self._assumed
        return news

    def wait(self, progress: dict[str, Any]) -> News | None:
        """Make the host's values exact, unless they are newer than the device's."""
        if progress != self._known:
            return None
        self._copy = None
        return self._take(progress, self._vector.tolist(), 0)

    def _take(self, progress: dict[str, Any], values: list[float], later: int) -> News:
        found = dict(zip(self._views, values, strict=True))
        progress.update({key: type(progress[key])(found[key]) for key in self._keys})
        progress["updates"] += later
        skips, progress["skips"] = progress["skips"], max(progress["skips"], 0)
        self._known = dict(progress)
        norm = None if found["norm"] == -1 else found["norm"]
        if found["skipped"] == self._skipped:
            return News(norm)
        self._skipped = int(found["skipped"])
        if skips > self._recipe.max_skips:  # It is about to be raised, and only once.
            self._views["skips"].clamp_(max=self._recipe.max_skips)
        return News(norm, max(skips, 1), int(found["culprit"]), int(found["skipped_at"]))


def _on(device: torch.device) -> Any:
    """Make a device the current one, where there can be several."""
    return nullcontext() if device.type == "mps" else getattr(torch, device.type).device(device)


def _where(condition: Array, a: Tensor, b: Tensor) -> Tensor:
    return a if condition is True else torch.where(condition, a, b)
