"""Keys that pull in other files. Only one file is read, so their settings would be missed."""

import re
from collections.abc import Mapping
from typing import Any

from optfactory.errors import shown
from optfactory.recipe.dialects import Config
from optfactory.recipe.dialects.settings import setting_of

_INCLUDES = ("_base_", "__base__", "base_config", "extends", "include", "includes", "__include__")
_MERGE = "Other files are not read. Merge that one into this one."
_FILE = re.compile(r"\.(ya?ml|json|toml|conf|py)\b|\$\{", re.IGNORECASE)
# Hydra groups that describe the data, the logs or a part of the network.
_UNRELATED_GROUP = re.compile(
    r"(\w+_)?(data(_?(set|module|loader))?|db|loader|transform|augment(ation)?|preprocess(ing)?|"
    r"tokenizer|log(ger|ging)?|wandb|mlflow|tensorboard|path|hydra|extra|metric|eval(uation)?|loss|"
    r"criterion|net(work)?|arch(itecture)?|backbone|encoder|decoder|head)s?",
    re.IGNORECASE,
)


def refuse_includes(config: Config) -> None:
    """Raise if another file may hold optimization settings."""
    config.refuse_if_on("config2", "config3", why=_MERGE)
    refuse_files(config, *_INCLUDES)
    entries = config.peek("defaults")
    # Some projects keep the optimizer in the model's group. One that has it at the top does not.
    has_optimizer = any(setting_of(str(key)) == "optimizer" for key in config.data)
    for entry in entries if isinstance(entries, list) else ():
        for group in _groups(entry):
            if not _is_unrelated(group, model_too=has_optimizer):
                raise config.refusal(
                    "defaults",
                    f"{shown(group)} may hold optimization settings, and other files are not read. "
                    "Pass the composed config, which your program prints with --cfg job --resolve.",
                )
    config.ignore("defaults", *_INCLUDES, why="brings no optimization settings")


def refuse_files(config: Config, *keys: str) -> None:
    """Raise if one of these keys names a config file."""
    for key in keys:
        value = config.peek(key)
        if not isinstance(value, Mapping) and _FILE.search(str(value)):
            raise config.refusal(key, _MERGE)


def _groups(entry: Any) -> list[str]:
    """What one entry of a `defaults` list selects. A plain path's last part is a file."""
    if isinstance(entry, Mapping):
        return [str(group) for group, option in entry.items() if option not in (None, [])]
    return [] if entry == "_self_" else [re.sub(r"(?<=\w)/[^/@]*(?=@|$)", "", str(entry))]


def _is_unrelated(group: str, model_too: bool) -> bool:
    path, _, package = re.sub(r"^((optional|override)\s+)+", "", group).partition("@")
    parts = path.strip("/").split("/")
    if package == "_global_" or any(map(setting_of, [*parts, *package.split(".")])):
        return False
    return any(map(_UNRELATED_GROUP.fullmatch, parts)) or (model_too and "model" in parts)
