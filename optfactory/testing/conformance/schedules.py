"""What every schedule must do."""

import math
from collections.abc import Iterable
from functools import partial

from optfactory import registry
from optfactory.recipe.loading import load_recipe
from optfactory.recipe.schedules import Schedule
from optfactory.testing.conformance import trials
from optfactory.testing.conformance.rules import chosen_backends, expect_tracing
from optfactory.testing.conformance.trials import Check, ConformanceError, Spec

_LENGTHS = {"total_steps": trials.STEPS - 2, "warmup_steps": 2}


def schedule_checks(
    name: str, backends: Iterable[str] | None = None, options: Spec | None = None
) -> list[Check]:
    """Return the checks of a schedule, on these backends or else on every one that imports."""
    declared = registry.find("schedules", name, Schedule).options
    lengths = {key: steps for key, steps in _LENGTHS.items() if key in declared}
    schedule = {"name": name, **lengths, **(options or {})}
    spec = {"optimizer": {"name": "sgd", "lr": 0.05}, "schedule": schedule}
    load_recipe(spec)  # Wrong options are the caller's fault, not the schedule's.
    return [
        Check(f"{name} traces", partial(expect_tracing, spec)),
        Check(f"{name} stays finite and not negative, past its end too", partial(_is_a_rate, spec)),
        *(
            Check(
                f"{name} agrees with float64 and resumes on {backend}",
                partial(trials.expect_agreement, backend, spec, "auto"),
            )
            for backend in chosen_backends(backends)
        ),
    ]


def _is_a_rate(spec: Spec) -> None:
    recipe = load_recipe(spec)
    for t in (*range(100), 10**4, 10**6):
        rate = recipe.lr_at(t)
        if not 0 <= rate < math.inf:
            raise ConformanceError(f"The rate of update {t} is {rate}.")
