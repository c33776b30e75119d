"""Recipes read from TrainingArguments, against the real Trainer."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import pytest
import torch
from dialects.toy import EPOCHS, STEPS_PER_EPOCH, Toy, Trace, assert_same, load, train
from transformers import Trainer, TrainingArguments

from optfactory.recipe.dialects import RunLength
from optfactory.recipe.loading import read_source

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
    "adafactor": {"optim": "adafactor", "weight_decay": 0.1, "learning_rate": 0.5},
    "schedule_free": {"optim": "schedule_free_adamw", "weight_decay": 0.1, "warmup_steps": 4},
    "schedule_free_alone": {"optim": "schedule_free_adamw", "optim_args": "r=0.5"}
    | scheduler("constant"),
    **{
        f"galore_{index}": {"optim": "galore_adamw", "optim_target_modules": targets}
        | {"optim_args": "rank=1, scale=0.5", "weight_decay": 0.1}
        for index, targets in enumerate([["head"], "enc.*r", "all-linear"])
    },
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
def test_trains_as_the_trainer_does(name, tmp_path, monkeypatch):
    if "galore" in name:  # The package's `__init__` needs bitsandbytes.
        package = sys.modules.get("galore_torch") or module_from_spec(find_spec("galore_torch"))
        monkeypatch.setitem(sys.modules, "galore_torch", package)
        adamw = import_module("galore_torch.adamw").AdamW
        vars(package).update(GaLoreAdamW=adamw, GaLoreAdamW8bit=None, GaLoreAdafactor=None)
    config = RUN | CONFIGS[name]
    theirs, args = run_trainer(config, tmp_path)
    # GaLore takes its singular vectors in float32.
    assert_same(train(load(config)), theirs, atol=1e-5 if "galore" in name else 1e-9)
    saved = tmp_path / "training_args.json"
    saved.write_text(args.to_json_string())
    assert load(saved) == load(config)


def test_warmup_ratio_of_older_releases_rounds_up_and_yields_to_warmup_steps():
    config = {"max_steps": 24, "learning_rate": 0.02, "warmup_ratio": 0.1}
    assert load(config) == load({"max_steps": 24, "learning_rate": 0.02, "warmup_steps": 3})
    assert load(config | {"warmup_steps": 7}).lr_at(7) == 0.02


def test_the_adafactor_flag_of_older_releases_wins_over_optim():
    config = {"max_steps": 24, "learning_rate": 0.02, "optim": "adamw_torch"}
    assert load(config | {"adafactor": True}) == load(config | {"optim": "adafactor"})
    assert load(config | {"adafactor": False}) == load(config)


@pytest.mark.parametrize(
    ("name", "full"),
    [
        *((name, "adamw_torch") for name in ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_4bit")),
        ("paged_adamw_8bit", "paged_adamw_32bit"),
        ("lion_8bit", "lion_32bit"),
        ("paged_ademamix_8bit", "ademamix"),
        ("rmsprop_bnb_8bit", "rmsprop"),
    ],
)
def test_low_bit_state_is_int8_and_the_report_says_so(name, full):
    config = {"max_steps": 24, "learning_rate": 0.02, "weight_decay": 0.1}
    recipes, imported = read_source(config | {"optim": name}, None, RunLength(), (), False)
    assert recipes["default"] == load(config | {"optim": full}, overrides=["state_dtype=int8"])
    assert [note.key for note in imported.notes if "other rounding" in note.reason] == ["optim"]
