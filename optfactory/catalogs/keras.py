"""`keras.*`: the classes in `keras.optimizers`."""

from typing import Any

from optfactory.catalogs.arguments import keyword_defaults
from optfactory.catalogs.declaration import Catalog, Constructor, subclasses


def _load() -> dict[str, Constructor]:
    import keras

    return subclasses(keras.optimizers, keras.optimizers.Optimizer)


def _arguments(make: Any) -> dict[str, Any]:
    """A class passes what it does not name, such as `clipnorm`, on to its bases."""
    arguments: dict[str, Any] = {}
    for cls in reversed(make.__mro__[:-1]):
        arguments |= keyword_defaults(cls) if "__init__" in vars(cls) else {}
    return arguments


_WRAPPER = "It wraps other optimizers: build those, and pass them to it."

catalog = Catalog(
    backend="keras",
    load=_load,
    construct=lambda make, target, keywords: make(**keywords),
    arguments=_arguments,
    refused={"LossScaleOptimizer": _WRAPPER, "MultiOptimizer": _WRAPPER},
)
