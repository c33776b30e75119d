"""`optax.*`: Optax's optimizers, and those of `optax.contrib` as `optax.contrib.*`."""

import inspect
from typing import Any, get_origin

from optfactory.catalogs.declaration import Catalog, Constructor


def _is_optimizer(name: str, function: Any) -> bool:
    """Optax's other functions are pieces of an optimizer, or wrap one."""
    if name.startswith(("_", "scale_by_")) or not callable(function) or inspect.isclass(function):
        return False
    if get_origin(function):  # A type alias, such as Schedule, is callable but has no signature.
        return False
    arguments = inspect.signature(function).parameters
    return "learning_rate" in arguments or "max_learning_rate" in arguments


def _load() -> dict[str, Constructor]:
    import optax

    return {
        prefix + name: function
        for prefix, module in (("", optax), ("contrib.", optax.contrib))
        for name, function in vars(module).items()
        if _is_optimizer(name, function)
    }


catalog = Catalog(
    backend="jax",
    load=_load,
    construct=lambda make, target, keywords: make(**keywords),
    refused={"contrib.schedule_free": "It wraps another transformation: call it on that."},
)
