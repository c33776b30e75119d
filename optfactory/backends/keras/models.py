"""Find the model of an optimizer that was built without one. Keras gives it only variables.

Uses private interfaces: `Layer._flatten_layers`.
"""

import gc
from collections.abc import Sequence
from typing import Any

import keras

from optfactory.backends.keras.platform import calling_model


def optimizers_of(model: Any) -> list[Any]:
    """What a model was compiled with, from inside Keras's wrapping optimizers."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def find_model(optimizer: Any, variables: Sequence[Any]) -> Any:
    """The model that was compiled with the optimizer, else the smallest with these variables."""
    wanted = set(map(id, variables))

    def is_compiled(model: Any) -> bool:
        return any(own is optimizer for own in optimizers_of(model))

    def holds(model: Any) -> bool:
        return wanted <= set(map(id, model.trainable_variables))

    def rank(model: Any) -> tuple[Any, ...]:
        """Of two models with the same weights, the outer one is the one that is trained."""
        return not is_compiled(model), len(model.weights), -len(model._flatten_layers())

    if (model := calling_model()) is not None and is_compiled(model) and holds(model):
        return model
    # One whose constructor raised may lack its layers.
    models = [x for x in gc.get_objects() if issubclass(type(x), keras.Model)]
    models = [x for x in models if hasattr(x, "_layers") and (wanted or is_compiled(x))]
    return min(filter(holds, models), key=rank, default=None)
