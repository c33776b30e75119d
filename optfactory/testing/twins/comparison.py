"""Train twins under one recipe, and judge whether they stay together."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from optfactory import registry
from optfactory.errors import ArgumentError, OptFactoryError, at
from optfactory.options import Choice, Count
from optfactory.recipe.model import Recipe
from optfactory.testing.twins.architecture import Architecture, Arrays
from optfactory.testing.twins.fitting import fit_recipe, remarks_on_groups
from optfactory.testing.twins.twin import Twin, make_twin, twin_class

Progress: TypeAlias = Callable[[Sequence[Any], str], Iterable[Any]]

TOLERANCE = {"float64": 1e-8, "float32": 1e-4}
"""How far twins may differ, as a share of the farthest that any weight moved."""


@dataclass
class Outcome:
    """One backend's run. `difference` is its largest weight difference from the reference.

    `verdict` is `reference`, `agrees`, `parts`, or `rounding`: the runs drifted apart, yet the
    models have the same gradients and the optimizers, given the same gradients, the same weights
    as far as rounding lets them.
    """

    dtype: str
    losses: list[float]
    difference: float
    allowed: float
    verdict: str


@dataclass
class Comparison:
    """Each backend's outcome, starting with the reference, and why any other was left out."""

    outcomes: dict[str, Outcome]
    left_out: dict[str, str]
    remarks: list[str]
    moved: float

    @property
    def agree(self) -> bool:
        return all(outcome.verdict != "parts" for outcome in self.outcomes.values())


@dataclass
class _Training:
    twin: Twin
    recipe: Recipe
    engine: str
    losses: list[float] = field(default_factory=list)
    gradients: list[Arrays] = field(default_factory=list)

    def start(self, weights: Arrays) -> None:
        self.twin.load(weights)
        self.twin.build(self.recipe, engine=self.engine)

    def step(self, index: int, gradients: Arrays) -> None:
        self.twin.step(gradients)
        follows_metric = any(x.spec.schedule.report for x in self.recipe.all_schedules.values())
        if follows_metric and (index + 1) % self.recipe.accumulate == 0:
            self.twin.report_metric(1.0)  # A metric that never improves brings on every drop.


def compare_twins(
    recipe: Recipe,
    architecture: Architecture | str = "mlp",
    *,
    backends: Sequence[str] = (),
    steps: int = 30,
    dtype: str = "float64",
    engine: str = "auto",
    seed: int = 0,
    progress: Progress = lambda items, label: items,
) -> Comparison:
    """Train twins from the same weights, on the same batches, for `steps` updates.

    Each of `backends` must run. Without any, every backend that can run does. A twin that lacks
    `dtype` trains in its own best.
    """
    if not isinstance(architecture, Architecture):
        architecture = Architecture.sample(architecture)
    with at("steps"):
        steps = Count(1, low=1).check(steps)
    with at("dtype"):
        dtype = Choice("", choices=tuple(TOLERANCE)).check(dtype)
    if recipe.optimizer.declared is None:
        raise ArgumentError(f"{recipe.optimizer.name!r} is native, so no other backend has it.")
    start = architecture.draw_weights(seed)
    trainings, counts, errors = {}, {}, {}
    names = [registry.backend_name(name) for name in backends]
    everyone = sorted(
        registry.list_backends(), key=lambda name: (name != "pytorch", name != "numpy")
    )
    for name in progress(list(dict.fromkeys(names or everyone)), "Loading frameworks"):
        try:
            dtypes = twin_class(name).dtypes
            twin = make_twin(name, architecture, dtype=dtype if dtype in dtypes else dtypes[-1])
            fitted, selected = fit_recipe(recipe, twin)
            if obstacle := twin.obstacle(fitted):
                raise ArgumentError(f"The {name} twin cannot be compared. {obstacle}")
            training = _Training(twin, fitted, engine)
            training.start(start)
            trainings[name], counts[name] = training, selected
        except OptFactoryError as error:
            if backends:
                raise
            errors[name] = _reason(error)
    if not trainings:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in errors.items())
        raise ArgumentError(f"No backend can run this comparison.{reasons}")
    for name, training in trainings.items():
        for index in progress(range(steps * recipe.accumulate), f"Training on {name}"):
            loss, gradients = training.twin.gradients(*architecture.draw_batch(seed + index))
            training.losses.append(loss)
            training.gradients.append(gradients)
            training.step(index, gradients)
    outcomes, moved = _judge(trainings, start, progress)
    return Comparison(outcomes, errors, remarks_on_groups(counts), moved)


