"""Translate optfactory's argument names into those of a native optimizer's signature."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from optfactory.errors import ArgumentError, at, shown, unknown
from optfactory.options import REQUIRED, Count, Number, Switch, spelled

# Each family starts with the canonical name.
_FAMILIES = (
    ("lr", "learning_rate"),
    ("eps", "epsilon"),
    ("weight_decay", "wd"),
    *((f"beta{i}", f"beta_{i}", f"b{i}") for i in (1, 2, 3)),
)
# `alpha` and `decay` mean different things in different optimizers.
_FAMILIES_BY_NAME = {
    "adamw?|amsgrad|adabound|amsbound": ("lr", "learning_rate", "alpha"),
    "rmsprop.*": ("rho", "alpha", "decay"),
}
_NEVER_NEGATIVE = ("lr", "eps", "weight_decay", "momentum", "rho")


def keyword_defaults(make: Callable[..., Any]) -> dict[str, Any]:
    """A constructor's named arguments, but `params`, with their defaults or `REQUIRED`."""
    return {
        name: REQUIRED if parameter.default is parameter.empty else parameter.default
        for name, parameter in inspect.signature(make).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and name != "params"
    }


class Arguments:
    """One native optimizer's arguments, under every name that they answer to."""

    def __init__(
        self, optimizer: str, native: Mapping[str, Any], synonyms: Mapping[str, str]
    ) -> None:
        self._native = dict(native)
        own = dict(native)
        self._betas: list[str] = []
        if isinstance(native.get("betas"), tuple | list) and "beta2" not in native:
            self._betas = [f"beta{i + 1}" for i in range(len(native["betas"]))]
            own |= zip(self._betas, own.pop("betas"), strict=True)
        special = [
            f for key, f in _FAMILIES_BY_NAME.items() if re.fullmatch(key, optimizer.lower())
        ]
        self._own_name = {spelled(name): name for name in own}
        self._canonical = {name: name for name in own}
        for family in (*special, *_FAMILIES, *synonyms.items()):
            if taken := next((name for name in family if name in own), None):
                self._own_name = dict.fromkeys(family, taken) | self._own_name
                self._canonical[taken] = family[0]
        self.defaults = {self._canonical[name]: default for name, default in own.items()}
        """The default of each argument, by its canonical name."""

    def translate(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the constructor's keywords. An unknown, repeated or missing name is an error."""
        values = self._renamed(given, {})
        for name, default in self._native.items():
            if default is REQUIRED and name not in values:
                raise ArgumentError(f"Missing {self._canonical[name]!r}, which has no default.")
        return values

    def translate_group(self, group: Any, keywords: Mapping[str, Any]) -> Any:
        """Translate a PyTorch group dict, in which a name that is not native would do nothing."""
        if not isinstance(group, Mapping) or "params" not in group:
            return group
        known = {k: v for k, v in group.items() if spelled(k) in (*self._own_name, "betas")}
        if known.keys() <= self._native.keys() | {"betas"}:
            return group
        return {k: v for k, v in group.items() if k not in known} | self._renamed(known, keywords)

    def _renamed(self, given: Mapping[str, Any], inherited: Mapping[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        written: dict[str, str] = {}
        for key, value in given.items():
            with at(key):
                for name, part in self._assignments(key, value):
                    canonical = self._canonical[name]
                    if name in values:
                        raise ArgumentError(
                            f"{written[name]!r} and {key!r} both set {canonical}. Keep one."
                        )
                    values[name] = _checked(canonical, part, self.defaults[canonical])
                    written[name] = key
        if values.keys() & self._betas:
            others = inherited.get("betas", self._native["betas"])
            values["betas"] = tuple(map(values.pop, self._betas, others))
        return values

    def _assignments(self, key: str, value: Any) -> list[tuple[str, Any]]:
        if name := self._own_name.get(key if key in self._own_name else spelled(key)):
            return [(name, value)]
        betas = self._betas or [n for i in (1, 2, 3) if (n := self._own_name.get(f"beta{i}"))]
        if spelled(key) != "betas" or len(betas) < 2:
            raise unknown("argument", key, self.defaults)
        listed = hasattr(value, "__len__") and not isinstance(value, str | Mapping)
        if not listed or not 2 <= len(value) <= len(betas):
            raise ArgumentError(f"Expected {len(betas)} numbers, got {shown(value)}.")
        return list(zip(betas, value, strict=False))


def _checked(name: str, value: Any, default: Any) -> Any:
    """Check plain values by the type of their default. Schedules and tensors pass as they are."""
    if isinstance(value, list) and isinstance(default, tuple):
        return tuple(value)
    if not isinstance(value, Real | str):
        return value
    if isinstance(default, bool):
        return Switch(False).check(value)
    if name in _NEVER_NEGATIVE:
        return Number(0.0).check(value)
    if isinstance(default, float) or not isinstance(value, Integral | str):
        return Number(0.0, low=-float("inf"), infinite=True).check(value)
    if isinstance(value, str) and not isinstance(default, str):
        # Text from a command line.
        for kind in (Count(0, low=-(2**53)), Number(0.0, low=-float("inf")), Switch(False)):
            with suppress(ArgumentError):
                return kind.check(value)
    return value
