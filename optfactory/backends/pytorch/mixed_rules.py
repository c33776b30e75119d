"""Let `OneCycleLR` and `CyclicLR` cycle the momentum of groups whose rules differ.

They choose `betas` or `momentum` once, from the optimizer's `defaults`, and write that key to every
group. A group that has only the other key passes the value on.
"""

from collections.abc import Mapping
from typing import Any

_CYCLED = "max_momentum"
"""Both schedulers leave this key. Without it, the key of another rule is a label."""


class WithoutBetas(dict[str, Any]):
    """A group whose rule has no `betas`, under a main rule that has."""

    def __missing__(self, key: str) -> Any:
        if key != "betas":
            raise KeyError(key)
        return (self.get("momentum", 0.0),)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key == "betas" and _CYCLED in self and "momentum" in self:
            self["momentum"] = value[0]


class WithoutMomentum(dict[str, Any]):
    """A group whose rule has `betas`, under a main rule that has `momentum`."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key == "momentum" and _CYCLED in self and "betas" in self:
            self["betas"] = (value, *self["betas"][1:])


def group_class(main: Mapping[str, Any], own: Mapping[str, Any]) -> type[dict[str, Any]]:
    """The class of a group, given the main rule's values and those of its own."""
    if "betas" in main:
        return dict if "betas" in own else WithoutBetas
    cycles_beta = "momentum" in main and "betas" in own and "momentum" not in own
    return WithoutMomentum if cycles_beta else dict
