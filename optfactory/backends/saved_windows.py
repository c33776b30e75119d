"""What every loader asks of a saved run's open accumulation window."""

from collections.abc import Iterable, Mapping
from typing import Any

from optfactory.core.slots import GRAD_SUM, MICRO_BATCHES
from optfactory.errors import StateError


def check_window(micro_batches: float, accumulate: int) -> None:
    if micro_batches >= accumulate:
        raise StateError("The state was saved inside a longer accumulation window than this one.")


def sums_hold_nan(states: Iterable[Mapping[str, Any]]) -> bool:
    """Release 0.1.0 recorded a loss scaler's overflow in no other way."""
    sums = (state[GRAD_SUM] for state in states if state.get(MICRO_BATCHES))
    return any(bool((total != total).any()) for total in sums)
