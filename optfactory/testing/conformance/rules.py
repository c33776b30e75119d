"""What every rule must do."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from optfactory import lookup, registry
from optfactory.backends.traced import TracedUpdate, adjustable
from optfactory.core.bound_rule import bind_rule
from optfactory.core.program import trace
from optfactory.engines.functional.functions import NUMPY
from optfactory.errors import ArgumentError, OptFactoryError, at
from optfactory.options import Choice, Number, Option, Switch
from optfactory.recipe.loading import load_recipe
from optfactory.recipe.optimizer import parse_optimizer
from optfactory.rules import Rule
from optfactory.testing.conformance import trials
from optfactory.testing.conformance.compact import expect_compact_agreement
from optfactory.testing.conformance.purity import expect_purity
from optfactory.testing.conformance.trials import Check, ConformanceError, Spec
from optfactory.testing.twins.architecture import Architecture
from optfactory.testing.twins.twin import make_twin

_HEAD = {"name", "convention"}
_NOT_ABOUT_STATE = {"maximize", "decoupled_weight_decay"}


def usable_backends() -> tuple[list[str], dict[str, str]]:
    """Return the backends that can be checked here, and for each of the others the reason."""
    usable, unusable = [], {}
    for backend in registry.list_backends():
        try:
            trials.require(backend)
            usable.append(backend)
        except OptFactoryError as error:
            unusable[backend] = str(error)
    return usable, unusable


def chosen_backends(backends: Iterable[str] | None) -> Iterable[str]:
    return usable_backends()[0] if backends is None else map(registry.backend_name, backends)


def usable_rules() -> Iterator[str]:
    """The installed rules that load and need no options. The rest say nothing about a backend."""
    for name in registry.names("optimizers"):
        with suppress(OptFactoryError):
            _plain(name, {})
            yield name


def rule_checks(
    name: str, backends: Iterable[str] | None = None, options: Spec | None = None
) -> list[Check]:
    """Return the checks of a rule, on these backends or else on every one that imports.

    `options` replace defaults in every check.
    """
    plain = _plain(name, options or {})
    each = partial(each_variant, partial(_variants, plain))
    checks = [
        *(Check(f"{name} {what}", partial(each, run)) for what, run in ALWAYS.items()),
        Check(f"{name} descends a quadratic", partial(_descends, {"optimizer": plain})),
    ]
    if _rule(plain).elementwise:
        compact = partial(each_variant, partial(_state_variants, plain), expect_compact_agreement)
        checks.append(Check(f"{name} trains alike with bfloat16 and int8 state", compact))
    return checks + [agreement_check(name, x, options) for x in chosen_backends(backends)]


def agreement_check(name: str, backend: str, options: Spec | None = None) -> Check:
    """The check that a rule agrees with float64, and resumes, on each of a backend's engines."""
    plain = _plain(name, options or {})

    def run() -> None:
        rule = _rule(plain)
        for engine in trials.engines(backend, rule.fusable):
            trials.expect_agreement(backend, _busy(plain), engine)

    return Check(f"{name} agrees with float64 and resumes on {backend}", run)


def _plain(name: str, options: Spec) -> Spec:
    """A recipe's optimizer section that has only the caller's options, and is known to load."""
    if lookup.find_rule(name) is None:
        raise ArgumentError(f"{name!r} is native to one backend, so it has no rule to check.")
    optimizer, stated = parse_optimizer({"name": name, **options}, allow_imports=True)
    return {key: x for key, x in optimizer.to_dict().items() if key in {*stated, *_HEAD}}


def _rule(section: Spec) -> Rule:
    return parse_optimizer(section, allow_imports=True)[0].rule


def _busy(plain: Spec) -> Spec:
    """The rule with its decay and optional state in use, at a rate that outweighs rounding."""
    rule = _rule(plain)
    wanted = {"lr": 0.01, "weight_decay": 0.1}
    wanted |= {slot.when: 0.5 for slot in rule.state.values() if slot.when}
    options = {}
    for key in wanted.keys() & set(rule.numbers) - plain.keys():
        option = rule.options[key]
        if key in ("lr", "weight_decay") or not option.default:
            with suppress(ArgumentError):
                options[key] = option.check(max(wanted[key], option.default))
    return {"optimizer": {**options, **plain}}


