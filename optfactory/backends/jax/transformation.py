"""A recipe as an Optax transformation."""

import operator
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optfactory.backends import traced
from optfactory.backends.declaration import Snapshot
from optfactory.backends.jax.arguments import translated
from optfactory.backends.jax.layouts import Binding, Layout
from optfactory.backends.jax.parameters import own_copy, parameter_tree, with_parameters, with_paths
from optfactory.backends.jax.slots import JaxSlots
from optfactory.backends.jax.state import (
    CONFLICT,
    READING,
    State,
    assemble,
    disassemble,
    is_state,
    not_one_state,
    own_state,
    replaced,
    restructured,
    states_in,
    without_slots,
)
from optfactory.backends.jax_functions import has_sharded_type
from optfactory.backends.traced import TracedRun, TracedUpdate, adjustable, check_traceable
from optfactory.backends.traced_weights import TracedWeights
from optfactory.control import run_of
from optfactory.errors import (
    ArgumentError,
    OptFactoryError,
    OptFactoryWarning,
    StateError,
    TargetError,
)
from optfactory.recipe.former import warn_of_former_reading
from optfactory.recipe.model import Recipe

LACKS = {feature: why for feature, why in traced.LACKS.items() if feature != "state_dtype"}
_LARGEST = float(np.finfo(np.float32).max)
"""Stands for an infinite first value, which a wrapper that blends two states would make NaN."""
_NONE = object()
"""A missing gradient, as a leaf: to JAX, None is an empty tree."""


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """Optax's pair of `init` and `update`, which `optfactory`'s functions can also steer."""

    optfactory_run: "JaxRun"

    def __deepcopy__(self, memo: Any) -> "Transformation":
        """Like Optax's own, it holds no state, and a copied `TrainState` must equal its source."""
        return self


def build(recipe: Recipe, target: Any, engine: str, **arguments: Any) -> Transformation:
    """Build the transformation for a pytree of parameters, of their shapes, or for any tree."""
    check_traceable(recipe, engine, LACKS)
    recipe, mask = translated(recipe, arguments)
    run = JaxRun(recipe, parameter_tree(target), mask=mask)
    # An injected number makes a new transformation for each update, too many to compile.
    if any(isinstance(value, jax.Array) for value in arguments.values()):
        run.compiled_step = run.pure_step
    transformation = Transformation(run.init, run.step)
    transformation.optfactory_run = run
    return transformation


def restore_checkpoint(tx: Any, saved: Any, *, state: Any, params: Any = None) -> Any:
    """Return `state` with the run in a checkpoint, even one of 0.1.0 whose tree differs from it.

    `saved` is what a checkpointer reads when it is given no target, and may be a whole trainer's.
    With the checkpoint's `params`, its `compensation` is converted now, and not by the next update.
    """

    def is_saved_state(node: Any) -> bool:
        return is_state(node) or (isinstance(node, dict) and node.keys() == set(State._fields))

    found = [x for x in jax.tree.leaves(saved, is_leaf=is_saved_state) if is_saved_state(x)]
    run = cast("JaxRun", run_of(tx))
    snapshot = run.snapshot([x if is_state(x) else State(**x) for x in found])
    state = run.restore(snapshot, run.regroup(snapshot.former, state))
    if snapshot.former:
        warn_of_former_reading()
    return state if params is None else run.recoded(state, params)


