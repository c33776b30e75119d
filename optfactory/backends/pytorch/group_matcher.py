"""The layers that a timm model declares for layer-wise decay."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

_JOINS_PREVIOUS = 99999


def declared_layers(model: Any, names: Iterable[str]) -> dict[str, int]:
    """Return each name's layer by `model.group_matcher()`, or nothing if there is no such."""
    try:
        matcher = model.group_matcher(coarse=False)
        keys = {name: _sort_key(matcher, name) for name in names}
        layers, layer = {}, 0
        for key in sorted(set(keys.values())):
            layers[key] = layer = layer + (key[-1] != _JOINS_PREVIOUS)
    except Exception:  # Most models lack the method, and some have one that is not implemented.
        return {}
    return {name: layers[key] for name, key in keys.items()}


def _sort_key(matcher: Any, name: str) -> tuple[float, ...]:
    """A function gives a name's key. In a mapping, each part's patterns capture the numbers."""
    if not isinstance(matcher, Mapping):
        key = matcher(name)
        return tuple(key) if isinstance(key, Iterable) else (key,)
    for part, patterns in enumerate(matcher.values()):
        for pattern, suffix in [(patterns, None)] if isinstance(patterns, str) else patterns or ():
            if found := re.match(pattern, name):
                return part, *map(float, found.groups()), *(suffix or ())
    return (math.inf,)
