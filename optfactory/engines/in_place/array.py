"""The array engine: a rule's own code, run on the framework's arrays."""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import working_dtype
from optfactory.engines.in_place.part import Member, Part, Scale, Settings
from optfactory.errors import PluginError
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Array, Namespace
from optfactory.rules.ieee import NEEDS_IEEE, ieee

_AS_STORED = ParameterInfo("", None)


class ArrayPart(Part):
    """Works on any device and layout, and for matrix rules."""

    engine = "array"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.xp = self.library.xp.working_in(working_dtype(self.dtype))
        self._described = self.library.describe(self.arrays())
        self._counters = [name for name, slot in self.slots.items() if slot.scalar]
        self._grads: dict[int, Array] = {}
        device = self.library.device(self.params[0])
        self._batch_size = self.library.batch_size(device)
        self._layouts = [self._layout(member) for member in self.members]
        # A rule on whole tensors takes several at once if they are plain, and of one shape.
        self._kinds = [
            self.bound.elementwise
            or (row if self.library.obstacle(p) else (tuple(p.shape), layout.axes, layout.stack))
            for row, (p, layout) in enumerate(zip(self.params, self._layouts, strict=True))
        ]
        self._sizes = [math.prod(param.shape) for param in self.params]

    def _layout(self, member: Member) -> ParameterInfo:
        """How a rule on whole tensors sees this parameter."""
        if member.layout is None or self.bound.elementwise:
            return _AS_STORED
        # Slots of other shapes, such as Adafactor's, stay as torch.optim lays them out.
        turns = not (self.bound.rule.norms_only or any(s.shape for s in self.slots.values()))
        return replace(
            _AS_STORED, axes=member.layout.axes if turns else None, stack=member.layout.stack
        )

    def is_current(self) -> bool:
        try:
            return bool(self.library.describe(self.arrays()) == self._described)
        except AttributeError:  # A slot was removed, or holds something else.
            return False

    def take(self, grads: Sequence[Array | None]) -> None:
        self._grads = {
            row: self.library.gradient(member.name, grad, member.param, self.grad_dtype, False)
            for row, (member, grad) in enumerate(zip(self.members, grads, strict=True))
            if grad is not None
        }

    def release(self) -> None:
        self._grads = {}

    def powers(self, p: float) -> NDArray[np.float64]:
        powers = np.zeros(len(self.members))
        if rows := [row for row in self._grads if self._sizes[row]]:
            powers[rows] = self.library.powers([self._grads[row] for row in rows], p)
        return powers

    def apply(self, settings: Sequence[Settings], scale: Scale) -> None:
        scales = [scale] * len(self.members) if isinstance(scale, float) else scale.tolist()
        alike: dict[tuple[Any, ...], list[int]] = {}
        for row in self._grads:
            member = self.members[row]
            counts = [float(member.state[name]) for name in self._counters]
            alike.setdefault((self._kinds[row], member.work, scales[row], *counts), []).append(row)
        with np.errstate(all="ignore"):
            for (_, work, factor, *counts), rows in alike.items():
                counters = dict(zip(self._counters, counts, strict=True))
                for batch in self._batches(rows):
                    try:
                        self._update(batch, settings[work], factor, counters)
                    except NEEDS_IEEE:  # The formula raised, so nothing is written yet.
                        self._update_in_ieee(batch, settings[work], factor, counters)

    def _update_in_ieee(
        self, rows: list[int], settings: Settings, scale: float, counters: dict[str, float]
    ) -> None:
        part, settings = copy(self), copy(settings)
        part.xp = self.xp.working_in(working_dtype(self.dtype), ieee_floats=True)
        settings.numbers = [ieee(number) for number in settings.numbers]
        part._update(rows, settings, scale, {name: ieee(x) for name, x in counters.items()})

    def _batches(self, rows: list[int]) -> Iterator[list[int]]:
        """Split the rows so that the formula's temporaries stay small."""
        batch: list[int] = []
        size = 0
        for row in rows:
            size += self._sizes[row] + 1
            if batch and size > self._batch_size:
                yield batch
                batch, size = [], self._sizes[row] + 1
            batch.append(row)
        yield batch

    def _update(
        self, rows: list[int], settings: Settings, scale: float, counters: dict[str, float]
    ) -> None:
        library, xp = self.library, self.xp
        members: list[Member] = [self.members[row] for row in rows]
        whole = not self.bound.elementwise
        pack = library.pack_one if whole and len(rows) == 1 else library.pack
        stored = {
            name: [member.state[name] for member in members]
            for name in self.slots
            if name in members[0].state
        }
        state = {name: pack(arrays) for name, arrays in stored.items() if name not in counters}
        params = [member.param for member in members]
        grad, param = pack([self._grads[row] for row in rows]), pack(params)
        layout = self._layouts[rows[0]]
        numbers = settings.named_numbers() | ({"stack": layout.stack} if layout.stack else {})

        def run(grad: Array, param: Array, state: dict[str, Array]) -> Any:
            if self.grad_dtype != working_dtype(self.dtype):
                grad = xp.astype(grad, working_dtype(self.dtype))
            if layout.axes:
                grad, param = layout.to_canonical(xp, grad), layout.to_canonical(xp, param)
                state = {name: layout.to_canonical(xp, x) for name, x in state.items()}
            increment, changed = self.bound.apply(
                xp, self.dtype, grad, param, state | counters, numbers, scale
            )
            if _is_complex(increment) or any(map(_is_complex, changed.values())):
                raise FloatingPointError("A negative number was raised to a fractional power.")
            for name in counters:
                new = changed.get(name, 0.0)
                if not (isinstance(new, int | float) or getattr(new, "shape", None) == ()):
                    raise PluginError(f"The scalar slot {name!r} was given an array.")
            if layout.axes:
                increment = _to_stored(xp, layout, increment)
                changed |= {k: _to_stored(xp, layout, changed[k]) for k in state if k in changed}
            return increment, changed

        stacked = whole and len(rows) > 1
        increment, changed = (library.for_packs(run) if stacked else run)(grad, param, state)
        # A rule may return one of its inputs, which the writes below are about to change.
        inputs = {id(operand) for operand in (param, *state.values())}
        changed = {name: new * 1 if id(new) in inputs else new for name, new in changed.items()}
        library.write(params, increment, [(stored[name], new) for name, new in changed.items()])


def _to_stored(xp: Namespace, layout: ParameterInfo, x: Array) -> Array:
    return layout.to_stored(xp, x) if getattr(x, "ndim", 0) else x


def _is_complex(x: Array) -> bool:
    dtype = getattr(x, "dtype", None)
    if dtype is None:
        return isinstance(x, complex)
    return bool(dtype.kind == "c" if isinstance(dtype, np.dtype) else dtype.is_complex)
