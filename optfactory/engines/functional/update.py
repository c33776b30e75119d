"""A recipe as one pure function of gradients and state."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from optfactory.core import progress
from optfactory.core.slots import COMPENSATION
from optfactory.core.step import step
from optfactory.engines.functional.executor import FunctionalExecutor
from optfactory.engines.functional.functions import dtype_name
from optfactory.engines.functional.layout import StateLayout
from optfactory.errors import TargetError
from optfactory.rules import Array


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


class TracedUpdate(StateLayout):
    """A recipe bound to a list of parameters, as a pure function of their gradients and state."""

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
        grads, params = self._each(self.as_real, grads), params and self._each(self.as_real, params)
        ex = FunctionalExecutor(self, state, params, hyperparams, grads, usable)
        report = step(self.recipe, ex, ex.progress, flush=flush, measure=measure)
        if report.grad_norm is not None:
            ex.store({"grad_norm": report.grad_norm}, report.closed)
        ex.store(ex.progress)
        applied, lr = (
            ex.trace.array(report.applied, "bool"),
            ex.trace.array(ex.main["lr"], self.wide),
        )
        return Step(self._each(self.as_complex, ex.increments), ex.state, applied, lr)

    def _each(self, convert: Callable[[int, Array], Array], arrays: Sequence[Array]) -> list[Array]:
        return [*map(convert, count(), arrays)] if self.complex_dtypes else list(arrays)

    def eval_weights(
        self, params: Sequence[Array], state: Mapping[str, Array], hyperparams: Mapping[str, Array]
    ) -> list[Array]:
        """The weights to evaluate, each in its parameter's dtype."""
        ex = FunctionalExecutor(self, state, self._each(self.as_real, params), hyperparams)
        return self._each(self.as_complex, ex.eval_weights())

    def recoded(self, params: Sequence[Array], state: Mapping[str, Array]) -> dict[str, Array]:
        """The arrays that the next update would first convert, converted."""
        new = FunctionalExecutor(self, state, params).state
        return {key: array for key, array in new.items() if array is not state[key]}

    def dtype_to_load(self, key: str, array: Array) -> str:
        """An array's own dtype if `recoded` is to convert it, and else that of its spec."""
        spec = self.specs[key]
        if spec.slot != COMPENSATION:
            return spec.dtype
        return "float32" if "float" in dtype_name(array) else dtype_name(array)

    def check_gradients(self, grads: Sequence[Array | None]) -> None:
        """Refuse a gradient that would broadcast against its parameter."""
        for info, grad in zip(self.original_infos, grads, strict=True):
            if grad is not None and tuple(grad.shape) != info.shape:
                shapes = f"shape {tuple(grad.shape)}, not {info.shape}"
                raise TargetError(f"The gradient of {info.name!r} has {shapes}.")

    def scheduled(self, state: Mapping[str, Array], groups: bool = False) -> dict[str, Array]:
        """The next update's values of the main optimizer's schedules, and if asked the groups'."""
        ex = FunctionalExecutor(self, state)
        values = progress.scheduled(ex.xp, self.recipe, ex.progress)
        names = values if groups else self.recipe.schedules
        return {name: ex.trace.array(values[name], self.wide) for name in names}

    def after_metric(self, state: Mapping[str, Array], metric: Array) -> dict[str, Array]:
        """The state once the schedules have seen a metric, which is a scalar array or a number."""
        ex = FunctionalExecutor(self, state)
        metric = ex.trace.number(metric, self.wide)
        ex.store(progress.after_metric(ex.xp, self.recipe, ex.progress, metric))
        return ex.state
