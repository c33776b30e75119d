"""Train a digit classifier with Lightning, in mixed precision.

    python examples/lightning_digits.py [--epochs N] [--resume CHECKPOINT]

The recipe owns the schedule, and Lightning owns the clipping.
Needs optfactory[torch], lightning and scikit-learn.
"""

import argparse

import lightning
import torch
from sklearn.datasets import load_digits

import optfactory as of

RECIPE = {
    "optimizer": {"name": "adamw", "lr": 0.01, "weight_decay": 0.05},
    "schedule": {"name": "cosine", "warmup_steps": 10, "total_steps": 150},
    "groups": [{"max_ndim": 1, "weight_decay": 0}],
}


class Classifier(lightning.LightningModule):
    def __init__(self, recipe=RECIPE):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10)
        self.net, self.recipe, self.losses = torch.nn.Sequential(*layers), recipe, []

    def training_step(self, batch):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.net(images), labels)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return of.build(self.recipe, self)


def fit(model, epochs, output, resume=None, **settings):
    """Lightning writes a checkpoint under `output` after each epoch."""
    images, labels = load_digits(return_X_y=True)
    digits = torch.utils.data.TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    defaults = {"precision": "bf16-mixed", "gradient_clip_val": 0.5}
    trainer = lightning.Trainer(
        max_epochs=epochs, default_root_dir=output, logger=False, **defaults | settings
    )
    trainer.fit(model, torch.utils.data.DataLoader(digits, batch_size=64), ckpt_path=resume)
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--output", default="lightning-output")
    parser.add_argument("--resume", metavar="CHECKPOINT")
    args, model = parser.parse_args(), Classifier()
    fit(model, args.epochs, args.output, args.resume)
    if model.losses:
        print(f"The loss went from {model.losses[0]:.3f} to {model.losses[-1]:.3f}.")
