import copy

import torch

import optfactory as of


def train(model, opt):
    schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=20)
    for _ in range(20):
        opt.zero_grad()
        opt.step(lambda: model(torch.ones(3).double()).square().sum().backward())
        schedule.step()


def test_scheduled_training_matches_torch():
    torch.manual_seed(0)
    ours = torch.nn.Linear(3, 1).double()
    theirs = copy.deepcopy(ours)
    ours, opt = copy.deepcopy((ours, of.build("adamw", ours, backend="pytorch")))
    train(ours, opt)
    train(theirs, torch.optim.AdamW(theirs.parameters()))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-9, atol=0)
