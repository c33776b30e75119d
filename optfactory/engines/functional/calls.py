"""A bucket's bound rule, with the arguments that it takes for each pack."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optfactory.core.bound_rule import CLIP_VALUE, Named
from optfactory.core.slots import COMPENSATION, SIXTEEN_BIT, started_name, working_dtype
from optfactory.engines.functional.arrays import StateArrays
from optfactory.engines.functional.compact import PackCoder
from optfactory.engines.functional.layout import Bucket, Pack, own_rates
from optfactory.errors import TargetError
from optfactory.recipe.groups import Group
from optfactory.rules import Array, Namespace, Update
from optfactory.rules.ieee import ieee


def _options(
    group: Group, main: Mapping[str, Array], base_lr: float, variables: Mapping[float, Array]
) -> dict[str, Array]:
    """`group.options`, computed from the variables that stand for its numbers."""
    if not variables:
        return group.options(main, base_lr)
    own = {name: variables.get(x, x) for name, x in own_rates(group).items()}
    unscaled = replace(group, optimizer=group.optimizer.with_options(own), lr_scale=1.0)
    options = unscaled.options(main, base_lr)
    return options | {"lr": options["lr"] * variables.get(group.lr_scale, group.lr_scale)}


class BucketScalars:
    """What a bucket's packs have in common: `numbers`, and the scalar and shared slots."""

    def __init__(self, arrays: StateArrays, bucket: Bucket, main: Mapping[str, Array]) -> None:
        bound, recipe, trace = bucket.bound, arrays.layout.recipe, arrays.trace
        options = _options(bucket.group, main, recipe.optimizer.options["lr"], arrays.variables)
        options[CLIP_VALUE] = recipe.clip_value
        self.numbers = {name: ieee(options[name]) for name in bound.numbers}
        self.keys = {
            k: f"{bucket.key}:{k}" for k, x in bound.slots(bucket.dtype).items() if x.scalar
        }
        self.slots = {
            k: trace.number(arrays.state[key], trace.wide) for k, key in self.keys.items()
        }
        self.slots |= {name: arrays.progress[bound.shared_key(name)] for name in bound.shared}
        # A second moment that was flushed to zero would leave so small an eps as the whole divisor.
        self.least_square: Array = 0.0
        if arrays.functions.flushes_denormals and "eps" in self.numbers:
            least = float(np.finfo(working_dtype(bucket.dtype)).tiny)
            self.least_square = arrays.xp.where(self.numbers["eps"] < 1e-16, least, 0.0)


class PackCall:
    """One pack's operands, decoded and in the layout that its rule expects."""

    def __init__(
        self,
        arrays: StateArrays,
        bucket: Bucket,
        scalars: BucketScalars,
        pack: Pack,
        params: Sequence[Array] | None,
    ) -> None:
        self._arrays, self._bucket, self._pack, self._scalars = arrays, bucket, pack, scalars
        bound, trace = bucket.bound, arrays.trace
        trace.working, trace.pick = working_dtype(bucket.dtype), arrays.pick(pack)
        trace.least_square = scalars.least_square
        self._info = info = arrays.layout.infos[pack.positions[0]]
        slots = bound.slots(bucket.dtype)
        self._keys = {k: key for k in slots if (key := f"{pack.key}:{k}") in arrays.layout.specs}
        self._stored = {name: arrays.state[key] for name, key in self._keys.items()}
        self.state = {
            name: self._turned(arrays.read(pack, key), info.to_canonical, name)
            for name, key in self._keys.items()
        }
        if pack.compact:
            self._coder = PackCoder(trace, bound, bucket.dtype, pack.shapes, arrays.pick(pack))
            decoded = self._coder.decoded(self._stored)
            self.state |= {k: self._turned(x, info.to_canonical) for k, x in decoded.items()}
        if params is None and bucket.dtype in SIXTEEN_BIT:
            raise TargetError("The update of 16-bit parameters reads them, so pass them too.")
        self._param = params and self._turned(
            arrays.tensor(pack, params, bucket.dtype), info.to_canonical
        )
        self._numbers = scalars.numbers
        if info.stack and not bound.rule.elementwise:
            self._numbers = {**self._numbers, "stack": info.stack}
        if bucket.group.layer_scales:
            shape = pack.shape if bound.rule.fusable else info.canonical_shape or ()
            column = np.reshape(bucket.group.layer_scales, (-1, *[1] * (len(shape) - 1)))
            scales = arrays.operand(pack, arrays.functions.asarray(column, trace.working))
            self._numbers = {**self._numbers, "lr": self._numbers["lr"] * scales}

    def _turned(self, x: Array, turn: Any, slot: str | None = None) -> Array:
        like_param = slot is None or self._bucket.slots[slot].scope == "element"
        return turn(self._arrays.xp, x) if like_param and not self._bucket.bound.rule.fusable else x

    def apply(self, xp: Namespace, grad: Array, scale: Array) -> Update:
        """The increment as it is stored, and the slots as the rule gave them."""
        grad, state = self._turned(grad, self._info.to_canonical), self.state | self._scalars.slots
        # The executor has started these.
        state |= {started_name(name): 1.0 for name, x in self._bucket.slots.items() if x.weights}
        self._arrays.trace.transposed_shape = grad.shape if grad.axes == (1, 0) else None
        if self._pack.packed:
            xp = xp.with_functions(positions=self._packed_positions)
        try:
            increment, changed = self._bucket.bound.apply(
                xp, self._bucket.dtype, grad, self._param, state, self._numbers, scale
            )
        except (TypeError, AttributeError, ValueError) as error:
            if self._param is None:
                raise TargetError(
                    "This update reads the parameters (weight decay does), so pass them too."
                ) from error
            raise
        increment = self._arrays.spread(self._pack, increment, grad)
        return self._turned(increment, self._info.to_stored), changed

    def _packed_positions(self, x: Array) -> Array:
        """Each parameter counts from 0, as on the other engines."""
        pack, asarray = self._pack, self._arrays.functions.asarray
        width = pack.shape[1]
        firsts = np.concatenate([np.arange(0, math.prod(shape), width) for shape in pack.shapes])
        grid = asarray(firsts[:, None], "int32") + asarray(np.arange(width), "int32")
        return self._arrays.operand(pack, grid)

    @property
    def uncoded(self) -> dict[str, Array]:
        """The rule's own slots that are stored as it gives them."""
        slots = self._bucket.slots
        return {k: x for k, x in self.state.items() if not slots[k].coded and k != COMPENSATION}

    def stored(self, changed: Named) -> dict[str, Array]:
        """The new arrays of the slots that are not scalar."""
        names = [name for name in self._keys if name in changed]
        new = {k: self._arrays.spread(self._pack, changed[k], self.state[k]) for k in names}
        new = {k: self._turned(x, self._info.to_stored, k) for k, x in new.items()}
        if self._pack.compact:
            new |= self._coder.encoded(new, self._stored, changed[self._bucket.bound.counter])
        return {name: new[name] for name in self._keys if name in new}

    def eval_weights(self, xp: Namespace) -> Array:
        bucket, state = self._bucket, self.state | self._scalars.slots
        weights = bucket.bound.eval_weights(xp, bucket.dtype, self._param, state, self._numbers)
        return self._turned(weights, self._info.to_stored)
