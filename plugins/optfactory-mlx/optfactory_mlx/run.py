"""The traced engine over MLX arrays."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from optfactory.backends import Snapshot
from optfactory.backends.evaluation import FINGERPRINT, SAVED_KEYS, TRAINING, Kept, Mode, Weights
from optfactory.backends.traced import LACKS as TRACED_LACKS
from optfactory.backends.traced import ArrayFunctions, TracedRun, TracedUpdate, dtype_name
from optfactory.backends.traced_slots import TracedSlots
from optfactory.backends.traced_weights import TracedWeights
from optfactory.errors import ArgumentError, StateError, TargetError
from optfactory.recipe.former import former_reading, warn_of_former_reading
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory_mlx.parameters import assign, describe, leaves, trainable
from optfactory_mlx.state import MARK, State, dtype_named, evaluate

LACKS = {
    **TRACED_LACKS,
    "observers under mx.compile": "A step under mx.compile cannot call observers. Remove them.",
}

Described = tuple[list[ParameterInfo], list[str]]

_TINY, _LARGE = 2**12, 2**17
_CPU = mx.Device(mx.cpu)


def _svd(x: mx.array, full_matrices: bool) -> tuple[mx.array, ...]:
    u, s, vh = mx.linalg.svd(x, stream=_CPU)
    return u[..., : s.shape[-1]], s, vh[..., : s.shape[-1], :]


def _sqrt(x: mx.array) -> mx.array:
    """Fused, the root of a row or column would be taken again for each value that it scales."""
    return mx.contiguous(mx.sqrt(x)) if 1 in x.shape[-2:] and x.size > 128 else mx.sqrt(x)


def _cond(condition: mx.array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Under `mx.compile` the condition is unknown, so both sides are computed."""
    if evaluate(condition):
        return if_true() if condition else if_false()
    return [mx.where(condition, *pair) for pair in zip(if_true(), if_false(), strict=True)]


_FUNCTIONS = ArrayFunctions(
    mx,
    sqrt=_sqrt,
    cond=_cond,
    asarray=lambda values, dtype: mx.array(values, dtype_named(dtype)),
    astype=lambda x, dtype: x.astype(dtype_named(dtype)),
    view=lambda x, dtype: x.view(dtype_named(dtype)),
    is_accelerated=lambda: mx.default_device().type == mx.gpu,
    # MLX cannot branch, and measuring the norm twice would slow every clipped step by a fifth.
    only_if=lambda condition, compute, usual: usual,
    linalg=SimpleNamespace(
        eigh=partial(mx.linalg.eigh, stream=_CPU), qr=partial(mx.linalg.qr, stream=_CPU), svd=_svd
    ),
)
_FUNCTIONS.gates_slots = True


