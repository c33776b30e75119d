"""The twin adapter: one `Architecture`, made of one framework's own layers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from optfactory import control, factory, registry
from optfactory.errors import ArgumentError, PluginError, at
from optfactory.options import Choice
from optfactory.recipe.model import Recipe
from optfactory.testing.twins.architecture import MODELS, Architecture, Arrays


class Twin(ABC):
    """A model whose weights and gradients are read and written in PyTorch's names and layout.

    A backend supplies a subclass under the entry-point group `optfactory.twins`, by the backend's
    name. The abstract methods work on NumPy arrays under the framework's own names and layout.
    """

    plugin_kind: ClassVar[str] = "twins"
    backend: ClassVar[str]
    models: ClassVar[tuple[str, ...]] = MODELS
    dtypes: ClassVar[tuple[str, ...]] = ("float32", "float64")

    optimizer: Any = None
    state: Any = None
    """The optimizer's state, in a framework that passes it around."""

    def __init__(self, architecture: Architecture, dtype: str = "float32") -> None:
        if architecture.model not in self.models:
            raise ArgumentError(
                f"{self.backend} has no {architecture.model} twin, only {', '.join(self.models)}."
            )
        self.architecture = architecture
        with at("dtype"):
            self.dtype: str = Choice("", choices=self.dtypes).check(dtype)
        try:
            with self.scope():
                self.model = self.make_model()
        except Exception as error:  # Most likely, the framework is older than its twin needs.
            raise PluginError(
                f"Cannot make the {self.backend} twin: {type(error).__name__}: {error}"
            ) from error

    @abstractmethod
    def make_model(self) -> Any:
        """Return the framework's model, which is the target of `optfactory.build`."""

    @abstractmethod
    def to_native(self, weights: Arrays) -> Arrays:
        """Rename, split, transpose and reorder, with no arithmetic. The way back is derived."""

    @abstractmethod
    def read_native(self) -> Arrays:
        """Return the model's weights."""

    @abstractmethod
    def write_native(self, weights: Arrays) -> None:
        """Overwrite the model's weights."""

    @abstractmethod
    def run_native(self, inputs: Any) -> Arrays:
        """Return what `forward` does."""

    @abstractmethod
    def differentiate_native(self, inputs: Any, labels: Any) -> tuple[Any, Arrays]:
        """Return the mean softmax cross-entropy, and its gradients."""

    @abstractmethod
    def step_native(self, gradients: Arrays) -> None:
        """Step `self.optimizer` with these gradients."""

    def scope(self) -> AbstractContextManager[Any]:
        """The framework's settings that must hold while the twin computes."""
        return nullcontext()

    def load(self, weights: Mapping[str, Any]) -> None:
        """Overwrite the weights."""
        with self.scope():
            self.write_native(self._converted(weights))

    def weights(self) -> Arrays:
        """Return a copy of the weights."""
        with self.scope():
            return self.from_native(self.read_native())

    def eval_weights(self) -> Arrays:
        """Return a copy of the weights that the optimizer gives for evaluation."""
        with self.scope():
            if self.state is None:
                with control.eval_weights(self.optimizer):
                    return self.weights()
            other = copy(self)
            other.model = control.eval_weights(self.optimizer, state=self.state, params=self.model)
            return other.weights()

    def forward(self, inputs: Any) -> Arrays:
        """Return `logits`. A recurrent twin adds `outputs`, and the final `h` and (LSTM) `c`."""
        with self.scope():
            results = self.run_native(np.array(inputs, self.dtype))
            return {name: np.array(result) for name, result in results.items()}

    def gradients(self, inputs: Any, labels: Any) -> tuple[float, Arrays]:
        """Return the mean softmax cross-entropy, and its gradients."""
        batch = np.array(inputs, self.dtype), np.array(labels, "int32")
        with self.scope():
            loss, gradients = self.differentiate_native(*batch)
            return float(loss), self.from_native(gradients)

    def build(self, spec: str | Mapping[str, Any] | Recipe, **arguments: Any) -> Any:
        """Give the twin an optimizer, from the arguments of `optfactory.build`, and return it."""
        with self.scope():
            self.optimizer = factory.build(spec, self.model, backend=self.backend, **arguments)
        self.state = None
        return self.optimizer

    def step(self, gradients: Mapping[str, Any]) -> None:
        """Step the optimizer with gradients from this twin or from any other."""
        if self.optimizer is None:
            raise ArgumentError("This twin has no optimizer yet. Call its build() first.")
        with self.scope():
            self.step_native(self._converted(gradients))

    def report_metric(self, metric: float) -> None:
        """Give a validation metric to the optimizer's schedules."""
        with self.scope():
            self.state = control.report_metric(self.optimizer, metric, state=self.state)

    def from_native(self, native: Arrays) -> Arrays:
        """Undo `to_native`. A weight that the framework does not have is zero."""
        flat = np.zeros(sum(places.size for places in self._places.values()), self.dtype)
        for name, places in self._native_places.items():
            flat[places] = native[name]
        return {name: flat[places] for name, places in self._places.items()}

    def obstacle(self, recipe: Recipe) -> str | None:
        """Say why this recipe would treat these layers differently from PyTorch's, if it would."""
        usual, own = self._places.values(), self._native_places.values()
        if sum(places.size for places in own) != sum(places.size for places in usual):
            return "Its layers keep one bias where the others train two."
        whole = [spec.name for spec in recipe.optimizers() if not recipe.rule_of(spec).elementwise]
        if recipe.clip and recipe.clip.kind in ("tensor_norm", "adaptive"):
            whole.append(recipe.clip.kind)
        if whole and _partition(own) != _partition(usual):
            return f"Its layers divide the weights into other tensors, which changes {whole[0]}."
        if recipe.has_compact_state and _orders(own) != _orders(usual):
            return "Its layers reorder the weights, which changes how state_dtype rounds."
        return None

    def _converted(self, arrays: Mapping[str, Any]) -> Arrays:
        given = {name: np.shape(array) for name, array in arrays.items()}
        expected = {name: places.shape for name, places in self._places.items()}
        for name in sorted(given.keys() | expected.keys()):
            if given.get(name) != expected.get(name):
                raise ArgumentError(
                    f"For {name!r}, expected {expected.get(name, 'nothing')} but got "
                    f"{given.get(name, 'nothing')}."
                )
        native = self.to_native({name: np.asarray(array) for name, array in arrays.items()})
        return {name: np.array(array, self.dtype, order="C") for name, array in native.items()}

    @cached_property
    def _places(self) -> Arrays:
        """Weights that hold their own positions: converting these shows where each value goes."""
        places, start = {}, 0
        for name, shape in self.architecture.shapes().items():
            places[name] = start + np.arange(math.prod(shape)).reshape(shape)
            start += math.prod(shape)
        return places

    @cached_property
    def _native_places(self) -> Arrays:
        return self.to_native(self._places)


def _partition(tensors: Iterable[Any]) -> set[frozenset[int]]:
    return {frozenset(places.flat) for places in tensors}


def _orders(tensors: Iterable[Any]) -> set[tuple[int, ...]]:
    return {tuple(places.flat) for places in tensors}


def twin_class(backend: str) -> type[Twin]:
    """Return a backend's twin adapter."""
    backend = registry.backend_name(backend)
    if not registry.claims("twins", backend):
        raise PluginError(f"The {backend} backend supplies no twin models.")
    found: type[Twin] = registry.find("twins", backend, type)
    return found


def make_twin(
    backend: str, architecture: Architecture | str = "mlp", *, dtype: str = "float32", seed: int = 0
) -> Twin:
    """Return a backend's twin. Twins with one architecture and seed have the same weights."""
    if not isinstance(architecture, Architecture):
        architecture = Architecture.sample(architecture)
    twin = twin_class(backend)(architecture, dtype)
    twin.load(architecture.draw_weights(seed))
    return twin
