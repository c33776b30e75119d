"""The tools that ask for an optimizer's class, given optfactory's in the place of torch.optim's."""

import pickle
import sys

import lightning
import pytest
import torch
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI, OptimizerCallable
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import optfactory as of
from optfactory import optim

FromSpec = of.optimizer_class({"optimizer": "adamw", "nonfinite": "raise"})
CLASSES = pytest.mark.parametrize("cls", [optim.AdamW, FromSpec], ids=["optim", "spec"])
PATHS = pytest.mark.parametrize("path", ["optfactory.optim.AdamW", "my_project.FromSpec"])


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setitem(sys.modules, "my_project", sys.modules[__name__])
    monkeypatch.setattr(sys, "argv", ["train.py"])


def assert_same_weights(found, expected):
    torch.testing.assert_close(list(found.parameters()), list(expected.parameters()))


def hugging_face(folder, cls, resume=None):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (32, 6)).tolist()]
    args = TrainingArguments(folder, max_steps=4, save_steps=2, weight_decay=0.1, use_cpu=True)
    settings = {"lr": 0.01, "eps": 1e-4}
    trainer = Trainer(
        GPT2LMHeadModel(config), args, train_dataset=data, optimizer_cls_and_kwargs=(cls, settings)
    )
    trainer.train(resume)
    assert isinstance(trainer.optimizer.optimizer, cls)
    return trainer.model


@CLASSES
def test_the_hugging_face_trainer_trains_and_resumes_torchs_run(cls, tmp_path):
    expected = hugging_face(tmp_path / "torch", torch.optim.AdamW)
    assert_same_weights(hugging_face(tmp_path / "ours", cls), expected)
    for run in ("ours", "torch"):
        resumed = hugging_face(tmp_path / "resumed", cls, str(tmp_path / run / "checkpoint-2"))
        assert_same_weights(resumed, expected)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(-1, 1, 24).reshape(8, 3), 2)


class Injected(Regression):
    def __init__(self, optimizer: OptimizerCallable = torch.optim.SGD):
        super().__init__()
        self.optimizer = optimizer

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def fit(folder, *args, model=Regression, cli=LightningCLI):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = {"max_epochs": 2, "default_root_dir": str(folder), "accelerator": "cpu", **quiet}
    return cli(
        model,
        args=["fit", "--seed_everything=0", *args],
        trainer_defaults=defaults,
        auto_configure_optimizers=model is Regression,
    )


@PATHS
@pytest.mark.parametrize(
    ("model", "key"), [(Regression, "optimizer"), (Injected, "model.optimizer")]
)
def test_lightning_cli_takes_a_class_path_and_reads_its_saved_config(path, model, key, tmp_path):
    rest = [f"--{key}.lr=0.05", f"--{key}.betas=[0.8, 0.9]"]
    expected = fit(tmp_path / "torch", f"--{key}=torch.optim.AdamW", *rest, model=model)
    found = fit(tmp_path / "ours", f"--{key}={path}", *rest, model=model)
    assert of.engine_report(found.trainer.optimizers[0])
    assert_same_weights(found.model, expected.model)
    config = f"--config={tmp_path / 'ours/config.yaml'}"
    again = fit(tmp_path, config, f"--trainer.default_root_dir={tmp_path}", model=model)
    assert_same_weights(again.model, expected.model)


@CLASSES
def test_lightning_cli_takes_a_fixed_class(cls, tmp_path):
    class Fixed(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_optimizer_args(cls)

    found = fit(tmp_path / "ours", "--optimizer.lr=0.05", cli=Fixed)
    expected = fit(tmp_path / "torch", "--optimizer=torch.optim.AdamW", "--optimizer.lr=0.05")
    assert isinstance(found.trainer.optimizers[0], cls)
    assert_same_weights(found.model, expected.model)


@PATHS
@pytest.mark.parametrize("partial", [False, True])
def test_hydra_instantiates(path, partial):
    def trained(target):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1)
        config = {"_target_": target, "lr": 0.05, "betas": [0.8, 0.9], "_partial_": partial}
        if partial:
            opt = pickle.loads(pickle.dumps(instantiate(config)))(params=model.parameters())
        else:
            opt = instantiate(config, params=model.parameters())
        for _ in range(3):
            model(torch.ones(3)).square().backward()
            opt.step()
        opt.load_state_dict(opt.state_dict())
        return model

    assert_same_weights(trained(path), trained("torch.optim.AdamW"))


def test_hydra_makes_a_class_from_a_recipe_in_its_config():
    recipe = {"optimizer": {"name": "adam", "betas": [0.8, 0.9]}, "clip": {"norm": 1.0}}
    cls = instantiate({"_target_": "optfactory.optimizer_class", "spec": recipe})
    assert cls is of.optimizer_class(recipe)
