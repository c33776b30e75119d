"""Examine every installed plugin."""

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


def inventory(load: bool = True, track: Callable[[Any], Iterable[Any]] = iter) -> list[Finding]:
    """Return a finding for each plugin. Without `load`, nothing is imported."""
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


def _examine(entry: registry.Entry, load: bool) -> tuple[str, str | None]:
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
    if load and (fault := _load_fault(entry)):
        return fault
    try:
        registry.only(registry.rivals(entry))
    except PluginError as error:
        return "conflict", str(error)
    return "ok" if load else "not loaded", None


def _load_fault(entry: registry.Entry) -> tuple[str, str] | None:
    try:
        plugin = registry.load(entry)
        if isinstance(plugin, Catalog):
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