class JaxRun(TracedRun):
    """The functions behind a transformation.

    Each tree that they meet gets a `Binding` of its own. A wrapper such as `optax.masked` hands
    them only part of the target, which keeps the groups that it has in the whole. The third
    argument is in the pickles of 0.1.0.
    """

    framework = "jax"
    always_counts_skips = True

    def __init__(self, recipe: Recipe, target: Any, _sharded: Any = None, mask: Any = None) -> None:
        self._numbers, self._mask = adjustable(recipe), mask
        self._whole = None if target is None else Binding(recipe, target, mask=mask)
        if self._whole and not self._whole.paths:
            raise TargetError("The target holds no parameters.")
        self._bindings = {_signature(target): self._whole} if self._whole else {}
        self._main = self._whole or Binding(recipe, {})
        """The target's binding or, without a target, that of the latest `init`."""
        self.compiled_step: Callable[..., Any]
        self.compiled_step = jax.jit(self.pure_step, static_argnums=(3, 4), inline=True)
        self._evaluated = jax.jit(self._eval_weights, inline=True)
        self._checked: list[Any] = []
        self._has_warned = False
        super().__init__(recipe, self._main.layout().update)

    def __reduce__(self) -> tuple[Any, ...]:
        target = self._whole and self._whole.abstract_tree()
        met = [binding.abstract_tree() for binding in self._bindings.values()]
        return JaxRun, (self.recipe, target, None, self._mask), met

    def __setstate__(self, met: list[Any]) -> None:
        for tree in met:
            self._bind(tree)

    def _bind(self, tree: Any, is_new_run: bool = False) -> Binding:
        if (key := _signature(tree)) not in self._bindings:
            self._bindings[key] = Binding(self.recipe, tree, self._whole, self._mask)
        if not self._whole and (is_new_run or not self._main.paths):
            self._main = self._bindings[key]
            self.update = self._main.layout().update
        return self._bindings[key]

    def _check_bound(self) -> None:
        if not self._bindings:
            raise StateError(
                "This transformation has no target, and has seen no parameters yet. Call "
                "jax.eval_shape(tx.init, params) first."
            )

    def init(self, params: Any) -> State:
        if type(params).__name__ == "_ParamsPlaceholder":
            # `optax.tree_map_params` is asking where the state mirrors the parameters.
            self._check_bound()
            arrays = {key: jnp.array(x.initial, x.dtype) for key, x in self.update.specs.items()}
            state = assemble(self._main.layout(), {**arrays, CONFLICT: 0}, self._numbers)
            return state._replace(slots=dict.fromkeys(state.slots, params))
        params = parameter_tree(params)
        layout = self._bind(params, is_new_run=True).layout()
        likes: dict[int | None, Any] = {
            i: layout.update.as_real(i, x) for i, x in enumerate(jax.tree.leaves(params))
        }
        arrays = _fresh(layout.update, likes)
        return assemble(layout, arrays, self._numbers)

    def step(self, updates: Any, state: State, params: Any = None, **_: Any) -> tuple[Any, State]:
        if not isinstance(state, State):
            raise StateError(f"Expected the state that init returned, not {type(state).__name__}.")
        result, new_state, seen = self.compiled_step(updates, state, params, self.measures)
        if isinstance(seen[0], jax.core.Tracer):
            self.forget_compiled = jax.clear_caches
            if self.observers:
                jax.debug.callback(self.notify, *seen)
            return result, new_state
        shared = new_state.shared
        if self.recipe.schedules and shared[CONFLICT]:
            raise ArgumentError(self._conflict)
        if params is None:
            for name, value in state.hyperparams.items():
                if self._is_idle_decay(name) and value:
                    raise TargetError(f"{name} needs the parameters, so pass them to update.")
        # Reading the count waits for the device, so it is done only where a skip is possible.
        unwritten = self._checked and all(
            map(operator.is_, self._checked, state.hyperparams.values())
        )
        if self.update.may_skip or not unwritten:
            is_open = self.recipe.accumulate > 1 and shared["micro_batches"]
            self.check_skips(int(shared["skips"]), not is_open, state)
            unwritten = not is_open
        self._checked = list(new_state.hyperparams.values()) if unwritten else []
        self.notify(*seen)
        return result, new_state

    def pure_step(
        self, grads: Any, state: State, params: Any, measure: bool, flush: bool = False
    ) -> tuple[Any, State, tuple[Any, ...]]:
        like = grads if params is None else params
        leaves, treedef = jax.tree.flatten(like)
        layout, arrays, numbers = disassemble(self._bind(like), state, self._numbers)
        if layout.former and not self._has_warned:
            self._has_warned = True
            warn_of_former_reading()
        given = [None] * len(leaves) if flush else _gradients(layout.update, treedef, grads)
        used, usable = dict(numbers), True
        if params is None:  # A decay that starts at zero is then left out, and must stay zero.
            for name in filter(self._is_idle_decay, numbers):
                usable &= used.pop(name) == 0
        weights = None if params is None else leaves
        step = layout.update(
            given, weights, arrays, used, measure=measure, flush=flush, usable=usable
        )
        increments = [
            jnp.zeros_like(leaf)
            if increment is None
            else _sharded_like(leaf, increment).astype(jnp.result_type(leaf))
            for leaf, increment in zip(leaves, step.increments, strict=True)
        ]
        new_state = restructured(assemble(layout, step.state, numbers), like=state)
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

    def engine_report(self) -> dict[str, tuple[str, str]]:
        self._check_bound()
        return super().engine_report()

    def to_numpy(self, array: Any) -> Any:
        """An array that had to be fetched keeps its copy on the host, so fetch a passing one."""
        if isinstance(array, jax.Array) and array.ndim:
            if [device.platform for device in array.devices()] != ["cpu"]:
                array = jax.device_put(array, array.sharding, may_alias=False)
        return super().to_numpy(array)

    def snapshot(self, state: Any) -> Snapshot:
        """The updates followed the schedule whatever was written, so the run is worth saving."""
        self._check_bound()
        layout, arrays, _ = self._find(state)
        if self.recipe.schedules and arrays[CONFLICT]:
            warnings.warn(self._conflict, OptFactoryWarning, stacklevel=3)
        return replace(super().snapshot(state), former=layout.former)

    def restore(self, snapshot: Snapshot, state: Any) -> Any:
        self._has_warned |= snapshot.former  # The caller has, or will.
        return super().restore(snapshot, state)

    def flush(self, state: Any, params: Any) -> tuple[Any, Any]:
        """Return the new parameters and the new state."""
        if params is None:
            raise ArgumentError("On JAX, flush needs params=, and returns (params, state).")
        own = own_state(state)
        if self.recipe.accumulate == 1:
            return params, state
        tree = parameter_tree(params)
        increments, new, seen = self.compiled_step(None, own, tree, self.measures, True)
        if self.observers:
            jax.debug.callback(self.notify, *seen)
        return with_parameters(params, optax.apply_updates(tree, increments)), replaced(state, new)

    def weights(self) -> NoReturn:
        raise ArgumentError(
            "On JAX, eval_weights needs state= and params=, and returns the weights."
        )

    def eval_weights(self, state: Any, params: Any) -> Any:
        if params is None:
            self.weights()
        return self._on_parts(state, own_copy(params), self._evaluated)

    def _on_parts(self, state: Any, params: Any, function: Callable[[State, Any], Any]) -> Any:
        """Replace the part of `params` that each of this transformation's states covers.

        `optax.masked` and `multi_transform` give it some leaves, and others may have the rest.
        """
        tree = parameter_tree(params)
        states, leaves = states_in(state), dict(with_paths(tree))
        errors: list[OptFactoryError] = []
        try:
            bindings = [self._bind(tree), *reversed(self._bindings.values())]
        except (ArgumentError, TargetError) as error:  # The groups or the mask may fit only a part.
            bindings, errors = [*reversed(self._bindings.values())], [error]
        done: set[str] = set()
        for own in states:
            for binding in bindings:
                paths = [binding.prefix + path for path in binding.paths]
                if not leaves.keys() >= set(paths) or not done.isdisjoint(paths):
                    continue
                try:
                    disassemble(binding, own, self._numbers)
                except (StateError, ArgumentError) as error:
                    errors.append(error)
                    continue
                part = function(own, binding.treedef.unflatten([leaves[path] for path in paths]))
                leaves.update(zip(paths, jax.tree.leaves(part), strict=True))
                done.update(paths)
                break
        if not done:
            raise errors[0] if errors else not_one_state(len(states))
        return with_parameters(
            params, jax.tree.unflatten(jax.tree.structure(tree), leaves.values())
        )

    def check_params(self, params: Any, needed: bool) -> None:
        if needed and params is None:
            raise StateError(
                "The file was saved inside eval_weights, and holds the training weights. Pass "
                "params=, and load_state returns (params, state)."
            )

    def load_training_weights(self, slots: Mapping[str, Any], state: Any, params: Any) -> Any:
        def trained(own: State, tree: Any) -> Any:
            leaves, treedef = jax.tree.flatten(tree)
            weights = TracedWeights(self.read(own), leaves, self.to_numpy)
            weights.put_back(weights.due(weights.unpack(slots)))
            new = [_placed(weights.changed.get(i, leaf), leaf) for i, leaf in enumerate(leaves)]
            return jax.tree.unflatten(treedef, new)

        if params is None:
            return state
        return self._on_parts(state, params, trained), self.recoded(state, params)

    def recoded(self, state: Any, params: Any) -> Any:
        """The state with the dtypes that `init` gives, as the carry of a `scan` needs them."""
        new: dict[str, Any] = {}

        def convert(own: State, tree: Any) -> Any:
            update, arrays, _ = self.read(own)
            new.update(update.recoded(jax.tree.leaves(tree), arrays))
            return tree

        self._on_parts(state, params, convert)
        return self.write(state, new, {}) if new else state

    def slots(self, state: Any) -> JaxSlots:
        self._check_bound()
        own = own_state(state)
        # Checking the whole state takes time in proportion to the model.
        alone = len(self._bindings) == 1 and (READING in own.shared or not self._main.former)
        layout = self._main.layout() if alone else self._find(own)[0]
        return JaxSlots(layout, own, lambda arrays: self.write(state, arrays, {}))

    def _eval_weights(self, state: State, tree: Any) -> Any:
        leaves, treedef = jax.tree.flatten(tree)
        layout, arrays, numbers = disassemble(self._bind(tree), state, self._numbers)
        weights = layout.update.eval_weights(leaves, arrays, numbers)
        return jax.tree.unflatten(treedef, map(_sharded_like, leaves, weights))

    def _find(self, state: Any) -> tuple[Layout, dict[str, Any], dict[str, Any]]:
        """Open a state with no parameters at hand: for the latest tree that it fits best."""
        own, fits, errors = own_state(state), [], []
        if not self._bindings:  # The counters and hyperparameters can be read all the same.
            wide = jax.tree.leaves(own.shared["grad_norm"])[0]
            return disassemble(
                Binding(self.recipe, wide, trains=False), without_slots(own), self._numbers
            )
        for binding in reversed(self._bindings.values()):
            try:
                fits.append(disassemble(binding, own, self._numbers))
            except StateError as error:
                errors.append(error)
        if not fits:
            raise errors[0]
        return max(fits, key=lambda fit: fit[1]["grad_norm"].dtype == fit[0].update.wide)

    def read(self, state: Any) -> tuple[TracedUpdate, dict[str, Any], dict[str, Any]]:
        layout, arrays, numbers = self._find(state)
        return layout.update, arrays, numbers

    def write(self, state: Any, arrays: Mapping[str, Any], hyperparams: Mapping[str, Any]) -> Any:
        layout, old, numbers = self._find(state)
        placed = {key: _placed(array, like=old[key]) for key, array in arrays.items()}
        new = assemble(layout, {**old, **placed}, {**numbers, **hyperparams})
        if not self._bindings:
            own = own_state(state)
            new = new._replace(slots=own.slots, shared=own.shared | new.shared)
        return replaced(state, restructured(new, like=own_state(state)))

    def regroup(self, former: bool, state: Any) -> Any:
        """Where the reading changes, the slots start afresh, for `restore` to fill."""
        old, arrays, numbers = self._find(state)
        layout = old.binding.layout(former)
        if layout.former == old.former:
            return state
        likes = {spec.position: arrays[key] for key, spec in old.update.specs.items()}
        kept = {key: arrays[key] for key in (*old.update.progress, CONFLICT)}
        new = assemble(layout, _fresh(layout.update, likes) | kept, numbers)
        nnx = sys.modules.get("flax.nnx")
        if nnx and isinstance(own_state(state).shared[CONFLICT], nnx.Variable):
            new = nnx.optimizer.to_opt_state(new)
        return replaced(state, new)


def _signature(tree: Any) -> tuple[Any, ...]:
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, *((jnp.shape(x), jnp.result_type(x)) for x in leaves)


def _fresh(update: TracedUpdate, likes: Mapping[int | None, Any]) -> dict[str, Any]:
    """The first arrays of a state. `likes` gives, by position, what a slot is sharded like."""
    return {CONFLICT: jnp.int32(0)} | {
        key: jnp.full_like(likes[spec.position], spec.initial, spec.dtype)
        if spec.position is not None and spec.position in likes
        else jnp.full(spec.shape, min(spec.initial, _LARGEST), spec.dtype)
        for key, spec in update.specs.items()
    }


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


def _sharded_like(leaf: Any, increment: Any) -> Any:
    """A pack is replicated, and an explicit mesh would keep the increments that it gives so."""
    if has_sharded_type(leaf):
        return jax.sharding.reshard(increment, jax.typeof(leaf).sharding)
    return increment


def _placed(array: Any, like: Any) -> Any:
    committed = not isinstance(like, jax.core.Tracer) and getattr(like, "committed", False)
    return jax.device_put(array, like.sharding) if committed else jnp.asarray(array)
