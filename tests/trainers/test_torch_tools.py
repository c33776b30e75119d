"""GradScaler and torch.compile against torch.optim."""

import pytest
import torch

import optfactory as of


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))


def loss(model, step):
    return model(torch.randn(8, 3, generator=torch.Generator().manual_seed(step))).square().mean()


def reference(windows, clip=None):
    """SGD, whose step shows a wrong scale where Adam's would hide it."""
    model = make_model()
    opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for t, window in enumerate(windows):
        opt.param_groups[0]["lr"] = 0.1 * (1 - t / 10)
        (sum(loss(model, step) for step in window) / len(window)).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        opt.step()
        opt.zero_grad()
    return list(model.parameters())


RECIPE = {
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9},
    "schedule": {"name": "linear", "total_steps": 10},
}


@pytest.mark.filterwarnings("error::optfactory.OptFactoryWarning")
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("clip", [None, 0.3])
@pytest.mark.parametrize(
    ("accumulate", "windows"), [(1, [[0], [1], [3], [4], [5]]), (2, [[0, 1], [4, 5]])]
)
@pytest.mark.parametrize("nonfinite", [None, "raise"])
def test_a_scaler_unscales_once_and_an_overflow_changes_nothing(
    unscale, clip, accumulate, windows, nonfinite
):
    model, scaler = make_model(), torch.amp.GradScaler("cpu", 1024.0, growth_interval=1)
    opt = of.build(RECIPE | {"clip": clip, "accumulate": accumulate, "nonfinite": nonfinite}, model)
    for step in range(6):
        scaler.scale(loss(model, step)).backward()
        if step == 2:
            model[0].bias.grad[0] = torch.inf
        if unscale:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    assert scaler.get_scale() == 1024 * 2**4
    torch.testing.assert_close(list(model.parameters()), reference(windows, clip))


@pytest.mark.parametrize("compile_step", [False, True])
def test_a_compiled_model(compile_step):
    model = torch.compile(make_model(), backend="aot_eager")
    opt = of.build(RECIPE | {"clip": 0.3, "groups": [{"match": "0.*", "lr_scale": 1}]}, model)
    take_step = torch.compile(opt.step, backend="aot_eager") if compile_step else opt.step
    for step in range(4):
        loss(model, step).backward()
        take_step()
        opt.zero_grad()
    torch.testing.assert_close(list(model.parameters()), reference([[0], [1], [2], [3]], 0.3))


def test_a_closure_runs_once_with_gradients_enabled():
    model, losses = make_model(), []

    def closure():
        losses.append(loss(model, 0))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert [of.build(RECIPE, model).step(closure)] == losses
    torch.testing.assert_close(list(model.parameters()), reference([[0]]))


@pytest.mark.filterwarnings("error::optfactory.OptFactoryWarning")
@pytest.mark.parametrize("through_a_file", [False, True])
@pytest.mark.parametrize("nonfinite", [None, "raise"])
@pytest.mark.parametrize("overflow", [False, True])
def test_flushing_a_resumed_window(through_a_file, nonfinite, overflow, tmp_path):
    model, scaler = make_model(), torch.amp.GradScaler("cpu", 1024.0)
    opt, resumed = (
        of.build(RECIPE | {"accumulate": 3, "nonfinite": nonfinite}, model) for _ in "ab"
    )
    scaler.scale(loss(model, 0)).backward()
    if overflow:
        model[0].bias.grad[0] = torch.inf
    scaler.step(opt)
    opt.zero_grad()
    if through_a_file:
        of.save_state(opt, tmp_path / "state")
        of.load_state(resumed, tmp_path / "state")
    else:
        resumed.load_state_dict(opt.state_dict())
    of.flush(resumed)
    loss(model, 1).backward()
    resumed.step()
    of.flush(resumed)
    expected = reference([[1]] if overflow else [[0], [1]])
    torch.testing.assert_close(list(model.parameters()), expected)
