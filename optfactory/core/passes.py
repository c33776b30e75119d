"""Run a rule's own code in passes, where a sum needs more than the arrays at hand."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from optfactory.core.program import SIZE, Reduction
from optfactory.errors import PluginError
from optfactory.rules import Array, Namespace
from optfactory.rules.namespace import UNREHEARSED


class _PassEnded(BaseException):
    """The rest of the rule adds nothing to this pass."""


class Pass:
    """One call of a rule, which makes these `deferred` reductions in this order.

    Those of earlier passes are answered from `sums`, by column. Without a `level`, that is all of
    them. Unless they are all totals, they include every sum over the tensor.
    """

    def __init__(
        self,
        xp: Namespace,
        deferred: Sequence[Reduction],
        sums: Mapping[int, Array] | Sequence[Array],
        level: int | None = None,
    ) -> None:
        self._pending, self._sums, self._level = list(deferred), sums, level
        self._operands: dict[int, Array] = {}
        self.xp = xp.with_functions(total=self._reduced)
        if not all(reduction.total for reduction in deferred):
            self.xp = self.xp.with_functions(
                # On a device, a number is an array without dimensions.
                sum=lambda x: self._reduced(x) if x.ndim else x,
                norm=lambda x: xp.sqrt(self._reduced(x * x)) if x.ndim else xp.abs(x),
                size=lambda x: sums[SIZE] if x.ndim else 1,
            )

    def read(self, run: Callable[[Namespace], Any]) -> dict[int, Array]:
        """Run the rule as far as this reading pass needs. Return, by column, what it would sum."""
        with suppress(_PassEnded):
            if any(reduction.level == self._level for reduction in self._pending):
                run(self.xp)
        return self._operands

    def _reduced(self, x: Array) -> Array:
        if not self._pending:
            raise PluginError(UNREHEARSED)
        reduction = self._pending.pop(0)
        if self._level is None or reduction.level < self._level:
            return self._sums[reduction.column]
        if reduction.level == self._level:
            self._operands[reduction.column] = x
            if all(later.level != self._level for later in self._pending):
                raise _PassEnded
        return self._sums[SIZE]  # Nothing in this pass depends on it, so any number will do.
