"""A recipe as an `mlx.optimizers.Optimizer`."""

import sys
from typing import Any

import mlx.core as mx
from mlx import optimizers

from optfactory.backends.attributes import options_named, read_attribute
from optfactory.backends.traced import as_float, check_traceable
from optfactory.errors import ArgumentError, at
from optfactory.recipe.model import Recipe
from optfactory_mlx.parameters import assign
from optfactory_mlx.run import Described, MlxRun
from optfactory_mlx.schedules import with_schedules
from optfactory_mlx.state import TWO_OWNERS, evaluate


class Optimizer(optimizers.Optimizer):  # type: ignore[misc]
    """Use it as any of MLX's own. Without a target, `init` or the first update allocates `state`.

    The rule's options are attributes, such as `learning_rate`, `betas` and `weight_decay`. A new
    value for a number also reaches a step that is already compiled.
    """

    optfactory_run: MlxRun

    def __init__(
        self,
        recipe: Recipe,
        target: Any,
        engine: str = "auto",
        described: Described | None = None,
        **schedules: Any,
    ) -> None:
        check_traceable(recipe, engine)
        super().__init__()
        self.optfactory_run = MlxRun(with_schedules(recipe, schedules), target, engine, described)

    def init(self, parameters: Any) -> None:
        """Allocate the state for a module or a dict of arrays, unless that is done."""
        # A `MultiOptimizer` may have no share for this one.
        if self.optfactory_run.described is None and parameters:
            self.optfactory_run.bind(parameters)

    def update(self, model: Any, gradients: Any) -> None:
        assign(model, self.apply_gradients(gradients, model))

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        run = self.optfactory_run
        if run.evaluating:  # The model's arrays may change, so ahead of reading them.
            run.check_training("step")
        # There, a parameter without a gradient is another optimizer's, which returns it too.
        is_one_of_many = isinstance(
            sys._getframe(1).f_locals.get("self"), optimizers.MultiOptimizer
        )
        if run.described is None and (gradients or not is_one_of_many):
            run.bind(parameters, only=gradients if is_one_of_many else None)
        if not is_one_of_many:
            gradients = run.with_window(gradients, parameters)
        return run.step(gradients, parameters)

    @property
    def state(self) -> dict[str, mx.array]:
        return self.optfactory_run.state.entries

    @state.setter
    def state(self, state: dict[str, mx.array]) -> None:
        self.optfactory_run.load(state)

    def __getattr__(self, name: str) -> Any:
        value = read_attribute(self, name, self._read_option)
        return list(value) if name == "betas" else value

    def _read_option(self, option: str) -> Any:
        run = self.optfactory_run
        value = self.state.get(run.state.number_keys.get(option, ""))
        return run.recipe.optimizer.options[option] if value is None else as_float(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if options_named(self, name):
            self._set_numbers(name, value)
        else:
            super().__setattr__(name, value)

    def _set_numbers(self, name: str, value: Any) -> None:
        run = self.optfactory_run
        optimizer = run.recipe.optimizer
        # An array may be traced, and then its value cannot be checked.
        is_array = isinstance(value, mx.array) and not value.ndim and name != "betas"
        is_array = is_array and not evaluate(value)
        given = (
            {optimizer.rule.spellings[name]: value}
            if is_array
            else optimizer.normalise({name: value})
        )
        with at(name):
            if given.keys() & run.recipe.schedules.keys():
                run.state.show_schedules()
                raise ArgumentError(TWO_OWNERS)
            if given.keys() - run.state.number_keys.keys():
                raise ArgumentError("It was fixed when the optimizer was built. Build it again.")
        run.write(None, {}, given)

    def __reduce__(self) -> tuple[Any, ...]:
        run = self.optfactory_run
        return Optimizer, (run.recipe, run.target, run.engine, run.described), dict(self.state)

    def __setstate__(self, state: dict[str, mx.array]) -> None:
        self.state = state
