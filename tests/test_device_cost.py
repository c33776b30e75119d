"""What a step on GPT-2 small would cost on a GPU, counted. Triton's kernels cannot be seen here."""

import math

import pytest
import torch
from device_checks import WITHOUT_WAITING
from meta_tensors import AsCuda, Meter

import optfactory as of
from optfactory.engines.in_place.device import check

LAYER = [(768,)] * 6 + [(2304, 768), (2304,), (768, 768), (3072, 768), (3072,), (768, 3072)]
GPT2 = [(50257, 768), (1024, 768), *LAYER * 12, (768,), (768,)]
CLIP = {"clip": {"norm": 1.0}}

pytestmark = pytest.mark.filterwarnings("ignore::optfactory.OptFactoryWarning")


@pytest.fixture(autouse=True)
def forget_checks(monkeypatch):
    monkeypatch.setattr(check, "_faults", {})


def cost(build, shapes=GPT2, dtype=torch.float32, steps=1, scaled=False, clipped=False):
    """The bytes for each parameter, and the times that the host waits, once warm."""
    with AsCuda():
        params = [torch.empty(x, dtype=dtype, device="meta", requires_grad=True) for x in shapes]
        for param in params:
            param.grad = torch.empty_like(param)
        with Meter():
            opt, scaler = build(params), torch.amp.GradScaler("meta", enabled=scaled)
            scaler.scale(params[0].new_empty(()))
        for _ in range(2):
            with Meter() as meter:
                meter.answer = 0.0 if scaled else 1.0  # No overflow is found.
                for _ in range(steps):
                    if clipped:
                        scaler.unscale_(opt)
                        clip([param.grad for param in params])
                    scaler.step(opt)
                    scaler.update()
    return meter.bytes / sum(map(math.prod, shapes)), meter.reads + meter.uploads


def clip(grads):
    """The calls of `clip_grad_norm_` on a GPU, which itself would see through the disguise."""
    norm = torch.stack(torch._foreach_norm(grads)).norm()
    torch._foreach_mul_(grads, (1 / norm).clamp(max=1))


@pytest.mark.parametrize(
    ("name", "options", "mode"),
    [
        ("AdamW", {}, "fused"),
        ("SGD", {"lr": 0.1, "momentum": 0.9}, "fused"),
        ("Adagrad", {}, "fused"),
        *[(x, {}, "foreach") for x in "RMSprop NAdam RAdam Adamax Adadelta Adafactor".split()],
    ],
)
def test_no_more_bytes_than_torchs_best_mode(name, options, mode):
    ours, waits = cost(lambda params: of.build(name, params, **options))
    theirs, _ = cost(lambda params: getattr(torch.optim, name)(params, **options, **{mode: True}))
    assert 0 < ours <= 1.01 * theirs and not waits


@pytest.mark.parametrize(("clips", "scaled"), [(True, False), (False, True), (True, True)])
def test_clipping_and_a_loss_scaler_cost_no_more_than_with_torchs_fused_step(clips, scaled):
    recipe = {"optimizer": "adamw"} | (CLIP if clips else {})
    ours, waits = cost(lambda params: of.build(recipe, params), scaled=scaled)
    theirs, _ = cost(lambda x: torch.optim.AdamW(x, fused=True), scaled=scaled, clipped=clips)
    assert ours <= 1.01 * theirs and waits == scaled


def test_a_rate_on_the_device_is_not_read():
    moved, waits = cost(lambda x: of.build("adamw", x, lr=x[0].new_full((), 1e-3)))
    assert (round(moved), waits) == (28, 0)


@pytest.mark.parametrize(("recipe", "engine"), [({}, "cpu"), (CLIP, "array")])
def test_a_model_may_be_partly_on_the_cpu(recipe, engine):
    here, built = torch.ones(3, requires_grad=True), []
    here.grad = torch.ones(3)

    def build(params):
        built.append(of.build({"optimizer": "sgd", **recipe}, [here, *params], lr=0.25))
        assert of.engine_report(built[0])["0"][0] == engine
        return built[0]

    cost(build, LAYER)
    assert here.tolist() == [0.5] * 3  # What comes back from the meta device is 1.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", WITHOUT_WAITING.values(), ids=WITHOUT_WAITING)
def test_the_host_never_waits(recipe, dtype):
    moved, waits = cost(lambda params: of.build(recipe, params), LAYER * 2, dtype, steps=2)
    assert moved and not waits
