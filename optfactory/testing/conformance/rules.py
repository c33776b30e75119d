"""What every rule must do."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from optfactory import lookup, registry
from optfactory.backends.traced import ArrayFunctions, TracedUpdate, adjustable
from optfactory.errors import ArgumentError, OptFactoryError, at
from optfactory.options import Choice, Switch
from optfactory.recipe.loading import load_recipe
from optfactory.rules import Rule
from optfactory.testing.conformance import trials
from optfactory.testing.conformance.trials import Check, ConformanceError, Spec
from optfactory.testing.twins.architecture import Architecture
from optfactory.testing.twins.twin import make_twin, twin_class

_NUMPY = ArrayFunctions(np, astype=np.asarray, permute_dims=np.transpose)


def usable_backends() -> tuple[list[str], dict[str, str]]:
    """Return the backends that can be checked here, and for each of the others the reason."""
    usable, unusable = [], {}
    for backend in registry.list_backends():
        try:
            trials.lacks(backend)
            twin_class(backend)
            usable.append(backend)
        except OptFactoryError as error:
            unusable[backend] = str(error)
    return usable, unusable


def usable_rules() -> Iterator[str]:
    """The installed rules, but for broken ones: those say nothing about a backend."""
    for name in registry.names("optimizers"):
        with suppress(OptFactoryError):
            if lookup.find_rule(name):
                yield name


def rule_checks(name: str, backends: Iterable[str] | None = None) -> list[Check]:
    """Return the checks of a rule, on these backends or else on every one that imports."""
    rule = declared_rule(name)
    each = partial(_each_variant, name, rule)
    chosen = usable_backends()[0] if backends is None else map(registry.backend_name, backends)
    return [
        Check(f"{name} traces, with each switch and convention", partial(each, _traces)),
        Check(f"{name} stays finite on a zero gradient", partial(each, _stays_finite)),
        Check(f"{name} descends a quadratic", partial(_descends, name)),
        *(agreement_check(name, backend) for backend in chosen),
    ]


def declared_rule(name: str) -> Rule:
    rule = lookup.find_rule(name)
    if rule is None:
        raise ArgumentError(f"{name!r} is native to one backend, so it has no rule to check.")
    return rule


def agreement_check(name: str, backend: str) -> Check:
    """The check that a rule agrees with float64, and resumes, on each of a backend's engines."""
    rule = declared_rule(name)

    def run() -> None:
        for engine in trials.engines(backend, rule.elementwise):
            trials.expect_agreement(backend, _busy(name, rule), engine)

    return Check(f"{name} agrees with float64 and resumes on {backend}", run)


def _busy(name: str, rule: Rule, **changes: Any) -> Spec:
    """The rule with its decay and optional state in use, at a rate that outweighs rounding."""
    options = {"lr": max(rule.options["lr"].default, 0.01)}
    options |= {"weight_decay": 0.1} if "weight_decay" in rule.numbers else {}
    for slot in rule.state.values():
        if slot.when in rule.numbers and not rule.options[slot.when].default:
            options[slot.when] = 0.5
    return {"optimizer": {"name": name, **options, **changes}}


def _variants(name: str, rule: Rule) -> Iterator[tuple[str, Spec]]:
    yield "defaults", {"optimizer": name}
    yield "all state in use", _busy(name, rule)
    for key, option in rule.options.items():
        others: Iterable[Any] = option.choices if isinstance(option, Choice) else ()
        for value in [not option.default] if isinstance(option, Switch) else others:
            yield f"{key}={value}", _busy(name, rule, **{key: value})
    for convention in rule.conventions:
        spec = _busy(name, rule.under(convention), convention=convention)
        yield f"convention={convention}", spec


def _each_variant(name: str, rule: Rule, run: Callable[[Spec], None]) -> None:
    for variant, spec in _variants(name, rule):
        with at(source=variant):
            Check(variant, partial(run, spec))()


def _traces(spec: Spec) -> None:
    """Run the rule as JAX would, with no value to look at, but in NumPy and so without JAX."""
    architecture = Architecture.sample("conv")
    recipe, twin = load_recipe(spec, allow_imports=True), make_twin("numpy", architecture)
    expected, params = trials.reference(spec, architecture), list(twin.model.values())
    infos = registry.find("backends", "numpy").describe(twin.model)
    update = TracedUpdate(recipe, infos, ["float32"] * len(params), _NUMPY)
    state = {key: np.full(s.shape, s.initial, s.dtype) for key, s in update.specs.items()}
    numbers = {key: np.array(value, "float32") for key, value in adjustable(recipe).items()}
    for index in range(trials.STEPS):
        grads = list(trials.gradients(expected, index).values())
        increments, state, *_ = update(grads, params, state, numbers)
        params = [param + change for param, change in zip(params, increments, strict=True)]
    twin.load(dict(zip(twin.model, params, strict=True)))
    trials.expect_close(twin, trials.train(expected), "traced")


def _stays_finite(spec: Spec) -> None:
    architecture = Architecture.sample("mlp")
    zeros = {key: np.zeros(shape) for key, shape in architecture.shapes().items()}
    for weights in (architecture.draw_weights(), zeros):
        twin = trials.start("numpy", spec, "array", architecture)
        twin.load(weights)
        for _ in range(3):
            twin.step(zeros)
        # A last, ordinary step shows a NaN that so far is only in the state.
        for key, array in trials.train(twin, [0]).weights().items():
            if not np.isfinite(array).all():
                raise ConformanceError(f"Zero gradients made {key} NaN or infinite.")


def _descends(name: str) -> None:
    architecture = Architecture.sample("mlp")
    twin, goal = trials.reference({"optimizer": name}, architecture), architecture.draw_weights(1)
    losses = []
    for _ in range(50):
        errors = {key: array - goal[key] for key, array in twin.weights().items()}
        losses.append({key: np.sum(error**2) / 4 for key, error in errors.items()})
        twin.step({key: error / 2 for key, error in errors.items()})
    for key, first in losses[0].items():
        if not losses[-1][key] < first:
            raise ConformanceError(
                f"With its defaults, the loss of {key} went from {first:.4g} to "
                f"{losses[-1][key]:.4g}. The increment is added to the weight: is its sign right?"
            )
