"""One adapter per framework, and what a plugin needs to declare another."""

from importlib import import_module
from typing import Any

from optfactory.backends.declaration import Backend, Run, Snapshot

__all__ = ["Backend", "Run", "Snapshot"]


def __getattr__(name: str) -> Any:
    if name in ("pytorch", "chainer", "numpy", "jax", "keras"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
