"""Find plugins through entry points, importing only the one that is asked for."""

import os
import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from importlib_metadata import EntryPoint, distributions

from optfactory.errors import ArgumentError, PluginError, shown, unknown

INTERFACE_VERSION = 1
"""The plugin contract's version. A plugin states the one that it was written for."""

BACKEND_ALIASES = {"torch": "pytorch", "optax": "jax", "jaxlib": "jax", "flax": "jax"}
NAME = r"[\w-]+"
"""What a plugin may be called: `.`, `:` and `@` mean a catalog, an import and a distribution."""
UNREADABLE = "unreadable"
"""The kind of the entry that stands for a distribution whose metadata is damaged."""
_PREFIX = "optfactory."
_EXTRAS = {"torch": "torch", "chainer": "chainer", "jax": "jax", "optax": "jax", "keras": "keras"}

Kinds: TypeAlias = str | tuple[str, ...]
"""One kind of plugin, or several. `builders` stands for every `builders.<backend>`."""


class InterfaceError(PluginError):
    """A plugin was written for another version of the plugin interface."""


class Entry(NamedTuple):
    """One plugin that a distribution provides. `kind` is its group without `optfactory.`."""

    kind: str
    name: str
    distribution: str
    reference: str


_registered: dict[Entry, Any] = {}
_loaded: dict[Entry, Any] = {}


@cache
def _installed() -> tuple[Entry, ...]:
    by_owner: dict[str, list[Entry]] = {}
    for distribution in distributions():
        # An editable install can list a distribution twice. As with imports, the first one counts.
        if provided := _provided(distribution):
            by_owner.setdefault(provided[0].distribution, provided)
    found = dict.fromkeys(entry for provided in by_owner.values() for entry in provided)
    if not any(entry.distribution == "optfactory" for entry in found):
        raise PluginError(
            "optfactory's package metadata is missing, so no optimizer can be found. Install it "
            "with pip. In a frozen application, include the metadata and modules of optfactory "
            "and of each plugin (PyInstaller: --copy-metadata optfactory "
            "--collect-submodules optfactory)."
        )
    return tuple(found)


def _provided(distribution: Any) -> list[Entry]:
    """A distribution's plugins. Its damaged metadata must not hide those of the others."""
    owner = "unknown"
    try:
        if f"[{_PREFIX}" not in (distribution.read_text("entry_points.txt") or ""):
            return []
        owner = _normal(distribution.name)
        return [
            Entry(_kind(point.group), _spelled(point.name), owner, point.value)
            for point in distribution.entry_points
            if point.group.startswith(_PREFIX)
        ]
    except Exception as error:
        return [Entry(UNREADABLE, "entry_points.txt", owner, f"{type(error).__name__}: {error}")]


def _kind(group: str) -> str:
    kind, dot, backend = group.removeprefix(_PREFIX).partition(".")
    return kind + dot + BACKEND_ALIASES.get(backend, backend)


