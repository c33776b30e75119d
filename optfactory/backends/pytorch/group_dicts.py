"""Turn the group dicts that a user gives into `param_groups`, divided by the recipe's groups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from numbers import Real
from typing import Any

from torch import Tensor

from optfactory.backends.pytorch.groups import (
    METADATA,
    NAMED,
    ONLY_WHEN_ADDED,
    PLAIN,
    native_values,
)
from optfactory.backends.pytorch.mixed_rules import group_class
from optfactory.errors import ArgumentError, at, unknown
from optfactory.options import Frozen, check_given, spelled, split_keys
from optfactory.recipe.entries import EFFECTS, GROUP_POLICIES, SELECTORS, parse_entries
from optfactory.recipe.groups import Group, assign_groups, members
from optfactory.recipe.model import POLICY_OPTIONS, Recipe
from optfactory.recipe.optimizer import OptimizerSpec
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Rule
from optfactory.rules.declaration import EXECUTION_HINTS

# `kind` and `layers` are left to users, who label groups so.
_ONLY_IN_RECIPES = {
    *("layer_decay", "schedule", "schedules", "wrap", "clip", "convention", "engine"),
    *POLICY_OPTIONS.keys() - GROUP_POLICIES.keys(),
    *SELECTORS.keys() - {"kind"},
}


def all_optional(recipe: Recipe) -> Recipe:
    """The recipe for a part of the model, in which an entry need not match anything."""
    entries = [replace(e, effects=Frozen({**e.effects, "optional": True})) for e in recipe.groups]
    return replace(recipe, groups=tuple(entries))


def without_choices(keys: dict[Any, Any]) -> dict[Any, Any]:
    """A dict less the keys that choose its groups: the dict itself if it has none."""
    rest = split_keys(keys, *ONLY_WHEN_ADDED, "use_muon", "use_fallback")[1]
    return keys if len(rest) == len(keys) else rest


def make_groups(
    recipe: Recipe,
    defaults: Mapping[Any, Any],
    dicts: Sequence[tuple[dict[Any, Any], int]],
    infos: Sequence[ParameterInfo],
    assigned: Sequence[Group | None],
) -> Iterator[tuple[dict[Any, Any], Rule, list[int], dict[str, Any]]]:
    """Divide each dict, given as its keys and its number of parameters, by the recipe's groups.

    For each part, yield the dict's keys, the rule, the positions in `infos`, and the group.
    """
    spec = recipe.optimizer
    main, known = Group(spec, frozenset(spec.options)), native_values(spec.rule, spec.options)
    with at("defaults"):
        values = spec.normalise({key: defaults[key] for key in known if key in defaults})
    changed = {name: value for name, value in values.items() if value != spec.options[name]}
    others = {k: v for k, v in defaults.items() if k not in (*known, *EXECUTION_HINTS)}
    unstated = {
        name: value
        for name, value in spec.rule.where_unstated.items()
        if values[name] == spec.rule.options[name].default and any(name in x for x, _ in dicts)
    }
    end = 0
    for index, (keys, size) in enumerate(dicts):
        start, end = end, end + size
        with at("param_groups", index):
            chosen = _reassigned(recipe, keys, infos[start:end], assigned[start:end])
            parts = members(chosen) if size and PLAIN not in keys else {main: [*range(size)]}
            for group, rows in parts.items():
                own = native_values(group.optimizer.rule, group.optimizer.options)
                made = group_class(known, own)(
                    others | _make_group(recipe, group, keys, changed | unstated)
                )
                made[METADATA]["split"] = len(parts) > 1
                if made.pop(PLAIN, False):
                    made[METADATA][PLAIN] = True
                yield keys, group.optimizer.rule, [start + row for row in rows], made


def _reassigned(
    recipe: Recipe,
    keys: Mapping[Any, Any],
    infos: Sequence[ParameterInfo],
    assigned: Sequence[Group | None],
) -> Sequence[Group | None]:
    """Apply a dict's `frozen` and `optimizer`, which act as a last entry of the recipe."""
    entry, _ = split_keys(keys, *ONLY_WHEN_ADDED)
    if "optimizer" in entry and isinstance(keys.get("lr"), Real | Tensor):
        entry["lr"] = float(keys["lr"])  # Some rules cannot take the main one's.
    # Muon's authors, and timm, mark the groups that AdamW takes in these two ways.
    fallback = recipe.optimizer.rule.fallback
    own = split_keys(keys, *fallback.own_options)[0] if fallback else {}
    if fallback and (keys.get("use_fallback") or not keys.get("use_muon", True)):
        given = fallback.given({**recipe.optimizer.options, **own})
        entry.setdefault("optimizer", fallback.section | given)
    elif "optimizer" not in entry:
        entry |= own
    if not entry:
        return assigned
    entries = all_optional(recipe).groups + parse_entries(
        [entry | {"optional": True}], recipe.optimizer, allow_imports=True
    )
    groups = assign_groups(replace(recipe, groups=entries), infos)
    # A layer's depth, and so its scale, is its place in the whole model.
    scaled = [
        replace(new, lr_scale=old.lr_scale) if old and new else new
        for old, new in zip(assigned, groups, strict=True)
    ]
    distinct = {group: group for group in scaled}
    return [distinct[group] for group in scaled]


