"""Twins made of `torch.nn` layers."""

from typing import Any

import torch
from torch import nn

from optfactory.testing.twins.architecture import KERNEL, Architecture, Arrays
from optfactory.testing.twins.twin import Twin


class _Model(nn.Module):
    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.architecture = a
        self.rnn: nn.Module
        if a.is_cell:
            self.rnn = (nn.GRUCell if a.gates == 3 else nn.LSTMCell)(a.inputs, a.hidden, a.bias)
        elif a.gates:
            self.rnn = (nn.GRU if a.gates == 3 else nn.LSTM)(
                a.inputs, a.hidden, a.layers, a.bias, a.batch_first, bidirectional=a.bidirectional
            )
        else:
            self.body = nn.ModuleList(
                nn.Conv2d(width, a.hidden, KERNEL, bias=a.bias)
                if a.model == "conv"
                else nn.Linear(width, a.hidden, a.bias)
                for width in a.widths[:-1]
            )
        self.head = nn.Linear(a.widths[-1], a.outputs, a.bias)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        a = self.architecture
        if not a.gates:
            for layer in self.body:
                x = layer(x).tanh()
            return {"logits": self.head(x.mean((2, 3)) if a.model == "conv" else x)}
        time = int(a.batch_first)
        outputs, state = self._unroll(x, time) if a.is_cell else self.rnn(x)
        final = dict(zip("hc", state if isinstance(state, tuple) else [state], strict=False))
        return {"logits": self.head(outputs.mean(time)), "outputs": outputs, **final}

    def _unroll(self, x: torch.Tensor, time: int) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        state, outputs = None, []
        for frame in x.unbind(time):
            state = self.rnn(frame, state)
            parts = state if isinstance(state, tuple) else (state,)
            outputs.append(parts[0])
        return torch.stack(outputs, time), tuple(part[None] for part in parts)


class PyTorchTwin(Twin):
    """The names and layout that twins exchange are PyTorch's, so nothing is converted."""

    backend = "pytorch"

    def make_model(self) -> Any:
        # Layers draw initial weights, which must not move the caller's random stream.
        with torch.random.fork_rng(devices=[]):
            return _Model(self.architecture).to(getattr(torch, self.dtype))

    def to_native(self, weights: Arrays) -> Arrays:
        return weights

    def read_native(self) -> Arrays:
        return {name: tensor.numpy() for name, tensor in self.model.state_dict().items()}

    def write_native(self, weights: Arrays) -> None:
        self.model.load_state_dict({name: torch.from_numpy(w) for name, w in weights.items()})

    def run_native(self, inputs: Any) -> Arrays:
        results = self.model(torch.from_numpy(inputs))
        return {name: tensor.detach().numpy() for name, tensor in results.items()}

    def differentiate_native(self, inputs: Any, labels: Any) -> tuple[Any, Arrays]:
        self.model.zero_grad()
        logits = self.model(torch.from_numpy(inputs))["logits"]
        loss = nn.functional.cross_entropy(logits, torch.from_numpy(labels).long())
        torch.autograd.backward(loss)
        return loss.item(), {name: p.grad.numpy() for name, p in self.model.named_parameters()}

    def step_native(self, gradients: Arrays) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.grad = torch.from_numpy(gradients[name])
        self.optimizer.step()
