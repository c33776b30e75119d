"""Put the weights to evaluate in a model, and bring back the training weights.

Meanwhile the training weights are kept, and a checkpoint holds them. The model's own checkpoint
then holds the weights to evaluate, and may be loaded before or after the optimizer's. So each kept
array has a fingerprint of the weights that took its place, which tells when it is due back.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, NamedTuple

from optfactory.errors import EngineError, OptFactoryWarning, StateError
from optfactory.recipe.model import Recipe
from optfactory.rules import Array

TRAINING, FINGERPRINT = SAVED_KEYS = "training:weights", "training:fingerprint"
"""Where a checkpoint holds a `Kept`, beside the slots. No rule can use a name with a colon."""

Mode = Literal["block", "eval", "resting", "loaded"]
"""Why training weights are kept.

In a `block` of `eval_weights`, and after `eval()`, a step raises. The other two end when training
goes on: a trainer is `resting` between epochs and after the last, and after a checkpoint is
`loaded` the model's may still follow. In those two, weights that a user has put in the model stay.
"""


class Kept(NamedTuple):
    weights: Array
    fingerprint: int


def fingerprint(bits: Array) -> int:
    """Of float32 values viewed as int32. It is the same in any layout, and fits in a float64."""
    return int(bits.sum()) % 2**52


class Weights(ABC):
    """A model's parameters, by name, as an optimizer's run can read and overwrite them."""

    counts: object = None
    """The run's counters, which reveal a compiled step that could not refuse to run."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    def is_lazy(self, name: str) -> bool:
        """Whether the parameter has no values yet, which loading the model may give it."""
        return False

    @abstractmethod
    def to_evaluate(self) -> Iterator[tuple[str, Array]]:
        """The weights to evaluate, of the parameters that have such."""

    @abstractmethod
    def copy(self, name: str) -> Array: ...

    @abstractmethod
    def assign(self, name: str, values: Array) -> None: ...

    @abstractmethod
    def fingerprint(self, name: str) -> int: ...

    @abstractmethod
    def to_host(self, name: str, values: Array) -> Any:
        """A parameter's values for a file: NumPy's, in the working dtype and PyTorch's layout."""

    @abstractmethod
    def from_host(self, name: str, values: Any) -> Array: ...

    def due(self, kept: Mapping[str, Kept]) -> dict[str, Kept]:
        """The kept weights whose parameter still holds the weights that took their place."""
        return {
            name: x
            for name, x in kept.items()
            if name in self and self.fingerprint(name) == x.fingerprint
        }

    def put_back(self, kept: Mapping[str, Kept]) -> None:
        for name in reversed(list(kept)):  # Parameters may share memory.
            if name in self:
                self.assign(name, kept[name].weights)

    def unpack(self, slots: Mapping[str, Mapping[str, Any]]) -> dict[str, Kept]:
        """The training weights among a snapshot's slots."""
        return {
            name: Kept(self.from_host(name, own[TRAINING]), int(own[FINGERPRINT]))
            for name, own in slots.items()
            if TRAINING in own and (name in self or self.is_lazy(name))
        }


