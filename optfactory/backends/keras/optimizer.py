"""A recipe as a Keras 3 optimizer.

Uses private interfaces: the base class's variables and helpers, as its own subclasses do.
"""

import sys
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import keras

from optfactory.backends.attributes import options_named, read_attribute
from optfactory.backends.keras import arguments, checkpoints
from optfactory.backends.keras.layout import Layout
from optfactory.backends.keras.parameters import find_variables
from optfactory.backends.keras.platform import PLATFORM, calling_model
from optfactory.backends.keras.run import LACKS, KerasRun
from optfactory.backends.traced import as_float, check_traceable
from optfactory.core.hyperparameters import checked_value
from optfactory.core.slots import SIXTEEN_BIT
from optfactory.errors import ArgumentError, TargetError, at
from optfactory.options import Number
from optfactory.recipe.loading import load_recipe
from optfactory.recipe.model import Recipe
from optfactory.recipe.schedules.function import split_functions

_TWO_OWNERS = (
    "The recipe's schedule sets this value, and so does other code, such as a "
    "LearningRateScheduler or ReduceLROnPlateau callback. Keep one of the two."
)


def build(recipe: Recipe, target: Any, engine: str, **own: Any) -> "RecipeOptimizer":
    """Build the optimizer for a model, which need not be built yet, a list of variables, or None.

    `own` holds the arguments that `arguments.translates` picks.
    """
    check_traceable(recipe, "auto" if PLATFORM.in_place else engine, LACKS)
    name = own.pop("name", None)
    with at("loss_scale_factor"):
        loss_scale_factor = Number(None, above=True).check(own.pop("loss_scale_factor", None))
    given = {key: own.pop(key) for key in arguments.ARGUMENTS if key in own}
    if given:
        recipe = arguments.with_arguments(recipe, given)
    recipe, rate = arguments.with_schedules(recipe, own)
    optimizer = RecipeOptimizer(recipe, target, name, given)
    optimizer.optfactory_run.engine = engine
    optimizer.loss_scale_factor = loss_scale_factor
    if rate is not None:
        optimizer.learning_rate = rate
    if target is not None and getattr(target, "built", True):
        variables = find_variables(target)[0]
        if not variables:
            raise TargetError("The target holds no trainable variables.")
        # The recipe's faults show now, though Keras allocates state at the first step.
        Layout.of(variables, target).plan(recipe)
    return optimizer


