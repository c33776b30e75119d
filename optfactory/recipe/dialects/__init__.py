"""Importers for other tools' training configs, and what a plugin needs to declare one."""

from optfactory.recipe.dialects.config import Config, Note
from optfactory.recipe.dialects.declaration import Dialect
from optfactory.recipe.schedules.spec import RunLength

__all__ = ["Config", "Dialect", "Note", "RunLength"]
