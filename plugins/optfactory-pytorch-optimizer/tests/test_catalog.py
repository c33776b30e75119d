import copy

import pytest
import pytorch_optimizer
import torch
from optfactory_pytorch_optimizer import catalog

import optfactory as of

NEEDED = {
    "SaRA": {"threshold": 1.0, "lr": 0.01},
    "BSAM": {"num_data": 8},
    "Ranger21": {"num_iterations": 100},
}
REFUSED = {
    "AdaLOMO": "fused_backward",
    "LOMO": "fused_backward",
    "Magma": "wraps another optimizer",
    "DeMo": "einops|process group|distributed",
    "DistributedMuon": "process group",
}


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 4, bias=False))


def train(model, opt, steps=12):
    inputs = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))

    @torch.enable_grad()
    def closure():
        opt.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward(create_graph=type(opt).__name__ in ("AdaHessian", "SophiaH"))
        return loss

    for _ in range(steps):
        closure()
        # A few entries would spend half a minute in torch.compile.
        with torch.compiler.set_stance("force_eager"):
            opt.step(closure)


def test_lists_the_whole_library():
    listed = {name.lower() for name in catalog.names()}
    assert listed == set(pytorch_optimizer.get_supported_optimizers())
    assert len(listed) > 100


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("name", catalog.names())
def test_builds_and_steps_or_says_why_not(name):
    model = make_model()
    before = copy.deepcopy(model)
    if name in REFUSED:
        with pytest.raises(of.OptFactoryError, match=REFUSED[name]):
            of.build(f"pytorch_optimizer.{name}", model)
        return
    opt = of.build(f"pytorch_optimizer.{name}", model, **NEEDED.get(name, {}))
    assert type(opt) is pytorch_optimizer.load_optimizer(name)
    train(model, opt)
    assert all(p.isfinite().all() for p in model.parameters())
    assert not torch.equal(model[0].weight, before[0].weight)


def test_takes_the_same_steps_under_the_usual_names():
    ours, theirs = make_model(), make_model()
    usual = {"learning_rate": 0.1, "beta2": 0.9, "wd": 0.1, "decoupled_weight_decay": False}
    train(
        ours, of.build("pytorch_optimizer.adabelief", ours, amsgrad=True, adam_debias=True, **usual)
    )
    own = {"lr": 0.1, "betas": (0.9, 0.9), "weight_decay": 0.1, "weight_decouple": False}
    train(
        theirs,
        pytorch_optimizer.AdaBelief(theirs.parameters(), ams_bound=True, adam_debias=True, **own),
    )
    assert torch.equal(ours[0].weight, theirs[0].weight)


def test_an_argument_that_the_library_would_ignore_is_an_error():
    with pytest.raises(of.OptFactoryError, match="Did you mean 'weight_decay'"):
        of.build("pytorch_optimizer.Lion", make_model(), weight_deacy=0.1)


def test_a_required_argument_is_named():
    with pytest.raises(of.OptFactoryError, match="Missing 'num_iterations'"):
        of.build("pytorch_optimizer.Ranger21", make_model())


def test_muon_gets_the_matrices_unless_a_group_says_otherwise():
    layer = torch.nn.Linear(4, 4)
    groups = of.build("pytorch_optimizer.Muon", layer).param_groups
    assert [(g["use_muon"], g["params"][0].ndim) for g in groups] == [(True, 2), (False, 1)]
    marked = [{"params": layer.parameters(), "use_muon": False}]
    (group,) = of.build("pytorch_optimizer.Muon", marked).param_groups
    assert not group["use_muon"] and len(group["params"]) == 2


def test_an_entry_that_needs_the_module_says_so():
    with pytest.raises(of.OptFactoryError, match="needs the module"):
        of.build("pytorch_optimizer.AdamMini", make_model().parameters())
