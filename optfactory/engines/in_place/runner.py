"""Run a formula over a whole model, through a plan that is kept while it holds."""

from collections.abc import Sequence
from itertools import compress, count
from operator import is_, is_not
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optfactory.core.bound_rule import BoundRule
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.notices import no_kernel
from optfactory.engines.in_place.part import GroupTensors, Part, Scale
from optfactory.engines.in_place.plan import Plan, any_given
from optfactory.engines.in_place.table import FusedPart
from optfactory.errors import EngineError
from optfactory.rules import Array


class Runner:
    """One step is `take`, then `powers` and `apply` as needed, then `release`.

    Each work's own formula is run, unless `formula` is given. With `wide_grads`, the gradients
    of 16-bit parameters are float32. Everything that can fail does so before `apply`.
    A part without any gradient is neither checked nor run.
    """

    def __init__(
        self,
        library: Library,
        engine: str,
        bound: BoundRule | None = None,
        wide_grads: bool = False,
    ) -> None:
        self._library, self._engine = library, engine
        self._bound, self._wide_grads = bound, wide_grads
        self._forget()

    def _forget(self) -> None:
        self._plan = Plan(self._library, self._engine, self._bound, self._wide_grads)
        self._outline: list[tuple[BoundRule, int, int]] = []
        self._params: list[Array] = []
        self._states: list[dict[str, Array]] = []
        self._busy: list[tuple[Part, list[int], Any]] = []

    @property
    def report(self) -> dict[str, tuple[str, str]]:
        """By name, the engine of each parameter that has state, and why."""
        return self._plan.report

    def take(self, works: Sequence[GroupTensors]) -> None:
        """Check the parameters, state and gradients, and plan again what has changed."""
        grads: list[Array | None] = []
        params: list[Array] = []
        states: list[dict[str, Array]] = []
        outline = []
        for settings, _, own_params, own_grads, own_states, layouts in works:
            outline.append((settings.bound, id(layouts), len(params)))
            grads += own_grads
            params += own_params
            states += own_states
        if not all(map(is_, states, self._states)):
            self._forget()  # Old state is freed before new is made.
        elif not all(map(is_, params, self._params)):
            for position in compress(count(), map(is_not, params, self._params)):
                self._plan.replace(position, params[position])
                self._params[position] = params[position]
        if outline == self._outline and len(params) == len(self._params):
            plan = self._plan
            is_due = (plan.dormant or plan.steps_to_merge) and plan.is_due(grads)
            if not is_due and self._hand_out(grads, False):
                return
        elif not self._has_only_grown(outline, len(params)):
            self._forget()
        try:
            self._plan.revise(works, grads, [start for _, _, start in outline])
        except BaseException:
            self._forget()
            raise
        self._outline, self._params, self._states = outline, params, states
        self._layouts = [work.layouts for work in works]  # Keeps their ids from reuse.
        self._hand_out(grads, True)

    def _has_only_grown(self, outline: list[tuple[BoundRule, int, int]], total: int) -> bool:
        """Whether each planned position is still in its work."""
        known = len(self._outline)
        end = outline[known][2] if len(outline) > known else total
        return outline[:known] == self._outline and end >= len(self._params)

    def _hand_out(self, grads: list[Array | None], checked: bool) -> bool:
        """Give each part its gradients. False if one of the parts no longer holds."""
        busy = self._busy = []
        for entry in self._plan.parts:
            part, positions, _ = entry
            own = grads if len(positions) == len(grads) else [grads[i] for i in positions]
            if own[0] is not None or any_given(own):
                if not (checked or part.is_current()):
                    self.release()
                    return False
                busy.append(entry)
                part.take(own)
        return True

    def powers(self, p: float) -> NDArray[np.float64]:
        """Each gradient's sum of `|g|**p`, or its largest `|g|` when `p` is infinite."""
        powers = np.zeros(len(self._params))
        for part, positions, _ in self._busy:
            try:
                own = part.powers(p)
            except EngineError as error:  # A norm's kernel is compiled when it is first needed.
                if not isinstance(part, FusedPart):
                    raise
                no_kernel(self._engine, str(error))
                own = part.unfused_powers(p)
            if len(own) == len(powers):
                return own
            powers[positions] = own
        return powers

    def apply(self, works: Sequence[GroupTensors], scale: Scale) -> None:
        """Update every parameter that has a gradient."""
        settings = [work.settings for work in works]
        for part, positions, _ in self._busy:
            part.apply(settings, scale if isinstance(scale, float) else scale[positions])

    def release(self) -> None:
        """Let go of the gradients, so that the framework can free them."""
        for part, _, _ in self._busy:
            part.release()
