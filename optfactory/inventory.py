"""Examine every installed plugin."""

import os
import re
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any, NamedTuple

from importlib_metadata import PackageNotFoundError, version

from optfactory import registry
from optfactory.catalogs import Catalog
from optfactory.errors import OptFactoryError, PluginError

_KINDS = (
    "optimizers",
    "wrappers",
    "backends",
    "schedules",
    "dialects",
    "observers",
    "catalogs",
    "twins",
)


class Finding(NamedTuple):
    """One plugin and its `status`, which `problem` explains unless it is `ok` or `not loaded`.

    The faults are `broken`, `conflict` and `other interface`. A built-in whose framework is not
    installed is `unavailable`, as is a builder without its backend. That is no fault.
    """

    distribution: str
    version: str
    kind: str
    name: str
    status: str
    problem: str | None

    @property
    def is_fault(self) -> bool:
        return self.problem is not None and self.status != "unavailable"


def inventory(
    load: bool | None = True, track: Callable[[Any], Iterable[Any]] = iter
) -> list[Finding]:
    """Return a finding for each plugin.

    If `load` is false, nothing is imported. If it is None, every plugin of another distribution
    is, but a built-in's framework and a catalog's library are only looked for.
    """
    entries = sorted(registry.entries(), key=lambda entry: (entry.distribution, entry))
    versions = {name: _version(name) for name in {entry.distribution for entry in entries}}
    return [
        Finding(e.distribution, versions[e.distribution], e.kind, e.name, *_examine(e, load))
        for e in track(entries)
    ]


def _version(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return ""


def _examine(entry: registry.Entry, load: bool | None) -> tuple[str, str | None]:
    if entry.kind == registry.UNREADABLE:
        return "broken", f"The metadata of {entry.distribution} is damaged: {entry.reference}"
    if entry.kind not in _KINDS and not entry.kind.startswith("builders."):
        return "broken", (
            f"{entry.distribution} lists {entry.name!r} under optfactory.{entry.kind}, which "
            f"nothing reads. The groups are {', '.join(_KINDS)} and builders.<backend>."
        )
    if not re.fullmatch(registry.NAME, entry.name):
        return "broken", (
            f"{entry.distribution} lists {entry.name!r}, which cannot be asked for. A plugin's "
            "name is letters, digits, '_' and '-'."
        )
    backend = entry.kind.partition(".")[2]
    if backend and not registry.claims("backends", backend):
        return "unavailable", (
            f"{entry.distribution} lists {entry.name!r} under optfactory.{entry.kind}, and no "
            f"backend {backend!r} is installed."
        )
    imports = not _has_framework(entry) if load is None else load
    if imports and (fault := _load_fault(entry, bool(load))):
        return fault
    try:
        registry.only(registry.rivals(entry))
    except PluginError as error:
        return "conflict", str(error)
    return "not loaded" if load is False else "ok", None


def _has_framework(entry: registry.Entry) -> bool:
    """Whether this is a built-in for a framework, and all the packages that it needs are there."""
    if entry.distribution != "optfactory" or entry.kind not in ("backends", "catalogs", "twins"):
        return False
    packages = {
        "pytorch": ["torch"],
        "jax": ["jax", "optax", "flax"] if entry.kind == "twins" else ["jax", "optax"],
        "keras": ["keras", os.environ.get("KERAS_BACKEND") or "tensorflow"],
    }
    name = registry.BACKEND_ALIASES.get(entry.name, entry.name)
    return all(map(find_spec, packages.get(name, [name])))


def _has_library(catalog: registry.Entry) -> bool:
    """Whether a package is installed that the catalog is named after, other than its own."""
    return not catalog.reference.startswith(catalog.name) and bool(find_spec(catalog.name))


def _load_fault(entry: registry.Entry, in_full: bool) -> tuple[str, str] | None:
    try:
        plugin = registry.load(entry)
        if isinstance(plugin, Catalog) and (in_full or not _has_library(entry)):
            plugin.names()
    except registry.InterfaceError as error:
        return "other interface", str(error)
    except OptFactoryError as error:
        missing = isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name
        absent = missing and find_spec(missing.partition(".")[0]) is None
        optional = absent and entry.distribution == "optfactory"
        return "unavailable" if optional else "broken", str(error)
    is_builder = isinstance(plugin, type) and hasattr(plugin, "from_args")
    kind = "builders" if is_builder else getattr(plugin, "plugin_kind", None)
    if kind == entry.kind.partition(".")[0]:
        return None
    return "broken", (
        f"{entry.distribution} lists {entry.reference} under optfactory.{entry.kind}, but it is "
        "no plugin of that kind."
    )
