"""Schedules, and what a plugin needs to declare one."""

from optfactory.recipe.schedules.declaration import (
    MIN_LR,
    TOTAL_STEPS,
    WARMUP,
    WARMUP_STEPS,
    Length,
    Schedule,
    fraction_done,
    with_warmup,
)

__all__ = [
    "MIN_LR",
    "TOTAL_STEPS",
    "WARMUP",
    "WARMUP_STEPS",
    "Length",
    "Schedule",
    "fraction_done",
    "with_warmup",
]
