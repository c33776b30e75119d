"""What a step did, and what the host then does about it: warn, raise, and tell the observers."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from optfactory.errors import NonFiniteError, OptFactoryWarning
from optfactory.observing import Observer, Update
from optfactory.recipe.model import Recipe
from optfactory.rules import Array

OUT_OF_RANGE = -1
"""What `skips` holds from when an update was skipped for a hyperparameter that it cannot use."""


@dataclass(slots=True)
class StepReport:
    """Whether a step `closed` a window, whether it `applied` that, and any norm that it measured.

    The update's number and the skips in a row are in the run's `progress`.
    """

    closed: Array
    applied: Array
    grad_norm: Array | None


def report_skips(recipe: Recipe, skips: int, cause: str, warn: bool) -> None:
    """Apply the recipe's `nonfinite` and `max_skips` to this many skipped updates in a row.

    In a traced step, a count past the limit outlasts later good updates, so it cannot go unseen.
    """
    if recipe.nonfinite == "raise":
        raise NonFiniteError(f"{cause}. Nothing was changed.")
    if skips > recipe.max_skips:
        raise NonFiniteError(
            f"{cause}. At least {recipe.max_skips + 1} updates in a row were skipped, which is "
            "past max_skips. They changed no weight, but training has diverged."
        )
    if skips and warn:
        warnings.warn(f"{cause}, so the update was skipped.", OptFactoryWarning, stacklevel=5)


def notify(observers: Iterable[Observer], update: Update) -> None:
    """Tell the observers of an applied update. One may detach itself meanwhile."""
    for observer in tuple(observers):
        observer.on_update(update)


def needs_grad_norm(observers: Iterable[Observer]) -> bool:
    return any(observer.needs_grad_norm for observer in observers)
