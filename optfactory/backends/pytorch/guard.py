"""Keep int8 codes and a variance from being taken for values.

torch.optim loads any keys and dtypes. A distributed checkpoint needs every key and shape as it is,
casts what it reads, and passes over the keys that the loading optimizer lacks.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from optfactory.backends.pytorch.trainers import is_called_by
from optfactory.core.slots import coded_name, is_range
from optfactory.core.variance import SQUARE
from optfactory.errors import StateError


def codes_in(saved: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, str]:
    """The dtype of each of a group's slots that a cast would spoil."""
    keys = set().union(*(saved["state"].get(key, {}) for key in group["params"]))
    codes = {coded_name(key): "int8" for key in sorted(filter(is_range, keys))}
    if group.get("centered") and torch.bfloat16 in _dtypes(saved, group, SQUARE):
        codes[SQUARE] = "bfloat16"
    return codes


def check_codes(
    saved: Mapping[str, Any], group: Mapping[str, Any], codes: Mapping[str, str]
) -> None:
    """Raise if what `codes_in` found when saving has since been cast."""
    for name, code in codes.items():
        if (found := _dtypes(saved, group, name)) and getattr(torch, code) not in found:
            raise StateError(
                f"The saved {name!r} holds {code} codes that have been cast to {found.pop()}, as "
                f"by a distributed checkpoint. Load it into an optimizer with state_dtype={code!r},"
                " and pass that one's state_dict to this one."
            )


def _dtypes(saved: Mapping[str, Any], group: Mapping[str, Any], name: str) -> set[torch.dtype]:
    arrays = (saved["state"].get(key, {}).get(name) for key in group["params"])
    return {x.dtype for x in arrays if torch.is_tensor(x)}


class _Refusal:
    """Stands in for a dict's `copy`, with which torch.optim's `load_state_dict` starts."""

    def __call__(self) -> NoReturn:
        raise StateError(
            "torch.optim cannot read this state_dict's compact state. Load it into an optimizer "
            "with state_dtype='float32' first. To copy it, call dict() or copy.deepcopy()."
        )

    def __deepcopy__(self, memo: Any) -> "_Refusal":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """`torch.load` takes no class of ours, so a file holds something that cannot be called."""
        return OrderedDict, ()


def guarded(saved: dict[str, Any], parts: Sequence[Mapping[str, Any]] = ()) -> dict[str, Any]:
    """The same items, in a dict that torch.optim raises on if it or its `parts` hold codes.

    An attribute survives `deepcopy` and `torch.load`, as a model's `state_dict._metadata` does.
    """
    if not any(codes_in(x, group) for x in (saved, *parts) for group in x["param_groups"]):
        return saved
    hidden = OrderedDict(saved)
    vars(hidden)["copy"] = _Refusal()
    return hidden


def guard_group(group: dict[str, Any]) -> None:
    """Set two hints that torch.optim refuses together, since `get_state_dict` builds a new dict.

    Groups without hints need nothing: torch.optim loads no distributed checkpoint that lacks them.
    """
    if "foreach" in group and is_called_by("torch.distributed.checkpoint"):
        group.update(foreach=True, differentiable=True)
