"""Write a new plugin package from the templates beside this file."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template

from optfactory import registry
from optfactory.errors import ArgumentError, shown


def write_plugin(name: str, kind: str, parent: Path) -> Path:
    """Write the package of a "rule" or "backend" into a new folder in `parent`, and return that."""
    plugin = re.sub(r"^optfactory[-_]", "", name.lower()).replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", plugin) or len(plugin) > 32:
        raise ArgumentError(
            "A plugin's name is a letter, then up to 31 letters, digits and single '_' or '-', "
            f"not {shown(name)}."
        )
    distribution = f"optfactory-{plugin.replace('_', '-')}"
    # `optfactory check NAME` takes optimizers and backends alike, so they cannot share a name.
    taken = registry.claims(("optimizers", "builders"), plugin)
    taken += registry.claims("backends", plugin)
    taken += [entry for entry in registry.entries() if entry.distribution == distribution]
    if taken:
        raise ArgumentError(f"{taken[0].distribution} already has {plugin!r}. Choose another name.")
    fields = {"name": plugin, "distribution": distribution, "package": f"optfactory_{plugin}"}
    folder = parent / distribution
    try:
        folder.mkdir(parents=True)
        for template in files(__name__).joinpath(kind).iterdir():
            path = folder / _destination(template.name.removesuffix(".in"), fields)
            path.parent.mkdir(exist_ok=True)
            path.write_text(Template(template.read_text("utf-8")).substitute(fields), "utf-8")
    except OSError as error:
        raise ArgumentError(f"Cannot write {folder}: {error.strerror}.") from None
    return folder


def _destination(file: str, fields: dict[str, str]) -> Path:
    if file == "test.py":
        return Path("tests", f"test_{fields['name']}.py")
    return Path(fields["package"], file) if file.endswith(".py") else Path(file)
