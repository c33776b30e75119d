"""Configs that name classes: Hydra's `_target_`, LightningCLI's `class_path`, torchtune's."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from optfactory.options import Choice, Count
from optfactory.recipe.dialects import Dialect, RunLength
from optfactory.recipe.dialects.class_nodes import Node, nodes, undotted
from optfactory.recipe.dialects.class_table import OPTIMIZERS, SCHEDULERS, known_path
from optfactory.recipe.dialects.common import (
    Section,
    clip_by_norm,
    epoch_length,
    recipe_of,
    sequence,
)
from optfactory.recipe.dialects.config import Config, keys_of, mappings, open_at
from optfactory.recipe.dialects.includes import refuse_files
from optfactory.recipe.dialects.lightning_trainer import read_trainer
from optfactory.recipe.dialects.optimizers import optimizer_from, pick_kind
from optfactory.recipe.dialects.settings import OTHER_QUANTITY, setting_of
from optfactory.recipe.dialects.strays import account_for_strays, loop_sections
from optfactory.recipe.dialects.torch_schedulers import Reader, Schedules, plateau, read_scheduler

_SCHEDULER_SETTINGS = ("extras", "lr_scheduler_config", "scheduler_config")
_MOST_EPOCHS = 1000
_PER_UPDATE_PATH = re.compile(r"OneCycleLR$|CyclicLR$|\.get_", re.IGNORECASE)


def _recognises(marker: str, data: Mapping[Any, Any]) -> bool:
    if any(node.role != "unclear" for node in nodes(data, marker)):
        return True
    # A LightningCLI program may fix the optimizer's class, and the file then names none.
    fixed = marker == "class_path" and "seed_everything" in data and "optimizer" in data
    dotted = any(key.endswith(f"optimizer.{marker}") for key in map(str, data))
    return dotted or (fixed and not nodes(data, "_target_"))


def _convert(marker: str, config: Config, run: RunLength) -> Section:
    config.data = undotted(config.data)
    if marker == "class_path":
        refuse_files(config, "config")
    found = nodes(config.data, marker)
    optimizers = [node for node in found if node.role == "optimizer"]
    if not optimizers:
        raise config.refusal(
            "optimizer",
            f"No optimizer here has a {marker}. If the program fixes the class, name it with an "
            f"override such as optimizer.{marker}=torch.optim.SGD.",
        )
    schedulers = _schedulers(config, found, optimizers, marker)
    shared = _torchtune_loop(config) if marker == "_component_" else read_trainer(config, marker)
    recipes = {}
    for node in optimizers:
        own = [one for one in schedulers if len(optimizers) == 1 or one.owner == node.owner]
        schedulers = [one for one in schedulers if one not in own[:1]]
        optimizer = _optimizer(open_at(config, node.keys), marker)
        recipe = recipes[".".join(node.keys)] = recipe_of(optimizer, **shared)
        if own:
            recipe["schedules"] = _schedules(config, own[0], marker, optimizer, run)
        else:
            _refuse_unmarked_scheduler(config, node, marker)
    if schedulers:
        raise open_at(config, schedulers[0].keys).refusal(
            marker, "Cannot tell which optimizer this scheduler is for. Each can have one."
        )
    _flag_the_programs_keys(config, optimizers, marker)
    return {"optimizers": recipes} if len(recipes) > 1 else recipes.popitem()[1]


def _schedulers(
    config: Config, found: list[Node], optimizers: list[Node], marker: str
) -> list[Node]:
    """`gen_scheduler` sets a rate if there is a `gen_optimizer`. `kl_scheduler` may not."""
    owners, schedulers = [node.owner for node in optimizers], []
    for node in found:
        if node.role == "scheduler" or (node.role == "unclear" and node.owner in owners):
            schedulers.append(node)
        elif node.role == "unclear":
            section, name = open_at(config, node.keys[:-1]), node.keys[-1] if node.keys else marker
            words = re.sub("(?<=[a-z])(?=[A-Z])", "_", f"{name} {node.path.split('.')[-1]}")
            if OTHER_QUANTITY.search(words.lower()):
                open_at(config, node.keys).caution(
                    marker, "This is taken to schedule something other than the learning rate."
                )
            else:
                section.leave_out(name, f"{node.path} may schedule the learning rate.")
    return schedulers


def _around(config: Config, node: Node) -> list[Config]:
    """The sections that enclose a class."""
    return [open_at(config, node.keys[:depth]) for depth in range(len(node.keys))]


def _refuse_unmarked_scheduler(config: Config, optimizer: Node, marker: str) -> None:
    for section in _around(config, optimizer):
        for key in map(str, section.data):
            marked = any(marker in keys_of(data) for _, data in mappings(section.data.get(key)))
            if setting_of(key) == "scheduler" and not marked:
                section.refuse_if_on(key, why=f"This scheduler has no {marker} of its own.")


def _flag_the_programs_keys(config: Config, optimizers: list[Node], marker: str) -> None:
    """Only the program knows what it does with keys of its own, but some sound like settings."""
    around = [section for node in optimizers for section in _around(config, node)]
    sections = list(dict.fromkeys([*loop_sections(config), *around]))
    for section in sections:
        classes = [key for key in section.unread() if marker in keys_of(section.peek(key))]
        section.ignore(*filter(setting_of, classes), why="not a class that sets the rate")
    account_for_strays(config, sections)


def _optimizer(section: Config, marker: str) -> Section:
    chosen = pick_kind(section, marker, OPTIMIZERS, None, known_path(section, marker, OPTIMIZERS))
    args = _arguments(section, marker)
    if isinstance(args.peek("params"), list | Mapping):
        raise args.refusal("params", "Write parameter groups as the recipe's groups.")
    args.ignore("params", why="the model is given when building")
    return optimizer_from(args, chosen)


def _arguments(node: Config, marker: str) -> Config:
    if marker == "class_path" and (node.states("init_args") or node.states("dict_kwargs")):
        args = node.section("init_args")
        for key in node.unread():
            if node.peek(key) not in (None, {}) and key not in ("interval", "frequency", "monitor"):
                raise node.refusal(key, "The class's arguments belong in init_args.")
        return args
    node.refuse_if_on("_args_", why="Give the arguments by name.")
    node.ignore("_partial_", "_recursive_", "_convert_", why="only says how to call the class")
    return node


def _schedules(
    config: Config, node: Node, marker: str, optimizer: Section, run: RunLength
) -> Schedules:
    section = open_at(config, node.keys)
    reader, args = _scheduler(section, marker)
    args.ignore("monitor", why="give that metric to report_metric")
    for holder in dict.fromkeys([*_around(config, node), *loop_sections(config)]):
        if holder.peek("use_scheduler") is False:
            holder.leave_out("use_scheduler", f"For none, set {'.'.join(node.keys)} to null.")
    period, why = 1, "it steps when a metric is reported"
    if reader is plateau:
        open_at(config, node.keys[:-1]).ignore(*_SCHEDULER_SETTINGS, why=why)
    elif marker != "_component_":
        period = _period(config, node, args, marker, run)
    args.ignore("interval", "frequency", why=why)
    return read_scheduler(reader, args, optimizer, run, period)


def _scheduler(section: Config, marker: str) -> tuple[Reader, Config]:
    chain = partial(_sequential, marker)
    table = SCHEDULERS | {"sequentiallr": chain, "torch.optim.lr_scheduler.sequentiallr": chain}
    reader, args = table[known_path(section, marker, table)], _arguments(section, marker)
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


def _period(config: Config, node: Node, args: Config, marker: str, run: RunLength) -> int:
    """Updates per step. Lightning's `interval` may be in the scheduler's mapping, or beside it."""
    section, parent = open_at(config, node.keys), open_at(config, node.keys[:-1])
    places = [(section, "interval"), (parent, "interval")]
    places += [(parent, f"{prefix}scheduler_interval") for prefix in ("", "lr_")]
    beside = [key for key in _SCHEDULER_SETTINGS if isinstance(parent.peek(key), Mapping)]
    places += [(parent.section(key), "interval") for key in beside]
    holder, key = next(((at, key) for at, key in places if key in at), places[0])
    # LightningCLI sets up its own top-level scheduler, and steps it after each epoch.
    automatic = marker == "class_path" and node.keys in (("lr_scheduler",), ("fit", "lr_scheduler"))
    usual = "step" if _PER_UPDATE_PATH.search(node.path) and not automatic else "epoch"
    if key not in holder and not automatic:
        unsaid = "The file does not say when the scheduler steps"
        advice = f"To say which, set {holder.name(key)} to step or epoch."
        if usual == "epoch" and _may_count_updates(config, args, run):
            raise holder.refusal(key, f"{unsaid}, and its lengths may count updates. {advice}")
        holder.caution(key, f"{unsaid}, so once per {usual} is assumed. {advice}")
    per_epoch = holder.get(key, Choice(usual, choices=("step", "epoch"))) == "epoch"
    frequency = holder.count("frequency", low=1) if "frequency" in holder else 1
    return int(frequency * (epoch_length(holder, key, run) if per_epoch else 1))


def _may_count_updates(config: Config, args: Config, run: RunLength) -> bool:
    """Whether anything speaks against one step per epoch, the default of PyTorch and Lightning."""

    def most(sections: list[Config], *keys: str) -> float:
        values = [section.peek(key) for section in sections for key in keys]
        flat = [one for value in values for one in (value if isinstance(value, list) else [value])]
        return max([0, *(one for one in flat if isinstance(one, int | float))])

    loop = loop_sections(config)
    epochs = most(loop, "max_epochs", "max_epoch", "num_epochs", "n_epochs", "epochs")
    if not epochs and most(loop, "max_steps", "max_iters", "num_steps", "total_steps"):
        return True
    if not epochs and run.total_steps and run.steps_per_epoch:
        epochs = math.ceil(run.total_steps / run.steps_per_epoch)
    span = most([args], "T_max", "T_0", "step_size", "total_iters", "milestones")
    return span > (epochs or _MOST_EPOCHS)


def _torchtune_loop(config: Config) -> Section:
    config.ignore("optimizer_in_bwd", why="only saves memory")
    limit = config.number("clip_grad_norm", None, infinite=True)
    accumulate = config.count("gradient_accumulation_steps", 1, low=1)
    return {"clip": clip_by_norm(limit), "accumulate": accumulate, "skips": False}


def _convert_torchtune(config: Config, run: RunLength) -> Section:
    if "lr_scheduler" in config and run.total_steps is None:
        most = config.count("max_steps_per_epoch", None, low=1)
        if run.steps_per_epoch:
            epoch = min(run.steps_per_epoch, most or run.steps_per_epoch)
            run = RunLength(config.count("epochs", low=1) * epoch, epoch)
    return _convert("_component_", config, run)


def _declare(summary: str, marker: str, convert: Any = None) -> Dialect:
    convert = convert or partial(_convert, marker)
    return Dialect(summary=summary, recognises=partial(_recognises, marker), convert=convert)


hydra = _declare("Hydra configs, which name a class in _target_.", "_target_")
lightning = _declare("LightningCLI configs, which name a class in class_path.", "class_path")
torchtune = _declare("torchtune's configs.", "_component_", _convert_torchtune)
