"""What every backend must do: each rule, and each feature of a recipe."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from optfactory import control, registry
from optfactory.errors import NonFiniteError, OptFactoryError
from optfactory.testing.conformance import trials
from optfactory.testing.conformance.rules import agreement_check, usable_rules
from optfactory.testing.conformance.trials import Check, ConformanceError, Spec
from optfactory.testing.twins.twin import Twin

# Unlike Adam, SGD shows any mistake in the gradients' scale.
_SGD = {"optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}}
_COSINE = {"name": "cosine", "warmup_steps": 2, "total_steps": 6, "min_lr": 0.001}
_SECTIONS: dict[str, dict[str, Any]] = {
    "convention": {"optimizer": {"name": "adam", "lr": 0.01, "convention": "keras"}},
    "schedules": {
        "schedule": _COSINE,
        "schedules": {"momentum": {"name": "linear", "total_steps": 6, "min_lr": 0.5}},
    },
    "groups": {
        "groups": [
            {"max_ndim": 1, "weight_decay": 0},
            {"match": "head.*", "lr_scale": 0.1},
            {"match": "head.*", "max_ndim": 1, "frozen": True},
        ]
    },
    "an optimizer for a group": {"groups": [{"match": "head.*", "optimizer": "rmsprop"}]},
    "wrap": {"wrap": ["cautious", {"name": "ema", "decay": 0.5}], "accumulate": 2},
    # With so large a coefficient, the shared rate moves within a few updates.
    "totals": {
        "optimizer": {"name": "prodigy", "d0": 0.01, "d_coef": 30, "weight_decay": 0.1},
        "groups": [{"max_ndim": 1, "weight_decay": 0}],
    },
    "clip: norm": {"clip": {"norm": 1.0}},
    "clip: tensor_norm": {"clip": {"tensor_norm": 0.5, "p": "inf"}},
    "clip: value": {"clip": {"value": 0.05}},
    "clip: adaptive": {"clip": {"adaptive": 0.1}},
    "accumulate": {"accumulate": 2, "clip": {"norm": 1.0}, "schedule": _COSINE},
}


def backend_checks(backend: str, rules: Iterable[str] | None = None) -> list[Check]:
    """Return the checks of a backend: each recipe feature, and these rules or all that load."""
    backend = registry.backend_name(backend)
    trials.require(backend)
    rules = usable_rules() if rules is None else rules
    features = {name: partial(_agrees, {**_SGD, **extra}) for name, extra in _SECTIONS.items()}
    return [
        *(agreement_check(rule, backend) for rule in rules),
        *(
            Check(f"{backend} supports {name}", partial(_feature, backend, name, run))
            for name, run in (features | _SCENES).items()
        ),
    ]


def _feature(backend: str, name: str, run: Callable[[str, str], None]) -> None:
    """A feature must work on each engine or, if the backend says that it lacks it, be refused."""
    if name not in trials.lacks(backend):
        for engine in trials.engines(backend, fusable=True):
            run(backend, engine)
        return
    try:
        run(backend, "auto")
    except OptFactoryError as error:
        if not isinstance(error, ConformanceError):
            return
    raise ConformanceError(f"{backend} says that it lacks {name!r}, but does not refuse it.")


def _agrees(spec: Spec, backend: str, engine: str) -> None:
    trials.expect_agreement(backend, spec, engine)


def _pair(backend: str, engine: str, **sections: Any) -> tuple[Twin, Twin]:
    spec, architecture = {**_SGD, **sections}, trials.architecture_for(backend)
    return trials.start(backend, spec, engine, architecture), trials.reference(spec, architecture)


def _poisoned(twin: Twin, value: float) -> dict[str, Any]:
    gradients = trials.gradients(twin, 0)
    gradients["head.weight"][0, 0] = value
    return gradients


def _skips(backend: str, engine: str) -> None:
    twin, expected = _pair(backend, engine, nonfinite="skip", schedule=_COSINE)
    for step, value in enumerate((math.nan, math.inf)):
        trials.train(twin, [step]).step(_poisoned(twin, value))
    trials.expect_close(trials.train(twin, [2]), trials.train(expected, range(3)), engine)


def _raises(backend: str, engine: str) -> None:
    twin, untouched = _pair(backend, engine, nonfinite="raise")
    try:
        twin.step(_poisoned(twin, math.nan))
    except NonFiniteError:
        return trials.expect_close(twin, untouched, engine)
    raise ConformanceError("A NaN gradient raised no NonFiniteError.")


def _flushes(backend: str, engine: str) -> None:
    twins = _pair(backend, engine, accumulate=3)
    for twin in twins:
        trials.train(twin, range(5))
        if flushed := control.flush(twin.optimizer, state=twin.state, params=twin.model):
            twin.model, twin.state = flushed
        trials.train(twin, range(5, 8))
    trials.expect_close(*twins, engine)


def _follows_a_metric(backend: str, engine: str) -> None:
    twins = _pair(backend, engine, schedule={"name": "plateau", "patience": 0, "factor": 0.5})
    for twin in twins:
        for step, metric in enumerate((3.0, 2.0, 2.5, 2.5, 1.0)):
            trials.train(twin, [step]).report_metric(metric)
    trials.expect_close(*twins, engine)


def _reports(backend: str, engine: str) -> None:
    readings = []
    for twin in _pair(backend, engine, **_SECTIONS["accumulate"]):
        opt = twin.optimizer
        count, rates, norms = (control.add_observer(opt, n) for n in ("count", "lr", "grad_norm"))
        state = trials.train(twin, range(5)).state
        last = control.current_lr(opt, state=state), control.grad_norm(opt, state=state)
        reading: list[Any] = [count.count, *rates.values, *norms.values, *last]
        readings.append(reading)
    got, wanted = readings
    if len(got) != len(wanted) or None in got or not np.allclose(got, wanted, rtol=1e-5):
        raise ConformanceError(f"Count, rates and norms are {got}, and should be {wanted}.")


def _times(backend: str, engine: str) -> None:
    twin = _pair(backend, engine)[0]
    timer = control.add_observer(twin.optimizer, "time")
    trials.train(twin, [0])
    if not timer.average_time() > 0:
        raise ConformanceError("The time observer measured nothing.")


def _fuses(backend: str, engine: str) -> None:
    wanted = "fused" if "engine: fused" in trials.lacks(backend) else engine
    twin = trials.train(_pair(backend, wanted)[0], [0])
    used = {name for name, _ in control.engine_report(twin.optimizer).values()}
    if wanted != "auto" and (used == {"array"}) != (wanted == "array"):
        raise ConformanceError(f"engine={wanted!r} ran on {', '.join(sorted(used))}.")


_SCENES: dict[str, Callable[[str, str], None]] = {
    "nonfinite: skip": _skips,
    "nonfinite: raise": _raises,
    "flush": _flushes,
    "report_metric": _follows_a_metric,
    "observers": _reports,
    "observer: time": _times,
    "engine: fused": _fuses,
}
