"""Say what an optimizer's name stands for: a rule, a builder, a catalog entry or an import."""

from typing import Any

from optfactory import registry
from optfactory.errors import PluginError, shown, unknown
from optfactory.rules import Rule


def imported(reference: str) -> Any:
    """The object that `module:name` stands for."""
    try:
        return registry.import_object(reference.strip())
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"Cannot import {shown(reference)}: {type(error).__name__}: {error}"
        ) from error


def catalog_prefix(name: str) -> str | None:
    """The catalog of a name such as `torch.Adam`, or None."""
    prefix, dot, _ = name.partition("@")[0].partition(".")
    owner = name.partition("@")[2]
    return f"{prefix}@{owner}".removesuffix("@") if dot else None


def find_rule(name: str) -> Rule | None:
    """Return the rule of this name, or None if the name is a native optimizer's."""
    if ":" in name:
        found = imported(name)
        return found if isinstance(found, Rule) else None
    if (prefix := catalog_prefix(name)) is not None:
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
