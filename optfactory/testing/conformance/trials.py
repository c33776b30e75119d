"""Train a twin on a fixed stream of gradients, and compare it with NumPy in float64."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import numpy as np

from optfactory import registry
from optfactory.backends import Backend
from optfactory.control import run_of
from optfactory.errors import EngineError, OptFactoryError, OptFactoryWarning
from optfactory.recipe.loading import load_recipe
from optfactory.state import load_state, save_state
from optfactory.testing.twins.architecture import Architecture, Arrays
from optfactory.testing.twins.twin import Twin, make_twin, twin_class

Spec: TypeAlias = Mapping[str, Any]

STEPS = 8
SAVED_AT = 5
"""Inside a window of 2, 3 or 4 micro-batches."""
TOLERANCE = 3e-4
"""Of each tensor's movement. A traced float32 holds `1 - 0.9999` to 2e-4."""
_SCALES = (1.0, 1e-1, 1e-3, 1.0, 1e-7, 1e-2)


class ConformanceError(OptFactoryError, AssertionError):
    """A rule or backend does not behave as the others do."""


@dataclass(frozen=True)
class Check:
    """One named check. Calling it raises `ConformanceError` if it fails."""

    name: str
    run: Callable[[], None]

    def __str__(self) -> str:
        return self.name

    def __call__(self) -> None:
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore", OptFactoryWarning)
                self.run()
        except ConformanceError:
            raise
        except Exception as error:
            message = f"{type(error).__name__}: {str(error).rstrip('.')}.{_advice(error)}"
            raise ConformanceError(message + _place(error)) from error


def _advice(error: Exception) -> str:
    if isinstance(error, ZeroDivisionError):
        return " Both sides of xp.where are evaluated: keep the divisor from 0 with xp.maximum."
    return " A rule must change no array in place." if "read-only" in str(error) else ""


def _place(error: BaseException) -> str:
    """The innermost line that belongs to the plugin: not to optfactory, Python or a framework."""
    frameworks = (*registry.list_backends(), *registry.BACKEND_ALIASES)
    others = {"optfactory", "numba", *frameworks, *sys.stdlib_module_names}
    if error.__cause__ and (place := _place(error.__cause__)):
        return place
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "optfactory").partition(".")[0] not in others:
            return f" At {frame.f_code.co_filename}, line {line}."
    return ""


def lacks(backend: str) -> Mapping[str, str]:
    """The features that a backend says it refuses."""
    declared: Backend = registry.find("backends", backend, Backend)
    return declared.lacks


def require(backend: str) -> None:
    """Raise unless the backend and its twin both load."""
    lacks(backend)
    twin_class(backend)


def engines(backend: str, fusable: bool) -> list[str]:
    """The engines that must work on this backend."""
    fuses = fusable and "engine: fused" not in lacks(backend) and find_spec("numba")
    return ["array", "fused"] if fuses else ["auto"]


def architecture_for(backend: str) -> Architecture:
    """A convolution if the backend's twin has one, since layouts differ most there."""
    models = twin_class(backend).models
    return Architecture.sample(next((m for m in ("conv", "mlp") if m in models), "linear"))


def start(
    backend: str, spec: Spec, engine: str, architecture: Architecture, dtype: str = "float32"
) -> Twin:
    """A twin with its first weights and a fresh optimizer."""
    twin = make_twin(backend, architecture, dtype=dtype)
    twin.build(load_recipe(spec, allow_imports=True), engine=engine)
    return twin


def reference(spec: Spec, architecture: Architecture) -> Twin:
    """The twin that others are compared with."""
    return start("numpy", spec, "array", architecture, "float64")


def gradients(twin: Twin, step: int) -> Arrays:
    """The gradients of one step, which float32 holds exactly.

    Some are tiny, since a misplaced epsilon shows only near it. A matrix rule gets none of those:
    its floors may come from `xp.resolution`, and so rightly differ from float64's.
    """
    random = np.random.default_rng(step)
    floor = 0.0 if run_of(twin.optimizer).recipe.optimizer.rule.elementwise else 1e-3
    return {
        name: (max(scale, floor) * random.normal(size=shape)).astype("float32")
        for scale, (name, shape) in zip(cycle(_SCALES), twin.architecture.shapes().items())
    }


def train(twin: Twin, steps: Iterable[int] = range(STEPS)) -> Twin:
    """Step a twin with these steps' gradients."""
    for step in steps:
        twin.step(gradients(twin, step))
    return twin


def expect_close(twin: Twin, expected: Twin, what: str) -> None:
    """Each tensor must have moved as in float64, but for the rounding of the weights."""
    _expect_close(twin, twin.weights(), expected.weights(), what)


def _expect_close(twin: Twin, got: Arrays, expected: Arrays, what: str) -> None:
    first = twin.architecture.draw_weights()
    for name, wanted in expected.items():
        moved, gap = np.linalg.norm(wanted - first[name]), np.linalg.norm(got[name] - wanted)
        rounding = STEPS * 2.0**-24 * np.linalg.norm(wanted)
        if not gap <= TOLERANCE * moved + rounding:
            raise ConformanceError(
                f"{what}: {name} ends {gap:.3g} away from the float64 result, which moved it "
                f"by {moved:.3g}."
            )


def expect_agreement(backend: str, spec: Spec, engine: str) -> None:
    """A run must agree with float64, and one resumed from a file must end on the same bits."""
    architecture, what = architecture_for(backend), f"{backend}, {engine} engine"
    unbroken = train(start(backend, spec, engine, architecture), range(SAVED_AT))
    weights = unbroken.weights()
    with TemporaryDirectory() as folder:
        path = Path(folder, "state.safetensors")
        save_state(unbroken.optimizer, path, state=unbroken.state)
        wanted = train(unbroken, range(SAVED_AT, STEPS)).weights()
        # A functional optimizer holds nothing itself, so its compiled step can serve again.
        functional = unbroken.state is not None
        resumed = unbroken if functional else start(backend, spec, engine, architecture)
        resumed.load(weights)
        resumed.state = load_state(resumed.optimizer, path, state=resumed.state)
    for name, got in train(resumed, range(SAVED_AT, STEPS)).weights().items():
        if not np.array_equal(got, wanted[name], equal_nan=True):
            raise ConformanceError(
                f"{what}: a run resumed after step {SAVED_AT} ends with another {name}, so some "
                "state is not saved. Keep all of it in declared slots."
            )
    expect_close(resumed, expected := train(reference(spec, architecture)), what)
    if run_of(expected.optimizer).has_eval_weights:
        _expect_eval_weights(resumed, expected, what)


def _expect_eval_weights(twin: Twin, expected: Twin, what: str) -> None:
    before = twin.weights()
    try:
        got = twin.eval_weights()
    except EngineError:  # A backend need not put them in its model.
        return
    _expect_close(twin, got, expected.eval_weights(), f"{what}, eval_weights")
    for name, after in twin.weights().items():
        if not np.array_equal(after, before[name], equal_nan=True):
            raise ConformanceError(f"{what}: leaving eval_weights did not bring back {name}.")
