"""Fine-tune DistilGPT2 for a few steps with the Hugging Face Trainer.

    python examples/finetune_gpt2.py [--steps N] [--resume CHECKPOINT]

The recipe owns the schedule and the clipping, so the Trainer's own are switched off.
Needs optfactory[torch], transformers and accelerate. Downloads the model, 350 MB.
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import optfactory as of
from optfactory.backends.pytorch import PassiveScheduler

MODEL = "distilbert/distilgpt2"
RECIPE = {
    "optimizer": {"name": "adamw", "lr": 1e-4, "weight_decay": 0.1},
    "schedule": {"name": "linear"},
    "groups": [{"max_ndim": 1, "weight_decay": 0}],
    "clip": {"norm": 1.0},
}


def sums():
    """Sentences of one length, so that they need no padding."""
    sentences = [f"The sum of {a} and {b} is {a + b}." for a in range(8) for b in range(8)]
    tokens = AutoTokenizer.from_pretrained(MODEL)(sentences)["input_ids"]
    return [{"input_ids": ids, "labels": ids} for ids in tokens]


def arguments(output, steps, **changes):
    settings = {
        "max_steps": steps,
        "per_device_train_batch_size": 4,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_steps": 10,
    }
    return TrainingArguments(output, **settings | changes)


def make_trainer(args):
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(args.device)
    opt = of.build(of.load_recipe(RECIPE, total_steps=args.max_steps), model)
    return Trainer(model, args, train_dataset=sums(), optimizers=(opt, PassiveScheduler(opt)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="finetune-output")
    parser.add_argument("--resume", metavar="CHECKPOINT")
    given = parser.parse_args()
    make_trainer(arguments(given.output, given.steps)).train(given.resume)
