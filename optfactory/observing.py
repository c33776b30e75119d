"""Observers: they watch a live optimizer, and change nothing."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Update:
    """One applied update. `grad_norm` is from before clipping, if anything measured it."""

    index: int
    lr: float
    grad_norm: float | None
    seconds: float


class Observer:
    """Base of observers. A subclass defines `on_update`, and `add_observer` attaches it.

    Attributes:
        needs_grad_norm: Set it to have the gradients' norm measured on every update.

    Example:
        >>> class Printer(of.Observer):
        ...     def on_update(self, update):
        ...         print(update.index, update.lr)
        >>> opt = of.build("sgd", model, lr=0.1)
        >>> printer = of.add_observer(opt, Printer())
        >>> opt.step()
        0 0.1
    """

    plugin_kind: ClassVar[str] = "observers"
    interface: ClassVar[int] = 1
    needs_grad_norm: ClassVar[bool] = False

    def on_update(self, update: Update) -> None:
        """Called once after each applied update; not after a micro-batch or a skipped update."""


class Count(Observer):
    """`count` is the number of updates applied while attached."""

    count = 0

    def on_update(self, update: Update) -> None:
        self.count += 1


class Time(Count):
    """The optimizer's time on the host, over all of an update's micro-batches."""

    total_time = 0.0

    def on_update(self, update: Update) -> None:
        super().on_update(update)
        self.total_time += update.seconds

    def average_time(self) -> float:
        """Seconds per update, or 0 before the first."""
        return self.total_time / self.count if self.count else 0.0


class GradNorm(Observer):
    """`values` lists each update's gradient norm, before clipping."""

    needs_grad_norm = True

    def __init__(self) -> None:
        self.values: list[float | None] = []

    def on_update(self, update: Update) -> None:
        self.values.append(update.grad_norm)


class Rate(Observer):
    """`values` lists the base learning rate that each update used."""

    def __init__(self) -> None:
        self.values: list[float] = []

    def on_update(self, update: Update) -> None:
        self.values.append(update.lr)
