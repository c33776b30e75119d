"""Give groups the `name` that logs show."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from optfactory.backends.pytorch.groups import METADATA, NAMED
from optfactory.backends.pytorch.trainers import monitors_rates


def number_namesakes(
    groups: Sequence[dict[str, Any]], earlier: Sequence[Mapping[str, Any]]
) -> None:
    """Tell groups of one name apart: `head`, `head/2`, `head/3`.

    Programs look groups up by a name from their own dicts, so that is numbered only for Lightning's
    monitor, which refuses equal names.
    """
    named = [group for group in groups if isinstance(group.get("name"), str)]
    taken, monitored = {str(group.get("name")) for group in earlier}, named and monitors_rates()
    for group in named:
        name, metadata = group["name"], group[METADATA]
        if name in taken and (metadata.get(NAMED) or (monitored and metadata["split"])):
            group["name"] = next(x for n in count(2) if (x := f"{name}/{n}") not in taken)
            metadata[NAMED] = True
        taken.add(group["name"])
