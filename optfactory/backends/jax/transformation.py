"""A recipe as an Optax transformation."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optfactory.backends import traced
from optfactory.backends.declaration import Snapshot
from optfactory.backends.jax.parameters import describe, parameter_tree, with_parameters
from optfactory.backends.jax.state import CONFLICT, State, assemble, disassemble
from optfactory.backends.jax_functions import FUNCTIONS, has_sharded_type
from optfactory.backends.traced import TracedRun, TracedUpdate, adjustable, check_traceable
from optfactory.errors import ArgumentError, OptFactoryWarning, StateError, TargetError
from optfactory.recipe.groups import assign_groups
from optfactory.recipe.model import Recipe
from optfactory.recipe.stacks import with_stacks

LACKS = {feature: why for feature, why in traced.LACKS.items() if feature != "state_dtype"}
_NONE = object()
"""A missing gradient, as a leaf: to JAX, None is an empty tree."""


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """Optax's pair of `init` and `update`, which `optfactory`'s functions can also steer."""

    optfactory_run: "JaxRun"

    def __deepcopy__(self, memo: Any) -> "Transformation":
        """Like Optax's own, it holds no state, and a copied `TrainState` must equal its source."""
        return self


def build(recipe: Recipe, target: Any, engine: str) -> Transformation:
    """Build the transformation for a pytree of parameters, or of their shapes and dtypes."""
    check_traceable(recipe, engine, LACKS)
    run = JaxRun(recipe, parameter_tree(target))
    transformation = Transformation(run.init, run.step)
    transformation.optfactory_run = run
    return transformation


class JaxRun(TracedRun):
    """The functions behind a transformation.

    A wrapper such as `optax.masked` hands them only part of the target, so each tree that they
    meet is bound to a `TracedUpdate` of its own.
    """

    def __init__(self, recipe: Recipe, target: Any, sharded: Iterable[str] = ()) -> None:
        infos, leaves = with_stacks(recipe, describe(target)), jax.tree.leaves(target)
        if not infos:
            raise TargetError("The target holds no parameters.")
        names = [info.name for info in infos]
        self.recipe, self._numbers = recipe, adjustable(recipe)
        self._known = dict(
            zip(names, zip(infos, assign_groups(recipe, infos), strict=True), strict=True)
        )
        self._sharded = {name for name, x in zip(names, leaves, strict=True) if _is_sharded(x)}
        self._sharded.update(sharded)
        self._bound: dict[Any, TracedUpdate] = {}
        self._compiled = jax.jit(self._step, static_argnums=(3, 4), inline=True)
        self._shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), target
        )
        super().__init__(recipe, self._bind(target))

    def __reduce__(self) -> tuple[Any, ...]:
        return JaxRun, (self.recipe, self._shapes, self._sharded)

    def _bind(self, tree: Any) -> TracedUpdate:
        leaves, treedef = jax.tree.flatten(tree)
        types = tuple((jnp.shape(x), jnp.result_type(x), has_sharded_type(x)) for x in leaves)
        if (treedef, types) not in self._bound:
            infos = describe(tree)
            known = [self._known[info.name] for info in infos if info.name in self._known]
            if [info.shape for info, _ in known] == [info.shape for info in infos]:
                infos, groups = [info for info, _ in known], [group for _, group in known]
            else:
                infos = with_stacks(self.recipe, infos)
                groups = list(assign_groups(self.recipe, infos))
            # Counters and random keys may sit among the weights.
            trains = [jnp.issubdtype(dtype, jnp.inexact) for _, dtype, _ in types]
            self._bound[treedef, types] = TracedUpdate(
                self.recipe,
                infos,
                [str(dtype) for _, dtype, _ in types],
                FUNCTIONS,
                groups=[group if ok else None for group, ok in zip(groups, trains, strict=True)],
                apart={i for i, x in enumerate(infos) if types[i][2] or x.name in self._sharded},
            )
        return self._bound[treedef, types]

    def init(self, params: Any) -> State:
        if type(params).__name__ == "_ParamsPlaceholder":
            # `optax.tree_map_params` is asking where the state mirrors the parameters.
            arrays = {key: jnp.array(x.initial, x.dtype) for key, x in self.update.specs.items()}
            treedef = next(iter(self._bound))[0]
            state = assemble(self.update, treedef, {**arrays, CONFLICT: False}, self._numbers)
            return state._replace(slots=dict.fromkeys(state.slots, params))
        params = parameter_tree(params)
        leaves, treedef = jax.tree.flatten(params)
        update = self._bind(params)
        arrays = {
            key: jnp.full(spec.shape, spec.initial, spec.dtype)
            if spec.position is None
            else jnp.full_like(leaves[spec.position], spec.initial, spec.dtype)
            for key, spec in update.specs.items()
        }
        return assemble(update, treedef, {**arrays, CONFLICT: jnp.array(False)}, self._numbers)

    def step(self, updates: Any, state: State, params: Any = None, **_: Any) -> tuple[Any, State]:
        if not isinstance(state, State):
            raise StateError(f"Expected the state that init returned, not {type(state).__name__}.")
        result, new_state, seen = self._compiled(updates, state, params, self.measures)
        if isinstance(seen[0], jax.core.Tracer):
            self.forget_compiled = jax.clear_caches
            if self.observers:
                jax.debug.callback(self.notify, *seen)
            return result, new_state
        shared = new_state.shared
        if self.recipe.schedules and shared[CONFLICT]:
            raise ArgumentError(self._conflict)
        for name, value in state.hyperparams.items() if params is None else ():
            if self._is_idle_decay(name) and value:
                raise TargetError(f"{name} needs the parameters, so pass them to update.")
        if self.recipe.nonfinite == "skip":
            self.check_skips(int(shared["skips"]), not shared["micro_batches"], state)
        self.notify(*seen)
        return result, new_state

    def _step(
        self, grads: Any, state: State, params: Any, measure: bool, flush: bool = False
    ) -> tuple[Any, State, tuple[Any, ...]]:
        like = grads if params is None else params
        leaves, treedef = jax.tree.flatten(like)
        update = self._bind(like)
        given = [None] * len(leaves) if flush else _gradients(update, treedef, grads)
        arrays, numbers = disassemble(update, state, self._numbers)
        # Without the parameters, a decay that starts at zero stays so.
        used = {
            k: x for k, x in numbers.items() if params is not None or not self._is_idle_decay(k)
        }
        step = update(
            given, None if params is None else leaves, arrays, used, measure=measure, flush=flush
        )
        increments = [
            jnp.zeros_like(leaf) if increment is None else increment
            for leaf, increment in zip(leaves, step.increments, strict=True)
        ]
        new_state = _restructured(assemble(update, treedef, step.state, numbers), like=state)
        return jax.tree.unflatten(treedef, increments), new_state, step.seen

    def _is_idle_decay(self, name: str) -> bool:
        return "weight_decay" in name and not self._numbers[name]

    @property
    def _conflict(self) -> str:
        return (
            f"The recipe's schedule sets {', '.join(self.recipe.schedules)}, and other code wrote "
            "to the same entry of state.hyperparams. Keep one of the two."
        )

    def check_state(self, arrays: Mapping[str, Any], state: Any) -> None:
        if arrays[CONFLICT]:
            raise ArgumentError(self._conflict)
        super().check_state(arrays, state)

    def report_metric(self, metric: Any, state: Any) -> Any:
        arrays = self.read(state)[1]
        if not isinstance(arrays[CONFLICT], jax.core.Tracer):
            self.check_state(arrays, state)
        return super().report_metric(metric, state)

    def snapshot(self, state: Any) -> Snapshot:
        """The updates followed the schedule whatever was written, so the run is worth saving."""
        if self.recipe.schedules and self.read(state)[1][CONFLICT]:
            warnings.warn(self._conflict, OptFactoryWarning, stacklevel=3)
        return super().snapshot(state)

    def flush(self, state: Any, params: Any) -> tuple[Any, Any]:
        """Return the new parameters and the new state."""
        if params is None:
            raise ArgumentError("On JAX, flush needs params=, and returns (params, state).")
        own = _own_state(state)
        if self.recipe.accumulate == 1:
            return params, state
        tree = parameter_tree(params)
        increments, new, seen = self._compiled(None, own, tree, self.measures, True)
        if self.observers:
            jax.debug.callback(self.notify, *seen)
        return with_parameters(params, optax.apply_updates(tree, increments)), _replaced(state, new)

    def read(self, state: Any) -> tuple[TracedUpdate, dict[str, Any], dict[str, Any]]:
        own = _own_state(state)
        for update in self._bound.values():
            with suppress(StateError):
                return update, *disassemble(update, own, self._numbers)
        raise StateError(
            "This state was not made by this transformation's init. Of a state that pmap or vmap "
            "has stacked, pass one copy."
        )

    def write(self, state: Any, arrays: Mapping[str, Any], hyperparams: Mapping[str, Any]) -> Any:
        update, old, numbers = self.read(state)
        treedef = next(key[0] for key, bound in self._bound.items() if bound is update)
        placed = {key: _placed(array, like=old[key]) for key, array in arrays.items()}
        new = assemble(update, treedef, {**old, **placed}, {**numbers, **hyperparams})
        return _replaced(state, _restructured(new, like=_own_state(state)))


