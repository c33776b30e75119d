"""What Lightning's `Trainer` does around the optimizer, wherever a config keeps its arguments."""

import re
from collections.abc import Mapping
from typing import Any

from optfactory.options import Choice, Count, Number, Option
from optfactory.recipe.dialects.common import Section
from optfactory.recipe.dialects.config import Config, mappings, open_at
from optfactory.recipe.dialects.includes import refuse_files
from optfactory.recipe.dialects.settings import LOOP_SECTION

_TRAINER = re.compile(r"(pl_|lightning_)?trainer(_(args|kwargs|cfg|conf(ig)?|params))?", re.I)
_OWN_KEYS = {"gradient_clip_val", "accumulate_grad_batches"}
_CALLBACKS = re.compile(
    "GradientAccumulationScheduler|StochasticWeightAveraging|Finetuning|LearningRateFinder"
)


def read_trainer(config: Config, marker: str) -> Section:
    """Return the recipe's clipping, accumulation, handling of overflow and average."""
    trainers = _trainers(config, marker)
    _refuse_callbacks(config, trainers, marker)

    def agreed(key: str, option: Option) -> Any:
        stating = [trainer for trainer in trainers if key in trainer] or trainers[:1]
        values = [trainer.get(key, option) for trainer in stating] or [option.default]
        for trainer, value in zip(stating, values, strict=False):
            if value != values[0]:
                raise trainer.refusal(key, f"This differs from {stating[0].name(key)}. Keep one.")
        return values[0]

    limit = agreed("gradient_clip_val", Number(None))
    kind = agreed("gradient_clip_algorithm", Choice("norm", choices=("norm", "value")))
    scaled = str(agreed("precision", Option("32-true"))) in ("16", "16-mixed")
    return {
        "clip": {kind: limit} if limit else None,
        "accumulate": agreed("accumulate_grad_batches", Count(1, low=1)),
        "skips": scaled,
        "wrap": _average(config, marker),
    }


def _average(config: Config, marker: str) -> Section | None:
    for keys, data in mappings(config.data):
        if str(data.get(marker)).endswith("EMAWeightAveraging"):
            node = open_at(config, keys)
            args = node.section("init_args") if marker == "class_path" else node
            args.require("update_every_n_steps", 1)
            late = "update_starting_at_step", "update_starting_at_epoch"
            args.refuse_if_on(*late, why="An average that starts late cannot be honoured.")
            node.caution(marker, "The recipe keeps this average. Evaluate in of.eval_weights.")
            return {"name": "ema", "decay": args.number("decay", 0.999), "copy_first": True}
    return None


def _trainers(config: Config, marker: str) -> list[Config]:
    found = []
    for keys, data in mappings(config.data):
        in_loop = not keys or LOOP_SECTION.fullmatch(keys[-1]) or keys[-1] == "lightning"
        if str(data.get(marker)).endswith(".Trainer") or (in_loop and _OWN_KEYS & data.keys()):
            found.append(open_at(config, keys))
        for key in filter(_TRAINER.fullmatch, map(str, data)):
            parent = open_at(config, keys)
            if parent.is_on(key) and isinstance(parent.peek(key), Mapping):
                found.append(parent.section(key))
            refuse_files(parent, key)
    return [one.section("init_args") if "init_args" in one else one for one in found]


def _refuse_callbacks(config: Config, trainers: list[Config], marker: str) -> None:
    places = [(one, key) for one in (config, *trainers) for key in ("callbacks", "callbacks+")]
    for keys, data in mappings(config.data):
        path = str(data.get(marker))
        if _CALLBACKS.search(path) and "callback" in f"{keys} {path}":
            places.append((open_at(config, keys), marker))
    for section, key in places:
        if found := _CALLBACKS.search(str(section.peek(key))):
            raise section.refusal(key, f"{found[0]} changes the updates, and cannot be honoured.")