def _spelled(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _normal(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


def entries(kind: Kinds | None = None) -> list[Entry]:
    """Return the installed and registered plugins, without importing them."""
    found = [*_installed(), *_registered]
    if kind is None:
        return found
    wanted = (kind,) if isinstance(kind, str) else kind
    return [e for e in found if e.kind in wanted or e.kind.partition(".")[0] in wanted]


def names(kind: Kinds) -> list[str]:
    """Return the names of one kind of plugin."""
    return sorted({entry.name for entry in entries(kind)})


def claims(kind: Kinds, name: str) -> list[Entry]:
    """Return the entries that answer to `name`, which may end in `@distribution`."""
    if not isinstance(name, str):
        raise ArgumentError(f"A name must be text, not {shown(name)}.")
    bare, _, owner = _spelled(name).partition("@")
    bare = BACKEND_ALIASES.get(bare, bare) if kind == "backends" else bare
    return [e for e in entries(kind) if e.name == bare and _normal(owner) in ("", e.distribution)]


def rivals(entry: Entry) -> list[Entry]:
    """Return the entries that answer to this one's name. A rule also competes with builders."""
    others = {"optimizers": "builders", "builders": "optimizers"}
    return claims((entry.kind, others.get(entry.kind.partition(".")[0], "")), entry.name)


def only(claimants: Iterable[Entry]) -> Entry:
    """Return the first entry. Between distributions, `OPTFACTORY_PREFER` must choose."""
    by_owner = {entry.distribution: entry for entry in reversed(list(claimants))}
    for preferred in os.environ.get("OPTFACTORY_PREFER", "").split(","):
        if entry := by_owner.get(_normal(preferred.strip())):
            return entry
    first, *others = by_owner.values()
    if others:
        owners = sorted(by_owner)
        choices = " or ".join(f"'{first.name}@{owner}'" for owner in owners)
        raise PluginError(
            f"{' and '.join(owners)} each provide {first.name!r}. Ask for {choices}, or name a "
            "distribution in the environment variable OPTFACTORY_PREFER."
        )
    return first


def load(entry: Entry) -> Any:
    """Import a plugin, and check that it was written for this interface."""
    if entry in _loaded:
        return _loaded[entry]
    label = f"{entry.name!r} ({entry.kind}) from {entry.distribution}"
    try:
        plugin = _registered[entry] if entry in _registered else import_object(entry.reference)
    except (Exception, SystemExit) as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name
        advice = f" Install the package that provides {missing!r}." if missing else ""
        if extra := _EXTRAS.get(missing or ""):
            advice = f" Install {missing!r} through optfactory's extra [{extra}]."
        raise PluginError(
            f"Cannot load {label}: {type(error).__name__}: {str(error).rstrip('.')}.{advice}"
        ) from error
    version = getattr(plugin, "interface", INTERFACE_VERSION)
    if version != INTERFACE_VERSION:
        raise InterfaceError(
            f"{label} was written for plugin interface {version}, and this optfactory has "
            f"interface {INTERFACE_VERSION}. Upgrade the older of the two."
        )
    _loaded[entry] = plugin
    return plugin


def import_object(reference: str) -> Any:
    """Import `module:attribute`."""
    return EntryPoint("", reference, "").load()


def find(kind: str, name: str, expected: type = object) -> Any:
    """Load the plugin of this kind and name, which must be an instance of `expected`."""
    claimants = claims(kind, name)
    if not claimants:
        raise unknown(kind.removesuffix("s"), name, names(kind))
    entry = only(claimants)
    plugin = load(entry)
    if not isinstance(plugin, expected):
        raise PluginError(
            f"{entry.name!r} from {entry.distribution} should be a {expected.__name__}, "
            f"but {entry.reference} is {shown(plugin)}."
        )
    return plugin


def backend_name(name: str) -> str:
    """Return a backend's registered name, given any of its names."""
    claimants = claims("backends", name)
    if not claimants:
        raise unknown("backend", name, names("backends"))
    first = claimants[0]
    contested = len(claims("backends", first.name)) > len(claimants)
    return f"{first.name}@{first.distribution}" if contested else first.name


def register(name: str, plugin: Any, *, backend: str | None = None) -> None:
    """Make a plugin available in this process, without packaging it.

    Args:
        name: What to call it. Registering a name again replaces it, as rerunning a notebook cell
            should. An installed plugin keeps its claim: ask for `name@registered`.
        plugin: A rule, wrapper, schedule, backend, dialect, catalog, observer or builder class.
        backend: The backend of a builder class. Every other plugin says its own kind.

    Raises:
        ArgumentError: The name has other characters than letters, digits, `_` and `-`, or the
            object is no plugin.

    Example:
        >>> from optfactory.rules import Rule, learning_rate
        >>> def update(xp, grad, param, state, h):
        ...     return -h.lr * xp.sign(grad), {}
        >>> of.register("signum", Rule(update=update, options={"lr": learning_rate(0.01)}))
        >>> of.build("signum", model).step()
    """
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise ArgumentError(f"A plugin's name is letters, digits, '_' and '-', not {shown(name)}.")
    kind = getattr(plugin, "plugin_kind", "")
    if not kind and backend is not None and hasattr(plugin, "from_args"):
        kind = f"builders.{backend_name(backend)}"
    if not kind:
        raise ArgumentError(
            f"Cannot register {shown(plugin)}. Pass a Rule, Wrapper, Schedule, Backend, Dialect, "
            "Catalog or Observer class, or a builder class together with backend=."
        )
    entry = Entry(kind, _spelled(name), "registered", _spelled(name))
    _loaded.pop(entry, None)
    _registered[entry] = plugin


def list_optimizers(backend: str | None = None) -> list[str]:
    """Return the portable optimizers' names.

    Args:
        backend: A backend whose own builders are listed too.

    Raises:
        ArgumentError: The backend is unknown.

    Example:
        >>> "adamw" in of.list_optimizers()
        True
    """
    own = names(f"builders.{backend_name(backend)}") if backend else []
    return sorted({*names("optimizers"), *own})


def list_backends() -> list[str]:
    """Return the backends' names, whether or not their frameworks are installed.

    Raises:
        PluginError: optfactory's package metadata is missing.

    Example:
        >>> "pytorch" in of.list_backends()
        True
    """
    return names("backends")
