"""Recipes read from TrainingArguments, against the real Trainer."""

import pytest
import torch
from dialects.toy import EPOCHS, STEPS_PER_EPOCH, Toy, Trace, assert_same, load, train
from transformers import Trainer, TrainingArguments

RUN = {"num_train_epochs": EPOCHS, "per_device_train_batch_size": 1, "learning_rate": 0.02}


def scheduler(name, warmup=5, **arguments):
    return {"lr_scheduler_type": name, "warmup_steps": warmup, "lr_scheduler_kwargs": arguments}


CONFIGS = {
    "defaults": {},
    "decay": {"weight_decay": 0.1, "adam_beta2": 0.95, "gradient_accumulation_steps": 2},
    "share": {"warmup_steps": 0.1, "max_grad_norm": 0, "optim": "adamw_torch"},
    "max_steps": {"max_steps": 24, "num_train_epochs": 1, "warmup_steps": 24},
    "sgd": {"optim": "sgd", "optim_args": "momentum=0.9, nesterov=True", "weight_decay": 0.1},
    "rmsprop": {"optim": "rmsprop", "optim_args": "alpha=0.9", "adam_epsilon": 0.1},
    "adagrad": {"optim": "adagrad"},
    "constant": scheduler("constant"),
    "constant_with_warmup": scheduler("constant_with_warmup"),
    "cosine": scheduler("cosine"),
    "cosine_unfinished": scheduler("cosine", warmup=30),
    "waves": scheduler("cosine", num_cycles=1.5),
    "restarts": scheduler("cosine_with_restarts", num_cycles=3),
    "polynomial": scheduler("polynomial", power=2, lr_end=1e-3),
    "inverse_sqrt": scheduler("inverse_sqrt"),
    "timescale": scheduler("inverse_sqrt", warmup=0, timescale=3),
    "min_lr": scheduler("cosine_with_min_lr", min_lr=0.005),
    "min_lr_rate": scheduler("cosine_warmup_with_min_lr", min_lr_rate=0.1),
    "warmup_rate": scheduler("cosine_warmup_with_min_lr", min_lr=0.001, warmup_lr_rate=0.3),
    "stable": scheduler("warmup_stable_decay", num_decay_steps=6, min_lr_ratio=0.1),
    "stable_shapes": scheduler(
        "warmup_stable_decay",
        num_decay_steps=6,
        num_stable_steps=4,
        warmup_type="cosine",
        decay_type="1-sqrt",
    ),
}


class Model(Toy):
    def forward(self, batch):
        return {"loss": super().forward(batch)}


class InOrder(Trainer):
    """Each epoch goes on counting batches, as `train` does."""

    seen = 0

    def compute_loss(self, model, inputs, **arguments):
        self.seen += 1
        return super().compute_loss(model, {"batch": torch.tensor(self.seen - 1)}, **arguments)


def run_trainer(config, folder):
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    args = TrainingArguments(folder, **quiet, **config)
    data = [{"batch": 0}] * (STEPS_PER_EPOCH * args.gradient_accumulation_steps)
    trainer = InOrder(Model(), args, train_dataset=data)
    trace = Trace(trainer.model).watch(trainer.create_optimizer())
    trainer.train()
    return trace.to_dict(), args


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize("name", CONFIGS)
def test_trains_as_the_trainer_does(name, tmp_path):
    config = RUN | CONFIGS[name]
    theirs, args = run_trainer(config, tmp_path)
    assert_same(train(load(config)), theirs)
    saved = tmp_path / "training_args.json"
    saved.write_text(args.to_json_string())
    assert load(saved) == load(config)


def test_warmup_ratio_of_older_releases_rounds_up_and_yields_to_warmup_steps():
    config = {"max_steps": 24, "learning_rate": 0.02, "warmup_ratio": 0.1}
    assert load(config) == load({"max_steps": 24, "learning_rate": 0.02, "warmup_steps": 3})
    assert load(config | {"warmup_steps": 7}).lr_at(7) == 0.02
