"""One update of a whole recipe, with no branch on a value."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from optfactory.core.bound_rule import (
    ACCUMULATION,
    CLIP_VALUE,
    DTYPES,
    SIXTEEN_BIT,
    scaled,
    working_dtype,
)
from optfactory.engines.functional.compact import Coder
from optfactory.engines.functional.layout import COUNTERS, Bucket, Pack, StateSpec, make_buckets
from optfactory.engines.functional.norms import gradient_norms
from optfactory.engines.functional.operands import ArrayFunctions, Offset, Operand, Trace
from optfactory.errors import PluginError, TargetError
from optfactory.recipe import pipeline
from optfactory.recipe.groups import Group, assign_groups
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.schedules.ranges import in_range, may_leave_range
from optfactory.recipe.stacks import with_structure
from optfactory.rules import Array
from optfactory.rules.ieee import ieee

OUT_OF_RANGE = -1
"""What `skips` holds from when an update was skipped for a hyperparameter that it cannot use."""


class Step(NamedTuple):
    """The result of one call.

    `increments` are in the working dtype: add one to its parameter, then cast. They are None for
    parameters that stay as they are. `applied` is a boolean array, and `lr` the base rate used.
    """

    increments: list[Array | None]
    state: dict[str, Array]
    applied: Array
    lr: Array

    @property
    def seen(self) -> tuple[Array, ...]:
        """What observers are told: the arguments of `TracedRun.notify`."""
        return self.applied, self.state["updates"], self.lr, self.state["grad_norm"]


class TracedUpdate:
    """A recipe bound to a list of parameters, as a pure function of their gradients and state.

    The state is a flat dict, with one array for each of `specs`. `groups` defaults to what the
    recipe assigns. Many small parameters share their state arrays, except for those at the
    positions `apart`. `wide` is the dtype of scalar arithmetic.

    The arrays named in `counts` have one element per parameter. While those are equal, one scalar
    may stand for them, which saves picking each out; it becomes a vector when they first differ.
    """

    def __init__(
        self,
        recipe: Recipe,
        infos: Sequence[ParameterInfo],
        dtypes: Sequence[str],
        functions: ArrayFunctions,
        *,
        groups: Sequence[Group | None] | None = None,
        apart: Collection[int] = (),
    ) -> None:
        infos = with_structure(recipe, infos) if groups is None else infos
        self.recipe, self.infos, self.functions = recipe, list(infos), functions
        self.groups = list(assign_groups(recipe, infos) if groups is None else groups)
        for info, dtype, group in zip(infos, dtypes, self.groups, strict=True):
            if group and dtype not in DTYPES:
                raise TargetError(
                    f"{info.name!r} is {dtype}, and only {', '.join(DTYPES)} can be optimized. "
                    "Freeze it, or leave it out."
                )
        self.wide = "float64" if "float64" in dtypes else "float32"
        self.buckets = make_buckets(recipe, infos, dtypes, self.groups, apart)
        self.progress = pipeline.initial_progress(recipe)
        self.specs = {
            name: StateSpec((), "int32" if name in COUNTERS else self.wide, value, name)
            for name, value in {**self.progress, "grad_norm": -1.0}.items()
        }
        for bucket in self.buckets:
            self.specs.update(bucket.specs(infos, self.wide))
        self.counts = [f"{b.key}:{n}" for b in self.buckets for n, s in b.slots.items() if s.scalar]
        self.guarded = [
            name
            for name, spec in recipe.schedules.items()
            if may_leave_range(pipeline.option_of(recipe, name), spec)
        ]
        self.may_skip = recipe.nonfinite == "skip" or bool(self.guarded)

    def __call__(
        self,
        grads: Sequence[Array | None],
        params: Sequence[Array] | None,
        state: Mapping[str, Array],
        hyperparams: Mapping[str, Array],
        *,
        measure: bool = False,
        flush: bool = False,
        usable: Array | None = None,
    ) -> Step:
        """Take one micro-batch or, with `flush` and no gradients, close the open window.

        `hyperparams` replaces options of the main optimizer, with scalar arrays or numbers; the
        recipe's schedules win over it. `measure` asks for the gradient norm in any case.
        No weight moves if a schedule has left its option's range. The slots then go on with the
        recipe's value in its place. A backend that cannot check `hyperparams` on the host passes
        `usable`: their ranges are then checked too, and no weight moves unless it is true.
        """
        self.check_gradients(grads)
        return _Pass(self, state).run(grads, params, hyperparams, measure, flush, usable)

    def check_gradients(self, grads: Sequence[Array | None]) -> None:
        """Refuse a gradient that would broadcast against its parameter."""
        for info, grad in zip(self.infos, grads, strict=True):
            if grad is not None and tuple(grad.shape) != info.shape:
                shapes = f"shape {tuple(grad.shape)}, not {info.shape}"
                raise TargetError(f"The gradient of {info.name!r} has {shapes}.")

    def scheduled(self, state: Mapping[str, Array]) -> dict[str, Array]:
        """The scheduled options' values for the next update."""
        current = _Pass(self, state)
        return {k: current.trace.array(v, self.wide) for k, v in current.scheduled().items()}

    def after_metric(self, state: Mapping[str, Array], metric: Array) -> dict[str, Array]:
        """The state once the schedules have seen a metric, which is a scalar array or a number."""
        current = _Pass(self, state)
        metric = current.trace.number(metric, self.wide)
        current.store(pipeline.after_metric(current.xp, self.recipe, current.progress, metric))
        return current.state


