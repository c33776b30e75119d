"""The transformation's state, and its conversion to the engine's flat form."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optfactory.backends.jax.layouts import Binding, Layout
from optfactory.backends.jax.parameters import with_paths
from optfactory.core.slots import COMPENSATION
from optfactory.engines.functional.functions import dtype_name
from optfactory.errors import ArgumentError, StateError, at, unknown
from optfactory.recipe.model import Recipe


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
# An integer, since wrappers such as `optax.contrib.sam` blend two states. 0.1.0 stored a boolean.
CONFLICT = "schedule_overwritten"
# Only a model that release 0.1.0 read otherwise has this key, which that release's states lack.
READING = "reading"


def assemble(layout: Layout, arrays: Mapping[str, Any], numbers: Mapping[str, Any]) -> State:
    """Build the state. No two leaves share a buffer, so it can be donated."""
    update, treedef = layout.update, layout.binding.treedef

    def own(value: Any) -> jax.Array:
        return jnp.array(value, update.wide)

    arrays = {key: _strongly_typed(array) for key, array in arrays.items()}
    leaves: dict[str, list[Any]] = {}
    shared = {CONFLICT: jnp.reshape(arrays[CONFLICT], _flag_shape(layout, arrays))}
    shared |= {READING: jnp.int32(1)} if layout.marked else {}
    for key, spec in update.specs.items():
        if spec.position is None:
            shared[key] = arrays[key]
        else:
            if spec.slot not in leaves:
                leaves[spec.slot] = [optax.MaskedNode()] * len(update.infos)
            leaves[spec.slot][spec.position] = arrays[key]
    numbers = {**numbers, **update.scheduled(arrays)}
    shared |= {LEFT + name: own(numbers[name]) for name in ("lr", *_watched(update.recipe))}
    hyperparams = {name: own(x) for name, x in {"learning_rate": numbers["lr"], **numbers}.items()}
    return State(hyperparams, {n: treedef.unflatten(x) for n, x in leaves.items()}, shared)


def _watched(recipe: Recipe) -> list[str]:
    """The scheduled numbers that no one may write. An injected one adds no key to the state."""
    return [name for name, spec in recipe.schedules.items() if getattr(spec, "sampled", True)]


def _strongly_typed(array: Any) -> Any:
    """A slot that copies a weakly typed weight would change its type, and compile the step anew."""
    return jnp.asarray(array, array.dtype) if getattr(array, "weak_type", False) else array


def _flag_shape(layout: Layout, arrays: Mapping[str, Any]) -> tuple[int, ...]:
    """One value, whose axes tell how `compensation` is stored.

    Orbax casts what it restores, which would wipe out a remainder of release 0.1.0, or a code of
    another width. It does refuse another shape.
    """
    keys = (key for key, spec in layout.update.specs.items() if spec.slot == COMPENSATION)
    held = {dtype_name(arrays[key]) for key in keys}
    return (1,) * (("int16" in held) + 2 * ("int8" in held))


def disassemble(
    binding: Binding, state: State, names: Mapping[str, Any]
) -> tuple[Layout, dict[str, Any], dict[str, Any]]:
    """Return the layout, the engine's arrays, and the numbers in `names` as last written."""
    # Leaves, since Flax NNX boxes each array in a variable.
    shared = {key: jax.tree.leaves(box)[0] for key, box in state.shared.items()}
    slots = {
        (slot, path.removeprefix(binding.prefix)): x
        for slot, tree in state.slots.items()
        for path, x in with_paths(tree)
    }
    former = READING not in shared
    layout = binding.layout(former, binding.layout(former).packed & {path for _, path in slots})
    update = layout.update
    unclaimed: dict[Any, Any] = dict([*shared.items(), *slots.items()])
    arrays = {}
    for key, spec in update.specs.items():
        place = key if spec.position is None else (spec.slot, binding.paths[spec.position])
        arrays[key] = unclaimed.pop(place, None)
        if arrays[key] is None or jnp.shape(arrays[key]) != spec.shape:
            raise _misfit(place, "is missing or has another shape")
    others = {CONFLICT, *(LEFT + name for name in ("lr", *_watched(update.recipe)))}
    if odd := unclaimed.keys() ^ (others | {READING} if layout.marked else others):
        raise _misfit(min(odd, key=str), "is missing or has no use")
    numbers = _numbers(state.hyperparams, [*names, "learning_rate"], update.wide)
    alias = numbers.pop("learning_rate")
    numbers["lr"] = jnp.where(alias != shared[LEFT + "lr"], alias, numbers["lr"])
    arrays[CONFLICT] = jnp.reshape(shared[CONFLICT], ())
    for name in _watched(update.recipe):
        arrays[CONFLICT] = arrays[CONFLICT] | (numbers[name] != shared[LEFT + name])
    return layout, arrays, numbers


def without_slots(state: State) -> State:
    """The part of a state that is the same for every tree of parameters."""
    kept = {key: x for key, x in state.shared.items() if not re.match(rf"batch\d|{READING}$", key)}
    return state._replace(slots={}, shared=kept)


def _misfit(place: str | tuple[str, str], fault: str) -> StateError:
    where = f"shared[{place!r}]" if isinstance(place, str) else f"slots[{place[0]!r}]{place[1]}"
    return StateError(
        f"This state was not made by this transformation's init, for these shapes and dtypes: "
        f"{where} {fault}. To cast the parameters, save_state, and load_state into a new state. "
        "Of a state that pmap or vmap has stacked, pass one copy."
    )


def _numbers(hyperparams: Mapping[str, Any], names: list[str], dtype: str) -> dict[str, Any]:
    with at("hyperparams"):
        if extra := hyperparams.keys() - set(names):
            raise unknown("adjustable hyperparameter", extra.pop(), names)
        if missing := set(names) - hyperparams.keys():
            raise ArgumentError(f"{min(missing)!r} is missing. Change values, and keep every key.")
    return {name: jnp.asarray(jax.tree.leaves(hyperparams[name])[0], dtype) for name in names}


def restructured(new: State, like: State) -> State:
    """The new leaves in the old containers, as `scan` and Flax NNX require."""
    state: State = jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(new))
    return state


def is_state(node: Any) -> bool:
    return isinstance(node, State)


def states_in(state: Any) -> list[State]:
    return [x for x in jax.tree.leaves(state, is_leaf=is_state) if is_state(x)]


def own_state(state: Any) -> State:
    """Find the state, which may be inside a chain's or a trainer's."""
    if len(found := states_in(state)) != 1:
        raise not_one_state(len(found))
    return found[0]


def not_one_state(count: int) -> ArgumentError:
    return ArgumentError(
        "On JAX, pass state= with the state of this one transformation, or something that "
        f"holds it. Found {count} such states."
    )


def replaced(state: Any, new: State) -> Any:
    return jax.tree.map(lambda node: new if is_state(node) else node, state, is_leaf=is_state)