class MlxRun(TracedRun):
    """Runs the update on trees of parameters, compiled unless it branches or the engine is `array`.

    `described` holds the parameters' descriptions and dtypes. A copy gets those of its original,
    whose layers may have been frozen since.
    """

    def __init__(
        self, recipe: Recipe, target: Any, engine: str, described: Described | None
    ) -> None:
        self.recipe, self.target, self.engine = recipe, target, engine
        self.described = described or (None if target is None else _described(target))
        self._lay_out(self.described or ([], []))
        super().__init__(recipe, self._current)
        self.state = State(self._current, marked=self._former is not None)
        self._before_regroup: dict[str, Any] | None = None
        self._unchecked: dict[str, Any] = {}
        """A state that was assigned before there were parameters to check it against."""
        self._compile()

    def _lay_out(self, described: Described) -> None:
        recipe, (infos, dtypes) = self.recipe, described
        self._forms = {
            info.name: (dtype_named(dtype), info.shape)
            for info, dtype in zip(infos, dtypes, strict=True)
        }
        # MLX fuses each tensor's update into one kernel, which packing would only add to.
        apart = range(len(infos))
        update = self._current = TracedUpdate(
            recipe, infos, dtypes, _FUNCTIONS, groups=None if infos else [], apart=apart
        )
        self._former = None
        if old := infos and former_reading(recipe, update.original_infos, update.groups):
            self._former = TracedUpdate(
                recipe, old[0], dtypes, _FUNCTIONS, groups=old[1], apart=apart
            )

    def bind(self, target: Any, only: Any = None) -> None:
        """Allocate the state for a target that came late, or for its leaves that `only` has."""
        entries, described = self.state.entries, _described(target, only)
        # Under `mx.compile` these are traced, and must stay the step's inputs.
        held = {key: x for key, x in entries.items() if not key.startswith(SAVED_KEYS)}
        self._start_on(described)
        self.target = target if isinstance(target, nn.Module) else {}
        self.described = described
        try:
            # A copy of an optimizer that had no target yet brings nothing to check.
            if self._unchecked.get("step") or any(x.startswith("batch") for x in self._unchecked):
                self.load(self._unchecked)
        except StateError:  # Each update raises this, until a state that fits is assigned.
            self.described = None
            raise
        finally:
            dict.update(entries, held)
        self._unchecked = {}

    def _start_on(self, described: Described) -> None:
        self._lay_out(described)
        self.update = self._current
        self.state.start(self.update, marked=self._former is not None)
        self._compile()

    def _check_bound(self) -> None:
        if self.described is None:
            raise StateError(
                "This optimizer has seen no parameters yet. Call opt.init(model) first."
            )

    def _compile(self) -> None:
        # MLX keeps a function's traces by its identity, so this must be a new one.
        step = partial(MlxRun._pure_step, self)
        # Branching spares most steps their decompositions, which outweighs fusion unless tiny.
        is_tiny = all(math.prod(shape or ()) < _TINY for _, shape in self._forms.values())
        is_eager = self.engine == "array" or (self.update.calls_cond and not is_tiny)
        self._step = step if is_eager else mx.compile(step)

    def regroup(self, former: bool, state: Any) -> None:
        update = self._former if former and self._former else self._current
        if update is self.update:
            return
        entries, before = self.state.entries, self._before_regroup
        self.update, self._before_regroup = update, None if before else dict(entries)
        self.state.start(update, marked=not former)
        if before:
            entries.clear()
            self.state.advance(before)
        self._compile()

    def load(self, entries: Mapping[str, Any]) -> None:
        """Take over the `state` of an equal optimizer, or raise with nothing changed."""
        self.check_loadable()
        if self.described is None:
            self._unchecked = dict(entries)
            self.state.entries.clear()
            self._start_on(([], []))
            dict.update(self.state.entries, self._unchecked)
            return
        kept = {
            name: Kept(entries[f"{TRAINING}{i}"], int(entries[f"{FINGERPRINT}{i}"].item()))
            for i, name in enumerate(self._forms)
            if f"{TRAINING}{i}" in entries
        }
        self.check_params(None, bool(kept))
        entries = {key: x for key, x in entries.items() if not key.startswith(SAVED_KEYS)}
        was_former = self.update is self._former
        self.regroup(MARK not in entries, None)
        try:
            self.state.replace(entries)
        except StateError:
            self.regroup(was_former, None)
            raise
        self._before_regroup = None
        self.load_kept(kept)
        if self.update is self._former:
            warn_of_former_reading()

    def snapshot(self, state: Any) -> Snapshot:
        self._check_bound()
        return replace(super().snapshot(state), former=self.update is self._former)

    def engine_report(self) -> dict[str, tuple[str, str]]:
        self._check_bound()
        return super().engine_report()

    def restore(self, snapshot: Snapshot, state: Any) -> None:
        super().restore(snapshot, state)
        self._before_regroup = None

    def with_window(self, gradients: Any, parameters: Any) -> Any:
        """Add None for each parameter that has no gradient now, but may have one in the window."""
        if self.recipe.accumulate == 1:
            return gradients
        missing = self._forms.keys() - dict(tree_flatten(gradients)).keys()
        return _with_blanks(gradients, trainable(parameters), missing) if missing else gradients

    def step(self, gradients: Any, parameters: Any, flush: bool = False) -> Any:
        """Take one micro-batch, and return the new parameters, in a tree like `gradients`."""
        self.check_training("step")
        try:
            params = tree_map(lambda _, param: param, gradients, parameters)
        except (KeyError, IndexError, TypeError) as error:
            raise TargetError(f"A gradient has no parameter: {error!r}") from None
        self.state.check_schedules()
        if self.state.is_traced():
            self.forget_compiled = self.state.forget_compiled
        elif self.update.guarded:
            self.check_ranges(None)
        entries = self.state.entries
        params, state, seen = self._step(gradients, params, entries, self.measures, flush)
        checked = self.update.may_skip
        on_host = (checked or bool(self.observers)) and evaluate(state["step"])
        if self.observers and not on_host:
            raise ArgumentError(LACKS["observers under mx.compile"])
        self.state.advance(state)
        if on_host and checked:
            self.check_skips(int(state["skips"]), not state.get("micro_batches"))
        if self.observers:
            self.notify(*map(self.to_numpy, seen))
        return params

    def _pure_step(
        self, gradients: Any, params: Any, state: Any, measure: bool, flush: bool
    ) -> tuple[Any, dict[str, mx.array], tuple[mx.array, ...]]:
        grads, old = dict(tree_flatten(gradients)), dict(tree_flatten(params))
        for name, param in old.items():
            if self._forms.get(name) != (param.dtype, param.shape):
                raise TargetError(
                    f"{name!r} was added, unfrozen, cast or resized after the optimizer was built. "
                    "Build it again."
                )
        step = self.update(
            [grads.get(name) for name in self._forms],
            [old.get(name) for name in self._forms],
            *self.state.split(state),
            measure=measure,
            flush=flush,
        )
        increments = dict(zip(self._forms, step.increments, strict=True))

        def moved(name: str, param: mx.array) -> mx.array:
            increment = increments[name]
            return param if increment is None else (param + increment).astype(param.dtype)

        entries = tree_map(_in_its_own_kernel, self.state.joined(step.state, state))
        return tree_map_with_path(moved, params), entries, step.seen

    def read(self, state: Any) -> tuple[TracedUpdate, dict[str, Any], dict[str, Any]]:
        arrays, numbers = self.state.split(self.state.entries)
        for key in self.update.counts:
            arrays[key] = mx.broadcast_to(arrays[key], self.update.specs[key].shape)
        return self.update, arrays, numbers

    def write(self, state: Any, arrays: Mapping[str, Any], hyperparams: Mapping[str, Any]) -> None:
        self.state.write(arrays, hyperparams)

    @contextmanager
    def weights(self, params: Any = None) -> Iterator[Weights]:
        self._check_bound()
        if params is None and not isinstance(self.target, nn.Module):
            raise ArgumentError("Pass params= with the current dict, and eval_weights returns one.")
        if self.state.is_traced():
            raise StateError(
                "The state was saved inside eval_weights, and a compiled step cannot bring back "
                "its training weights. Load the model's weights first, and then the optimizer's."
            )
        target = self.target if params is None else params
        tree = target.parameters() if isinstance(target, nn.Module) else target
        found, names = dict(tree_flatten(tree)), list(self._forms)
        weights = TracedWeights(self.read(None), [mx.array(found[x]) for x in names], self.to_numpy)
        yield weights
        if changed := {names[i]: mx.array(x) for i, x in weights.changed.items()}:
            assign(target, tree_map_with_path(changed.get, tree))

    def keep(self, mode: Mode | None, kept: Mapping[str, Kept]) -> None:
        """A checkpoint is whatever `state` holds, so the training weights join it."""
        super().keep(mode, kept)
        shown, positions = {}, {name: i for i, name in enumerate(self._forms)}
        for name, (values, mark) in kept.items() if self.refuses_steps else ():
            shown[f"{TRAINING}{positions[name]}"] = values
            shown[f"{FINGERPRINT}{positions[name]}"] = mx.array(mark, mx.int64)
        for key in [key for key in self.state.entries if key.startswith(SAVED_KEYS)]:
            del self.state.entries[key]
        dict.update(self.state.entries, shown)

    def load_kept(self, kept: Mapping[str, Kept]) -> bool:
        if found := super().load_kept(kept):
            self.keep(None, {})
        else:
            self.recompile()
        return found

    def check_params(self, params: Any, needed: bool) -> None:
        if needed and params is None and not isinstance(self.target, nn.Module):
            raise StateError(
                "The state was saved inside eval_weights, and holds the training weights. Use "
                "load_state, and pass params= with the dict, which it updates in place."
            )

    def load_training_weights(self, slots: Mapping[str, Any], state: Any, params: Any) -> None:
        if params is None:
            super().load_training_weights(slots, state, params)
            return
        with self.weights(params) as weights:
            weights.put_back(weights.due(weights.unpack(slots)))

    def slots(self, state: Any) -> TracedSlots:
        self._check_bound()

        def param(position: int) -> Any:
            return dict(tree_flatten(self.target.parameters()))[self.update.infos[position].name]

        weights = param if isinstance(self.target, nn.Module) else None
        return TracedSlots(
            self.update, self.state.array, partial(self.state.write, numbers={}), weights
        )

    def eval_weights(self, state: Any, params: Any) -> Any:
        self._check_bound()
        tree = params.parameters() if isinstance(params, nn.Module) else params
        weights, (update, arrays, numbers) = dict(tree_flatten(tree)), self.read(state)
        if missing := self._forms.keys() - weights.keys():
            raise TargetError(f"params lacks {min(missing)!r}.")
        own = update.eval_weights([weights[name] for name in self._forms], arrays, numbers)
        return tree_map_with_path(dict(zip(self._forms, own, strict=True)).get, tree)

    def flush(self, state: Any, params: Any) -> None:
        """Update the module, or the dict `params`, in place."""
        self._check_bound()
        if params is None and not isinstance(self.target, nn.Module):
            raise ArgumentError("Pass params= with the current dict, which flush updates in place.")
        target = self.target if params is None else params
        if self.recipe.accumulate > 1:
            no_gradients = tree_map(lambda _: None, trainable(target))
            assign(target, self.step(no_gradients, target, flush=True))