class Evaluator:
    """The part of a `Run` that exchanges its model's weights. A backend supplies `weights`."""

    recipe: Recipe
    evaluating: Mode | None = None
    kept: Mapping[str, Kept] = {}
    _counts: object = None
    _put_back: Mapping[str, int] = {}
    """The fingerprints of the training weights that a loaded checkpoint has already put back."""

    def weights(self) -> AbstractContextManager[Weights]:
        """Open the model's parameters. What is assigned has reached the model on leaving."""
        raise EngineError("This backend cannot put other weights in its model.")

    def keep(self, mode: Mode | None, kept: Mapping[str, Kept]) -> None:
        self.evaluating, self.kept = mode, kept

    @property
    def refuses_steps(self) -> bool:
        return self.evaluating in ("block", "eval")

    @property
    def has_eval_weights(self) -> bool:
        recipe = self.recipe
        return any(recipe.rule_of(spec).eval_weights for spec in recipe.optimizers())

    def start_evaluating(self, mode: Mode) -> None:
        """Give the model the weights to evaluate, unless it has them. On an error, none changes."""
        if self.refuses_steps or self.evaluating == mode:
            return
        if mode != "block" and not self.has_eval_weights:  # Trainers ask it of every optimizer.
            return
        self.resume_training()
        kept: dict[str, Kept] = {}
        with self.weights() as weights:
            try:
                for name, values in weights.to_evaluate():
                    kept[name] = Kept(weights.copy(name), 0)
                    weights.assign(name, values)
            except BaseException:
                weights.put_back(kept)
                raise
        with self.weights() as weights:
            self._counts = weights.counts
            self.keep(mode, {k: Kept(x.weights, weights.fingerprint(k)) for k, x in kept.items()})

    def resume_training(self, keep_changes: bool = False) -> None:
        """Bring back the training weights.

        Weights that were written to the model meanwhile stay, unless this ends a `block` without
        `keep_changes`.
        """
        if not self.evaluating:
            return
        with self.weights() as weights:
            stepped = self.refuses_steps and weights.counts != self._counts
            everywhere = self.evaluating == "block" and not keep_changes
            due = self.kept if everywhere else weights.due(self.kept)
            is_asked = keep_changes or self.evaluating == "resting"
            left = [name for name in self.kept if name in weights and not (is_asked or name in due)]
            others = [x for x in left if weights.fingerprint(x) != self._put_back.get(x)]
            weights.put_back(due)
        self.keep(None, {})
        self._put_back = {}
        if others and not stepped:
            warnings.warn(
                f"{others[0]!r} holds neither its weights to evaluate nor its training weights, as "
                "after loading, pruning or rounding. Training goes on from what it holds.",
                OptFactoryWarning,
                stacklevel=3,
            )
        if stepped:
            raise StateError("The optimizer has stepped inside eval_weights, which spoils it.")

    @contextmanager
    def evaluation(self) -> Iterator[None]:
        """`optfactory.eval_weights`. Afterwards the model holds what it held before."""
        if self.refuses_steps:
            yield
            return
        mode, kept, before = self.evaluating, self.kept, {}
        if mode:
            with self.weights() as weights:
                before = {name: Kept(weights.copy(name), 0) for name in kept if name in weights}
        self.start_evaluating("block")
        try:
            yield
        finally:
            self.resume_training()
            if mode:
                with self.weights() as weights:
                    weights.put_back(before)
                self.keep(mode, kept)

    def check_training(self, action: str) -> None:
        """Refuse what would take the weights to evaluate for those of training."""
        if self.refuses_steps:
            cure = "Leave that block" if self.evaluating == "block" else "Call opt.train()"
            raise StateError(f"Cannot {action} inside eval_weights. {cure} first.")
        self.resume_training()

    def check_loadable(self) -> None:
        """A block could not bring back its weights over those of a checkpoint."""
        if self.evaluating == "block":
            self.check_training("load a state")

    def kept_to_save(self) -> Mapping[str, Kept]:
        """The training weights that a checkpoint of the model would lack."""
        if self.refuses_steps or not self.kept:
            return self.kept
        with self.weights() as weights:
            return weights.due(self.kept)

    def kept_on_host(self) -> dict[str, dict[str, Any]]:
        """`kept_to_save`, as further slots for a snapshot."""
        if not (kept := self.kept_to_save()):
            return {}
        with self.weights() as weights:
            return {
                name: {TRAINING: weights.to_host(name, values), FINGERPRINT: float(mark)}
                for name, (values, mark) in kept.items()
                if name in weights
            }

    def load_kept(self, kept: Mapping[str, Kept]) -> bool:
        """Go on training from a checkpoint. Return whether the model's was loaded ahead of it."""
        found = self.put_back_due(kept)
        earlier = {name: x for name, x in self.kept.items() if name not in found}
        self.put_back_due(earlier)
        self.keep("loaded" if kept else None, kept)
        return len(found) == len(kept)

    def put_back_due(self, kept: Mapping[str, Kept]) -> Mapping[str, Kept]:
        """Put back, and return, the kept weights that are `due`."""
        if not kept:
            return {}
        with self.weights() as weights:
            weights.put_back(due := weights.due(kept))
            self._put_back = {**self._put_back, **{x: weights.fingerprint(x) for x in due}}
        return due

    def copied_state(self) -> dict[str, Any]:
        """What differs in a copy of the run, which is a checkpoint that has been loaded."""
        return {"evaluating": "loaded" if self.kept else None} if self.evaluating else {}
