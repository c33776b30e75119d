"""The quadratic warm-up that axolotl and MMDetection have."""

from optfactory.recipe.schedules import TOTAL_STEPS, Schedule, fraction_done
from optfactory.rules import Array, Namespace, Values


def _value(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    return base * fraction_done(xp, t, 0, o.total_steps) ** 2


quadratic_rise = Schedule(
    summary="Rises from 0 to the base value, as (t / total_steps)^2.",
    value=_value,
    options={"total_steps": TOTAL_STEPS},
    interface=1,
)
