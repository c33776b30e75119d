"""DeepSpeed's JSON config."""

import math
from collections.abc import Mapping
from typing import Any

from optfactory.options import Choice
from optfactory.recipe.dialects.common import Section, clip_by_norm, held, optimizer_from, sequence
from optfactory.recipe.dialects.config import Config, keys_of
from optfactory.recipe.dialects.declaration import Dialect
from optfactory.recipe.dialects.torch_schedulers import TORCH_SCHEDULERS, Schedules, read_scheduler
from optfactory.recipe.schedules.spec import RunLength

_OWN_KEYS = {"zero_optimization", "train_micro_batch_size_per_gpu", "gradient_clipping"}
_OPTIMIZERS = "adam adamw lion adagrad sgd rmsprop adadelta adamax nadam radam".split()


def _recognises(data: Mapping[Any, Any]) -> bool:
    keys, optimizer = keys_of(data), keys_of(data.get("optimizer"))
    if optimizer & {"type", "params"} and keys & {"train_batch_size", *_OWN_KEYS}:
        return True
    if "optimizer" in keys:
        return optimizer <= {"type", "params", "legacy_fusion"} and "type" in optimizer
    return bool(keys & _OWN_KEYS)


def _convert(config: Config, run: RunLength) -> Section:
    if "optimizer" not in config:
        raise config.refusal(
            "optimizer",
            "This file leaves the optimizer to the program. Load that program's config instead.",
        )
    config.refuse_if_on("zenflow", why="Selective updates cannot be honoured.")
    optimizer = _optimizer(config.section("optimizer"))
    schedules = {}
    if config.is_on("scheduler"):
        scheduler = config.section("scheduler")
        reader = scheduler.pick("type", _SCHEDULERS)
        params = scheduler.section("params")
        params.require("last_batch_iteration", -1)
        schedules = read_scheduler(reader, params, optimizer, run)
    limit = config.number("gradient_clipping", 1.0, low=-math.inf)
    # Whether fp16 is on may be "auto". Where it is not off, an overflow skips the update.
    scaled = config.section("fp16").is_on("enabled")
    return {
        "optimizer": optimizer,
        "schedules": schedules,
        "clip": clip_by_norm(limit),
        "accumulate": _accumulation(config),
        "nonfinite": "skip" if scaled else "allow",
    }


def _optimizer(section: Config) -> Section:
    name = section.pick("type", {name: name for name in _OPTIMIZERS})
    params = section.section("params")
    section.ignore(*section.unread(), why="DeepSpeed reads only type and params here")
    if name == "lion":
        return optimizer_from(params, name, None, lr=1e-3, beta2=0.999)
    if name not in ("adam", "adamw"):
        return optimizer_from(params, name)
    decoupled = params.flag("adam_w_mode", True) or name == "adamw"
    params.require("bias_correction", True)
    params.ignore("set_grad_none", "fp32_optimizer_states", why="only changes the storage")
    # PyTorch's own AdamW decays by default, and DeepSpeed's does not.
    decay = 0.01 if params.flag("torch_adam") and decoupled else 0.0
    return optimizer_from(params, "adamw" if decoupled else "adam", weight_decay=decay)


def _accumulation(config: Config) -> int:
    key, whole, micro = (
        "gradient_accumulation_steps",
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
    )
    if key in config or whole not in config or micro not in config:
        config.ignore(whole, micro, why="batches are the training loop's")
        return int(config.count(key, 1, low=1))
    ratio = config.count(whole, low=1) / config.count(micro, low=1)
    if ratio != 1:
        raise config.refusal(
            key,
            f"DeepSpeed sets this to {ratio:g} divided by the number of devices, which the file "
            f"does not give. Write the value, or pass the override {key}=N.",
        )
    return 1


def _ramp(params: Config, start: float) -> Section:
    return {
        "warmup_steps": max(params.count("warmup_num_steps", 1000, low=1), 2),
        "warmup_from": start,
        "warmup_shape": params.get("warmup_type", Choice("log", choices=("log", "linear"))),
    }


def _late(first: float, *phases: Section) -> Schedules:
    """A scheduler is at step -1 during the first update, and at step 0 during the second."""
    return {"lr": sequence(held(first, 1), *phases)}


def _warmup(params: Config, optimizer: Section, run: RunLength) -> Schedules:
    start = params.number("warmup_min_lr", 0.0)
    optimizer["lr"] = params.number("warmup_max_lr", optimizer["lr"])
    return _late(start, {"name": "constant", **_ramp(params, start)})


def _total(params: Config, run: RunLength, ramp: Section) -> int:
    if run.total_steps and "total_num_steps" not in params:
        params.defaulted("total_num_steps", run.total_steps)
        return max(run.total_steps, int(ramp["warmup_steps"]))
    return int(max(params.count("total_num_steps", low=1), ramp["warmup_steps"]))


def _warmup_decay(params: Config, optimizer: Section, run: RunLength) -> Schedules:
    start = params.number("warmup_min_lr", 0.0)
    optimizer["lr"] = params.number("warmup_max_lr", 0.001)
    ramp = _ramp(params, start)
    decay = {"name": "linear", "total_steps": _total(params, run, ramp), "min_lr": start}
    return _late(start, decay | ramp)


def _warmup_cosine(params: Config, optimizer: Section, run: RunLength) -> Schedules:
    ramp = _ramp(params, optimizer["lr"] * params.number("warmup_min_ratio", 0.0))
    fall = {
        "name": "cosine",
        "total_steps": max(_total(params, run, ramp) - ramp["warmup_steps"], 1),
        "min_lr": optimizer["lr"] * params.number("cos_min_ratio", 1e-4),
        "offset": 1,
    }
    return _late(0.0, {"name": "constant", **ramp, "steps": ramp["warmup_steps"]}, fall)


_SCHEDULERS = {
    "warmuplr": _warmup,
    "warmupdecaylr": _warmup_decay,
    "warmupcosinelr": _warmup_cosine,
    **{name: reader for name, reader in TORCH_SCHEDULERS.items() if name != "reducelronplateau"},
}

deepspeed = Dialect(summary="DeepSpeed's JSON config.", recognises=_recognises, convert=_convert)
