"""`torch.optim`'s names, on every supported release of PyTorch."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch import optim as classes
else:  # PyTorch 2.3 has neither Adafactor nor Muon.
    _LATER = dict.fromkeys(("Adafactor", "Muon"), torch.optim.Optimizer)
    classes = SimpleNamespace(**_LATER | vars(torch.optim))

__all__ = ["add_the_rest", "classes"]


def add_the_rest(module: dict[str, Any]) -> None:
    """Give a module's globals whatever else this release of torch.optim exports."""
    for name in getattr(torch.optim, "__all__", ()):
        if name not in module["__all__"]:
            module[name] = getattr(torch.optim, name)
            module["__all__"].append(name)
