"""ESPnet 2: `optim`, `scheduler`, their `_conf` mappings, and the trainer's keys."""

import glob
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from optfactory.options import Count, Number, Option, spelled
from optfactory.recipe.dialects import torch_schedulers
from optfactory.recipe.dialects.common import (
    Section,
    clip_by_norm,
    epoch_length,
    factor,
    held,
    optimizer_from,
    sequence,
    without_decay,
    words,
)
from optfactory.recipe.dialects.config import Config, keys_of
from optfactory.recipe.dialects.declaration import Dialect
from optfactory.recipe.dialects.signatures import ESPNET2, HUGGINGFACE, marks_espnet1, names_classes
from optfactory.recipe.dialects.torch_schedulers import TORCH_SCHEDULERS, Schedules, read_scheduler
from optfactory.recipe.schedules.spec import RunLength

_OPTIMIZERS: dict[str, Section] = {
    **{name: {"name": name} for name in "adadelta adagrad adam adamax adamw radam rmsprop".split()},
    "sgd": {"name": "sgd", "lr": 0.1},
    "fusedadam": {"name": "adamw", "weight_decay": 0.0},
}
_PER_EPOCH = ("steplr", "multisteplr", "exponentiallr", "cosineannealinglr")
_NORMS = ["batch_norm", "group_norm", "instance_norm", "layer_norm"]


def _recognises(data: Mapping[Any, Any]) -> bool:
    keys = keys_of(data)
    if keys & ESPNET2:
        return True
    if (
        keys & {"opt", "optimizer", "learning_rate", *HUGGINGFACE}
        or marks_espnet1(data)
        or names_classes(data)
    ):
        return False
    named = words(data, "optim") in _OPTIMIZERS or words(data, "scheduler") in _SCHEDULERS
    return named or not {"max_epoch", "accum_grad", "grad_clip"}.isdisjoint(data)


def _convert(config: Config, run: RunLength) -> Section:
    config.refuse_if_on("grad_noise", why="Gradient noise cannot be honoured.")
    config.refuse_if_on(
        "use_deepspeed", why="DeepSpeed builds the optimizer: load the file in deepspeed_config."
    )
    config.ignore("patience", why="early stopping is the training loop's")
    config.ignore("val_scheduler_criterion", why="give that metric to report_metric")
    suffixes = ["", *(n for n in "23456789" if f"optim{n}" in config or f"optim{n}_conf" in config)]
    adversarial = len(suffixes) > 1
    # Only the trainer of several optimizers takes a limit of 0 or less to mean no clipping.
    limit = config.number("grad_clip", 5.0, low=-float("inf") if adversarial else 0, above=True)
    order = config.number("grad_clip_type", 2.0, above=True, infinite=True)
    shared: Section = {
        "clip": clip_by_norm(limit, p=order),
        "accumulate": config.count("accum_grad", 1, low=1),
        "nonfinite": "skip",
    }
    if run.steps_per_epoch is None and config.is_on("num_iters_per_epoch"):
        updates, spare = divmod(config.count("num_iters_per_epoch"), shared["accumulate"])
        run = RunLength(run.total_steps, None if spare else updates)
    recipes = {f"optim{n}": _optimizer_and_schedules(config, n, run) | shared for n in suffixes}
    frozen = _frozen(config)
    if adversarial:
        config.ignore("exclude_weight_decay", why="tasks with several optimizers do not read it")
        if frozen:
            config.caution(
                "freeze_param",
                "These names start at the whole model. Where an optimizer gets only a part of "
                "it, freeze them with requires_grad.",
            )
        return {"optimizers": {key: one | {"groups": frozen} for key, one in recipes.items()}}
    recipe = recipes["optim"]
    return recipe | {"groups": [*without_decay(recipe["optimizer"], _spared(config)), *frozen]}


def _optimizer_and_schedules(config: Config, suffix: str, run: RunLength) -> Section:
    kind = config.pick(f"optim{suffix}", _OPTIMIZERS, "adadelta")
    optimizer = optimizer_from(config.section(f"optim{suffix}_conf"), **kind)
    key = f"scheduler{suffix}"
    if not config.is_on(key):
        config.value(key, None)
        config.ignore(f"{key}_conf", why="there is no scheduler")
        return {"optimizer": optimizer}
    reader = config.pick(key, _SCHEDULERS)
    period = epoch_length(config, key, run) if spelled(config.value(key)) in _PER_EPOCH else 1
    schedules = read_scheduler(reader, config.section(f"{key}_conf"), optimizer, run, period)
    return {"optimizer": optimizer, "schedules": schedules}


