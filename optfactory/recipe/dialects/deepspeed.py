"""DeepSpeed's JSON config."""

import math
from collections.abc import Mapping
from typing import Any

from optfactory.options import REQUIRED
from optfactory.recipe.dialects import Dialect, RunLength, optimizers
from optfactory.recipe.dialects.common import Section, clip_by_norm, recipe_of
from optfactory.recipe.dialects.config import Config, keys_of
from optfactory.recipe.dialects.deepspeed_schedulers import SCHEDULERS
from optfactory.recipe.dialects.optimizers import TORCH, Table, kind, optimizer_from, pick_kind
from optfactory.recipe.dialects.settings import setting_of
from optfactory.recipe.dialects.torch_schedulers import Schedules, read_scheduler

_OWN_KEYS = {"zero_optimization", "train_micro_batch_size_per_gpu", "gradient_clipping"}
_OPTIMIZERS: Table = TORCH | {
    "lamb": optimizers.FUSED_LAMB,
    "lion": kind("lion", None, lr=1e-3, beta2=0.999),
    "muon": "ZeRO scales a kernel's step by its window, and picks the hidden matrices by name",
    **dict.fromkeys(("onebitadam", "zerooneadam", "onebitlamb"), "it compresses the momentum"),
}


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
    optimizer = read_optimizer(config)
    schedules = read_schedules(config, optimizer, run) if config.is_on("scheduler") else {}
    return in_loop(config, optimizer, schedules=schedules)


def in_loop(config: Config, optimizer: Section, **sections: Any) -> Section:
    """Return the recipe, with DeepSpeed's clipping, accumulation and handling of overflow."""
    zero = config.section("zero_optimization")
    if "zenflow" in zero:
        raise zero.refusal("zenflow", "Selective updates cannot be honoured.")
    clip = clip_by_norm(config.number("gradient_clipping", 1.0, low=-math.inf))
    skips = _skips_overflow(config, zero.count("stage", 0))
    return recipe_of(optimizer, _accumulation(config), skips, clip=clip, **sections)


def _skips_overflow(config: Config, stage: int) -> bool:
    """ZeRO checks in every precision, so there it does not matter which one "auto" stands for."""
    bf16 = config.section("bfloat16" if "bfloat16" in config else "bf16")
    if stage in (1, 2) and not bf16.flag("check_grad_overflow", True):
        return not bf16.flag("enabled")
    return stage > 0 or config.section("fp16").flag("enabled") or bf16.flag("enabled")


def read_schedules(config: Config, optimizer: Section, run: RunLength) -> Schedules:
    """Return the schedules of the `scheduler` section, which may change the optimizer's values."""
    section = config.section("scheduler")
    reader, params = section.pick("type", SCHEDULERS), _params(section)
    params.require("last_batch_iteration", -1)
    return read_scheduler(reader, params, optimizer, run)


def _params(section: Config) -> Config:
    params = section.section("params")
    for key in list(section.unread()):
        if key != "legacy_fusion" and (setting_of(key) or not isinstance(section.peek(key), str)):
            section.caution(key, "DeepSpeed does not read this. For it to count, put it in params.")
        section.ignore(key, why="DeepSpeed reads only type and params here")
    return params


def read_optimizer(config: Config) -> Section:
    """Return the optimizer of the `optimizer` section."""
    section = config.section("optimizer")
    chosen, params = pick_kind(section, "type", _OPTIMIZERS, REQUIRED), _params(section)
    if chosen["name"] in ("adam", "adamw"):
        decoupled = params.flag("adam_w_mode", True) or chosen["name"] == "adamw"
        params.require("bias_correction", True)
        # PyTorch's own AdamW decays by default, and DeepSpeed's does not.
        decay = 0.01 if params.flag("torch_adam") and decoupled else 0.0
        chosen = kind("adamw" if decoupled else "adam", weight_decay=decay)
    return optimizer_from(params, chosen)


def _accumulation(config: Config) -> int:
    key = "gradient_accumulation_steps"
    whole, micro = "train_batch_size", "train_micro_batch_size_per_gpu"
    if key in config or whole not in config or micro not in config:
        config.ignore(whole, micro, why="batches are the training loop's")
        return int(config.count(key, 1, low=1))
    if (ratio := config.count(whole, low=1) / config.count(micro, low=1)) != 1:
        raise config.refusal(
            key,
            f"DeepSpeed sets this to {ratio:g} divided by the number of devices, which the file "
            f"does not give. Write the value, or pass the override {key}=N.",
        )
    return 1


deepspeed = Dialect(summary="DeepSpeed's JSON config.", recognises=_recognises, convert=_convert)