class _Pass:
    """The steps of one call. `state` starts as the old state, and ends as the new."""

    def __init__(self, update: TracedUpdate, state: Mapping[str, Array]) -> None:
        self.update, self.recipe, self.functions = update, update.recipe, update.functions
        self.state = dict(state)
        self.trace = Trace(update.functions, update.wide)
        self.xp = self.trace.xp
        self.rule_xp = self.xp.working_in(ieee_floats=True)
        self.progress = {name: self.trace.number(state[name]) for name in update.progress}
        self.grads: dict[str, Operand] = {}
        self.has_grad: dict[str, Array] = {}
        self.usable: Array = True

    def run(
        self, grads: Any, params: Any, hyperparams: Any, measure: bool, flush: bool, usable: Array
    ) -> Step:
        recipe, xp, wide = self.recipe, self.xp, self.update.wide
        for bucket in self.update.buckets:
            self.collect(bucket, grads)
        closes: Array = True
        scale: Array = 1.0
        if recipe.accumulate > 1:
            seen = self.progress["micro_batches"] + (0 if flush else 1)
            closes = seen > 0 if flush else pipeline.window_is_full(recipe, seen)
            scale = 1 / xp.maximum(xp.astype(seen, wide), 1.0)
        applied, scales = closes, dict.fromkeys(self.grads, scale)
        if measure or pipeline.checks_gradients(recipe):
            norm, scales = self.measure(scale)
            self.store({"grad_norm": norm}, closes)
            if recipe.nonfinite != "allow":
                applied = _both(closes, xp.isfinite(norm))
        main = {name: self.trace.number(value, wide) for name, value in hyperparams.items()}
        main = {**recipe.optimizer.options, **main, **self.scheduled()}
        written = []
        if usable is not None:
            self.usable = self.trace.number(usable)
            written = [name for name in hyperparams if name not in recipe.schedules]
        main |= self.within_range(main, [*self.update.guarded, *written])
        increments: list[Array | None] = [None] * len(grads)
        for bucket in self.update.buckets:
            for position, increment in self.apply(bucket, params, main, scales, applied).items():
                increments[position] = increment
            if recipe.accumulate > 1:
                self.store({f"{bucket.key}:micro_batches": 0}, closes)
        if recipe.accumulate > 1:
            self.store({"micro_batches": seen})
        applied = _both(applied, self.usable)
        self.store(self.counted(applied), closes)
        lr = self.trace.array(main["lr"], wide)
        return Step(increments, self.state, self.trace.array(applied, "bool"), lr)

    def within_range(self, main: Mapping[str, Array], names: Sequence[str]) -> dict[str, Array]:
        """These numbers, with the recipe's value for any that is out of range and ends `usable`.

        Holding the slots back as well would make XLA copy each of them, on every update.
        """
        numbers, tests = {}, [self.usable]
        for name in names:
            base = self.recipe.optimizer.options[name]
            valid = in_range(pipeline.option_of(self.recipe, name), main[name], base)
            numbers[name] = self.xp.where(valid, main[name], base)
            tests.append(valid)
        if names:
            # XLA repeats cheap arithmetic in each tensor's kernel, but no exponential.
            failed = self.xp.where(reduce(_both, tests), 0.0, 1.0)
            self.usable = self.xp.exp(failed) < 2
        return numbers

    def counted(self, applied: Array) -> dict[str, Array]:
        """The counters after this window. A fault stays on record, for the host to raise."""
        counters = pipeline.after_window(self.xp, self.progress, applied)
        skips, limit = self.progress["skips"], min(self.recipe.max_skips, 2**31 - 1)
        if self.recipe.nonfinite == "skip":
            counters["skips"] = self.xp.where(skips > limit, skips, counters["skips"])
        if self.usable is not True:
            counters["skips"] = self.xp.where(
                self.usable & (skips != OUT_OF_RANGE), counters["skips"], skips * 0 + OUT_OF_RANGE
            )
        return counters

    def scheduled(self) -> dict[str, Array]:
        return pipeline.scheduled(self.xp, self.recipe, self.progress)

    @cached_property
    def offset(self) -> Offset:
        packs = [pack for bucket in self.update.buckets for pack in bucket.packs]
        shapes = [shape for pack in packs for shape in pack.shapes]
        if len(shapes) - len(set(shapes)) < 2:  # Only tensors of one shape can share a kernel.
            return int
        starts = sorted({start for pack in packs for start in pack.starts})
        return self.functions.offsets(starts, self.progress["updates"].array)

    def collect(self, bucket: Bucket, grads: Sequence[Array | None]) -> None:
        """Find each block's gradient: this micro-batch's, or the sum of the window's."""
        given = [grads[position] is not None for position in bucket.positions]
        mask = all(given) or self.trace.number(self.functions.asarray(np.array(given), "bool"))
        for pack in bucket.packs:
            if any(given[index] for index in pack.indices):
                self.grads[pack.key] = self.tensor(pack, grads, working_dtype(bucket.dtype))
        self.has_grad[bucket.key] = mask
        if self.recipe.accumulate == 1:
            return
        counter = f"{bucket.key}:micro_batches"
        before = self.trace.number(self.state[counter])
        self.store({counter: before + 1}, mask)
        counted = self.has_grad[bucket.key] = self.trace.number(self.state[counter]) > 0
        for pack in bucket.packs:
            key = f"{pack.key}:grad_sum"
            if pack.key in self.grads:
                window = {"micro_batches": before, "grad_sum": self.read(pack, key)}
                grad = self.grads[pack.key]
                _, changed = ACCUMULATION.apply(self.xp, bucket.dtype, grad, None, window, {})
                self.store({key: changed["grad_sum"]}, mask, pack)
            total = self.read(pack, key)
            # A parameter with no gradient in this window still holds an earlier window's sum.
            self.grads[pack.key] = total if mask is True else self.xp.where(counted, total, 0.0)

    def measure(self, scale: Array) -> tuple[Array, dict[str, Array]]:
        """The norm of the mean gradient, and for each block the factor that averages and clips."""
        xp, clip = self.xp, self.recipe.clip
        apart = clip is not None and clip.kind == "tensor_norm"
        grads = {key: grad for key, grad in self.grads.items() if math.prod(grad.shape)}
        order = pipeline.norm_order(self.recipe)
        norm, *each = gradient_norms(self.trace, list(grads.values()), order, apart)
        norm = scaled(norm, scale)
        if clip is None or clip.kind == "value":
            return norm, dict.fromkeys(self.grads, scale)
        norms = dict.fromkeys(self.grads, norm)
        if apart:
            norms |= {key: scaled(x, scale) for key, x in zip(grads, each, strict=True)}
        return norm, {k: scaled(pipeline.clip_scale(xp, clip, x), scale) for k, x in norms.items()}

    def apply(
        self, bucket: Bucket, params: Any, main: Any, scales: Any, applied: Array
    ) -> dict[int, Array]:
        """Run a batch's formula, and return the increments by position."""
        options = bucket.group.options(main, self.recipe.optimizer.options["lr"])
        options[CLIP_VALUE] = self.recipe.clip_value
        numbers = {name: ieee(options[name]) for name in bucket.bound.numbers}
        moves = _both(applied, self.has_grad[bucket.key])
        slots = bucket.bound.slots(bucket.dtype)
        keys = {name: f"{bucket.key}:{name}" for name, slot in slots.items() if slot.scalar}
        scalars = {
            k: self.trace.number(self.state[key], self.update.wide) for k, key in keys.items()
        }
        increments: dict[int, Array] = {}
        changes: dict[str, dict[str, Array]] = {}
        self.trace.working = working_dtype(bucket.dtype)
        # A second moment that was flushed to zero would leave so small an eps as the whole divisor.
        self.trace.least_square = 0.0
        if self.functions.flushes_denormals and "eps" in numbers:
            least = float(np.finfo(self.trace.working).tiny)
            self.trace.least_square = self.xp.where(numbers["eps"] < 1e-16, least, 0.0)
        for pack in bucket.packs:
            if pack.key in self.grads:
                increment, changes[pack.key] = self.apply_pack(
                    bucket, pack, params, scalars, numbers, scales[pack.key], moves
                )
                # Adding -0.0 changes no bit of any weight.
                increment = self.xp.where(_both(moves, self.usable), increment, -0.0)
                increment = self.trace.array(increment, working_dtype(bucket.dtype))
                parts = pack.split(self.functions, increment, self.offset)
                increments.update(zip(pack.positions, parts, strict=True))
        # Counted as an integer, since float32 stops counting at 2**24.
        step = keys.pop("step")
        self.store({step: self.trace.number(self.state[step]) + 1}, moves)
        for name, key in keys.items():
            by_pack = {pack: new.get(name, scalars[name]) for pack, new in changes.items()}
            if by_pack:
                self.store({key: self.per_parameter(bucket, name, by_pack)}, moves)
        return increments

    def per_parameter(self, bucket: Bucket, name: str, by_pack: Mapping[str, Array]) -> Array:
        """A scalar slot's new values. They differ by block if they depend on a norm or a shape."""
        first, *others = by_pack.values()
        if any(_is_tensor(x) and x.shape for x in by_pack.values()):
            raise PluginError(f"The scalar slot {name!r} was given an array.")
        if not _is_tensor(first) and all(x is first or _equal_floats(x, first) for x in others):
            return first
        values = []
        for pack in bucket.packs:
            value = self.trace.array(by_pack.get(pack.key, 0.0), self.update.wide)
            value = pack.pick(self.functions, int, value) if len(value.shape) else value
            values.append(self.functions.reshape(value, (1,)))
        return self.trace.number(self.functions.concatenate(values))

    def apply_pack(
        self,
        bucket: Bucket,
        pack: Pack,
        params: Any,
        scalars: Mapping[str, Array],
        numbers: Mapping[str, Array],
        scale: Array,
        moves: Array,
    ) -> tuple[Operand, dict[str, Array]]:
        bound, specs = bucket.bound, self.update.specs
        info = self.update.infos[pack.positions[0]]
        turns = not (bound.elementwise or bound.rule.norms_only)

        def turned(x: Array, turn: Any, slot: str | None = None) -> Array:
            own_shape = slot and bucket.slots[slot].shape
            return turn(self.xp, x) if turns and not own_shape else x

        forth, back = info.to_canonical, info.to_stored
        keys = {n: key for n in bound.slots(bucket.dtype) if (key := f"{pack.key}:{n}") in specs}
        state = {name: turned(self.read(pack, key), forth, name) for name, key in keys.items()}
        if pack.compact:
            pick = partial(pack.pick, self.functions, self.offset)
            coder = Coder(self.functions, self.trace, bound, bucket.dtype, pack.shapes, pick)
            stored = {name: self.state[key] for name, key in keys.items()}
            state |= coder.decoded(stored)
        if params is None and bucket.dtype in SIXTEEN_BIT:
            raise TargetError("The update of 16-bit parameters reads them, so pass them too.")
        param = params and turned(self.tensor(pack, params, bucket.dtype), forth)
        grad = turned(self.grads[pack.key], forth)
        if info.stack and not bound.elementwise:
            numbers = {**numbers, "stack": info.stack}
        if bucket.group.layer_scales:
            column = np.reshape(bucket.group.layer_scales, (-1, *[1] * (grad.ndim - 1)))
            scales = self.functions.asarray(column, working_dtype(bucket.dtype))
            numbers = {**numbers, "lr": numbers["lr"] * self.operand(pack, scales)}
        try:
            increment, changed = bound.apply(
                self.rule_xp, bucket.dtype, grad, param, {**state, **scalars}, numbers, scale
            )
        except (TypeError, AttributeError, ValueError) as error:
            if params is None:
                raise TargetError(
                    "This update reads the parameters (weight decay does), so pass them too."
                ) from error
            raise
        increment = self.spread(pack, increment, grad)
        changed |= {n: self.spread(pack, changed[n], state[n]) for n in keys if n in changed}
        if pack.compact:
            changed |= coder.encoded(changed, stored, changed[bound.counter])
        new = {key: turned(changed[n], back, n) for n, key in keys.items() if n in changed}
        if (rounding := f"{pack.key}:compensation") in new:  # It is part of the weight.
            self.store({rounding: new.pop(rounding)}, _both(moves, self.usable), pack)
        self.store(new, moves, pack)
        return turned(increment, back), changed

    def spread(self, pack: Pack, value: Array, like: Operand) -> Array:
        """A result as a tensor like this one. A rule may return a number for all its values."""
        if _is_tensor(value) and value.shape == like.shape:
            return value
        zeros = self.functions.zeros_like(self.trace.array(like, self.trace.working))
        return value - self.operand(pack, zeros)

    def tensor(self, pack: Pack, arrays: Sequence[Array | None], dtype: str) -> Operand:
        """A block's arrays as one operand, with zeros for those that are missing."""
        parts = [
            self.functions.asarray(np.zeros(shape), dtype)
            if arrays[position] is None
            else self.trace.number(arrays[position], dtype).array
            for position, shape in zip(pack.positions, pack.shapes, strict=True)
        ]
        return self.operand(pack, pack.join(self.functions, parts))

    def operand(self, pack: Pack | None, array: Array) -> Operand:
        pick = partial(pack.pick, self.functions, self.offset) if pack else None
        return Operand(self.trace, array, pick)

    def read(self, pack: Pack | None, key: str) -> Operand:
        return self.operand(pack, self.state[key])

    def store(self, new: Mapping[str, Array], when: Array = True, pack: Pack | None = None) -> None:
        """Replace arrays of the state, where the condition holds."""
        for key, value in new.items():
            spec = self.update.specs[key]
            array = self.trace.array(self.xp.where(when, value, self.read(pack, key)), spec.dtype)
            if tuple(array.shape) != spec.shape:
                array = array + self.functions.zeros_like(self.state[key])
            self.state[key] = array


def _is_tensor(x: Array) -> bool:
    return isinstance(x, Operand) and x.pick is not None


def _equal_floats(a: Array, b: Array) -> bool:
    return isinstance(a, float) and isinstance(b, float) and a == b


def _both(a: Array, b: Array) -> Array:
    return b if a is True else a if b is True else a & b
