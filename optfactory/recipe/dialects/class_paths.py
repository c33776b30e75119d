"""Configs that name classes: Hydra's `_target_`, LightningCLI's `class_path`, torchtune's."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from optfactory.errors import ArgumentError
from optfactory.options import Choice, Count
from optfactory.recipe.dialects.class_table import OPTIMIZERS, SCHEDULERS, look_up
from optfactory.recipe.dialects.common import (
    Section,
    clip_by_norm,
    epoch_length,
    optimizer_from,
    sequence,
)
from optfactory.recipe.dialects.config import Config, Keys, keys_of
from optfactory.recipe.dialects.declaration import Dialect
from optfactory.recipe.dialects.torch_schedulers import Reader, Schedules, read_scheduler
from optfactory.recipe.schedules.spec import RunLength

_SCHEDULER = re.compile(r"(lr_?)?schedul(er|e)s?(_conf(ig)?|_cfg|_init)?", re.IGNORECASE)
_OPTIMIZER = re.compile(r"(?<![a-z])opt(im(i[zs]er)?)?s?(_conf(ig)?|_cfg|_init)?(?![a-z])", re.I)
_RATE_SCHEDULER_PATH = re.compile(r"(?i:lr_?schedul)|schedule_with|[a-z]LR$|CosineAnnealing")
_LOOP_SECTIONS = ("train", "training", "trainer")
_LOOP_KEY = re.compile(
    r"grad\w*_(clip|accum|norm)|(clip|accum\w*)_grad|^max_norm$|^(lr_)?warmup_|^param_groups$"
)
_SCHEDULER_SETTINGS = ("extras", "lr_scheduler_config", "scheduler_config")
_PER_UPDATE_PATH = re.compile(r"OneCycleLR$|CyclicLR$|\.get_", re.IGNORECASE)


class _Node(NamedTuple):
    """A mapping that names a class: the keys that lead to it, and the path."""

    keys: Keys
    path: str

    @property
    def role(self) -> str | None:
        key = next((key for key in reversed(self.keys) if not key.isdigit()), "")
        # A diffusion model has a `scheduler` too, which is none of our business.
        if self.path.startswith("diffusers.") and "optimization" not in self.path:
            return None
        named = _SCHEDULER.fullmatch(key) or re.search("lr_?sched", key)
        if named or _RATE_SCHEDULER_PATH.search(self.path):
            return None if self.path.endswith("Monitor") else "scheduler"
        if _OPTIMIZER.search(key) or self.path in OPTIMIZERS or ".optim." in self.path:
            return "optimizer"
        return None

    @property
    def owner(self) -> tuple[str, ...]:
        """What is left of the keys without the role: `gen` for `gen_optimizer`."""
        left = (_OPTIMIZER.sub("", _SCHEDULER.sub("", key)).strip("_") for key in self.keys)
        return tuple(filter(None, left))


def _nodes(data: Any, marker: str, keys: Keys = ()) -> Iterator[_Node]:
    if isinstance(data, list):
        data = dict(enumerate(data))
    if not isinstance(data, Mapping):
        return
    if marker in data and (node := _Node(keys, str(data[marker]))).role:
        yield node
        if node.path.endswith("SequentialLR"):
            return
    for key, child in data.items():
        yield from _nodes(child, marker, (*keys, str(key)))


def _recognises(marker: str, data: Mapping[Any, Any]) -> bool:
    return any(_nodes(data, marker))


def _convert(marker: str, config: Config, run: RunLength) -> Section:
    nodes = list(_nodes(config.data, marker))
    optimizers = [node for node in nodes if node.role == "optimizer"]
    schedulers = [node for node in nodes if node.role == "scheduler"]
    if not optimizers:
        raise config.refusal(
            "optimizer", f"No optimizer here has a {marker}. If the program fixes it, add one."
        )
    shared = _torchtune_loop(config) if marker == "_component_" else _lightning_loop(config)
    recipes = {}
    for node in optimizers:
        own = [one for one in schedulers if len(optimizers) == 1 or one.owner == node.owner]
        schedulers = [one for one in schedulers if one not in own[:1]]
        section = _open(config, node.keys)
        kind = look_up(section, marker, OPTIMIZERS)
        args = _arguments(section, marker)
        _check_no_groups(args)
        recipe = {"optimizer": optimizer_from(args, **kind), **shared}
        for scheduler in own[:1]:
            recipe["schedules"] = _schedules(config, scheduler, marker, recipe["optimizer"], run)
        recipes[".".join(node.keys)] = recipe
    for node in schedulers:
        raise _open(config, node.keys).refusal(
            marker, "Cannot tell which optimizer this scheduler is for. Each can have one."
        )
    if not any("schedules" in recipe for recipe in recipes.values()):
        for section in (config, _open(config, optimizers[0].keys[:-1])):
            for key in ("scheduler", "lr_scheduler"):
                if marker not in keys_of(section.data.get(key)):
                    section.refuse_if_on(key, why=f"This scheduler has no {marker}.")
    if marker != "_component_":
        _flag_the_programs_keys(config)
    return {"optimizers": recipes} if len(recipes) > 1 else recipes.popitem()[1]


def _flag_the_programs_keys(config: Config) -> None:
    """Only the program knows what it does with keys of its own, but these sound like ours."""
    for section in (config, *_sections(config, _LOOP_SECTIONS)):
        for key in list(section.unread()):
            value = section.data.get(key)
            if (value and _LOOP_KEY.search(key)) or (key == "use_scheduler" and not value):
                section.caution(
                    key, "Only your program knows what this does, so it is not in the recipe."
                )


def _sections(config: Config, keys: Keys) -> list[Config]:
    return [config.section(key) for key in keys if isinstance(config.data.get(key), Mapping)]


def _open(config: Config, keys: Keys) -> Config:
    for key in keys:
        config = config.section(key)
    return config


def _arguments(node: Config, marker: str) -> Config:
    if marker == "class_path":
        node.refuse_if_on("dict_kwargs", why="Move these arguments to init_args.")
        return node.section("init_args")
    node.refuse_if_on("_args_", why="Give the arguments by name.")
    node.ignore("_partial_", "_recursive_", "_convert_", why="only says how to call the class")
    return node


def _check_no_groups(args: Config) -> None:
    if isinstance(args.data.get("params"), list | Mapping):
        raise args.refusal("params", "Write parameter groups as the recipe's groups.")
    args.ignore("params", why="the model is given when building")


def _schedules(
    config: Config, node: _Node, marker: str, optimizer: Section, run: RunLength
) -> Schedules:
    section = _open(config, node.keys)
    reader, args = _scheduler(section, marker)
    args.ignore("monitor", why="give that metric to report_metric")
    period = 1
    if marker != "_component_" and reader is not SCHEDULERS["reducelronplateau"]:
        period = _period(config, node, marker, run)
    args.ignore("interval", "frequency", why="it steps when a metric is reported")
    return read_scheduler(reader, args, optimizer, run, period)


def _scheduler(section: Config, marker: str) -> tuple[Reader, Config]:
    chain = partial(_sequential, marker)
    table = SCHEDULERS | {"sequentiallr": chain, "torch.optim.lr_scheduler.sequentiallr": chain}
    reader, args = look_up(section, marker, table), _arguments(section, marker)
    args.ignore("optimizer", why="the scheduler gets the recipe's optimizer")
    return reader, args


def _sequential(marker: str, args: Config, optimizer: Section, run: RunLength) -> Schedules:
    listed, starts = args.section("schedulers"), [0, *args.values("milestones", Count(0, low=1))]
    if len(starts) != len(listed.data) or starts != sorted(set(starts)):
        raise args.refusal("milestones", "Expected rising steps, one fewer than the schedulers.")
    phases = []
    for key, start, end in zip(listed.data, starts, [*starts[1:], None], strict=True):
        own = dict(optimizer)
        schedules = read_scheduler(*_scheduler(listed.section(str(key)), marker), own, run)
        if own != optimizer or list(schedules) != ["lr"]:
            raise listed.refusal(str(key), "A scheduler that sets its own rates cannot be a phase.")
        phases.append(schedules["lr"] | {"steps": end and end - start})
    return {"lr": sequence(*phases)}


def _period(config: Config, node: _Node, marker: str, run: RunLength) -> int:
    """Updates per step. Lightning's `interval` may be in the scheduler's mapping, or beside it."""
    section, parent = _open(config, node.keys), _open(config, node.keys[:-1])
    places = [(section, "interval"), (parent, "interval")]
    places += [(parent, f"{prefix}scheduler_interval") for prefix in ("", "lr_")]
    places += [(beside, "interval") for beside in _sections(parent, _SCHEDULER_SETTINGS)]
    holder, key = next(((at, key) for at, key in places if key in at), places[0])
    # LightningCLI sets up its own top-level scheduler, and steps it after each epoch.
    automatic = marker == "class_path" and node.keys in (("lr_scheduler",), ("fit", "lr_scheduler"))
    usual = "step" if _PER_UPDATE_PATH.search(node.path) and not automatic else "epoch"
    if key not in holder and not automatic:
        holder.caution(
            key,
            f"The file does not say when the scheduler steps, so once per {usual} is assumed."
            f" To say which, set {holder.name(key)} to step or epoch.",
        )
    per_epoch = holder.get(key, Choice(usual, choices=("step", "epoch"))) == "epoch"
    frequency = holder.count("frequency", low=1) if "frequency" in holder else 1
    return int(frequency * (epoch_length(holder, key, run) if per_epoch else 1))


def _lightning_loop(config: Config) -> Section:
    """What Lightning's `Trainer` does around the optimizer, if the file has one."""
    if isinstance(config.data.get("fit"), Mapping):
        config = config.section("fit")
    if not isinstance(config.data.get("trainer"), Mapping):
        return {"nonfinite": "allow"}
    trainer = config.section("trainer")
    for word in ("GradientAccumulationScheduler", "StochasticWeightAveraging", "Finetuning"):
        if word in str([trainer.data.get("callbacks"), config.data.get("callbacks")]):
            raise ArgumentError(f"callbacks: {word} changes the updates, and cannot be honoured.")
    limit = trainer.number("gradient_clip_val", None)
    kind = trainer.get("gradient_clip_algorithm", Choice("norm", choices=("norm", "value")))
    scaled = str(trainer.data.get("precision")) in ("16", "16-mixed")
    return {
        "clip": {kind: limit} if limit else None,
        "accumulate": trainer.count("accumulate_grad_batches", 1, low=1),
        "nonfinite": "skip" if scaled else "allow",
    }


def _torchtune_loop(config: Config) -> Section:
    config.ignore("optimizer_in_bwd", why="only saves memory")
    limit = config.number("clip_grad_norm", None, infinite=True)
    return {
        "clip": clip_by_norm(limit),
        "accumulate": config.count("gradient_accumulation_steps", 1, low=1),
        "nonfinite": "allow",
    }


def _convert_torchtune(config: Config, run: RunLength) -> Section:
    if "lr_scheduler" in config and run.total_steps is None:
        most = config.count("max_steps_per_epoch", None, low=1)
        if run.steps_per_epoch:
            epoch = min(run.steps_per_epoch, most or run.steps_per_epoch)
            run = RunLength(config.count("epochs", low=1) * epoch, epoch)
    return _convert("_component_", config, run)


def _declare(summary: str, marker: str, convert: Any = None) -> Dialect:
    return Dialect(
        summary=summary,
        recognises=partial(_recognises, marker),
        convert=convert or partial(_convert, marker),
    )


hydra = _declare("Hydra configs, which name a class in _target_.", "_target_")
lightning = _declare("LightningCLI configs, which name a class in class_path.", "class_path")
torchtune = _declare("torchtune's configs.", "_component_", _convert_torchtune)
