"""How a rule is declared, and how its arguments are checked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from optfactory.errors import OptFactoryError


@dataclass(frozen=True)
class Number:
    """A hyperparameter in the range [0, below)."""

    default: float
    aliases: tuple[str, ...] = ()
    below: float = math.inf


@dataclass(frozen=True)
class Rule:
    """`update(xp, grad, param, state, h)` returns the increment and the new state.

    `scalars(h, t)` gives what depends only on the 1-based step; its results join `h`.
    """

    arguments: Mapping[str, Number]
    state: tuple[str, ...]
    update: Callable[..., tuple[Any, dict[str, Any]]]
    scalars: Callable[[Any, int], dict[str, float]] | None = None

    def resolve(self, given: Mapping[str, Any]) -> dict[str, float]:
        """Return every hyperparameter under its canonical name."""
        names = {a: name for name, arg in self.arguments.items() for a in (name, *arg.aliases)}
        values = {name: arg.default for name, arg in self.arguments.items()}
        spelled: dict[str, str] = {}
        for key, value in given.items():
            if key not in names:
                raise OptFactoryError(f"Unknown argument {key!r}. Use: {', '.join(values)}.")
            name = names[key]
            if spelled.setdefault(name, key) != key:
                raise OptFactoryError(f"{spelled[name]!r} and {key!r} are one value. Give one.")
            below = self.arguments[name].below
            if not isinstance(value, Real) or not 0 <= float(value) < below:
                raise OptFactoryError(f"{key} must be a number in [0, {below}), not {value!r}.")
            values[name] = float(value)
        return values
