"""Find rules and backends through entry points, importing only what is asked for."""

from typing import Any

from importlib_metadata import entry_points

from optfactory.errors import OptFactoryError


def _names(kind: str) -> list[str]:
    return sorted({entry.name.lower() for entry in entry_points(group=f"optfactory.{kind}s")})


def _load(kind: str, name: str) -> Any:
    entries = entry_points(group=f"optfactory.{kind}s")
    found = {entry.value: entry for entry in entries if entry.name.lower() == name.lower()}
    if not found:
        raise OptFactoryError(f"Unknown {kind} {name!r}. Choose from: {', '.join(_names(kind))}.")
    if len(found) > 1:
        raise OptFactoryError(f"{' and '.join(found)} claim the {kind} {name!r}. Uninstall one.")
    (entry,) = found.values()
    try:
        return entry.load()
    except Exception as error:
        raise OptFactoryError(f"Cannot load the {kind} {name!r}: {error!r}") from error


def list_optimizers() -> list[str]:
    """Return the installed optimizers' names."""
    return _names("optimizer")


def list_backends() -> list[str]:
    """Return the installed backends' names."""
    return _names("backend")


def build(spec: str, target: Any, *, backend: str, **hyperparameters: Any) -> Any:
    """Build the optimizer named `spec` for `target`."""
    rule = _load("optimizer", spec)
    return _load("backend", backend)(rule, target, rule.resolve(hyperparameters))
