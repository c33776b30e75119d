"""Importing this gives `torch.optim.swa_utils` itself."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.optim.swa_utils import *  # noqa: F403

sys.modules[__name__] = import_module("torch.optim.swa_utils")
