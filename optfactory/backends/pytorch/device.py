"""Give a run on PyTorch tensors the executor that suits their device."""

from collections.abc import Sequence

import torch

from optfactory.backends.eager import EagerRun
from optfactory.backends.pytorch.sharding import is_distributed
from optfactory.core.contract import outline
from optfactory.engines.in_place.device.engines import DeviceEngines
from optfactory.engines.in_place.device.executor import DeviceExecutor
from optfactory.engines.in_place.part import GroupTensors


def accelerator_of(params: Sequence[torch.Tensor], capturable: bool) -> torch.device | None:
    """The device for a step's scalars, or None for the host. `capturable` takes a CPU for one."""
    devices = (param.device for param in params if not (param.is_cpu or param.is_meta))
    return next(devices, torch.device("cpu") if capturable else None)


def needs_resident(run: EagerRun, groups: Sequence[GroupTensors]) -> bool:
    """Whether the host would have to wait for the device to know how to update."""
    bounds = {group.settings.bound for group in groups}
    return (
        run.recipe.capturable
        or run.recipe.checks_gradients
        or any(bound.shared or outline(bound).totals for bound in bounds)
        or (is_distributed() and any(outline(bound).reductions for bound in bounds))
        or any(torch.is_tensor(x) for group in groups for x, _ in group.live.values())
    )


def use_device(
    run: EagerRun,
    device: torch.device,
    resident: bool,
    wide_grads: bool = False,
    pinned: bool = False,
) -> None:
    """Replace the run's executor, unless that already serves this device.

    With `pinned`, the window's counters stay on the device under every engine.
    """
    old, recipe = run.executor, run.recipe
    if isinstance(old, DeviceExecutor) and old.device == device and (old.progress or not resident):
        return
    run.catch_up()
    scales = recipe.accumulate > 1 or (recipe.clip is not None and recipe.clip.kind != "value")
    live = resident and bool(recipe.schedules.keys() - {"lr"})
    engines = DeviceEngines(run.engine, device.type, scales, resident, live)
    window = DeviceEngines(run.engine, device.type, True, recipe.capturable or pinned)
    arguments = recipe, device, resident, run.dispatcher, wide_grads
    run.executor = DeviceExecutor(run.library, engines, window, *arguments)
    run.executor.idle_states = old.idle_states
