"""Recipes read from class paths, against LightningCLI and the classes that the paths name."""

import json
import sys
from importlib import import_module
from operator import attrgetter

import lightning
import pytest
import torch
from dialects.toy import (
    EPOCHS,
    METRICS,
    STEPS_PER_EPOCH,
    UPDATES,
    Toy,
    Trace,
    assert_same,
    load,
    train,
)
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

import optfactory as of

SCHEDULERS = "torch.optim.lr_scheduler."


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.toy, self.seen = Toy(), 0

    def on_train_start(self):
        self.trace = Trace(self.toy).watch(self.trainer.optimizers[0])

    def train_dataloader(self):
        return list(range(STEPS_PER_EPOCH * self.trainer.accumulate_grad_batches))

    def training_step(self, batch):
        self.seen += 1
        self.log("metric", METRICS[self.current_epoch], batch_size=1)
        return self.toy(self.seen - 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("scheduler", "arguments", "trainer"),
    [
        ("CosineAnnealingLR", {"T_max": 8}, {"gradient_clip_val": 1.0}),
        (f"{SCHEDULERS}LinearLR", {"total_iters": 3}, {"accumulate_grad_batches": 2}),
        (f"{SCHEDULERS}OneCycleLR", {"max_lr": 0.1, "total_steps": 9}, {}),
        (
            "lightning.pytorch.cli.ReduceLROnPlateau",
            {"monitor": "metric", "patience": 1},
            {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
        ),
    ],
)
def test_trains_as_lightning_does(scheduler, arguments, trainer, tmp_path, monkeypatch):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    config = {
        "seed_everything": False,
        "trainer": {"max_epochs": EPOCHS, "accelerator": "cpu", **quiet, **trainer},
        "optimizer": {"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.02}},
        "lr_scheduler": {"class_path": scheduler, "init_args": arguments},
    }
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config))
    monkeypatch.setattr(sys, "argv", ["train"])
    cli = LightningCLI(Module, args=["fit", "--config", str(path)], save_config_callback=None)
    assert_same(train(load(path)), cli.model.trace.to_dict())


def call(node, *arguments):
    module, _, name = node._target_.rpartition(".")
    own = {key: node[key] for key in node if key not in ("_target_", "_partial_")}
    if "schedulers" in own:
        own["schedulers"] = [call(one, *arguments) for one in own["schedulers"]]
    return getattr(import_module(module), name)(*arguments, **own)


