"""The backend declaration: the contract between a framework's adapter and the core."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from optfactory.backends.evaluation import TRAINING, Evaluator
from optfactory.backends.slots import Slots
from optfactory.errors import ArgumentError, EngineError, at
from optfactory.observing import Observer
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo

DENSE_ONLY = "On this backend the update gets dense gradients, which list every row."


def refuse_lazy_rows(recipe: Recipe) -> None:
    """For a backend that hands on no sparse gradients."""
    if recipe.has_lazy_rows:
        with at("lazy_rows", source=recipe.source):
            raise ArgumentError(f"{DENSE_ONLY} Remove lazy_rows.")


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A framework's adapter.

    `build(recipe, target, engine)` returns the framework's kind of optimizer, with a `Run` in
    its attribute `optfactory_run`. `describe(target)` lists the target's parameters. `lacks` maps
    each feature that the backend refuses to the reason. Name the entry point after the
    framework's top-level package, and `build` infers the backend from a target. One that
    `captures` honours `capturable=True`. One that `binds_later` is given None for a target that
    the user left out.

    `translates(name, value)` picks, from arrays and from arguments that a recipe refuses, those
    that only the framework's optimizers take. `build` gets them as keywords, and puts their meaning
    into the recipe.
    """

    plugin_kind: ClassVar[str] = "backends"

    build: Callable[..., Any]
    describe: Callable[[Any], list[ParameterInfo]]
    lacks: Mapping[str, str] = field(default_factory=dict)
    interface: int = 1
    captures: bool = False
    binds_later: bool = False
    translates: Callable[[str, Any], bool] = lambda name, value: False


@dataclass
class Snapshot:
    """An optimizer's whole state, in no framework's terms.

    `infos` lists the parameters that are not frozen. `slots` maps their names to their state, as
    NumPy arrays in PyTorch's layout; counters such as `step` have no dimensions. `options` maps
    the same names to the numeric hyperparameters as they stand, which a user may have changed,
    and `switches` to the others, which decide the formula. `ordered` says whether `infos` is in
    the order of the model's definition; with None, it is unless the names look sorted. `frozen`
    holds the parameters that the recipe freezes, by their position among all. `former` says that
    the run reads its model as `recipe.former` describes, and `overflowed` that a loss scaler's
    overflow has spoilt the open window.

    The rest serves only `framework`, the one that wrote it. `groups` lists the names in each of its
    groups, with the group's other keys. `extras` holds, by name, what others keep in a parameter's
    state, and `shared_extras` what they keep beside it.
    """

    progress: dict[str, float]
    infos: list[ParameterInfo]
    slots: dict[str, dict[str, Any]]
    options: dict[str, dict[str, float]]
    switches: dict[str, dict[str, Any]] = field(default_factory=dict)
    ordered: bool | None = False
    frozen: dict[int, ParameterInfo] = field(default_factory=dict)
    former: bool = False
    overflowed: bool = False
    framework: str | None = None
    groups: list[tuple[list[str], Any]] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    shared_extras: Any = None


class Run(Evaluator, ABC):
    """What `optfactory`'s functions need from a built optimizer.

    A functional framework, such as JAX, passes its `state` and gets the new one back. The others
    pass None, change the optimizer in place, and return None.
    """

    observers: list[Observer]
    takes_deferred = False
    """Whether `restore` calls `np.asarray` on each slot, so that a file is read as it goes."""

    @property
    def framework(self) -> str:
        """What a state file records as its origin: a plugin's package. Built-ins name theirs."""
        return type(self).__module__.partition(".")[0]

    @abstractmethod
    def current_lr(self, state: Any) -> float:
        """The base rate of the next update."""

    @abstractmethod
    def grad_norm(self, state: Any) -> float | None:
        """The last gradient norm measured, before clipping."""

    @abstractmethod
    def report_metric(self, metric: Any, state: Any) -> Any:
        """Give a validation metric to the schedules that follow one."""

    @abstractmethod
    def flush(self, state: Any, params: Any) -> Any:
        """Apply the mean of an unfinished accumulation window."""

    @abstractmethod
    def engine_report(self) -> dict[str, tuple[str, str]]:
        """Each parameter's name, mapped to the engine that runs it and the reason."""

    @abstractmethod
    def snapshot(self, state: Any) -> Snapshot:
        """Read the state. The arrays may share memory with it."""

    @abstractmethod
    def restore(self, snapshot: Snapshot, state: Any) -> Any:
        """Take over a snapshot whose names and shapes are already checked against this run's.

        The run may keep the arrays and write to them. A slot that is absent starts afresh.
        """

    def regroup(self, former: bool, state: Any) -> Any:
        """Read the model as `recipe.former` describes, or as a new run does, ahead of `restore`.

        Where both give the same run, nothing changes. If loading then fails, the opposite call
        must bring back the optimizer as it was.
        """
        return state

    def slots(self, state: Any) -> Slots:
        """Open the state, to read or write one slot."""
        raise EngineError("This backend gives no access to single slots.")

    def eval_weights(self, state: Any, params: Any) -> Any:
        """Return the weights to evaluate, in a tree like `params`."""
        raise ArgumentError("On this backend, write `with eval_weights(opt):`, with no keywords.")

    def load_training_weights(self, slots: Mapping[str, Any], state: Any, params: Any) -> Any:
        """Finish loading a snapshot whose `slots` may hold training weights. Return the state."""
        kept = {}
        if any(TRAINING in own for own in slots.values()):
            with self.weights() as weights:
                kept = weights.unpack(slots)
        self.load_kept(kept)
        return state

    def check_params(self, params: Any, needed: bool) -> None:
        """Check `load_state`'s `params`, which are `needed` if the file holds training weights."""
        if params is not None:
            raise ArgumentError("This optimizer knows its parameters, so pass no params=.")

    def follow(self, hyperparameters: Mapping[str, Any]) -> None:  # noqa: B027
        """Follow the given hyperparameters that are arrays, where native optimizers do."""

    def step_in_backward(self, optimizer: Any) -> Any:
        raise ArgumentError("step_in_backward is for PyTorch, whose backward pass has hooks.")

    def add_observer(self, observer: Observer) -> None:
        """Attach an observer, or raise if this backend cannot serve it."""
        if any(observer is attached for attached in self.observers):
            raise ArgumentError("This observer is already attached.")
        self.observers.append(observer)