def _described(target: Any, only: Any = None) -> Described:
    params = leaves(target)
    names = params if only is None else dict(tree_flatten(only))
    infos = [info for info in describe(target) if info.name in names]
    if not infos:
        raise TargetError("The target holds no trainable parameters.")
    return infos, [dtype_name(params[info.name]) for info in infos]


def _in_its_own_kernel(array: mx.array) -> mx.array:
    """Keep a large array of new state from being fused with its parameter's update, on a CPU.

    Only a kernel with one output writes over its input. One with several allocates them, and the
    page faults cost more than the extra pass. `contiguous` copies nothing, but ends a fusion.
    """
    alone = array.size >= _LARGE and mx.default_device() == mx.cpu
    return mx.contiguous(array) if alone else array


def _with_blanks(gradients: Any, parameters: Any, wanted: set[str], prefix: str = "") -> Any:
    """The gradients, with None at these dotted names where the parameters have an array."""
    if not isinstance(parameters, dict | list | tuple):
        return None
    is_dict = isinstance(parameters, dict)
    tree = dict(gradients or {}) if is_dict else dict(enumerate(gradients or ()))
    for key, own in parameters.items() if isinstance(parameters, dict) else enumerate(parameters):
        if f"{prefix}{key}" in wanted or isinstance(own, dict | list | tuple):
            tree[key] = _with_blanks(tree.get(key), own, wanted, f"{prefix}{key}.")
    return tree if is_dict else [tree.get(index) for index in range(len(parameters))]
