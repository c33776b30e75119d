"""The Lightning example against torch.optim."""

import math

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning_digits import RECIPE, Classifier, fit

import optfactory as of

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Native(Classifier):
    def configure_optimizers(self):
        weights, biases = ([p for p in self.parameters() if p.ndim == n] for n in (2, 1))
        groups = [{"params": weights}, {"params": biases, "weight_decay": 0}]
        return with_scheduler(torch.optim.AdamW(groups, 0.01, weight_decay=0.05))


class Scheduled(Classifier):
    def configure_optimizers(self):
        return with_scheduler(super().configure_optimizers())


def with_scheduler(opt):
    def factor(t):
        return (t + 1) / 10 if t < 10 else (1 + math.cos(math.pi * (t - 10) / 140)) / 2

    return [opt], [
        {"scheduler": torch.optim.lr_scheduler.LambdaLR(opt, factor), "interval": "step"}
    ]


@pytest.fixture
def losses(tmp_path):
    def run(model, epochs=1, **settings):
        fit(model, epochs, tmp_path, **QUIET | settings)
        return model.losses

    return run


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 2**-8)])
def test_the_loss_curve_is_that_of_torch_optim(losses, precision, tolerance):
    """Under autocast, a last-bit difference in a weight can move its bfloat16 copy by 2^-8."""
    ours, native = (losses(model, 2, precision=precision) for model in (Classifier(), Native()))
    np.testing.assert_allclose(ours, native, tolerance)
    assert ours[-1] < ours[0] / 3


def test_either_side_can_own_each_job(losses):
    shared = {"precision": "32-true", "limit_train_batches": 28}
    native = losses(Native(), accumulate_grad_batches=2, **shared)
    recipe = Classifier(RECIPE | {"clip": {"norm": 0.5}, "accumulate": 2})
    np.testing.assert_allclose(losses(recipe, gradient_clip_val=None, **shared), native, 1e-5)
    trainer = Scheduled(RECIPE | {"schedule": None})
    np.testing.assert_allclose(losses(trainer, accumulate_grad_batches=2, **shared), native, 1e-5)


@pytest.mark.parametrize("recipe_clips", [False, True])
def test_float16_with_a_loss_scaler_that_overflows_at_first(losses, recipe_clips):
    def run(model, **settings):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        return losses(model, precision=None, plugins=plugin, **settings), scaler.get_scale()

    class Plain(Classifier):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    expected, scale = run(Plain())
    ours = Classifier({"optimizer": "adamw", "clip": 0.5 if recipe_clips else None})
    found, our_scale = run(ours, gradient_clip_val=None if recipe_clips else 0.5)
    assert our_scale == scale < 2.0**22
    np.testing.assert_allclose(found, expected, 2**-11)


def test_a_metric_is_reported_through_lightnings_wrapper(tmp_path):
    class Stalled(Classifier):
        def on_train_epoch_end(self):
            of.report_metric(self.optimizers(), 1.0)

    plateau = {"name": "plateau", "patience": 0, "factor": 0.5}
    trainer = fit(
        Stalled(RECIPE | {"schedule": plateau}), 3, tmp_path, limit_train_batches=1, **QUIET
    )
    assert of.current_lr(trainer.optimizers[0]) == 0.01 / 4


@pytest.mark.parametrize("accumulate", [1, 2])
def test_resuming_gives_the_unbroken_run(losses, tmp_path, accumulate):
    """An epoch has 29 batches, so the checkpoint falls inside a window of 2."""
    recipe = RECIPE | {"accumulate": accumulate}
    settings = {"gradient_clip_val": None} if accumulate > 1 else {}
    first = losses(Classifier(recipe), **settings)
    (checkpoint,) = tmp_path.glob("checkpoints/*.ckpt")
    second = losses(Classifier(recipe), 2, resume=checkpoint, **settings)
    assert first + second == losses(Classifier(recipe), 2, **settings)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (Classifier(RECIPE | {"clip": 1}), {}, "`clip` and Lightning's gradient_clip_val"),
        (Scheduled(), {}, "`schedule` and Lightning's lr_scheduler"),
        (
            Classifier(RECIPE | {"accumulate": 2}),
            {"accumulate_grad_batches": 2, "gradient_clip_val": None},
            "`accumulate` and Lightning's accumulate_grad_batches",
        ),
    ],
)
def test_two_owners_are_an_error_before_any_update(losses, model, settings, message):
    with pytest.raises(of.OptFactoryError, match=message):
        losses(model, **settings)
    assert all(map(torch.equal, model.parameters(), Classifier().parameters()))
