"""Declare the options of a rule, schedule or recipe section, and check values against them."""

import math
import re
from collections.abc import ItemsView, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from optfactory.errors import ArgumentError, as_text, at, shown, unknown

Value = TypeVar("Value")


class _Required:
    def __repr__(self) -> str:
        return "required"


REQUIRED: Any = _Required()


@dataclass(frozen=True)
class Option:
    """An option's default, one-line description and other spellings."""

    default: Any
    doc: str = ""
    _: KW_ONLY
    aliases: tuple[str, ...] = ()

    def check(self, value: Any) -> Any:
        """Return the value in canonical form, or raise `ArgumentError`."""
        return value

    def schema(self) -> dict[str, Any]:
        """Return the JSON Schema of the canonical form."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Number(Option):
    """A real number in `[low, high]`. In a rule it may change between updates, or be traced.

    `above` and `below` exclude the ends. With `none_is_zero`, None switches the option off.
    """

    low: float = 0.0
    high: float = math.inf
    above: bool = False
    below: bool = False
    infinite: bool = False
    none_is_zero: bool = False

    def check(self, value: Any) -> Any:
        if value is None and (self.none_is_zero or self.default is None):
            return 0.0 if self.none_is_zero else None
        number = _as_float(value)
        if (
            not self.low <= number <= self.high
            or (math.isinf(number) and not self.infinite)
            or (self.above and number == self.low)
            or (self.below and number == self.high)
        ):
            advice = " To vary it, give the recipe a schedule." if callable(value) else ""
            if any(cls.__name__ == "Tracer" for cls in type(value).__mro__):
                advice = (
                    " Build once, outside jit and optax.inject_hyperparams, and write new values"
                    " to state.hyperparams."
                )
            raise ArgumentError(f"Expected {self.expected()}, got {shown(value)}.{advice}")
        return number

    def expected(self, noun: str = "number") -> str:
        """Describe the allowed values in words."""
        bounds = []
        if math.isfinite(self.low):
            bounds.append(f"{'>' if self.above else '>='} {self.low:g}")
        if math.isfinite(self.high):
            bounds.append(f"{'<' if self.below else '<='} {self.high:g}")
        return f"a {noun} {' and '.join(bounds)}" if bounds else f"a finite {noun}"

    def schema(self) -> dict[str, Any]:
        kinds = ["number", "null"] if self.default is None or self.none_is_zero else ["number"]
        if self.infinite:
            kinds.append("string")
        bounds = {
            "exclusiveMinimum" if self.above else "minimum": self.low,
            "exclusiveMaximum" if self.below else "maximum": self.high,
        }
        return {"type": kinds} | {key: end for key, end in bounds.items() if math.isfinite(end)}


@dataclass(frozen=True, kw_only=True)
class Count(Option):
    """A whole number in `[low, high]`. It is static: a rule may loop on it."""

    low: int = 0
    high: int = 2**53

    def check(self, value: Any) -> Any:
        if value is None and self.default is None:
            return None
        number = _as_float(value)
        if not (number.is_integer() and self.low <= number <= self.high):
            limit = f" and <= {self.high}" if self.high < 2**53 or number > self.high else ""
            raise ArgumentError(
                f"Expected a whole number >= {self.low}{limit}, got {shown(value)}."
            )
        return int(number)

    def schema(self) -> dict[str, Any]:
        kinds = ["integer", "null"] if self.default is None else ["integer"]
        return {"type": kinds, "minimum": self.low, "maximum": self.high}


@dataclass(frozen=True)
class Switch(Option):
    """True or false. It is static: a rule may branch on it."""

    def check(self, value: Any) -> Any:
        word = spelled(value) if isinstance(value, str) or _is_scalar(value) else ""
        if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
            raise ArgumentError(f"Expected true or false, got {shown(value)}.")
        return word in ("true", "yes", "on", "1")

    def schema(self) -> dict[str, Any]:
        return {"type": "boolean"}


@dataclass(frozen=True, kw_only=True)
class Choice(Option):
    """One of a few words, in any letter case. It is static: a rule may branch on it."""

    choices: tuple[str, ...]

    def check(self, value: Any) -> Any:
        if value is None and self.default is None:
            return None
        if not isinstance(value, str) or spelled(value) not in self.choices:
            raise unknown("value", value, self.choices)
        return spelled(value)

    def schema(self) -> dict[str, Any]:
        return {"enum": [*self.choices, None] if self.default is None else list(self.choices)}


@dataclass(frozen=True, kw_only=True)
class Numbers(Option):
    """A tuple of numbers, each checked by its own item. It is static: a change recompiles."""

    items: tuple[Number, ...]

    def check(self, value: Any) -> Any:
        parts = value
        if isinstance(value, str):
            words = value.strip("()[] ").replace(",", " ").split()
            parts = [None if word.lower() in ("none", "null") else word for word in words]
        listed = hasattr(parts, "__len__") and not isinstance(parts, bytes | Mapping | set)
        if not listed or getattr(parts, "ndim", 1) != 1 or len(parts) != len(self.items):
            raise ArgumentError(
                f"Expected {len(self.items)} numbers, such as {list(self.default)}, "
                f"got {shown(value)}."
            )
        return tuple(item.check(part) for item, part in zip(self.items, parts, strict=True))

    def schema(self) -> dict[str, Any]:
        size = {"minItems": len(self.items), "maxItems": len(self.items)}
        return {"type": "array", "prefixItems": [item.schema() for item in self.items], **size}


@dataclass(frozen=True, kw_only=True)
class NumberRows(Numbers):
    """One tuple as `Numbers` takes it, or a tuple of at least one such row."""

    def check(self, value: Any) -> Any:
        if isinstance(value, str):
            rows = re.split(r"[])]\s*,?\s*[\[(]", value)
            is_table = len(rows) > 1
        else:
            rows = value.tolist() if hasattr(value, "tolist") else value
            is_table = isinstance(rows, list | tuple) and any(map(_is_row, rows))
        if not is_table:
            return super().check(value)
        checked = []
        for index, row in enumerate(rows):
            with at(index):
                checked.append(super().check(row))
        return tuple(checked)

    def schema(self) -> dict[str, Any]:
        row = super().schema()
        return {"anyOf": [row, {"type": "array", "items": row, "minItems": 1}]}


class Frozen(Mapping[str, Value]):
    """A read-only mapping that, unlike `MappingProxyType`, can be pickled and hashed."""

    def __init__(self, items: Mapping[str, Value] | None = None) -> None:
        self._items = dict(items or {})

    def __getitem__(self, key: str) -> Value:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def items(self) -> ItemsView[str, Value]:
        return self._items.items()

    def copy(self) -> dict[str, Value]:
        """As `dict(self)`, which takes ten times as long."""
        return self._items.copy()

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def _is_row(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int) or getattr(value, "shape", None) == ()


def _as_float(value: Any) -> float:
    """Return NaN for what is no number. Text counts: YAML 1.1 readers leave `1e-3` as text."""
    try:
        return math.nan if isinstance(value, bool | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan


def spelled(key: Any) -> str:
    """Return a key in lower case with underscores, so `Weight-Decay` is `weight_decay`."""
    return as_text(key).strip().lower().replace("-", "_")


def as_mapping(value: Any) -> Mapping[Any, Any]:
    """Return the value if it is a mapping, or raise."""
    if not isinstance(value, Mapping):
        raise ArgumentError(f"Expected a mapping of keys to values, got {shown(value)}.")
    return value


def spellings(options: Mapping[str, Option]) -> dict[str, str]:
    """Map every accepted spelling to its option's name."""
    aliases = {alias: name for name, option in options.items() for alias in option.aliases}
    return aliases | {name: name for name in options}


