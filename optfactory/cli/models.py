"""Find the parameters of the model that `explain --model` names, and how a recipe treats them."""

import math
import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from optfactory import factory, registry
from optfactory.backends import Backend
from optfactory.core.bound_rule import ACCUMULATION, bind_rule
from optfactory.core.contract import outline
from optfactory.errors import ArgumentError
from optfactory.recipe.groups import Group, assign_groups, members
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.stacks import with_structure
from optfactory.testing import MODELS, Architecture

_BYTES = {"int8": 1, "int16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def read_model(reference: str) -> list[ParameterInfo]:
    """List the parameters of a twin, of a safetensors file, or of `module:object`."""
    if reference.lower() in MODELS:
        return Architecture.sample(reference).parameters()
    is_file = reference.lower().endswith(".safetensors")
    if not is_file and ":" not in reference:
        raise ArgumentError(
            f"Cannot tell what model {reference!r} is. Give module:function, file.py:function, "
            f"a .safetensors file, or a twin: {', '.join(MODELS)}."
        )
    try:
        if is_file:
            return _read_shapes(reference)
        model = _import_model(reference)
    except Exception as error:
        raise ArgumentError(
            f"Cannot load the model {reference!r}: {type(error).__name__}: {error}"
        ) from error
    backend: Backend = registry.find("backends", factory.infer_backend(model), Backend)
    return backend.describe(model)


def _read_shapes(path: str) -> list[ParameterInfo]:
    from safetensors import safe_open

    weights: Any = safe_open(path, "np")
    return [ParameterInfo(k, tuple(weights.get_slice(k).get_shape())) for k in weights.keys()]


def _import_model(reference: str) -> Any:
    home, _, name = reference.rpartition(":")
    # As when Python itself runs a script or module, its neighbours can be imported.
    is_script = home.endswith(".py")
    sys.path.insert(0, os.fspath(Path(home).parent.resolve()) if is_script else os.getcwd())
    found = runpy.run_path(home)[name] if is_script else registry.import_object(reference)
    # A model is callable too, but has no name of its own.
    model = found() if hasattr(found, "__qualname__") else found
    return list(model) if isinstance(model, Iterator) else model


def group_facts(recipe: Recipe, infos: Sequence[ParameterInfo], dtype: str) -> dict[str, Any]:
    """Each group's parameters and settings, and the bytes of state for weights of this dtype."""
    infos = with_structure(recipe, infos)
    groups = assign_groups(recipe, infos)
    base = recipe.optimizer.options
    listed = []
    for group, positions in members(groups).items():
        own = [infos[position] for position in positions]
        listed.append(
            {
                "optimizer": group.optimizer.name,
                "options": group.options(base, base["lr"]),
                **_sizes(own),
                "state_bytes": sum(_state_bytes(recipe, group, info, dtype) for info in own),
            }
        )
    return {
        "groups": listed,
        "frozen": _sizes([info for info, group in zip(infos, groups, strict=True) if not group]),
        "uninitialised": [info.name for info in infos if info.shape is None],
        "dtype": dtype,
        "state_bytes": sum(group["state_bytes"] for group in listed),
    }


def _sizes(infos: Sequence[ParameterInfo]) -> dict[str, Any]:
    values = sum(math.prod(info.shape) for info in infos if info.shape is not None)
    return {"parameters": [info.name for info in infos], "values": values}


def _state_bytes(recipe: Recipe, group: Group, info: ParameterInfo, dtype: str) -> int:
    """Counters are left out: their size is each backend's choice, and slight."""
    if (shape := info.canonical_shape) is None:
        return 0
    bound = bind_rule(
        recipe.with_policies(group.policies), group.optimizer, scheduled=group.scheduled(recipe)
    )
    outline(bound)
    slots = bound.slots(dtype) | (ACCUMULATION.slots(dtype) if recipe.accumulate > 1 else {})
    shapes = [(x.shape(shape, info.stack), x.dtype) for x in slots.values() if not x.scalar]
    return sum(math.prod(own) * _BYTES[stored] for own, stored in shapes if own is not None)
