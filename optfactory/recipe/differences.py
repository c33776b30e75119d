"""Compare a saved recipe, which is only ever plain data, with a running one."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from optfactory.errors import shown


class Difference(NamedTuple):
    """A value is None where that side lacks the key."""

    place: str
    saved: Any
    running: Any

    def __str__(self) -> str:
        saved, running = ("unset" if x is None else shown(x) for x in (self.saved, self.running))
        return f"{self.place.removeprefix('.')} is {saved} in the file and {running} here"


def differences(saved: Any, running: Any) -> list[Difference]:
    """The places at which two recipes, as `Recipe.to_dict` gives them, differ."""
    saved, running = json.loads(json.dumps([saved, running]))
    # A run may be captured in a graph, or not, from any step on.
    return [x for x in _differences(saved, running, "") if x.place != ".optimizer.capturable"]


def summary(found: list[Difference]) -> str:
    """The first few, for a message."""
    return "; ".join(map(str, found[:5]))


def _differences(saved: Any, running: Any, place: str) -> Iterator[Difference]:
    if isinstance(saved, dict) and isinstance(running, dict):
        for key in running | saved:
            yield from _differences(saved.get(key), running.get(key), f"{place}.{key}")
    elif isinstance(saved, list) and isinstance(running, list) and len(saved) == len(running):
        if place.endswith(".samples") and _same_samples(saved, running):
            return
        for index, (one, other) in enumerate(zip(saved, running, strict=True)):
            yield from _differences(one, other, f"{place}[{index}]")
    elif saved != running:
        yield Difference(place, saved, running)


def _same_samples(saved: list[Any], running: list[Any]) -> bool:
    """Whether a schedule function's values differ only as two devices or precisions round."""
    slack = 1e-6 * max((abs(x) for x in running if isinstance(x, float)), default=0.0)
    return all(
        math.isclose(a, b, rel_tol=1e-3, abs_tol=slack)
        if isinstance(a, float) and isinstance(b, float)
        else a == b
        for a, b in zip(saved, running, strict=True)
    )
