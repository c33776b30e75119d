"""One optimizer spec, the same update on every framework."""

from optfactory.errors import OptFactoryError
from optfactory.registry import build, list_backends, list_optimizers

__all__ = ["OptFactoryError", "build", "list_backends", "list_optimizers"]
