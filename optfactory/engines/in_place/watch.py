"""Notice that arrays' layouts have changed, and read their addresses."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optfactory.engines.in_place.library import Watch
from optfactory.engines.in_place.table import ABSENT


class PlainWatch(Watch):
    """Asks each array from Python, through the library's `layout` and `address` functions."""

    def __init__(
        self, layout: Callable[[Any], object], address: Callable[[Any], int], arrays: Sequence[Any]
    ) -> None:
        self._layout, self._address = layout, address
        self._known = list(map(layout, arrays))
        self.addresses = np.fromiter(map(address, arrays), np.int64)

    def __call__(self, now: Sequence[Any]) -> Any:
        if list(map(self._layout, now)) != self._known:
            return None
        self.addresses[:] = list(map(self._address, now))
        return self.addresses

    def next_changed(self, now: list[Any], first: int) -> int:
        for index in range(first, len(now)):
            array = now[index]
            if array is not None and self._layout(array) != self._known[index]:
                return index
            self.addresses[index] = ABSENT if array is None else self._address(array)
        return len(now)

    def remember(self, now: list[Any], index: int) -> None:
        self._known[index] = self._layout(now[index])
        self.addresses[index] = self._address(now[index])

    def forget(self) -> None:
        self._known = [None] * len(self._known)


def works(watch: Watch, alike: Any, address: int, changed: Sequence[Any]) -> bool:
    """Whether a watch on one array reads the address of one `alike`, and notices each change."""
    found = watch([alike])
    return found is not None and found[0] == address and all(watch([x]) is None for x in changed)
