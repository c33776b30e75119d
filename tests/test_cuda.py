"""The engines on a real GPU: the interpreter's checks again, and what only a GPU can show."""

import pytest
import torch
from device_checks import *  # noqa: F403
from device_checks import WITHOUT_WAITING
from trajectories import error, problem, run_torch
from triton_interpreter import *  # noqa: F403
from triton_interpreter import IN_TORCH, SHAPES, fused, step

import optfactory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a CUDA GPU.")


@pytest.fixture
def device():
    """The last GPU, which is not the current one where there are several."""
    return f"cuda:{torch.cuda.device_count() - 1}"


@pytest.fixture
def capture(device):
    def captured(function):
        with torch.cuda.device(device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            function()
        return graph.replay

    return captured


@pytest.mark.parametrize(("name", "options"), IN_TORCH)
def test_auto_equals_torch_optim(device, name, options):
    weights, grads = problem(SHAPES, 7, dtype="float32")
    params = [torch.tensor(w, device=device, requires_grad=True) for w in weights]
    optimizer = optfactory.build(name, params, **options)
    for each in grads:
        step(optimizer, params, each)
    assert "array" not in {engine for engine, _ in optfactory.engine_report(optimizer).values()}
    found = [param.detach().cpu().numpy() for param in params]
    assert error(found, run_torch(name, options, weights, grads), weights) < 1e-4


@pytest.mark.parametrize("engine", ["auto", "array"])
@pytest.mark.parametrize("recipe", WITHOUT_WAITING.values(), ids=WITHOUT_WAITING)
def test_a_step_does_not_wait_for_the_device(device, recipe, engine):
    param = torch.ones(50, 100, device=device, requires_grad=True)
    optimizer = optfactory.build(recipe, {"hidden.weight": param}, engine=engine)
    try:
        for index in range(8):
            param.grad = torch.ones_like(param)
            torch.cuda.set_sync_debug_mode("error" if index >= 4 else "default")
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[param]["step"] == 8 // recipe.get("accumulate", 1)


def test_cpu_and_gpu_parameters_in_one_group(device):
    params = [torch.ones(3, device=place, requires_grad=True) for place in ("cpu", device)]
    step(optfactory.build("sgd", params, lr=0.5), params, [[1.0] * 3] * 2)
    assert [param.tolist() for param in params] == [[0.5] * 3] * 2
    assert torch.cuda.current_device() == 0


def test_the_last_of_more_than_two_billion_values(device):
    if torch.cuda.mem_get_info(device)[0] < 18 * 2**30:
        pytest.skip("It needs 18 GiB of GPU memory.")
    param = torch.zeros(2**31 + 5, device=device, requires_grad=True)
    param.grad = torch.ones_like(param)
    fused("sgd", [param]).step()
    assert param[[0, 2**31 - 1, -1]].tolist() == [-1] * 3