def _spared(config: Config) -> list[Section]:
    if not config.flag("exclude_weight_decay"):
        config.ignore("exclude_weight_decay_conf", why="exclude_weight_decay is off")
        return []
    options = config.section("exclude_weight_decay_conf")
    biases = [] if options.flag("bias_weight_decay") else [{"match": "*bias"}]
    norms = [] if options.flag("normalization_weight_decay") else _NORMS
    options.refuse_unread()
    return [*biases, {"kind": ["embedding", *norms, "no_decay_attribute"]}]


def _frozen(config: Config) -> list[Section]:
    if isinstance(config.peek("freeze_param"), str) and config.is_on("freeze_param"):
        config.caution(
            "freeze_param",
            "ESPnet reads text here letter by letter, so it freezes nothing, here as there. To "
            "freeze this, write it as a list.",
        )
        return []
    names = [glob.escape(str(name)) for name in config.values("freeze_param", Option(""), [])]
    return [{"match": [name, f"{name}.*"], "frozen": True, "optional": True} for name in names]


def _warmup(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    return {"lr": {"name": "inverse_sqrt", "warmup_steps": _warmup_steps(args)}}


def _warmup_steps(args: Config) -> int:
    return int(args.count("warmup_steps", 25000, low=1))


def _noam(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    size = args.count("model_size", 320, low=1)
    return {"lr": {"name": "noam", "model_size": size, "warmup_steps": _warmup_steps(args)}}


def _piecewise(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    steps = args.values("warmup_steps_list", Count(0), [0, 25000])
    rates = args.values("warmup_lr_list", Number(0.0), [0.0, 0.001])
    if len(steps) != len(rates) or steps != sorted(set(steps)) or not any(steps):
        raise args.refusal("warmup_steps_list", "Expected rising steps, one for each rate.")
    lines = [
        {"name": "linear", "steps": end - start, "start_value": first, "min_lr": last}
        for (start, first), (end, last) in pairwise(zip(steps, rates, strict=True))
    ]
    tail = {"name": "inverse_sqrt", "warmup_steps": steps[-1], "offset": steps[-1]}
    # ESPnet numbers the first update 1.
    return {
        "lr": sequence(held(rates[0], steps[0]), *lines, held(rates[-1], 1), tail) | {"offset": 1}
    }


def _warmup_step(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    warmup, epoch = _warmup_steps(args), args.count("steps_per_epoch", 10000, low=1)
    drops = {
        "name": "step",
        "step_size": args.count("step_size", 1, low=1) * epoch,
        "gamma": factor(args, "gamma", 0.1),
        # Drops count from the start of the epoch in which the warm-up ends.
        "offset": warmup % epoch + 1,
    }
    return {"lr": sequence({"name": "constant", "warmup_steps": warmup, "steps": warmup}, drops)}


def _warmup_plateau(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    # The constructor sets no rate, so the first update has the full one.
    ramp = {"warmup_steps": _warmup_steps(args), "offset": -1}
    args.caution(
        "warmup_steps",
        "ESPnet forgets a drop that comes during the warm-up. Here such a drop lasts.",
    )
    return {"lr": torch_schedulers.plateau(args, optimizer, run)["lr"] | ramp}


def _warmup_restarts(args: Config, optimizer: Section, run: RunLength) -> Schedules:
    warmup = args.count("warmup_steps", 0)
    optimizer["lr"] = args.number("max_lr", 0.1)
    cycles = {
        "name": "cosine_warmup_restarts",
        "warmup_steps": warmup,
        "decay_steps": args.count("first_cycle_steps", low=warmup + 1) - warmup,
        "cycle_growth": args.number("cycle_mult", 1.0, low=1),
        "cycle_decay": factor(args, "gamma", 1.0),
        "min_lr": args.number("min_lr", 0.001),
    }
    if warmup:
        return {"lr": cycles}
    # The constructor leaves the rate at min_lr, even where no warm-up starts from there.
    return {"lr": sequence(held(cycles["min_lr"], 1), cycles | {"offset": 1})}


_SCHEDULERS = {
    **{
        name: TORCH_SCHEDULERS[name]
        for name in (
            *_PER_EPOCH,
            *("reducelronplateau", "cycliclr", "onecyclelr", "cosineannealingwarmrestarts"),
        )
    },
    "warmuplr": _warmup,
    "noamlr": _noam,
    "piecewiselinearwarmuplr": _piecewise,
    "warmupsteplr": _warmup_step,
    "warmupreducelronplateau": _warmup_plateau,
    "cosineannealingwarmuprestarts": _warmup_restarts,
}

espnet2 = Dialect(summary="ESPnet 2's training configs.", recognises=_recognises, convert=_convert)
