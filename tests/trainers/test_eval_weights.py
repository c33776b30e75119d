"""Trainers evaluate, save and end with the weights that `schedulefree` gives in a plain loop."""

import lightning
import pytest
import schedulefree
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import optfactory as of

pytestmark = pytest.mark.filterwarnings("ignore")

RECIPE = {"optimizer": {"name": "schedule_free_adamw", "lr": 0.1}}
X = torch.tensor([[1.0, -2.0, 0.5]])


def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 1, bias=False)


def loss_of(linear):
    return (linear(X) - 3).square().mean()


@pytest.fixture(scope="module")
def expected():
    """The weights to evaluate after each step, and the loss there."""
    linear, found = layer(), {}
    opt = schedulefree.AdamWScheduleFree(linear.parameters(), 0.1)
    for step in range(1, 9):
        opt.train()
        opt.zero_grad()
        loss_of(linear).backward()
        opt.step()
        opt.eval()
        found[step] = linear.weight.detach().clone(), pytest.approx(loss_of(linear).item(), 1e-4)
    return found


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = layer()

    def forward(self, labels):
        return {"loss": loss_of(self.linear)}


def hugging_face(folder, **settings):
    model, data = Model(), [{"labels": 0.0}] * 4
    usual = {"max_steps": 7, "per_device_train_batch_size": 1, "max_grad_norm": 0, "save_steps": 2}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    args = TrainingArguments(folder, lr_scheduler_type="constant", **usual | quiet | settings)
    optimizers = of.build(RECIPE, model), None
    return Trainer(model, args, train_dataset=data, eval_dataset=data, optimizers=optimizers)


@pytest.mark.parametrize("settings", [{}, {"eval_strategy": "steps", "eval_steps": 3}])
def test_the_hugging_face_trainer(tmp_path, expected, settings):
    trainer = hugging_face(tmp_path, **settings)
    trainer.train()
    final = trainer.model.linear.weight
    torch.testing.assert_close(final, expected[7][0])
    logs = {x["step"]: x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x}
    assert logs == {step: expected[step][1] for step in logs} and bool(logs) == bool(settings)
    for step in (2, 6, 7):
        folder = tmp_path / f"checkpoint-{step}"
        saved = load_file(folder / "model.safetensors")["linear.weight"]
        torch.testing.assert_close(saved, expected[step][0])
        resumed = hugging_face(tmp_path / "resumed", save_strategy="no")
        resumed.train(str(folder))
        if resumed.state.global_step == 7:
            assert torch.equal(resumed.model.linear.weight, final)
        else:
            torch.testing.assert_close(resumed.model.linear.weight, expected[8][0])


def test_the_hugging_face_trainer_keeps_its_best_model(tmp_path, expected):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    trainer = hugging_face(
        tmp_path, eval_strategy="steps", eval_steps=2, greater_is_better=True, **best
    )
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == expected[2][1]
    torch.testing.assert_close(trainer.model.linear.weight, expected[2][0])
    trainer.train(str(tmp_path / "checkpoint-4"))
    saved = load_file(tmp_path / "checkpoint-7" / "model.safetensors")["linear.weight"]
    torch.testing.assert_close(saved, expected[7][0])


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.validated = layer(), {}

    def training_step(self, *_):
        return loss_of(self.linear)

    def validation_step(self, *_):
        self.validated[self.global_step] = loss_of(self.linear).item()

    def configure_optimizers(self):
        return of.build(RECIPE, self)


def fit(module, folder, validation, resume=None, **checkpoints):
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, **checkpoints)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=4, num_sanity_val_steps=0, callbacks=[saving], **quiet
    )
    trainer.fit(module, range(2), validation, ckpt_path=resume)
    return module


@pytest.mark.parametrize("validation", [None, range(1)])
def test_lightning(tmp_path, expected, validation):
    module = fit(Module(), tmp_path, validation)
    torch.testing.assert_close(module.linear.weight, expected[8][0])
    assert module.validated == {step: expected[step][1] for step in (2, 4, 6, 8) if validation}
    for step in (4, 8):
        path = tmp_path / f"step={step}.ckpt"
        shipped = Module.load_from_checkpoint(path)
        torch.testing.assert_close(shipped.linear.weight, expected[step][0])
        resumed = fit(Module(), tmp_path / "resumed", validation, path)
        assert torch.equal(resumed.linear.weight, module.linear.weight)


def test_lightning_saves_weights_alone_in_the_middle_of_an_epoch(tmp_path, expected):
    module = fit(Module(), tmp_path, None, every_n_train_steps=3, save_weights_only=True)
    torch.testing.assert_close(module.linear.weight, expected[8][0])
    shipped = Module.load_from_checkpoint(tmp_path / "step=3.ckpt")
    torch.testing.assert_close(shipped.linear.weight, expected[3][0])
