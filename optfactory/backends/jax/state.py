"""The transformation's state, and its conversion to the engine's flat form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optfactory.backends.traced import TracedUpdate
from optfactory.errors import ArgumentError, StateError, at, unknown


class State(NamedTuple):
    """Plain containers of arrays, so that every checkpointer takes it.

    `hyperparams` holds the main optimizer's numbers for the next update, the rate as both
    `learning_rate` and `lr`. `slots` holds, for each slot, a tree like the parameters'. `shared`
    holds the rest: counters, and the slots of small leaves that are packed together.
    """

    hyperparams: dict[str, Any]
    slots: dict[str, Any]
    shared: dict[str, Any]


# Keys of `shared`. What the last update left in `hyperparams` shows what was written since.
LEFT = "left:"
CONFLICT = "schedule_overwritten"


def assemble(
    update: TracedUpdate,
    treedef: Any,
    arrays: Mapping[str, Any],
    numbers: Mapping[str, Any],
) -> State:
    """Build the state. No two leaves share a buffer, so it can be donated."""

    def own(value: Any) -> jax.Array:
        return jnp.array(value, update.wide)

    leaves: dict[str, list[Any]] = {}
    shared = {CONFLICT: arrays[CONFLICT]}
    for key, spec in update.specs.items():
        if spec.position is None:
            shared[key] = arrays[key]
        else:
            absent = [optax.MaskedNode()] * len(update.infos)
            leaves.setdefault(spec.slot, absent)[spec.position] = arrays[key]
    numbers = {**numbers, **update.scheduled(arrays)}
    shared |= {LEFT + name: own(numbers[name]) for name in ("lr", *update.recipe.schedules)}
    hyperparams = {name: own(x) for name, x in {"learning_rate": numbers["lr"], **numbers}.items()}
    return State(hyperparams, {n: treedef.unflatten(x) for n, x in leaves.items()}, shared)


def disassemble(
    update: TracedUpdate, state: State, names: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the engine's arrays, and the numbers in `names` as the caller last wrote them."""
    # Leaves, since Flax NNX boxes each array in a variable.
    shared = {key: jax.tree.leaves(box)[0] for key, box in state.shared.items()}
    arrays = {key: shared[key] for key in update.specs if key in shared}
    mirrored = sorted(
        (spec.position, key, spec.slot)
        for key, spec in update.specs.items()
        if spec.position is not None
    )
    for slot, tree in state.slots.items():
        keys = [key for _, key, own in mirrored if own == slot]
        arrays.update(zip(keys, jax.tree.leaves(tree), strict=False))
    if not all(k in arrays and jnp.shape(arrays[k]) == s.shape for k, s in update.specs.items()):
        raise StateError("This state was not made by this transformation's init, for this tree.")
    numbers = _numbers(state.hyperparams, [*names, "learning_rate"], update.wide)
    alias = numbers.pop("learning_rate")
    numbers["lr"] = jnp.where(alias != shared[LEFT + "lr"], alias, numbers["lr"])
    arrays[CONFLICT] = shared[CONFLICT]
    for name in update.recipe.schedules:
        arrays[CONFLICT] = arrays[CONFLICT] | (numbers[name] != shared[LEFT + name])
    return arrays, numbers


def _numbers(hyperparams: Mapping[str, Any], names: list[str], dtype: str) -> dict[str, Any]:
    with at("hyperparams"):
        for name in hyperparams.keys() - set(names):
            raise unknown("adjustable hyperparameter", name, names)
        for name in set(names) - hyperparams.keys():
            raise ArgumentError(f"{name!r} is missing. Change values, and keep every key.")
    return {name: jnp.asarray(jax.tree.leaves(hyperparams[name])[0], dtype) for name in names}
