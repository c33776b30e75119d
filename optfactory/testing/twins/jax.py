"""Twins made of Flax NNX layers."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from optfactory.testing.twins.architecture import KERNEL, Architecture, Arrays
from optfactory.testing.twins.twin import Twin


class _Model(nnx.Module):
    def __init__(self, a: Architecture, dtype: str) -> None:
        self.architecture = a
        common: dict[str, Any] = {"param_dtype": jnp.dtype(dtype), "rngs": nnx.Rngs(0)}
        affine: dict[str, Any] = common | {"use_bias": a.bias}
        cells = []
        for inputs, _ in a.recurrences:
            cell = (nnx.GRUCell if a.gates == 3 else nnx.OptimizedLSTMCell)(
                inputs, a.hidden, **common
            )
            # A cell's own two layers have one bias between them.
            cell.dense_i = nnx.Linear(inputs, a.gates * a.hidden, **affine)
            cell.dense_h = nnx.Linear(a.hidden, a.gates * a.hidden, **affine)
            cells.append(cell)
        self.rnn: Any = nnx.List(cells)
        self.body: Any = nnx.List(
            nnx.Conv(width, a.hidden, KERNEL, padding="VALID", **affine)
            if a.model == "conv"
            else nnx.Linear(width, a.hidden, **affine)
            for width in ([] if a.gates else a.widths[:-1])
        )
        self.head = nnx.Linear(a.widths[-1], a.outputs, **affine)

    def __call__(self, x: Any) -> Arrays:
        a = self.architecture
        if not a.gates:
            x = x.transpose(0, 2, 3, 1) if a.model == "conv" else x
            for layer in self.body:
                x = jnp.tanh(layer(x))
            return {"logits": self.head(x.mean((1, 2)) if a.model == "conv" else x)}
        x, finals = x.swapaxes(0, 1) if a.batch_first else x, []
        zeros = jnp.zeros((x.shape[1], a.hidden), x.dtype)
        start = zeros if a.gates == 3 else (zeros, zeros)
        for first in range(0, len(self.rnn), a.directions):
            runs = [_scan(self.rnn[first + back], start, x, back) for back in range(a.directions)]
            finals += [final for final, _ in runs]
            x = jnp.concatenate([outputs for _, outputs in runs], axis=-1)
        stacked = jax.tree.map(lambda *states: jnp.stack(states), *finals)
        return {
            "logits": self.head(x.mean(0)),
            "outputs": x.swapaxes(0, 1) if a.batch_first else x,
            **({"h": stacked} if a.gates == 3 else {"c": stacked[0], "h": stacked[1]}),
        }


def _scan(cell: Any, start: Any, frames: Any, backward: int) -> Any:
    return jax.lax.scan(lambda state, x: cell(state, x), start, frames, reverse=bool(backward))


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _by_name(tree: Any) -> Arrays:
    return {_dotted(path): leaf for path, leaf in jax.tree_util.tree_leaves_with_path(tree)}


class JaxTwin(Twin):
    """`model` is the tree of parameters. Kernels are `[in, out]` and `[*kernel, in, out]`."""

    backend = "jax"

    def scope(self) -> Any:
        return jax.enable_x64(self.dtype == "float64")

    def make_model(self) -> Any:
        # Only the structure is kept, so no time goes on initialisers.
        graph, shapes = nnx.split(nnx.eval_shape(lambda: _Model(self.architecture, self.dtype)))

        def forward(parameters: Any, inputs: Any) -> Any:
            return nnx.merge(graph, parameters)(inputs)

        def loss(parameters: Any, inputs: Any, labels: Any) -> Any:
            logits = forward(parameters, inputs)["logits"]
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        self._forward, self._differentiate = jax.jit(forward), jax.jit(jax.value_and_grad(loss))
        return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), nnx.to_pure_dict(shapes))

    def to_native(self, weights: Arrays) -> Arrays:
        native = {}
        positions = {r.suffix: index for index, r in enumerate(self.architecture.recurrences)}
        for name, array in weights.items():
            owner, _, own = name.rpartition(".")
            part, _, sides = own.partition("_")
            if owner == "rnn":
                owner = f"rnn.{positions[sides[2:]]}.dense_{sides[0]}"
            moved = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
            native[f"{owner}.{'kernel' if part == 'weight' else 'bias'}"] = moved
        return native

    def read_native(self) -> Arrays:
        return _by_name(self.model)

    def write_native(self, weights: Arrays) -> None:
        self.model = self._as_tree(weights)

    def run_native(self, inputs: Any) -> Arrays:
        return dict(self._forward(self.model, inputs))

    def differentiate_native(self, inputs: Any, labels: Any) -> tuple[Any, Arrays]:
        loss, gradients = self._differentiate(self.model, inputs, labels)
        return loss, _by_name(gradients)

    def build(self, *spec: Any, **arguments: Any) -> Any:
        optimizer = super().build(*spec, **arguments)

        def update(gradients: Any, state: Any, parameters: Any) -> Any:
            increments, state = optimizer.update(gradients, state, parameters)
            return optax.apply_updates(parameters, increments), state

        with self.scope():
            self.state, self._update = optimizer.init(self.model), jax.jit(update)
        return optimizer

    def step_native(self, gradients: Arrays) -> None:
        self.model, self.state = self._update(self._as_tree(gradients), self.state, self.model)

    def _as_tree(self, arrays: Arrays) -> Any:
        return jax.tree_util.tree_map_with_path(
            lambda path, _: jnp.asarray(arrays[_dotted(path)]), self.model
        )
