"""Keep each parameter's name while users and trainers rearrange `param_groups`."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from torch import Tensor

from optfactory.backends.pytorch.groups import params_of


def follow_names(
    groups: Sequence[dict[str, Any]],
    listed: Sequence[Sequence[str]],
    known: Mapping[Tensor, str],
    kept: Container[Tensor],
) -> dict[Tensor, str]:
    """Return the names by parameter, given those last `listed` for each group.

    A parameter keeps its name wherever it goes. One that replaces another takes its name. One that
    has left the groups is forgotten, unless it is `kept`.
    """
    names = {p: known[p] for p in params_of(groups) if p in known}
    taken = set(names.values())
    for index, group in enumerate(groups):
        params = group["params"]
        old = group.get("param_names", listed[index] if index < len(listed) else ())
        for position, param in enumerate(params):
            if param not in names:
                name = old[position] if len(old) == len(params) else f"{index}.{position}"
                names[param] = name = unused(name, taken)
                taken.add(name)
    return names | {p: name for p, name in known.items() if name not in taken and p in kept}


def unused(name: str, taken: Container[str]) -> str:
    """The name, marked as often as it takes to make it a new one."""
    while name in taken:
        name += "'"
    return name
