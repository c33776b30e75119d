"""`step_in_backward` against the ordinary step."""

import copy
import gc
from pathlib import Path

import pytest
import torch
from ranks import run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import optfactory as of
from optfactory.backends.pytorch import in_backward, run

COSINE = {"name": "cosine", "total_steps": 9, "warmup_steps": 2}
ADAMW = {"optimizer": {"name": "adamw", "lr": 0.05}, "schedule": COSINE}
RECIPES = {
    "groups": ADAMW | {"groups": [{"max_ndim": 1, "weight_decay": 0, "lr_scale": 2}]},
    "wrappers": ADAMW | {"wrap": ["cautious", "ema"], "state_dtype": "int8"},
    "each norm": ADAMW | {"clip": {"tensor_norm": 0.1}, "nonfinite": "allow"},
    "window": ADAMW | {"accumulate": 3, "clip": 0.5},
    "prodigy": {"optimizer": {"name": "prodigy", "d0": 0.01}, "accumulate": 2},
    "muon": {"optimizer": {"name": "muon", "lr": 0.05, "ns_dtype": "float32"}},
}


class Model(nn.Module):
    """The head is tied to the table, one layer runs twice, and one only on some steps."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(7, 6), nn.Linear(6, 7)
        self.head.weight = self.table.weight
        self.twice, self.seldom, self.never = (nn.Linear(6, 6) for _ in range(3))
        self.reentrant = reentrant

    def block(self, x):
        return self.twice(x).tanh()

    def forward(self, index):
        x = self.table(torch.arange(5) + index % 3)
        for _ in range(2):
            if self.reentrant is None:
                x = self.block(x)
            else:
                x = checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.head(self.seldom(x) if index % 4 == 2 else x).square().mean()


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(in_backward, "BUCKET_SIZES", (10, 10))
    gc.collect()  # An earlier test's graph may have had checkpoints.


def train(model, opt, steps, frees=False):
    for index in steps:
        opt.zero_grad()
        model(index).backward()
        assert not frees or all(param.grad is None for param in model.parameters())
        opt.step()


def weights(model):
    return [param.detach().clone() for param in model.parameters()]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_equals_the_ordinary_step_and_resumes(recipe, on_device, monkeypatch):
    if on_device:
        monkeypatch.setattr(run, "accelerator_of", lambda *_: torch.device("cpu"))
    train(expected := Model(), usual := of.build(recipe, expected), range(9))
    of.step_in_backward(opt := of.build(recipe, model := Model()))
    train(model, opt, range(4), frees=True)
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    train(model, opt, range(4, 9), frees=True)
    torch.testing.assert_close(weights(model), weights(expected), rtol=0, atol=2e-7)
    assert of.current_lr(opt) == of.current_lr(usual)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["groups", "window"])
def test_activation_checkpointing(recipe, reentrant):
    train(expected := Model(reentrant), of.build(RECIPES[recipe], expected), range(6))
    of.step_in_backward(opt := of.build(RECIPES[recipe], model := Model(reentrant)))
    train(model, opt, [0], frees=not reentrant)
    train(model, opt, range(1, 6), frees=True)
    torch.testing.assert_close(weights(model), weights(expected), rtol=0, atol=2e-7)


def test_gradients_are_freed_while_the_pass_runs():
    model, held = nn.Sequential(*(nn.Linear(4, 4) for _ in range(9))), []
    for param in model.parameters():
        param.register_hook(
            lambda _: held.append(sum(x.grad is not None for x in model.parameters()))
        )
    of.step_in_backward(opt := of.build("adamw", model))
    for _ in range(2):
        opt.step(lambda: model(torch.ones(4)).sum().backward())
    assert len(held) == 36 and max(held) == 1


def test_a_torch_scheduler_and_parameters_that_join_later():
    results = []
    for early in False, True:
        model = Model()
        model.twice.bias.requires_grad_(False)
        opt = of.build("adam", [*model.twice.parameters()], lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.8)
        handle = early and of.step_in_backward(opt)
        for index in range(7):
            if index == 2:
                model.twice.bias.requires_grad_(True)
            if index == 5 and handle:
                handle.remove()
            train(model, opt, [index])
            scheduler.step()
            assert (model.twice.bias.grad is None) == (index < 2 or (early and index in (3, 4)))
        results.append(weights(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (ADAMW | {"clip": 1.0}, "global norm"),
        (ADAMW | {"clip": {"value": 1.0}}, "nonfinite: allow"),
        (ADAMW | {"nonfinite": "raise", "accumulate": 2}, "nonfinite: allow"),
        ({"optimizer": "prodigy"}, "sums over the whole model"),
    ],
)
def test_what_needs_all_gradients_is_refused(recipe, message):
    with pytest.raises(of.OptFactoryError, match=message):
        of.step_in_backward(of.build(recipe, Model()))


def test_a_loss_scaler_is_refused_before_a_weight_changes():
    of.step_in_backward(opt := of.build("adam", model := Model()))
    scaler, before = torch.amp.GradScaler("cpu"), weights(model)
    with pytest.raises(of.OptFactoryError, match="GradScaler"):
        scaler.scale(model(0)).backward()
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    scaler.scale(Model()(0)).backward()  # Another model's.
    train(model, opt, range(2), frees=True)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, opt: model(1).backward(), "second gradient"),
        (lambda model, opt: opt.zero_grad(), "Call step"),
        (lambda model, opt: opt.state_dict(), "Call step"),
        (lambda model, opt: opt.load_state_dict({}), "Call step"),
        (lambda model, opt: opt.zero_grad(set_to_none=False), "set_to_none=True"),
        (lambda model, opt: of.step_in_backward(of.build("sgd", model)), "Another optimizer"),
        (lambda model, opt: (opt.param_groups[0].update(lr=1), opt.step()), "change it after step"),
    ],
)
def test_a_loop_that_would_train_otherwise_is_stopped(mistake, message):
    of.step_in_backward(opt := of.build("adam", model := Model()))
    model(0).backward()
    with pytest.raises(of.OptFactoryError, match=message):
        mistake(model, opt)


@pytest.mark.parametrize("early", [False, True])
def test_autocast_does_not_reach_a_matrix_rule(early):
    results = []
    for cast in False, True:
        opt = of.build("soap", [param := nn.Parameter(torch.zeros(6, 6))])
        if early:
            of.step_in_backward(opt)
        for grad in torch.randn(3, 6, 6, generator=torch.Generator().manual_seed(0)):
            with torch.autocast("cpu", enabled=cast):
                opt.zero_grad()
                param.backward(grad)
                opt.step()
        results.append(param)
    assert torch.equal(*results)


def test_a_compiled_training_step():
    train(expected := Model(), of.build("adam", expected), range(2))
    of.step_in_backward(opt := of.build("adam", model := Model()))
    torch.compile(train, backend="eager")(model, opt, range(2))
    torch.testing.assert_close(weights(model), weights(expected))


def test_a_step_pre_hook_is_refused():
    of.step_in_backward(opt := of.build("adam", model := Model()))
    opt.register_step_pre_hook(lambda *_: None)
    with pytest.raises(of.OptFactoryError, match="pre-hook"):
        model(0).backward()


def test_a_deleted_optimizer_stops_training():
    of.step_in_backward(of.build("adam", model := Model()))
    gc.collect()
    model(0).backward()
    torch.testing.assert_close(weights(model), weights(Model()), rtol=0, atol=0)


def test_other_backends_refuse():
    with pytest.raises(of.OptFactoryError, match="PyTorch"):
        of.step_in_backward(of.build("adam", {"w": torch.ones(1).numpy()}))


def test_fsdp2_equals_one_process_and_ddp_is_refused(tmp_path):
    script = Path(__file__).with_name("in_backward_ranks.py")
    run_ranks(["-Wignore", script], 2, tmp_path / "store", seconds=300)
