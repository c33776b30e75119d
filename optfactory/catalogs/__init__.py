"""Catalogs: a library's own optimizers under one prefix. Nothing here imports a framework."""

from optfactory.catalogs.arguments import keyword_defaults
from optfactory.catalogs.declaration import Catalog, subclasses

__all__ = ["Catalog", "keyword_defaults", "subclasses"]
