"""What the parts on a device have in common."""

from typing import Any

import torch

from optfactory.engines.in_place.device.vectors import wide_dtype
from optfactory.engines.in_place.part import Part
from optfactory.rules import Array


class DevicePart(Part):
    """Keeps its scalar slots and `sums` on the device.

    A scale, and any of a group's numbers, may be a tensor there. `update` changes nothing unless
    `when` holds, which the executor sets.
    """

    counts_on_device = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.device: torch.device = self.params[0].device
        self.sums: Any = torch.from_numpy(self.sums).to(self.device, wide_dtype(self.device))

    def here(self, x: Array) -> Array:
        """A scalar of the step, which may be on another of the model's devices."""
        return x.to(self.device) if isinstance(x, torch.Tensor) else x
