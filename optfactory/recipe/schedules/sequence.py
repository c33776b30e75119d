"""One schedule after another."""

from optfactory.options import REQUIRED
from optfactory.recipe.schedules.declaration import Phases, Schedule
from optfactory.rules.namespace import Array, Namespace, Values


def _sequence(xp: Namespace, t: Array, base: Array, o: Values) -> Array:
    value, start = base, 0
    for phase in o.phases:
        own_base = base if phase.start_value is None else phase.start_value
        own = phase.schedule.at(xp, xp.maximum(t - start, 0.0), own_base)
        value = xp.where(t >= start, own, value)
        start += phase.steps or 0
    return value


sequence = Schedule(
    summary="Runs phases in turn, each on its own clock. The last one goes on.",
    value=_sequence,
    options={
        "phases": Phases(
            REQUIRED, "Schedules, each with `steps` and, to leave the base value, `start_value`."
        )
    },
)