class _ScheduledRate(keras.Variable):  # type: ignore[misc]
    """Shows the rate's variable, and refuses to change it. Keras itself must be able to."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable

    def __getattr__(self, attribute: str) -> Any:
        return getattr(super().__getattribute__("_variable"), attribute)

    @property
    def value(self) -> Any:
        return self._variable.value

    def assign(self, value: Any) -> None:
        with at("learning_rate"):
            raise ArgumentError(_TWO_OWNERS)


@keras.saving.register_keras_serializable(package="optfactory")
class RecipeOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Runs a whole recipe. Get one from `optfactory.build`.

    The main optimizer's numbers are attributes, under any of their spellings.
    """

    _learning_rate: Any

    def __init__(
        self,
        recipe: Recipe,
        target: Any = None,
        name: str | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        name = name or recipe.optimizer.name.rpartition(":")[2]
        super().__init__(learning_rate=recipe.lr_at(0), name=name)
        # The recipe decays the weights, and the attribute shows its value.
        self.__dict__.pop("weight_decay", None)
        if self._learning_rate.dtype in SIXTEEN_BIT:  # `floatx` would round the rate, or zero it.
            self._untrack_variable(self._learning_rate)
            rate = keras.initializers.Constant(recipe.lr_at(0))
            self._learning_rate = self.add_variable((), rate, "float32", name="learning_rate")
        self.optfactory_run = KerasRun(self, recipe, target)
        self.optfactory_run.arguments = dict(given or {})
        self.__dict__.update(self.optfactory_run.arguments)

    def build(self, variables: Sequence[Any]) -> None:
        # A `LossScaleOptimizer` builds its inner optimizer whether or not that is built.
        if self.built:
            self._check_variables_are_known(variables)
            return
        self.optfactory_run.allocate(list(variables))
        # Keras would allocate sums and averages of its own.
        self.__dict__.update(use_ema=False, gradient_accumulation_steps=None)
        super().build(list(variables))
        self.__dict__.update(self.optfactory_run.arguments)

    def build_on_target(self) -> None:
        """Allocate the state for the target's trainable variables, unless that is done."""
        if not self.built:
            self.optfactory_run.bind()
            if (target := self.optfactory_run.target) is None:
                raise TargetError(
                    "This optimizer has no variables yet. Compile a model with it, or call "
                    "optimizer.build(variables)."
                )
            if not getattr(target, "built", True):
                raise TargetError("The model has no variables yet. Build it, or call it once.")
            self.build(find_variables(target)[0])

    @PLATFORM.as_written
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Take one micro-batch. All that Keras's own does around an update is the run's job."""
        if len(grads) == 0:
            return
        run = self.optfactory_run
        variables = None if trainable_variables is None else list(trainable_variables)
        if not self.built:
            own = [] if run.target is None else find_variables(run.target)[0]
            # The first call may bring gradients for only some of the variables.
            if variables is None or set(map(id, variables)) <= set(map(id, own)):
                self.build_on_target()
            else:
                self.build(variables)
        if variables is None:
            variables = self._trainable_variables
        else:
            self._check_variables_are_known(variables)
        if len(grads) != len(variables):
            raise ArgumentError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        positions = run.layout.present(range(len(run.variables)))
        placed = [None] * len(run.variables)
        for grad, variable in zip(*self._filter_empty_gradients(grads, variables), strict=True):
            position = positions[self._get_variable_index(variable)]
            if placed[position] is not None:
                raise ArgumentError(f"{run.layout.infos[position].name!r} is listed twice.")
            placed[position] = grad
        run.step(placed)
        self._iterations.assign(self._iterations.value + 1)

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        run = self.optfactory_run
        # `fit` passes values by position, so one variable would get the state of another.
        if (unfrozen := run.unfrozen()) and calling_model() is run.target:
            raise TargetError(
                f"{unfrozen[0].path!r} was unfrozen after the optimizer was built. Build it again."
            )
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    def save_own_variables(self, store: Any) -> None:
        self.optfactory_run.bind()
        self.optfactory_run.fetch()
        super().save_own_variables(store)
        checkpoints.save(self.optfactory_run, store)

    def load_own_variables(self, store: Any) -> None:
        run = self.optfactory_run
        run.check_loadable()
        after_loading, run.after_loading = run.after_loading, None
        if (count := checkpoints.load(run, store)) and after_loading:
            after_loading(count)

    def set_weights(self, weights: Sequence[Any]) -> None:
        checkpoints.set_weights(self.optfactory_run, weights)

    def eval(self) -> None:
        """Give the model the weights to evaluate, until `train`."""
        self.optfactory_run.start_evaluating("eval")

    def train(self) -> None:
        """Bring back the training weights, for a loop of your own. `fit` does so itself."""
        self.optfactory_run.resume_training()

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Spare these variables, and those whose `name` holds one of these regular expressions.

        As in Keras, call it before the optimizer is built. A call replaces any earlier one.
        """
        run = self.optfactory_run
        if self.built:
            raise ArgumentError("Call exclude_from_weight_decay before the optimizer is built.")
        recipe = run.exclusions.in_recipe([], []) if run.exclusions else run.recipe
        run.exclusions = arguments.DecayExclusions(recipe, var_list or (), var_names or ())
        run.recipe = recipe

    def finalize_variable_values(self, var_list: Any) -> None:
        """Called at the end of `fit`, where the skips of a compiled step can first be seen."""
        run = self.optfactory_run
        # `fit` also calls this on its way out of an error, when the state may be gone.
        if run.state and sys.exc_info()[0] is None:
            run.check_skips(int(run.state["skips"].numpy()), warn=True)
            if run.ends_on_average and not run.refuses_steps:
                run.start_evaluating("resting")
                run.keep(None, {})

    @property
    def iterations(self) -> Any:
        """The updates applied so far, which leaves out micro-batches and skipped updates."""
        self.optfactory_run.sync()
        return self.optfactory_run.state.get("updates", self._iterations)

    def _get_current_learning_rate(self) -> Any:
        self.optfactory_run.sync()
        rate = super()._get_current_learning_rate()
        return _ScheduledRate(rate) if "lr" in self.optfactory_run.recipe.schedules else rate

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "weight_decay" and not options_named(self, attribute):
            return None
        return read_attribute(self, attribute, self._read_option)

    def _read_option(self, option: str) -> Any:
        run = self.optfactory_run
        if option == "lr":
            return self.learning_rate
        if option in run.recipe.schedules:
            if not run.state:
                return run.recipe.value_at(option, 0)
            return as_float(run.to_numpy(run.update.scheduled(run.read(None)[1])[option]))
        return run.numbers.get(option, run.recipe.optimizer.options[option])

    def __setattr__(self, attribute: str, value: Any) -> None:
        if options_named(self, attribute):
            with at(attribute):
                self._set_options(attribute, value)
            return
        if "optfactory_run" in vars(self):
            with at(attribute):
                self._check_settable(attribute, value)
        if attribute == "loss_scale_factor" and value != getattr(self, attribute, value):
            with at(attribute):
                self.optfactory_run.recompile()
        super().__setattr__(attribute, value)

    def _check_settable(self, attribute: str, value: Any) -> None:
        if attribute == "weight_decay" and value:
            raise ArgumentError("This optimizer's rule has no weight decay.")
        fixed = (*arguments.IN_RECIPE, *(arguments.WITH_EMA if self.use_ema else ()))
        if attribute in fixed and (value or None) != (getattr(self, attribute) or None):
            raise ArgumentError(f"This is fixed when building. Pass {attribute}= to build.")

    def _set_options(self, attribute: str, value: Any) -> None:
        run, spec = self.optfactory_run, self.optfactory_run.recipe.optimizer
        option = spec.rule.spellings.get(attribute)
        given = {option: value} if option else spec.normalise({attribute: value})
        if given.keys() & run.recipe.schedules.keys():
            raise ArgumentError(_TWO_OWNERS)
        if option == "lr":
            run.fetch()
            if callable(value) and value is not self._learning_rate:
                run.recompile()
            elif isinstance(value, Real):
                value = checked_value(spec.rule, "lr", float(value))
            super().__setattr__("learning_rate", value)
        elif given.keys() <= run.numbers.keys():
            run.set_numbers({name: spec.rule.options[name].check(x) for name, x in given.items()})
        else:
            raise ArgumentError("This decides the formula, so it is fixed when building.")

    def get_config(self) -> dict[str, Any]:
        run = self.optfactory_run
        run.bind()
        recipe, functions = split_functions(run.recipe)
        schedules = {name: getattr(x, "schedule", x) for name, x in functions.items()}
        return {
            "name": self.name,
            "learning_rate": super().get_config()["learning_rate"],
            "recipe": recipe.to_dict(),
            "schedules": keras.saving.serialize_keras_object(schedules),
            "arguments": keras.saving.serialize_keras_object(run.arguments),
            "numbers": dict(run.numbers),
            "loss_scale_factor": self.loss_scale_factor,
            **run.layout_to_save().to_config(),
            # Where it cannot find this class, Keras ends its error with the config.
            "hint": "Run `import optfactory.backends.keras` before loading, or pass compile=False.",
        }

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: Any = None
    ) -> "RecipeOptimizer":
        config = keras.saving.deserialize_keras_object(dict(config), custom_objects)
        recipe = load_recipe(config["recipe"])
        check_traceable(recipe, "auto", LACKS)
        for name, schedule in config.get("schedules", {}).items():
            recipe = arguments.with_function_of_batch(recipe, name, schedule)
        given = {k: x for k, x in config.get("arguments", {}).items() if k in arguments.ARGUMENTS}
        optimizer = cls(recipe, name=config["name"], given=given)
        optimizer.optfactory_run.layout = Layout.from_config(config)
        optimizer.loss_scale_factor = config.get("loss_scale_factor")
        for name, value in {**config["numbers"], "lr": config["learning_rate"]}.items():
            if name not in recipe.schedules:
                setattr(optimizer, name, value)
        return optimizer
