"""`build`: from a name or recipe to a framework's optimizer."""

import os
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

from optfactory import lookup, registry
from optfactory.backends.declaration import Backend
from optfactory.catalogs.declaration import Catalog
from optfactory.errors import (
    ArgumentError,
    OptFactoryError,
    PluginError,
    TargetError,
    at,
    shown,
)
from optfactory.interface import OptimizerFactoryInterface
from optfactory.options import Choice
from optfactory.recipe.loading import load_recipe
from optfactory.recipe.model import POLICY_OPTIONS, Recipe
from optfactory.recipe.optimizer import parse_main_optimizer, without_capturable
from optfactory.recipe.parse import KEYS
from optfactory.rules import Rule

if TYPE_CHECKING:
    from optfactory import target_types as types
    from optfactory.backends.chainer.optimizer import Optimizer as ChainerOptimizer
    from optfactory.backends.jax.transformation import Transformation
    from optfactory.backends.keras.optimizer import RecipeOptimizer as KerasOptimizer
    from optfactory.backends.numpy.optimizer import Optimizer as NumPyOptimizer
    from optfactory.backends.pytorch.optimizer import Optimizer as TorchOptimizer

Spec: TypeAlias = str | Mapping[str, Any] | Recipe

_ENGINE = Choice("auto", choices=("auto", "fused", "array"))
_RUN_LENGTHS = ("total_steps", "steps_per_epoch")


@overload
def build(
    spec: Spec, target: Any, *, backend: Literal["pytorch", "torch"], **settings: Any
) -> "TorchOptimizer": ...
@overload
def build(
    spec: Spec, target: Any = None, *, backend: Literal["jax", "optax", "flax"], **settings: Any
) -> "Transformation": ...
@overload
def build(
    spec: Spec, target: Any = None, *, backend: Literal["keras"], **settings: Any
) -> "KerasOptimizer": ...
@overload
def build(
    spec: Spec, target: Any = None, *, backend: Literal["chainer"], **settings: Any
) -> "ChainerOptimizer": ...
@overload
def build(
    spec: Spec, target: Any, *, backend: Literal["numpy"], **settings: Any
) -> "NumPyOptimizer": ...
@overload
def build(spec: Spec, target: "types.Untyped", *, backend: None = None, **settings: Any) -> Any: ...
@overload
def build(
    spec: Spec, target: "types.TorchModule", *, backend: None = None, **settings: Any
) -> "TorchOptimizer": ...
@overload
def build(
    spec: Spec, target: "types.NumPyTarget", *, backend: None = None, **settings: Any
) -> "NumPyOptimizer": ...
@overload
def build(
    spec: Spec, target: "types.JaxTarget", *, backend: None = None, **settings: Any
) -> "Transformation": ...
@overload
def build(
    spec: Spec, target: "types.ChainerTarget", *, backend: None = None, **settings: Any
) -> "ChainerOptimizer": ...
@overload
def build(
    spec: Spec, target: "types.KerasTarget", *, backend: None = None, **settings: Any
) -> "KerasOptimizer": ...
@overload
def build(
    spec: Spec, target: "types.TorchTarget", *, backend: None = None, **settings: Any
) -> "TorchOptimizer": ...
@overload
def build(spec: Spec, target: Any, *, backend: str | None = None, **settings: Any) -> Any: ...
@overload
def build(spec: Spec, *, backend: str, **settings: Any) -> Any: ...
def build(spec: Spec, target: Any = None, *, backend: str | None = None, **settings: Any) -> Any:
    """Build an optimizer for `target`, native to its framework.

    Args:
        spec: An optimizer's name, a recipe mapping or a `Recipe`.
        target: A model, or its parameters in any form that the framework's optimizers take.
            On JAX, Keras, Chainer and MLX it may be left out, if `backend` is given.
        backend: The framework's name. By default it is inferred from the target.
        **settings: Hyperparameters, such as `lr`, which override the recipe's. Also `convention`,
            `state_dtype` (float32, bfloat16 or int8), `compensation` (int16, int8 or stochastic),
            `lazy_rows` and `engine` (auto, fused or array). On JAX, Keras and MLX, a number may be
            one of the framework's own schedules.

    Returns:
        A `torch.optim.Optimizer`, an Optax transformation, a Keras or Chainer optimizer or, for
        NumPy arrays, an object with `step(grads)`.

    Raises:
        ArgumentError: A name, hyperparameter or recipe is wrong.
        TargetError: The target cannot be optimized as given.
        PluginError: The framework or a plugin is missing.
        EngineError: The engine that was asked for cannot run here.

    Example:
        >>> opt = of.build("adamw", model, lr=3e-4)
        >>> isinstance(opt, torch.optim.Optimizer)
        True
    """
    target = _listed(target)
    recipe, engine, given, own = _resolve_for_backend(spec, settings, target, backend)
    backend = _backend_name(target, backend)
    if recipe.optimizer.declared is not None:
        adapter = registry.find("backends", backend, Backend)
        if recipe.capturable and not adapter.captures:
            raise ArgumentError(f"capturable=True is for PyTorch's CUDA graphs, not for {backend}.")
        if target is None and not adapter.binds_later:
            raise TargetError(
                f"On {backend}, an optimizer is built on its parameters. Pass the model or its "
                "parameters as build's second argument."
            )
        opt = adapter.build(recipe, target, engine, **own)
        if given:
            opt.optfactory_run.follow(given)
        return opt
    if engine != "auto":
        raise ArgumentError(f"{recipe.optimizer.name!r} is native, so it has no choice of engine.")
    builder = find_native_builder(recipe.optimizer.name, backend)
    return builder.build(target, **recipe.optimizer.options)


