"""Compare a state file's recipe, which is only ever data, with the running one."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from optfactory.errors import OptFactoryError, StateError, shown
from optfactory.recipe.loading import load_recipe
from optfactory.recipe.model import Recipe


class _Difference(NamedTuple):
    """A value is None where that side lacks the key."""

    place: str
    saved: Any
    running: Any

    def __str__(self) -> str:
        saved, running = ("unset" if x is None else shown(x) for x in (self.saved, self.running))
        return f"{self.place.removeprefix('.')} is {saved} in the file and {running} here"


def check_same_optimizer(saved: dict[str, Any], recipe: Recipe) -> None:
    """Raise unless the saved state follows the running optimizer's formula."""
    for difference in _differences(saved, _plain(recipe)):
        if difference.place in (".optimizer", ".optimizer.name", ".optimizer.convention"):
            raise StateError(f"The state is another optimizer's: {difference}.")


def check_same_recipe(saved: dict[str, Any], recipe: Recipe) -> None:
    """Raise if the recipes differ. A key that the file lacks stands for its default."""
    check_same_optimizer(saved, recipe)
    running = _plain(recipe)
    differences = list(_differences(saved, running))
    if differences and all(difference.saved is None for difference in differences):
        # The file names nothing that the running recipe does not, so this imports nothing new.
        try:
            completed = _plain(load_recipe(saved, allow_imports=True))
        except OptFactoryError:
            completed = saved
        differences = list(_differences(completed, running))
    if differences:
        raise StateError(
            f"The state was saved under another recipe: {'; '.join(map(str, differences[:5]))}. "
            "To go on under this one, pass new_recipe=True."
        )


def _plain(recipe: Recipe) -> Any:
    return json.loads(json.dumps(recipe.to_dict()))


def _differences(saved: Any, running: Any, place: str = "") -> Iterator[_Difference]:
    if isinstance(saved, dict) and isinstance(running, dict):
        for key in running | saved:
            yield from _differences(saved.get(key), running.get(key), f"{place}.{key}")
    elif isinstance(saved, list) and isinstance(running, list) and len(saved) == len(running):
        for index, (one, other) in enumerate(zip(saved, running, strict=True)):
            yield from _differences(one, other, f"{place}[{index}]")
    elif saved != running:
        yield _Difference(place, saved, running)
