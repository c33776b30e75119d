"""Importing this gives `torch.optim.lr_scheduler` itself."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.optim.lr_scheduler import *  # noqa: F403
    from torch.optim.lr_scheduler import _LRScheduler as _LRScheduler

sys.modules[__name__] = import_module("torch.optim.lr_scheduler")
