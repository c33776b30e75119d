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
        self._copy: _Copy | None = None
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
        if self._copy and self._copy.has_arrived():
            news = self._take(
                progress, self._copy.host.tolist(), self._assumed - self._copy.assumed
            )
            self._copy = None
        self._copy = self._copy or _Copy(self._vector, self._assumed)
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


class _Copy:
    """A vector on its way to the host, which had then `assumed` so many updates to be applied."""

    def __init__(self, vector: Tensor, assumed: int) -> None:
        self.assumed, self._kind, self._event = assumed, vector.device.type, None
        module = None if vector.is_cpu else getattr(torch, self._kind, None)
        if module is None or not (self._kind == "mps" or module.is_available()):
            self.host = vector.clone()
            return
        with nullcontext() if self._kind == "mps" else module.device(vector.device):
            self.host, self._event = vector.to("cpu", non_blocking=True), module.Event()
            self._event.record()

    def has_arrived(self) -> bool:
        return self._event.query() if self._event else self._kind == "cpu"

    def __del__(self) -> None:
        if self._kind == "mps" and self._event:  # MPS would write into the freed memory.
            self._event.synchronize()


def _where(condition: Array, a: Tensor, b: Tensor) -> Tensor:
    return a if condition is True else torch.where(condition, a, b)
