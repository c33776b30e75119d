"""Check a recipe's plain data, and turn it into a `Recipe`."""

from collections.abc import Mapping
from typing import Any

from optfactory.errors import ArgumentError, at, unknown
from optfactory.options import Frozen, check_given, spelled, split_keys, with_defaults
from optfactory.recipe.entries import parse_entries
from optfactory.recipe.model import CLIP_KINDS, CLIP_OPTIONS, POLICY_OPTIONS, Clip, Recipe
from optfactory.recipe.optimizer import OptimizerSpec, parse_main_optimizer
from optfactory.recipe.schedules.sections import parse_schedules
from optfactory.recipe.schedules.spec import RunLength
from optfactory.recipe.wrappers import parse_wrappers

SECTIONS = ("optimizer", "schedule", "schedules", "groups", "wrap", "clip")
KEYS = (*SECTIONS, *POLICY_OPTIONS, "$schema")
FILE_KEYS = {*KEYS, "optimizers"}
CLASS_KEYS = {"_target_", "_component_", "class_path", "class_name", "type"}
"""Where other tools name a class. A recipe has `name`."""


def parse_recipe(data: Any, run: RunLength, allow_imports: bool, source: str = "") -> Recipe:
    """Return the recipe that this data describes."""
    stated, rest = split_keys(data, *KEYS)
    if rest:
        key = next(iter(rest))
        with at(str(key)):
            if spelled(key) in ("lr", "learning_rate", "weight_decay", "convention"):
                raise ArgumentError(f"This key belongs to the optimizer: optimizer.{spelled(key)}.")
            raise unknown("key", key, KEYS[:-1])
    sections = {name: value for name, value in stated.items() if value is not None}
    if "optimizer" not in sections:
        raise ArgumentError("A recipe needs an optimizer, such as `optimizer: {name: adamw}`.")
    with at("optimizer"):
        optimizer, capturable = parse_main_optimizer(sections["optimizer"], allow_imports)
    if optimizer.declared is None:
        _refuse_portable_features(optimizer, sections)
        return Recipe(optimizer, source=source)
    schedules = parse_schedules(sections, lambda _: optimizer, run)
    with at("groups"):
        groups = parse_entries(sections.get("groups", ()), optimizer, allow_imports, run)
    with at("wrap"):
        wrap = parse_wrappers(sections.get("wrap", ()), allow_imports)
    with at("clip"):
        clip = _parse_clip(sections["clip"]) if "clip" in sections else None
    policies = check_given(
        POLICY_OPTIONS, {k: sections[k] for k in POLICY_OPTIONS if k in sections}
    )
    policies.setdefault("nonfinite", "skip" if clip else "allow")
    policies = with_defaults(POLICY_OPTIONS, policies)
    return Recipe(
        optimizer,
        Frozen({name: x.spec for name, x in schedules.items()}),
        groups,
        clip,
        source=source,
        wrap=wrap,
        capturable=capturable,
        **policies,
    )


def _refuse_portable_features(optimizer: OptimizerSpec, sections: Mapping[str, Any]) -> None:
    plain = Recipe(optimizer)
    for name in sorted(sections.keys() - {"optimizer", "$schema"}):
        if sections[name] != (getattr(plain, name) if name in POLICY_OPTIONS else []):
            with at(name):
                raise ArgumentError(
                    f"{optimizer.name!r} is a native optimizer, which cannot honour this. "
                    "Remove it, or name a portable optimizer."
                )


def _parse_clip(section: Any) -> Clip:
    values = check_given(
        CLIP_OPTIONS, section if isinstance(section, Mapping) else {"norm": section}
    )
    limits = {kind: values.pop(kind, None) for kind in CLIP_KINDS}
    kinds = [kind for kind, limit in limits.items() if limit is not None]
    if len(kinds) != 1:
        raise ArgumentError("Give exactly one of norm, tensor_norm, value and adaptive.")
    if kinds == ["value"] and values:
        raise ArgumentError(f"{' and '.join(values)} would have no effect on clipping by value.")
    if kinds == ["adaptive"]:
        if values.get("p", 2) != 2:
            raise ArgumentError("Adaptive clipping measures 2-norms, so it takes no other p.")
        values.setdefault("eps", 1e-3)
    return Clip(kinds[0], limits[kinds[0]], **values)
