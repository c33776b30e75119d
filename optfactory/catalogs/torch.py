"""`torch.*`: the classes in `torch.optim`."""

from collections.abc import Mapping
from typing import Any

from optfactory.catalogs.declaration import Catalog, Constructor, subclasses


def native_params(target: Any) -> list[Any]:
    """Check a target of the pytorch backend, and return it as `torch.optim` takes it."""
    import torch

    from optfactory.backends.pytorch.targets import read_target

    groups = read_target(target)
    if isinstance(target, torch.nn.Module):
        return groups[0].params
    if isinstance(target, Mapping) and "params" not in target:
        return list(target.items())
    if isinstance(target, Mapping) or any(isinstance(item, Mapping) for item in target):
        # Checking has used up any generators inside the groups.
        return [{"params": group.params, **group.keys} for group in groups]
    return list(target)


def _load() -> dict[str, Constructor]:
    import torch

    return subclasses(torch.optim, torch.optim.Optimizer)


catalog = Catalog(
    backend="pytorch",
    load=_load,
    construct=lambda make, target, keywords: make(native_params(target), **keywords),
)
