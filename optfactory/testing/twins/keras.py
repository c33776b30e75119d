"""Twins made of Keras 3 layers."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from optfactory.testing.twins.architecture import KERNEL, Arrays
from optfactory.testing.twins.twin import Twin


class _GradientRecorder(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Keras has no autodiff of its own: only an optimizer sees gradients on all its backends."""

    def build(self, variables: Any) -> None:
        super().build(variables)
        self.gradients = [self.add_variable_from_reference(v, "gradient") for v in variables]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self.assign(self.gradients[self._get_variable_index(variable)], gradient)


class KerasTwin(Twin):
    """Kernels are `[in, out]`. A GRU has its update gate first, and an LSTM has a single bias."""

    backend = "keras"
    dtypes = ("float32",)  # Except on TensorFlow, Keras's operations round float64 to float32.

    def make_model(self) -> Any:
        a = self.architecture
        self._layers: dict[str, Any] = {}
        if a.gates:
            inputs = keras.Input((None, a.inputs))
            features, results = self._recurrent_body(inputs)
        else:
            inputs = keras.Input((None, None, a.inputs) if a.model == "conv" else (a.inputs,))
            features, results = inputs, {}
            make, kernel = (layers.Conv2D, [KERNEL]) if a.model == "conv" else (layers.Dense, [])
            for index in range(len(a.widths) - 1):
                layer = make(a.hidden, *kernel, activation="tanh", **self._common(f"body_{index}"))
                self._layers[f"body.{index}"], features = layer, layer(features)
            features = ops.mean(features, (1, 2)) if a.model == "conv" else features
        self._layers["head"] = layers.Dense(a.outputs, **self._common("head"))
        logits = self._layers["head"](features)
        self._everything = keras.Model(inputs, {"logits": logits, **results})
        self._recording, self._recorder = keras.Model(inputs, logits), _GradientRecorder(1.0)
        self._recording.compile(
            self._recorder, keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        )
        self._variables = {
            f"{owner}.{variable.name}": variable
            for owner, layer in self._layers.items()
            for variable in layer.trainable_variables
        }
        return keras.Model(inputs, logits)

    def _common(self, name: str) -> dict[str, Any]:
        return {"name": name, "use_bias": self.architecture.bias, "kernel_initializer": "zeros"}

    def _recurrent_body(self, x: Any) -> tuple[Any, Arrays]:
        a, finals = self.architecture, []
        for layer in range(a.layers):
            sequences = []
            for backward in range(a.directions):
                suffix = a.recurrences[layer * a.directions + backward].suffix
                own = self._common(f"rnn{suffix}") | {"recurrent_initializer": "zeros"}
                run = {"return_sequences": True, "return_state": True, "go_backwards": backward > 0}
                if a.is_cell:
                    cell = (layers.GRUCell if a.gates == 3 else layers.LSTMCell)(a.hidden, **own)
                    rnn = layers.RNN(cell, name="rnn", **run)
                else:
                    rnn = (layers.GRU if a.gates == 3 else layers.LSTM)(a.hidden, **own, **run)
                sequence, *final = rnn(x)
                self._layers[f"rnn{suffix}"] = rnn
                sequences.append(ops.flip(sequence, 1) if backward else sequence)
                finals.append(final)
            x = ops.concatenate(sequences, -1)
        states = [ops.stack(list(parts)) for parts in zip(*finals, strict=True)]
        outputs = x if a.batch_first else ops.transpose(x, (1, 0, 2))
        return ops.mean(x, 1), {"outputs": outputs, **dict(zip("hc", states, strict=False))}

    def to_native(self, weights: Arrays) -> Arrays:
        a, native = self.architecture, {}
        for name, array in weights.items():
            if not name.startswith("rnn."):
                moved = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
                native[name.replace("weight", "kernel")] = moved

        def gates(name: str) -> Any:
            parts = np.split(weights[name], a.gates)
            return np.concatenate([parts[1], parts[0], parts[2]] if a.gates == 3 else parts).T

        for _, suffix in a.recurrences:
            native[f"rnn{suffix}.kernel"] = gates(f"rnn.weight_ih{suffix}")
            native[f"rnn{suffix}.recurrent_kernel"] = gates(f"rnn.weight_hh{suffix}")
            if a.bias:
                pair = np.stack([gates(f"rnn.bias_{side}{suffix}") for side in ("ih", "hh")])
                native[f"rnn{suffix}.bias"] = pair if a.gates == 3 else pair[0]
        return native

    def load(self, weights: Mapping[str, Any]) -> None:
        """An LSTM's one bias takes the sum of the two."""
        summed = {
            name: np.add(weights[name], weights.get(name.replace("_ih", "_hh"), 0))
            for name in weights
            if name.startswith("rnn.bias_ih") and self.architecture.gates == 4
        }
        super().load({**weights, **summed})

    def read_native(self) -> Arrays:
        return {name: variable.numpy() for name, variable in self._variables.items()}

    def write_native(self, weights: Arrays) -> None:
        for name, variable in self._variables.items():
            variable.assign(weights[name])

    def run_native(self, inputs: Any) -> Arrays:
        return dict(self._everything.predict_on_batch(self._laid_out(inputs)))

    def differentiate_native(self, inputs: Any, labels: Any) -> tuple[Any, Arrays]:
        self._recording.reset_metrics()
        loss = self._recording.train_on_batch(self._laid_out(inputs), labels)
        variables = map(id, self._recording.trainable_variables)
        recorded = dict(zip(variables, self._recorder.gradients, strict=True))
        return loss, {name: recorded[id(v)].numpy() for name, v in self._variables.items()}

    def step_native(self, gradients: Arrays) -> None:
        by_identity = {id(v): gradients[name] for name, v in self._variables.items()}
        variables = self.model.trainable_variables
        self.optimizer.apply(
            [ops.convert_to_tensor(by_identity[id(v)]) for v in variables], variables
        )

    def _laid_out(self, inputs: Any) -> Any:
        a = self.architecture
        if a.model == "conv":
            return inputs.transpose(0, 2, 3, 1)
        return inputs.swapaxes(0, 1) if a.gates and not a.batch_first else inputs
