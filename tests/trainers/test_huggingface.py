"""The Hugging Face Trainer and accelerate against torch.optim."""

import finetune_gpt2
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from finetune_gpt2 import MODEL, arguments, make_trainer, sums
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, Trainer

import optfactory as of

QUIET = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
NATIVE = {"optim": "adamw_torch", "learning_rate": 1e-4, "weight_decay": 0.1, "max_grad_norm": 1.0}


def logged(trainer, key, resume=None):
    if not trainer.state.log_history:
        trainer.train(resume)
    return [entry[key] for entry in trainer.state.log_history if "loss" in entry]


def test_distilgpt2_follows_the_trainers_own_adamw_and_resumes(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    native = Trainer(model, arguments(tmp_path, 4, **QUIET | NATIVE), train_dataset=sums())
    expected = {key: logged(native, key) for key in ("loss", "learning_rate")}
    del model, native
    saving = QUIET | {"save_strategy": "steps", "save_steps": 2}
    ours = make_trainer(arguments(tmp_path, 4, **saving))
    for key, values in expected.items():
        np.testing.assert_allclose(logged(ours, key), values, 1e-4)
    losses, weights = logged(ours, "loss"), list(ours.model.parameters())
    assert losses[-1] < losses[0]
    del ours
    resumed = make_trainer(arguments(tmp_path, 4, **QUIET))
    assert logged(resumed, "loss", str(tmp_path / "checkpoint-2")) == losses
    assert all(map(torch.equal, resumed.model.parameters(), weights))
    for file in tmp_path.glob("checkpoint-*/*"):  # They take 2 GB.
        file.unlink()


def tiny_trainer(folder, recipe, **settings):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (32, 6)).tolist()]
    opt = recipe and of.build(of.load_recipe(recipe, total_steps=4), model)
    args = arguments(folder, 4, **QUIET | settings)
    return Trainer(model, args, train_dataset=data, optimizers=(opt, None))


def test_the_trainer_can_own_every_job(tmp_path):
    recipe = finetune_gpt2.RECIPE | {"schedule": None, "clip": None}
    recipe["optimizer"] = recipe["optimizer"] | {"lr": 0.01}
    settings = NATIVE | {"learning_rate": 0.01, "gradient_accumulation_steps": 2, "warmup_steps": 1}
    curves = [logged(tiny_trainer(tmp_path, own, **settings), "loss") for own in (recipe, None)]
    np.testing.assert_allclose(*curves, 1e-5)


@pytest.mark.parametrize(
    ("section", "settings", "message"),
    [
        ({"clip": 1}, {"max_grad_norm": 1.0}, "`clip` and the Trainer's max_grad_norm"),
        ({"accumulate": 2}, {"gradient_accumulation_steps": 2}, "`accumulate` and the Trainer's"),
        ({"schedule": "linear"}, {}, "`schedule` and the Trainer's scheduler.*PassiveScheduler"),
    ],
)
def test_two_owners_are_an_error(tmp_path, section, settings, message):
    with pytest.raises(of.OptFactoryError, match=message):
        tiny_trainer(tmp_path, {"optimizer": "adamw"} | section, **settings).train()


def prepared(recipe, **settings):
    torch.manual_seed(0)
    accelerator, model = Accelerator(cpu=True, **settings), torch.nn.Linear(3, 2)
    model, opt = accelerator.prepare(model, of.build(recipe, model))

    def train(steps):
        for _ in range(steps):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.ones(3)).square().sum())
                opt.step()
                opt.zero_grad()
        return model.weight.detach().clone()

    return accelerator, opt, train


def test_accelerate_resumes_inside_a_window(tmp_path):
    recipe = of.load_recipe(finetune_gpt2.RECIPE | {"accumulate": 2}, total_steps=5)
    accelerator, _, train = prepared(recipe)
    train(3)
    accelerator.save_state(tmp_path)
    expected = train(3)
    accelerator, opt, train = prepared(recipe)
    accelerator.load_state(tmp_path)
    assert of.current_lr(opt) == pytest.approx(0.8e-4)
    assert torch.equal(train(3), expected)


def test_groups_are_read_through_accelerates_wrapper_after_loading(tmp_path):
    _, opt, train = prepared("adamw")
    before = train(2)
    opt.load_state_dict(opt.state_dict())
    of.save_state(opt, tmp_path / "state.safetensors")
    of.load_state(opt, tmp_path / "state.safetensors")
    opt.param_groups[0]["lr"] = 0
    assert torch.equal(train(2), before)


def test_accelerate_and_the_recipe_cannot_both_accumulate():
    train = prepared({"optimizer": "sgd", "accumulate": 2}, gradient_accumulation_steps=2)[2]
    with pytest.raises(of.OptFactoryError, match="`accumulate` and accelerate's"):
        train(2)


def test_a_checkpoint_of_the_trainers_own_two_groups_resumes_in_one(tmp_path):
    settings = NATIVE | {"weight_decay": 0.0, "learning_rate": 0.01}
    saving = {"save_strategy": "steps", "save_steps": 2}
    expected = logged(tiny_trainer(tmp_path, None, **settings | saving), "loss")
    ours = tiny_trainer(tmp_path, {"optimizer": "adamw"}, **settings)
    np.testing.assert_allclose(logged(ours, "loss", str(tmp_path / "checkpoint-2")), expected, 1e-5)
    assert ours.lr_scheduler.state_dict()["base_lrs"] == [0.01]
