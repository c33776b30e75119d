"""Hugging Face's `TrainingArguments`, as `HfArgumentParser` reads or `to_dict` writes them."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from optfactory.errors import shown
from optfactory.options import as_mapping
from optfactory.recipe.dialects import Dialect, RunLength, deepspeed
from optfactory.recipe.dialects.common import Section, clip_by_norm, recipe_of, run_total
from optfactory.recipe.dialects.config import Config, keys_of
from optfactory.recipe.dialects.huggingface_deepspeed import completed
from optfactory.recipe.dialects.huggingface_optimizers import read_betas, read_optimizer
from optfactory.recipe.dialects.huggingface_schedulers import WARMED_SCHEDULERS, Timing
from optfactory.recipe.dialects.signatures import ESPNET2, HUGGINGFACE, names_classes
from optfactory.recipe.dialects.torch_schedulers import plateau, read_scheduler
from optfactory.recipe.files import read_file, read_value

# Programs built on the Trainer put these beside its keys, and change the optimizer with them.
_OTHER_TRAINERS = (
    *("optimizer", "lr_scheduler", "loraplus_lr_ratio", "embedding_learning_rate"),
    *("use_galore", "use_badam", "use_apollo", "use_adam_mini", "use_muon", "mm_projector_lr"),
    *("lisa_activated_layers", "use_mca", "use_megatron_bridge"),
)
_REPLACEABLE = (
    "optim optim_args learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm "
    "lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio"
).split()


def _recognises(data: Mapping[Any, Any]) -> bool:
    keys = keys_of(data)
    if keys & HUGGINGFACE:
        return True
    if names_classes(data):
        return False
    # Without these, `learning_rate` is another tool's or a Keras optimizer's.
    others = {"optimizer", "opt", "clipnorm", "use_ema", "beta_1", "epsilon", "nesterov", *ESPNET2}
    own = {"learning_rate", "max_grad_norm", "warmup_ratio"}
    return bool(keys & own or str(data.get("optim")).startswith("adamw_")) and not keys & others


def _convert(config: Config, run: RunLength) -> Section:
    if others := list(filter(config.is_on, _OTHER_TRAINERS)):
        also = "".join(f", nor can {key}" for key in others[1:])
        raise config.refusal(others[0], f"This key of another trainer cannot be honoured{also}.")
    config.ignore(*_OTHER_TRAINERS, why="switched off")
    accumulate = config.count("gradient_accumulation_steps", 1, low=1)
    engine = config.peek("deepspeed")
    if isinstance(engine, Mapping) or str(engine).lstrip().startswith("{") or _is_json_file(engine):
        return _on_deepspeed(config, accumulate, run)
    if config.is_on("deepspeed"):
        raise config.refusal(
            "deepspeed",
            f"There is no .json file {shown(engine)}, seen from the working directory, and its "
            "optimizer, scheduler and clipping would win. Mend the path, or put its contents here. "
            "To train without it, pass the override deepspeed=null.",
        )
    config.ignore("deepspeed", why="switched off")
    optimizer, groups = read_optimizer(config)
    recipe = recipe_of(optimizer, accumulate, config.flag("fp16"), groups=groups)
    schedules = _schedules(config, optimizer, run)
    return recipe | {"schedules": schedules, "clip": clip_by_norm(_max_grad_norm(config))}


def _max_grad_norm(config: Config) -> Any:
    default = None if config.states("max_grad_norm") else 1.0
    return config.number("max_grad_norm", default, low=-math.inf, infinite=True)


def _on_deepspeed(config: Config, accumulate: int, run: RunLength) -> Section:
    """DeepSpeed clips and accumulates. An optimizer or scheduler of its own is the one in use."""
    trainers: dict[str, Callable[[], Any]] = {
        "gradient_accumulation_steps": lambda: accumulate,
        "gradient_clipping": lambda: _max_grad_norm(config) or 0.0,
        "optimizer.params.lr": lambda: config.number("learning_rate", 5e-5),
        "optimizer.params.betas": lambda: read_betas(config),
        "optimizer.params.eps": lambda: config.number("adam_epsilon", 1e-8),
        "optimizer.params.weight_decay": lambda: config.number("weight_decay", 0.0),
        "scheduler.params.warmup_max_lr": lambda: config.number("learning_rate", 5e-5),
        "scheduler.params.warmup_num_steps": lambda: max(_warmup(config, run), 1),
        "scheduler.params.total_num_steps": lambda: _total(config, run),
        "fp16.enabled": lambda: config.flag("fp16") or config.flag("fp16_full_eval"),
        "bf16.enabled": lambda: config.flag("bf16") or config.flag("bf16_full_eval"),
    }
    engine = completed(_inline(config, "deepspeed"), trainers)
    if "gradient_accumulation_steps" not in engine:
        if accumulate > 1:
            raise engine.refusal(
                "gradient_accumulation_steps", "DeepSpeed needs the Trainer's count. Write 'auto'."
            )
        engine.data = {**engine.data, "gradient_accumulation_steps": 1}
    overruled = "gradient_clipping" not in engine and config.states("max_grad_norm")
    if overruled and _max_grad_norm(config) != 1:
        why = "DeepSpeed clips at 1 instead, unless gradient_clipping is 'auto'."
        config.caution("max_grad_norm", why)
    own = "optimizer" in engine
    optimizer, groups = (deepspeed.read_optimizer(engine), []) if own else read_optimizer(config)
    if "scheduler" in engine:
        schedules = deepspeed.read_schedules(engine, optimizer, run)
    else:
        schedules = _schedules(config, optimizer, run)
    config.ignore(*_REPLACEABLE, why="the deepspeed section replaces it")
    return deepspeed.in_loop(engine, optimizer, schedules=schedules, groups=groups)


def _schedules(config: Config, optimizer: Section, run: RunLength) -> Section:
    table = {**WARMED_SCHEDULERS, "constant": None, "reduce_lr_on_plateau": plateau}
    reader = config.pick("lr_scheduler_type", table, "linear")
    if reader is None:
        schedules = {}
    elif reader is plateau:
        schedules = read_scheduler(plateau, _inline(config, "lr_scheduler_kwargs"), optimizer, run)
    else:
        args = _inline(config, "lr_scheduler_kwargs")
        timing = Timing(optimizer["lr"], _warmup(config, run), lambda: _total(config, run))
        schedules = {"lr": reader(args, timing)}
        if reader is WARMED_SCHEDULERS["constant_with_warmup"]:
            args.ignore(*args.unread(), why="this scheduler takes no arguments")
        args.refuse_unread()
    unread = "warmup_steps", "warmup_ratio", "lr_scheduler_kwargs", "max_steps", "num_train_epochs"
    config.ignore(*unread, why="the schedule does not depend on it")
    return schedules


def _inline(config: Config, key: str) -> Config:
    """A mapping, which may be written as JSON text. DeepSpeed's may be a file's path."""
    if not isinstance(config.peek(key), str):
        return config.section(key)
    text = config.value(key)
    with config.at(key):
        data = read_file(text) if key == "deepspeed" and _is_json_file(text) else read_value(text)
        return Config(as_mapping(data or {}), (key,), config.root)


def _is_json_file(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith(".json") and os.path.isfile(value)


def _warmup(config: Config, run: RunLength) -> int:
    """`warmup_steps` wins. Below 1 it is a share of the run, as `warmup_ratio` is."""
    length = config.number("warmup_steps", 0)
    if length >= 1:
        return int(length)
    share = length or config.number("warmup_ratio", 0.0, high=1)
    return math.ceil(_total(config, run) * share) if share else 0


def _total(config: Config, run: RunLength) -> int:
    if (steps := config.count("max_steps", -1, low=-(2**53))) > 0:
        return int(steps)
    epochs = None if run.total_steps else config.number("num_train_epochs", 3.0)
    return run_total(config, "max_steps", run, epochs)


huggingface = Dialect(
    summary="Hugging Face's TrainingArguments.", recognises=_recognises, convert=_convert
)