@pytest.mark.parametrize(
    ("target", "arguments", "interval"),
    [
        (f"{SCHEDULERS}ConstantLR", {"factor": 0.5}, "epoch"),
        (f"{SCHEDULERS}PolynomialLR", {"total_iters": "${trainer.steps}", "power": 2}, "step"),
        (f"{SCHEDULERS}CosineAnnealingWarmRestarts", {"T_0": 3}, "epoch"),
        (
            f"{SCHEDULERS}SequentialLR",
            {
                "milestones": [5],
                "schedulers": [
                    {"_target_": f"{SCHEDULERS}LinearLR", "start_factor": 0.01},
                    {"_target_": f"{SCHEDULERS}CosineAnnealingLR", "T_max": 19},
                ],
            },
            "step",
        ),
        (
            "transformers.get_linear_schedule_with_warmup",
            {"num_warmup_steps": 4, "num_training_steps": "${trainer.steps}"},
            "step",
        ),
    ],
)
def test_hydra_trains_as_the_named_classes_do(target, arguments, interval):
    data = {
        "paths": {"output": "${hydra:runtime.output_dir}", "data": "???"},
        "trainer": {"steps": 20},
        "model": {
            "rate": 0.02,
            "net": {"_target_": "my.Net", "lr": 123, "scheduler": {"_target_": "diffusers.DDPM"}},
            "optimizer": {"_target_": "torch.optim.Adam", "_partial_": True, "lr": "${..rate}"},
            "scheduler": {"_target_": target, "_partial_": True, **arguments},
            "interval": interval,
        },
    }
    config, model = OmegaConf.create(data), Toy()
    optimizer = call(config.model.optimizer, model.parameters())
    scheduler, trace = call(config.model.scheduler, optimizer), Trace(model).watch(optimizer)
    for update in range(UPDATES):
        optimizer.zero_grad()
        model(torch.tensor(update)).backward()
        optimizer.step()
        if interval == "step" or (update + 1) % STEPS_PER_EPOCH == 0:
            scheduler.step()
    assert_same(train(load(data)), trace.to_dict())
    assert load(config) == load(data)


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        ("torch.optim.ASGD", {"weight_decay": 0.1}),
        ("torch.optim.Rprop", {"etas": [0.4, 1.1]}),
        ("prodigyopt.Prodigy", {"d0": 1e-3, "weight_decay": 0.1}),
        ("schedulefree.AdamWScheduleFree", {"lr": 0.02, "warmup_steps": 3}),
        ("transformers.optimization.Adafactor", {"weight_decay": 0.1, "beta1": 0.9}),
        ("transformers.Adafactor", {"lr": 0.3, "relative_step": False, "decay_rate": -0.5}),
        ("timm.optim.Lars", {"weight_decay": 0.1, "trust_coeff": 0.02}),
        ("timm.optim.adan.Adan", {"betas": [0.9, 0.8, 0.9]}),
        ("timm.optim.Mars", {}),
    ],
)
def test_an_optimizer_trains_as_its_class_does(target, arguments, timm):
    node, model = OmegaConf.create({"_target_": target, **arguments}), Toy()
    if target.startswith("timm"):
        optimizer = attrgetter(target.removeprefix("timm."))(timm)(model.parameters(), **arguments)
    else:
        optimizer = call(node, model.parameters())
    trace = Trace(model)
    getattr(optimizer, "train", list)()
    for update in range(UPDATES):
        optimizer.zero_grad()
        model(update).backward()
        optimizer.step()
        trace.add(0)
    ours = train(load({"optimizer": node}))
    assert ours["weights"] == pytest.approx(trace.weights, abs=1e-5)  # ASGD's eta is float32.
    assert abs(trace.weights[-1] - trace.weights[0]) > 1e-2


def test_lightnings_average_is_kept():
    callback = {"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.8}}
    recipe = load({"trainer": {"callbacks": [callback]}, "optimizer": {"class_path": "Adam"}})
    theirs, ours, built = Module(), Toy(), []
    theirs.configure_optimizers = lambda: torch.optim.Adam(theirs.parameters())
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    average = lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.8)
    lightning.Trainer(max_epochs=EPOCHS, callbacks=[average], **quiet).fit(theirs)
    train(recipe, ours, built.append)
    with of.eval_weights(built[0]):
        torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))


def test_each_of_several_optimizers_gets_its_own_scheduler():
    recipes = of.load_recipes(
        {
            "gen_optimizer": {"_target_": "torch.optim.Adam", "lr": 0.5},
            "disc_optimizer": {"_target_": "torch.optim.SGD", "lr": 0.25},
            "disc_scheduler": {"_target_": f"{SCHEDULERS}ExponentialLR", "gamma": 0.5},
            "interval": "step",
        }
    )
    rates = {name: recipe.lr_at(1) for name, recipe in recipes.items()}
    assert rates == {"gen_optimizer": 0.5, "disc_optimizer": 0.125}


def test_a_class_path_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "own_optimizers.py").write_text("class Adam: ...")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(of.OptFactoryError, match="optimizer._target_: 'own_optimizers.Adam'"):
        of.load_recipe({"optimizer": {"_target_": "own_optimizers.Adam"}}, allow_imports=True)
    assert "own_optimizers" not in sys.modules


@pytest.mark.parametrize("name", ["AdamW", "ASGD", "Rprop"])
def test_a_config_reads_the_same_after_the_switch_to_optfactory_optim(name):
    def read(module):
        scheduler = {"_target_": f"{module}.lr_scheduler.StepLR", "step_size": 2}
        optimizer = {"_target_": f"{module}.{name}", "lr": 0.1}
        return of.load_recipe({"optimizer": optimizer, "scheduler": scheduler, "interval": "step"})

    recipe = read("optfactory.optim")
    assert recipe == read("torch.optim")
    assert (recipe.optimizer.name, recipe.lr_at(2)) == (name.lower(), pytest.approx(0.01))
