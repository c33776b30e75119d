"""The executor whose scalars are traced. It selects where the other one branches."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial, reduce

import numpy as np

from optfactory.core.bound_rule import ACCUMULATION, ContractError, started
from optfactory.core.contract import outline
from optfactory.core.passes import Pass
from optfactory.core.program import SIZE
from optfactory.core.progress import Progress, scheduled
from optfactory.core.slots import (
    COMPENSATION,
    GRAD_SUM,
    MICRO_BATCHES,
    STEP,
    started_name,
    working_dtype,
)
from optfactory.core.step import Scale, both
from optfactory.core.units import UnitClip
from optfactory.engines.functional.arrays import StateArrays, is_tensor
from optfactory.engines.functional.calls import BucketScalars, PackCall
from optfactory.engines.functional.chunks import in_chunks, may_chunk
from optfactory.engines.functional.compensation import recoded
from optfactory.engines.functional.gating import gated
from optfactory.engines.functional.layout import Bucket, Pack, StateLayout
from optfactory.engines.functional.norms import clipped_by_unit, gradient_norms
from optfactory.engines.functional.operands import Operand
from optfactory.errors import TargetError
from optfactory.recipe.schedules.ranges import in_range
from optfactory.rules import Array, Namespace, Update
from optfactory.rules.ieee import ieee


class FunctionalExecutor(StateArrays):
    """A `core.step.Executor` for one call of a `TracedUpdate`, whose arguments these are.

    The step leaves `increments`, the new `state`, and the main optimizer's values in `main`.
    """

    def __init__(
        self,
        layout: StateLayout,
        state: Mapping[str, Array],
        params: Sequence[Array] | None = None,
        hyperparams: Mapping[str, Array] | None = None,
        grads: Sequence[Array | None] = (),
        usable: Array | None = None,
    ) -> None:
        super().__init__(layout, state)
        if params is not None:
            self.state |= recoded(self, params)
        self._recipe, self._params, self._hyperparams = layout.recipe, params, hyperparams or {}
        self._usable, self._rule_xp = usable, self.xp.working_in(ieee_floats=True)
        self.increments: list[Array | None] = [None] * len(grads)
        self._grads: dict[str, Operand] = {}
        self._has_grad: dict[str, Array] = {}
        self._totals: dict[tuple[str, int], Array] = {}
        self._shared: dict[str, Array] = {}
        for bucket in layout.buckets if grads else ():
            given = np.array([grads[position] is not None for position in bucket.positions])
            mask = bool(given.all()) or self.trace.number(self.functions.asarray(given, "bool"))
            self._has_grad[bucket.key] = mask
            for pack in bucket.packs:
                if given[list(pack.indices)].any():
                    self._grads[pack.key] = self.tensor(pack, grads, working_dtype(bucket.dtype))

    @property
    def reading_passes(self) -> int:
        """Sums over one tensor are the framework's to schedule."""
        totals = (total for bucket in self.layout.buckets for total in outline(bucket.bound).totals)
        return max((total.level + 1 for total in totals), default=0)

    def accumulate(self, scale: Array, must_be_finite: bool) -> None:
        for bucket in self.layout.buckets:
            counter, mask = f"{bucket.key}:{MICRO_BATCHES}", self._has_grad[bucket.key]
            before = self.trace.number(self.state[counter])
            self.store({counter: before + 1}, mask)
            for pack in self._with_gradients(bucket):
                key, grad = f"{pack.key}:{GRAD_SUM}", self._grads[pack.key]
                window = {MICRO_BATCHES: before, GRAD_SUM: self.read(pack, key)}
                _, changed = ACCUMULATION.apply(
                    self.xp, bucket.dtype, grad, None, window, {}, scale
                )
                self.store({key: changed[GRAD_SUM]}, mask, pack)

    def close_window(self, when: Array) -> None:
        self.store({f"{bucket.key}:{MICRO_BATCHES}": 0 for bucket in self.layout.buckets}, when)

    def bind(self, progress: Progress) -> Array:
        for bucket in self.layout.buckets if self._recipe.accumulate > 1 else ():
            all_given = self._has_grad[bucket.key] is True
            counted = self.trace.number(self.state[f"{bucket.key}:{MICRO_BATCHES}"]) > 0
            self._has_grad[bucket.key] = counted
            for pack in bucket.packs:
                # A parameter with no gradient in this window still holds an earlier window's sum.
                total = self.read(pack, f"{pack.key}:{GRAD_SUM}")
                self._grads[pack.key] = total if all_given else self.xp.where(counted, total, 0.0)
        return both(self._start_weight_slots(), self._bind_hyperparameters())

    def _start_weight_slots(self) -> Array:
        """Copy the weights into the slots that start as them. It returns a true value.

        A `where` on every update would make XLA copy all weights. So would a weight's update that
        did not wait for this, so each is made to depend on the result.
        """
        late = [(x, name) for x in self.layout.buckets for name, s in x.slots.items() if s.weights]
        if not late:
            return True
        if (params := self._params) is None:
            raise TargetError("This rule keeps weights, so pass the parameters too.")
        marks = {(x.key, k): self.read(None, f"{x.key}:{started_name(k)}") for x, k in late}
        waits = (both(self._has_grad[key], mark == 0) for (key, _), mark in marks.items())
        counts = [self.functions.max(self.xp.where(x, 1.0, 0.0).array) for x in waits]
        is_due = (self.trace.number(reduce(operator.add, counts)) > 0).array
        places = [(bucket, name, pack) for bucket, name in late for pack in bucket.packs]
        keys = [f"{pack.key}:{name}" for _, name, pack in places]

        def first(bucket: Bucket, name: str, pack: Pack) -> Array:
            own = {
                k: self.read(pack, f"{pack.key}:{k}")
                for k in {name, COMPENSATION} & {*bucket.slots}
            }
            own[started_name(name)] = marks[bucket.key, name]
            weights = bucket.bound.exact_weights(
                self.xp, bucket.dtype, self.tensor(pack, params, bucket.dtype), own
            )
            return started(self.xp, own, name, weights).array

        done, *arrays = self.functions.cond(
            is_due,
            lambda: self.trace.apart(lambda: [is_due, *(first(*place) for place in places)]),
            lambda: [self.functions.asarray(True, "bool"), *map(self.state.get, keys)],
        )
        self.state.update(zip(keys, arrays, strict=True))
        return self.trace.number(done)

    def _bind_hyperparameters(self) -> Array:
        """Put the recipe's value in place of any that is out of range, and say if none is.

        Holding the slots back as well would make XLA copy each of them, on every layout.
        """
        recipe, bases = self._recipe, self._recipe.bases
        given = {k: self.trace.number(x, self.trace.wide) for k, x in self._hyperparams.items()}
        main = self.main = {**bases, **given, **scheduled(self.xp, recipe, self.progress)}
        names, tests = list(self.layout.guarded), [True]
        if self._usable is not None:
            names += [name for name in given if name not in recipe.schedules]
            tests = [self.trace.number(self._usable)]
        for name in names:
            tests.append(valid := in_range(recipe.option(name), main[name], bases[name]))
            main[name] = self.xp.where(valid, main[name], bases[name])
        if not names:
            return tests[0]
        # XLA repeats cheap arithmetic in each tensor's kernel, but no exponential.
        return self.xp.exp(self.xp.where(reduce(both, tests), 0.0, 1.0)) < 2

    @cached_property
    def _measured(self) -> dict[str, int]:
        """The packs that have a gradient and are not empty, each with its place among them."""
        keys = (pack.key for bucket in self.layout.buckets for pack in bucket.packs)
        own = [key for key in keys if key in self._grads and 0 not in self._grads[key].shape]
        return {key: place for place, key in enumerate(own)}

    def gradient_norms(self, p: float, each: bool) -> tuple[Array, Sequence[Array]]:
        norm, *own = gradient_norms(self.trace, [self._grads[k] for k in self._measured], p, each)
        return norm, own

    def clip_units(self, clip: UnitClip) -> None:
        if self._params is None:
            raise TargetError("Adaptive clipping reads the parameters, so pass them too.")
        for pack in (pack for bucket in self.layout.buckets for pack in bucket.packs):
            if pack.key in self._measured:
                grad = self._grads[pack.key]
                self._grads[pack.key] = clipped_by_unit(self, pack, grad, self._params, clip)

    def _with_gradients(self, bucket: Bucket) -> list[Pack]:
        return [pack for pack in bucket.packs if pack.key in self._grads]

    def _call(
        self, bucket: Bucket, scalars: BucketScalars, pack: Pack, scale: Scale
    ) -> tuple[PackCall, Callable[[Namespace], Update]]:
        """A pack's operands, and the function of `xp` that applies the rule to them."""
        if isinstance(scale, list):
            scale = scale[self._measured[pack.key]] if pack.key in self._measured else 1.0
        call = PackCall(self, bucket, scalars, pack, self._params)
        return call, partial(call.apply, grad=self._grads[pack.key], scale=scale)

    def _pass(self, bucket: Bucket, level: int | None = None) -> Pass:
        totals, family = outline(bucket.bound).totals, bucket.bound.family
        sums = {x.column: ieee(self._totals.get((family, k), 0.0)) for k, x in enumerate(totals)}
        return Pass(self._rule_xp, totals, sums | {SIZE: 1.0}, level)

    def reduce(self, level: int, scale: Scale) -> None:
        for bucket in self.layout.buckets:
            totals = outline(bucket.bound).totals
            if all(total.level != level for total in totals):
                continue
            indices = {total.column: index for index, total in enumerate(totals)}
            scalars = BucketScalars(self, bucket, self.main)
            for pack in self._with_gradients(bucket):
                _, run = self._call(bucket, scalars, pack, scale)
                for column, x in self._pass(bucket, level).read(run).items():
                    key = bucket.bound.family, indices[column]
                    share = self.summed(pack, x, self._has_grad[bucket.key])
                    self._totals[key] = self._totals.get(key, 0.0) + share

    def update(self, scale: Scale, when: Array, in_range: Array) -> None:
        for bucket in self.layout.buckets:
            scalars, changes = BucketScalars(self, bucket, self.main), {}
            moves = both(when, self._has_grad[bucket.key])
            scalars.numbers["_moves"] = both(moves, in_range)
            for pack in self._with_gradients(bucket):
                grad = self._grads[pack.key].array
                is_chunked = may_chunk(bucket, pack) and self.functions.prefers_loops(grad)
                update = self._update_in_chunks if is_chunked else self._update_pack
                increment, changes[pack.key] = update(bucket, scalars, pack, scale, moves)
                parts = pack.split(self.functions, increment, self.offset)
                for position, part in zip(pack.positions, parts, strict=True):
                    self.increments[position] = part
            self._update_scalars(bucket, scalars, changes, moves)

    def _update_pack(
        self, bucket: Bucket, scalars: BucketScalars, pack: Pack, scale: Scale, moves: Array
    ) -> Update:
        """Store a pack's arrays. Return its increment's array, and the slots as the rule gave."""
        call, run = self._call(bucket, scalars, pack, scale)
        gates = self.functions.gates_slots and moves is not True and bucket.bound.rule.fusable
        self.trace.records = gates
        increment, changed = run(self._pass(bucket).xp)
        self.trace.records = False
        weights_move = scalars.numbers["_moves"]
        whens = {COMPENSATION: weights_move}  # It is part of the weight.
        if gates:
            increment, changed, names = gated(moves, increment, changed, call.uncoded)
            whens |= dict.fromkeys(names, True)
        for name, x in call.stored(changed).items():
            self.store({f"{pack.key}:{name}": x}, whens.get(name, moves), pack)
        # Adding -0.0 changes no bit of any weight.
        increment = self.xp.where(weights_move, increment, -0.0)
        return self.trace.array(increment, working_dtype(bucket.dtype)), changed

    def _update_in_chunks(
        self, bucket: Bucket, scalars: BucketScalars, pack: Pack, scale: Scale, moves: Array
    ) -> Update:
        """As `_update_pack`. The loop gives the increment in place of the gradient."""
        # Only the scalars of this call are compiled.
        _, changed = self._call(bucket, scalars, pack, scale)[1](self._pass(bucket).xp)
        keys = [f"{pack.key}:{name}" for name, slot in bucket.slots.items() if not slot.scalar]
        arrays = {key: self.state[key] for key in keys} | {"grad": self._grads[pack.key].array}
        arrays |= {"param": self._params[pack.positions[0]]} if self._params else {}

        def update(shape: tuple[int, ...], chunk: dict[str, Array]) -> dict[str, Array]:
            own, part = copy(self), replace(pack, shapes=(shape,))
            own.state = self.state | chunk
            own._grads = self._grads | {pack.key: self.operand(part, chunk["grad"])}
            own._params = self._params and [chunk["param"]] * len(self._params)
            increment, _ = self.trace.apart(
                lambda: own._update_pack(bucket, scalars, part, scale, moves)
            )
            new = {key: own.state[key] for key in keys if own.state[key] is not chunk[key]}
            return new | {"grad": increment}

        new = in_chunks(self.functions, math.prod(pack.shape), arrays, update)
        increment = new.pop("grad")
        self.state.update(new)
        return increment, changed

    def _update_scalars(
        self, bucket: Bucket, scalars: BucketScalars, changes: Mapping[str, Progress], moves: Array
    ) -> None:
        for name, key in scalars.keys.items():
            if name == STEP:  # Counted as an integer, since float32 stops counting at 2**24.
                self.store({key: self.trace.number(self.state[key]) + 1}, moves)
            elif changes:
                by_pack = {k: new.get(name, scalars.slots[name]) for k, new in changes.items()}
                self.store({key: self._by_parameter(bucket, name, by_pack)}, moves)
        for name in bucket.bound.shared:
            # Where groups make a shared slot differ, the largest value counts.
            if values := [new[name] for new in changes.values() if name in new]:
                value = self.trace.array(
                    self.xp.where(moves, values[0], -math.inf), self.trace.wide
                )
                largest, key = (
                    self.trace.number(self.functions.max(value)),
                    bucket.bound.shared_key(name),
                )
                self._shared[key] = self.xp.maximum(largest, self._shared.get(key, -math.inf))

    def shared_slots(self) -> Progress:
        old = self.progress
        return {k: self.xp.where(x == -math.inf, old[k], x) for k, x in self._shared.items()}

    def _by_parameter(self, bucket: Bucket, name: str, by_pack: Mapping[str, Array]) -> Array:
        """A scalar slot's new values. They differ by pack if they depend on a sum or a shape."""
        first, *others = by_pack.values()
        if any(is_tensor(x) and x.shape for x in by_pack.values()):
            cause = (
                " Under layer_decay, a stack's h.lr is one." if bucket.group.layer_scales else ""
            )
            raise ContractError(f"The scalar slot {name!r} was given an array.{cause}")
        if not is_tensor(first) and all(x is first or _equal_floats(x, first) for x in others):
            return first
        values = []
        for pack in bucket.packs:
            value = self.trace.array(by_pack.get(pack.key, 0.0), self.trace.wide)
            value = pack.pick(self.functions, int, value) if len(value.shape) else value
            values.append(self.functions.reshape(value, (1,)))
        return self.trace.number(self.functions.concatenate(values))

    def eval_weights(self) -> list[Array]:
        assert self._params is not None
        weights = list(self._params)
        self._bind_hyperparameters()
        for bucket in (x for x in self.layout.buckets if x.bound.rule.eval_weights):
            scalars = BucketScalars(self, bucket, self.main)
            for pack in bucket.packs:
                call = PackCall(self, bucket, scalars, pack, self._params)
                joined = self.trace.array(call.eval_weights(self._rule_xp), bucket.dtype)
                parts = pack.split(self.functions, joined, self.offset)
                for position, own in zip(pack.positions, parts, strict=True):
                    weights[position] = own
        return weights


def _equal_floats(a: Array, b: Array) -> bool:
    return isinstance(a, float) and isinstance(b, float) and a == b
