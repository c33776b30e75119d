"""Lightning's rate finder, weight averaging and rate monitor, over a recipe."""

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import (
    LearningRateFinder,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

import optfactory as of

RECIPE = {"optimizer": "adamw", "schedule": {"name": "linear", "total_steps": 40}}


class Model(lightning.LightningModule):
    """Without a recipe, it uses torch.optim."""

    def __init__(self, recipe=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.recipe, self.lr, self.rates = torch.nn.Linear(3, 2), recipe, 0.05, []

    def train_dataloader(self):
        data = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
        return torch.utils.data.DataLoader(data, 4)

    def training_step(self, batch):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return (self.net(batch) - 1).square().mean()

    def configure_optimizers(self):
        if self.recipe:
            return of.build(self.recipe, self, lr=self.lr)
        opt = torch.optim.AdamW(self.parameters(), self.lr)
        scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda t: 1 - t / 40)
        return [opt], [{"scheduler": scheduler, "interval": "step"}]


@pytest.fixture
def trainer(tmp_path):
    def make(*callbacks, epochs=2, logger=False):
        return lightning.Trainer(
            accelerator="cpu",
            callbacks=list(callbacks),
            max_epochs=epochs,
            default_root_dir=tmp_path,
            logger=logger,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    return make


@pytest.mark.parametrize("wrap", [[], ["ema"]])
def test_the_tuner_finds_the_rate_that_it_does_for_torch_optim(trainer, wrap):
    curves = []
    for model in (Model(RECIPE | {"wrap": wrap}), Model()):
        found = Tuner(own := trainer(epochs=8)).lr_find(model, num_training=30)
        own.fit(model)
        curves.append([*found.results["loss"], *model.rates])
    np.testing.assert_allclose(*curves, 1e-4)


@pytest.mark.parametrize("capturable", [False, True])
def test_the_schedule_starts_from_the_rate_that_the_callback_finds(trainer, capturable):
    recipe = RECIPE | {"optimizer": {"name": "adamw", "capturable": capturable}}
    trainer(LearningRateFinder(num_training_steps=30), epochs=8).fit(model := Model(recipe))
    native = Model()
    assert native.lr != model.lr
    native.lr = model.lr
    trainer(epochs=8).fit(native)
    torch.testing.assert_close(list(model.parameters()), list(native.parameters()))


@pytest.mark.parametrize("start", [1, 3])
def test_weight_averaging_takes_over_from_the_schedule_and_resumes(trainer, tmp_path, start):
    def fit(model, *callbacks, resume=None):
        swa = StochasticWeightAveraging(0.01, start, annealing_epochs=3)
        trainer(swa, *callbacks, epochs=6).fit(model, ckpt_path=resume)
        return model

    native = fit(Model())
    ours = fit(Model(RECIPE), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    np.testing.assert_allclose(ours.rates, native.rates)
    torch.testing.assert_close(list(ours.parameters()), list(native.parameters()))
    for epoch in (1, 2, 3):
        resumed = fit(Model(RECIPE), resume=tmp_path / f"epoch={epoch}.ckpt")
        assert resumed.rates == ours.rates[4 * epoch + 4 :]


def test_the_monitor_shows_names(trainer, tmp_path):
    class Labelled(Model):
        def configure_optimizers(self):
            return of.build(self.recipe, [{"params": self.named_parameters(), "name": "net"}])

    sgd = {"max_ndim": 1, "optimizer": {"name": "sgd", "momentum": 0.5}}
    for model, names in [
        (Model(RECIPE | {"groups": [sgd | {"name": "biases"}]}), ["pg1", "biases"]),
        (Labelled(RECIPE | {"groups": [sgd]}), ["net", "net/2"]),
    ]:
        monitor = LearningRateMonitor(log_momentum=True)
        trainer(monitor, epochs=1, logger=CSVLogger(tmp_path)).fit(model)
        assert list(monitor.lrs) == [f"lr-Optimizer/{name}" for name in names]
        assert list(monitor.last_momentum_values.values()) == [0.9, 0.5]
