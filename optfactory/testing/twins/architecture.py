"""What a twin model computes, in no framework's terms."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from optfactory.errors import ArgumentError, at
from optfactory.options import Choice, Count
from optfactory.recipe.parameters import ParameterInfo

Arrays: TypeAlias = dict[str, Any]
"""NumPy arrays by name."""

MODELS = ("linear", "mlp", "conv", "gru", "lstm", "gru_cell", "lstm_cell")
KERNEL = (3, 2)
"""Not square, so that swapping a convolution's height and width cannot go unnoticed."""


class Recurrence(NamedTuple):
    """One direction of one recurrent layer. Its weights are `rnn.weight_ih<suffix>` and so on."""

    inputs: int
    suffix: str


@dataclass(frozen=True)
class Architecture:
    """A small classifier: a body of `layers` layers, each `hidden` wide, then a linear `head`.

    `linear` has no body. `mlp` and `conv` use tanh, which has no kink for rounding to fall on
    either side of. The head sees a convolution's mean over the image, and a recurrence's mean
    over time. A cell is one layer, stepped through time by the caller.
    """

    model: str = "mlp"
    _: KW_ONLY
    inputs: int = 5
    hidden: int = 8
    outputs: int = 3
    layers: int = 1
    bias: bool = True
    bidirectional: bool = False
    batch_first: bool = True

    def __post_init__(self) -> None:
        with at("model"):
            object.__setattr__(self, "model", Choice("", choices=MODELS).check(self.model))
        for name in ("inputs", "hidden", "outputs", "layers"):
            with at(name):
                object.__setattr__(self, name, Count(1, low=1).check(getattr(self, name)))
        if self.layers > 1 and (self.is_cell or self.model == "linear"):
            raise ArgumentError(f"A {self.model} twin has one layer.")
        if self.bidirectional and self.model not in ("gru", "lstm"):
            raise ArgumentError("Only gru and lstm twins can be bidirectional.")

    @classmethod
    def sample(cls, model: str, *, bias: bool = True) -> "Architecture":
        """The twin that the command line uses: two layers deep, where the model allows it."""
        single = cls(model, bias=bias)
        return single if single.is_cell or single.model == "linear" else replace(single, layers=2)

    @property
    def gates(self) -> int:
        """3 for a GRU (reset, update, new), 4 for an LSTM (input, forget, cell, output), else 0."""
        return {"gru": 3, "lstm": 4}.get(self.model.removesuffix("_cell"), 0)

    @property
    def is_cell(self) -> bool:
        return self.model.endswith("_cell")

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def widths(self) -> list[int]:
        """The width of each body layer's input, then of the head's."""
        depth = 0 if self.model == "linear" else self.layers
        return [self.inputs, *[self.hidden * self.directions] * depth]

    @property
    def recurrences(self) -> list[Recurrence]:
        """By layer, and forward before backward: the order of the final states."""
        return [
            Recurrence(width, "" if self.is_cell else f"_l{layer}{direction}")
            for layer, width in enumerate(self.widths[:-1] if self.gates else [])
            for direction in ("", "_reverse")[: self.directions]
        ]

    def parameters(self) -> list[ParameterInfo]:
        """The weights as twins exchange them: with PyTorch's names, layout and gate order."""
        kind, kernel = ("conv", KERNEL) if self.model == "conv" else ("linear", ())
        affine = [
            (f"body.{layer}.{{}}", kind, (self.hidden, width, *kernel))
            for layer, width in enumerate([] if self.gates else self.widths[:-1])
        ]
        affine += [
            (f"rnn.{{}}_{side}{suffix}", "recurrent", (self.gates * self.hidden, width))
            for inputs, suffix in self.recurrences
            for side, width in (("ih", inputs), ("hh", self.hidden))
        ]
        affine.append(("head.{}", "linear", (self.outputs, self.widths[-1])))
        return [
            ParameterInfo(name.format(part), part_shape, kind)
            for name, kind, shape in affine
            for part, part_shape in (("weight", shape), ("bias", shape[:1]))[: 1 + self.bias]
        ]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each weight's shape, by name."""
        return {info.name: info.shape or () for info in self.parameters()}

    def draw_weights(self, seed: int = 0) -> Arrays:
        """Random weights that float32 holds exactly, so twins of any precision start equal."""
        random = np.random.default_rng(seed)
        return {
            name: (random.uniform(-1, 1, shape) / math.sqrt(math.prod(shape[1:] or shape))).astype(
                "float32"
            )
            for name, shape in self.shapes().items()
        }

    def draw_batch(self, seed: int = 0, size: int = 16, length: int = 4) -> tuple[Any, Any]:
        """Random inputs, and labels that can be learnt from them.

        Images are `[size, inputs, height, width]`, and `length` pixels square after the body.
        """
        random = np.random.default_rng(seed)
        labels = random.integers(self.outputs, size=size).astype("int32")
        centres = np.cos(np.outer(labels + 1, np.arange(self.inputs) + 1))
        if self.model == "conv":
            image = [length + self.layers * (side - 1) for side in KERNEL]
            inputs = centres[:, :, None, None] + random.normal(size=(*centres.shape, *image))
        elif self.gates:
            inputs = centres + random.normal(size=(length, *centres.shape))
            inputs = inputs.swapaxes(0, 1) if self.batch_first else inputs
        else:
            inputs = centres + random.normal(size=centres.shape)
        return np.ascontiguousarray(inputs, "float32"), labels
