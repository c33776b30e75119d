"""The `deepspeed` section of `TrainingArguments`, completed as the Trainer completes it."""

from collections.abc import Callable, Mapping
from typing import Any

from optfactory.errors import shown
from optfactory.options import Number, Numbers, Option, Switch
from optfactory.recipe.dialects.config import Config, open_at
from optfactory.recipe.overrides import apply_overrides


def completed(section: Config, trainers: Mapping[str, Callable[[], Any]]) -> Config:
    """Replace each "auto" by the Trainer's value for that path. Any other value must equal it."""
    filled = {}
    for path, read in trainers.items():
        *outer, key = path.split(".")
        holder = open_at(section, tuple(outer))
        if holder.peek(key) == "auto":
            filled[path] = read()
        elif key in holder and (stated := holder.get(key, _like(value := read()))) != value:
            raise holder.refusal(
                key,
                f"The Trainer's arguments make this {shown(value)}, not {shown(stated)}, and it "
                "refuses to start. Write 'auto'.",
            )
    if section.section("scheduler").section("params").peek("warmup_min_lr") == "auto":
        filled["scheduler.params.warmup_min_lr"] = 0.0
    return Config(apply_overrides(section.data, filled), section.path, section.root)


def _like(value: Any) -> Option:
    if isinstance(value, tuple):
        return Numbers(value, items=tuple(map(Number, value)))
    return Switch(value) if isinstance(value, bool) else Number(value, low=-float("inf"))
