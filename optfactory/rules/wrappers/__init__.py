"""Wrappers, which add to any rule, and their declaration."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from optfactory.options import Option
from optfactory.rules.declaration import Rule
from optfactory.rules.namespace import Values


@dataclass(frozen=True, eq=False, kw_only=True)
class Wrapper:
    """A function from a rule to a rule, which a recipe lists under `wrap`.

    `wrap(rule, o)` returns `dataclasses.replace(rule, ...)` with another `update`, and any further
    slots. It keeps the rule's options. `o` holds the wrapper's own `options`, which are static.
    The function's docstring is the formula that `optfactory describe` shows.
    """

    plugin_kind: ClassVar[str] = "wrappers"

    wrap: Callable[[Rule, Values], Rule]
    options: Mapping[str, Option] = field(default_factory=dict)
    summary: str = ""
    interface: int = 1
