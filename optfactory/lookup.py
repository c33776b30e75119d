"""Say what an optimizer's name stands for: a rule, a builder, a catalog entry or an import."""

from typing import Any

from optfactory import registry
from optfactory.errors import ArgumentError, PluginError, shown, unknown
from optfactory.rules import Rule


def _imported(reference: str) -> Any:
    try:
        return registry.import_object(reference.strip())
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"Cannot import {shown(reference)}: {type(error).__name__}: {error}"
        ) from error


def _catalog_prefix(name: str) -> str | None:
    prefix, dot, _ = name.partition("@")[0].partition(".")
    owner = name.partition("@")[2]
    return f"{prefix}@{owner}".removesuffix("@") if dot else None


def find_rule(name: str) -> Rule | None:
    """Return the rule of this name, or None if the name is a native optimizer's."""
    if ":" in name:
        found = _imported(name)
        return found if isinstance(found, Rule) else None
    if (prefix := _catalog_prefix(name)) is not None:
        if not registry.claims("catalogs", prefix):
            raise unknown("catalog", prefix, registry.names("catalogs"))
        return None
    rules, builders = registry.claims("optimizers", name), registry.claims("builders", name)
    if rules:
        if registry.only(rules + builders).kind != "optimizers":
            return None
        rule: Rule = registry.find("optimizers", name, Rule)
        return rule
    if not builders:
        raise unknown("optimizer", name, registry.names(("optimizers", "builders")))
    return None


def find_native_builder(name: str, backend: str) -> Any:
    """Return the builder class of an optimizer that has no rule."""
    if ":" in name:
        builder = _imported(name)
    elif (prefix := _catalog_prefix(name)) is not None:
        from optfactory.catalogs import Catalog

        entry = name.partition("@")[0].partition(".")[2].strip()
        builder = registry.find("catalogs", prefix, Catalog).builder(entry, backend)
    elif registry.claims(f"builders.{backend}", name):
        builder = registry.find(f"builders.{backend}", name)
    else:
        homes = sorted({e.kind.partition(".")[2] for e in registry.claims("builders", name)})
        raise ArgumentError(f"{name!r} exists only for {' and '.join(homes)}, not for {backend}.")
    if not (isinstance(builder, type) and hasattr(builder, "from_args")):
        raise PluginError(
            f"{name!r} is {shown(builder)}, which is neither a Rule nor a subclass of "
            "OptimizerFactoryInterface."
        )
    return builder
