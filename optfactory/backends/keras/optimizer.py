"""A recipe as a Keras 3 optimizer."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import keras

from optfactory.backends.keras.parameters import find_variables
from optfactory.backends.keras.platform import PLATFORM
from optfactory.backends.keras.run import LACKS, KerasRun
from optfactory.backends.traced import as_float, check_traceable
from optfactory.errors import ArgumentError, OptFactoryWarning, TargetError, at
from optfactory.recipe.loading import load_recipe
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules.unsupported import BY_FRAMEWORK

_TWO_OWNERS = (
    "The recipe's schedule sets this value, and so does other code, such as a "
    "LearningRateScheduler or ReduceLROnPlateau callback. Keep one of the two."
)
# Keras would do these around the recipe, blind to its groups, windows and skips, and not save them.
_NOT_ATTRIBUTES = {
    name: BY_FRAMEWORK["keras"][name].advice
    for name in "clipnorm clipvalue global_clipnorm gradient_accumulation_steps use_ema".split()
} | {"weight_decay": "This optimizer's rule has no weight decay."}


def build(recipe: Recipe, target: Any, engine: str) -> "RecipeOptimizer":
    """Build the optimizer for a model, which need not be built yet, or for a list of variables."""
    check_traceable(recipe, "auto" if PLATFORM.in_place else engine, LACKS)
    optimizer = RecipeOptimizer(recipe, target)
    optimizer.optfactory_run.engine = engine
    if getattr(target, "built", True):
        variables = find_variables(target)[0]
        if not variables:
            raise TargetError("The target holds no trainable variables.")
        # The recipe's faults show now, though Keras allocates state at the first step.
        optimizer.optfactory_run.plan(variables)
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

    The main optimizer's numbers are attributes, under any of their spellings. As in Keras's own
    optimizers, a compiled step sees changes to `learning_rate` alone.
    """

    def __init__(
        self,
        recipe: Recipe,
        target: Any = None,
        infos: Sequence[ParameterInfo] = (),
        name: str | None = None,
    ) -> None:
        name = name or recipe.optimizer.name.rpartition(":")[2]
        super().__init__(learning_rate=recipe.lr_at(0), name=name)
        # The recipe decays the weights, and the attribute shows its value.
        self.__dict__.pop("weight_decay", None)
        self.optfactory_run = KerasRun(self, recipe, target, infos)

    def build(self, variables: Sequence[Any]) -> None:
        # A `LossScaleOptimizer` builds its inner optimizer whether or not that is built.
        if self.built:
            self._check_variables_are_known(variables)
            return
        self.optfactory_run.allocate(list(variables))
        super().build(list(variables))

    def build_on_target(self) -> None:
        """Allocate the state for the target's trainable variables, unless that is done."""
        if not self.built:
            target = self.optfactory_run.target
            if target is None or not getattr(target, "built", True):
                raise TargetError("The model has no variables yet. Build it, or call it once.")
            self.build(find_variables(target)[0])

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        target = self.optfactory_run.target
        if not self.built and target is not None:
            given = () if trainable_variables is None else trainable_variables
            # The first call may bring gradients for only some of the variables.
            if set(map(id, given)) <= set(map(id, find_variables(target)[0])):
                self.build_on_target()
        super().apply(grads, trainable_variables)

    def load_own_variables(self, store: Any) -> None:
        """Keras would pass over the state in a weights file, unless a step has been taken."""
        if len(store.keys()) > len(self.variables) and self.optfactory_run.target is not None:
            self.build_on_target()
        # Keras compares only the number of variables, which packing makes a poor guide.
        saved = [store[str(index)].shape for index in range(len(store.keys()))]
        if len(saved) == len(self.variables) and saved != [v.shape for v in self.variables]:
            message = "Skipping variable loading: the optimizer was saved for other variables."
            warnings.warn(message, OptFactoryWarning, stacklevel=2)
        else:
            super().load_own_variables(store)

    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        placed = [None] * len(self.optfactory_run.variables)
        for grad, variable in zip(grads, variables, strict=True):
            placed[self._get_variable_index(variable)] = grad
        self.optfactory_run.step(placed, learning_rate)

    def _apply_weight_decay(self, variables: Any) -> None:
        """The rule does that."""

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        raise ArgumentError("Give the recipe a group instead: {match: '*.bias', weight_decay: 0}.")

    def finalize_variable_values(self, var_list: Any) -> None:
        """Called at the end of `fit`, where the skips of a compiled step can first be seen."""
        super().finalize_variable_values(var_list)
        run = self.optfactory_run
        # `fit` also calls this on its way out of an error, when the state may be gone.
        if run.state and sys.exc_info()[0] is None:
            run.check_skips(int(run.state["skips"].numpy()), warn=True)

    @property
    def iterations(self) -> Any:
        """The updates applied so far, which leaves out micro-batches and skipped updates."""
        return self.optfactory_run.state.get("updates", self._iterations)

    def _get_current_learning_rate(self) -> Any:
        rate = super()._get_current_learning_rate()
        return _ScheduledRate(rate) if "lr" in self.optfactory_run.recipe.schedules else rate

    def _option(self, attribute: str) -> str | None:
        """The option that an attribute's name spells, if any."""
        run = self.__dict__.get("optfactory_run")
        return run and run.recipe.optimizer.rule.spellings.get(attribute)

    def __getattr__(self, attribute: str) -> Any:
        option = self._option(attribute)
        if option is None:
            if attribute == "weight_decay":
                return None
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {attribute!r}")
        run = self.optfactory_run
        if option == "lr":
            return self.learning_rate
        if option in run.recipe.schedules:
            if not run.state:
                return run.recipe.value_at(option, 0)
            return as_float(run.to_numpy(run.update.scheduled(run.read(None)[1])[option]))
        return run.numbers.get(option, run.recipe.optimizer.options[option])

    def __setattr__(self, attribute: str, value: Any) -> None:
        option = self._option(attribute)
        if option is None:
            if attribute in _NOT_ATTRIBUTES and value:
                with at(attribute):
                    raise ArgumentError(_NOT_ATTRIBUTES[attribute])
            super().__setattr__(attribute, value)
            return
        run = self.optfactory_run
        with at(attribute):
            if option in run.recipe.schedules:
                raise ArgumentError(_TWO_OWNERS)
            if option == "lr":
                super().__setattr__("learning_rate", value)
            elif option in run.numbers:
                run.numbers[option] = run.recipe.optimizer.rule.options[option].check(value)
            else:
                raise ArgumentError("This decides the formula, so it is fixed when building.")

    def get_config(self) -> dict[str, Any]:
        run = self.optfactory_run
        return {
            "name": self.name,
            "learning_rate": super().get_config()["learning_rate"],
            "recipe": run.recipe.to_dict(),
            "numbers": dict(run.numbers),
            "loss_scale_factor": self.loss_scale_factor,
            "parameters": [asdict(replace(info, former=None)) for info in run.trainable_infos()],
            # Where it cannot find this class, Keras ends its error with the config.
            "hint": "Run `import optfactory.backends.keras` before loading, or pass compile=False.",
        }

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: Any = None
    ) -> "RecipeOptimizer":
        config = keras.saving.deserialize_keras_object(dict(config), custom_objects)
        infos = [ParameterInfo(**_with_tuples(info)) for info in config["parameters"]]
        recipe = load_recipe(config["recipe"])
        check_traceable(recipe, "auto", LACKS)
        optimizer = cls(recipe, infos=infos, name=config["name"])
        optimizer.loss_scale_factor = config.get("loss_scale_factor")
        for name, value in {**config["numbers"], "lr": config["learning_rate"]}.items():
            if name not in recipe.schedules:
                setattr(optimizer, name, value)
        return optimizer


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """A config passes through JSON, which turns tuples into lists."""
    return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
