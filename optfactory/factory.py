"""`build` and `dynamic_import_optimizer`: from a name or recipe to a framework's optimizer."""

import os
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from dataclasses import fields, is_dataclass, replace
from typing import Any

from optfactory import lookup, registry
from optfactory.backends import Backend
from optfactory.builder import OptimizerFactoryInterface, rule_builder
from optfactory.errors import ArgumentError, TargetError, as_text, at, shown
from optfactory.options import Choice
from optfactory.recipe.loading import load_recipe
from optfactory.recipe.model import POLICY_OPTIONS, Recipe
from optfactory.recipe.optimizer import parse_optimizer
from optfactory.recipe.parse import KEYS

_ENGINE = Choice("auto", choices=("auto", "fused", "array"))


def dynamic_import_optimizer(name: str, backend: str) -> type[OptimizerFactoryInterface]:
    """Return the builder class for a registered name, a catalog name or `module:Class`."""
    backend = registry.backend_name(backend)
    if not isinstance(name, str):
        raise ArgumentError(f"Expected an optimizer's name, such as 'adam', got {shown(name)}.")
    rule = lookup.find_rule(name)
    if rule is None:
        builder: type[OptimizerFactoryInterface] = lookup.find_native_builder(name, backend)
        return builder
    registry.find("backends", backend, Backend)
    return rule_builder(name, backend, rule)


def build(
    spec: str | Mapping[str, Any] | Recipe,
    target: Any,
    *,
    backend: str | None = None,
    engine: str = "auto",
    state_dtype: Any = None,
    **hyperparameters: Any,
) -> Any:
    """Build an optimizer for `target`, native to its framework.

    `spec` is an optimizer's name, a recipe mapping or a `Recipe`; `hyperparameters` override it.
    `backend` is inferred from the target unless given. `engine` is auto, fused or array.
    `state_dtype` overrides the recipe's: float32, bfloat16 or int8.
    """
    with at("engine"):
        engine = _ENGINE.check(engine)
    try:
        recipe = _as_recipe(spec, dict(hyperparameters))
    except ArgumentError as error:
        _explain_misplaced(hyperparameters, str(error))
        raise
    if state_dtype is not None:
        with at("state_dtype"):
            name = getattr(state_dtype, "__name__", as_text(state_dtype)).removeprefix("torch.")
            recipe = replace(recipe, state_dtype=POLICY_OPTIONS["state_dtype"].check(name))
            if recipe.optimizer.declared is None and recipe.features():
                raise ArgumentError(
                    f"{recipe.optimizer.name!r} is native, and keeps its own state."
                )
    target = _listed(target)
    backend = infer_backend(target) if backend is None else registry.backend_name(backend)
    if recipe.optimizer.declared is not None:
        opt = registry.find("backends", backend, Backend).build(recipe, target, engine)
        if hyperparameters:
            opt.optfactory_run.follow(hyperparameters)
        return opt
    if engine != "auto":
        raise ArgumentError(f"{recipe.optimizer.name!r} is native, so it has no choice of engine.")
    builder = lookup.find_native_builder(recipe.optimizer.name, backend)
    return builder.build(target, **recipe.optimizer.options)


def _as_recipe(spec: Any, hyperparameters: dict[str, Any]) -> Recipe:
    suffixes = (".yaml", ".yml", ".toml", ".json")
    if isinstance(spec, os.PathLike) or (isinstance(spec, str) and spec.lower().endswith(suffixes)):
        raise ArgumentError("To build from a file, pass load_recipe(path).")
    if isinstance(spec, str):
        if "name" in hyperparameters:
            raise ArgumentError("The optimizer's name is the first argument; remove name=.")
        return Recipe(parse_optimizer({"name": spec, **hyperparameters}, allow_imports=True)[0])
    if isinstance(spec, Mapping):
        if "convention" in hyperparameters:
            convention = {"optimizer.convention": hyperparameters.pop("convention")}
            spec = load_recipe(spec, overrides=convention)
        else:
            spec = load_recipe(spec)
    if not isinstance(spec, Recipe):
        raise ArgumentError(f"Expected a name, a recipe mapping or a Recipe, got {shown(spec)}.")
    optimizer = spec.optimizer
    if hyperparameters.pop("convention", optimizer.convention) != optimizer.convention:
        raise ArgumentError(
            "A loaded recipe has its defaults filled in. Choose the convention when loading: "
            "overrides=['optimizer.convention=...']."
        )
    values = optimizer.normalise(hyperparameters) if optimizer.declared else hyperparameters
    return replace(spec, optimizer=optimizer.with_options(values))


def _explain_misplaced(given: Mapping[str, Any], complaint: str) -> None:
    """These names are refused only here, since some optimizers have arguments called so."""
    for name in ("total_steps", "steps_per_epoch", *KEYS):
        signs = f"Unknown argument {name!r}", f"{name}= when loading"
        if name in given and any(sign in complaint for sign in signs):
            place = (
                f"a recipe's key: build({{'optimizer': ..., {name!r}: ...}}, target)"
                if name in KEYS
                else f"an argument of load_recipe: build(load_recipe(recipe, {name}=...), target)"
            )
            raise ArgumentError(f"{name!r} is no hyperparameter. It is {place}.") from None


def _listed(target: Any) -> Any:
    """Turn generators of parameters into lists, so that looking at them uses nothing up."""
    if isinstance(target, dict) and isinstance(target.get("params"), Iterator):
        return target | {"params": list(target["params"])}
    if isinstance(target, Iterator | ItemsView) or type(target) in (list, tuple):
        items = [_listed(item) if isinstance(item, dict) else item for item in target]
        return tuple(items) if isinstance(target, tuple) else items
    return target


def infer_backend(target: Any) -> str:
    """The backend named after the package that defines the target, or else its first leaf."""
    installed = registry.list_backends()
    pending, seen = [target], set()
    while pending:
        node = pending.pop()
        for cls in type(node).__mro__:
            package = cls.__module__.partition(".")[0]
            if (name := registry.BACKEND_ALIASES.get(package, package)) in installed:
                return name
        if id(node) not in seen and isinstance(node, Mapping | list | tuple | set | ValuesView):
            seen.add(id(node))
            if isinstance(node, Mapping):  # In a group dict, only the parameters tell.
                node = [node["params"]] if "params" in node else node.values()
            pending += reversed(list(node))
        elif id(node) not in seen and is_dataclass(node):
            seen.add(id(node))
            pending += [getattr(node, field.name, None) for field in reversed(fields(node))]
    if isinstance(target, list | tuple | Mapping) and not target:
        raise TargetError("The target holds no parameters. Was its generator already used up?")
    raise TargetError(
        f"Cannot tell the backend from a target of type {type(target).__name__}. Pass a model "
        f"or its parameters, and if needed backend= one of {', '.join(installed)}."
    )
