"""The dialect declaration."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from optfactory.recipe.dialects.config import Config
from optfactory.recipe.schedules.spec import RunLength


@dataclass(frozen=True, eq=False, kw_only=True)
class Dialect:
    """Another tool's config format.

    `recognises(data)` says whether a mapping's keys are that tool's. `convert(config, run)` reads
    the keys that it needs from `config`, and returns a recipe's plain data: one recipe, or several
    by name under `optimizers`. It raises for whatever would change the training and cannot be
    honoured. `outranks` names dialects that also recognise some of this tool's files, and give way.
    """

    plugin_kind: ClassVar[str] = "dialects"

    recognises: Callable[[Mapping[Any, Any]], bool]
    convert: Callable[[Config, RunLength], Mapping[str, Any]]
    summary: str = ""
    outranks: tuple[str, ...] = ()
    interface: int = 1
