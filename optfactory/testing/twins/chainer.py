"""Twins made of Chainer's links."""

from typing import Any

import numpy as np

from optfactory.backends.chainer.compat import import_chainer
from optfactory.testing.twins.architecture import KERNEL, Architecture, Arrays
from optfactory.testing.twins.twin import Twin

chainer = import_chainer()
F, L = chainer.functions, chainer.links


def _recurrent_link(a: Architecture) -> Any:
    if a.model == "lstm_cell":
        # Its own two links have one bias between them.
        cell = L.StatelessLSTM(a.inputs, a.hidden)
        del cell.upward, cell.lateral
        with cell.init_scope():
            cell.upward = L.Linear(a.inputs, 4 * a.hidden, nobias=not a.bias)
            cell.lateral = L.Linear(a.hidden, 4 * a.hidden, nobias=not a.bias)
        return cell
    # StatelessGRU resets the state before multiplying it, which is another function, so a GRU
    # cell is a one-layer stack that is given one frame at a time.
    name = f"NStep{'Bi' if a.bidirectional else ''}{'GRU' if a.gates == 3 else 'LSTM'}"
    stack = getattr(L, name)(a.layers, a.inputs, a.hidden, 0.0)
    if not a.bias:
        # The stacks have no `nobias`: constant zeros stand in for the parameters.
        stack.bs = [[chainer.Variable(np.zeros_like(b.array)) for b in bs] for bs in stack.bs]
        for layer in stack:
            for index in range(2 * a.gates):
                delattr(layer, f"b{index}")
    return stack


class ChainerTwin(Twin):
    """A stack keeps a tensor for each gate. The LSTM cell interleaves its gates, cell first."""

    backend = "chainer"

    def scope(self) -> Any:
        return chainer.using_config("dtype", np.dtype(self.dtype))

    def make_model(self) -> Any:
        a, stream = self.architecture, np.random.get_state()
        if a.gates:
            links = {"rnn": _recurrent_link(a)}
        else:
            make, kernel = (L.Convolution2D, [KERNEL]) if a.model == "conv" else (L.Linear, [])
            body = (make(width, a.hidden, *kernel, nobias=not a.bias) for width in a.widths[:-1])
            links = {"body": chainer.ChainList(*body)}
        head = L.Linear(a.widths[-1], a.outputs, nobias=not a.bias)
        np.random.set_state(stream)  # Links draw initial weights from the caller's stream.
        return chainer.Chain(**links, head=head)

    def to_native(self, weights: Arrays) -> Arrays:
        a, native = self.architecture, {}
        positions = {recurrence.suffix: index for index, recurrence in enumerate(a.recurrences)}
        for name, array in weights.items():
            owner, _, own = name.rpartition(".")
            letter = "W" if own.startswith("weight") else "b"
            if owner != "rnn":
                native[f"/{owner.replace('.', '/')}/{letter}"] = array
                continue
            sides = own.partition("_")[2]
            from_state, suffix = sides.startswith("hh"), sides[2:]
            gates = np.split(array, a.gates)
            if a.model == "lstm_cell":
                interleaved = np.stack([gates[index] for index in (2, 0, 1, 3)], axis=1)
                link = "lateral" if from_state else "upward"
                native[f"/rnn/{link}/{letter}"] = interleaved.reshape(array.shape)
            else:
                for index, gate in enumerate(gates, a.gates * from_state):
                    native[f"/rnn/{positions[suffix]}/{letter.lower()}{index}"] = gate
        return native

    def read_native(self) -> Arrays:
        return {name: parameter.array for name, parameter in self.model.namedparams()}

    def write_native(self, weights: Arrays) -> None:
        for name, parameter in self.model.namedparams():
            parameter.array[...] = weights[name]

    def run_native(self, inputs: Any) -> Arrays:
        return {name: variable.array for name, variable in self._forward(inputs).items()}

    def differentiate_native(self, inputs: Any, labels: Any) -> tuple[Any, Arrays]:
        self.model.cleargrads()
        loss = F.softmax_cross_entropy(self._forward(inputs)["logits"], labels)
        loss.backward()
        return loss.array, {name: parameter.grad for name, parameter in self.model.namedparams()}

    def step_native(self, gradients: Arrays) -> None:
        for name, parameter in self.model.namedparams():
            parameter.grad = gradients[name]
        self.optimizer.update()

    def _forward(self, x: Any) -> Arrays:
        a, model = self.architecture, self.model
        if not a.gates:
            for link in model.body:
                x = F.tanh(link(x))
            return {"logits": model.head(F.mean(x, (2, 3)) if a.model == "conv" else x)}
        outputs, final = self._recur(x if a.batch_first else x.swapaxes(0, 1))
        return {
            "logits": model.head(F.mean(outputs, 1)),
            "outputs": outputs if a.batch_first else F.swapaxes(outputs, 0, 1),
            **dict(zip("hc", final, strict=False)),
        }

    def _recur(self, x: Any) -> tuple[Any, list[Any]]:
        a, rnn = self.architecture, self.model.rnn
        if not a.is_cell:
            *final, sequences = rnn(*[None] * (a.gates - 2), list(x))
            return F.stack(sequences), final
        h = c = np.zeros((len(x), a.hidden), x.dtype)
        outputs = []
        for frame in x.swapaxes(0, 1):
            if a.gates == 3:
                h = rnn(h[None], list(frame[:, None]))[0][0]
            else:
                c, h = rnn(c, h, frame)
            outputs.append(h)
        return F.stack(outputs, 1), [h[None], c[None]][: a.gates - 2]