def _variants(plain: Spec) -> Iterator[tuple[str, Spec]]:
    yield "defaults", {"optimizer": plain}
    yield "all state in use", _busy(plain)
    rule = _rule(plain)
    for key, option in rule.options.items():
        for value in other_values(option):
            yield f"{key}={value}", _busy({**plain, key: value})
    for convention in rule.conventions:
        kept = rule.under(convention).options.keys() | _HEAD
        section = {key: value for key, value in plain.items() if key in kept}
        yield f"convention={convention}", _busy({**section, "convention": convention})


def _state_variants(plain: Spec) -> Iterator[tuple[str, Spec]]:
    """Each switch, with all optional state in use, and each convention that changes the formula.

    There is no weight decay, which would drown the gradients that are being tried.
    """
    rule = _rule(plain)
    yield "defaults", {"optimizer": plain}
    changed = [key for key, each in rule.conventions.items() if each.constants or each.options]
    for convention in (None, *changed):
        own = rule.under(convention)
        section = {key: value for key, value in plain.items() if key in own.options.keys() | _HEAD}
        section |= {"convention": convention} if convention else {}
        optional = {slot.when for slot in own.state.values() if slot.when}
        for key in sorted(optional & own.options.keys() - section.keys()):
            with suppress(ArgumentError):
                option = own.options[key]
                section[key] = option.default or option.check(0.5 if key in own.numbers else True)
        # A convention is tried with the switches that it adds.
        switches = own.options.keys() - (rule.options if convention else _NOT_ABOUT_STATE)
        others = [{key: x} for key in sorted(switches) for x in other_values(own.options[key])]
        for variant in (section | other for other in ({}, *others)):
            if variant != plain:
                shown = (f"{key}={value}" for key, value in variant.items() if key != "name")
                yield ", ".join(shown), {"optimizer": variant}


def other_values(option: Option) -> Iterable[Any]:
    """Values that may take the formula down another branch."""
    if isinstance(option, Switch):
        return [not option.default]
    if isinstance(option, Number) and option.default is None:
        with suppress(ArgumentError):
            return [option.check(0.5)]
    return option.choices if isinstance(option, Choice) else ()


def each_variant(
    variants: Callable[[], Iterable[tuple[str, Spec]]], run: Callable[[Spec], None]
) -> None:
    """Run a check on each of these named recipes, and name the one that fails."""
    for variant, spec in variants():
        with at(source=variant):
            Check(variant, partial(run, spec))()


def expect_tracing(spec: Spec) -> None:
    """Run as JAX would and record as for a kernel, with no value to look at. It needs neither."""
    architecture = Architecture.sample("conv")
    recipe, twin = load_recipe(spec, allow_imports=True), make_twin("numpy", architecture)
    expected, params = trials.reference(spec, architecture), list(twin.model.values())
    infos = registry.find("backends", "numpy").describe(twin.model)
    update = TracedUpdate(recipe, infos, ["float32"] * len(params), NUMPY)
    state = {key: np.full(s.shape, s.initial, s.dtype) for key, s in update.specs.items()}
    numbers = {key: np.array(value, "float32") for key, value in adjustable(recipe).items()}
    for index in range(trials.STEPS):
        grads = list(trials.gradients(expected, index).values())
        increments, state, *_ = update(grads, params, state, numbers)
        params = [param + change for param, change in zip(params, increments, strict=True)]
    twin.load(dict(zip(twin.model, params, strict=True)))
    trials.expect_close(twin, trials.train(expected), "traced")
    if (bound := bind_rule(recipe, recipe.optimizer)).rule.fusable:
        trace(bound, "float32")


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


def _descends(spec: Spec) -> None:
    architecture = Architecture.sample("mlp")
    twin, goal = trials.reference(spec, architecture), architecture.draw_weights(1)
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


ALWAYS = {
    "is a pure function of its declared state": expect_purity,
    "traces, with each switch and convention": expect_tracing,
    "stays finite on a zero gradient": _stays_finite,
}
"""What holds for every recipe, and needs no framework."""
