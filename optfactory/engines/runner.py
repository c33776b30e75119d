"""Run a formula over a whole model: split it into parts, and keep that plan while it holds."""

from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.engines.array import ArrayPart
from optfactory.engines.compact.part import CompactArrayPart
from optfactory.engines.formula import Formula, working_dtype
from optfactory.engines.library import FREED, Library
from optfactory.engines.planning import choose_engine, fitted_state, overlapping
from optfactory.engines.work import Member, Part, Scale, Work
from optfactory.errors import StateError, TargetError
from optfactory.rules import Array


class Runner:
    """One step is `take`, then `powers` and `apply` as needed, then `release`.

    Each work's own formula is run, unless `formula` is given. With `wide_grads`, the gradients
    of 16-bit parameters are float32. Everything that can fail does so in `take`.
    """

    def __init__(
        self,
        library: Library,
        engine: str,
        formula: Formula | None = None,
        wide_grads: bool = False,
    ) -> None:
        self._library, self._engine = library, engine
        self._formula, self._wide_grads = formula, wide_grads
        self._outline: object = None
        self._objects: list[Any] = []
        self._parts: list[tuple[Part, list[int]]] = []
        self._dormant: list[int] = []
        self._count = 0
        self.report: dict[str, tuple[str, str]] = {}

    def take(self, works: Sequence[Work]) -> None:
        """Check the parameters, state and gradients, and plan again if anything has moved."""
        grads: list[Array | None] = []
        objects: list[Any] = []
        outline = []
        for settings, _, params, own_grads, states, _ in works:
            grads += own_grads
            objects += params
            objects += states
            outline.append((settings.formula, len(params)))
        if not self._holds(outline, objects, grads):
            self._outline, self._objects = None, []  # Old state is freed before new is made.
            self._plan(works, grads)
            self._outline, self._objects = outline, objects
        for part, positions in self._parts:
            part.take(grads if len(positions) == len(grads) else [grads[i] for i in positions])

    def _holds(self, outline: object, objects: list[Any], grads: Sequence[Array]) -> bool:
        if outline != self._outline or not all(map(is_, objects, self._objects)):
            return False
        for position in self._dormant:
            if grads[position] is not None:
                return False
        for part, _ in self._parts:
            if not part.is_current():
                return False
        return True

    def _plan(self, works: Sequence[Work], grads: Sequence[Array | None]) -> None:
        library = self._library
        self._parts, self._dormant = [], []
        self._count = sum(len(work.params) for work in works)
        awake: list[tuple[int, Formula, Member]] = []
        position = 0
        for index, work in enumerate(works):
            formula = self._formula or work.settings.formula
            for name, param, grad, state in zip(*work[1:5], strict=True):
                # No state is made for a parameter that has never had a gradient.
                if grad is None and formula.counter not in state:
                    self._dormant.append(position)
                else:
                    member = Member(name, index, param, state, work.layouts.get(name))
                    state.update(self._fitted(formula, work.settings.options, member))
                    awake.append((position, formula, member))
                position += 1
        shared = overlapping(library, [member.param for _, _, member in awake])
        buckets: dict[tuple[Any, ...], tuple[list[int], list[Member]]] = {}
        self.report = {}
        for order, (position, formula, member) in enumerate(awake):
            kind, reason = choose_engine(library, formula, member.param, self._engine)
            if reason == FREED and grads[position] is not None:
                raise TargetError(f"The parameter {member.name!r} cannot be updated: {FREED}.")
            if order in shared:
                kind, reason = ArrayPart, "it shares memory with another parameter"
            self.report[member.name] = kind.engine, reason
            key = kind, formula, library.dtype(member.param), library.device(member.param)
            positions, members = buckets.setdefault(key, ([], []))
            positions.append(position)
            members.append(member)
        for (kind, formula, dtype, _), (positions, members) in buckets.items():
            if kind is ArrayPart and formula.compact_slots(dtype):
                kind = CompactArrayPart
            grad_dtype = working_dtype(dtype) if self._wide_grads else dtype
            self._parts.append((kind(library, formula, members, dtype, grad_dtype), positions))

    def _fitted(self, formula: Formula, options: dict[str, Any], member: Member) -> dict[str, Any]:
        name, _, param, state, _ = member
        try:
            return fitted_state(self._library, formula, options, name, param, state)
        except StateError:
            if float(state.get(formula.counter, 1)):
                raise
        # The parameter was resized while its state held nothing, as an embedding may be.
        return fitted_state(self._library, formula, options, name, param, {})

    def powers(self, p: float) -> NDArray[np.float64]:
        """Each gradient's sum of `|g|**p`, or its largest `|g|` when `p` is infinite."""
        if len(self._parts) == 1 and not self._dormant:
            return self._parts[0][0].powers(p)
        powers = np.zeros(self._count)
        for part, positions in self._parts:
            powers[positions] = part.powers(p)
        return powers

    def apply(self, works: Sequence[Work], scale: Scale) -> None:
        """Update every parameter that has a gradient."""
        settings = [work.settings for work in works]
        for part, positions in self._parts:
            part.apply(settings, scale if isinstance(scale, float) else scale[positions])

    def release(self) -> None:
        """Let go of the gradients, so that the framework can free them."""
        for part, _ in self._parts:
            part.release()
