"""A Keras optimizer's variables, for evaluation and for reading and writing slots.

Uses private interfaces: how an optimizer indexes its variables.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope

from optfactory.backends.evaluation import Weights
from optfactory.backends.keras.platform import PLATFORM
from optfactory.backends.slots import Owner
from optfactory.backends.traced_slots import TracedSlots
from optfactory.backends.traced_weights import TracedWeights
from optfactory.errors import StateError
from optfactory.rules import Array


class _KerasWeights(TracedWeights):
    def __init__(self, run: Any) -> None:
        opened, layout = run.read(None), run.layout
        self._variables = dict(zip((x.name for x in opened[0].infos), run.variables, strict=True))
        self._must_return = run.refuses_steps
        params = [
            keras.ops.zeros(info.shape, dtype) if variable is None else _value(variable)
            for variable, info, dtype in zip(
                run.variables, layout.infos, layout.dtypes, strict=True
            )
        ]
        super().__init__(opened, params, run.to_numpy)

    def __contains__(self, name: str) -> bool:
        """A variable that is frozen between two fits stays as the first one left it."""
        variable = self._variables.get(name)
        return variable is not None and (self._must_return or getattr(variable, "trainable", True))

    def to_evaluate(self) -> Iterator[tuple[str, Array]]:
        """A rule does not see a constraint, which Keras applies after each update."""
        for name, values in super().to_evaluate() if self.counts[0] else ():
            if name in self:
                constraint = getattr(self._variables[name], "constraint", None)
                yield name, constraint(values) if constraint else values

    def copy(self, name: str) -> Array:
        # Assigning may write into a variable's own memory, and a compiled step may donate that.
        return keras.ops.copy(super().copy(name))


@contextmanager
def opened_weights(run: Any) -> Iterator[Weights]:
    if in_stateless_scope() or PLATFORM.is_traced(keras.ops.add(0, 0)):
        raise StateError(
            "The model holds its weights to evaluate, and a compiled step cannot exchange them. "
            "Call optimizer.train() first."
        )
    with PLATFORM.updating():
        yield (weights := _KerasWeights(run))
        for position, values in weights.changed.items():
            run.variables[position].assign(keras.ops.copy(values))


class KerasSlots(TracedSlots):
    def __init__(self, run: Any) -> None:
        run.optimizer.build_on_target()
        run.fetch()
        self._run = run
        super().__init__(
            run.update,
            lambda key: _value(run.state[key]),
            lambda arrays: run.write(None, arrays, {}),
            lambda position: keras.ops.stop_gradient(_value(run.variables[position])),
        )

    def to_numpy(self, array: Array) -> Any:
        return self._run.to_numpy(array)

    def find(self, param: Any) -> Owner:
        run, indices = self._run, self._run.optimizer._trainable_variables_indices
        key = run.optimizer._var_key(param) if isinstance(param, keras.Variable) else None
        if (index := indices.get(key)) is not None:
            for position in sorted(run.layout.absent):
                index += position <= index
            param = run.update.infos[index].name
        return super().find(param)


def _value(variable: Any) -> Any:
    return PLATFORM.dense(variable.value if isinstance(variable, keras.Variable) else variable)
