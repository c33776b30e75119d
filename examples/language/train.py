"""Train a small transformer on real text from each recipe, and plot held-out loss against time.

    python examples/language/train.py [RECIPE ...] [--steps N] [--text FILE] [--plot FILE]

Needs optfactory[torch,plot]. The default text is Python's language reference, which ships with
Python. The model reads it byte by byte.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib import pyplot
from torch import nn

import optfactory as of

WIDTH, LAYERS, HEADS, CONTEXT, BATCH = 128, 3, 4, 64, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, text):
        """The loss of predicting each byte from those before it."""
        logits = self.head(
            self.norm(self.blocks(self.tokens(text[:, :-1]) + self.positions.weight))
        )
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def train(recipe, passages, held_out, steps):
    """Return the seconds spent training and the held-out loss, ten times in the run."""
    torch.manual_seed(0)
    model = Transformer().to(DEVICE)
    opt = of.build(of.load_recipe(recipe, total_steps=steps), model)
    curve, seconds, started = [], 0.0, time.perf_counter()
    for step in range(1, steps + 1):
        opt.zero_grad()
        loss = model(passages[torch.randint(len(passages), (BATCH,))])
        loss.backward()
        opt.step()
        if step * 10 % steps < 10:
            loss.item()  # Waits for a GPU.
            seconds += time.perf_counter() - started
            with of.eval_weights(opt), torch.no_grad():  # Schedule-Free evaluates an average.
                curve.append((seconds, model(held_out).item()))
            started = time.perf_counter()
    return curve


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    recipes = sorted(Path(__file__).parent.glob("*.yaml"))
    parser.add_argument("recipes", nargs="*", type=Path, default=recipes)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--plot", default="losses.png")
    args = parser.parse_args()
    # Topics repeat each other, and held-out text must be new.
    reference = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    text = args.text.read_bytes() if args.text else reference.encode()
    if len(text) < 100 * CONTEXT:
        parser.error(f"The text needs at least {100 * CONTEXT} bytes.")
    data = torch.tensor(list(text), device=DEVICE)
    cut = len(data) * 19 // 20
    passages = data[:cut].unfold(0, CONTEXT + 1, 1)
    held_out = data[cut:].unfold(0, CONTEXT + 1, CONTEXT)[:256]

    for recipe in args.recipes:
        seconds, losses = zip(*train(recipe, passages, held_out, args.steps), strict=True)
        print(f"{recipe.stem:14} loss {losses[-1]:.3f} after {seconds[-1]:.0f} s", flush=True)
        pyplot.plot(seconds, losses, ".-", label=recipe.stem)
    pyplot.gca().set(xlabel="seconds of training", ylabel="held-out loss, nats per byte")
    pyplot.legend()
    pyplot.savefig(args.plot, bbox_inches="tight", dpi=80)


if __name__ == "__main__":
    main()
