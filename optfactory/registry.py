"""Find plugins through entry points, importing only the one that is asked for."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from importlib_metadata import EntryPoint, entry_points

from optfactory.errors import ArgumentError, PluginError, shown, unknown

INTERFACE_VERSION = 1
"""The plugin contract's version. A plugin states the one that it was written for."""

BACKEND_ALIASES = {"torch": "pytorch", "optax": "jax", "jaxlib": "jax", "flax": "jax"}
_PREFIX = "optfactory."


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
    # A dict, because an editable install can list one distribution twice.
    found = {
        Entry(point.group.removeprefix(_PREFIX), point.name.lower(), _owner(point), point.value): 0
        for point in entry_points()
        if point.group.startswith(_PREFIX)
    }
    if not any(entry.distribution == "optfactory" for entry in found):
        raise PluginError(
            "optfactory's package metadata is missing, so no optimizer can be found. Install it "
            "with pip. In a frozen application, include the metadata and modules of optfactory "
            "and of each plugin (PyInstaller: --copy-metadata optfactory "
            "--collect-submodules optfactory)."
        )
    return tuple(found)


def _owner(point: EntryPoint) -> str:
    return _distribution_name(point.dist) if point.dist else "unknown"


@cache
def _distribution_name(distribution: Any) -> str:
    return _normal(distribution.name)


def _normal(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


def entries(kind: str | None = None) -> list[Entry]:
    """Return the installed and registered plugins, without importing them."""
    return [entry for entry in (*_installed(), *_registered) if kind in (None, entry.kind)]


def names(kind: str) -> list[str]:
    """Return the names of one kind of plugin."""
    return sorted({entry.name for entry in entries(kind)})


def claims(kind: str, name: str) -> list[Entry]:
    """Return the entries that answer to `name`, which may end in `@distribution`."""
    if not isinstance(name, str):
        raise ArgumentError(f"A name must be text, not {shown(name)}.")
    bare, _, owner = name.strip().lower().partition("@")
    spellings = {bare, bare.replace("-", "_")}
    return [
        entry
        for entry in entries(kind)
        if entry.name in spellings and _normal(owner) in ("", entry.distribution)
    ]


def only(claimants: Iterable[Entry]) -> Entry:
    """Return the first entry, unless several distributions claim its name."""
    first, *others = claimants
    owners = sorted({entry.distribution for entry in (first, *others)})
    if len(owners) > 1:
        choices = " or ".join(f"'{first.name}@{owner}'" for owner in owners)
        raise PluginError(f"{' and '.join(owners)} each provide {first.name!r}. Ask for {choices}.")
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
        raise PluginError(
            f"Cannot load {label}: {type(error).__name__}: {error}.{advice}"
        ) from error
    version = getattr(plugin, "interface", INTERFACE_VERSION)
    if version != INTERFACE_VERSION:
        raise PluginError(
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
    lowered = name.strip().lower() if isinstance(name, str) else name
    canonical = BACKEND_ALIASES.get(lowered, lowered) if isinstance(name, str) else name
    if not claims("backends", canonical):
        raise unknown("backend", name, names("backends"))
    return canonical


def register(name: str, plugin: Any, *, backend: str | None = None) -> None:
    """Make a plugin available in this process, without packaging it.

    A rule, schedule, backend, dialect, catalog or observer class says its own kind. A builder
    class needs `backend`. Registering a name again replaces it, as rerunning a notebook cell
    should. An installed plugin keeps its claim: ask for `name@registered`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name):
        raise ArgumentError(f"A plugin's name is letters, digits and '_', not {shown(name)}.")
    kind = getattr(plugin, "plugin_kind", "")
    if not kind and backend is not None and hasattr(plugin, "from_args"):
        kind = f"builders.{backend_name(backend)}"
    if not kind:
        raise ArgumentError(
            f"Cannot register {shown(plugin)}. Pass a Rule, Schedule, Backend, Dialect, Catalog "
            "or Observer class, or a builder class together with backend=."
        )
    entry = Entry(kind, name.lower(), "registered", name)
    for earlier in [known for known in _registered if known[:3] == entry[:3]]:
        del _registered[earlier]
        _loaded.pop(earlier, None)
    _registered[entry] = plugin


def list_optimizers(backend: str | None = None) -> list[str]:
    """Return the portable optimizers' names and, given a backend, its own builders' too."""
    own = names(f"builders.{backend_name(backend)}") if backend else []
    return sorted({*names("optimizers"), *own})


def list_backends() -> list[str]:
    """Return the backends' names, whether or not their frameworks are installed."""
    return names("backends")