def _split_options(
    spec: OptimizerSpec, keys: Mapping[Any, Any]
) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Split a user's group dict into checked options, and keys of their own, such as a label."""
    known = {*spec.rule.spellings, *EXECUTION_HINTS, *(["betas"] if spec.rule.betas else [])}
    foreign = {
        name
        for convention in (spec.declared or spec.rule).conventions.values()
        for name in convention.options
    }
    extras = {key: value for key, value in keys.items() if spelled(key) not in known | foreign}
    for key in extras:
        if spelled(key) in _ONLY_IN_RECIPES:
            raise ArgumentError(
                f"{key!r} has no effect in a group dict. Put it in the recipe or, if it is a key "
                "of your own, rename it."
            )
        if get_close_matches(spelled(key), known, cutoff=0.82):
            raise unknown("hyperparameter", key, spec.rule.options)
    return spec.normalise({key: keys[key] for key in keys if key not in extras}), extras


def _split_dict(
    recipe: Recipe, spec: OptimizerSpec, given: Mapping[Any, Any]
) -> tuple[dict[str, Any], dict[str, Any], dict[Any, Any]]:
    """A group dict's policies, its options for this optimizer, and the keys that are the user's."""
    policies, given = split_keys(given, *GROUP_POLICIES)
    policies = check_given(GROUP_POLICIES, policies)
    fallback = recipe.optimizer.rule.fallback
    applied = fallback.own_options if fallback and spec.name == fallback.optimizer else ()
    stated, extras = _split_options(spec, split_keys(given, *ONLY_WHEN_ADDED, *applied)[1])
    for wrapper in recipe.wrap:
        if shared := wrapper.options.keys() & map(spelled, extras):
            raise ArgumentError(
                f"{min(shared)!r} is an option of the wrapper {wrapper.name!r}, which is the same "
                "for all groups. Set it under `wrap` or, if it is a key of your own, rename it."
            )
    return policies, stated, extras


def _make_group(
    recipe: Recipe, group: Group, given: Mapping[Any, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """A group's dict without its parameters.

    The user's keys win over `defaults`, the main optimizer's values that were changed by hand, and
    those win over the recipe's.
    """
    policies, stated, extras = _split_dict(recipe, group.optimizer, given)
    policies = dict(group.policies) | policies
    own = {name: value for name, value in defaults.items() if name in group.follows} | stated
    base_lr = recipe.optimizer.options["lr"]
    in_recipe = group.options({}, base_lr)
    options = in_recipe | own
    follows, scale = group.follows - own.keys(), group.lr_scale
    if earlier := extras.pop(METADATA, None):  # The dict is an optimizer's group, already scaled.
        follows = frozenset(earlier["scheduled"]) & group.follows
        ratio = scale / (earlier.get("scale") or scale or 1)
        options["lr"] *= ratio
        inherited = earlier["lr_factor"] * ratio
        policies = earlier.get("policies", {}) | policies
    else:
        options["lr"] *= scale if "lr" in own else 1
        inherited = scale
    factor = inherited if "lr" in follows else options["lr"] / base_lr if base_lr else None
    marks, extras = split_keys(extras, "lr_scale")
    if marks.get("lr_scale") is not None:
        extras["lr_scale"] = EFFECTS["lr_scale"].check(marks["lr_scale"])
    if factor is not None:
        follows |= {"lr"}
    # A rate of the dict's own moves in proportion, and any other value of its own stays.
    ratio = scale * (options["lr"] / in_recipe["lr"] if in_recipe["lr"] and not earlier else 1.0)
    own_schedules = {
        name: (key, unit * ratio if name == "lr" else unit)
        for name, key, unit in group.own_schedules
        if name == "lr" or earlier or name not in own
    }
    metadata = {
        "optimizer": group.optimizer.name,
        "convention": group.optimizer.convention,
        "scheduled": sorted(follows & recipe.schedules.keys() - own_schedules.keys()),
        "lr_factor": factor or 0.0,
        "scale": scale,
        "from_defaults": sorted(group.follows - stated.keys()),
    }
    if own_schedules:
        metadata["own_schedules"] = own_schedules
    if policies:
        metadata["policies"] = policies
    if group.name and not (earlier and "name" in extras):
        extras["name"] = f"{extras['name']}/{group.name}" if "name" in extras else group.name
        metadata[NAMED] = True
    return {**extras, **native_values(group.optimizer.rule, options), METADATA: metadata}
