"""Train twin digit classifiers in PyTorch and Chainer from one recipe file.

    python examples/digits.py [RECIPE] [--epochs N]

Needs optfactory[torch,chainer] and scikit-learn, which ships the 1,797 8x8 images.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

import optfactory as of
import optfactory.backends.chainer  # Makes Chainer importable beside current NumPy.

# isort: split
import chainer

HIDDEN, BATCH, HELD_OUT = 64, 64, 360


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.nn.Linear(64, HIDDEN)
        self.head = torch.nn.Linear(HIDDEN, 10)

    def forward(self, images):
        return self.head(torch.tanh(self.hidden(torch.from_numpy(images))))


class ChainerNet(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.hidden = chainer.links.Linear(64, HIDDEN)
            self.head = chainer.links.Linear(HIDDEN, 10)

    def forward(self, images):
        return self.head(chainer.functions.tanh(self.hidden(images)))


def torch_step(net, optimizer, images, labels):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(net(images), torch.from_numpy(labels))
    loss.backward()
    optimizer.step()
    return loss.item()


def chainer_step(net, optimizer, images, labels):
    net.cleargrads()
    loss = chainer.functions.softmax_cross_entropy(net(images), labels)
    loss.backward()
    optimizer.update()
    return loss.item()


def paired_weights(torch_net, chainer_net):
    """Each PyTorch weight beside its twin, as arrays that share the models' memory."""
    for name, layer in torch_net.named_children():
        yield layer.weight.detach().numpy(), chainer_net[name].W.array
        yield layer.bias.detach().numpy(), chainer_net[name].b.array


def train(recipe_path, epochs):
    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).astype("float32"), labels.astype("int64")
    random = np.random.default_rng(0)
    test, rows = np.split(random.permutation(len(labels)), [HELD_OUT])
    batches = math.ceil(len(rows) / BATCH)

    torch.manual_seed(0)
    torch_net, chainer_net = TorchNet(), ChainerNet()
    for source, twin in paired_weights(torch_net, chainer_net):
        twin[...] = source

    recipe = of.load_recipe(recipe_path, total_steps=epochs * batches, steps_per_epoch=batches)
    torch_optimizer = of.build(recipe, torch_net)  # a torch.optim.Optimizer
    chainer_optimizer = of.build(recipe, chainer_net)  # a chainer.Optimizer

    print(f"{'':5}{'training loss':>22}{'held-out accuracy':>22}{'largest weight':>17}")
    print(f"epoch{'PyTorch':>11}{'Chainer':>11}{'PyTorch':>13}{'Chainer':>9}{'difference':>17}")
    for epoch in range(1, epochs + 1):
        losses = [
            (
                torch_step(torch_net, torch_optimizer, images[batch], labels[batch]),
                chainer_step(chainer_net, chainer_optimizer, images[batch], labels[batch]),
            )
            for batch in np.array_split(random.permutation(rows), batches)
        ]
        loss = np.mean(losses, axis=0)
        logits = torch_net(images[test]).detach().numpy(), chainer_net(images[test]).array
        right = [np.mean(scores.argmax(1) == labels[test]) for scores in logits]
        gap = max(abs(a - b).max() for a, b in paired_weights(torch_net, chainer_net))
        print(f"{epoch:5}{loss[0]:11.6f}{loss[1]:11.6f}{right[0]:13.1%}{right[1]:9.1%}{gap:17.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipe", nargs="?", default=Path(__file__).with_name("digits.yaml"))
    parser.add_argument("--epochs", type=int, default=15)
    arguments = parser.parse_args()
    try:
        train(arguments.recipe, arguments.epochs)
    except of.OptFactoryError as error:
        sys.exit(f"Error: {error}")