def _reason(error: OptFactoryError) -> str:
    cause = error.__cause__
    missing = cause.name if isinstance(cause, ModuleNotFoundError) else None
    return f"{missing} is not installed." if missing and "." not in missing else str(error)


def _judge(
    trainings: dict[str, _Training], start: Arrays, progress: Progress
) -> tuple[dict[str, Outcome], float]:
    trainings = dict(sorted(trainings.items(), key=lambda pair: pair[1].twin.dtype != "float64"))
    reference = next(iter(trainings.values()))
    goal, updates = reference.twin.weights(), len(reference.losses) // reference.recipe.accumulate
    moved = float(_gaps(goal, start).max())
    if not math.isfinite(moved):
        raise ArgumentError(
            f"Training diverged on {reference.twin.backend}, so there is nothing to compare. "
            "Lower the rate, as with optimizer.lr=1e-3."
        )
    outcomes = {}
    for name, training in trainings.items():
        dtype = training.twin.dtype
        # Each update also rounds the weight itself, however little it moves.
        rounding = updates * float(np.finfo(dtype).eps) * max(_largest(goal), _largest(start))
        allowed = TOLERANCE.get(dtype, TOLERANCE["float32"]) * moved + rounding
        difference = float(_gaps(training.twin.weights(), goal).max())
        verdict = "reference" if training is reference else "agrees"
        if not difference <= allowed:
            replayed = _replay(training, reference.gradients, start, progress)
            harmless = _same_model(training, reference) and (
                _close(replayed, goal, allowed, dtype)
                or _gaps(replayed, goal).max() <= 10 * _unrest(reference, goal, start, dtype)
            )
            verdict = "rounding" if harmless else "parts"
        losses = np.reshape(training.losses, (updates, -1)).mean(1).tolist()
        outcomes[name] = Outcome(dtype, losses, difference, allowed, verdict)
    return outcomes, moved


def _replay(training: _Training, given: list[Arrays], start: Arrays, progress: Progress) -> Arrays:
    """Train again on given gradients, so that rounding cannot feed back through them."""
    training.start(start)
    label = f"Rerunning {training.twin.backend} on the reference's gradients"
    for index, gradients in enumerate(progress(given, label)):
        training.step(index, gradients)
    return training.twin.weights()


def _unrest(reference: _Training, goal: Arrays, start: Arrays, dtype: str) -> float:
    """How far one rounding of each gradient moves the reference itself.

    SOAP scales a direction that holds only rounding errors up to a whole step.
    """
    rng, eps = np.random.default_rng(0), float(np.finfo(dtype).eps)
    nudged = [
        {name: (x + x * rng.choice([-eps, eps], x.shape)).astype(x.dtype) for name, x in g.items()}
        for g in reference.gradients
    ]
    return float(_gaps(_replay(reference, nudged, start, lambda items, _: items), goal).max())


def _same_model(training: _Training, reference: _Training) -> bool:
    own, expected = training.gradients[0], reference.gradients[0]
    allowed = 1000 * np.finfo(training.twin.dtype).eps * _largest(expected)
    return bool(_gaps(own, expected).max() <= allowed)


def _close(weights: Arrays, goal: Arrays, allowed: float, dtype: str) -> bool:
    """In float32 a sign or threshold can flip on a tie, so one weight may stray."""
    gaps = _gaps(weights, goal)
    strays = 0 if dtype == "float64" else 1
    return bool(np.isfinite(gaps).all() and np.count_nonzero(gaps > allowed) <= strays)


def _gaps(first: Arrays, second: Arrays) -> Any:
    return np.concatenate([abs(np.float64(1) * first[name] - second[name]).flat for name in first])


def _largest(arrays: Arrays) -> float:
    return max(float(abs(array).max()) for array in arrays.values())