def check_given(options: Mapping[str, Option], given: Any, what: str = "key") -> dict[str, Any]:
    """Return the given values, checked, under their canonical names."""
    canonical = spellings(options)
    values: dict[str, Any] = {}
    written: dict[str, str] = {}
    for key, value in as_mapping(given).items():
        with at(as_text(key)):
            name = canonical.get(spelled(key))
            if name is None:
                raise unknown(what, key, options)
            if name in values:
                raise ArgumentError(f"{written[name]!r} and {key!r} both set {name}. Keep one.")
            values[name], written[name] = options[name].check(value), key
    return values


def with_defaults(options: Mapping[str, Option], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a value for every option, in the order declared."""
    filled = {name: values.get(name, option.default) for name, option in options.items()}
    for name, value in filled.items():
        if value is REQUIRED:
            raise ArgumentError(f"Missing {name!r}: {options[name].doc}")
    return filled


def split_keys(given: Any, *names: str) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Return the values of these keys, however they are spelled, and the rest of the mapping."""
    taken: dict[str, Any] = {}
    rest = {}
    for key, value in as_mapping(given).items():
        name = spelled(key)
        if name in taken:
            raise ArgumentError(f"{name!r} is given twice. Keep one.")
        if name in names:
            taken[name] = value
        else:
            rest[key] = value
    return taken, rest
