"""What every wrapper must do, around each kind of rule."""

from collections.abc import Iterable, Iterator
from functools import partial

from optfactory.recipe.loading import load_recipe
from optfactory.testing.conformance import trials
from optfactory.testing.conformance.compact import expect_compact_agreement
from optfactory.testing.conformance.rules import ALWAYS, chosen_backends, each_variant, other_values
from optfactory.testing.conformance.trials import Check, Spec

_DECAYED = {"lr": 0.01, "weight_decay": 0.1}
_RULES = ("adamw", "lamb", "muon")
"""One is elementwise, one takes sums, and one works on matrices and has a fallback."""


def wrapper_checks(
    name: str, backends: Iterable[str] | None = None, options: Spec | None = None
) -> list[Check]:
    """Return the checks of a wrapper, on these backends or else on every one that imports."""
    section = {"name": name, **(options or {})}
    # Wrong options are the caller's fault, not the wrapper's.
    (spec,) = load_recipe(_around("adamw", section), allow_imports=True).wrap

    def variants() -> Iterator[tuple[str, Spec]]:
        for rule in _RULES:
            yield f"around {rule}", _around(rule, section)
        for key, option in spec.wrapper.options.items():
            for value in other_values(option):
                yield f"{key}={value}", _around("adamw", {**section, key: value})

    def agrees(backend: str) -> None:
        for rule in _RULES:
            recipe = load_recipe(spec := _around(rule, section), allow_imports=True)
            for engine in trials.engines(backend, recipe.rule_of(recipe.optimizer).fusable):
                trials.expect_agreement(backend, spec, engine)

    compact = partial(expect_compact_agreement, {"optimizer": "adam", "wrap": section})
    return [
        *(Check(f"{name} {x}", partial(each_variant, variants, run)) for x, run in ALWAYS.items()),
        Check(f"{name} trains alike with bfloat16 and int8 state", compact),
        *(
            Check(f"{name} agrees with float64 and resumes on {backend}", partial(agrees, backend))
            for backend in chosen_backends(backends)
        ),
    ]


def _around(rule: str, section: Spec) -> Spec:
    return {"optimizer": {"name": rule, **_DECAYED}, "wrap": [section]}