def _gradients(update: TracedUpdate, treedef: Any, grads: Any) -> list[Any]:
    """One gradient or None for each parameter."""
    leaves, structure = jax.tree.flatten(grads)
    if structure == treedef:
        return list(leaves)
    try:
        matched = jax.tree.map(
            lambda grad, part: jax.tree.map(lambda _: _NONE, part) if grad is None else grad,
            grads,
            treedef.unflatten(range(len(update.infos))),
            is_leaf=lambda node: node is None,
        )
    except (ValueError, TypeError) as error:
        raise TargetError(f"The gradients' tree differs from the parameters': {error}") from None
    return [None if leaf is _NONE else leaf for leaf in jax.tree.leaves(matched)]


def _is_sharded(leaf: Any) -> bool:
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    return sharding is not None and not sharding.is_fully_replicated


def _placed(array: Any, like: Any) -> Any:
    committed = not isinstance(like, jax.core.Tracer) and getattr(like, "committed", False)
    return jax.device_put(array, like.sharding) if committed else jnp.asarray(array)


def _restructured(new: State, like: State) -> State:
    """The new leaves in the old containers, as `scan` and Flax NNX require."""
    restructured: State = jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(new))
    return restructured


def _is_state(node: Any) -> bool:
    return isinstance(node, State)


def _own_state(state: Any) -> State:
    """Find the state, which may be inside a chain's or a trainer's."""
    found: list[State] = [x for x in jax.tree.leaves(state, is_leaf=_is_state) if _is_state(x)]
    if len(found) != 1:
        raise ArgumentError(
            "On JAX, pass state= with the state of this one transformation, or something that "
            f"holds it. Found {len(found)} such states."
        )
    return found[0]


def _replaced(state: Any, new: State) -> Any:
    return jax.tree.map(lambda node: new if _is_state(node) else node, state, is_leaf=_is_state)
