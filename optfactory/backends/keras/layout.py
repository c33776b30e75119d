"""What decides, beside the recipe, which arrays hold a Keras optimizer's state."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

import keras

from optfactory.backends.keras.parameters import find_variables
from optfactory.backends.keras.platform import PLATFORM
from optfactory.backends.traced import TracedUpdate
from optfactory.errors import TargetError
from optfactory.recipe.former import former_reading
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo

Item = TypeVar("Item")


@dataclass(frozen=True)
class Layout:
    """The variables that an optimizer was built on, as plain data that a checkpoint can hold.

    `places` are their indices among the model's weights, where there is a model. `sharded` and
    `absent` are positions in `infos`. An absent variable was frozen after the optimizer was built:
    it keeps its state and its part in the groups, though a loaded model does not pass it in.
    `former` says that the model is read as `recipe.former` describes.
    """

    infos: Sequence[ParameterInfo]
    dtypes: Sequence[str] = ()
    places: Sequence[int] = ()
    sharded: Sequence[int] = ()
    absent: Sequence[int] = ()
    former: bool = False

    @classmethod
    def of(cls, variables: Sequence[Any], target: Any) -> "Layout":
        """Describe variables as the target does, or else by their paths."""
        own, infos = ([], []) if target is None else find_variables(target)
        if not set(map(id, own)) >= set(map(id, variables)):
            own, infos = find_variables(variables)
        known = dict(zip(map(id, own), infos, strict=True))
        for variable in variables:
            if id(variable) not in known:
                raise TargetError(f"{variable.path!r} is not trainable.")
        weights = target.weights if isinstance(target, keras.layers.Layer) else []
        places = {id(weight): place for place, weight in enumerate(weights)}
        return cls(
            [known[id(variable)] for variable in variables],
            [variable.dtype for variable in variables],
            [places[id(v)] for v in variables] if all(id(v) in places for v in variables) else [],
            [position for position, variable in enumerate(variables) if sharding(variable)],
        )

    def present(self, items: Sequence[Item]) -> list[Item]:
        """Of one item for each variable, those whose variable is not absent."""
        absent = set(self.absent)
        return [item for position, item in enumerate(items) if position not in absent]

    def trains_as(self, other: "Layout") -> bool:
        """Whether both have the same variables present, as far as shapes and places tell."""
        shapes = [[info.shape for info in x.present(x.infos)] for x in (self, other)]
        places = [x.present(x.places) for x in (self, other)]
        return shapes[0] == shapes[1] and (places[0] == places[1] or not all(places))

    def plan(self, recipe: Recipe) -> tuple["Layout", TracedUpdate]:
        """Bind the recipe. The layout that comes back is `former` only where that matters."""
        rest = self.dtypes, PLATFORM.functions
        update = TracedUpdate(recipe, self.infos, *rest, apart=set(self.sharded))
        reading = self.former and former_reading(recipe, update.original_infos, update.groups)
        if not reading:
            return replace(self, former=False), update
        infos, groups = reading
        return self, TracedUpdate(recipe, infos, *rest, groups=groups, apart=set(self.sharded))

    def to_config(self) -> dict[str, Any]:
        config = asdict(self)
        return {"parameters": config.pop("infos"), "layout": config}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Layout":
        """Release 0.1.0 saved only the parameters."""
        infos = [_info(fields) for fields in config["parameters"]]
        return cls(infos, **config.get("layout", {"former": True}))


def sharding(variable: Any) -> dict[str, Any]:
    """The keyword that shards a slot as a distribution shards this variable."""
    layout = getattr(variable, "_layout", None)
    return {} if layout is None else {"layout": layout}


def _info(fields: Mapping[str, Any]) -> ParameterInfo:
    """A config passes through JSON, which turns tuples into lists."""
    own: dict[str, Any] = {k: tuple(x) if isinstance(x, list) else x for k, x in fields.items()}
    if own.get("former"):
        own["former"] = _info(own["former"])
    return ParameterInfo(**own)