def _backend_name(target: Any, backend: str | None) -> str:
    if backend is not None:
        return registry.backend_name(backend)
    if target is None:
        raise TargetError(
            "Cannot tell the backend without a target. Pass a model or its parameters, or "
            "backend=, such as backend='jax'."
        )
    return infer_backend(target)


def _resolve_for_backend(
    spec: Spec, settings: dict[str, Any], target: Any, backend: str | None
) -> tuple[Recipe, str, dict[str, Any], dict[str, Any]]:
    """As `resolve`, and then the arguments that the backend translates.

    Only arrays and what the recipe refuses are offered to it, so a native optimizer keeps its own.
    """
    with suppress(ArgumentError):
        recipe, engine, given = resolve(spec, **settings)
        has_arrays = any(hasattr(x, "shape") for x in given.values())
        if recipe.optimizer.declared is None or not has_arrays:
            return recipe, engine, given, {}
    spec, settings, own = _split_own_arguments(spec, settings, target, backend)
    return *resolve(spec, **settings), own


def _split_own_arguments(
    spec: Any, settings: dict[str, Any], target: Any, backend: str | None
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The spec and settings without the arguments that the backend translates, and those."""
    try:
        adapter = registry.find("backends", _backend_name(target, backend), Backend)
    except OptFactoryError:  # The fault in the arguments is reported first.
        return spec, settings, {}
    stated = _optimizer_section(spec)
    given = {**{k: x for k, x in stated.items() if k != "name"}, **settings}
    own = {k: x for k, x in given.items() if isinstance(k, str) and adapter.translates(k, x)}
    if stated:
        kept = {k: x for k, x in stated.items() if k == "name" or not adapter.translates(k, x)}
        spec = {**spec, "optimizer": kept}
    return spec, {k: x for k, x in settings.items() if k not in own}, own


def resolve(
    spec: Spec,
    *,
    engine: str = "auto",
    state_dtype: Any = None,
    compensation: Any = None,
    lazy_rows: Any = None,
    **hyperparameters: Any,
) -> tuple[Recipe, str, dict[str, Any]]:
    """Check `build`'s spec and settings.

    Returns:
        The recipe, the engine, and the hyperparameters as they were given, which may be tensors.
    """
    with at("engine"):
        engine = _ENGINE.check(engine)
    recipe = _as_recipe(spec, dict(hyperparameters))
    for key, value in {"state_dtype": state_dtype, "compensation": compensation}.items():
        if value is not None:
            with at(key):
                recipe = recipe.with_policies([(key, POLICY_OPTIONS[key].check(value))])
                if recipe.optimizer.declared is None and recipe.features():
                    raise ArgumentError(
                        f"{recipe.optimizer.name!r} is native, and keeps its own state."
                    )
    if lazy_rows is not None:
        with at("lazy_rows"):
            recipe = replace(recipe, lazy_rows=POLICY_OPTIONS["lazy_rows"].check(lazy_rows))
            if recipe.optimizer.declared is None and recipe.lazy_rows:
                raise ArgumentError(f"{recipe.optimizer.name!r} is native, and has its own update.")
    return recipe, engine, {**_optimizer_section(spec), **hyperparameters}


def _optimizer_section(spec: Any) -> Mapping[Any, Any]:
    """The optimizer's keys as a recipe mapping gives them, before any check."""
    section = spec.get("optimizer") if isinstance(spec, Mapping) else None
    return section if isinstance(section, Mapping) else {}


def find_native_builder(name: str, backend: str) -> type[OptimizerFactoryInterface]:
    """Return the builder class of an optimizer that has no rule."""
    if ":" in name:
        builder = lookup.imported(name)
    elif (prefix := lookup.catalog_prefix(name)) is not None:
        entry = name.partition("@")[0].partition(".")[2].strip()
        builder = registry.find("catalogs", prefix, Catalog).builder(entry, backend)
    elif registry.claims(f"builders.{backend}", name):
        builder = registry.find(f"builders.{backend}", name)
    else:
        homes = sorted({e.kind.partition(".")[2] for e in registry.claims("builders", name)})
        raise ArgumentError(f"{name!r} exists only for {' and '.join(homes)}, not for {backend}.")
    if not (isinstance(builder, type) and hasattr(builder, "from_args")):
        raise PluginError(
            f"{name!r} is {shown(builder)}, which is neither a Rule nor a subclass of "
            "OptimizerFactoryInterface."
        )
    return builder


def _as_recipe(spec: Any, hyperparameters: dict[str, Any]) -> Recipe:
    suffixes = (".yaml", ".yml", ".toml", ".json")
    if isinstance(spec, os.PathLike) or (isinstance(spec, str) and spec.lower().endswith(suffixes)):
        raise ArgumentError("To build from a file, pass load_recipe(path).")
    if isinstance(spec, str):
        if "name" in hyperparameters:
            raise ArgumentError("The optimizer's name is the first argument; remove name=.")
        if hyperparameters.keys() & {*_RUN_LENGTHS, *KEYS}:
            _refuse_misplaced(lookup.find_rule(spec), hyperparameters)
        optimizer, capturable = parse_main_optimizer({"name": spec, **hyperparameters}, True)
        return Recipe(optimizer, capturable=capturable)
    if isinstance(spec, Mapping):
        overrides = {}
        if "convention" in hyperparameters:
            overrides["optimizer.convention"] = hyperparameters.pop("convention")
        # With these the recipe loads, and its rule says whether they are misplaced.
        lengths: dict[str, Any] = {name: hyperparameters.get(name) for name in _RUN_LENGTHS}
        spec = load_recipe(spec, overrides=overrides, **lengths)
    if not isinstance(spec, Recipe):
        raise ArgumentError(f"Expected a name, a recipe mapping or a Recipe, got {shown(spec)}.")
    optimizer = spec.optimizer
    _refuse_misplaced(optimizer.declared, hyperparameters)
    if hyperparameters.pop("convention", optimizer.convention) != optimizer.convention:
        raise ArgumentError(
            "A loaded recipe has its defaults filled in. Choose the convention when loading: "
            "overrides=['optimizer.convention=...']."
        )
    if optimizer.declared is None:
        return replace(spec, optimizer=optimizer.with_options(hyperparameters))
    given, asked = without_capturable(hyperparameters)
    optimizer = optimizer.with_options(optimizer.normalise(given))
    return replace(
        spec, optimizer=optimizer, capturable=spec.capturable if asked is None else asked
    )


def _refuse_misplaced(rule: Rule | None, given: Mapping[str, Any]) -> None:
    """Point a recipe's setting to its place, unless the optimizer has an argument called so."""
    for name in (*_RUN_LENGTHS, *KEYS):
        if rule and name in given and name not in rule.spellings:
            place = (
                f"a recipe's key: build({{'optimizer': ..., {name!r}: ...}}, target)"
                if name in KEYS
                else f"an argument of load_recipe: build(load_recipe(recipe, {name}=...), target)"
            )
            raise ArgumentError(f"{name!r} is no hyperparameter. It is {place}.")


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
    first = target[0] if isinstance(target, list | tuple) and target else None
    if isinstance(first, Mapping) and isinstance(first.get("params"), list) and not first["params"]:
        return "pytorch"  # Only its groups may all be empty.
    if isinstance(target, list | tuple | Mapping) and not target:
        raise TargetError("The target holds no parameters. Was its generator already used up?")
    raise TargetError(
        f"Cannot tell the backend from a target of type {type(target).__name__}. Pass a model "
        f"or its parameters, and if needed backend= one of {', '.join(installed)}."
    )
