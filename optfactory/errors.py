"""The errors that optfactory raises, and helpers that word them."""

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class OptFactoryError(Exception):
    """Base of every error that optfactory raises.

    Its subclasses, in `optfactory.errors`, are also built-in errors: `ArgumentError` and
    `StateError` are `ValueError`s, `TargetError` is a `TypeError`, `PluginError` an `ImportError`,
    `EngineError` a `RuntimeError`, and `NonFiniteError` a `FloatingPointError`.

    Attributes:
        source: The file that holds the fault, if any does.
        path: The keys that lead to the fault.

    Example:
        >>> try:
        ...     of.load_recipe({"optimizer": {"name": "adam", "lr": -1}})
        ... except of.OptFactoryError as error:
        ...     print(error.path)
        ('optimizer', 'lr')
    """

    source: str = ""
    path: tuple[str | int, ...] = ()

    def __str__(self) -> str:
        keys = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path)
        return ": ".join(filter(None, (self.source, keys.removeprefix("."), super().__str__())))


class ArgumentError(OptFactoryError, ValueError):
    """A name, hyperparameter or recipe is wrong."""


class TargetError(OptFactoryError, TypeError):
    """The model, its parameters or their gradients cannot be optimized as given."""


class PluginError(OptFactoryError, ImportError):  # type: ignore[misc]
    """A plugin or framework is missing, broken or in conflict."""


class EngineError(OptFactoryError, RuntimeError):
    """The requested engine cannot run here."""


class UnsupportedError(TargetError, RuntimeError):
    """A rule cannot take such a parameter. torch.optim raises a `RuntimeError` for that."""


class NonFiniteError(OptFactoryError, FloatingPointError):
    """Gradients hold NaN or infinity, and the recipe does not let training go on."""


class StateError(OptFactoryError, ValueError):
    """Saved state is damaged, or does not fit the optimizer."""


class OptFactoryWarning(UserWarning):
    """An update was skipped, runs slower than it could, or may not be what was meant.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=of.OptFactoryWarning):
        ...     opt = of.build("adamw", model)
    """


@contextmanager
def at(*keys: str | int, source: str = "") -> Iterator[None]:
    """Record where an error raised inside the block belongs."""
    try:
        yield
    except OptFactoryError as error:
        error.path = keys + error.path
        error.source = error.source or source
        raise


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring, self.maxother, self.maxlevel = 80, 80, 2

    def repr_int(self, x: int, level: int) -> str:
        bits = x.bit_length()
        return f"a number of {bits} bits" if bits > 1024 else super().repr_int(x, level)


def shown(value: object) -> str:
    """Return a `repr` that stays short whatever the value holds."""
    return _ShortRepr().repr(value)


def as_text(value: object) -> str:
    """Return `str(value)`, which can fail: Python refuses to print a huge number."""
    try:
        return str(value)
    except ValueError:
        return shown(value)


def unknown(what: str, name: object, choices: Iterable[str]) -> ArgumentError:
    """Return the error for a name that is not among `choices`."""
    from difflib import get_close_matches

    by_lowered = {choice.lower(): choice for choice in sorted(choices)}
    close = get_close_matches(as_text(name)[:100].lower(), by_lowered, n=1)
    hint = f" Did you mean {by_lowered[close[0]]!r}?" if close else ""
    listing = f" Choose from: {', '.join(by_lowered.values())}." if len(by_lowered) < 40 else ""
    return ArgumentError(f"Unknown {what} {shown(name)}.{hint}{listing if by_lowered else ''}")
